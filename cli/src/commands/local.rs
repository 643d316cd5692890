//! The commands that can start or name a server on this machine: `up`, `env` and `run`.

use super::{NO_SERVER, build, exec, sandboxes};
use crate::{
    args::{CreateOptions, ExecOptions, ServerOptions},
    client::{self, Answer, Client},
    data_dir::DataDir,
    output,
    server::{Server, config::Config},
};
use anyhow::{Context, Result};
use coppice_proto::api::{CreateSandboxRequest, SandboxRef};
use futures_util::FutureExt;
use std::time::Duration;

pub async fn up(data: &DataDir, config: Config) -> Result<()> {
    // Caught from the start, since a start-up that was cut short would leave its pager behind.
    let mut signals = exec::Signals::catch()?;
    let started = start(data, config, &mut signals).await?;
    let (mut server, interrupted) = started.context("this data directory has a server already")?;
    if !interrupted {
        let vmm = server.node.vmm();
        tracing::info!("ready at {} on {} {}", server.url, vmm.vmm, vmm.version);
        tracing::info!("the console is at {}/console/, and `coppice env` prints its key", server.url);
        tokio::select! {
            error = server.failed() => return Err(error),
            _ = signals.next() => {}
        }
    }
    tracing::info!("stopping; a second Ctrl-C leaves the sandboxes running");
    tokio::select! {
        stopped = server.stop() => stopped,
        _ = signals.next() => anyhow::bail!("interrupted; `coppice up` will adopt what still runs"),
    }
}

/// Also returns whether a signal came meanwhile. A second one gives up at once.
async fn start(
    data: &DataDir,
    config: Config,
    signals: &mut exec::Signals,
) -> Result<Option<(Server, bool)>> {
    let (mut starting, mut interrupted) = (std::pin::pin!(Server::start(data, config)), false);
    loop {
        tokio::select! {
            server = &mut starting => return Ok(server?.map(|server| (server, interrupted))),
            _ = signals.next() => {
                anyhow::ensure!(!interrupted, "interrupted");
                output::hint("stopping once this step is done; a second Ctrl-C stops at once");
                interrupted = true;
            }
        }
    }
}

pub async fn env(data: &DataDir) -> Result<()> {
    let mut server = data.server().await?;
    if server.is_none() {
        // In `coppice up & coppice env`, this can come first.
        tokio::time::sleep(Duration::from_secs(1)).await;
        server = data.server().await?;
    }
    let (url, key) = (server.context(NO_SERVER)?, data.key()?);
    let domain = std::fs::read_to_string(data.join("domain")).context(NO_SERVER)?;
    let variables = [
        ("COPPICE_URL", &url),
        ("COPPICE_API_KEY", &key),
        ("E2B_API_KEY", &key),
        ("E2B_API_URL", &url),
        ("E2B_SANDBOX_URL", &url),
        // Without these two, the SDKs would send some calls, and their tokens, to E2B's cloud.
        ("E2B_VOLUME_API_URL", &url),
        ("E2B_DOMAIN", &domain),
    ];
    output::print(
        &variables
            .map(|(name, value)| format!("export {name}='{}'\n", value.replace('\'', r"'\''")))
            .concat(),
    )
}

pub async fn run(
    data: &DataDir,
    create: CreateOptions,
    options: ExecOptions,
    argv: Vec<String>,
) -> Result<i32> {
    let mut request = sandboxes::request(create)?;
    // If this process is killed, the TTL still removes the sandbox.
    request.on_expiry.get_or_insert_with(|| "delete".into());
    let mut signals = exec::Signals::catch()?;
    // Runs share a server that one of them started, and that one waits for the others to let go of this.
    let sharing =
        std::env::var_os("COPPICE_URL").is_none().then(|| data.open_lock("runs.lock")).transpose()?;
    sharing.as_ref().map(|lock| lock.lock_shared()).transpose()?;
    let (server, interrupted) = loop {
        if let Some(client) = client::find(data).await? {
            return run_once(client, request, options, argv, signals).await;
        }
        let mut config = Config::load(&ServerOptions::default())?;
        config.server.listen = Some("127.0.0.1:0".into());
        (config.tls, config.telemetry.listen) = Default::default();
        config.node.pool_memory = Some("0B".into());
        config.agents.enabled = Some(false);
        if let Some(started) = start(data, config, &mut signals).await? {
            break started;
        }
    };
    let result = async {
        anyhow::ensure!(!interrupted, "interrupted");
        run_once(
            client::connect(&server.url, &server.key, client::team()).await?,
            request,
            options,
            argv,
            signals,
        )
        .await
    };
    let result = result.await;
    let last =
        tokio::task::spawn_blocking(move || sharing.map(|lock| lock.lock().map(|()| lock)).transpose())
            .await?;
    server.stop().await?;
    drop(last);
    result
}

async fn run_once(
    mut client: Client,
    request: CreateSandboxRequest,
    options: ExecOptions,
    argv: Vec<String>,
    mut signals: exec::Signals,
) -> Result<i32> {
    tokio::select! {
        pulled = build::pull_if_missing(&mut client, request.image.as_ref()) => pulled?,
        signal = signals.next() => return Ok(128 + signal),
    }
    let sandbox = client.create_sandbox(request).await.answer()?.id;
    let result = match signals.next().now_or_never() {
        Some(signal) => Ok(128 + signal),
        None => exec::run(client.clone(), sandbox.clone(), argv, Vec::new(), options).await,
    };
    let removed = client.delete_sandbox(SandboxRef { sandbox }).await.answer();
    result.and_then(|code| Ok(removed.map(|_| code)?))
}
