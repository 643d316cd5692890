//! From a snapshot to a VM whose guest is ready, by restoring its RAM or by booting from its disk.

use crate::{
    Result,
    claim::Claim,
    failed,
    log::Log,
    machine::{Machine, STATE, read_console},
    node::Runtime,
    pager::{self, Pager},
    process::Process,
    vmm::{Launch, Origin, Vm},
};
use coppice_gate::Gate;
use coppice_proto::{
    Code, Fault, Id, PUBLIC_SCOPE,
    guest::Identity,
    node::{MachineState, Platform, Shape, SnapshotKey, Spec},
    pager::{AttachRequest, Attachment, Slot},
};
use prost::Message;
use rustix::fs::{CWD, Mode};
use std::{
    fs::{self, File},
    io,
    path::Path,
    sync::Arc,
};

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
}

impl Source {
    pub fn for_sandbox(spec: &Spec, snapshot: SnapshotKey, cold_boot: bool) -> Source {
        let slot = |mount: &coppice_proto::node::Mount| {
            let source =
                Some(pager::key(&SnapshotKey { scope: spec.team.clone(), id: mount.volume.clone() }));
            Slot { write_back: source.clone().filter(|_| mount.write_back), source, bytes: mount.bytes }
        };
        let (shape, volumes) = (spec.shape.unwrap_or_default(), spec.volumes.iter().map(slot).collect());
        Source { snapshot, shape, cold_boot, volumes, record: false }
    }
}

/// A VM that has its files and no process yet.
pub struct Attached {
    claim: Claim,
    vm: Vm,
    pub files: Attachment,
    modules: Attachment,
    state: MachineState,
}

impl Attached {
    pub async fn to(runtime: &Arc<Runtime>, source: Source) -> Result<Attached> {
        // In a task of its own, so that the release of an abandoned attach cannot overtake it.
        let attaching = tokio::spawn(Attached::attach(runtime.clone(), source));
        attaching.await.map_err(|panic| Code::Internal.because(panic))?
    }

    async fn attach(runtime: Arc<Runtime>, source: Source) -> Result<Attached> {
        let Source { snapshot, shape, cold_boot, volumes, record } = source;
        let pager = runtime.pager.get().await?;
        let claim = Claim::new(&runtime, &pager);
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
        let vm = Vm { folder: runtime.vms.join(&claim.id), id: claim.id.clone(), shape };
        Ok(Attached { claim, vm, files, modules, state })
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
        let describe =
            |platform: &Platform| format!("{} {} on CPU {}", platform.vmm, platform.version, platform.cpu);
        let there = describe(&self.state.platform.clone().unwrap_or_default());
        let here = describe(self.claim.runtime.vmm.platform());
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
        let mut machine = self.launch(log).await?;
        machine.connect(gate);
        machine.identify(&Identity { public_roots: public_roots.into(), ..identity.clone() }).await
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

        let mut machine = Machine::assemble(self.claim, self.vm, process, self.state, log, console);
        if let Err(error) = machine.launch(&launch).await {
            return Err(machine.diagnose(Some(Code::VmmFailed.because(error))).await);
        }
        Ok(machine)
    }
}
