//! Arguments for making a sandbox and running commands in it.

use super::{FarmOptions, PlacementOptions};
use crate::units;
use clap::Args;
use coppice_policy::Rule;
use coppice_proto::api::Mount;
use std::{path::PathBuf, time::Duration};

#[derive(Args, Default)]
pub struct Boot {
    /// Boot from the snapshot's disk and drop its RAM and processes, as on another CPU, VMM or shape
    #[arg(long)]
    pub cold_boot: bool,
}

#[derive(Args, Default)]
pub struct CreateOptions {
    /// [default: base]
    #[arg(long, value_name = "NAME")]
    pub template: Option<String>,
    /// Start from an image instead, which is pulled on first use
    #[arg(long, value_name = "REF", conflicts_with = "template")]
    pub image: Option<String>,
    /// Start from a snapshot instead
    #[arg(long, value_name = "SNAPSHOT", conflicts_with_all = ["template", "image"])]
    pub from: Option<String>,
    #[command(flatten)]
    pub boot: Boot,
    /// Mount a volume: for writing, or with :ro for reading
    #[arg(short, long, value_name = "NAME:PATH[:ro]", value_parser = units::mount)]
    pub volume: Vec<Mount>,
    /// A name to use in place of its id
    #[arg(long)]
    pub name: Option<String>,
    #[command(flatten)]
    pub shape: ShapeOptions,
    /// How long it may run [default: 1h]
    #[arg(long, value_name = "TIME", value_parser = units::duration)]
    pub ttl: Option<Duration>,
    /// What happens when the TTL ends [default: pause]
    #[arg(long, value_parser = ["pause", "pause_disk", "delete"])]
    pub on_expiry: Option<String>,
    /// Set a variable for every command
    #[arg(short, long, value_name = "K=V", value_parser = units::pair)]
    pub env: Vec<(String, String)>,
    /// A label to find it and count its usage by
    #[arg(long, value_name = "K=V", value_parser = units::pair)]
    pub label: Vec<(String, String)>,
    /// Delegate from this sandbox. The grant must allow no more than that one's, which is the default
    #[arg(long, value_name = "SANDBOX")]
    pub parent: Option<String>,
    #[command(flatten)]
    pub reach: Reach,
    #[command(flatten)]
    pub placement: PlacementOptions,
    #[command(flatten)]
    pub farm: FarmOptions,
}

#[derive(Args, Default)]
pub struct ShapeOptions {
    /// [default: the template's, or 1]
    #[arg(long, value_name = "N")]
    pub cpus: Option<u32>,
    /// [default: the template's, or 512MiB]
    #[arg(long, value_name = "SIZE", value_parser = units::size)]
    pub memory: Option<u64>,
    /// [default: the template's, or 8GiB]
    #[arg(long, value_name = "SIZE", value_parser = units::size)]
    pub disk: Option<u64>,
}

#[derive(Args, Default)]
pub struct Reach {
    /// Let it reach this host, by default on ports 80 and 443
    #[arg(long, value_name = "HOST[:PORT]")]
    pub allow: Vec<Rule>,
    /// A TOML file of what it may reach
    #[arg(long, value_name = "FILE")]
    pub grant: Option<PathBuf>,
}

#[derive(Args, Default)]
pub struct ExecOptions {
    /// Pass stdin to the command
    #[arg(short, long)]
    pub interactive: bool,
    /// Run it on a terminal
    #[arg(short, long)]
    pub tty: bool,
    #[command(flatten)]
    pub command: CommandOptions,
}

#[derive(Args, Default)]
pub struct CommandOptions {
    /// A name or number, with an optional :GROUP
    #[arg(short, long)]
    pub user: Option<String>,
    /// [default: the template's, or the user's home]
    #[arg(short, long, value_name = "DIR")]
    pub workdir: Option<String>,
    /// Kill it and all its descendants after this long, and exit with 124
    #[arg(long, value_name = "TIME", value_parser = units::duration)]
    pub timeout: Option<Duration>,
}

impl CommandOptions {
    pub fn timeout_ms(&self) -> Option<u64> {
        self.timeout.map(|timeout| timeout.as_millis().try_into().unwrap_or(u64::MAX))
    }
}
