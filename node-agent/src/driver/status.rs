//! A sandbox's status: saving it, and then telling the rest of the node.

use super::{Driver, idling::Parked};
use crate::{Result, failed, lifecycle, machine::Machine, record};
use coppice_proto::{
    Code, Fault, Id,
    node::{Record, State, Status},
    refusals,
};
use std::time::SystemTime;

impl Driver {
    pub(super) async fn crashed(&mut self, fault: Fault) {
        tracing::warn!("sandbox {}: {fault}", self.spec.id);
        self.log.event(&fault);
        self.stop(lifecycle::after_crash(fault.code), fault).await;
        self.runtime.contact.urgent.notify_one();
    }

    /// The sandbox has no VM, and must say so even if that cannot be saved.
    pub(super) async fn stop(&mut self, state: State, fault: Fault) {
        self.parked = None;
        let status = Status { state: state.into(), fault: Some(fault.into()), ..self.status.clone() };
        let saved = self.save(status.clone(), None).await;
        self.publish(saved.unwrap_or_else(|_| self.revised(status)));
    }

    /// Revisions follow the clock, so that they rise even past a record that a power cut has lost.
    pub(super) fn revised(&self, status: Status) -> Status {
        let now =
            SystemTime::now().duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default().as_micros() as u64;
        Status { revision: now.max(self.status.revision + 1), ..status }
    }

    pub(super) fn save(
        &self,
        status: Status,
        vm: Option<Id>,
    ) -> impl Future<Output = Result<Status>> + use<> {
        self.save_as(status, vm, None)
    }

    pub(super) fn save_as(
        &self,
        status: Status,
        vm: Option<Id>,
        parked: Option<&Parked>,
    ) -> impl Future<Output = Result<Status>> + use<> {
        // After a power cut a running sandbox is lost whatever its record says, so only pauses must be exact.
        let durable = [status.state(), self.status.state()].contains(&State::Paused);
        let (status, folder, vmm) =
            (self.revised(status), self.folder.clone(), self.runtime.vmm.platform().vmm.clone());
        let record = Record {
            spec: Some(self.spec.clone()),
            status: Some(status.clone()),
            vm: vm.as_deref().unwrap_or_default().into(),
            vmm,
            parked: parked.map(|it| it.snapshot.clone()).unwrap_or_default(),
            is_busy: parked.is_some_and(|it| it.is_busy),
            ..Record::default()
        };
        async move {
            record::save(&folder, &record, durable)
                .await
                .map_err(failed(Code::StoreFailed, folder.display()))?;
            Ok(status)
        }
    }

    pub(super) fn publish(&mut self, status: Status) {
        self.share.take_if(|_| self.machine.is_none());
        self.is_frozen &= self.is_live();
        self.pulse.beat().pid = self.machine.as_ref().map(Machine::pid);
        if status.activity != self.status.activity {
            self.runtime.contact.urgent.notify_one();
        }
        self.status = status;
        self.note_head();
        self.publisher.send_replace((self.status.clone(), self.machine.as_ref().and_then(Machine::link)));
        self.runtime.contact.note_change(&self.spec.id);
    }

    /// A template's snapshot means nothing to users.
    pub(super) fn note_head(&self) {
        let head = self.status.head.as_ref().map(|it| it.id.clone());
        self.gate.note(|it| {
            it.snapshot = head.filter(|id| !id.is_empty() && !id.starts_with(coppice_proto::BOOTED_PREFIX))
        });
    }

    pub(super) fn refusal(&self, code: Code) -> Fault {
        let id = &self.spec.id;
        match &self.status.fault {
            Some(fault) => refusals::stopped(code, id, &fault.message),
            None if code == Code::SandboxPaused => refusals::paused(id),
            None => Fault { code, ..refusals::starting(id) },
        }
    }
}
