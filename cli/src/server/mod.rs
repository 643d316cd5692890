//! The three roles, and the pieces that they are wired from. [`single`] is a control plane and a node in one
//! process, [`replica`] is a control plane alone, and [`node`] is a node alone.

mod addresses;
mod agent;
mod agent_host;
mod api;
pub mod config;
pub mod database;
mod gate;
mod identity;
mod listeners;
mod master_key;
mod namespace;
pub mod node;
pub mod replica;
mod settings;
mod single;
mod store;
pub mod telemetry;
mod tls;
pub mod transfer;

pub use single::Server;

use crate::data_dir::DataDir;
use anyhow::{Context, Result, ensure};
use rustix::process::{Resource, Rlimit};
use std::fs::File;

fn random_hex<const N: usize>() -> String {
    hex::encode(coppice_proto::random::<N>())
}

/// Each VM and each connection takes descriptors.
fn raise_file_limit() -> Result<()> {
    let most = rustix::process::getrlimit(Resource::Nofile).maximum;
    Ok(rustix::process::setrlimit(Resource::Nofile, Rlimit { current: most, maximum: most })?)
}

/// Claims the data directory of a replica or a node.
async fn claim_for_cluster(data: &DataDir) -> Result<File> {
    let path = data.path().display();
    ensure!(
        !data.join(database::CATALOG).exists(),
        "{path} is a single machine's data directory or a backup; give this another with --data-dir"
    );
    data.claim().await?.with_context(|| format!("the data directory {path} is in use"))
}
