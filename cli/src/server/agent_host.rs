//! Keeping the agent host running beside a control plane.

use super::{config, listeners::Listeners};
use crate::data_dir::DataDir;
use anyhow::{Context, Result};
use coppice_control_plane::AgentHost;
use coppice_proto::socket;
use std::{env, io, path::Path, process::Stdio, time::Duration};
use tokio::{
    process::{Child, Command},
    time::sleep,
};

const PROGRAM: &str = "coppice-agent-host";
const DEFAULT_SLOTS: usize = 64;
const POLL: Duration = Duration::from_millis(10);
const RESTART: Duration = Duration::from_secs(1);

/// It gets none of the server's environment, and no signal from its terminal. It ends with its stdin.
async fn launch(program: &Path, folder: &Path) -> io::Result<Child> {
    let mut command = Command::new(program);
    command.arg("serve").arg(folder).env_clear().stdin(Stdio::piped()).stdout(Stdio::null());
    let mut child = command.process_group(0).kill_on_drop(true).spawn()?;
    while socket::connect(&folder.join("socket")).await.is_err() {
        if let Some(status) = child.try_wait()? {
            return Err(io::Error::other(format!("it ended with {status}")));
        }
        sleep(POLL).await;
    }
    Ok(child)
}

/// `None` if it is switched off or not installed.
pub async fn start(
    config: config::Agents,
    data: &DataDir,
    listeners: &mut Listeners,
) -> Result<Option<AgentHost>> {
    let installed = Some(env::current_exe()?.with_file_name(PROGRAM)).filter(|it| it.exists());
    let Some(program) = installed.filter(|_| config.enabled != Some(false)) else { return Ok(None) };
    let folder = data.join("agents");
    std::fs::create_dir_all(&folder)?;
    let mut child =
        launch(&program, &folder).await.with_context(|| format!("cannot start {}", program.display()))?;
    let [reasoning, executing] =
        [config.reasoning, config.executing].map(|it| it.map_or(DEFAULT_SLOTS, |it| it.get().into()));
    let host = AgentHost { socket: folder.join("socket"), reasoning, executing };
    listeners.spawn::<io::Error>(async move {
        loop {
            // Waiting would close it.
            let _stdin = child.stdin.take();
            let status = child.wait().await?;
            tracing::error!("the agent host ended with {status}, and is started again");
            sleep(RESTART).await;
            match launch(&program, &folder).await {
                Ok(next) => child = next,
                Err(error) => tracing::error!("cannot start {}: {error}", program.display()),
            }
        }
    });
    Ok(Some(host))
}
