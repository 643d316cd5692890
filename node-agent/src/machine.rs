//! One VM and all that it holds: a folder, a VMM process, files in the pager and a link session.
//!
//! Each is found from the VM's id alone, so an agent can adopt them, or release them at any point.

use crate::{
    Result, failed, guest,
    log::Log,
    node::Runtime,
    pager::{self, Pager},
    process::Process,
    session::Session,
    vmm::{self, Control, Launch, Origin, Vm},
};
use coppice_gate::Gate;
use coppice_link::Link;
use coppice_proto::{
    Code, Fault, Id, PUBLIC_SCOPE,
    guest::Identity,
    node::{MachineState, Platform, Shape, SnapshotKey},
    pager::{AttachRequest, Attachment, CaptureRequest, Pages},
};
use prost::Message;
use rustix::{
    fs::{CWD, Mode},
    process::Signal,
};
use std::{
    fs::{self, File},
    io,
    os::fd::AsRawFd,
    sync::Arc,
    time::Duration,
};
use tokio::{net::unix::pipe, task::JoinHandle, time::timeout};
use tokio_util::task::AbortOnDropHandle;

const READY_TIMEOUT: Duration = Duration::from_secs(180);
const START_TURN: Duration = Duration::from_secs(3);
const VMM_TIMEOUT: Duration = Duration::from_secs(600);
/// Starts the name of the attachment that all VMs of one kernel share for its modules.
pub const MODULES_PREFIX: &str = "modules";
/// Exists from before a capture until the pager has it. A capture clears the VMM's record of written
/// pages, so one that is lost would make every later snapshot wrong while all its hashes verified.
const JOURNAL: &str = "capturing";
/// Holds the VM's `MachineState`, without its devices.
const STATE: &str = "state";

/// Releases a VM's resources when it is dropped, so that no failed or abandoned step can leak them.
pub struct Claim {
    runtime: Arc<Runtime>,
    id: Id,
    pager: Pager,
    process: Option<Process>,
}

impl Claim {
    /// Whatever an earlier agent left under `id`.
    pub fn existing(runtime: &Arc<Runtime>, pager: &Pager, id: Id) -> Claim {
        Claim {
            runtime: runtime.clone(),
            pager: pager.clone(),
            process: Process::find(&vmm::PROGRAMS, &id),
            id,
        }
    }

    /// Returns why a read of its files failed, if one did.
    fn release(&self) -> JoinHandle<Option<String>> {
        let (runtime, id, pager, process) =
            (self.runtime.clone(), self.id.clone(), self.pager.clone(), self.process.clone());
        process.iter().for_each(|process| process.signal(Signal::KILL));
        self.runtime.background.spawn(async move {
            if let Some(process) = process {
                process.exited().await;
            }
            runtime.vmm.release(&id);
            let detached = pager.client().detach(coppice_proto::pager::Machine { id: id.to_string() }).await;
            // The folder goes last, since it is how the next agent would find the rest.
            let _ = tokio::task::spawn_blocking(move || fs::remove_dir_all(runtime.vms.join(&id))).await;
            detached.ok()?.into_inner().read_error
        })
    }
}

impl Drop for Claim {
    fn drop(&mut self) {
        self.release();
    }
}

/// A VM that has its files and no process yet.
pub struct Attached {
    claim: Claim,
    vm: Vm,
    files: Attachment,
    modules: Attachment,
    state: MachineState,
}

impl Attached {
    /// A snapshot that has no RAM will be booted.
    pub async fn to(runtime: &Arc<Runtime>, snapshot: &SnapshotKey, shape: Shape) -> Result<Attached> {
        // In a task of its own, so that the release of an abandoned attach cannot overtake it.
        let (runtime, snapshot) = (runtime.clone(), snapshot.clone());
        let attaching = tokio::spawn(async move { Attached::attach(&runtime, &snapshot, shape).await });
        attaching.await.map_err(|panic| Code::Internal.because(panic))?
    }

    async fn attach(runtime: &Arc<Runtime>, snapshot: &SnapshotKey, shape: Shape) -> Result<Attached> {
        let (pager, id) = (runtime.pager.get().await?, Id::random("vm"));
        let claim = Claim { runtime: runtime.clone(), id: id.clone(), pager: pager.clone(), process: None };
        let attach = async |machine, snapshot: &SnapshotKey, ram_bytes, disk_bytes| {
            let request =
                AttachRequest { machine, snapshot: Some(pager::key(snapshot)), ram_bytes, disk_bytes };
            Result::Ok(pager.client().attach(request).await?.into_inner())
        };
        let files = attach(id.to_string(), snapshot, shape.memory_bytes, shape.disk_bytes).await?;
        let state = if files.state.is_empty() {
            let modules = &runtime.kernel.modules;
            MachineState {
                modules: pager.import(modules).await?.id,
                modules_bytes: modules.bytes,
                shape: Some(shape),
                ..Default::default()
            }
        } else {
            let state = MachineState::decode(files.state.clone())
                .map_err(failed(Code::SnapshotDamaged, "the snapshot's state"))?;
            check_fit(&state, runtime.vmm.platform(), shape)?;
            state
        };
        let modules = SnapshotKey { scope: PUBLIC_SCOPE.into(), id: state.modules.clone() };
        let modules =
            attach(format!("{MODULES_PREFIX}{}", modules.id), &modules, 0, state.modules_bytes).await?;
        Ok(Attached { claim, vm: Vm { folder: runtime.vms.join(&id), id, shape }, files, modules, state })
    }

    /// Returns once the guest has taken on `identity`.
    pub async fn start(mut self, log: &Log, gate: Option<Arc<Gate>>, identity: &Identity) -> Result<Machine> {
        let (runtime, devices) = (self.claim.runtime.clone(), std::mem::take(&mut self.state.devices));
        // A guest can put off being ready, and must not keep others from starting meanwhile.
        let turn = runtime.starts.clone().acquire_owned().await;
        let _turn = AbortOnDropHandle::new(tokio::spawn(async move {
            tokio::time::sleep(START_TURN).await;
            drop(turn);
        }));
        self.state.platform = Some(runtime.vmm.platform().clone());
        let from = match &devices[..] {
            [] => Origin::Boot { kernel: &runtime.kernel.image, initramfs: &runtime.kernel.initramfs },
            devices => Origin::Restore { devices },
        };
        let launch = Launch {
            ram: self.files.ram_path.as_ref(),
            disk: self.files.disk_path.as_ref(),
            modules: self.modules.disk_path.as_ref(),
            from,
        };
        let spawn = || {
            fs::create_dir(&self.vm.folder)?;
            fs::write(self.vm.folder.join(STATE), self.state.encode_to_vec())?;
            // The VMM holds both ends of its console, so it lives on while no agent reads it.
            rustix::fs::mkfifoat(CWD, self.vm.folder.join("console"), Mode::RUSR | Mode::WUSR)?;
            let console = File::options().read(true).write(true).open(self.vm.folder.join("console"))?;
            let reader = read_console(&self.vm)?;
            let mut command = runtime.vmm.command(&self.vm, &launch)?;
            command.env_clear().stdout(console.try_clone()?).stderr(console);
            io::Result::Ok((Process::spawn(command)?, reader))
        };
        let (process, console) = spawn().map_err(failed(Code::VmmFailed, "cannot start the VMM"))?;
        self.claim.process = Some(process.clone());

        let mut machine = Machine::assemble(
            self.claim,
            self.vm,
            process,
            self.state,
            tokio::spawn(log.clone().follow(console)),
        );
        let started =
            machine.process.unless_it_exits(timeout(VMM_TIMEOUT, machine.control.start(&launch))).await;
        if let Some(Err(error)) = started.map(|started| started?) {
            return Err(machine.diagnose(Some(Code::VmmFailed.because(error))).await);
        }
        let link = machine.connect(gate);
        let failure = tokio::select! {
            ready = timeout(READY_TIMEOUT, guest::identify(&link, identity)) => match ready {
                Ok(Ok(())) => return Ok(machine),
                Ok(Err(fault)) => Some(fault),
                Err(_) => Some(Code::GuestUnresponsive.because("the guest did not become ready")),
            },
            cause = machine.ended() => cause,
        };
        Err(machine.diagnose(failure).await)
    }
}

fn check_fit(state: &MachineState, here: &Platform, shape: Shape) -> Result<()> {
    let describe =
        |platform: &Platform| format!("{} {} on CPU {}", platform.vmm, platform.version, platform.cpu);
    let (there, here) = (describe(&state.platform.clone().unwrap_or_default()), describe(here));
    if there != here {
        return Err(Code::SnapshotIncompatible
            .because(format!("the snapshot was taken by {there}, and this node runs {here}")));
    }
    if state.shape != Some(shape) {
        return Err(Code::SnapshotIncompatible.because("the snapshot has other CPUs, memory or disk"));
    }
    Ok(())
}

fn read_console(vm: &Vm) -> io::Result<pipe::Receiver> {
    pipe::OpenOptions::new().open_receiver(vm.folder.join("console"))
}

pub struct Machine {
    vm: Vm,
    process: Process,
    state: MachineState,
    control: Box<dyn Control>,
    console: JoinHandle<String>,
    session: Option<Session>,
    claim: Claim,
}

impl Machine {
    fn assemble(
        claim: Claim,
        vm: Vm,
        process: Process,
        state: MachineState,
        console: JoinHandle<String>,
    ) -> Machine {
        Machine {
            control: claim.runtime.vmm.control(&vm, &process),
            vm,
            process,
            state,
            console,
            session: None,
            claim,
        }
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
        let console = tokio::spawn(log.clone().follow(read_console(&vm).map_err(|_| gone())?));
        let mut machine = Machine::assemble(claim, vm, process, state, console);
        machine.process.signal(Signal::CONT);
        // Firecracker 1.16.0 and 1.16.1 lose vsock for good if they resume without having made a snapshot.
        if machine.vm.folder.join(JOURNAL).exists() {
            let _ = machine.take_capture(false).await;
        }
        machine.resume().await?;
        Ok(machine)
    }

    pub fn id(&self) -> &Id {
        &self.vm.id
    }

    pub fn pager(&self) -> &Pager {
        &self.claim.pager
    }

    pub fn link(&self) -> Option<Link> {
        self.session.as_ref().map(|session| session.link.clone())
    }

    /// Starts a new session, which resets the guest's connections.
    pub fn connect(&mut self, gate: Option<Arc<Gate>>) -> Link {
        self.process.signal(Signal::CONT);
        self.session
            .insert(Session::start(self.claim.runtime.vmm.clone(), self.vm.clone(), gate))
            .link
            .clone()
    }

    /// Stops the VM and cuts it off, until the next [`connect`](Self::connect).
    pub fn freeze(&mut self) {
        self.session = None;
        self.process.signal(Signal::STOP);
    }

    async fn take_capture(&mut self, lost: bool) -> Result<vmm::Capture> {
        let captured = self.process.unless_it_exits(timeout(VMM_TIMEOUT, self.control.capture(lost))).await;
        let captured = captured.ok_or_else(|| Code::VmmDied.because("the VMM died during the snapshot"))?;
        captured
            .unwrap_or_else(|late| Err(late.into()))
            .map_err(failed(Code::VmmFailed, "cannot take the snapshot"))
    }

    /// Makes a snapshot that can be restored at once, and that the pager goes on to store. Whether
    /// that succeeds or not, the guest may be stopped until [`resume`](Self::resume).
    pub async fn capture(&mut self, snapshot: &SnapshotKey, synced: bool) -> Result<()> {
        let journal = self.vm.folder.join(JOURNAL);
        let lost = journal.exists();
        File::create(&journal).map_err(failed(Code::StoreFailed, "cannot journal the snapshot"))?;
        let capture = self.take_capture(lost).await?;
        let request = CaptureRequest {
            machine: self.vm.id.to_string(),
            snapshot: Some(pager::key(snapshot)),
            ram_path: format!("/proc/{}/fd/{}", std::process::id(), capture.ram.as_raw_fd()),
            written: capture.written.iter().map(|run| Pages { start: run.start, end: run.end }).collect(),
            state: MachineState { devices: capture.devices, synced, ..self.state.clone() }
                .encode_to_vec()
                .into(),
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
                    while pager.persist(&snapshot).await.is_err() {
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

    pub async fn resume(&mut self) -> Result<()> {
        let resumed = self.process.unless_it_exits(timeout(VMM_TIMEOUT, self.control.resume())).await;
        if let Some(session) = self.session.as_ref().filter(|_| self.claim.runtime.vmm.drops_channels()) {
            session.redial();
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
        let read_error = self.claim.release().await.ok().flatten();
        let console = self.console.await.unwrap_or_default();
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
        if self.claim.pager.process.has_exited() {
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
        let _ = self.claim.release().await;
    }
}

fn pager_died() -> Fault {
    Code::PagerDied.because("the pager, which served the VM's memory and disk, died")
}
