//! One VM that has a process, and its link session.

mod capture;
mod ending;

pub use capture::{FLUSH_WAIT, Keep, not_flushed};
pub use ending::pager_died;

use crate::{
    Result,
    claim::Claim,
    failed, guest, host,
    log::Log,
    pager::Pager,
    process::Process,
    session::Session,
    spares::{Spawned, read_console},
    vmm::{Control, Launch, Vm},
};
use coppice_gate::Gate;
use coppice_link::Link;
use coppice_proto::{Code, Id, guest::Identity, node::MachineState, pager as wire};
use prost::Message;
use rustix::process::Signal;
use std::{fs, io, sync::Arc, time::Duration};
use tokio::{task::JoinHandle, time::timeout};
use tokio_util::task::AbortOnDropHandle;

const VMM_TIMEOUT: Duration = Duration::from_secs(600);
const READY_TIMEOUT: Duration = Duration::from_secs(180);
/// Holds the VM's `MachineState`, without its devices.
pub const STATE: &str = "state";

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
        Spawned { process, console }: Spawned,
        state: MachineState,
        log: &Log,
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
        claim.check_attached().await?;
        let state = fs::read(folder.join(STATE))
            .ok()
            .and_then(|bytes| MachineState::decode(&*bytes).ok())
            .ok_or_else(gone)?;
        let vm = claim.vm(state.shape.unwrap_or_default());
        let console = read_console(&vm).map_err(|_| gone())?;
        let mut machine = Machine::assemble(claim, vm, Spawned { process, console }, state, log);
        machine.process.signal(Signal::CONT);
        // Firecracker 1.16.0 and 1.16.1 lose vsock for good if they resume without having made a snapshot.
        if machine.vm.folder.join(capture::JOURNAL).exists() {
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

    pub async fn release(self) {
        self.claim.release().await;
    }
}
