//! The options of `coppice mcp`.

use super::CreateOptions;
use clap::Args;

#[derive(Args)]
pub struct McpOptions {
    /// Let the agent also use, fork and rewind this sandbox, but not remove it
    #[arg(long)]
    pub sandbox: Vec<String>,
    /// How many sandboxes of its own the agent may have at once
    #[arg(long, value_name = "N", default_value_t = 16)]
    pub max_sandboxes: usize,
    /// Leave the agent's sandboxes and snapshots when it disconnects
    #[arg(long)]
    pub keep: bool,
    #[command(flatten, next_help_heading = "What each new sandbox gets")]
    pub create: CreateOptions,
}
