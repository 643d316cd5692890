//! One VM that has a process: its link session, its captures, and why it ended.

use crate::{
    Result,
    claim::Claim,
    failed, guest, host,
    log::Log,
    pager::{self, Pager},
    process::Process,
    session::Session,
    vmm::{self, Control, Launch, Vm},
};
use coppice_gate::Gate;
use coppice_link::Link;
use coppice_proto::{
    Code, Fault, Id,
    guest::{Empty, Identity, request::Call},
    node::{MachineState, SnapshotKey},
    pager::{self as wire, CaptureRequest},
    store::Pages,
};
use prost::Message;
use rustix::process::Signal;
use std::{
    fs::{self, File},
    io,
    os::fd::AsRawFd,
    sync::Arc,
    time::Duration,
};
use tokio::{net::unix::pipe, task::JoinHandle, time::timeout};
use tokio_util::task::AbortOnDropHandle;

const VMM_TIMEOUT: Duration = Duration::from_secs(600);
const READY_TIMEOUT: Duration = Duration::from_secs(180);
const CONSOLE_WAIT: Duration = Duration::from_secs(5);
/// How long a guest has to flush its files where only its disks will be kept.
pub const FLUSH_WAIT: Duration = Duration::from_secs(60);
/// Exists from before a capture until the pager has it. A capture clears the VMM's record of written
/// pages, so one that is lost would make every later snapshot wrong while all its hashes verified.
const JOURNAL: &str = "capturing";
/// Holds the VM's `MachineState`, without its devices.
pub const STATE: &str = "state";

#[derive(Clone, Copy, PartialEq)]
pub enum Keep {
    UntilRemoved,
    /// For the node's own use. It gets no manifest.
    Briefly,
    /// The same, and the capture takes no memory.
    Parked,
}

pub fn read_console(vm: &Vm) -> io::Result<pipe::Receiver> {
    pipe::OpenOptions::new().open_receiver(vm.folder.join("console"))
}

pub struct Machine {
    vm: Vm,
    process: Process,
    state: MachineState,
    control: Box<dyn Control>,
    console: JoinHandle<String>,
    _read_errors: AbortOnDropHandle<()>,
    session: Option<Session>,
    claim: Claim,
}

impl Machine {
    pub fn assemble(
        claim: Claim,
        vm: Vm,
        process: Process,
        state: MachineState,
        log: &Log,
        console: pipe::Receiver,
    ) -> Machine {
        let (mut pager, machine, own_log) =
            (claim.pager.client(), wire::Machine { id: vm.id.to_string() }, log.clone());
        // The guest sees only an I/O error.
        let read_errors = tokio::spawn(async move {
            if let Some(error) =
                pager.await_read_error(machine).await.ok().and_then(|it| it.into_inner().message)
            {
                tracing::error!("{error}");
                own_log.event(format!("the disk gave an error: {error}"));
            }
        });
        Machine {
            control: claim.runtime.vmm.control(&vm, &process),
            vm,
            process,
            state,
            console: tokio::spawn(log.clone().follow(console)),
            _read_errors: AbortOnDropHandle::new(read_errors),
            session: None,
            claim,
        }
    }

    /// Sets a VMM that was just spawned running. If it exits instead, [`ended`](Self::ended) says so.
    pub async fn launch(&mut self, launch: &Launch<'_>) -> io::Result<()> {
        let started = self.process.unless_it_exits(timeout(VMM_TIMEOUT, self.control.start(launch))).await;
        started.map_or(Ok(()), |started| started?)
    }

    /// Takes over a VM that an earlier agent left, in whatever step, and sets it running.
    pub async fn adopt(claim: Claim, log: &Log) -> Result<Machine> {
        let gone = || Code::VmmDied.because("its VM ended while the node agent was not running");
        let (process, folder) = (claim.process.clone().ok_or_else(gone)?, claim.runtime.vms.join(&claim.id));
        if !claim.pager.status().await?.machines.contains(&claim.id.to_string()) {
            return Err(pager_died());
        }
        let state = fs::read(folder.join(STATE))
            .ok()
            .and_then(|bytes| MachineState::decode(&*bytes).ok())
            .ok_or_else(gone)?;
        let vm = Vm { id: claim.id.clone(), folder, shape: state.shape.unwrap_or_default() };
        let console = read_console(&vm).map_err(|_| gone())?;
        let mut machine = Machine::assemble(claim, vm, process, state, log, console);
        machine.process.signal(Signal::CONT);
        // Firecracker 1.16.0 and 1.16.1 lose vsock for good if they resume without having made a snapshot.
        if machine.vm.folder.join(JOURNAL).exists() {
            let _ = machine.take_capture(false, false).await;
        }
        machine.resume().await?;
        machine.set_balloon(0).await?;
        Ok(machine)
    }

    pub fn id(&self) -> &Id {
        &self.vm.id
    }

    pub fn pid(&self) -> u32 {
        self.process.pid
    }

    pub fn pager(&self) -> &Pager {
        &self.claim.pager
    }

    pub fn link(&self) -> Option<Link> {
        self.session.as_ref().map(|session| session.link.clone())
    }

    /// Starts a new session, which resets the guest's connections.
    pub fn connect(&mut self, gate: Option<Arc<Gate>>) {
        self.process.signal(Signal::CONT);
        self.session = Some(Session::start(self.claim.runtime.vmm.clone(), self.vm.clone(), gate));
    }

    /// The session has no channel until another VM is given it.
    pub fn take_session(&mut self) -> Option<Session> {
        self.session.take().inspect(|session| session.redial(None))
    }

    /// For a VM that goes on from where the session's last one was stopped.
    pub fn give_session(&mut self, session: Session) {
        self.session.insert(session).redial(Some(self.vm.clone()));
    }

    /// Stops the VMM or lets it go on, and leaves the session as it is.
    pub fn hold(&self, is_held: bool) {
        self.process.signal(if is_held { Signal::STOP } else { Signal::CONT });
    }

    pub async fn set_balloon(&mut self, bytes: u64) -> Result<()> {
        let set = self.process.unless_it_exits(timeout(VMM_TIMEOUT, self.control.set_balloon(bytes))).await;
        set.map_or(Ok(()), |set| set?).map_err(failed(Code::VmmFailed, "cannot set the balloon"))
    }

    /// For a VM that has had none.
    pub fn give_gate(&self, gate: Arc<Gate>) {
        self.session.iter().for_each(|session| drop(session.gate.set(gate.clone())));
    }

    /// Does `work` unless the VM ends first. After a failure the VM is released, and the root cause returned.
    pub async fn use_link<T>(mut self, work: impl AsyncFnOnce(&Link) -> Result<T>) -> Result<(Machine, T)> {
        let link = self.link().ok_or_else(|| Code::Internal.because("the VM has no link"))?;
        let failure = tokio::select! {
            done = work(&link) => match done {
                Ok(value) => return Ok((self, value)),
                Err(fault) => Some(fault),
            },
            cause = self.ended() => cause,
        };
        Err(self.diagnose(failure).await)
    }

    /// Returns once the guest has taken on `identity`.
    pub async fn identify(self, identity: &Identity) -> Result<Machine> {
        let late = |_| Code::GuestUnresponsive.because("the guest did not become ready");
        let ready = self.use_link(async |link| {
            timeout(READY_TIMEOUT, guest::identify(link, identity)).await.map_err(late)?
        });
        Ok(ready.await?.0)
    }

    /// The host's memory that it shares with no other VM. `None` once it has ended.
    pub fn own_memory(&self) -> Option<u64> {
        host::own_memory(self.process.pid).filter(|_| !self.claim.pager.process.has_exited())
    }

    /// Stops the VM and cuts it off, until the next [`connect`](Self::connect).
    pub fn freeze(&mut self) {
        self.session = None;
        self.process.signal(Signal::STOP);
    }

    async fn take_capture(&mut self, lost: bool, to_disk: bool) -> Result<vmm::Capture> {
        let captured =
            self.process.unless_it_exits(timeout(VMM_TIMEOUT, self.control.capture(lost, to_disk))).await;
        let captured = captured.ok_or_else(|| Code::VmmDied.because("the VMM died during the snapshot"))?;
        captured
            .unwrap_or_else(|late| Err(late.into()))
            .map_err(failed(Code::VmmFailed, "cannot take the snapshot"))
    }

    /// Makes a snapshot that can be restored at once, and that the pager goes on to store. Whether
    /// that succeeds or not, the guest may be stopped until [`resume`](Self::resume).
    pub async fn capture(&mut self, snapshot: &SnapshotKey, synced: bool, keep: Keep) -> Result<()> {
        if keep == Keep::Parked {
            // It must not grow while the cache makes room.
            self.hold(true);
        }
        let admitted = self.admit().await;
        self.hold(false);
        admitted?;
        let journal = self.vm.folder.join(JOURNAL);
        let lost = journal.exists();
        File::create(&journal).map_err(failed(Code::StoreFailed, "cannot journal the snapshot"))?;
        let capture = self.take_capture(lost, keep == Keep::Parked).await?;
        let ram = wire::Ram {
            path: format!("/proc/{}/fd/{}", std::process::id(), capture.ram.as_raw_fd()),
            written: capture.written.iter().map(|run| Pages { start: run.start, end: run.end }).collect(),
        };
        let state = MachineState { devices: capture.devices, synced, ..self.state.clone() };
        let request = CaptureRequest {
            ram: Some(ram),
            needs: vec![state.modules.clone()],
            ..self.capture_request(snapshot, state, keep)
        };
        let handed_over = self.pager().client().capture(request).await;
        // Before the room, which it may be filling.
        drop(capture.ram);
        handed_over?;
        let _ = fs::remove_file(journal);

        if let Some(room) = capture.room {
            let (pager, snapshot, process) = (self.pager().clone(), snapshot.clone(), self.process.clone());
            tokio::spawn(async move {
                let stored = async {
                    while pager
                        .persist(&snapshot)
                        .await
                        .is_err_and(|fault| fault.code != Code::SnapshotNotFound)
                    {
                        tokio::time::sleep(Duration::from_secs(30)).await;
                    }
                    // A read may still have the capture open.
                    tokio::time::sleep(Duration::from_secs(1)).await;
                };
                process.unless_it_exits(stored).await;
                drop(room);
            });
        }
        Ok(())
    }

    /// Has the guest flush its files, then makes a snapshot of its disks while it runs on.
    pub async fn capture_disks(&mut self, snapshot: &SnapshotKey, keep: Keep) -> Result<()> {
        if !self.sync(FLUSH_WAIT).await {
            return Err(not_flushed());
        }
        self.admit().await?;
        let request =
            self.capture_request(snapshot, MachineState { synced: true, ..self.state.clone() }, keep);
        Ok(self.pager().client().capture(request).await.map(drop)?)
    }

    /// Stops the guest for good, and hands what it wrote to its volumes to the pager. Returns whether
    /// the guest had flushed all of that.
    pub async fn save_volumes(&mut self) -> Result<bool> {
        let synced = self.sync(FLUSH_WAIT).await;
        self.freeze();
        let request = CaptureRequest { machine: self.vm.id.to_string(), ..Default::default() };
        Ok(self.pager().client().capture(request).await.map(|_| synced)?)
    }

    /// Returns whether the guest flushed its filesystems in time.
    pub fn sync(&self, patience: Duration) -> impl Future<Output = bool> + use<> {
        let (link, vmm, pager) = (self.link(), self.process.clone(), self.pager().process.clone());
        // The link would wait for a dead VM to come back.
        let sync = async move {
            let link = link?;
            pager
                .unless_it_exits(vmm.unless_it_exits(guest::command(&link, Call::Sync(Empty {}))))
                .await??
                .ok()
        };
        async move { timeout(patience, sync).await == Ok(Some(())) }
    }

    async fn admit(&mut self) -> Result<()> {
        Ok(self.pager().client().admit(wire::Machine { id: self.vm.id.to_string() }).await.map(drop)?)
    }

    fn capture_request(&self, snapshot: &SnapshotKey, state: MachineState, keep: Keep) -> CaptureRequest {
        CaptureRequest {
            machine: self.vm.id.to_string(),
            snapshot: Some(pager::key(snapshot)),
            state: state.encode_to_vec().into(),
            transient: keep != Keep::UntilRemoved,
            ..Default::default()
        }
    }

    pub async fn resume(&mut self) -> Result<()> {
        let resumed = self.process.unless_it_exits(timeout(VMM_TIMEOUT, self.control.resume())).await;
        if let Some(session) = self.session.as_ref().filter(|_| self.claim.runtime.vmm.drops_channels()) {
            session.redial(Some(self.vm.clone()));
        }
        // A VM that cannot go on must not be taken for a running one.
        resumed.map_or(Ok(()), |resumed| resumed?).map_err(|error| {
            self.process.signal(Signal::KILL);
            Code::VmmDied.because(format!("the VMM did not resume: {error}"))
        })
    }

    /// Returns once the VM is of no more use, with the cause unless that takes a [`diagnosis`](Self::diagnose).
    pub async fn ended(&mut self) -> Option<Fault> {
        let broken = async {
            match &mut self.session {
                Some(session) => session.broken().await,
                None => std::future::pending().await,
            }
        };
        tokio::select! {
            () = self.process.exited() => None,
            () = self.claim.pager.process.exited() => None,
            fault = broken => Some(fault),
        }
    }

    /// Releases the VM, and finds the root cause of its failure.
    pub async fn diagnose(mut self, apparent: Option<Fault>) -> Fault {
        self.session = None;
        let pager = self.claim.pager.process.clone();
        let read_error = self.claim.release().await;
        let console =
            timeout(CONSOLE_WAIT, self.console).await.ok().and_then(|it| it.ok()).unwrap_or_default();
        let line = |marker: &str| {
            Some(
                console[console.find(marker)?..]
                    .lines()
                    .next()?
                    .chars()
                    .filter(|c| !c.is_control())
                    .take(300)
                    .collect::<String>(),
            )
        };
        if pager.has_exited() {
            pager_died()
        } else if let Some(error) = read_error {
            Code::SnapshotDamaged.because(error)
        } else if let Some(panic) = line("guest-init: ")
            .filter(|_| console.contains("Attempted to kill init"))
            .or_else(|| line("Kernel panic"))
        {
            Code::GuestPanicked.because(format!("the guest crashed: {panic}"))
        } else if line("reboot: ").is_some() {
            Code::GuestHalted.because("the guest shut itself down")
        } else {
            let last = console.lines().next_back().and_then(line).unwrap_or_default();
            apparent.unwrap_or_else(|| Code::VmmDied.because(format!("the VMM exited. {last}").trim()))
        }
    }

    pub async fn release(self) {
        self.claim.release().await;
    }
}

pub fn not_flushed() -> Fault {
    Code::GuestUnresponsive
        .because(format!("the guest did not flush its files within {} s", FLUSH_WAIT.as_secs()))
}

pub fn pager_died() -> Fault {
    Code::PagerDied.because("the pager, which served the VM's memory and disk, died")
}
