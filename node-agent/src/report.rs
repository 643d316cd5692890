//! The node's heartbeat. It tells the control plane what has changed, and the answer renews its leases.
//!
//! After any failure the next report lists every sandbox. So one that has been placed elsewhere meanwhile
//! is found, and cut off, before a lease is renewed.

use crate::{Node, Result, driver::Handle, stock};
use coppice_gate::Lease;
use coppice_proto::{
    Code, Fault,
    node::{NodeReport, Orders},
};
use coppice_telemetry::Gauge;
use parking_lot::Mutex;
use std::{
    collections::{HashSet, VecDeque},
    sync::Arc,
    time::Duration,
};
use tokio::{
    sync::Notify,
    time::{Instant, sleep, timeout},
};
use tokio_util::sync::CancellationToken;

const ALL_EVERY: Duration = Duration::from_secs(60);
const FIRST_INTERVAL: Duration = Duration::from_secs(20);
const RETRY: Duration = Duration::from_millis(500);
/// Changes that come together share a report.
const GATHER: Duration = Duration::from_millis(20);
const RECENT: usize = 64;

static MEMORY: Gauge = Gauge::new("coppice_node_memory_bytes", "What the node has for sandboxes");
static RESERVED: Gauge = Gauge::new("coppice_node_reserved_bytes", "What is set aside for its sandboxes");
static AVAILABLE: Gauge = Gauge::new("coppice_node_available_bytes", "What its kernel says is free");
static SANDBOXES: Gauge = Gauge::new("coppice_node_sandboxes", "Those that are starting or running");
static AGE: Gauge = Gauge::new("coppice_node_report_age_seconds", "Since the control plane last answered");
static STORE_UP: Gauge = Gauge::new("coppice_node_store_up", "0 while the pager waits for the store");

/// What the rest of the node leaves for the next report, and gets from the last.
#[derive(Default)]
pub struct Contact {
    changed: Mutex<HashSet<String>>,
    recent: Mutex<VecDeque<String>>,
    /// Has the next report sent now.
    pub urgent: Arc<Notify>,
    /// For sandboxes that are restored elsewhere when their node is lost.
    pub lease: Lease,
    /// For the gates of all others.
    pub offline: Lease,
    pub removed: CancellationToken,
}

impl Contact {
    pub fn note_change(&self, sandbox: &str) {
        self.changed.lock().insert(sandbox.into());
    }

    pub fn note_kin(&self, kin: &[String]) {
        let mut recent = self.recent.lock();
        recent.retain(|known| !kin.contains(known));
        kin.iter().for_each(|it| recent.push_front(it.clone()));
        recent.truncate(RECENT);
    }
}

struct Reporter {
    node: Node,
    interval: Duration,
    /// When the last report of every sandbox was answered, unless one is due.
    all_at: Option<Instant>,
    answered_at: Instant,
    complaint: Option<Fault>,
    policies_upto: u64,
}

impl Node {
    /// Returns once a report has been answered, and goes on reporting.
    pub async fn report(&self) -> Result<()> {
        let (node, answered_at) = (self.clone(), Instant::now());
        let mut reporter = Reporter {
            node,
            interval: FIRST_INTERVAL,
            all_at: None,
            answered_at,
            complaint: None,
            policies_upto: 0,
        };
        reporter.insist().await?;
        let runtime = self.runtime.clone();
        tokio::spawn(async move {
            let beat = async {
                loop {
                    if timeout(reporter.interval, runtime.contact.urgent.notified()).await.is_ok() {
                        sleep(GATHER).await;
                    }
                    if reporter.insist().await.is_err() {
                        return;
                    }
                }
            };
            runtime.pools.closed.run_until_cancelled(beat).await
        });
        Ok(())
    }

    /// Returns once the cluster has removed this node, and its VMs are gone.
    pub async fn removed(&self) {
        self.runtime.contact.removed.cancelled().await;
    }
}

impl Reporter {
    /// Fails only if the node has been removed.
    async fn insist(&mut self) -> Result<()> {
        loop {
            let sent = self.send().await;
            AGE.set(self.answered_at.elapsed().as_secs_f64());
            match sent {
                Ok(true) => {
                    if self.complaint.take().is_some() {
                        tracing::info!("the control plane answers again");
                    }
                    return Ok(());
                }
                Ok(false) => self.all_at = None,
                Err(fault) if fault.code == Code::NodeNotFound => {
                    crate::abandon(&self.node.runtime.folder).await;
                    self.node.runtime.contact.removed.cancel();
                    return Err(fault);
                }
                Err(fault) => {
                    if self.complaint.is_none() {
                        tracing::warn!("cannot report to the control plane: {fault}");
                    }
                    (self.all_at, self.complaint) = (None, Some(fault));
                    sleep(RETRY).await;
                }
            }
        }
    }

    /// Returns false if every sandbox is wanted.
    async fn send(&mut self) -> Result<bool> {
        let (sent_at, all) = (Instant::now(), self.all_at.is_none_or(|at| at.elapsed() > ALL_EVERY));
        let (report, mut control) = (self.compose(all).await, self.node.runtime.control.clone());
        let orders = timeout(self.interval * 3, control.report(report)).await;
        let mut orders = orders.map_err(|_| Code::Unavailable.because("no answer"))??.into_inner();
        for policy in std::mem::take(&mut orders.policies) {
            self.policies_upto = policy.serial;
            self.node.runtime.gate.policies.take(policy).await;
        }
        if orders.report_all {
            return Ok(false);
        }
        (self.interval, self.answered_at) = (Duration::from_millis(orders.interval_ms), sent_at);
        self.obey(orders, sent_at, all).await?;
        self.all_at = if all { Some(sent_at) } else { self.all_at };
        Ok(true)
    }

    async fn compose(&self, all: bool) -> NodeReport {
        let runtime = &self.node.runtime;
        let changed = std::mem::take(&mut *runtime.contact.changed.lock());
        let drivers: Vec<Handle> = {
            let drivers = self.node.drivers.lock();
            drivers.iter().filter(|(id, _)| all || changed.contains(*id)).map(|it| it.1.clone()).collect()
        };
        // A pager that does not answer must not make the node seem dead.
        let status = timeout(RETRY, async { runtime.pager.running()?.status().await.ok() }).await;
        let (store_outage, load) = (status.ok().flatten().and_then(|it| it.outage), runtime.room.load());
        MEMORY.set(runtime.room.memory_bytes as f64);
        RESERVED.set(load.reserved_bytes as f64);
        AVAILABLE.set(load.available_bytes as f64);
        SANDBOXES.set(load.sandboxes as f64);
        STORE_UP.set(store_outage.is_none().into());
        let (warm, has_pools) = runtime.pools.summary();
        let grants = drivers.iter().map(|it| (it.status().id, it.keeper.revision())).filter(|it| it.1 > 0);
        NodeReport {
            description: all.then(|| runtime.description.clone()),
            statuses: drivers.iter().map(Handle::status).collect(),
            grants: grants.collect(),
            load: Some(load),
            recent: runtime.contact.recent.lock().clone().into(),
            warm,
            authority_version: *runtime.authority_version.lock(),
            audit_end: runtime.gate.spool.end(),
            store_outage,
            stock: if all { stock::made(runtime) } else { Vec::new() },
            has_pools,
            policies_upto: self.policies_upto,
        }
    }

    async fn obey(&self, orders: Orders, sent_at: Instant, all: bool) -> Result<()> {
        let (node, runtime) = (&self.node, &self.node.runtime);
        for (id, epoch) in orders.gone {
            if let Some(driver) = node.driver(&id).ok().filter(|it| it.status().epoch <= epoch) {
                driver.keeper.gate.close();
                driver.begin_delete();
                let node = node.clone();
                tokio::spawn(async move { node.remove(driver).await });
            }
        }
        for grant in orders.grants {
            if let Ok(driver) = node.driver(&grant.sandbox) {
                // It is in force even if it cannot be saved.
                let _ = driver.keeper.set(grant).await.inspect_err(|fault| tracing::error!("{fault}"));
            }
        }
        orders.authority.map(|it| runtime.set_authority(&it)).transpose()?;
        if all {
            runtime.gate.network.write().cluster = orders.closed.iter().flat_map(|it| it.parse()).collect();
        }
        let end = |span: Option<u64>| span.map(|span| sent_at + Duration::from_millis(span));
        runtime.contact.lease.extend(end(orders.lease_ms));
        runtime.contact.offline.extend(end(orders.offline_ms));
        Ok(())
    }
}
