//! Snapshots and pauses.

use super::Driver;
use crate::{
    Result,
    machine::{FLUSH_WAIT, Keep},
};
use coppice_proto::node::{SnapshotKey, State, Status};
use std::time::Duration;

/// How long a pause waits for the guest to flush its filesystems. RAM is saved either way.
const SYNC_WAIT: Duration = Duration::from_secs(2);

impl Driver {
    pub(super) async fn snapshot(&mut self, snapshot: SnapshotKey, disk_only: bool) -> Result<()> {
        let (writes_back, machine) = (self.writes_back(), self.running()?);
        let vm = machine.id().clone();
        let mut stop = Duration::ZERO;
        if disk_only {
            machine.capture_disks(&snapshot, Keep::UntilRemoved).await?;
        } else {
            let synced = writes_back && machine.sync(FLUSH_WAIT).await;
            let captured = machine.capture(&snapshot, synced, Keep::UntilRemoved).await;
            let resumed = self.resume_guest().await;
            stop = captured.and_then(|since| resumed.map(|()| since.elapsed()))?;
        }
        self.log.event(format!(
            "took snapshot {}, with the guest stopped for {:.1} ms",
            snapshot.id,
            stop.as_secs_f64() * 1e3
        ));
        let status = self.save(Status { head: Some(snapshot), ..self.status.clone() }, Some(vm)).await?;
        self.publish(status);
        Ok(())
    }

    /// The guest goes on afterwards, unless the snapshot has become durable.
    pub(super) async fn pause(&mut self, snapshot: SnapshotKey, disk_only: bool) -> Result<()> {
        // Without RAM the processes end here, and so must their handles.
        let (head, generation) = (Some(snapshot.clone()), self.status.generation + u64::from(disk_only));
        let status = Status { state: State::Paused.into(), head, generation, ..self.status.clone() };
        let (patience, machine) = (if self.writes_back() { FLUSH_WAIT } else { SYNC_WAIT }, self.running()?);
        let captured = if disk_only {
            machine.capture_disks(&snapshot, Keep::UntilRemoved).await
        } else {
            let synced = machine.sync(patience).await;
            machine.capture(&snapshot, synced, Keep::UntilRemoved).await.map(drop)
        };
        let pager = machine.pager().clone();
        let parked = async {
            captured?;
            pager.persist(&snapshot).await?;
            self.save(status, None).await
        };
        match parked.await {
            Ok(status) => {
                if let Some(machine) = self.machine.take() {
                    machine.release().await;
                }
                self.log.event(format!("paused as snapshot {}", snapshot.id));
                self.publish(status);
                Ok(())
            }
            Err(fault) if disk_only => Err(fault),
            Err(fault) => self.resume_guest().await.and(Err(fault)),
        }
    }

    pub(super) async fn resume_guest(&mut self) -> Result<()> {
        if let Some(machine) = &mut self.machine {
            machine.resume().await?;
        }
        self.catch_up();
        Ok(())
    }
}
