//! One task for each sandbox. It owns the VM and runs accepted requests one at a time.

mod capturing;
mod handle;
mod idling;
mod starting;
mod status;

pub use handle::{Chore, Handle, Request};

use crate::{
    Result,
    claim::Claim,
    failed,
    grant::Keeper,
    lifecycle::{self, Action, Verdict},
    log::Log,
    machine::{Keep, Machine, not_flushed, pager_died},
    pulse::Pulse,
    room::Share,
    runtime::Runtime,
    turns,
};
use coppice_gate::Gate;
use coppice_link::Link;
use coppice_proto::{
    Code, Id,
    node::{Captured, Conduct, SnapshotKey, Spec, State, Status},
};
use handle::{Deletion, Job};
use idling::{Parked, end_of};
use std::{fs, path::PathBuf, sync::Arc};
use tokio::sync::{Semaphore, mpsc, watch};
use tokio_util::{sync::CancellationToken, task::AbortOnDropHandle};
use tracing::Instrument;

const QUEUE: usize = 256;
/// Strangers can reach a public port, and must not use up the streams that commands need.
pub const MAX_DIALS: usize = coppice_link::MAX_HOST_STREAMS / 2;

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
}
