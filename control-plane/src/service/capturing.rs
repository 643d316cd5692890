//! Having a node take a snapshot, and seeing that become durable.

use super::{
    Service,
    fleet::{Client, refusal},
};
use crate::{
    Result,
    catalog::{NewSnapshot, Origin, SandboxRow},
};
use coppice_proto::{
    Code, Id,
    node::{SnapshotKey, SnapshotRequest, State},
};
use std::{sync::Arc, time::Duration};

const NEVER_DURABLE: [Code; 2] = [Code::SnapshotNotFound, Code::SnapshotDamaged];
const STORE_RETRY: Duration = Duration::from_secs(3);

impl Service {
    /// Returns the snapshot of the sandbox's present state. For a paused one, that exists already.
    pub(super) async fn capture(
        self: &Arc<Self>,
        sandbox: &SandboxRow,
        new: NewSnapshot<'_>,
    ) -> Result<SnapshotKey> {
        let is_between_nodes = sandbox.moving == 1 && new.origin != Origin::Pause;
        let sandbox = if is_between_nodes { &self.arrived(&sandbox.spec.id).await? } else { sandbox };
        let (head, is_new) = match sandbox.holds {
            1 => self.capture_on_node(sandbox, new).await?,
            _ if sandbox.is(State::Paused) => {
                (SnapshotKey { scope: sandbox.head_scope.clone(), id: sandbox.head.clone() }, false)
            }
            _ => return Err(refusal(sandbox)),
        };
        if !is_new && new.origin == Origin::Snapshot {
            self.keep_pause(&head.id, new).await?;
        }
        Ok(head)
    }

    /// Also returns whether the snapshot is the one that was asked for.
    async fn capture_on_node(
        self: &Arc<Self>,
        sandbox: &SandboxRow,
        new: NewSnapshot<'_>,
    ) -> Result<(SnapshotKey, bool)> {
        let id = Id::random("sn").to_string();
        let platform = self.view.platform_of(&sandbox.node).unwrap_or_default();
        let request = SnapshotRequest {
            sandbox: sandbox.spec.id.clone(),
            snapshot: id.clone(),
            disk_only: new.disk_only,
        };
        let captured = async {
            self.catalog.request_snapshot(&id, sandbox, new, &platform).await?;
            let request = &request;
            let ask = |mut node: Client| async move {
                if new.origin == Origin::Pause {
                    node.pause(request.clone()).await
                } else {
                    node.snapshot(request.clone()).await
                }
            };
            let captured = self.ask(&sandbox.node, ask).await?;
            let status = captured.status.unwrap_or_default();
            let head = status.head.clone().unwrap_or_default();
            self.mirror(sandbox, status).await?;
            if head.id == id {
                self.catalog.snapshot_captured(&id, &captured.parent.unwrap_or_default().id).await?;
            }
            Result::<_>::Ok(head)
        };
        match captured.await {
            Ok(head) if head.id == id => Ok((head, true)),
            // The node may have taken it all the same.
            Err(fault) if fault.code == Code::Unavailable => {
                self.settle_later(id);
                Err(fault)
            }
            Err(fault) if fault.code == Code::SandboxNotFound && self.row(&sandbox.spec.id).await.is_ok() => {
                self.catalog.remove_snapshot(&id).await?;
                Err(Code::Unavailable.because("the sandbox has just moved to another node; try again"))
            }
            other => {
                self.catalog.remove_snapshot(&id).await.inspect_err(|_| self.settle_later(id.clone()))?;
                other.map(|head| (head, false))
            }
        }
    }

    /// Makes a paused sandbox's snapshot serve as the one that was asked for.
    async fn keep_pause(&self, id: &str, new: NewSnapshot<'_>) -> Result<()> {
        let row = self.catalog.snapshot(id).await?;
        if new.disk_only && row.disk_only == 0 {
            return Err(Code::SandboxPaused
                .because("a paused sandbox is a snapshot with RAM; resume it for a disk-only one"));
        }
        if let Some(other) = row.name.filter(|_| new.name.is_some()) {
            return Err(
                Code::NameTaken.because(format!("the paused sandbox's snapshot is called {other} already"))
            );
        }
        // If it was asked for before, it lasts as long as either caller wants.
        let expires_at = if row.kept == 1 {
            row.expires_at.zip(new.expires_at).map(|(a, b)| a.max(b))
        } else {
            new.expires_at
        };
        self.catalog.update_snapshot(id, new.name, Some(expires_at)).await
    }

    pub(super) async fn pause(self: &Arc<Self>, sandbox: &SandboxRow, disk_only: bool) -> Result<()> {
        // A step that cannot be reached must not keep it from its TTL.
        let sandbox = &self.reach_step(sandbox.clone()).await.unwrap_or_else(|_| sandbox.clone());
        let new = NewSnapshot { origin: Origin::Pause, disk_only, ..Default::default() };
        let id = self.capture(sandbox, new).await?.id;
        self.settle(&id).await.inspect_err(|_| self.settle_later(id.clone()))
    }

    /// Waits until the snapshot is durable. One that its node has lost is removed.
    pub(super) async fn settle(&self, id: &str) -> Result<()> {
        let row = self.catalog.snapshot(id).await?;
        if row.state == "durable" {
            return Ok(());
        }
        let node = match self.node(&row.node).await {
            // Any node can see whether it reached the store.
            Err(fault) if fault.code == Code::NodeLost => self.any_node(id).await?.0,
            _ => row.node.clone(),
        };
        if row.state == "requested" {
            // The request may still be waiting its turn.
            let sandbox = self.catalog.sandbox_of_any_team(&row.sandbox).await?;
            if let Some(sandbox) = sandbox.filter(|it| it.node == row.node && it.holds == 1) {
                self.settle_sandbox(&sandbox).await?;
            }
        }
        let key = &SnapshotKey { scope: row.team, id: row.id };
        match self.ask(&node, |mut node| async move { node.persist(key.clone()).await }).await {
            Ok(persisted) => self.catalog.snapshot_durable(id, persisted.stored_bytes).await,
            Err(fault) if NEVER_DURABLE.contains(&fault.code) => {
                self.catalog.remove_snapshot(id).await.and(Err(fault))
            }
            Err(fault) => Err(fault),
        }
    }

    pub(super) fn settle_later(self: &Arc<Self>, id: String) {
        let service = self.clone();
        tokio::spawn(async move {
            while service.check_open().is_ok()
                && service.settle(&id).await.is_err_and(|fault| !NEVER_DURABLE.contains(&fault.code))
            {
                tokio::time::sleep(STORE_RETRY).await;
            }
        });
    }
}
