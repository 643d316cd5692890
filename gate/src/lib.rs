//! The gate: the one way out of a sandbox. It takes streams and an identity, and knows no VMM.
//!
//! Every look-up, connection and HTTP request takes the same path: canonicalise, decide, record, and
//! only then act. Dialling needs a [`Cleared`] decision, which only recording an allow produces.

pub mod audit;
mod authority;
mod connection;
mod http;
mod secret;
mod upstream;

pub use authority::Authority;
pub use secret::Secret;
pub use upstream::Upstream;

use audit::{Action, Kind, Spool};
use coppice_policy::{Denial, Effect, Grant, Host, Network, Permit};
use coppice_proto::Id;
use futures_util::future::BoxFuture;
use lru::LruCache;
use parking_lot::Mutex;
use std::{
    net::IpAddr,
    num::NonZeroUsize,
    sync::Arc,
    time::{Duration, SystemTime},
};
use tokio::{sync::Semaphore, time::Instant};

const REMEMBERED_NAMES: NonZeroUsize = NonZeroUsize::new(256).unwrap();
/// Each holds a thread of the pool that the whole node shares.
const LOOKUPS_AT_ONCE: usize = 4;
const NAME_LIFETIME: Duration = Duration::from_secs(30);
/// Each decision costs a record, so a sandbox gets one per interval, after a burst.
const DECISION_INTERVAL: Duration = Duration::from_millis(1);
const DECISION_BURST: Duration = Duration::from_secs(2);

#[derive(Debug, thiserror::Error)]
pub enum SetupError {
    #[error("the gate's authority: {0}")]
    Authority(#[from] rcgen::Error),
    #[error("the gate's TLS settings: {0}")]
    Tls(#[from] rustls::Error),
    #[error("gate.extra_ca holds no PEM certificate")]
    ExtraCa,
}

/// What all the gates of one node share.
pub struct Node {
    pub network: Network,
    pub authority: Authority,
    pub upstream: Upstream,
    pub spool: Spool,
}

/// Fetches a secret by name.
pub type Secrets = Box<dyn Fn(String) -> BoxFuture<'static, Option<Secret>> + Send + Sync>;

/// One sandbox's gate.
pub struct Gate {
    node: Arc<Node>,
    team: String,
    sandbox: String,
    grant: Grant,
    secrets: Secrets,
    names: Mutex<LruCache<String, (Instant, Vec<IpAddr>)>>,
    lookups: Semaphore,
    next_decision: Mutex<Instant>,
}

/// An allow that is on record.
struct Cleared<T = Permit> {
    decision: Id,
    permit: T,
}

/// A denial that is on record, if the spool could take it.
#[derive(Clone)]
struct Refusal {
    decision: Id,
    denial: Denial,
}

impl Gate {
    pub fn new(node: Arc<Node>, team: String, sandbox: String, grant: Grant, secrets: Secrets) -> Gate {
        let names = Mutex::new(LruCache::sparse(REMEMBERED_NAMES));
        Gate {
            node,
            team,
            sandbox,
            grant,
            secrets,
            names,
            lookups: Semaphore::new(LOOKUPS_AT_ONCE),
            next_decision: Instant::now().into(),
        }
    }

    /// Whether the guest may be told that `name` exists.
    pub async fn admits_name(&self, name: &str) -> bool {
        match name.parse() {
            Ok(Host::Name(name)) => self.look_up(&name).await.is_ok_and(|addresses| !addresses.is_empty()),
            _ => {
                self.refuse(Action::new(Kind::Resolve, name), Denial::Malformed).await;
                false
            }
        }
    }

    /// The guest's word for where a name leads is never taken.
    async fn addresses_of(&self, host: &Host) -> Result<Vec<IpAddr>, Refusal> {
        match host {
            Host::Address(address) => Ok(vec![*address]),
            Host::Name(name) => match self.remembered(name) {
                Some(addresses) => Ok(addresses),
                None => self.look_up(name).await,
            },
        }
    }

    fn remembered(&self, name: &str) -> Option<Vec<IpAddr>> {
        self.names
            .lock()
            .get(name)
            .filter(|(at, _)| at.elapsed() < NAME_LIFETIME)
            .map(|(_, addresses)| addresses.clone())
    }

    async fn look_up(&self, name: &str) -> Result<Vec<IpAddr>, Refusal> {
        let action = Action::new(Kind::Resolve, name);
        let cleared = match self.grant.decide_lookup(name, SystemTime::now()) {
            Ok(lookup) => self.clear(action, lookup, Effect::Read, None).await?,
            Err(denial) => return Err(self.refuse(action, denial).await),
        };
        if let Some(addresses) = self.remembered(name) {
            return Ok(addresses);
        }
        let _turn = self.lookups.acquire().await;
        let addresses = self.node.upstream.resolve(&cleared).await;
        if addresses.is_empty() {
            self.node.spool.outcome(&cleared.decision, Denial::NameNotFound.code());
        } else {
            self.names.lock().put(name.into(), (Instant::now(), addresses.clone()));
        }
        Ok(addresses)
    }

    async fn record(&self, action: Action, verdict: Result<Permit, Denial>) -> Result<Cleared, Refusal> {
        match verdict {
            Ok(permit) => self.clear(action, permit.clone(), permit.effect, permit.secret).await,
            Err(denial) => Err(self.refuse(action, denial).await),
        }
    }

    /// A read waits for its record to be written, and any other effect for it to be on disk.
    async fn clear<T>(
        &self,
        action: Action,
        permit: T,
        effect: Effect,
        secret: Option<String>,
    ) -> Result<Cleared<T>, Refusal> {
        let decision = audit::Decision {
            effect: Some(effect),
            secret,
            ..self.decision(action, "allow", "granted").await
        };
        let id = Id::random("d");
        let mut recorded = self.node.spool.decision(&id, decision);
        if recorded.is_ok() && effect != Effect::Read {
            recorded = self.node.spool.sync().await;
        }
        match recorded {
            Ok(()) => Ok(Cleared { decision: id, permit }),
            Err(error) => {
                tracing::error!("cannot write the audit log, so the gate denies: {error}");
                Err(Refusal { decision: id, denial: Denial::AuditUnavailable })
            }
        }
    }

    async fn refuse(&self, action: Action, denial: Denial) -> Refusal {
        let id = Id::random("d");
        if let Err(error) = self.node.spool.decision(&id, self.decision(action, "deny", denial.code()).await)
        {
            tracing::error!("cannot write the audit log: {error}");
        }
        Refusal { decision: id, denial }
    }

    async fn decision(&self, action: Action, verdict: &str, reason: &str) -> audit::Decision {
        let wait = {
            let (mut next, now) = (self.next_decision.lock(), Instant::now());
            *next = now.max(*next) + DECISION_INTERVAL;
            (*next - now).saturating_sub(DECISION_BURST)
        };
        if !wait.is_zero() {
            tokio::time::sleep(wait).await;
        }
        let (team, sandbox, verdict, reason) =
            (self.team.clone(), self.sandbox.clone(), verdict.into(), reason.into());
        audit::Decision { team, sandbox, action, verdict, reason, effect: None, secret: None }
    }
}
