//! The commands for a sandbox's grant and history.

use super::Format;
use clap::{Args, Subcommand};
use coppice_policy::Rule;
use std::{net::IpAddr, path::PathBuf};

#[derive(Subcommand)]
pub enum GrantCommand {
    /// Print a sandbox's grant, as a file that `grant set` takes
    Show {
        sandbox: String,
        #[command(flatten)]
        format: Format,
    },
    /// Replace a sandbox's grant, and close the connections that the new one does not allow
    #[command(override_usage = "coppice grant set <SANDBOX> [FILE] [--allow <HOST[:PORT]>]...")]
    #[command(group(clap::ArgGroup::new("new").required(true).multiple(true)))]
    Set {
        sandbox: String,
        /// A TOML file of what it may reach
        #[arg(group = "new", conflicts_with = "grant")]
        file: Option<PathBuf>,
        /// The same as FILE
        #[arg(long, group = "new", value_name = "FILE")]
        grant: Option<PathBuf>,
        /// Let it reach this host, by default on ports 80 and 443
        #[arg(long, group = "new", value_name = "HOST[:PORT]")]
        allow: Vec<Rule>,
    },
    /// Say what would be decided, and send nothing. Exits with 0, 1 or 2 for allow, deny or defer
    #[command(override_usage = "coppice grant check [OPTIONS] <SANDBOX> [METHOD] <URL>\n       \
                                coppice grant check [OPTIONS] <SANDBOX> <HOST:PORT>\n       \
                                coppice grant check [OPTIONS] <SANDBOX> --tool <NAME> [--args <JSON>]")]
    Check(Box<CheckOptions>),
    /// List the changes of a sandbox's grant, oldest first
    Changes {
        sandbox: String,
        #[command(flatten)]
        format: Format,
    },
    /// Take a sandbox's grant away, with all that was delegated from it, and close their connections
    Revoke {
        sandbox: String,
        /// Only cut it down to what it was before this change
        #[arg(long, value_name = "N")]
        change: Option<u64>,
    },
}

#[derive(Args)]
pub struct CheckOptions {
    pub sandbox: String,
    /// A URL to GET, HOST:PORT for a bare connection, or the method for the URL that follows
    #[arg(value_name = "REQUEST", required_unless_present = "tool", conflicts_with = "tool")]
    pub request: Option<String>,
    #[arg(hide = true)]
    pub url: Option<String>,
    /// Check a call of this tool instead
    #[arg(long, value_name = "NAME")]
    pub tool: Option<String>,
    /// The tool's arguments: a JSON object, or @FILE
    #[arg(long, value_name = "JSON", conflicts_with = "request")]
    pub args: Option<String>,
    /// What the host's name resolves to [default: its entry in gate.hosts, or a public address]
    #[arg(long, conflicts_with = "tool")]
    pub address: Option<IpAddr>,
    /// Try this grant in place of the sandbox's own
    #[arg(long, value_name = "FILE")]
    pub grant: Option<PathBuf>,
    #[command(flatten)]
    pub format: Format,
}

#[derive(Subcommand)]
pub enum HistoryCommand {
    /// Remove labels from a sandbox's history. Its snapshots keep theirs
    Clear {
        #[arg(value_name = "SANDBOX")]
        holder: String,
        #[arg(required = true, value_name = "LABEL")]
        labels: Vec<String>,
        /// Take SANDBOX as the id of a key
        #[arg(long)]
        key: bool,
        /// Why. It goes on record
        #[arg(long, value_name = "TEXT")]
        reason: String,
    },
}
