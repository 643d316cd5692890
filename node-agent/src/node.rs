//! The node as a whole: its drivers, and taking over from an earlier agent.

use crate::{
    Result,
    attached::MODULES_PREFIX,
    claim::Claim,
    driver::{Driver, Handle, Left},
    failed,
    pager::Supervisor,
    pool, pressure,
    process::Process,
    record,
    runtime::{Runtime, choose_vmm},
    spares,
    vmm::PROGRAMS,
};
use coppice_images::{Cache, Disk, Kernel};
use coppice_proto::{
    Code, Id, Locks,
    node::{Record, Shape, Spec, State, Status},
    pager::Settings,
};
use parking_lot::Mutex;
use std::{
    collections::{BTreeMap, BTreeSet, HashMap, hash_map::Entry},
    fs,
    num::NonZeroU16,
    path::{Path, PathBuf},
    sync::Arc,
    time::Duration,
};
use tonic::transport::Channel;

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
        node.runtime.background.spawn(spares::tend(node.runtime.clone()));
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
