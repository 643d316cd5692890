//! The commands for teams, their quotas, their keys and their usage.

use super::{ConfigFile, Format};
use crate::units;
use clap::{Args, Subcommand};
use coppice_policy::Rule;
use std::{path::PathBuf, time::Duration};

#[derive(Subcommand)]
pub enum TeamCommand {
    /// Create a team and print its id
    Create {
        name: String,
        #[command(flatten)]
        quota: QuotaOptions,
    },
    /// List teams, with what each uses of its quotas
    Ls(Format),
    /// Remove teams that have nothing left
    Rm {
        #[arg(required = true, value_name = "TEAM")]
        teams: Vec<String>,
    },
    /// Change a team's quotas, each of which can be `none`. Those that are not named stay
    Quota {
        team: String,
        #[command(flatten)]
        quota: QuotaOptions,
    },
    /// Print your team's quotas, and the grant that bounds E2B's clients, as a file that `team set` takes
    Show(Format),
    /// Give E2B's clients this in place of the whole internet, from their next sandbox or build on
    #[command(group(clap::ArgGroup::new("new").required(true).multiple(true)))]
    Set {
        /// A TOML file of what they may reach
        #[arg(long, group = "new", value_name = "FILE")]
        e2b_grant: Option<PathBuf>,
        /// Let them reach this host, by default on ports 80 and 443
        #[arg(long, group = "new", value_name = "HOST[:PORT]")]
        e2b_allow: Vec<Rule>,
    },
    /// Give them every public address again
    Reset,
}

/// A quota, or none.
#[derive(Clone, Copy)]
pub struct Limit(pub Option<u64>);

fn count(text: &str) -> Result<Limit, String> {
    let number = (text != "none").then(|| text.parse()).transpose();
    number.map(Limit).map_err(|_| "write a whole number, or none".into())
}

fn size(text: &str) -> Result<Limit, String> {
    let bytes = (text != "none").then(|| units::size(text)).transpose();
    bytes.map(Limit).map_err(|why| format!("{why}, or none"))
}

#[derive(Args)]
pub struct QuotaOptions {
    /// Sandboxes that are starting or running
    #[arg(long, value_name = "N", value_parser = count)]
    pub sandboxes: Option<Limit>,
    /// Their CPUs
    #[arg(long, value_name = "N", value_parser = count)]
    pub cpus: Option<Limit>,
    /// Their memory
    #[arg(long, value_name = "SIZE", value_parser = size)]
    pub memory: Option<Limit>,
    /// What it keeps in the store
    #[arg(long, value_name = "SIZE", value_parser = size)]
    pub stored: Option<Limit>,
    /// Requests to the API in a second
    #[arg(long, value_name = "N", value_parser = count)]
    pub rate: Option<Limit>,
    /// Its weight against other teams when they wait for room. None is 1
    #[arg(long, value_name = "N", value_parser = count)]
    pub share: Option<Limit>,
}

#[derive(Subcommand)]
pub enum KeyCommand {
    /// Make a key and print its secret, which is shown only this once
    Create(KeyOptions),
    /// List keys, without their secrets
    Ls {
        /// For operators [default: your own]
        #[arg(long)]
        team: Option<String>,
        #[command(flatten)]
        format: Format,
    },
    /// Revoke keys, and those that were made with them
    Revoke {
        #[arg(required = true, value_name = "ID")]
        keys: Vec<String>,
    },
    /// Print a new operator's key for a cluster. It needs the database and the master key, and no server
    Bootstrap(ConfigFile),
}

#[derive(Args)]
pub struct KeyOptions {
    pub name: String,
    /// [default: member, or with --from agent]
    #[arg(long, value_parser = ["admin", "member", "approver", "viewer", "agent"])]
    pub role: Option<String>,
    /// Delegate from this sandbox: the key can only call tools, within that one's grant and budget
    #[arg(long, value_name = "SANDBOX")]
    pub from: Option<String>,
    /// A TOML file of the most that it may call, and that its sandboxes and builds may be granted
    #[arg(long, value_name = "FILE")]
    pub ceiling: Option<PathBuf>,
    /// Put this host in its ceiling, by default on ports 80 and 443
    #[arg(long, value_name = "HOST[:PORT]")]
    pub allow: Vec<Rule>,
    /// [default: never, or with --from 1h]
    #[arg(long, value_name = "TIME", value_parser = units::duration)]
    pub ttl: Option<Duration>,
    /// Give it no secret, and print its id. Any OIDC token with this claim stands for it
    #[arg(long, value_name = "NAME=VALUE")]
    pub claim: Option<String>,
    /// For operators [default: your own]
    #[arg(long)]
    pub team: Option<String>,
}

#[derive(Args)]
pub struct UsageOptions {
    /// team, sandbox or label:NAME [default: team]
    #[arg(long)]
    pub by: Option<String>,
    /// In RFC 3339, or a date [default: 30 days ago]
    #[arg(long, value_name = "TIME", value_parser = units::moment)]
    pub from: Option<String>,
    /// [default: now]
    #[arg(long, value_name = "TIME", value_parser = units::moment)]
    pub to: Option<String>,
    /// For operators: another team, or * for all
    #[arg(long)]
    pub team: Option<String>,
    #[command(flatten)]
    pub format: Format,
}
