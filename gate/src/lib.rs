//! The gate: the one way out of a sandbox. It takes streams and an identity, and knows no VMM.
//!
//! Every look-up, connection and HTTP request takes the same path: canonicalise, decide, record, and
//! only then act. Dialling needs a [`Cleared`](record::Cleared) decision, which only recording an allow
//! produces.

pub mod audit;
mod authority;
mod connection;
mod destination;
mod fetch;
mod http;
mod lease;
mod limits;
mod names;
mod record;
mod secret;
pub mod sniff;
mod upstream;

pub use authority::Authority;
pub use fetch::{Errand, FetchError};
pub use http::{Body, wire};
pub use lease::Lease;
pub use limits::{DEFAULT_LIMITS, MAX_CONNECTIONS};
pub use secret::{Secret, Secrets};
pub use upstream::{Proxy, Upstream};

use audit::Spool;
use coppice_policy::{Grant, Limits, Network};
use parking_lot::{Mutex, RwLock};
use std::{io, sync::Arc};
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
}

/// One sandbox's gate.
pub struct Gate {
    node: Arc<Node>,
    team: String,
    sandbox: String,
    grant: watch::Sender<Arc<Grant>>,
    secrets: secret::Cache,
    names: names::Names,
    meters: Arc<limits::Meters>,
    pool: http::Pool,
    lease: Lease,
    /// The trace that its decisions join.
    traceparent: Mutex<Option<String>>,
}

impl Gate {
    pub fn new(node: Arc<Node>, team: String, sandbox: String, grant: Grant, secrets: Secrets) -> Gate {
        Gate {
            team,
            sandbox,
            meters: Arc::new(limits::Meters::new(grant.limits.within(node.limits))),
            grant: watch::Sender::new(grant.into()),
            secrets: secret::Cache::new(secrets),
            names: Default::default(),
            pool: Default::default(),
            lease: Lease::endless(),
            traceparent: Mutex::default(),
            node,
        }
    }

    /// While the lease has lapsed, it allows nothing and keeps no connection open.
    pub fn under(self, lease: Lease) -> Gate {
        Gate { lease, ..self }
    }

    /// For a sandbox that must not act again.
    pub fn close(&self) {
        self.grant.send_replace(Arc::default());
    }

    /// Its decisions join the current trace, until the next call.
    pub fn join_trace(&self) {
        *self.traceparent.lock() = coppice_telemetry::traceparent();
    }

    pub fn team(&self) -> &str {
        &self.team
    }

    /// From now on every decision is `grant`'s, and connections that it does not allow close. Only a
    /// widening can fail, since that must be on record first.
    pub async fn set_grant(&self, grant: Grant) -> io::Result<()> {
        let (grant, widens) = (Arc::new(grant.clone()), self.grant().is_widened_by(&grant));
        if widens {
            self.record_grant(&grant, "widened").await?;
        }
        self.meters.set(grant.limits.within(self.node.limits));
        self.grant.send_replace(grant.clone());
        self.pool.clear();
        self.forget_secrets();
        if !widens && let Err(error) = self.record_grant(&grant, "narrowed").await {
            tracing::error!("cannot write the audit log: {error}");
        }
        Ok(())
    }

    /// The next request fetches its secret afresh.
    pub fn forget_secrets(&self) {
        self.secrets.clear();
    }

    fn grant(&self) -> Arc<Grant> {
        self.grant.borrow().clone()
    }
}
