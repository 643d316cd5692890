//! The commands and flags for tasks, caches and recordings.

use super::{CommandOptions, CreateOptions, Format};
use crate::units;
use clap::{Args, Subcommand};
use std::{path::PathBuf, time::Duration};

#[derive(Args, Default)]
pub struct FarmOptions {
    /// Take a snapshot at the end of each turn that has changed something
    #[arg(long)]
    pub turn_snapshots: bool,
    /// Share the results of `coppice step` with the sandboxes that name the same cache
    #[arg(long, value_name = "NAME")]
    pub step_cache: Option<String>,
    /// Share package files with the team's other sandboxes
    #[arg(long)]
    pub download_cache: bool,
    /// Keep its commands and its traffic for `coppice replay`
    #[arg(long)]
    pub record: bool,
    /// Pin its clock's start, random bytes, time zone, locale and hash seeds
    #[arg(long)]
    pub reproducible: bool,
    /// [default: 0]
    #[arg(long, value_name = "N", requires = "reproducible")]
    pub seed: Option<u32>,
    /// What its clock starts at: a date or an RFC 3339 time [default: now]
    #[arg(long, value_name = "TIME", requires = "reproducible")]
    pub start_time: Option<String>,
}

#[derive(Args)]
pub struct StepOptions {
    /// It changes nothing, so the steps after it are the same with or without it
    #[arg(long)]
    pub read_only: bool,
    #[command(flatten)]
    pub command: CommandOptions,
    /// Set a variable for this command
    #[arg(short, long, value_name = "K=V", value_parser = units::pair)]
    pub env: Vec<(String, String)>,
    pub sandbox: String,
    #[arg(required = true, trailing_var_arg = true, value_name = "CMD")]
    pub argv: Vec<String>,
}

#[derive(Args)]
pub struct SubmitOptions {
    /// How many rollouts start together
    #[arg(short = 'n', long, default_value_t = 1)]
    pub count: u32,
    /// Stop what has not ended this long from now [default: 1d]
    #[arg(long, value_name = "TIME", value_parser = units::duration)]
    pub deadline: Option<Duration>,
    /// Start only once this task has succeeded
    #[arg(long, value_name = "TASK")]
    pub after: Vec<String>,
    /// Keep this file or directory of each rollout
    #[arg(long, value_name = "PATH")]
    pub collect: Vec<String>,
    /// How often a rollout may start, if the platform keeps failing [default: 5]
    #[arg(long, value_name = "N")]
    pub max_attempts: Option<u32>,
    #[command(flatten)]
    pub create: CreateOptions,
    #[command(flatten)]
    pub command: CommandOptions,
    #[arg(required = true, trailing_var_arg = true, value_name = "CMD")]
    pub argv: Vec<String>,
}

#[derive(Subcommand)]
pub enum TaskCommand {
    /// Queue a command for a group of sandboxes, and print the task's id
    ///
    /// It takes the flags of `create`, but for --name, --ttl, --on-expiry, --wait, --restore and --step-cache.
    Submit(Box<SubmitOptions>),
    /// List tasks
    Ls(Format),
    /// Show a task
    Inspect {
        task: String,
        #[command(flatten)]
        format: Format,
    },
    /// Print each rollout as it ends. Exits with 0 if all succeed, and with 125 if only the platform has failed
    Results {
        task: String,
        /// Put each rollout's output and collected files in DIR/INDEX
        #[arg(long, value_name = "DIR")]
        save: Option<PathBuf>,
        #[command(flatten)]
        format: Format,
    },
    /// Stop tasks, and remove their sandboxes
    Cancel {
        #[arg(required = true, value_name = "TASK")]
        tasks: Vec<String>,
    },
}

#[derive(Subcommand)]
pub enum RecordingsCommand {
    /// List recordings
    Ls(Format),
    /// Show a recording's steps
    Inspect {
        recording: String,
        #[command(flatten)]
        format: Format,
    },
    /// Remove recordings, with their snapshots
    Rm {
        #[arg(required = true, value_name = "RECORDING")]
        recordings: Vec<String>,
    },
}
