//! Arguments for snapshots, volumes and the store.

use super::Format;
use crate::units;
use clap::Subcommand;
use std::time::Duration;

#[derive(Subcommand)]
pub enum SnapshotsCommand {
    /// List snapshots
    Ls {
        /// Only those taken of this sandbox
        #[arg(long)]
        sandbox: Option<String>,
        #[command(flatten)]
        format: Format,
    },
    /// Show a snapshot
    Inspect {
        snapshot: String,
        #[command(flatten)]
        format: Format,
    },
    /// Keep a snapshot, even that of a fork or pause, and change its name or TTL
    Keep {
        snapshot: String,
        /// A name to use in place of its id
        #[arg(long)]
        name: Option<String>,
        /// Remove it this long from now [default: never, but --name alone leaves its TTL]
        #[arg(long, value_name = "TIME", value_parser = units::duration)]
        ttl: Option<Duration>,
    },
    /// Remove snapshots. Their children stay
    Rm {
        #[arg(required = true, value_name = "SNAPSHOT")]
        snapshots: Vec<String>,
    },
}

#[derive(Subcommand)]
pub enum VolumeCommand {
    /// Create an empty volume and print its id
    Create {
        name: String,
        /// Only what is written is stored [default: 8GiB]
        #[arg(long, value_name = "SIZE", value_parser = units::size)]
        size: Option<u64>,
    },
    /// List volumes
    Ls(Format),
    /// Show a volume
    Inspect {
        volume: String,
        #[command(flatten)]
        format: Format,
    },
    /// Remove volumes. Snapshots keep their own copies
    Rm {
        #[arg(required = true, value_name = "VOLUME")]
        volumes: Vec<String>,
    },
}

#[derive(Subcommand)]
pub enum StoreCommand {
    /// Show what is stored and what is cached
    Stats(Format),
    /// Free what nothing holds, and repack sparse layers
    Gc(Format),
    /// Read everything back and check it. Exits with 1 if anything is damaged
    Verify(Format),
}
