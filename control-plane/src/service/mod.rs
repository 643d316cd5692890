//! The service layer: every rule of the API, once. Its calls are methods of [`Caller`], which only a
//! valid key produces.

mod access;
mod agents;
mod audit;
mod authority;
mod blobs;
mod build;
mod capturing;
pub mod check;
mod creating;
mod diff;
mod drafts;
mod exec;
mod farm;
mod files;
mod fleet;
mod govern;
mod grants;
mod guest;
mod history;
mod idempotency;
mod ingress;
mod inside;
mod inspecting;
mod json;
mod keys;
mod lifetime;
mod login;
mod metrics;
mod oidc;
mod paging;
mod pools;
mod processes;
mod records;
mod replica;
mod sandboxes;
mod secrets;
mod shared_blobs;
mod sign_in;
mod snapshots;
mod store;
mod team;
mod templates;
mod tools;
mod upkeep;
mod vault;
mod volumes;

pub use agents::{AgentHost, Delivery};
pub use audit::{ApiCall, verify_export};
pub use drafts::Draft;
pub use fleet::{Fleet, LOCAL, Nodes};
pub use guest::{ByteStream, Replies, guest_time, unexpected};
pub use ingress::{TOKEN_NAME, Visitor};
pub use inside::{Inside, Token};
pub use keys::new_secret;
pub use oidc::Oidc;
pub use records::Records;
pub use sandboxes::DEFAULT_SHAPE;
pub use sign_in::{OidcClient, Redemption};
pub use templates::Tag;
pub use tools::{ToolRequest, ToolUser};
pub use vault::store_key;

use crate::{Result, catalog::Catalog};
use coppice_proto::{Code, Locks, node, pager::Settings, tls::Credentials};
use parking_lot::Mutex;
use std::{
    collections::{HashMap, HashSet},
    path::PathBuf,
    sync::{Arc, OnceLock},
    time::Duration,
};
use tokio::{
    sync::{OnceCell, Semaphore, watch},
    time::Instant,
};
use tokio_util::{sync::CancellationToken, task::TaskTracker};
use tracing::Instrument;

pub struct Config {
    pub records: Records,
    /// For the service's own requests to URLs that tenants choose.
    pub gate: Arc<coppice_gate::Node>,
    /// Sandboxes' ports are at `PORT-ID.` and this, which can end in a port of its own.
    pub domain: String,
    /// Whether that port has TLS.
    pub domain_has_tls: bool,
    /// A folder for what builds read.
    pub blobs: PathBuf,
    /// A folder for what collection reads.
    pub scratch: PathBuf,
    pub store: Settings,
    /// The time between collections of the store.
    pub gc_interval: Option<Duration>,
    pub audit_retention: Duration,
    pub oidc: Option<Oidc>,
    pub nodes: Nodes,
    /// Without one, this replica runs no agent.
    pub agent_host: Option<AgentHost>,
}

pub struct Service {
    catalog: Catalog,
    vault: vault::Vault,
    gate: Arc<coppice_gate::Node>,
    domain: String,
    domain_has_tls: bool,
    blobs: PathBuf,
    scratch: PathBuf,
    store: Settings,
    opened_store: OnceCell<Arc<coppice_store::Store>>,
    audit_retention: Duration,
    oidc: Option<oidc::Issuer>,
    nodes: Nodes,
    view: fleet::View,
    /// The gate's, as last read.
    authority: Mutex<node::Authority>,
    /// For a replica's connections to and from nodes.
    pub(crate) credentials: OnceLock<Arc<Credentials>>,
    builds: build::Builds,
    agents: agents::Agents,
    hints: Arc<Semaphore>,
    token_searches: Semaphore,
    /// By team: how many of the requests that this replica has taken from its rate are not yet used.
    requests_left: Mutex<HashMap<String, i64>>,
    locks: Locks,
    chores: Mutex<HashSet<String>>,
    /// Since when the database has answered without a break.
    in_touch_since: watch::Sender<Option<Instant>>,
    /// Changes in progress. It is closed when the service is stopping.
    changes: TaskTracker,
    /// Those that have yet to get the head of their reply.
    pub(crate) requests: TaskTracker,
    /// In a cluster these three come in this order.
    closing: CancellationToken,
    stopping: CancellationToken,
    stopped: CancellationToken,
}

/// Someone who has shown a key.
#[derive(Clone)]
pub struct Caller {
    service: Arc<Service>,
    team: String,
    access: Arc<access::Access>,
    idempotency_key: Option<String>,
    call: ApiCall,
}

pub fn sha256(bytes: &[u8]) -> String {
    hex::encode(aws_lc_rs::digest::digest(&aws_lc_rs::digest::SHA256, bytes))
}

impl Service {
    pub async fn start(config: Config) -> Result<Arc<Service>> {
        let service = Arc::new(Service {
            catalog: config.records.catalog,
            vault: config.records.vault,
            gate: config.gate,
            domain: config.domain,
            domain_has_tls: config.domain_has_tls,
            blobs: config.blobs,
            scratch: config.scratch,
            store: config.store,
            opened_store: Default::default(),
            audit_retention: config.audit_retention,
            oidc: config.oidc.map(Into::into),
            nodes: config.nodes,
            view: Default::default(),
            authority: config.records.authority.into(),
            credentials: Default::default(),
            builds: Default::default(),
            agents: agents::Agents::new(config.agent_host),
            hints: Semaphore::new(pools::MAX_HINTS).into(),
            token_searches: Semaphore::new(inside::MAX_SEARCHES),
            requests_left: Default::default(),
            locks: Default::default(),
            chores: Default::default(),
            in_touch_since: Default::default(),
            changes: Default::default(),
            requests: Default::default(),
            closing: Default::default(),
            stopping: Default::default(),
            stopped: Default::default(),
        });
        service.begin_upkeep(config.gc_interval).await?;
        Ok(service)
    }

    /// Makes `key` an operator's, unless that has been done. Returns false if it has been revoked.
    pub async fn ensure_key(self: &Arc<Self>, key: &str) -> Result<bool> {
        keys::ensure_operator(&self.catalog, "local", key).await?;
        let row = self.catalog.key_of_hash(&sha256(key.as_bytes())).await?;
        Ok(row.is_some_and(|row| access::check_current(&row).is_ok()))
    }

    pub(crate) fn domain(&self) -> &str {
        &self.domain
    }

    /// Whether a create could succeed.
    pub(crate) async fn ready(&self) -> Result<()> {
        self.check_open()?;
        let obstacle = match self.fleet() {
            Err(_) => self.local_outage().await?,
            Ok(_) if self.in_touch_since.borrow().is_none() => Some("the database does not answer".into()),
            Ok(_) => (!self.view.can_create())
                .then(|| "no node that takes sandboxes is up and has the store".into()),
        };
        obstacle.map_or(Ok(()), |why| Err(Code::Unavailable.because(why)))
    }

    fn check_open(&self) -> Result<()> {
        if self.changes.is_closed() {
            Err(Code::Unavailable.because("the server is stopping"))
        } else {
            Ok(())
        }
    }

    /// Runs a change to its end even if the caller hangs up, so that none is left half done.
    async fn change<T: Send + 'static>(
        &self,
        change: impl Future<Output = Result<T>> + Send + 'static,
    ) -> Result<T> {
        self.check_open()?;
        self.changes.spawn(change.in_current_span()).await.map_err(|panic| Code::Internal.because(panic))?
    }
}
