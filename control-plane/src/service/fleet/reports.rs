//! What a node tells the control plane, and the orders that it gets back. Its word counts only for the
//! sandboxes that are placed on it.

use super::{Nodes, decode, encode};
use crate::{Result, Service, service::govern::Holder};
use coppice_proto::{
    Code, Fault, PUBLIC_SCOPE,
    node::{self, NodeReport, Orders, State, Status, Welcome},
    pager::Settings,
};
use std::{
    collections::{BTreeSet, HashMap},
    net::SocketAddr,
    sync::Arc,
    time::Duration,
};

/// A node that cannot be cut off says at once what matters, so it need not say much else.
const LOCAL_INTERVAL: Duration = Duration::from_secs(20);
const POLICIES_AT_ONCE: usize = 16;
const MAX_REPORT: usize = 256 << 10;

pub(super) fn removed(node: &str) -> Fault {
    Code::NodeNotFound.because(format!("node {node} has been removed from the cluster"))
}

pub(super) fn check_head(status: &Status, team: &str) -> Result<()> {
    match &status.head {
        Some(head) if !["", team, PUBLIC_SCOPE].contains(&&*head.scope) => {
            Err(Code::Internal.because("a node named another team's snapshot"))
        }
        _ => Ok(()),
    }
}

impl Service {
    pub(crate) async fn welcome(&self, node: &str) -> Result<Welcome> {
        self.catalog.find_node(node).await?.ok_or_else(|| removed(node))?;
        let store = Settings { last_url: Some(self.store.url.clone()), ..self.store.clone() };
        let authority = Some(self.authority.lock().clone());
        Ok(Welcome { store: Some(store), authority, closed: self.closed_addresses().await? })
    }

    /// They also close this replica's own gate.
    pub(in crate::service) async fn closed_addresses(&self) -> Result<Vec<String>> {
        let replicas = self.catalog.addresses_of_replicas().await?;
        let mut closed: BTreeSet<SocketAddr> =
            replicas.iter().flat_map(|it| it.split(' ')).flat_map(str::parse).collect();
        let members = self.view.members.lock();
        closed.extend(members.values().flat_map(|it| it.candidate.description.address.parse::<SocketAddr>()));
        self.gate.network.write().cluster = closed.iter().copied().collect();
        Ok(closed.iter().map(ToString::to_string).collect())
    }

    pub(crate) async fn take_report(self: &Arc<Self>, node: &str, report: NodeReport) -> Result<Orders> {
        let NodeReport { description, statuses, grants, load, recent, warm, store_outage, .. } = report;
        let (description, brief) = (
            description.as_ref().map(encode),
            encode(&NodeReport { load, recent, warm, store_outage, ..NodeReport::default() }),
        );
        let terms = self.fleet().map(|it| [it.node_timeout, it.offline_time + it.node_timeout / 3]);
        let terms = terms.unwrap_or_default().map(|span| span.as_micros() as i64);
        if brief.len() + description.as_ref().map_or(0, String::len) > MAX_REPORT {
            return Err(Code::TooLarge.because("the node's labels and templates take over 256 KiB"));
        }
        let row = self
            .catalog
            .node_reported(node, description.as_deref(), &brief, terms)
            .await?
            .ok_or_else(|| removed(node))?;
        if row.report_all == 1 {
            return Ok(Orders { report_all: true, ..Orders::default() });
        }
        let policies =
            self.catalog.policies_after(report.policies_upto as i64, POLICIES_AT_ONCE as i64).await?;
        let policies = Vec::from_iter(policies.into_iter().map(Into::into));
        // Its gates get no lease until it has them all.
        if policies.len() == POLICIES_AT_ONCE {
            return Ok(Orders { report_all: true, policies, ..Orders::default() });
        }
        self.view.take(&row);
        let mut orders =
            self.reconcile(node, description.is_some(), statuses, &grants.into_iter().collect()).await?;
        if description.is_some() {
            orders.closed = self.closed_addresses().await?;
            self.withdraw_stock(node, &report.stock).await?;
            let (service, id) = (self.clone(), node.to_owned());
            // A stock template may have to be made first.
            self.chore(format!("set the pools of node {node}"), async move {
                service.send_pools_to(&[id], report.has_pools).await
            });
        }
        if self.view.members.lock().get(node).is_some_and(|it| it.audit_copied != report.audit_end) {
            let (service, id) = (self.clone(), node.to_owned());
            self.chore(format!("copy the audit spool of node {node}"), async move {
                service.copy_spool(&id).await?;
                service.view.members.lock().entry(id).and_modify(|it| it.audit_copied = report.audit_end);
                Ok(())
            });
        }
        orders.policies = policies;
        orders.authority =
            Some(self.authority.lock().clone()).filter(|it| it.version > report.authority_version);
        let millis = |span: Duration| span.as_millis() as u64;
        // The last third of the timeout is the margin between a lease's end and a restore.
        (orders.interval_ms, orders.lease_ms, orders.offline_ms) = match &self.nodes {
            Nodes::Local { .. } => (millis(LOCAL_INTERVAL), None, None),
            Nodes::Fleet(it) => (
                millis(it.node_timeout / 6),
                Some(millis(it.node_timeout * 2 / 3)),
                Some(millis(it.offline_time)),
            ),
        };
        Ok(orders)
    }

    async fn reconcile(
        &self,
        node: &str,
        is_all: bool,
        statuses: Vec<Status>,
        grants: &HashMap<String, u64>,
    ) -> Result<Orders> {
        let rows = match is_all {
            true => self.catalog.placed_on(node).await?,
            false => {
                self.catalog.placed_among(node, &Vec::from_iter(statuses.iter().map(|it| &*it.id))).await?
            }
        };
        let (mut unseen, mut orders): (HashMap<_, _>, _) =
            (rows.into_iter().map(|it| (it.id.clone(), it)).collect(), Orders::default());
        for status in statuses {
            let is_current = |placed: &crate::catalog::Placed| placed.epoch as u64 == status.epoch;
            let mut placed = unseen.remove(&status.id);
            if let Some(it) = placed.as_ref().filter(|it| is_current(it) && status.state() != State::Starting)
                && (status.revision > it.revision as u64 || it.fenced_at.is_some())
                && check_head(&status, &it.team).is_ok()
            {
                // It may just have been claimed for another node.
                if !self.catalog.mirror_status(&status).await? {
                    placed = self.catalog.placed_among(node, &[&status.id]).await?.pop();
                }
            }
            let Some(placed) = placed.filter(is_current) else {
                orders.gone.insert(status.id, status.epoch);
                continue;
            };
            if placed.grant_revision as u64 > grants.get(&status.id).copied().unwrap_or(0)
                && let Some(row) = self.catalog.sandbox_of_any_team(&status.id).await?
            {
                orders.grants.push(Holder::from(row).message());
            }
        }
        for placed in Vec::from_iter(unseen.into_values().filter(|it| it.is_expected == 1)) {
            let row = self.catalog.sandbox_of_any_team(&placed.id).await?;
            if let Some(row) = row.filter(|row| row.epoch == placed.epoch) {
                let assigned =
                    async { self.mirror(&row, self.assign(&row, Default::default()).await?.1).await };
                // The node's other sandboxes still need their orders.
                if let Err(fault) = assigned.await {
                    tracing::warn!("cannot tell node {node} of sandbox {}: {fault}", placed.id);
                    break;
                }
            }
        }
        Ok(orders)
    }

    /// A node that has made a stock template anew no longer stands for the old one.
    pub(in crate::service) async fn withdraw_stock(&self, node: &str, kept: &[node::Template]) -> Result<()> {
        if self.view.stock.lock().values().all(|(maker, template)| maker != node || kept.contains(template)) {
            return Ok(());
        }
        for (name, _, template) in self.catalog.stock().await? {
            if !kept.contains(&decode(&template)) {
                self.catalog.put_stock(&name, node, None).await?;
            }
        }
        self.refresh_view().await
    }
}
