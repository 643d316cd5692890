//! One session of a guest's link: it keeps a channel under it and hands outbound streams to the gate.

use crate::{
    random,
    vmm::{Vm, Vmm},
};
use coppice_gate::Gate;
use coppice_link::{Connection, Error, Link, Stream};
use coppice_proto::{
    Code, Fault, framing,
    guest::{Admission, Egress, egress},
};
use std::{
    io,
    sync::{Arc, OnceLock},
    time::Duration,
};
use tokio::{
    net::UnixStream,
    sync::watch,
    task::JoinSet,
    time::{sleep, timeout},
};
use tokio_util::task::AbortOnDropHandle;

/// How long a fresh channel gets to prove itself, where it can be dead. Each failure adds half.
const FIRST_PATIENCE: Duration = Duration::from_millis(250);
const MAX_PATIENCE: Duration = Duration::from_secs(10);
/// The reset that a snapshot leaves for the guest can reach it after it has answered a greeting. Its kernel
/// then drops the new channel too, and says so only in reply to more bytes.
const FIRST_PROBE: Duration = Duration::from_millis(250);
const REDIAL_PAUSE: Duration = Duration::from_millis(20);
const MAX_EGRESS: usize = 1024;

/// Dropping it cuts the guest off from the world.
pub struct Session {
    pub link: Link,
    pub gate: Arc<OnceLock<Arc<Gate>>>,
    /// Whom it dials.
    vm: watch::Sender<Option<Vm>>,
    task: AbortOnDropHandle<&'static str>,
}

impl Session {
    /// A guest with no gate can reach nothing.
    pub fn start(vmm: Arc<dyn Vmm>, vm: Vm, gate: Option<Arc<Gate>>) -> Session {
        let (link, (vm, dialled)) = (Link::host(u64::from_le_bytes(random())), watch::channel(Some(vm)));
        let gate = Arc::new(gate.map_or_else(OnceLock::new, OnceLock::from));
        let (own_link, own_gate) = (link.clone(), gate.clone());
        let task = tokio::spawn(async move {
            tokio::select! {
                violation = carry(&own_link, &*vmm, dialled) => violation,
                never = serve_egress(&own_link, &own_gate) => never,
            }
        });
        Session { link, gate, vm, task: AbortOnDropHandle::new(task) }
    }

    /// Moves the session to a new channel, or to none. Its streams do not notice.
    pub fn redial(&self, vm: Option<Vm>) {
        self.vm.send_replace(vm);
    }

    /// Returns if the guest breaks the protocol.
    pub async fn broken(&mut self) -> Fault {
        match (&mut self.task).await {
            Ok(violation) => {
                Code::GuestProtocolError.because(format!("the guest sent garbage on its link: {violation}"))
            }
            Err(panic) => Code::Internal.because(panic),
        }
    }
}

impl Drop for Session {
    fn drop(&mut self) {
        self.link.end();
    }
}

async fn carry(link: &Link, vmm: &dyn Vmm, mut dialled: watch::Receiver<Option<Vm>>) -> &'static str {
    let (patience, probe_after) =
        if vmm.drops_channels() { (FIRST_PATIENCE, FIRST_PROBE) } else { (Duration::MAX, Duration::MAX) };
    loop {
        let vm = dialled.borrow_and_update().clone();
        let carried = async {
            let Some(vm) = vm else { return std::future::pending().await };
            Err::<(), _>(connect(link, vmm, &vm, patience).await?.run(probe_after).await)
        };
        tokio::select! {
            biased;
            Ok(()) = dialled.changed() => {}
            ended = carried => match ended {
                Err(Error::Protocol(violation)) => return violation,
                _ => sleep(REDIAL_PAUSE).await,
            },
        }
    }
}

async fn connect(
    link: &Link,
    vmm: &dyn Vmm,
    vm: &Vm,
    mut patience: Duration,
) -> Result<Connection<UnixStream>, Error> {
    loop {
        let attempt = async { link.connect(vmm.dial(vm).await?, u64::from_le_bytes(random())).await };
        match timeout(patience, attempt).await {
            Ok(result) => return result,
            Err(_) => patience = MAX_PATIENCE.min(patience * 3 / 2),
        }
    }
}

async fn serve_egress(link: &Link, gate: &OnceLock<Arc<Gate>>) -> &'static str {
    let mut serving = JoinSet::new();
    while let Some(stream) = link.accept().await {
        while serving.try_join_next().is_some() {}
        if let Some(gate) = gate.get() {
            serving.spawn(egress(stream, gate.clone()));
        }
    }
    std::future::pending().await
}

async fn egress(mut stream: Stream, gate: Arc<Gate>) -> io::Result<()> {
    match framing::receive::<Egress>(&mut stream, MAX_EGRESS).await?.kind {
        Some(egress::Kind::Resolve(name)) => {
            let admitted = gate.admits_name(&name).await.ok_or(io::ErrorKind::QuotaExceeded)?;
            framing::send(&mut stream, &Admission { admitted }).await?
        }
        Some(egress::Kind::Connect(to)) => {
            // Boxed, so that a stream which says nothing costs little.
            Box::pin(gate.serve(&to.host, to.port.try_into().map_err(io::Error::other)?, &to.process, stream))
                .await
        }
        None => {}
    }
    Ok(())
}
