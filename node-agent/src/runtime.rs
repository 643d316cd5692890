//! What a node's drivers share, and choosing the VMM that they use.

use crate::{
    Result,
    admission::Starts,
    boot, failed, host,
    node::{Config, Limits, VmmChoice},
    pager::Supervisor,
    pool::Pools,
    report::Contact,
    room::Room,
    spares::{self, Spares},
    stock,
    vmm::{Firecracker, Qemu, Vmm},
};
use coppice_gate::Shelf;
use coppice_images::{Cache, Kernel, stock::BASE};
use coppice_proto::{
    Code, Fault, Locks,
    guest::{self, Identity},
    node::{Authority, Description, Shape, Spec, Template, control_client::ControlClient},
};
use coppice_store::parcels::Parcels;
use parking_lot::Mutex;
use std::{collections::HashMap, fs, num::NonZeroU16, path::PathBuf, sync::Arc, time::Duration};
use tokio::sync::Semaphore;
use tokio_util::task::TaskTracker;
use tonic::{
    Request,
    metadata::AsciiMetadataValue,
    service::{Interceptor, interceptor::InterceptedService},
    transport::Channel,
};

/// Clones share their clean pages, and few guests touch all of their RAM.
const DEFAULT_OVERCOMMIT: f64 = 4.0;
const DEFAULT_QUEUE: u16 = 1024;
const DEFAULT_IDLE_TIME: Duration = Duration::from_secs(10);
const PREFETCHES: usize = 4;

/// Says which node a call to the control plane is from.
#[derive(Clone)]
pub struct Sender(AsciiMetadataValue);

impl Interceptor for Sender {
    fn call(&mut self, mut request: Request<()>) -> std::result::Result<Request<()>, tonic::Status> {
        request.metadata_mut().insert(coppice_proto::tls::NODE_HEADER, self.0.clone());
        Ok(request)
    }
}

/// What every driver and machine can reach.
pub struct Runtime {
    pub folder: PathBuf,
    pub sandboxes: PathBuf,
    pub vms: PathBuf,
    pub vmm: Arc<dyn Vmm>,
    pub kernel: Kernel,
    pub pager: Arc<Supervisor>,
    pub gate: Arc<coppice_gate::Node>,
    pub control: ControlClient<InterceptedService<Channel, Sender>>,
    pub contact: Contact,
    pub description: Description,
    pub authority_version: Mutex<u64>,
    pub room: Arc<Room>,
    /// After this long with nothing to do, a sandbox is waiting.
    pub idle_time: Duration,
    pub shelf: Arc<Shelf>,
    pub starts: Starts,
    pub pools: Pools,
    pub spares: Spares,
    pub cache: Cache,
    /// Those that are in the store.
    pub stock: Mutex<HashMap<&'static str, Template>>,
    pub booting: Locks<Option<Fault>>,
    pub helper: (Template, Shape),
    pub diffs: Semaphore,
    pub prefetches: Semaphore,
    /// Releases in progress, and the tending of pools.
    pub background: TaskTracker,
}

impl Runtime {
    pub fn identity(&self, spec: &Spec, generation: u64) -> Identity {
        let (Spec { id: hostname, env, user, workdir, volumes, .. }, authority) =
            (spec.clone(), self.gate.authority.borrow().certificate().into());
        let volumes =
            volumes.into_iter().map(|it| guest::Mount { path: it.path, read_only: it.read_only }).collect();
        let pins = spec.options.as_ref().and_then(|it| it.pins);
        let (seed, unix_nanos) =
            (pins.map(|it| it.seed.into()), pins.map_or(0, |it| it.ahead_micros.wrapping_mul(1000) as u64));
        Identity {
            hostname,
            generation,
            env,
            user,
            workdir,
            authority,
            volumes,
            seed,
            unix_nanos,
            ..Identity::default()
        }
    }

    /// Of the largest VM.
    pub fn max_memory(&self) -> u64 {
        self.description.largest_bytes
    }

    pub fn set_authority(&self, authority: &Authority) -> Result<()> {
        let mut version = self.authority_version.lock();
        if authority.version > *version {
            let parsed = coppice_gate::Authority::from_pem(&authority.pem);
            self.gate.authority.send_replace(parsed.map_err(|it| Code::InvalidArgument.because(it))?.into());
            *version = authority.version;
        }
        Ok(())
    }
}

/// `/dev/kvm` can exist and still not run a guest, so `auto` believes only a boot.
pub(super) async fn choose_vmm(
    config: &Config,
    pager: &Arc<Supervisor>,
    in_use: Option<&str>,
) -> Result<Arc<Runtime>> {
    let choice = match (config.vmm, in_use) {
        (choice, None) => choice,
        (VmmChoice::Auto | VmmChoice::Qemu, Some("qemu")) => VmmChoice::Qemu,
        (VmmChoice::Auto | VmmChoice::Firecracker, Some("firecracker")) => VmmChoice::Firecracker,
        (_, Some(other)) => {
            return Err(Code::VmmFailed
                .because(format!("sandboxes were left running under {other}; start with that VMM")));
        }
    };
    let shelf = Shelf::new(Parcels::connect(&config.store).await?);
    let probe = async |vmm: Arc<dyn Vmm>| {
        let runtime = runtime(config, pager, vmm, shelf.clone())?;
        boot::prepare(&runtime, &runtime.helper.0, runtime.helper.1).await?;
        Result::Ok(runtime)
    };
    if choice != VmmChoice::Qemu {
        match async { probe(Arc::new(find_firecracker(config)?)).await }.await {
            Err(fault) if choice == VmmChoice::Auto => tracing::warn!("{}", fault.message),
            result => return result,
        }
    }
    tracing::warn!(
        "using QEMU's emulator, which is slow and is not a security boundary: do not run hostile code on it"
    );
    probe(Arc::new(Qemu::find().map_err(|error| Code::VmmFailed.because(error))?)).await
}

fn find_firecracker(config: &Config) -> Result<Firecracker> {
    let cannot =
        |why: &dyn std::fmt::Display| Code::VmmFailed.because(format!("cannot use Firecracker: {why}"));
    if let Some(obstacle) = host::firecracker_obstacle() {
        return Err(cannot(&obstacle));
    }
    let program = config
        .firecracker
        .clone()
        .map_or_else(|| config.cache.firecracker(), Ok)
        .map_err(|error| cannot(&error))?;
    Firecracker::at(&program).map_err(|error| cannot(&error))
}

fn runtime(
    config: &Config,
    pager: &Arc<Supervisor>,
    vmm: Arc<dyn Vmm>,
    shelf: Arc<Shelf>,
) -> Result<Arc<Runtime>> {
    let vms = config.folder.join("vms");
    fs::create_dir_all(&vms).map_err(failed(Code::StoreFailed, vms.display()))?;
    let (Limits { starts, queue, pool_bytes, memory_bytes, overcommit, idle_time, park }, base) =
        (config.limits, stock::template(&BASE, &config.probe.0));
    let starts = starts.map_or(2 * host::cpus() as usize, |starts| starts.get().into());
    let (own, contact) = (host::memory("MemTotal").saturating_sub(host::MEMORY_RESERVE), Contact::default());
    let room = Room::new(
        memory_bytes.unwrap_or(own),
        overcommit.unwrap_or(DEFAULT_OVERCOMMIT),
        park.unwrap_or(true),
        contact.urgent.clone(),
    );
    let description = Description {
        address: config.address.clone(),
        labels: config.labels.clone(),
        platform: Some(vmm.platform().clone()),
        version: env!("CARGO_PKG_VERSION").into(),
        cpus: host::cpus(),
        memory_bytes: room.memory_bytes,
        overcommit: room.overcommit,
        largest_bytes: vmm.max_memory().min(own),
    };
    let sender = Sender(config.id.parse().map_err(failed(Code::InvalidArgument, "the node's id"))?);
    Ok(Arc::new(Runtime {
        folder: config.folder.clone(),
        sandboxes: config.folder.join("sandboxes"),
        vms,
        vmm,
        kernel: config.kernel.clone(),
        pager: pager.clone(),
        gate: config.gate.clone(),
        control: ControlClient::with_interceptor(config.control.clone(), sender)
            .max_decoding_message_size(16 * coppice_proto::MAX_MESSAGE),
        contact,
        description,
        authority_version: config.authority_version.into(),
        room,
        idle_time: idle_time.unwrap_or(DEFAULT_IDLE_TIME),
        shelf,
        starts: Starts::new(starts, queue.map_or(DEFAULT_QUEUE, NonZeroU16::get).into()),
        pools: Pools::new(pool_bytes.unwrap_or(host::memory("MemTotal") / 8)),
        spares: Spares::new(if pool_bytes == Some(0) { 0 } else { starts.min(spares::MOST) }),
        cache: config.cache.clone(),
        stock: Mutex::new([(BASE.name, base.clone())].into()),
        prefetches: Semaphore::new(PREFETCHES),
        booting: Default::default(),
        helper: (base, config.probe.1),
        diffs: Semaphore::new(host::cpus() as usize),
        background: TaskTracker::new(),
    }))
}
