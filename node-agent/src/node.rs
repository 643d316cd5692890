//! The node as a whole: what its drivers share, and taking over from an earlier agent.

use crate::{
    Result,
    admission::Starts,
    attached::MODULES_PREFIX,
    boot,
    claim::Claim,
    driver::{Driver, Handle, Left},
    failed, host,
    pager::Supervisor,
    pool::{self, Pools},
    pressure,
    process::Process,
    record,
    report::Contact,
    room::Room,
    stock,
    vmm::{Firecracker, PROGRAMS, Qemu, Vmm},
};
use coppice_gate::Shelf;
use coppice_images::{Cache, Disk, Kernel, stock::BASE};
use coppice_proto::{
    Code, Fault, Id, Locks,
    guest::{self, Identity},
    node::{
        Authority, Description, Record, Shape, Spec, State, Status, Template, control_client::ControlClient,
    },
    pager::Settings,
};
use coppice_store::parcels::Parcels;
use parking_lot::Mutex;
use std::{
    collections::{BTreeMap, BTreeSet, HashMap, hash_map::Entry},
    fs,
    num::NonZeroU16,
    path::{Path, PathBuf},
    sync::Arc,
    time::Duration,
};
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

#[derive(Clone, Copy, Debug, Default, PartialEq, serde::Deserialize, serde::Serialize)]
#[serde(rename_all = "snake_case")]
pub enum VmmChoice {
    #[default]
    Auto,
    Firecracker,
    Qemu,
}

/// Each has a default that follows the machine.
#[derive(Clone, Copy, Default)]
pub struct Limits {
    pub starts: Option<NonZeroU16>,
    pub queue: Option<NonZeroU16>,
    pub pool_bytes: Option<u64>,
    pub memory_bytes: Option<u64>,
    pub overcommit: Option<f64>,
    pub idle_time: Option<Duration>,
    pub park: Option<bool>,
}

pub struct Config {
    pub id: String,
    /// Where the control plane dials it.
    pub address: String,
    pub labels: BTreeMap<String, String>,
    /// Of the authority that the gate has.
    pub authority_version: u64,
    pub limits: Limits,
    /// For the node's own files.
    pub folder: PathBuf,
    pub store: Settings,
    /// It is run as `PROGRAM pager WORK`.
    pub pager_program: PathBuf,
    pub vmm: VmmChoice,
    /// Default: upstream's release, downloaded into the cache.
    pub firecracker: Option<PathBuf>,
    pub cache: Cache,
    pub kernel: Kernel,
    /// `base`'s disk and a shape to boot at start, which proves that the VMM works. Helper VMs have them too.
    pub probe: (Disk, Shape),
    pub gate: Arc<coppice_gate::Node>,
    pub control: Channel,
}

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

#[derive(Clone)]
pub struct Node {
    pub(crate) runtime: Arc<Runtime>,
    pub(crate) drivers: Arc<Mutex<HashMap<String, Handle>>>,
    /// By sandbox. It is held while one epoch takes the place of another.
    assigning: Arc<Locks>,
}

impl Node {
    /// Returns the node, with every sandbox that an earlier agent left.
    pub async fn start(config: Config) -> Result<Node> {
        let records: Vec<_> = names_in(&config.folder.join("sandboxes"))?
            .into_iter()
            .filter_map(|name| load_or_remove(&config.folder.join("sandboxes").join(name)))
            .collect();
        let pager = Arc::new(Supervisor::new(
            config.pager_program.clone(),
            config.folder.join("pager"),
            config.store.clone(),
        ));
        let is_alive = |record: &&Record| {
            !record.parked.is_empty()
                || (!record.vm.is_empty() && Process::find(&PROGRAMS, &record.vm).is_some())
        };
        let in_use = records.iter().find(is_alive).map(|record| record.vmm.clone());
        let started = async {
            pager.get().await?.import(&config.probe.0).await?;
            choose_vmm(&config, &pager, in_use.as_deref()).await
        };
        let runtime = match started.await {
            Ok(started) => started,
            Err(fault) if in_use.is_some() => return Err(fault),
            Err(fault) => {
                pager.stop().await;
                return Err(fault);
            }
        };
        let node = Node { runtime, drivers: Arc::default(), assigning: Arc::default() };
        node.take_over(records).await?;
        node.runtime.background.spawn(pool::tend(node.runtime.clone()));
        node.runtime.background.spawn(pressure::tend(node.clone()));
        Ok(node)
    }

    /// Adopts each VM that a record names, and releases everything else.
    async fn take_over(&self, records: Vec<Record>) -> Result<()> {
        let pager = self.runtime.pager.get().await?;
        let mut left = names_in(&self.runtime.vms)?;
        left.extend(
            pager.status().await?.machines.into_iter().filter(|name| !name.starts_with(MODULES_PREFIX)),
        );
        let claim = |vm: &str| vm.parse::<Id>().ok().map(|id| Claim::existing(&self.runtime, &pager, id));
        for record in records {
            left.remove(&record.vm);
            let left =
                claim(&record.vm).map(|claim| Left { claim, parked: record.parked, is_busy: record.is_busy });
            self.add(record.spec.unwrap_or_default(), record.status.unwrap_or_default(), left)?;
        }
        left.iter().for_each(|vm| drop(claim(vm)));
        Ok(())
    }

    /// A sandbox that has a driver keeps it.
    pub(crate) fn add(&self, spec: Spec, status: Status, left: Option<Left>) -> Result<Handle> {
        Ok(match self.drivers.lock().entry(spec.id.clone()) {
            Entry::Occupied(existing) => existing.get().clone(),
            Entry::Vacant(slot) => slot.insert(Driver::spawn(&self.runtime, spec, status, left)?).clone(),
        })
    }

    pub(crate) async fn take_on(&self, record: Record) -> Result<Handle> {
        let (spec, status) = (record.spec.unwrap_or_default(), record.status.unwrap_or_default());
        let _alone = self.assigning.lock(spec.id.clone()).await;
        match self.driver(&spec.id) {
            Ok(driver) if driver.status().epoch >= spec.epoch && !driver.is_deleted() => return Ok(driver),
            Ok(driver) => drop(self.remove(driver).await),
            Err(_) => {}
        }
        self.add(spec, status, None).inspect(|driver| driver.log.append(&record.log))
    }

    pub(crate) async fn remove(&self, driver: Handle) -> coppice_proto::node::Deleted {
        let (deleted, mut drivers) = (driver.delete().await, self.drivers.lock());
        let id = driver.status().id;
        if drivers.get(&id).is_some_and(|current| Arc::ptr_eq(&current.keeper, &driver.keeper)) {
            drivers.remove(&id);
        }
        deleted
    }

    pub(crate) fn driver(&self, id: &str) -> Result<Handle> {
        self.drivers
            .lock()
            .get(id)
            .cloned()
            .ok_or_else(|| Code::SandboxNotFound.because(format!("sandbox {id} is gone")))
    }

    pub fn vmm(&self) -> &coppice_proto::node::Platform {
        self.runtime.vmm.platform()
    }

    /// Stops the pager too, unless a VM still needs it. Returns how many do.
    pub async fn stop(&self) -> usize {
        self.runtime.pools.closed.cancel();
        self.runtime.background.close();
        self.runtime.background.wait().await;
        let running =
            self.drivers.lock().values().filter(|driver| driver.status().state() == State::Running).count();
        if running == 0 {
            self.runtime.pager.stop().await;
        }
        running
    }
}

/// Ends the VMs of a node that has been removed, and its pager, so that they write nothing more to the store.
pub async fn abandon(folder: &Path) {
    let _ = fs::remove_dir_all(folder.join("sandboxes"));
    let pager = crate::pager::connect(&folder.join("pager")).await.map(|pager| pager.process);
    let vms = names_in(&folder.join("vms")).unwrap_or_default();
    let processes: Vec<_> = vms.iter().filter_map(|vm| Process::find(&PROGRAMS, vm)).chain(pager).collect();
    processes.iter().for_each(|process| process.signal(rustix::process::Signal::KILL));
    for process in processes {
        process.exited().await;
    }
}

fn names_in(folder: &Path) -> Result<BTreeSet<String>> {
    let entries = fs::create_dir_all(folder)
        .and_then(|()| fs::read_dir(folder))
        .map_err(failed(Code::StoreFailed, folder.display()))?;
    Ok(entries.flatten().filter_map(|entry| entry.file_name().into_string().ok()).collect())
}

/// A folder with no record is that of a sandbox that never started, or was being deleted.
fn load_or_remove(folder: &Path) -> Option<Record> {
    record::load(folder).or_else(|| {
        let _ = fs::remove_dir_all(folder);
        None
    })
}

/// `/dev/kvm` can exist and still not run a guest, so `auto` believes only a boot.
async fn choose_vmm(config: &Config, pager: &Arc<Supervisor>, in_use: Option<&str>) -> Result<Arc<Runtime>> {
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
        cache: config.cache.clone(),
        stock: Mutex::new([(BASE.name, base.clone())].into()),
        prefetches: Semaphore::new(PREFETCHES),
        booting: Default::default(),
        helper: (base, config.probe.1),
        diffs: Semaphore::new(host::cpus() as usize),
        background: TaskTracker::new(),
    }))
}
