//! The self-test of `doctor` and of a node that joins: the main job on the installed VMM, with a throw-away server and upstream.

use crate::{
    args::{CreateOptions, Reach},
    client::{self, Answer, Client},
    commands::{exec::Signals, sandboxes},
    data_dir::{self, DataDir},
    server::{
        Server,
        config::{Config, Gate},
    },
};
use anyhow::{Context, Result, anyhow, ensure};
use coppice_gate::Authority;
use coppice_proto::{Id, api::*};
use std::{fs, net::Ipv4Addr, sync::Arc};
use tokio::{
    io::{AsyncBufReadExt, AsyncWriteExt, BufReader},
    net::TcpListener,
};
use tokio_rustls::TlsAcceptor;

const HOST: &str = "self-test.invalid";

pub async fn run(mut config: Config, mut passed: impl FnMut(&str)) -> Result<()> {
    // Not in /tmp, where the jailer may be unable to make device nodes.
    fs::create_dir_all(data_dir::cache_folder()?)?;
    let folder = tempfile::Builder::new().prefix("self-test").tempdir_in(data_dir::cache_folder()?)?;
    let (authority, token) = (Authority::from_pem(&Authority::generate()?)?, Id::random("token"));
    let upstream = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).await?;
    let (port, ca) = (upstream.local_addr()?.port(), folder.path().join("upstream.pem"));
    fs::write(&ca, authority.certificate())?;
    let mut tls = Arc::unwrap_or_clone(authority.server_for(&HOST.parse()?)?);
    tls.alpn_protocols.clear();
    tokio::spawn(serve_upstream(upstream, Arc::new(tls).into(), token.clone()));

    config.server.listen = Some("127.0.0.1:0".into());
    // These belong to the real installation.
    (config.store, config.database, config.server.master_key) = Default::default();
    (config.tls, config.oidc, config.telemetry) = Default::default();
    // Its three sandboxes must fit, however little the node is to offer.
    (config.node.memory, config.node.overcommit) = (None, None);
    let hosts = [(HOST.parse()?, Ipv4Addr::LOCALHOST.into())].into();
    config.gate = Gate {
        reachable_private: vec![format!("127.0.0.1/32:{port}").parse()?],
        extra_ca: Some(ca),
        hosts,
        ..Gate::default()
    };
    let mut signals = Signals::catch()?;
    let server = Server::start(&DataDir::new(Some(folder.path().join("data")))?, config)
        .await?
        .context("the folder is in use")?;
    passed(&format!("booted a guest on {} {}", server.node.vmm().vmm, server.node.vmm().version));

    let checked = tokio::select! {
        checked = async { check(client::connect(&server.url, &server.key, None).await?, port, &token, passed).await } => checked,
        _ = signals.next() => Err(anyhow!("interrupted")),
    };
    server.stop().await.and(checked)
}

async fn check(mut client: Client, port: u16, token: &str, mut passed: impl FnMut(&str)) -> Result<()> {
    let secret = SetSecretRequest {
        name: "token".into(),
        hosts: vec![HOST.into()],
        scheme: "bearer".into(),
        value: token.into(),
        ..Default::default()
    };
    client.set_secret(secret).await.answer()?;
    let rule = coppice_policy::Rule { secret: Some("token".into()), ..format!("{HOST}:{port}").parse()? };
    let sandbox = client
        .create_sandbox(sandboxes::request(CreateOptions {
            reach: Reach { grant: None, allow: vec![rule] },
            ..CreateOptions::default()
        })?)
        .await
        .answer()?
        .id;
    let shell = client.clone();
    let sh = async |sandbox: &str, script: &str| {
        let request = ExecRequest {
            sandbox: sandbox.into(),
            argv: ["sh", "-c", script].map(String::from).into(),
            ..ExecRequest::default()
        };
        let result = shell.clone().exec(request).await.answer()?;
        ensure!(result.exit_code == 0, "`{script}` failed in the guest: {}", result.stderr);
        Ok(result.stdout)
    };
    sh(
        &sandbox,
        "head -c 8M /dev/urandom | tee on-disk > /dev/shm/in-memory; sync; sleep 1000 > /dev/null 2>&1 &",
    )
    .await?;
    passed("restored a sandbox and ran a command");

    let state =
        "echo 3 | sudo tee /proc/sys/vm/drop_caches; md5sum on-disk /dev/shm/in-memory && pgrep -x sleep";
    let before = sh(&sandbox, state).await?;
    let snapshot = client
        .create_snapshot(CreateSnapshotRequest { sandbox: sandbox.clone(), ..Default::default() })
        .await
        .answer()?
        .id;
    sh(&sandbox, "rm on-disk /dev/shm/in-memory; pkill -x sleep").await?;
    client
        .rewind(RewindRequest { turn: None, sandbox: sandbox.clone(), snapshot, cold_boot: false })
        .await
        .answer()?;
    ensure!(sh(&sandbox, state).await? == before, "a rewound sandbox differs from its snapshot");
    passed("snapshotted it, damaged it and rewound it");

    let forks = client
        .fork(ForkRequest { sandbox: sandbox.clone(), count: Some(2), ..Default::default() })
        .await
        .answer()?
        .sandboxes;
    let mut draws = Vec::new();
    for fork in &forks {
        ensure!(sh(&fork.id, state).await? == before, "a fork differs from its parent");
        let draw = sh(&fork.id, "cat /proc/sys/kernel/random/uuid").await?;
        ensure!(!draws.contains(&draw), "two forks drew the same random numbers");
        draws.push(draw);
    }
    passed("forked it, with its files, memory and processes");

    sh(&sandbox, &format!("curl --fail --silent --show-error https://{HOST}:{port}/")).await?;
    sh(&sandbox, &format!("! curl --fail --silent https://not.{HOST}:{port}/")).await?;
    passed("the gate added a secret to a granted request, and refused another");
    for sandbox in forks.into_iter().map(|fork| fork.id).chain([sandbox]) {
        client.delete_sandbox(SandboxRef { sandbox }).await.answer()?;
    }
    Ok(())
}

/// Answers 204 to a request that carries the token, and 401 to any other.
async fn serve_upstream(listener: TcpListener, tls: TlsAcceptor, token: Id) -> Result<()> {
    loop {
        let mut lines = BufReader::new(tls.accept(listener.accept().await?.0).await?).lines();
        let mut status = "401 Unauthorized";
        while let Some(line) = lines.next_line().await?.filter(|line| !line.is_empty()) {
            if line.eq_ignore_ascii_case(&format!("authorization: bearer {token}")) {
                status = "204 No Content";
            }
        }
        lines
            .get_mut()
            .write_all(format!("HTTP/1.1 {status}\r\nconnection: close\r\n\r\n").as_bytes())
            .await?;
        lines.get_mut().shutdown().await?;
    }
}
