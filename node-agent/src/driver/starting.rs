//! How a sandbox gets a VM: by a restore, from a pool, or from an earlier agent.

use super::{Driver, Left};
use crate::{
    Result,
    attached::{Attached, Source},
    guest,
    machine::Machine,
    pool::Warm,
    room::Share,
};
use coppice_proto::node::{Activity, SnapshotKey, State, Status};
use tokio_util::task::AbortOnDropHandle;

impl Driver {
    /// Replaces the VM, if there is one, with one from `snapshot`. The old one is only frozen until
    /// the new one is ready and on record, so that a failure loses nothing.
    pub(super) async fn restore(
        &mut self,
        snapshot: SnapshotKey,
        cold_boot: bool,
        generation: u64,
        next: State,
    ) -> Result<()> {
        if self.share.is_none() {
            let room = &self.runtime.room;
            self.share =
                Some(if self.parked.is_some() { room.take(&self.spec) } else { room.admit(&self.spec)? });
            room.await_start().await?;
        }
        let _turn = self.runtime.starts.queue(&self.spec.team, &snapshot.id).await?;
        let source =
            Source { is_awaited: true, ..Source::for_sandbox(&self.spec, snapshot.clone(), cold_boot) };
        let attached = Attached::to(&self.runtime, source).await?;
        attached.check_fit()?;
        let how = match (attached.boots(), attached.synced()) {
            (false, _) => "running from",
            (true, true) => "booted from the disk of",
            (true, false) => "booted, as after a power cut, from the disk of",
        };
        self.machine.iter_mut().for_each(Machine::freeze);
        let identity = self.runtime.identity(&self.spec, generation);
        let replaced = match attached.start(&self.log, Some(self.gate.clone()), &identity).await {
            Ok(machine) => self.install(machine, snapshot, how, generation, next).await,
            Err(fault) => Err(fault),
        };
        replaced.inspect_err(|_| self.reconnect())
    }

    /// `None` also if it has died while it waited.
    pub(super) fn take_warm(&self, warm: Option<Box<Warm>>) -> impl Future<Output = Option<Machine>> + use<> {
        let (identity, gate, own_log) =
            (self.runtime.identity(&self.spec, self.status.generation), self.gate.clone(), self.log.clone());
        async move {
            let Warm { machine, log } = *warm?;
            log.merge_into(&own_log);
            machine.give_gate(gate);
            machine.identify(&identity).await.ok()
        }
    }

    /// Puts a VM that is ready on record, and only then in the place of any other.
    pub(super) async fn install(
        &mut self,
        machine: Machine,
        head: SnapshotKey,
        how: &str,
        generation: u64,
        next: State,
    ) -> Result<()> {
        let event = format!("{how} snapshot {}, generation {generation}", head.id);
        let status = Status {
            state: next.into(),
            generation,
            head: Some(head),
            fault: None,
            activity: Activity::Active.into(),
            ..self.status.clone()
        };
        let status = self.save(status, Some(machine.id().clone())).await?;
        (self.machine, self.share) = (Some(machine), self.share.take().map(Share::started));
        self.parked = None;
        self.runtime.contact.note_kin(&self.spec.kin);
        self.log.event(event);
        self.publish(status);
        Ok(())
    }

    pub(super) async fn adopt(&mut self, Left { claim, parked, is_busy }: Left) {
        self.gate.conduct.seen.lock().was_interrupted = true;
        let adopted = if parked.is_empty() {
            Machine::adopt(claim, &self.log).await.map(|machine| {
                // The catalog may have a later activity than the record.
                self.status =
                    self.revised(Status { activity: Activity::Active.into(), ..self.status.clone() });
                self.machine = Some(machine);
                self.reconnect();
            })
        } else {
            self.adopt_parked(claim, parked, is_busy).await
        };
        match adopted {
            Ok(()) => self.log.event("adopted by a new node agent"),
            Err(fault) => self.crashed(fault).await,
        }
    }

    pub(super) fn reconnect(&mut self) {
        if let Some(machine) = &mut self.machine {
            machine.connect(Some(self.gate.clone()));
            self.catch_up();
            self.publish(self.status.clone());
        }
    }

    /// Nothing waits for this, so a guest that does not answer holds up no snapshot.
    pub(super) fn catch_up(&mut self) {
        let (identity, link) = (
            self.runtime.identity(&self.spec, self.status.generation),
            self.machine.as_ref().and_then(Machine::link),
        );
        self.catching_up = link.map(|link| {
            AbortOnDropHandle::new(tokio::spawn(async move { guest::identify(&link, &identity).await }))
        });
    }
}
