//! Snapshots at the ends of turns. The node says when one has ended, and whether it changed anything.

use crate::{
    Result, Service,
    catalog::{NewSnapshot, Origin, SandboxRow, SnapshotRow},
    service::{Caller, check},
};
use coppice_proto::{Code, node::State};
use std::sync::Arc;

impl Service {
    pub(in crate::service) async fn end_turn(
        self: &Arc<Self>,
        sandbox: &str,
        has_changed: bool,
    ) -> Result<()> {
        let (service, row) = (self.clone(), self.row(sandbox).await?);
        let end = async move {
            if has_changed && row.is(State::Running) {
                service.acting_for(&row.spec.team).need_storage().await?;
                let new = NewSnapshot { origin: Origin::Turn(row.turns + 1), ..Default::default() };
                service.settle_later(service.capture(&row, new).await?.id);
            } else if !has_changed {
                service.catalog.repeat_turn(&row.spec.id, row.turns + 1).await?;
            }
            // Last, so that a turn which is counted can be rewound to.
            service.catalog.count_turn(&row.spec.id).await
        };
        self.change(end).await
    }
}

impl Caller {
    pub(in crate::service) async fn snapshot_of_turn(
        &self,
        sandbox: &SandboxRow,
        turn: u64,
    ) -> Result<SnapshotRow> {
        if !sandbox.spec.options().turn_snapshots || sandbox.turns == 0 {
            return Err(check::invalid(
                "the sandbox has ended no turn; only one with turn_snapshots (--turn-snapshots) counts them",
            ));
        }
        let turn = check::within("turn", turn, 1..=sandbox.turns as u64)?;
        let found = self.service.catalog.snapshot_of_turn(&sandbox.spec.id, turn as i64).await?;
        found.ok_or_else(|| {
            Code::SnapshotNotFound.because(format!("the snapshot of turn {turn} has been removed"))
        })
    }
}
