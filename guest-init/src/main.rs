//! PID 1 of every guest. It sets up the machine, then serves the node over the link.
//!
//! It needs nothing from the user's image and runs on one thread, so that spawning and reaping
//! cannot race. Only file transfers, pinned entropy and the search for a connection's process get threads of their own.

mod boot;
mod calls;
mod channel;
mod compare;
mod entropy;
mod files;
mod identity;
mod modules;
mod net;
mod process;
mod trust;
mod usage;
mod vitals;
mod volumes;

use std::{cell::RefCell, process::ExitCode, rc::Rc};

/// What every call can reach.
struct Machine {
    identity: RefCell<identity::Identity>,
    processes: Rc<process::Table>,
    watchers: files::watch::Watchers,
    usage: RefCell<usage::Usage>,
}

fn main() -> ExitCode {
    let result = if rustix::process::getpid().is_init() {
        init()
    } else if modules::run_by_kernel() {
        modules::load(&std::env::args().next_back().unwrap_or_default())
    } else {
        Err(anyhow::anyhow!("this program runs only as PID 1 of a Coppice guest"))
    };
    match result {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("guest-init: {error:#}");
            ExitCode::FAILURE
        }
    }
}

fn init() -> anyhow::Result<()> {
    boot::prepare()?;
    let child_signals = process::child_signals()?;
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    tokio::task::LocalSet::new().block_on(&runtime, async {
        let (identity, watchers, usage) = Default::default();
        let machine =
            Rc::new(Machine { identity, processes: process::Table::new(child_signals)?, watchers, usage });
        let network = net::Network::start().await?;
        channel::serve(|link| {
            network.switch_to(link.clone());
            tokio::task::spawn_local(calls::serve(link, machine.clone()));
        })
        .await
    })
}
