//! The commands for the audit log.

use super::Format;
use clap::Subcommand;
use std::path::PathBuf;

#[derive(Subcommand)]
pub enum AuditCommand {
    /// List decisions, oldest first
    Ls {
        /// A sandbox or an agent, or the id of a build or key
        #[arg(long)]
        sandbox: Option<String>,
        /// Only this kind
        #[arg(long, value_parser = coppice_proto::DECISION_KINDS)]
        kind: Option<String>,
        /// Only this verdict
        #[arg(long, value_parser = ["allow", "deny", "defer"])]
        verdict: Option<String>,
        #[command(flatten)]
        format: Format,
    },
    /// Tell the story of one decision
    Why {
        decision: String,
        #[command(flatten)]
        format: Format,
    },
    /// Write the log to stdout as JSON Lines
    Export {
        /// Start after this position [default: at the oldest record that is kept]
        #[arg(long, value_name = "POSITION")]
        after: Option<u64>,
    },
    /// Check the log and print a checkpoint. Exits with 1 on any problem
    Verify {
        /// Check this export instead, with no server
        file: Option<PathBuf>,
        /// An earlier checkpoint, which the server's log must still pass through
        #[arg(long, conflicts_with = "file")]
        checkpoint: Option<String>,
        /// The key that must have signed FILE [default: the one that it names]
        #[arg(long, value_name = "KEY", requires = "file", conflicts_with = "checkpoint")]
        public_key: Option<String>,
        #[command(flatten)]
        format: Format,
    },
    /// Make the call that undoes a tool call, once, and print its result
    Compensate {
        decision: String,
        #[command(flatten)]
        format: Format,
    },
}
