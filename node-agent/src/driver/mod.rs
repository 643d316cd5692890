//! One task for each sandbox. It owns the VM and runs accepted requests one at a time.

mod handle;
mod idling;

pub use handle::{Chore, Handle, Request};

use crate::{
    Result,
    attached::{Attached, Source},
    claim::Claim,
    failed,
    grant::Keeper,
    guest,
    lifecycle::{self, Action, Verdict},
    log::Log,
    machine::{FLUSH_WAIT, Keep, Machine, not_flushed, pager_died},
    node::Runtime,
    pool::Warm,
    pulse::Pulse,
    record,
    room::Share,
    turns,
};
use coppice_gate::Gate;
use coppice_link::Link;
use coppice_proto::{
    Code, Fault, Id,
    node::{Activity, Captured, Conduct, Record, SnapshotKey, Spec, State, Status},
};
use handle::{Deletion, Job};
use idling::{Parked, end_of};
use std::{
    fs,
    path::PathBuf,
    sync::Arc,
    time::{Duration, SystemTime},
};
use tokio::sync::{Semaphore, mpsc, watch};
use tokio_util::{sync::CancellationToken, task::AbortOnDropHandle};
use tracing::Instrument;

const QUEUE: usize = 256;
/// Strangers can reach a public port, and must not use up the streams that commands need.
pub const MAX_DIALS: usize = coppice_link::MAX_HOST_STREAMS / 2;
/// How long a pause waits for the guest to flush its filesystems. RAM is saved either way.
const SYNC_WAIT: Duration = Duration::from_secs(2);

/// The VM that an earlier agent left running, or failed to, or the files of a sandbox that it had parked.
pub struct Left {
    pub claim: Claim,
    pub parked: String,
    pub is_busy: bool,
}

pub struct Driver {
    runtime: Arc<Runtime>,
    folder: PathBuf,
    spec: Spec,
    status: Status,
    gate: Arc<Gate>,
    log: Log,
    machine: Option<Machine>,
    /// A running sandbox has this or a VM.
    parked: Option<Parked>,
    pulse: Arc<Pulse>,
    share: Option<Share>,
    /// Its lease has lapsed, so another node may be about to restore it.
    is_frozen: bool,
    /// Gives the guest the time after it has been stopped, or a new authority.
    catching_up: Option<AbortOnDropHandle<Result<()>>>,
    publisher: watch::Sender<(Status, Option<Link>)>,
}

impl Driver {
    pub fn spawn(runtime: &Arc<Runtime>, spec: Spec, status: Status, left: Option<Left>) -> Result<Handle> {
        let folder = runtime.sandboxes.join(spec.id.parse::<Id>()?);
        let (keeper, log) = (Arc::new(Keeper::new(runtime, &spec, &folder)?), Log::in_folder(&folder));
        fs::create_dir_all(&folder).map_err(failed(Code::StoreFailed, folder.display()))?;
        let ((jobs, queue), (publisher, published)) =
            (mpsc::channel(QUEUE), watch::channel((status.clone(), None)));
        let (gate, dials) = (keeper.gate.clone(), Semaphore::new(MAX_DIALS).into());
        let (shape, share) =
            (spec.shape.unwrap_or_default(), left.is_some().then(|| runtime.room.take(&spec).started()));
        let handle = Handle {
            jobs,
            published,
            deletion: Arc::default(),
            shape,
            log: log.clone(),
            keeper,
            dials,
            pulse: Pulse::new(),
            reserved_bytes: coppice_proto::reserved_bytes(shape.memory_bytes, 0, runtime.room.overcommit),
            may_park: spec.memory_request_bytes == 0,
        };
        if spec.options.as_ref().is_some_and(|it| it.turn_snapshots) {
            tokio::spawn(turns::follow(runtime.clone(), handle.clone()));
        }
        let driver = Driver {
            runtime: runtime.clone(),
            folder,
            spec,
            status,
            gate,
            log,
            machine: None,
            parked: None,
            pulse: handle.pulse.clone(),
            share,
            is_frozen: false,
            catching_up: None,
            publisher,
        };
        driver.note_head();
        tokio::spawn(driver.run(queue, handle.deletion.clone(), left));
        Ok(handle)
    }

    async fn run(mut self, mut queue: mpsc::Receiver<Job>, deletion: Arc<Deletion>, left: Option<Left>) {
        // A VM that is dropped half adopted takes its unsaved writes with it.
        let interrupt = if self.writes_back() { &CancellationToken::new() } else { &deletion.asked };
        if let Some(left) = left {
            interrupt.run_until_cancelled(self.adopt(left)).await;
        }
        deletion.asked.run_until_cancelled(self.serve(&mut queue)).await;
        if let Err(fault) = self.end().await {
            tracing::error!("the volumes of sandbox {} may lack its last writes: {fault}", self.spec.id);
            let _ = deletion.unsaved.set(fault.message);
        }
    }

    /// Removes all that the sandbox has. It fails only if its volumes were not saved whole.
    async fn end(&mut self) -> Result<()> {
        if self.writes_back() {
            self.wake().await;
        }
        let (mut machine, mut saving) = (self.machine.take(), None);
        if let Some(machine) = machine.as_mut().filter(|_| self.writes_back()) {
            saving = Some((machine.save_volumes().await, machine.pager().clone()));
        }
        // The record goes next: without it, the next agent would release the rest.
        let _ = fs::remove_file(self.folder.join("record"));
        if let Some(machine) = machine {
            machine.release().await;
        }
        self.parked = None;
        let _ = fs::remove_dir_all(&self.folder);

        let Some((synced, pager)) = saving else { return Ok(()) };
        for mount in self.spec.volumes.iter().filter(|mount| mount.write_back) {
            // Another pager would find the last version in the store, and call that durable.
            pager
                .process
                .unless_it_exits(pager.persist(&self.key(&mount.volume)))
                .await
                .ok_or_else(pager_died)??;
        }
        if synced? { Ok(()) } else { Err(not_flushed()) }
    }

    async fn serve(&mut self, queue: &mut mpsc::Receiver<Job>) {
        let mut authority = self.runtime.gate.authority.subscribe();
        let (lease, mut brake) = (self.runtime.contact.lease.clone(), self.runtime.room.brake.subscribe());
        loop {
            let is_leased = self.spec.leased && self.is_live();
            let stirred = async {
                match &self.parked {
                    Some(parked) => parked.stirred(self.is_frozen).await,
                    None => std::future::pending().await,
                }
            };
            tokio::select! {
                biased;
                cause = end_of(&mut self.machine) => if let Some(machine) = self.machine.take() {
                    self.crashed(machine.diagnose(cause).await).await;
                },
                () = lease.changed_from(!self.is_frozen), if is_leased => self.follow_lease(),
                Ok(()) = authority.changed() => self.catch_up(),
                Ok(()) = brake.changed() => self.follow_brake(*brake.borrow()),
                Some((request, span, answer)) = queue.recv() => {
                    if *brake.borrow() || brake.has_changed().unwrap_or(true) {
                        self.follow_brake(false);
                        brake.mark_changed();
                    }
                    let _ = answer.send(self.handle(request).instrument(span).await);
                }
                stirred = stirred => match stirred {
                    Ok(()) => self.wake().await,
                    Err(fault) => self.crashed(fault).await,
                },
            }
        }
    }

    fn is_live(&self) -> bool {
        self.machine.is_some() || self.parked.is_some()
    }

    fn follow_lease(&mut self) {
        self.is_frozen = !self.is_frozen;
        if self.is_frozen {
            self.log.event("frozen, as its node has no word from the control plane");
            self.machine.iter_mut().for_each(Machine::freeze);
            self.parked.iter_mut().for_each(|parked| parked.session = None);
            self.gate.conduct.seen.lock().was_interrupted = true;
            self.publish(self.status.clone());
        } else {
            self.log.event("running again");
            self.reconnect();
        }
    }

    async fn handle(&mut self, request: Request) -> Result<Captured> {
        let action = match request {
            Request::Settle => {
                let vm =
                    self.machine.as_ref().map(Machine::id).or(self.parked.as_ref().map(|it| it.files.id()));
                let status = self.save_as(self.status.clone(), vm.cloned(), self.parked.as_ref()).await?;
                self.publish(status.clone());
                return Ok(Captured { parent: None, status: Some(status) });
            }
            Request::Chore(chore) => return self.do_chore(chore).await.map(|()| Captured::default()),
            _ if self.is_frozen => {
                return Err(Code::Unavailable
                    .because("the sandbox is frozen until its node hears from the control plane"));
            }
            Request::Resume { revision, .. } | Request::Rewind { revision, .. }
                if !self.is_live() && revision != self.status.revision =>
            {
                return Err(Code::Unavailable.because("the sandbox changed meanwhile; try again"));
            }
            Request::Start { .. } => Action::Start,
            Request::Snapshot { .. } | Request::Peek(_) => Action::Snapshot,
            Request::Pause { .. } => Action::Pause,
            Request::Resume { .. } => Action::Resume,
            Request::Rewind { .. } => Action::Rewind,
            Request::Call => Action::Call,
        };
        if matches!(action, Action::Snapshot | Action::Pause | Action::Call) {
            self.wake().await;
        }
        let (state, parent) = (self.status.state(), self.status.head.clone());
        match lifecycle::decide(state, action) {
            Verdict::Refuse(code) => return Err(self.refusal(code)),
            Verdict::AlreadyDone => {}
            Verdict::Accept(next) => {
                if let Err(fault) = self.perform(request, next).await {
                    self.log.event(format!("{action:?} failed: {fault}"));
                    self.share.take_if(|_| self.machine.is_none());
                    if lifecycle::after_failure(state) != state {
                        self.stop(lifecycle::after_failure(state), fault.clone()).await;
                    }
                    return Err(fault);
                }
            }
        }
        Ok(Captured { parent, status: Some(self.status.clone()) })
    }

    async fn perform(&mut self, request: Request, next: State) -> Result<()> {
        let generation = self.status.generation;
        match request {
            Request::Start { from, cold_boot, warm, share } => {
                self.share = Some(share);
                match self.take_warm(warm).await {
                    Some(machine) => {
                        self.install(machine, from, "running, out of the warm pool, from", generation, next)
                            .await
                    }
                    None => self.restore(from, cold_boot, generation, next).await,
                }
            }
            // A boot ends the processes, so their handles must not work afterwards.
            Request::Resume { cold_boot, .. } => {
                let head = self.status.head.clone().unwrap_or_default();
                self.gate.conduct.seen.lock().was_interrupted = true;
                self.restore(head, cold_boot, generation + u64::from(cold_boot), next).await
            }
            Request::Rewind { to, cold_boot, .. } => self
                .restore(to, cold_boot, generation + 1, next)
                .await
                .inspect(|()| *self.gate.conduct.seen.lock() = Conduct::default()),
            Request::Snapshot { id, disk_only } => self.snapshot(self.key(&id), disk_only).await,
            Request::Pause { id, disk_only } => self.pause(self.key(&id), disk_only).await,
            Request::Peek(id) => {
                let key = self.key(&id);
                self.running()?.capture_disks(&key, Keep::Briefly).await
            }
            Request::Call | Request::Settle | Request::Chore(_) => Ok(()),
        }
    }

    /// Replaces the VM, if there is one, with one from `snapshot`. The old one is only frozen until
    /// the new one is ready and on record, so that a failure loses nothing.
    async fn restore(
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
        let attached =
            Attached::to(&self.runtime, Source::for_sandbox(&self.spec, snapshot.clone(), cold_boot)).await?;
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
    fn take_warm(&self, warm: Option<Box<Warm>>) -> impl Future<Output = Option<Machine>> + use<> {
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
    async fn install(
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

    fn key(&self, id: &str) -> SnapshotKey {
        SnapshotKey { scope: self.spec.team.clone(), id: id.to_string() }
    }

    fn running(&mut self) -> Result<&mut Machine> {
        self.machine.as_mut().ok_or_else(|| Code::Internal.because("a running sandbox has no VM"))
    }

    /// Whether its captures become a volume's content, which has no RAM to hold unflushed writes.
    fn writes_back(&self) -> bool {
        self.spec.volumes.iter().any(|mount| mount.write_back)
    }

    async fn snapshot(&mut self, snapshot: SnapshotKey, disk_only: bool) -> Result<()> {
        let (writes_back, machine) = (self.writes_back(), self.running()?);
        let vm = machine.id().clone();
        if disk_only {
            machine.capture_disks(&snapshot, Keep::UntilRemoved).await?;
        } else {
            let synced = writes_back && machine.sync(FLUSH_WAIT).await;
            let captured = machine.capture(&snapshot, synced, Keep::UntilRemoved).await;
            captured.and(self.resume_guest().await)?;
        }
        self.log.event(format!("took snapshot {}", snapshot.id));
        let status = self.save(Status { head: Some(snapshot), ..self.status.clone() }, Some(vm)).await?;
        self.publish(status);
        Ok(())
    }

    /// The guest goes on afterwards, unless the snapshot has become durable.
    async fn pause(&mut self, snapshot: SnapshotKey, disk_only: bool) -> Result<()> {
        // Without RAM the processes end here, and so must their handles.
        let (head, generation) = (Some(snapshot.clone()), self.status.generation + u64::from(disk_only));
        let status = Status { state: State::Paused.into(), head, generation, ..self.status.clone() };
        let (patience, machine) = (if self.writes_back() { FLUSH_WAIT } else { SYNC_WAIT }, self.running()?);
        let captured = if disk_only {
            machine.capture_disks(&snapshot, Keep::UntilRemoved).await
        } else {
            let synced = machine.sync(patience).await;
            machine.capture(&snapshot, synced, Keep::UntilRemoved).await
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

    async fn resume_guest(&mut self) -> Result<()> {
        if let Some(machine) = &mut self.machine {
            machine.resume().await?;
        }
        self.catch_up();
        Ok(())
    }

    async fn adopt(&mut self, Left { claim, parked, is_busy }: Left) {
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

    fn reconnect(&mut self) {
        if let Some(machine) = &mut self.machine {
            machine.connect(Some(self.gate.clone()));
            self.catch_up();
            self.publish(self.status.clone());
        }
    }

    /// Nothing waits for this, so a guest that does not answer holds up no snapshot.
    fn catch_up(&mut self) {
        let (identity, link) = (
            self.runtime.identity(&self.spec, self.status.generation),
            self.machine.as_ref().and_then(Machine::link),
        );
        self.catching_up = link.map(|link| {
            AbortOnDropHandle::new(tokio::spawn(async move { guest::identify(&link, &identity).await }))
        });
    }

    async fn crashed(&mut self, fault: Fault) {
        tracing::warn!("sandbox {}: {fault}", self.spec.id);
        self.log.event(&fault);
        self.stop(lifecycle::after_crash(fault.code), fault).await;
        self.runtime.contact.urgent.notify_one();
    }

    /// The sandbox has no VM, and must say so even if that cannot be saved.
    async fn stop(&mut self, state: State, fault: Fault) {
        self.parked = None;
        let status = Status { state: state.into(), fault: Some(fault.into()), ..self.status.clone() };
        let saved = self.save(status.clone(), None).await;
        self.publish(saved.unwrap_or_else(|_| self.revised(status)));
    }

    /// Revisions follow the clock, so that they rise even past a record that a power cut has lost.
    fn revised(&self, status: Status) -> Status {
        let now =
            SystemTime::now().duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default().as_micros() as u64;
        Status { revision: now.max(self.status.revision + 1), ..status }
    }

    fn save(&self, status: Status, vm: Option<Id>) -> impl Future<Output = Result<Status>> + use<> {
        self.save_as(status, vm, None)
    }

    fn save_as(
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

    fn publish(&mut self, status: Status) {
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
    fn note_head(&self) {
        let head = self.status.head.as_ref().map(|it| it.id.clone());
        self.gate.note(|it| {
            it.snapshot = head.filter(|id| !id.is_empty() && !id.starts_with(coppice_proto::BOOTED_PREFIX))
        });
    }

    fn refusal(&self, code: Code) -> Fault {
        let id = &self.spec.id;
        code.because(match &self.status.fault {
            Some(fault) => {
                format!("sandbox {id} has stopped ({}); rewind it to a snapshot, or remove it", fault.message)
            }
            None if code == Code::SandboxPaused => {
                format!("sandbox {id} is paused, on request or by its TTL; resume it first")
            }
            None => format!("sandbox {id} is still starting"),
        })
    }
}
