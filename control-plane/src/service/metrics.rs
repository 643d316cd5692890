//! Gauges of the whole cluster, and what a key sees of them.

use super::{Caller, Service, fleet::LOCAL, store::LAST_ENDED, team};
use crate::{Result, SECOND, catalog::TeamRow};
use coppice_proto::node;
use coppice_telemetry::Gauge;
use std::fmt::Write;

static NODES: Gauge = Gauge::new("coppice_nodes", "Nodes by state");
static SANDBOXES: Gauge = Gauge::new("coppice_team_sandboxes", "Those that are starting or running");
static MEMORY: Gauge = Gauge::new("coppice_team_memory_bytes", "The memory of those sandboxes");
static STORED: Gauge = Gauge::new("coppice_team_stored_bytes", "What a team has in the store");
static QUOTA: Gauge = Gauge::new("coppice_team_quota_used_ratio", "How much of each quota is used");
static COLLECTED: Gauge =
    Gauge::new("coppice_last_collection_timestamp_seconds", "When a collection last ended");

impl Service {
    pub(super) async fn measure(&self) -> Result<()> {
        let (nodes, teams) = (self.all_nodes().await?, self.catalog.all_teams().await?);
        let count = |state: &str| {
            (vec![("state", state.into())], nodes.iter().filter(|it| it.state == state).count() as f64)
        };
        NODES.set_all(["ready", "draining", "drained", "down"].map(count).into());
        let by_team = |value: fn(&TeamRow) -> i64| {
            teams.iter().map(|it| (vec![("team", it.name.clone())], value(it) as f64)).collect()
        };
        SANDBOXES.set_all(by_team(|it| it.used_sandboxes));
        MEMORY.set_all(by_team(|it| it.used_memory_bytes));
        STORED.set_all(by_team(|it| it.used_stored_bytes));
        let ratios = teams.iter().flat_map(|row| {
            team::quotas(row).map(|(quota, used, limit)| {
                (vec![("team", row.name.clone()), ("quota", quota.into())], used as f64 / limit.max(1) as f64)
            })
        });
        QUOTA.set_all(ratios.collect());
        let ended: i64 = self.catalog.setting(LAST_ENDED).await?.and_then(|it| it.parse().ok()).unwrap_or(0);
        COLLECTED.set((ended / SECOND) as f64);
        Ok(())
    }
}

impl Caller {
    /// In Prometheus's text format: the team's own sandboxes, and for an operator all that this process measures.
    pub async fn metrics(&self) -> Result<String> {
        let mut text = String::from("# TYPE coppice_sandboxes gauge\n");
        for (state, count) in self.service.catalog.count_sandboxes_by_state(&self.team).await? {
            let _ = writeln!(text, "coppice_sandboxes{{state={state:?}}} {count}");
        }
        if !self.is_operator() {
            return Ok(text);
        }
        if self.service.fleet().is_err() {
            let info = self.service.node(LOCAL).await?.info(node::Empty {}).await?.into_inner();
            let (requests, node::Platform { vmm, version, .. }) =
                (info.fuse_requests, info.platform.unwrap_or_default());
            let _ = writeln!(
                text,
                "# TYPE coppice_fuse_requests_total counter\ncoppice_fuse_requests_total {requests}"
            );
            let _ = writeln!(
                text,
                "# TYPE coppice_vmm_info gauge\ncoppice_vmm_info{{vmm={vmm:?},version={version:?}}} 1"
            );
        }
        Ok(text + &coppice_telemetry::prometheus())
    }
}
