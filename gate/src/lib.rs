//! The gate: the one way out of a sandbox. It takes streams and an identity, and knows no VMM.
//!
//! Every look-up, connection, HTTP request and tool call takes the same path: canonicalise, decide, reserve,
//! record, and only then act. Dialling needs a [`Cleared`](record::Cleared) decision, which only recording an allow
//! produces.

pub mod audit;
mod authority;
mod buffer;
mod charter;
mod conduct;
mod connection;
mod defer;
mod destination;
mod fetch;
mod http;
mod lease;
mod ledger;
mod limits;
mod model;
mod names;
mod record;
mod secret;
mod shelf;
pub mod sniff;
mod tool;
mod upstream;

pub use authority::Authority;
pub use charter::{Charter, Policies};
pub use conduct::Conduct;
pub use defer::{MAX_DEFERRED, wait_of};
pub use fetch::{Errand, FetchError, route_of};
pub use http::{Body, Failure, Route, message, wire};
pub use lease::Lease;
pub use ledger::Ledger;
pub use limits::{DEFAULT_LIMITS, MAX_CONNECTIONS};
pub use record::{Action, Refusal};
pub use secret::{Secret, Secrets};
pub use shelf::Shelf;
pub use tool::{MAX_TOOL_MESSAGE, ToolLeave, ToolStep};
pub use upstream::{Proxy, Upstream};

use audit::{Decision, Spool};
use coppice_policy::{Limits, Network, Policy};
use parking_lot::{Mutex, RwLock};
use std::sync::Arc;
use tokio::{
    io::{AsyncRead, AsyncWrite},
    sync::watch,
};

#[derive(Debug, thiserror::Error)]
pub enum SetupError {
    #[error("the gate's authority: {0}")]
    Authority(#[from] rcgen::Error),
    #[error("the gate's TLS settings: {0}")]
    Tls(#[from] rustls::Error),
    #[error("gate.extra_ca holds no PEM certificate")]
    ExtraCa,
    #[error(
        "gate.proxy must be http://HOST:PORT or https://HOST:PORT, with any USER:PASSWORD@ percent-encoded"
    )]
    Proxy,
}

pub trait Duplex: AsyncRead + AsyncWrite + Unpin + Send + 'static {}
impl<T: AsyncRead + AsyncWrite + Unpin + Send + 'static> Duplex for T {}

/// What all the gates of one node share.
pub struct Node {
    pub network: RwLock<Network>,
    /// For each sandbox. A grant can only lower them.
    pub limits: Limits,
    pub authority: watch::Sender<Arc<Authority>>,
    pub upstream: Upstream,
    pub spool: Spool,
    pub policies: Policies,
}

/// One sandbox's gate, or one for a call that the service makes.
pub struct Gate {
    node: Arc<Node>,
    team: String,
    charter: watch::Sender<Arc<Charter>>,
    policy: watch::Sender<Arc<Policy>>,
    ledger: Option<Ledger>,
    block: Arc<ledger::Block>,
    room: buffer::Room,
    secrets: secret::Cache,
    names: names::Names,
    meters: Arc<limits::Meters>,
    pool: http::Pool,
    pub conduct: Arc<Conduct>,
    keeping: Option<Arc<shelf::Keeping>>,
    lease: Lease,
    /// What each of its records starts from.
    notes: Mutex<Decision>,
    /// The trace that its decisions join.
    traceparent: Mutex<Option<String>>,
}

impl Gate {
    pub fn new(node: Arc<Node>, charter: Charter, secrets: Secrets) -> Gate {
        Gate {
            team: charter.team.clone(),
            policy: node.policies.of(&charter.team),
            meters: Arc::new(limits::Meters::new(charter.mandate.grant.limits.within(node.limits))),
            charter: watch::Sender::new(charter.into()),
            ledger: None,
            block: Default::default(),
            room: Default::default(),
            secrets: secret::Cache::new(secrets),
            names: Default::default(),
            pool: Default::default(),
            conduct: Default::default(),
            keeping: None,
            lease: Lease::endless(),
            notes: Mutex::default(),
            traceparent: Mutex::default(),
            node,
        }
    }

    /// While the lease has lapsed, it allows nothing and keeps no connection open.
    pub fn under(self, lease: Lease) -> Gate {
        Gate { lease, ..self }
    }

    /// Without a ledger it denies what needs a budget, an approval or a label, and has no tools.
    pub fn governed(self, ledger: Ledger) -> Gate {
        Gate { ledger: Some(ledger), ..self }
    }

    /// For the service's own requests, which the team's policy is not about.
    pub fn unpoliced(self) -> Gate {
        Gate { policy: Default::default(), ..self }
    }

    /// Changes what all its later records say.
    pub fn note(&self, change: impl FnOnce(&mut Decision)) {
        change(&mut self.notes.lock());
    }

    /// Its decisions join the current trace, until the next call.
    pub fn join_trace(&self) {
        *self.traceparent.lock() = coppice_telemetry::traceparent();
    }

    pub fn team(&self) -> &str {
        &self.team
    }

    /// The next request fetches its secret afresh.
    pub fn forget_secrets(&self) {
        self.secrets.clear();
    }
}
