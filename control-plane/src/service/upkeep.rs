//! What the service does unasked: it clears up after the dead, expires sandboxes and snapshots, moves
//! sandboxes, collects the store, and stops. Every replica does all of it, and locks keep them apart.

use super::{Service, fleet::LOCAL, store::LAST_BEGUN};
use crate::{DAY, Result, catalog::SandboxRow, now};
use coppice_proto::{Code, node};
use futures_util::{FutureExt, StreamExt, stream};
use std::{sync::Arc, time::Duration};
use tokio::time::sleep;

const EXPIRY_TICK: Duration = Duration::from_millis(500);
const MEND_TICK: Duration = Duration::from_secs(1);
const TIDY_TICK: Duration = Duration::from_secs(5);
const SWEEP_TICK: Duration = Duration::from_secs(600);
const LAST_REQUESTS: Duration = Duration::from_millis(200);
const REQUESTS_WAIT: Duration = Duration::from_secs(20);

const IDEMPOTENCY_WINDOW: i64 = DAY;
const EVENTS_LAST: i64 = 7 * DAY;
const USAGE_LASTS: i64 = 400 * DAY;
const HELD_LAST: i64 = 7 * DAY;
const PAUSES_AT_ONCE: usize = 4;

impl Service {
    /// Clears up after the last run, however it ended, and starts the loops.
    pub(super) async fn begin_upkeep(self: &Arc<Self>, gc_interval: Option<Duration>) -> Result<()> {
        let nodes = self.catalog.nodes_changed_since(0).await?;
        if nodes.iter().any(|node| node.removed == 0 && (node.id == LOCAL) == self.fleet().is_ok()) {
            return Err(Code::InvalidArgument.because(
                "one database cannot serve both `coppice up` and a cluster; `coppice migrate` copies it to another",
            ));
        }
        self.beat().await?;
        self.refresh_view().await?;
        // While it is still clear whether this is the spool that the catalog knows.
        self.copy_own_spool().await?;
        if let Ok(fleet) = self.fleet() {
            tokio::spawn(self.clone().keep_beating(fleet.node_timeout));
            self.claim_store().await?;
            self.renew_own_certificate().await?;
            self.every(fleet.certificate_lifetime / 10, "renew the certificate", |it| async move {
                it.renew_own_certificate().await
            });
            self.every(MEND_TICK, "share builds", Service::share_builds);
        } else {
            self.catalog.remove_replicas(None).await?;
            self.catalog.insert_local_node(LOCAL).await?;
            self.withdraw_stock(LOCAL, &[]).await?;
            self.clear_orphans().await?;
            tokio::spawn(self.clone().report_outages());
        }
        tokio::spawn(self.clone().watch_nodes());
        self.every(EXPIRY_TICK, "expire", Service::expire);
        self.every(MEND_TICK, "mend", Service::mend);
        self.every(EXPIRY_TICK, "tend tasks", Service::tend_tasks);
        self.every(EXPIRY_TICK, "tend agents", Service::tend_agents);
        tokio::spawn(self.clone().dispatch_agents());
        self.every(SWEEP_TICK, "sweep uploads", Service::sweep_shared_blobs);
        self.every(TIDY_TICK, "tidy", Service::tidy);
        self.every(EXPIRY_TICK, "tend deferred calls", |it| async move {
            it.tend_held().await.and(it.tell_webhooks().await)
        });
        self.every(SWEEP_TICK.min(self.audit_retention), "forget old records", Service::forget);
        if let Some(interval) = gc_interval {
            self.every(interval, "collect the store", move |it| it.collect_if_due(interval));
        }
        Ok(())
    }

    fn every<F>(
        self: &Arc<Self>,
        tick: Duration,
        what: &'static str,
        work: impl Fn(Arc<Service>) -> F + Send + 'static,
    ) where
        F: Future<Output = Result<()>> + Send,
    {
        let service = self.clone();
        tokio::spawn(async move {
            while sleep(tick).map(|()| service.check_open().is_ok()).await {
                service.await_contact(true).await;
                if let Err(fault) = service.unless_cut_off(work(service.clone())).await {
                    tracing::warn!("cannot {what}: {fault}");
                }
            }
        });
    }

    /// What dead replicas were at work on, and sandboxes that are between states.
    async fn clear_orphans(self: &Arc<Self>) -> Result<()> {
        for (id, committed) in self.catalog.sandboxes_in_doubt().await? {
            if committed == 0 {
                self.delete_row(&id).await?;
            } else if !self.view.up().is_empty() {
                self.changing_chore(format!("settle sandbox {id}"), self.clone().pursue(id));
            }
        }
        self.catalog.forget_unfinished_calls().await?;
        self.catalog.remove_unfinished_volumes().await?;
        self.catalog.end_orphaned_builds().await
    }

    async fn mend(self: Arc<Self>) -> Result<()> {
        self.find_the_dead().await?;
        self.clear_orphans().await?;
        self.resume_cascades().await?;
        for id in self.catalog.adopt_snapshots().await? {
            self.settle_later(id);
        }
        for (id, node) in self.catalog.deleted_mounters().await? {
            let service = self.clone();
            self.chore(format!("free the volumes of sandbox {id}"), async move {
                service.free_volumes(&id, &node).await
            });
        }
        for node in self.view.draining() {
            self.changing_chore(format!("drain node {node}"), self.clone().drain(node));
        }
        Ok(())
    }

    async fn expire(self: Arc<Self>) -> Result<()> {
        for id in self.catalog.expired_sandboxes().await? {
            self.changing_chore(format!("expire sandbox {id}"), self.clone().end_expired(id));
        }
        self.catalog.remove_expired_snapshots().await
    }

    async fn collect_if_due(self: Arc<Self>, interval: Duration) -> Result<()> {
        let begun: i64 = self.catalog.setting(LAST_BEGUN).await?.and_then(|it| it.parse().ok()).unwrap_or(0);
        // Another replica's counts too.
        if self.fleet().is_ok() && now() - begun < interval.as_micros() as i64 * 9 / 10 {
            return Ok(());
        }
        self.collect()
            .await?
            .problems
            .iter()
            .for_each(|it| tracing::warn!("collection is held up: {}", it.message));
        Ok(())
    }

    /// Also while the server stops, since an outage holds that up.
    async fn report_outages(self: Arc<Self>) {
        let mut known = None;
        loop {
            sleep(TIDY_TICK).await;
            let Ok(outage) = self.local_outage().await else { continue };
            match (&known, &outage) {
                (None, Some(cause)) => tracing::warn!("waiting for the store: {cause}"),
                (Some(_), None) => tracing::info!("nothing waits for the store any more"),
                _ => {}
            }
            known = outage;
        }
    }

    pub(super) async fn local_outage(&self) -> Result<Option<String>> {
        Ok(self.node(LOCAL).await?.info(node::Empty {}).await?.into_inner().store_outage)
    }

    async fn forget(self: Arc<Self>) -> Result<()> {
        self.catalog.forget_held_before(now() - HELD_LAST).await?;
        while self.catalog.forget_holders(now() - DAY).await? > 0 {}
        self.forget_old_rollouts().await?;
        self.forget_agents_past().await?;
        self.forget_old_records().await
    }

    async fn tidy(self: Arc<Self>) -> Result<()> {
        let blobs = self.blobs.clone();
        let _ = tokio::task::spawn_blocking(move || super::blobs::sweep(&blobs)).await;
        self.copy_own_spool().await?;
        self.catalog.forget_calls_before(now() - IDEMPOTENCY_WINDOW).await?;
        self.catalog.forget_history_before(now() - EVENTS_LAST, now() - USAGE_LASTS).await?;
        self.closed_addresses().await?;
        self.measure().await
    }

    /// Refuses new changes, cancels builds and waits for the changes in progress. With one machine, it then
    /// pauses every running sandbox.
    pub async fn stop(self: &Arc<Self>) -> Result<()> {
        if self.fleet().is_ok() {
            // Clients turn to other replicas, and the requests that are here are not refused.
            self.closing.cancel();
            sleep(LAST_REQUESTS).await;
            self.requests.close();
            let _ = tokio::time::timeout(REQUESTS_WAIT, self.requests.wait()).await;
        }
        self.changes.close();
        self.stopping.cancel();
        self.builds.cancel_all();
        self.changes.wait().await;
        if self.fleet().is_err() {
            let pause = async |row: SandboxRow| match self.pause(&row, false).await {
                Ok(()) => tracing::info!("paused {}", row.spec.id),
                Err(fault) => tracing::error!("cannot pause {}: {fault}", row.spec.id),
            };
            stream::iter(self.catalog.running_sandboxes().await?)
                .for_each_concurrent(PAUSES_AT_ONCE, pause)
                .await;
        }
        self.closing.cancel();
        self.stopped.cancel();
        self.copy_own_spool().await.and(self.catalog.leave().await)
    }

    /// Returns when the API is to take no more connections.
    pub(crate) async fn closing(self: Arc<Self>) {
        self.closing.cancelled().await
    }
}
