//! The commands for a team's policy, and for the prices that budgets go by.

use super::Format;
use clap::Subcommand;
use std::path::PathBuf;

#[derive(Subcommand)]
pub enum PolicyCommand {
    /// Replace the policy with a Cedar file, and print its version. An empty file removes the policy
    Set { file: PathBuf },
    /// Print the policy, as a file that `policy set` takes
    Show {
        /// [default: the current one]
        version: Option<u64>,
        #[command(flatten)]
        format: Format,
    },
    /// List the versions, oldest first
    Ls(Format),
    /// List the recorded decisions on which a Cedar file's verdict would differ from the policy's
    Test {
        file: PathBuf,
        /// Only this sandbox's decisions
        #[arg(long)]
        sandbox: Option<String>,
        /// How many of the latest decisions [default: 10000]
        #[arg(long, value_name = "N")]
        count: Option<u32>,
        #[command(flatten)]
        format: Format,
    },
    /// Take back what one version widened, and print the new version. Comments are lost
    Revoke { version: u64 },
}

#[derive(Subcommand)]
pub enum PricesCommand {
    /// Replace the whole table with a TOML file
    Set { file: PathBuf },
    /// Print the table, as a file that `prices set` takes
    Show(Format),
}
