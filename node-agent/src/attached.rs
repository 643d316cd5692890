//! From a snapshot to a VM whose guest is ready, by restoring its RAM or by booting from its disk.

use crate::{
    Result,
    claim::Claim,
    failed, host,
    log::Log,
    machine::{Machine, STATE},
    pager::{self, Pager},
    prefetch,
    runtime::Runtime,
    spares::Spawned,
    vmm::{Launch, Origin, Vm},
};
use coppice_gate::Gate;
use coppice_proto::{
    Code, Fault, Id, PUBLIC_SCOPE,
    guest::Identity,
    node::{MachineState, Shape, SnapshotKey, Spec},
    pager::{AttachRequest, Attachment, Slot},
};
use prost::Message;
use std::{fs, path::Path, sync::Arc};

/// For images that have none.
const PUBLIC_ROOTS: &str = "/etc/ssl/certs/ca-certificates.crt";
/// Starts the name of the attachment that all VMs of one kernel share for its modules.
pub const MODULES_PREFIX: &str = "modules";

#[derive(Clone, Default)]
pub struct Source {
    pub snapshot: SnapshotKey,
    pub shape: Shape,
    /// Boot even if the snapshot has RAM.
    pub cold_boot: bool,
    pub volumes: Vec<Slot>,
    /// Have the pager note what the guest reads.
    pub record: bool,
    /// It is started at once, and someone waits for it.
    pub is_awaited: bool,
}

impl Source {
    pub fn for_sandbox(spec: &Spec, snapshot: SnapshotKey, cold_boot: bool) -> Source {
        let slot = |mount: &coppice_proto::node::Mount| {
            let source =
                Some(pager::key(&SnapshotKey { scope: spec.team.clone(), id: mount.volume.clone() }));
            Slot { write_back: source.clone().filter(|_| mount.write_back), source, bytes: mount.bytes }
        };
        let (shape, volumes) = (spec.shape.unwrap_or_default(), spec.volumes.iter().map(slot).collect());
        Source { snapshot, shape, cold_boot, volumes, ..Source::default() }
    }
}

/// A VM that has its files and does not run yet.
pub struct Attached {
    claim: Claim,
    vm: Vm,
    pub files: Attachment,
    modules: Attachment,
    state: MachineState,
    spare: Option<Spawned>,
    /// The next such VM is to find a spare.
    wants_spare: bool,
}

impl Attached {
    pub async fn to(runtime: &Arc<Runtime>, source: Source) -> Result<Attached> {
        // In a task of its own, so that the release of an abandoned attach cannot overtake it.
        let attaching = tokio::spawn(Attached::attach(runtime.clone(), source));
        attaching.await.map_err(|panic| Code::Internal.because(panic))?
    }

    async fn attach(runtime: Arc<Runtime>, source: Source) -> Result<Attached> {
        let Source { snapshot, shape, cold_boot, volumes, record, is_awaited } = source.clone();
        let (pager, wants_spare) =
            (runtime.pager.get().await?, is_awaited && !cold_boot && volumes.is_empty());
        let (claim, spare) = wants_spare.then(|| runtime.spares.take(shape)).flatten().unzip();
        let mut claim = claim.unwrap_or_else(|| Claim::new(&runtime, &pager));
        claim.pager = pager.clone();
        let request = AttachRequest {
            machine: claim.id.to_string(),
            snapshot: Some(pager::key(&snapshot)),
            ram_bytes: shape.memory_bytes,
            disk_bytes: shape.disk_bytes,
            blank_ram: cold_boot,
            volumes,
            record,
        };
        // The catalog has the snapshot, so to its user a missing manifest is damage.
        let files = match pager.client().attach(request).await.map_err(Fault::from) {
            Err(Fault { code: Code::SnapshotNotFound, message }) => {
                return Err(Code::SnapshotDamaged.because(message));
            }
            attached => attached?.into_inner(),
        };
        let mut state = MachineState::decode(files.state.clone())
            .map_err(failed(Code::SnapshotDamaged, "the snapshot's state"))?;
        if spare.is_some() && state.devices.is_empty() {
            // The snapshot has only a disk, and a spare cannot boot.
            runtime.spares.note_restore(shape);
            return Box::pin(Attached::attach(runtime, Source { is_awaited: false, ..source })).await;
        }
        // With one CPU, reading ahead would only take the guest's time.
        if is_awaited && files.is_first_use && host::cpus() > 1 {
            let (runtime, files) = (runtime.clone(), files.clone());
            tokio::spawn(async move {
                let _turn = runtime.prefetches.try_acquire().ok()?;
                prefetch::read_startup(files).await.ok()
            });
        }
        if cold_boot || state.devices.is_empty() {
            let modules = &runtime.kernel.modules;
            state = MachineState {
                modules: pager.import(modules).await?.id,
                modules_bytes: modules.bytes,
                shape: Some(shape),
                synced: state.synced,
                ..Default::default()
            };
        }
        let request = AttachRequest {
            machine: format!("{MODULES_PREFIX}{}", state.modules),
            snapshot: Some(pager::key(&SnapshotKey {
                scope: PUBLIC_SCOPE.into(),
                id: state.modules.clone(),
            })),
            disk_bytes: state.modules_bytes,
            ..Default::default()
        };
        let modules = pager.client().attach(request).await?.into_inner();
        Ok(Attached { vm: claim.vm(shape), claim, files, modules, state, spare, wants_spare })
    }

    pub fn id(&self) -> &Id {
        &self.vm.id
    }

    pub fn pager(&self) -> &Pager {
        &self.claim.pager
    }

    pub fn boots(&self) -> bool {
        self.state.devices.is_empty()
    }

    /// Whether the guest had flushed its files when the snapshot was taken.
    pub fn synced(&self) -> bool {
        self.state.synced
    }

    /// Whether this node can restore the snapshot's RAM, if it is to.
    pub fn check_fit(&self) -> Result<()> {
        let there = self.state.platform.clone().unwrap_or_default().to_string();
        let here = self.claim.runtime.vmm.platform().to_string();
        let why = if self.boots() {
            return Ok(());
        } else if there != here {
            format!("was taken by {there}, and this node runs {here}")
        } else if self.state.shape != Some(self.vm.shape) {
            "has other CPUs, memory or disk".into()
        } else {
            return Ok(());
        };
        Err(Code::SnapshotIncompatible.because(format!(
            "the snapshot {why}; a cold boot (--cold-boot) keeps its disk and drops its processes"
        )))
    }

    /// Returns once the guest has taken on `identity`.
    pub async fn start(self, log: &Log, gate: Option<Arc<Gate>>, identity: &Identity) -> Result<Machine> {
        let public_roots = if self.boots() { fs::read(PUBLIC_ROOTS).unwrap_or_default() } else { Vec::new() };
        let (runtime, spare) =
            (self.claim.runtime.clone(), (self.wants_spare && !self.boots()).then_some(self.vm.shape));
        let mut machine = self.launch(log).await?;
        machine.connect(gate);
        let ready =
            machine.identify(&Identity { public_roots: public_roots.into(), ..identity.clone() }).await;
        spare.into_iter().for_each(|shape| runtime.spares.note_restore(shape));
        ready
    }

    /// The VM has no link yet.
    pub async fn launch(mut self, log: &Log) -> Result<Machine> {
        self.check_fit()?;
        let (runtime, devices) = (self.claim.runtime.clone(), std::mem::take(&mut self.state.devices));

        self.state.platform = Some(runtime.vmm.platform().clone());
        let from = match &devices[..] {
            [] => Origin::Boot { kernel: &runtime.kernel.image, initramfs: &runtime.kernel.initramfs },
            devices => Origin::Restore { devices },
        };
        let launch = Launch {
            ram: self.files.ram_path.as_ref(),
            disk: self.files.disk_path.as_ref(),
            modules: self.modules.disk_path.as_ref(),
            volumes: self.files.volume_paths.iter().map(Path::new).collect(),
            blank: self.files.blank_path.as_ref(),
            from,
        };
        let spawned =
            self.spare.map_or_else(|| Spawned::under(&mut self.claim, &self.vm, launch.outline()), Ok);
        let spawned = spawned
            .and_then(|it| fs::write(self.vm.folder.join(STATE), self.state.encode_to_vec()).map(|()| it))
            .map_err(failed(Code::VmmFailed, "cannot start the VMM"))?;

        let mut machine = Machine::assemble(self.claim, self.vm, spawned, self.state, log);
        if let Err(error) = machine.launch(&launch).await {
            return Err(machine.diagnose(Some(Code::VmmFailed.because(error))).await);
        }
        Ok(machine)
    }
}
