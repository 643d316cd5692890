//! The commands for deferred calls.

use super::Format;
use clap::{Args, Subcommand};

#[derive(Subcommand)]
pub enum ApprovalsCommand {
    /// List deferred calls, the most urgent first
    Ls {
        /// all, pending, held, released, running, done, denied, expired, dropped or unknown [default: pending]
        #[arg(long)]
        state: Option<String>,
        /// Only this sandbox's or agent's
        #[arg(long)]
        sandbox: Option<String>,
        #[command(flatten)]
        format: Format,
    },
    /// Show the exact request, with the goal and the stated intent
    Inspect {
        #[arg(value_name = "ID")]
        approval: String,
        #[command(flatten)]
        format: Format,
    },
    /// Let a call run, once
    Approve(ReviewOptions),
    /// Refuse a call
    Deny(ReviewOptions),
    /// Send each pending call to a URL, and print the new signing secret. With no URL, show the webhook
    Webhook {
        url: Option<String>,
        /// Let its reply approve or deny the call
        #[arg(long, requires = "url")]
        decides: bool,
        /// Remove the webhook
        #[arg(long, conflicts_with_all = ["url", "decides"])]
        off: bool,
        #[command(flatten)]
        format: Format,
    },
}

#[derive(Args)]
pub struct ReviewOptions {
    #[arg(value_name = "ID")]
    pub approval: String,
    /// Fail unless the request has this digest
    #[arg(long)]
    pub digest: Option<String>,
    /// The caller is shown it with a denial
    #[arg(long, value_name = "TEXT")]
    pub comment: Option<String>,
}
