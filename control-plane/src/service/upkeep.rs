//! What the service does unasked: it follows the node, expires sandboxes and snapshots, collects the
//! store, and pauses sandboxes at the end.

use super::Service;
use crate::{Result, SECOND, catalog::SandboxRow, now};
use coppice_proto::{
    Code, guest,
    node::{self, Record, SnapshotKey, State, Status, Statuses},
};
use futures_util::{FutureExt, StreamExt, stream};
use parking_lot::Mutex;
use std::{collections::HashSet, sync::Arc, time::Duration};
use tokio::time::sleep;
use tonic::Streaming;

const EXPIRY_TICK: Duration = Duration::from_millis(500);
const TIDY_TICK: Duration = Duration::from_secs(5);
const RETRY: Duration = Duration::from_secs(5);
const IDEMPOTENCY_WINDOW: i64 = 86_400 * SECOND;
const PAUSES_AT_ONCE: usize = 4;

impl Service {
    /// Clears up after the last run, however it ended, and starts the loops.
    pub(super) async fn begin_upkeep(self: &Arc<Self>, gc_interval: Option<Duration>) -> Result<()> {
        self.catalog.delete_uncommitted_sandboxes().await?;
        self.catalog.forget_unfinished_calls().await?;
        let reports = self.reconcile().await?;
        self.catalog.remove_unfinished_volumes().await?;
        for id in self.catalog.deleted_mounters().await? {
            self.delete_soon(id).await;
        }
        for snapshot in self.catalog.unsettled_snapshots().await? {
            self.settle_later(SnapshotKey { scope: snapshot.team, id: snapshot.id });
        }
        tokio::spawn(self.clone().follow(reports));
        tokio::spawn(self.clone().expire());
        tokio::spawn(self.clone().tidy());
        tokio::spawn(self.clone().report_outages());
        if let Some(interval) = gc_interval {
            tokio::spawn(self.clone().collect_every(interval));
        }
        Ok(())
    }

    /// Makes the catalog and the node agree on what exists, and returns the node's later reports.
    async fn reconcile(self: &Arc<Self>) -> Result<Streaming<Statuses>> {
        let rows = self.catalog.all_sandboxes().await?;
        let mut reports = self.node().watch(node::Empty {}).await?.into_inner();
        let mut statuses = reports.message().await?.unwrap_or_default().statuses;
        let known: HashSet<_> = statuses.iter().map(|status| status.id.clone()).collect();
        for row in rows.iter().filter(|row| row.committed == 1 && !known.contains(&row.spec.id)) {
            let record = Record {
                spec: Some(node::Spec { grant_revision: row.grant_revision as u64, ..(&row.spec).into() }),
                status: Some(status_without_node(row)),
                ..Record::default()
            };
            statuses.push(self.node().assign(record).await?.into_inner());
        }
        // A change of grant reaches the catalog first, and a crash can come before it reaches the node.
        for row in rows.iter().filter(|row| row.grant_revision > 0 && known.contains(&row.spec.id)) {
            if let Err(fault) =
                self.send_grant(&row.spec.id, row.spec.grant_json.clone(), row.grant_revision).await
            {
                tracing::warn!("cannot give the node the grant of {}: {fault}", row.spec.id);
            }
        }
        for status in &statuses {
            self.mirror(status).await?;
        }
        // A stock template may have to be made first.
        let service = self.clone();
        tokio::spawn(async move {
            service.send_pools().await.inspect_err(|fault| tracing::warn!("cannot set the pools: {fault}"))
        });
        Ok(reports)
    }

    async fn follow(self: Arc<Self>, first: Streaming<Statuses>) {
        let mut reports = Some(first);
        while self.check_open().is_ok() {
            let followed = async {
                let mut reports = match reports.take() {
                    Some(reports) => reports,
                    None => self.reconcile().await?,
                };
                while let Some(report) = reports.message().await? {
                    for status in &report.statuses {
                        self.mirror(status).await?;
                    }
                }
                Result::Ok(())
            };
            if let Err(fault) = followed.await {
                tracing::warn!("cannot follow the node: {fault}");
                sleep(RETRY).await;
            }
        }
    }

    async fn expire(self: Arc<Self>) {
        let in_hand = Arc::new(Mutex::new(HashSet::new()));
        while self.check_open().is_ok() {
            for id in self.catalog.expired_sandboxes().await.unwrap_or_default() {
                if !in_hand.lock().insert(id.clone()) {
                    continue;
                }
                let (service, in_hand) = (self.clone(), in_hand.clone());
                tokio::spawn(async move {
                    let (expired, worker) = (id.clone(), service.clone());
                    if let Err(fault) =
                        service.change(async move { worker.end_expired(&expired).await }).await
                    {
                        tracing::warn!("cannot expire sandbox {id}: {fault}");
                        sleep(RETRY).await;
                    }
                    in_hand.lock().remove(&id);
                });
            }
            if let Err(fault) = self.catalog.remove_expired_snapshots().await {
                tracing::warn!("cannot expire snapshots: {fault}");
            }
            sleep(EXPIRY_TICK).await;
        }
    }

    async fn collect_every(self: Arc<Self>, interval: Duration) {
        while sleep(interval).map(|()| self.check_open().is_ok()).await {
            match self.collect().await {
                Ok(done) => done
                    .problems
                    .iter()
                    .for_each(|it| tracing::warn!("collection is held up: {}", it.message)),
                Err(fault) => tracing::warn!("cannot collect the store: {fault}"),
            }
        }
    }

    /// Also while the server stops, since an outage holds that up.
    async fn report_outages(self: Arc<Self>) {
        let mut known = None;
        loop {
            sleep(TIDY_TICK).await;
            let Ok(info) = self.node().info(node::Empty {}).await else { continue };
            let outage = info.into_inner().store_outage;
            match (&known, &outage) {
                (None, Some(cause)) => tracing::warn!("waiting for the store: {cause}"),
                (Some(_), None) => tracing::info!("nothing waits for the store any more"),
                _ => {}
            }
            known = outage;
        }
    }

    async fn tidy(self: Arc<Self>) {
        while self.check_open().is_ok() {
            if let Err(fault) = self
                .copy_spool()
                .await
                .and(self.catalog.forget_calls_before(now() - IDEMPOTENCY_WINDOW).await)
            {
                tracing::warn!("{fault}");
            }
            let blobs = self.blobs.clone();
            let _ = tokio::task::spawn_blocking(move || super::blobs::sweep(&blobs)).await;
            sleep(TIDY_TICK).await;
        }
    }

    /// Refuses new changes, cancels builds, waits for the changes in progress, and pauses every running sandbox.
    pub async fn stop(self: &Arc<Self>) -> Result<()> {
        self.changes.close();
        self.builds.cancel_all();
        self.changes.wait().await;
        let running = self.catalog.all_sandboxes().await?.into_iter().filter(|row| row.is(State::Running));
        let pause = async |row: SandboxRow| match self.pause(&row, false).await {
            Ok(()) => tracing::info!("paused {}", row.spec.id),
            Err(fault) => tracing::error!("cannot pause {}: {fault}", row.spec.id),
        };
        stream::iter(running).for_each_concurrent(PAUSES_AT_ONCE, pause).await;
        Ok(())
    }
}

/// A paused sandbox needs only its snapshot. Any other is lost, and can be rewound.
fn status_without_node(row: &SandboxRow) -> Status {
    let lost = Code::VmmDied.because("its node has no record of it, as after a power cut");
    let (state, fault) = if row.is(State::Paused) {
        (State::Paused, None)
    } else {
        (State::Lost, Some(guest::Fault::from(lost)))
    };
    let head = Some(SnapshotKey { scope: row.head_scope.clone(), id: row.head.clone() });
    Status {
        id: row.spec.id.clone(),
        revision: row.revision as u64 + 1,
        state: state.into(),
        generation: row.generation as u64,
        head,
        fault,
    }
}
