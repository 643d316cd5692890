//! Carries out each command.

mod agents;
mod approvals;
mod audit;
mod budgets;
mod build;
mod copy;
pub mod exec;
mod forward;
mod gate;
mod grants;
mod history;
mod keys;
pub mod local;
mod login;
mod mcp;
mod nodes;
mod policy;
mod recordings;
pub mod sandboxes;
mod snapshots;
mod store;
mod tasks;
mod teams;
mod templates;
mod terminal;
mod tools;
mod top;

use crate::{
    args::{
        AgentCommand, AuditCommand, Command, CommandOptions, ExecOptions, KeyCommand, NodesCommand,
        StoreCommand, TaskCommand, TemplateCommand, ToolCommand,
    },
    client::{self, Answer, Client},
    data_dir::DataDir,
    doctor, manual, output, progress,
    server::{config::Config, database, transfer},
};
use anyhow::{Context, Result};
use coppice_proto::{
    Fault,
    api::{
        CreateSnapshotRequest, DiffRequest, ExposeRequest, KeyRef, PauseRequest, ResumeRequest,
        RewindRequest, SandboxRef,
    },
};
use std::io::IsTerminal;

pub const NO_SERVER: &str =
    "no server is running; start one with `coppice up`, or set COPPICE_URL and COPPICE_API_KEY";

/// What a command that can take long, and says nothing meanwhile, is doing.
fn long_work(command: &Command) -> Option<&'static str> {
    Some(match command {
        Command::Create(_) => "creating",
        Command::Snapshot { .. } => "taking the snapshot",
        Command::Fork { .. } => "forking",
        Command::Rewind { .. } => "rewinding",
        Command::Pause { .. } => "pausing",
        Command::Resume { .. } => "resuming",
        Command::Diff { .. } => "comparing",
        Command::Replay { .. } => "replaying",
        Command::Hint(_) => "warming",
        Command::Store(StoreCommand::Gc(_)) | Command::Template(TemplateCommand::Prune(_)) => "collecting",
        Command::Store(StoreCommand::Verify(_)) | Command::Audit(AuditCommand::Verify { .. }) => "verifying",
        Command::Task(TaskCommand::Results { .. }) => "waiting for the first rollout",
        Command::Nodes(NodesCommand::Drain { .. }) => "draining",
        Command::Tool(ToolCommand::Add(_)) => "asking the server for its tools",
        Command::Agent(AgentCommand::Deploy { .. }) => "deploying",
        Command::Agent(AgentCommand::Send { wait: true, .. }) => "waiting for the report",
        _ => return None,
    })
}

/// Returns the exit code.
pub async fn run(data: DataDir, command: Command) -> Result<i32> {
    let work = long_work(&command);
    let client = async || {
        let client = client::find(&data).await?.context(NO_SERVER)?;
        work.into_iter().for_each(progress::spin);
        anyhow::Ok(client)
    };
    match command {
        Command::Migrate { file, folder } => {
            let source = DataDir::new(Some(folder.unwrap_or_else(|| data.path().into())))?;
            transfer::migrate(&source, Config::load(&file.into())?).await?
        }
        Command::Backup { file, folder, store } => {
            transfer::back_up(Config::load(&file.into())?, &DataDir::new(Some(folder))?, store).await?
        }
        Command::Env => local::env(&data).await?,
        Command::Doctor { self_test, server } => return doctor::run(self_test, &server).await,
        Command::Run { create, exec, argv } => return local::run(&data, create, exec, argv).await,
        Command::Exec { exec, env, sandbox, argv } => {
            return exec::run(client().await?, sandbox, argv, env, exec).await;
        }
        Command::Shell { user, sandbox } => {
            let options = ExecOptions {
                interactive: true,
                tty: std::io::stdin().is_terminal(),
                command: CommandOptions { user, ..Default::default() },
            };
            let argv = ["/bin/sh", "-c", r#"exec "${SHELL:-/bin/sh}" -l"#].map(String::from).into();
            return exec::run(client().await?, sandbox, argv, Vec::new(), options).await;
        }
        Command::Logs { sandbox, process: Some(process), offset } => {
            exec::follow(client().await?, sandbox, process, offset.unwrap_or(0)).await?
        }
        Command::Logs { sandbox, .. } => output::print(&output::printable(
            &client().await?.get_log(SandboxRef { sandbox }).await.answer()?.text,
        ))?,
        Command::Cp { user, source, destination } => {
            copy::run(client().await?, &source, &destination, user).await?
        }
        Command::Create(options) => {
            let (request, mut client) = (sandboxes::request(options)?, client().await?);
            build::pull_if_missing(&mut client, request.image.as_ref()).await?;
            output::line(&client.create_sandbox(request).await.answer()?.id)?;
        }
        Command::Top(options) => top::run(client().await?, options).await?,
        Command::Completions { shell } => manual::completions(shell)?,
        Command::Man { folder } => manual::pages(folder.as_deref())?,
        Command::Ls(format) => sandboxes::list(client().await?, format).await?,
        Command::Inspect { sandbox, format } => output::show(
            format,
            &client().await?.get_sandbox(SandboxRef { sandbox }).await.answer()?,
            output::fields,
        )?,
        Command::Rm { sandboxes } => {
            return remove_each(client().await?, sandboxes, async |client, sandbox| {
                client.delete_sandbox(SandboxRef { sandbox }).await.answer()
            })
            .await;
        }
        Command::Pause { sandbox, disk_only } => {
            drop(client().await?.pause(PauseRequest { sandbox, disk_only }).await.answer()?)
        }
        Command::Resume { sandbox, boot } => drop(
            client().await?.resume(ResumeRequest { sandbox, cold_boot: boot.cold_boot }).await.answer()?,
        ),
        Command::Snapshot { sandbox, name, no_wait, disk_only, ttl } => {
            let request = CreateSnapshotRequest {
                sandbox,
                name,
                no_wait,
                disk_only,
                ttl_seconds: ttl.map(|ttl| ttl.as_secs()),
            };
            output::line(&client().await?.create_snapshot(request).await.answer()?.id)?
        }
        Command::Snapshots(command) => return snapshots::manage(client().await?, command).await,
        Command::Fork { sandbox, count, grant, speculative } => {
            snapshots::fork(client().await?, sandbox, count, grant, speculative).await?
        }
        Command::Commit { sandbox, format } => approvals::commit(client().await?, sandbox, format).await?,
        Command::Rewind { sandbox, snapshot, turn, boot } => {
            snapshots::rewind(
                client().await?,
                RewindRequest {
                    sandbox,
                    snapshot: snapshot.unwrap_or_default(),
                    turn,
                    cold_boot: boot.cold_boot,
                },
            )
            .await?
        }
        Command::Diff { from, to, path, format } => {
            snapshots::diff(client().await?, DiffRequest { from, to, path }, format).await?
        }
        Command::Agent(command) => return agents::manage(client().await?, command).await,
        Command::Task(command) => return tasks::manage(client().await?, command).await,
        Command::Step(options) => return exec::step(client().await?, options).await,
        Command::Replay { recording, runs, format } => {
            return recordings::replay(client().await?, recording, runs, format).await;
        }
        Command::Recordings(command) => return recordings::manage(client().await?, command).await,
        Command::Template(command) => return templates::manage(client().await?, command).await,
        Command::Pool(command) => templates::pool(client().await?, command).await?,
        Command::Hint(options) => templates::hint(client().await?, options).await?,
        Command::Volume(command) => return store::volume(client().await?, command).await,
        Command::Store(command) => return store::manage(client().await?, command).await,
        Command::Tree { sandbox, format } => output::show(
            format,
            &client().await?.get_tree(SandboxRef { sandbox }).await.answer()?,
            snapshots::draw_tree,
        )?,
        Command::Forward { sandbox, ports } => forward::run(client().await?, sandbox, ports).await?,
        Command::Expose { sandbox, port, public, private, ttl, format } => {
            let (public, ttl_seconds) = ((public || private).then_some(public), ttl.map(|ttl| ttl.as_secs()));
            let request = ExposeRequest { sandbox, port: port.into(), public, ttl_seconds };
            output::show(format, &client().await?.expose(request).await.answer()?, |it| {
                format!("{}\n", it.url)
            })?
        }
        Command::Grant(command) => return grants::manage(client().await?, command).await,
        Command::Policy(command) => policy::manage(client().await?, command).await?,
        Command::History(command) => grants::history(client().await?, command).await?,
        Command::Budget { sandbox, format } => budgets::show(client().await?, sandbox, format).await?,
        Command::Prices(command) => budgets::prices(client().await?, command).await?,
        Command::Approvals(command) => approvals::manage(client().await?, command).await?,
        Command::Tool(command) => return tools::manage(client().await?, command).await,
        Command::Mcp(options) => mcp::serve(client().await?, options).await?,
        Command::Team(command) => return teams::manage(client().await?, command).await,
        Command::Key(KeyCommand::Create(options)) => keys::create(client().await?, options).await?,
        Command::Key(KeyCommand::Ls { team, format }) => keys::list(client().await?, team, format).await?,
        Command::Key(KeyCommand::Revoke { keys }) => {
            return remove_each(client().await?, keys, async |client, key| {
                client.revoke_key(KeyRef { key }).await.answer()
            })
            .await;
        }
        Command::Key(KeyCommand::Bootstrap(file)) => {
            output::line(&database::operator_key(Config::load(&file.into())?).await?)?
        }
        Command::Nodes(command) => nodes::manage(client().await?, command).await?,
        Command::Usage(options) => history::usage(client().await?, options).await?,
        Command::Events { after, follow, format } => {
            history::events(client().await?, after, follow, format).await?
        }
        Command::Ca(command) => gate::authority(client().await?, command).await?,
        Command::Secret(command) => return gate::secret(client().await?, command).await,
        Command::Audit(AuditCommand::Verify { file: Some(file), public_key, format, .. }) => {
            return audit::verify_file(&file, public_key.as_deref(), format);
        }
        Command::Audit(command) => return audit::manage(client().await?, command).await,
        Command::Up { .. }
        | Command::Server(_)
        | Command::Node(_)
        | Command::SelfTest(_)
        | Command::Pager { .. } => {
            unreachable!("these have settings to read before any runtime is made")
        }
    }
    Ok(0)
}

/// Goes on past a failure, as `rm` does.
async fn remove_each<T>(
    mut client: Client,
    names: Vec<String>,
    remove: impl AsyncFn(&mut Client, String) -> Result<T, Fault>,
) -> Result<i32> {
    let mut code = 0;
    for name in names {
        if let Err(fault) = remove(&mut client, name).await {
            output::complain(&fault.into());
            code = 1;
        }
    }
    Ok(code)
}

/// Every item of a paged list. `page` takes a token, and returns its items and the next token.
async fn all_pages<T>(
    mut page: impl AsyncFnMut(Option<String>) -> Result<(Vec<T>, Option<String>), Fault>,
) -> Result<Vec<T>> {
    let (mut items, mut token) = page(None).await?;
    while token.is_some() {
        let more;
        (more, token) = page(token).await?;
        items.extend(more);
    }
    Ok(items)
}

const PAGE_SIZE: Option<u32> = Some(1000);
