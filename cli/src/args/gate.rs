//! The commands for secrets and the authority.

use super::Format;
use clap::{Args, Subcommand};

#[derive(Subcommand)]
pub enum SecretCommand {
    /// Store a secret, reading its value from stdin. With only a name, rotate one and keep its terms
    Set {
        name: String,
        /// A host that it may be sent to
        #[arg(long = "host", num_args = 1.., value_name = "HOST", requires = "scheme")]
        hosts: Vec<String>,
        /// bearer, basic:USER, header:NAME, sigv4 for a value of ACCESS_KEY_ID:SECRET_ACCESS_KEY, or rules
        #[arg(long = "as", value_name = "SCHEME", requires = "hosts")]
        scheme: Option<String>,
        /// A variable that gets a placeholder in the guest [default: one made from the name]
        #[arg(long, value_name = "NAME", requires = "hosts")]
        env: Vec<String>,
        /// Let it go over HTTP without TLS
        #[arg(long, requires = "hosts")]
        allow_plaintext: bool,
    },
    /// Log in to an OAuth provider once. The server keeps the token fresh
    Login(Box<LoginOptions>),
    /// List secrets, without their values
    Ls(Format),
    /// Remove secrets
    Rm {
        #[arg(required = true, value_name = "NAME")]
        names: Vec<String>,
    },
}

#[derive(Args)]
#[command(group(clap::ArgGroup::new("way").required(true).multiple(true)))]
pub struct LoginOptions {
    pub name: String,
    /// A host that the token may be sent to
    #[arg(long = "host", required = true, num_args = 1.., value_name = "HOST")]
    pub hosts: Vec<String>,
    /// bearer, basic:USER or header:NAME [default: bearer]
    #[arg(long = "as", value_name = "SCHEME")]
    pub scheme: Option<String>,
    /// A variable that gets a placeholder in the guest [default: one made from the name]
    #[arg(long, value_name = "NAME")]
    pub env: Vec<String>,
    /// Where the provider gives out tokens
    #[arg(long, value_name = "URL")]
    pub token_url: String,
    /// The client that you registered with the provider
    #[arg(long, value_name = "ID")]
    pub client_id: String,
    /// Read the client's secret from stdin. With neither URL below, log in by client credentials
    #[arg(long, group = "way")]
    pub client_secret_stdin: bool,
    /// What to ask for. Repeat it for more
    #[arg(long = "scope", value_name = "SCOPE")]
    pub scopes: Vec<String>,
    /// Log in by a code that you type on any device
    #[arg(long, group = "way", value_name = "URL", conflicts_with = "authorize_url")]
    pub device_url: Option<String>,
    /// Log in with a browser on this machine
    #[arg(long, group = "way", value_name = "URL")]
    pub authorize_url: Option<String>,
    /// Where the browser comes back to [default: http://127.0.0.1:PORT/callback, on a free port]
    #[arg(long, value_name = "URL", requires = "authorize_url")]
    pub redirect_uri: Option<String>,
}

#[derive(Subcommand)]
pub enum CaCommand {
    /// Print the certificate that guests trust
    Show(Format),
    /// Replace the authority. Running programs and old snapshots go on working
    Rotate {
        /// Do not have the old authority vouch for the new one. Running programs then fail until restarted
        #[arg(long)]
        no_bridge: bool,
    },
}
