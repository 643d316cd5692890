//! The `coppice` binary: arguments, output, and the wiring of the roles.

mod allocator;
mod args;
mod client;
mod commands;
mod data_dir;
mod doctor;
mod files;
mod https;
mod manual;
mod output;
mod progress;
mod self_test;
mod server;
mod units;

use args::{Arguments, Command};
use clap::{CommandFactory, FromArgMatches};
use data_dir::DataDir;
use server::config::{Config, Telemetry};
use std::process::exit;

/// Commands whose other codes are answers use this when Coppice itself fails.
const OWN_FAILURE: i32 = 125;

fn main() {
    allocator::set_limits();
    let failure = || if answers_by_code() { OWN_FAILURE } else { 1 };
    let arguments = manual::command()
        .try_get_matches()
        .and_then(|it| Arguments::from_arg_matches(&it))
        .unwrap_or_else(|error| {
            let _ = error.print();
            exit(if error.use_stderr() && answers_by_code() { OWN_FAILURE } else { error.exit_code() })
        });
    exit(run(arguments).unwrap_or_else(|error| {
        output::complain(&error);
        match error.downcast_ref::<coppice_proto::Fault>().map(|fault| fault.code) {
            Some(coppice_proto::Code::NotExecutable) => 126,
            Some(coppice_proto::Code::ProgramNotFound) => 127,
            _ => failure(),
        }
    }))
}

/// It has an answer for arguments that do not parse, too.
fn answers_by_code() -> bool {
    let Ok(matches) = Arguments::command().ignore_errors(true).try_get_matches() else { return false };
    matches!(
        matches.subcommand().map(|(name, rest)| (name, rest.subcommand_name())),
        Some(
            ("exec" | "run" | "shell" | "step" | "replay", _)
                | ("task", Some("results"))
                | ("grant", Some("check"))
        )
    )
}

fn run(arguments: Arguments) -> anyhow::Result<i32> {
    let data = || DataDir::new(arguments.data_dir.clone());
    match arguments.command {
        Command::Pager { work } => {
            coppice_store::pager::protect();
            let _telemetry = server::telemetry::start("coppice-pager", &Telemetry::default())?;
            allocator::keep_trimming()?;
            Ok(coppice_store::pager::run(&work).map(|()| 0)?)
        }
        Command::Up { listen, server } => {
            let mut config = Config::load(&server)?;
            config.server.listen = listen.or(config.server.listen);
            drive("coppice", config.telemetry.clone(), commands::local::up(&data()?, config)).map(|()| 0)
        }
        Command::Server(file) => {
            let config = Config::load(&file.into())?;
            drive("coppice-server", config.telemetry.clone(), server::replica::run(&data()?, config))
                .map(|()| 0)
        }
        Command::Node(options) => {
            let launch = server::node::Launch::prepare(data()?, options)?;
            drive("coppice-node", launch.config.telemetry.clone(), launch.run()).map(|()| 0)
        }
        Command::SelfTest(options) => {
            let config = Config::load(&options)?;
            let telemetry = Telemetry { log_format: config.telemetry.log_format, ..Telemetry::default() };
            let test = self_test::run(config, |step| tracing::info!("self-test: {step}"));
            drive("coppice", telemetry, test).map(|()| 0)
        }
        // A bad configuration is reported only if `run` has to start a server with it.
        command @ Command::Run { .. } => {
            let telemetry = Config::load(&Default::default()).map(|it| it.telemetry).unwrap_or_default();
            drive("coppice", telemetry, commands::run(data()?, command))
        }
        command => drive("coppice", Telemetry::default(), commands::run(data()?, command)),
    }
}

/// The process has one thread until this is called.
fn drive<T>(
    service: &'static str,
    telemetry: Telemetry,
    job: impl Future<Output = anyhow::Result<T>>,
) -> anyhow::Result<T> {
    allocator::keep_trimming()?;
    let runtime = tokio::runtime::Builder::new_multi_thread().enable_all().build()?;
    let telemetry = runtime.block_on(async { server::telemetry::start(service, &telemetry) })?;
    let result = runtime.block_on(job);
    progress::clear();
    drop(telemetry);
    // Shutting it down would wait for a read of stdin, and drop the tasks that hold VMs, which kills those.
    std::mem::forget(runtime);
    result
}
