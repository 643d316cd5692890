//! Upstream Firecracker under its jailer, with its default seccomp filter and a cgroup.

mod api;
mod jail;

use super::{Capture, Control, KERNEL_ARGUMENTS, Launch, Origin, Outline, PAGE, VOLUME_SLOTS, Vm, Vmm};
use crate::{host, process::Process};
use api::Api;
use coppice_proto::{Id, node::Platform};
use firecracker_rs_sdk::models::{
    ActionType, BootSource, InstanceActionInfo, MachineConfiguration, SnapshotCreateParams, SnapshotType,
    VM_STATE_PAUSED, VM_STATE_RESUMED, Vsock,
};
use jail::{Jail, MemoryLimit};
use serde_json::json;
use std::{
    io::{self, Read},
    path::{Path, PathBuf},
    process::Command,
};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::UnixStream,
};

const GUEST_CID: u32 = 3;
const GUEST_PORT: u32 = 1;
const MAX_DEVICE_STATE: u64 = 8 << 20;

/// How releases differ. Requests with unknown fields are rejected, so this has to be known beforehand.
#[derive(Clone, Copy)]
struct Capabilities {
    since: [u32; 3],
    /// The field of a snapshot load that turns on dirty-page tracking.
    tracking_field: &'static str,
    /// Older releases corrupt diffs of guests whose RAM goes past the gap at 3 GiB.
    max_memory: u64,
}

const RELEASES: [Capabilities; 3] = [
    Capabilities { since: [1, 14, 4], tracking_field: "track_dirty_pages", max_memory: u64::MAX },
    Capabilities { since: [1, 13, 0], tracking_field: "track_dirty_pages", max_memory: 3 << 30 },
    Capabilities { since: [1, 12, 0], tracking_field: "enable_diff_snapshots", max_memory: 3 << 30 },
];

pub struct Firecracker {
    program: PathBuf,
    capabilities: Capabilities,
    platform: Platform,
}

impl Firecracker {
    /// The jailer of the same release must lie beside `program`.
    pub fn at(program: &Path) -> io::Result<Firecracker> {
        let version = super::version_of(program, " v")?;
        let program = program.canonicalize()?;
        if super::version_of(&jail::jailer_beside(&program), " v")? != version {
            return Err(io::Error::other(format!(
                "the jailer beside {} is of another release",
                program.display()
            )));
        }
        let capabilities = RELEASES.into_iter().find(|release| release.since <= version);
        let version = version.map(|number| number.to_string()).join(".");
        let capabilities = capabilities.ok_or_else(|| {
            io::Error::other(format!("Firecracker {version} is too old; install 1.12 or later"))
        })?;
        let platform = Platform {
            vmm: "firecracker".into(),
            version,
            cpu: host::cpu_model(),
            kernel: host::kernel_release(),
        };
        Ok(Firecracker { program, capabilities, platform })
    }
}

#[tonic::async_trait]
impl Vmm for Firecracker {
    fn platform(&self) -> &Platform {
        &self.platform
    }

    fn max_memory(&self) -> u64 {
        self.capabilities.max_memory
    }

    fn command(&self, vm: &Vm, _: Outline) -> io::Result<Command> {
        Jail::of(vm, &self.program).prepare()
    }

    fn control(&self, vm: &Vm, process: &Process) -> Box<dyn Control> {
        let api = Api::at(jail::root(vm).join("run/firecracker.socket"));
        Box::new(Running {
            vm: vm.clone(),
            pid: process.pid,
            api,
            limit: MemoryLimit::of(vm),
            known_paused: false,
            capabilities: self.capabilities,
        })
    }

    async fn dial(&self, vm: &Vm) -> io::Result<UnixStream> {
        let mut stream = super::connect(&jail::root(vm).join("link")).await?;
        stream.write_all(format!("CONNECT {GUEST_PORT}\n").as_bytes()).await?;
        // The answer is `OK PORT`, or a close if nothing listens. The guest says nothing until greeted.
        match stream.read(&mut [0; 32]).await? {
            0 => Err(io::ErrorKind::ConnectionRefused.into()),
            _ => Ok(stream),
        }
    }

    fn drops_channels(&self) -> bool {
        true
    }

    fn release(&self, id: &Id) {
        jail::remove_cgroup(id);
    }
}

struct Running {
    vm: Vm,
    pid: u32,
    api: Api,
    limit: MemoryLimit,
    known_paused: bool,
    capabilities: Capabilities,
}

impl Running {
    async fn boot(&self) -> io::Result<()> {
        let machine = MachineConfiguration {
            vcpu_count: self.vm.shape.cpus as isize,
            mem_size_mib: (self.vm.shape.memory_bytes >> 20) as isize,
            track_dirty_pages: Some(true),
            cpu_template: None,
            smt: None,
            huge_pages: None,
        };
        self.api.put("/machine-config", &machine).await?;
        let boot_args =
            Some(format!("{KERNEL_ARGUMENTS} reboot=k i8042.noaux i8042.nomux i8042.nopnp i8042.dumbkbd"));
        let source = BootSource {
            kernel_image_path: "kernel".into(),
            initrd_path: Some("initramfs".into()),
            boot_args,
        };
        self.api.put("/boot-source", &source).await?;
        // The guest names disks in the order that they are added.
        for name in ["disk".into(), "modules".into()].into_iter().chain((0..VOLUME_SLOTS).map(super::volume))
        {
            let drive = json!({ "drive_id": name, "path_on_host": name, "is_root_device": false, "is_read_only": name == "modules" });
            self.api.put(&format!("/drives/{name}"), &drive).await?;
        }
        self.api.put("/balloon", &json!({ "amount_mib": 0, "deflate_on_oom": true })).await?;
        self.api.put("/entropy", &json!({})).await?;
        self.api
            .put("/vsock", &Vsock { guest_cid: GUEST_CID, uds_path: "link".into(), vsock_id: None })
            .await?;
        self.api.put("/actions", &InstanceActionInfo { action_type: ActionType::InstanceStart }).await
    }
}

#[tonic::async_trait]
impl Control for Running {
    async fn start(&mut self, launch: &Launch<'_>) -> io::Result<()> {
        // It answers only once the jailer is done.
        self.api.get("/").await?;
        jail::furnish(&self.vm, self.pid, launch).await?;
        if let Origin::Boot { .. } = launch.from {
            return self.boot().await;
        }
        let backend = json!({ "backend_type": "File", "backend_path": "ram" });
        let load = json!({ "snapshot_path": "devices", "mem_backend": backend, "resume_vm": true, self.capabilities.tracking_field: true });
        self.api.put("/snapshot/load", &load).await
    }

    async fn set_balloon(&mut self, bytes: u64) -> io::Result<()> {
        self.api.patch("/balloon", &json!({ "amount_mib": bytes >> 20 })).await
    }

    async fn capture(&mut self, lost: bool, to_disk: bool) -> io::Result<Capture> {
        let reserved = host::Reservation::of(self.vm.shape.memory_bytes).filter(|_| !to_disk);
        let room = reserved.as_ref().map(|_| self.limit.make_room()).transpose()?;
        let name = if room.is_some() { jail::MEMORY_FOLDER } else { jail::DISK_FOLDER };
        let folder = jail::Folder::open(self.pid, name)?;
        // A diff is read from its holes, and not every filesystem reports those exactly.
        let full = lost || !folder.has_exact_holes()?;
        // A file left by a lost capture would be merged into this one.
        folder.remove(["ram", "devices"]);

        self.api.patch("/vm", &VM_STATE_PAUSED).await?;
        self.known_paused = true;
        let create = SnapshotCreateParams {
            mem_file_path: Path::new(name).join("ram"),
            snapshot_path: Path::new(name).join("devices"),
            snapshot_type: Some(if full { SnapshotType::Full } else { SnapshotType::Diff }),
            version: None,
        };
        let created = self.api.put("/snapshot/create", &create).await;
        let files = created.and_then(|()| Ok((folder.file("ram")?, folder.file("devices")?)));
        folder.remove(["ram", "devices"]);
        let (ram, state) = files?;

        let mut devices = Vec::new();
        state.take(MAX_DEVICE_STATE).read_to_end(&mut devices)?;
        let all = 0..self.vm.shape.memory_bytes / PAGE;
        let written = if full { vec![all] } else { coppice_store::data_pages(&ram, all.end)? };
        Ok(Capture { devices: devices.into(), ram, written, room: room.map(|room| Box::new(room) as _) })
    }

    async fn resume(&mut self) -> io::Result<()> {
        // 1.16.0 and 1.16.1 lose vsock for good if they are told to resume while they run.
        if !std::mem::take(&mut self.known_paused) && self.api.get("/").await?["state"] == "Running" {
            return Ok(());
        }
        self.api.patch("/vm", &VM_STATE_RESUMED).await
    }
}
