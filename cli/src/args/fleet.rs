//! The commands and flags for a cluster's nodes.

use super::{Format, ServerOptions};
use crate::units;
use clap::{Args, Subcommand};
use std::{path::PathBuf, time::Duration};

#[derive(Args)]
pub struct ConfigFile {
    /// The control plane's configuration
    #[arg(long, value_name = "FILE")]
    pub config: Option<PathBuf>,
}

impl From<ConfigFile> for ServerOptions {
    fn from(file: ConfigFile) -> Self {
        ServerOptions { vmm: None, config: file.config }
    }
}

#[derive(Subcommand)]
pub enum NodesCommand {
    /// List nodes
    Ls(Format),
    /// Print a token that lets one node join
    Token {
        /// [default: 1h]
        #[arg(long, value_name = "TIME", value_parser = units::duration)]
        ttl: Option<Duration>,
    },
    /// Move a node's sandboxes to others, and give it no new ones
    Drain {
        node: String,
        /// Return while they are still moving
        #[arg(long)]
        no_wait: bool,
        /// Let it take sandboxes again
        #[arg(long)]
        undo: bool,
    },
    /// Remove a node. It needs a new token to come back
    Rm {
        node: String,
        /// Also if it may be running sandboxes, which are then lost. Make sure that the machine is off
        #[arg(long)]
        force: bool,
    },
}

#[derive(Args, Default, PartialEq)]
pub struct PlacementOptions {
    /// Run it only on a node that has this label
    #[arg(long, value_name = "K=V", value_parser = units::pair)]
    pub node_label: Vec<(String, String)>,
    /// Set this much aside for it [default: its memory over the node's overcommit]
    #[arg(long, value_name = "SIZE", value_parser = units::size)]
    pub memory_request: Option<u64>,
    /// Of the team's sandboxes that wait for room, the highest goes first [default: 0]
    #[arg(long, value_name = "N", allow_negative_numbers = true)]
    pub priority: Option<i32>,
    /// How long to wait for room [default: 30s]
    #[arg(long, value_name = "TIME", value_parser = units::duration)]
    pub wait: Option<Duration>,
    /// If it is lost, rewind it to its last durable snapshot, on any node
    #[arg(long)]
    pub restore: bool,
}
