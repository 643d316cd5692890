//! What operators see of nodes and do to them.

use super::decode;
use crate::{
    Result, Service,
    catalog::NodeRow,
    rfc3339,
    service::{Caller, check},
};
use coppice_proto::{
    Code, api,
    node::{Description, NodeReport},
};

impl Service {
    pub(in crate::service) async fn all_nodes(&self) -> Result<Vec<api::Node>> {
        let mut nodes = Vec::new();
        for row in self.catalog.nodes_changed_since(0).await? {
            if row.removed == 0 {
                nodes.push(self.describe_node(row).await?);
            }
        }
        nodes.sort_by(|a, b| a.name.cmp(&b.name));
        Ok(nodes)
    }

    async fn is_vacant(&self, node: &str) -> Result<bool> {
        Ok(self.catalog.held_on(node).await?.is_empty()
            && self.catalog.unsettled_snapshots_on(node).await? == 0
            && !self.catalog.is_saving_on(node).await?)
    }

    async fn describe_node(&self, row: NodeRow) -> Result<api::Node> {
        let (description, report): (Description, NodeReport) =
            (decode(&row.description), decode(&row.report));
        let state = match (row.down, row.draining) {
            (1, _) => "down",
            (_, 0) => "ready",
            _ if self.is_vacant(&row.id).await? => "drained",
            _ => "draining",
        };
        let load = report.load.unwrap_or_default();
        Ok(api::Node {
            id: row.id,
            name: row.name.unwrap_or_default(),
            state: state.into(),
            address: description.address,
            labels: description.labels,
            platform: description.platform.as_ref().map(ToString::to_string).unwrap_or_default(),
            version: description.version,
            cpus: description.cpus,
            memory_bytes: description.memory_bytes,
            reserved_bytes: load.reserved_bytes,
            available_bytes: load.available_bytes,
            sandboxes: load.sandboxes,
            seen_at: rfc3339(row.seen_at),
            problem: row.problem.filter(|_| state == "draining").or(report.store_outage),
        })
    }
}

impl Caller {
    async fn node(&self, id_or_name: &str) -> Result<NodeRow> {
        self.need_operator()?;
        self.service.fleet()?;
        let found =
            if check::is_name(id_or_name) { self.service.catalog.find_node(id_or_name).await? } else { None };
        found.ok_or_else(|| {
            Code::NodeNotFound
                .because(format!("no node {}; `coppice nodes ls` lists them", check::quoted(id_or_name)))
        })
    }

    pub async fn list_nodes(self, _: api::Empty) -> Result<api::NodeList> {
        self.need_operator()?;
        Ok(api::NodeList { nodes: self.service.all_nodes().await? })
    }

    pub async fn drain_node(self, request: api::DrainNodeRequest) -> Result<api::Node> {
        let id = self.node(&request.node).await?.id;
        self.service.catalog.set_draining(&id, !request.undo).await?;
        self.service.refresh_view().await?;
        self.service.describe_node(self.node(&id).await?).await
    }

    pub async fn remove_node(self, request: api::RemoveNodeRequest) -> Result<api::Empty> {
        let (row, service) = (self.node(&request.node).await?, &self.service);
        if !request.force && !((row.draining == 1 || row.down == 1) && service.is_vacant(&row.id).await?) {
            return Err(Code::NodeInUse.because(format!(
                "node {} may be running sandboxes; drain it, or if the machine is off, force this (--force)",
                request.node
            )));
        }
        // One that is up hears of it at its next report, and then ends its VMs.
        let grace = if row.down == 1 { 0 } else { service.fleet()?.node_timeout.as_micros() as i64 };
        service.catalog.remove_node(&row.id, grace).await?;
        tracing::info!("node {} has been removed", request.node);
        service.refresh_view().await.map(|()| api::Empty {})
    }
}
