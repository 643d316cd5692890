//! The commands for hosted agents.

use super::Format;
use clap::Subcommand;
use std::path::PathBuf;

#[derive(Subcommand)]
pub enum AgentCommand {
    /// Make or update the agent of each manifest, one at a time, and print its id
    Deploy {
        #[arg(required = true, value_name = "MANIFEST")]
        manifests: Vec<PathBuf>,
        /// [default: the file's name, without .toml]
        #[arg(long)]
        name: Option<String>,
    },
    /// List agents
    Ls(Format),
    /// Show what an agent waits for, its triggers and its manifest
    Inspect {
        agent: String,
        /// Show the manifest of this version
        #[arg(long, value_name = "N")]
        version: Option<u64>,
        #[command(flatten)]
        format: Format,
    },
    /// Give an agent a message, and print the id of its turn
    Send {
        agent: String,
        /// `-` reads it from stdin
        text: String,
        /// Print the turn's report instead. Exits with 1 if it fails
        #[arg(long)]
        wait: bool,
    },
    /// Answer the question that an agent has asked
    Answer {
        agent: String,
        /// `-` reads it from stdin
        text: String,
        /// Only if it is the question of this id
        #[arg(long, value_name = "ID")]
        question: Option<String>,
    },
    /// Show an agent's latest turns, step by step
    Logs {
        agent: String,
        /// How many
        #[arg(short = 'n', long, default_value_t = 10, value_parser = clap::value_parser!(u32).range(1..=1000))]
        turns: u32,
        /// Go on with each step as it ends
        #[arg(short, long)]
        follow: bool,
        #[command(flatten)]
        format: Format,
    },
    /// List one class of an agent's memory, or show an item
    Memory {
        agent: String,
        #[arg(value_parser = ["notes", "retrieved", "context", "records"], default_value = "notes")]
        class: String,
        /// A note's name, or a digest
        item: Option<String>,
        #[command(flatten)]
        format: Format,
    },
    /// Delete one class of an agent's memory, or an item
    Forget {
        agent: String,
        #[arg(value_parser = ["notes", "retrieved", "context", "records"])]
        class: String,
        /// A note's name, a digest or a turn's id
        item: Option<String>,
    },
    /// Cancel an agent's calls, revoke what it has delegated, remove its sandboxes, and list what can be undone
    Stop {
        #[arg(required = true, value_name = "AGENT")]
        agents: Vec<String>,
    },
    /// Stop agents, and remove them with their memory
    Rm {
        #[arg(required = true, value_name = "AGENT")]
        agents: Vec<String>,
    },
}
