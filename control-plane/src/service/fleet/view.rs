//! This replica's picture of the nodes, and its connections to them. It can lag, so a node has the last word.

use super::{Nodes, decode, encode, schedule::Candidate, seats::Pending};
use crate::{
    Result, SECOND, Service,
    catalog::NodeRow,
    service::{authority, sha256},
};
use coppice_proto::{
    Code, MAX_MESSAGE, PUBLIC_SCOPE,
    node::{self, Description, Load, NodeReport, StockName, node_client::NodeClient},
    socket, tls,
};
use coppice_telemetry::Propagate;
use futures_util::future::join_all;
use parking_lot::Mutex;
use std::{
    collections::{BTreeMap, HashMap},
    error::Error,
    sync::Arc,
    time::{Duration, Instant},
};
use tonic::{Response, Status, service::interceptor::InterceptedService, transport::Channel};

pub type Client = NodeClient<InterceptedService<Channel, Propagate>>;

/// A row's time is taken a little before it commits.
const OVERLAP: i64 = 2 * SECOND;
/// For a node agent that is restarting.
const RESTART_WAIT: Duration = Duration::from_secs(10);
const RESTART_POLL: Duration = Duration::from_millis(200);

#[derive(Default)]
pub(super) struct Member {
    pub candidate: Candidate,
    pub load: Load,
    /// When it gave that load.
    pub load_at: i64,
    pub pending: Arc<Pending>,
    /// It has refused a sandbox, and is offered none until then.
    pub shunned_until: Option<Instant>,
    pub audit_copied: u64,
    changed_at: i64,
    /// The second is for visitors, so that stalled ones hold up no other call.
    clients: [Option<Client>; 2],
}

#[derive(Default)]
pub struct View {
    pub(super) members: Mutex<BTreeMap<String, Member>>,
    /// The latest change that has been read.
    read_upto: tokio::sync::Mutex<i64>,
    /// By name, with the node that made each.
    pub(super) stock: Mutex<HashMap<String, (String, node::Template)>>,
    pub(super) queue: super::seats::Queue,
}

/// Whether the node is sure to have done nothing about the call.
pub(super) fn was_untouched(status: &Status) -> bool {
    let mut causes = std::iter::successors(status.source(), |error| (*error).source());
    status.metadata().contains_key(coppice_proto::UNTOUCHED)
        || causes.any(|error| error.is::<tonic::ConnectError>())
}

impl View {
    pub(super) fn take(&self, row: &NodeRow) {
        let mut members = self.members.lock();
        if row.removed == 1 || row.description.is_empty() {
            members.remove(&row.id);
            return;
        }
        let member = members.entry(row.id.clone()).or_default();
        if member.changed_at >= row.changed_at {
            return;
        }
        let (description, report): (Description, NodeReport) =
            (decode(&row.description), decode(&row.report));
        if description.address != member.candidate.description.address {
            member.clients = Default::default();
        }
        if row.seen_at > member.load_at {
            (member.load, member.load_at) = (report.load.unwrap_or_default(), row.seen_at);
        }
        member.changed_at = row.changed_at;
        member.candidate = Candidate {
            id: row.id.clone(),
            platform: description.platform.clone().unwrap_or_default().to_string(),
            description,
            is_up: row.down == 0,
            is_draining: row.draining == 1,
            store_outage: report.store_outage,
            recent: report.recent.into_iter().collect(),
            warm: report.warm.into_iter().collect(),
        };
    }

    fn ids(&self, is_wanted: impl Fn(&Candidate) -> bool) -> Vec<String> {
        self.members
            .lock()
            .values()
            .filter(|it| is_wanted(&it.candidate))
            .map(|it| it.candidate.id.clone())
            .collect()
    }

    pub fn up(&self) -> Vec<String> {
        self.ids(|it| it.is_up)
    }

    pub fn down(&self) -> Vec<String> {
        self.ids(|it| !it.is_up)
    }

    /// Those that take new sandboxes.
    pub fn open(&self) -> Vec<String> {
        self.ids(|it| it.is_up && !it.is_draining)
    }

    pub fn draining(&self) -> Vec<String> {
        self.ids(|it| it.is_up && it.is_draining)
    }

    pub fn can_create(&self) -> bool {
        !self.ids(|it| it.is_up && !it.is_draining && it.store_outage.is_none()).is_empty()
    }

    pub fn platform_of(&self, node: &str) -> Option<String> {
        self.members.lock().get(node).map(|it| it.candidate.platform.clone())
    }

    pub fn stock(&self) -> Vec<node::Template> {
        self.stock.lock().values().map(|it| it.1.clone()).collect()
    }
}

impl Service {
    pub(in crate::service) async fn refresh_view(&self) -> Result<()> {
        let mut read_upto = self.view.read_upto.lock().await;
        for row in self.catalog.nodes_changed_since(*read_upto - OVERLAP).await? {
            *read_upto = row.changed_at.max(*read_upto);
            self.view.take(&row);
        }
        let stock = self.catalog.stock().await?.into_iter();
        *self.view.stock.lock() =
            stock.map(|(name, node, template)| (name, (node, decode(&template)))).collect();
        let known = self.authority.lock().version;
        if self.catalog.authority(authority::GATE).await?.is_some_and(|(_, version)| version as u64 > known) {
            *self.authority.lock() = authority::load(&self.catalog, &self.vault, authority::GATE).await?.1;
        }
        Ok(())
    }

    async fn client(&self, id: &str, for_visitors: bool) -> Result<Client> {
        let find = || {
            let mut members = self.view.members.lock();
            let Member { clients, candidate, .. } = members.get_mut(id)?;
            let slot = &mut clients[usize::from(for_visitors)];
            if slot.is_none() {
                let channel = match &self.nodes {
                    Nodes::Local { socket } => socket::channel(socket.clone()),
                    Nodes::Fleet(_) => self
                        .credentials
                        .get()?
                        .channel(vec![candidate.description.address.clone()], &tls::node_name(id)),
                };
                *slot = Some(
                    NodeClient::with_interceptor(channel, Propagate)
                        .max_decoding_message_size(MAX_MESSAGE * 16),
                );
            }
            slot.clone()
        };
        if let Some(client) = find() {
            return Ok(client);
        }
        self.refresh_view().await?;
        find().ok_or_else(|| Code::NodeLost.because(format!("node {id} has been removed")))
    }

    /// Fails with `node_lost` if it has been removed.
    pub(in crate::service) async fn node(&self, id: &str) -> Result<Client> {
        self.client(id, false).await
    }

    pub(in crate::service) async fn node_for_visitors(&self, id: &str) -> Result<Client> {
        self.client(id, true).await
    }

    /// For what only this node can do. It waits for an agent that is restarting.
    pub(in crate::service) async fn ask<T, F>(&self, node: &str, ask: impl Fn(Client) -> F) -> Result<T>
    where
        F: Future<Output = std::result::Result<Response<T>, Status>>,
    {
        let began = Instant::now();
        loop {
            match ask(self.node(node).await?).await {
                Err(status) if self.waits_again(node, &status, began).await => {}
                answer => return Ok(answer?.into_inner()),
            }
        }
    }

    /// Pauses, if the call is worth making again.
    pub(in crate::service) async fn waits_again(&self, node: &str, status: &Status, began: Instant) -> bool {
        let is_up = || self.view.members.lock().get(node).is_some_and(|it| it.candidate.is_up);
        let waits = was_untouched(status) && began.elapsed() < RESTART_WAIT && is_up();
        if waits {
            tokio::time::sleep(RESTART_POLL).await;
        }
        waits
    }

    /// For work that any node can do. Equal `work` gets the same one, whose cache is then warm.
    pub(in crate::service) async fn any_node(&self, work: &str) -> Result<(String, Client)> {
        if self.view.up().is_empty() {
            // One may just have come up at another replica.
            self.refresh_view().await?;
        }
        let nodes = Some(self.view.open()).filter(|open| !open.is_empty()).unwrap_or_else(|| self.view.up());
        let id = nodes.into_iter().max_by_key(|id| sha256(format!("{work} {id}").as_bytes()));
        let id =
            id.ok_or_else(|| Code::Unavailable.because("no node is up; `coppice nodes ls` shows them"))?;
        self.node(&id).await.map(|client| (id, client))
    }

    /// The answers are in the order of `nodes`.
    pub(in crate::service) async fn ask_each<T, F>(
        &self,
        nodes: &[String],
        ask: impl Fn(Client) -> F,
    ) -> Vec<Result<T>>
    where
        F: Future<Output = std::result::Result<Response<T>, Status>>,
    {
        let (ask, mut asked) = (&ask, Vec::new());
        for id in nodes {
            asked.push(async move { Ok(ask(self.node(id).await?).await?.into_inner()) });
        }
        join_all(asked).await
    }

    /// The first node that is asked makes it for the whole cluster.
    pub(in crate::service) async fn stock_template(&self, name: &str) -> Result<node::Template> {
        let known = || self.view.stock.lock().get(name).map(|it| it.1.clone());
        if let Some(template) = known() {
            return Ok(template);
        }
        let (id, mut node) = self.any_node("stock").await?;
        let made = node.get_stock(StockName { name: name.into() }).await?.into_inner();
        if made.scope != PUBLIC_SCOPE || made.disk.as_ref().is_none_or(|disk| disk.scope != PUBLIC_SCOPE) {
            return Err(Code::Internal.because(format!("node {id} gave a stock template that is not public")));
        }
        self.catalog.put_stock(name, &id, Some(&encode(&made))).await?;
        self.refresh_view().await?;
        Ok(known().unwrap_or(made))
    }
}
