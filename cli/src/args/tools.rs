//! The commands for MCP servers and their tools.

use super::{Format, Reach};
use crate::units;
use clap::{Args, Subcommand};
use std::{path::PathBuf, time::Duration};

#[derive(Subcommand)]
pub enum ToolCommand {
    /// Register an MCP server, or replace all its settings, and print its name
    Add(Box<ToolServerOptions>),
    /// List the tools that your key's ceiling could allow
    Ls {
        /// Those that this sandbox's grant could allow
        #[arg(long)]
        sandbox: Option<String>,
        /// List the servers instead
        #[arg(long, conflicts_with = "sandbox")]
        servers: bool,
        #[command(flatten)]
        format: Format,
    },
    /// Call a tool and print its result. Exits with 1 if it is refused, still waits, or fails
    Call(CallOptions),
    /// Show a server, and how what it offers differs from what has been accepted
    Inspect {
        #[arg(value_name = "SERVER")]
        name: String,
        #[command(flatten)]
        format: Format,
    },
    /// Accept the tools that a server offers now
    Accept {
        #[arg(value_name = "SERVER")]
        name: String,
        /// Fail unless the offer has this digest, which `tool inspect` shows
        #[arg(long, value_name = "DIGEST")]
        offer: Option<String>,
    },
    /// Remove servers
    Rm {
        #[arg(required = true, value_name = "SERVER")]
        names: Vec<String>,
    },
}

#[derive(Args)]
pub struct ToolServerOptions {
    pub name: String,
    /// Where a remote server speaks Streamable HTTP
    #[arg(long, required_unless_present_any = ["command", "file"], conflicts_with = "command")]
    pub url: Option<String>,
    /// The secret that the gate adds for a remote server
    #[arg(long, value_name = "NAME")]
    pub secret: Option<String>,
    /// A TOML file of its tools' terms, and of any settings that no flag gives
    #[arg(long)]
    pub file: Option<PathBuf>,
    /// What a local server's sandbox starts from [default: base]
    #[arg(long, value_name = "NAME")]
    pub template: Option<String>,
    /// Start it from an image instead, which is pulled on first use
    #[arg(long, value_name = "REF", conflicts_with = "template")]
    pub image: Option<String>,
    /// Set a variable for a local server
    #[arg(short, long, value_name = "K=V", value_parser = units::pair)]
    pub env: Vec<(String, String)>,
    /// [default: the template's, or 512MiB]
    #[arg(long, value_name = "SIZE", value_parser = units::size)]
    pub memory: Option<u64>,
    #[command(flatten)]
    pub reach: Reach,
    /// A local server, which speaks on its stdin and stdout
    #[arg(last = true, value_name = "CMD")]
    pub command: Vec<String>,
}

#[derive(Args)]
pub struct CallOptions {
    #[arg(value_name = "SERVER.TOOL")]
    pub tool: String,
    /// Its arguments: a JSON object, or @FILE
    #[arg(value_name = "JSON")]
    pub arguments: Option<String>,
    /// Call it under this sandbox's grant, budget and history [default: under your key's]
    #[arg(long)]
    pub sandbox: Option<String>,
    /// What the call is for. It is recorded, and shown to an approver
    #[arg(long, value_name = "TEXT")]
    pub intent: Option<String>,
    /// How long to wait if it is deferred, up to 5m [default: 20s]
    #[arg(long, value_name = "TIME", value_parser = units::duration)]
    pub wait: Option<Duration>,
    #[command(flatten)]
    pub format: Format,
}
