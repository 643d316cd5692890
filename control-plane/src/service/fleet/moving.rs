//! Sandboxes that change nodes unasked: in a drain, or after a loss. A row's `moving` says that it is to run
//! again, so any replica can finish what another began.

use super::{Need, Restart, starting::need_of};
use crate::{Result, Service, catalog::SandboxRow};
use coppice_proto::{
    Code,
    node::{SnapshotKey, State},
};
use futures_util::{StreamExt, stream};
use std::{
    sync::Arc,
    time::{Duration, Instant},
};

/// For each node that is drained.
const MOVES_AT_ONCE: usize = 4;
const PATIENCE: Duration = Duration::from_secs(120);
const POLL: Duration = Duration::from_millis(100);

impl Service {
    /// The sandbox, once it is not between nodes.
    pub(in crate::service) async fn arrived(&self, id: &str) -> Result<SandboxRow> {
        let deadline = Instant::now() + PATIENCE;
        loop {
            let row = self.row(id).await?;
            if row.moving == 0 || row.is(State::Running) {
                return Ok(row);
            }
            if Instant::now() > deadline {
                return Err(
                    Code::Unavailable.because(format!("sandbox {id} is waiting for a node to take it"))
                );
            }
            tokio::time::sleep(POLL).await;
        }
    }

    pub(in crate::service) async fn drain(self: Arc<Self>, node: String) -> Result<()> {
        let held = self.catalog.held_on(&node).await?;
        if held.is_empty() {
            return Ok(());
        }
        let Some(_alone) = self.lock_if_free(format!("drain {node}")).await? else { return Ok(()) };
        let moves = held.into_iter().map(|id| self.clone().move_off(node.clone(), id)).collect::<Vec<_>>();
        let moved: Vec<_> = stream::iter(moves).buffer_unordered(MOVES_AT_ONCE).collect().await;
        let moved = moved.into_iter().collect::<Result<()>>();
        self.catalog
            .set_drain_problem(&node, moved.as_ref().err().map(|fault| &*fault.message))
            .await
            .and(moved)
    }

    /// The guest is stopped only once another node has room for it.
    async fn move_off(self: Arc<Self>, node: String, id: String) -> Result<()> {
        let _alone = self.lock(id.clone()).await?;
        self.check_open()?;
        let is_there = |row: &SandboxRow| row.node == node && row.committed == 1 && row.is(State::Running);
        let Some(row) = self.catalog.sandbox_of_any_team(&id).await?.filter(is_there) else { return Ok(()) };
        if !self.view.draining().contains(&node) {
            return Ok(());
        }
        let (platform, family) = (self.view.platform_of(&node), Some(row.spec.lineage.family.clone()));
        let need = Need { platform, family, ..need_of(&row.spec, None, false).0 };
        let seat = self.find_seats(need, Instant::now()).await.map_err(|fault| match fault.code {
            Code::NoRoom => fault
                .code
                .because(format!("no other ready node of its platform and labels has room for sandbox {id}")),
            _ => fault,
        });
        let seat = seat?.pop();
        self.catalog.set_moving(&id, true).await?;
        let moved = async {
            self.pause(&row, false).await?;
            self.restart_at(&id, &Restart::default(), seat).await
        };
        moved.await.or_else(|fault| if fault.code == Code::SandboxNotFound { Ok(()) } else { Err(fault) })
    }

    /// Takes a sandbox that is in doubt to a state that it can stay in.
    pub(in crate::service) async fn pursue(self: Arc<Self>, id: String) -> Result<()> {
        let Some(_alone) = self.lock_if_free(id.clone()).await? else { return Ok(()) };
        let Some(mut row) = self.catalog.sandbox_of_any_team(&id).await? else { return Ok(()) };
        if row.holds == 1 && (row.moving == 1 || !row.is(State::Running)) {
            self.settle_sandbox(&row).await?;
            row = self.row(&id).await?;
        }
        if row.moving == 0 {
            return Ok(());
        }
        let to = if row.is(State::Lost) { self.last_durable(&row).await? } else { None };
        if row.is(State::Paused) || to.is_some() {
            self.catalog.leave_steps(&id).await?;
            match self.restart(&id, &Restart { to, cold_boot: false }).await {
                Err(fault) if !fault.code.retryable() => {
                    tracing::error!("cannot run sandbox {id} again: {fault}")
                }
                done => return done,
            }
        }
        self.catalog.set_moving(&id, false).await
    }

    /// For one that has none, that is its template's.
    async fn last_durable(&self, row: &SandboxRow) -> Result<Option<SnapshotKey>> {
        let mut next = Some(row.head.clone());
        while let Some(id) = next
            && let Some(snapshot) = self.catalog.any_snapshot(&id).await?
        {
            // The manifest of a removed snapshot stays while a sandbox is at it.
            if snapshot.state == "durable" || (id == row.head && snapshot.stored_bytes > 0) {
                return Ok(Some(SnapshotKey { scope: snapshot.team, id }));
            }
            next = snapshot.parent;
        }
        let booted = row.booted.as_deref().and_then(|key| key.split_once('/'));
        Ok(booted.map(|(scope, id)| SnapshotKey { scope: scope.into(), id: id.into() }))
    }
}
