//! The service layer: every rule of the API, once. Its calls are methods of [`Caller`], which only a
//! valid key produces.

mod authority;
mod blobs;
mod build;
pub mod check;
mod decisions;
mod diff;
mod drafts;
mod files;
mod grants;
mod guest;
mod idempotency;
mod ingress;
mod inside;
mod lifetime;
mod login;
mod paging;
mod pools;
mod processes;
mod sandboxes;
mod secrets;
mod snapshots;
mod store;
mod team;
mod templates;
mod upkeep;
mod vault;
mod volumes;

pub use authority::Records;
pub use drafts::Draft;
pub use guest::{ByteStream, Replies, unexpected};
pub use ingress::{TOKEN_NAME, Visitor};
pub use inside::{Inside, Token};
pub use sandboxes::DEFAULT_SHAPE;
pub use templates::Tag;

use crate::{Result, catalog::Catalog};
use coppice_proto::{
    Code, MAX_MESSAGE,
    node::{self, node_client::NodeClient},
};
use std::{fmt::Write, path::PathBuf, sync::Arc, time::Duration};
use tokio_util::task::TaskTracker;
use tonic::transport::Channel;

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
    pub node: Channel,
    /// Another connection to the node, so that stalled visitors hold up no other call.
    pub ingress: Channel,
    /// The time between collections of the store.
    pub gc_interval: Option<Duration>,
}

pub struct Service {
    catalog: Catalog,
    node: NodeClient<Channel>,
    ingress: NodeClient<Channel>,
    blobs: PathBuf,
    builds: build::Builds,
    hints: Arc<tokio::sync::Semaphore>,
    sending_pools: tokio::sync::Mutex<()>,
    vault: vault::Vault,
    gate: Arc<coppice_gate::Node>,
    domain: String,
    domain_has_tls: bool,
    token_searches: tokio::sync::Semaphore,
    /// By team and secret.
    refreshes: coppice_proto::Locks,
    /// By sandbox. It is held while one expires, or is kept from that.
    expiries: coppice_proto::Locks,
    rotating: tokio::sync::Mutex<()>,
    /// Changes in progress. It is closed when the service is stopping.
    changes: TaskTracker,
    copying_spool: tokio::sync::Mutex<()>,
    store_upkeep: tokio::sync::Mutex<()>,
}

/// Someone who has shown a key.
#[derive(Clone)]
pub struct Caller {
    service: Arc<Service>,
    team: String,
    idempotency_key: Option<String>,
}

pub fn sha256(bytes: &[u8]) -> String {
    hex::encode(aws_lc_rs::digest::digest(&aws_lc_rs::digest::SHA256, bytes))
}

impl Service {
    /// Returns once the catalog agrees with the node.
    pub async fn start(config: Config) -> Result<Arc<Service>> {
        let service = Arc::new(Service {
            catalog: config.records.catalog,
            node: NodeClient::new(config.node).max_decoding_message_size(MAX_MESSAGE * 4),
            ingress: NodeClient::new(config.ingress),
            blobs: config.blobs,
            builds: Default::default(),
            hints: tokio::sync::Semaphore::new(pools::MAX_HINTS).into(),
            sending_pools: Default::default(),
            vault: config.records.vault,
            gate: config.gate,
            domain: config.domain,
            domain_has_tls: config.domain_has_tls,
            token_searches: tokio::sync::Semaphore::new(inside::MAX_SEARCHES),
            refreshes: Default::default(),
            expiries: Default::default(),
            rotating: Default::default(),
            changes: TaskTracker::new(),
            copying_spool: Default::default(),
            store_upkeep: Default::default(),
        });
        service.begin_upkeep(config.gc_interval).await?;
        Ok(service)
    }

    /// Makes the team and lets `key` act for it, unless that is so already.
    pub async fn ensure_key(&self, team: &str, key: &str) -> Result<()> {
        self.catalog.ensure_key(team, &sha256(key.as_bytes())).await
    }

    /// Takes the values of the `Authorization` and `Idempotency-Key` headers.
    pub(crate) async fn authenticate(
        self: &Arc<Self>,
        authorization: Option<&[u8]>,
        idempotency_key: Option<&[u8]>,
    ) -> Result<Caller> {
        let key = authorization
            .and_then(|value| value.split_at_checked(7))
            .filter(|(scheme, _)| scheme.eq_ignore_ascii_case(b"bearer "));
        let (_, key) = key.ok_or_else(|| {
            Code::Unauthenticated.because("send the API key as `Authorization: Bearer KEY`")
        })?;
        let team = self.catalog.team_of_key(&sha256(key.trim_ascii())).await?;
        let team = team.ok_or_else(|| {
            Code::Unauthenticated.because("the API key is not valid; `coppice env` prints the server's own")
        })?;
        Ok(Caller { service: self.clone(), team, idempotency_key: idempotency_key.map(sha256) })
    }

    pub(crate) fn domain(&self) -> &str {
        &self.domain
    }

    /// Whether a create could succeed.
    pub(crate) async fn ready(&self) -> Result<()> {
        self.check_open()?;
        let outage = self.node().info(node::Empty {}).await?.into_inner().store_outage;
        outage.map_or(Ok(()), |outage| Err(Code::Unavailable.because(outage)))
    }

    fn check_open(&self) -> Result<()> {
        if self.changes.is_closed() {
            Err(Code::Unavailable.because("the server is stopping"))
        } else {
            Ok(())
        }
    }

    fn node(&self) -> NodeClient<Channel> {
        self.node.clone()
    }

    /// Runs a change to its end even if the caller hangs up, so that none is left half done.
    async fn change<T: Send + 'static>(
        &self,
        change: impl Future<Output = Result<T>> + Send + 'static,
    ) -> Result<T> {
        self.check_open()?;
        self.changes.spawn(change).await.map_err(|panic| Code::Internal.because(panic))?
    }
}

impl Caller {
    /// In Prometheus's text format.
    pub async fn metrics(&self) -> Result<String> {
        let info = self.service.node().info(node::Empty {}).await?.into_inner();
        let mut text = format!(
            "# TYPE coppice_fuse_requests_total counter\ncoppice_fuse_requests_total {}\n",
            info.fuse_requests
        );
        let node::Platform { vmm, version, .. } = info.platform.unwrap_or_default();
        let _ = writeln!(
            text,
            "# TYPE coppice_vmm_info gauge\ncoppice_vmm_info{{vmm={vmm:?},version={version:?}}} 1"
        );
        text += "# TYPE coppice_sandboxes gauge\n";
        for (state, count) in self.service.catalog.count_sandboxes_by_state(&self.team).await? {
            let _ = writeln!(text, "coppice_sandboxes{{state={state:?}}} {count}");
        }
        Ok(text)
    }
}
