//! The `coppice` binary: arguments, output, and the wiring of the roles.

mod args;
mod client;
mod commands;
mod data_dir;
mod doctor;
mod output;
mod self_test;
mod server;
mod units;

use args::{Arguments, Command};
use clap::Parser;
use std::{io::IsTerminal, process::exit};

/// `exec` and `run` use this when Coppice itself fails, to tell that from the command's own failure.
const OWN_FAILURE: i32 = 125;

fn main() {
    let runs_a_command =
        std::env::args_os().skip(1).take(3).any(|word| word == "exec" || word == "run" || word == "shell");
    let arguments = Arguments::try_parse().unwrap_or_else(|error| {
        let _ = error.print();
        exit(if error.use_stderr() && runs_a_command { OWN_FAILURE } else { error.exit_code() })
    });
    let logger = tracing_subscriber::fmt().with_writer(std::io::stderr).with_target(false);
    if std::io::stderr().is_terminal() {
        logger.without_time().init()
    } else {
        logger.init()
    }

    let failure =
        if matches!(arguments.command, Command::Exec { .. } | Command::Run { .. } | Command::Shell { .. }) {
            OWN_FAILURE
        } else {
            1
        };
    exit(run(arguments).unwrap_or_else(|error| {
        output::complain(&error);
        match error.downcast_ref::<coppice_proto::Fault>().map(|fault| fault.code) {
            Some(coppice_proto::Code::NotExecutable) => 126,
            Some(coppice_proto::Code::ProgramNotFound) => 127,
            _ => failure,
        }
    }))
}

fn run(arguments: Arguments) -> anyhow::Result<i32> {
    if let Command::Pager { work } = &arguments.command {
        return Ok(coppice_store::pager::run(work).map(|()| 0)?);
    }
    let runtime = tokio::runtime::Builder::new_multi_thread().enable_all().build()?;
    let result = runtime.block_on(commands::run(arguments));
    // A read of stdin cannot be cancelled, and must not keep the process alive.
    runtime.shutdown_background();
    result
}
