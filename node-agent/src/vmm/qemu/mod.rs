//! QEMU's `microvm`, emulated: for machines where KVM cannot run a guest. It is no security boundary.

mod dirty;
mod qmp;

use super::{Capture, Control, KERNEL_ARGUMENTS, Launch, Origin, Outline, PAGE, POLL, VOLUME_SLOTS, Vm, Vmm};
use crate::{host, process::Process};
use coppice_proto::{Id, node::Platform};
use qmp::Qmp;
use rustix::{
    fs::{CWD, MemfdFlags, Mode, OFlags},
    io::Errno,
    process::PTracer,
};
use serde_json::json;
use std::{
    fs::{self, File},
    io::{self, Write},
    os::unix::{fs::symlink, process::CommandExt},
    path::PathBuf,
    process::{Command, Stdio},
    time::{Duration, Instant},
};
use tokio::net::UnixStream;

/// Files have fixed names in the VM's folder, so no path of the user's is ever parsed as an option.
/// With ERMS the guest would copy memory by an instruction that is emulated a byte at a time.
const MACHINE: &str = "\
    -M microvm,memory-backend=ram,x-option-roms=off,suppress-vmdesc=on -accel tcg,tb-size=64 -cpu max,-erms \
    -global migration.send-configuration=off -global virtio-mmio.force-legacy=false \
    -readconfig latch -nodefaults -no-user-config -display none -no-reboot \
    -sandbox on,obsolete=deny,elevateprivileges=deny,spawn=deny,resourcecontrol=deny \
    -qmp unix:qmp,server=on,wait=off -chardev file,id=console,path=/dev/stdout -serial chardev:console \
    -blockdev node-name=disk0,driver=file,filename=disk,locking=off,cache.no-flush=on,discard=unmap \
    -blockdev node-name=disk1,driver=file,filename=modules,locking=off,read-only=on";
const OTHER_DEVICES: &str = "\
    -device virtio-balloon-device,deflate-on-oom=on -device virtio-rng-device -device virtio-serial-device,max_ports=2 \
    -chardev socket,id=link,path=link,server=on,wait=off -device virtserialport,chardev=link";

/// QEMU 7.2 leaves junk in the flags after CMPXCHG16B, and an interrupt just then kills the kernel. And
/// it translates code for each address, so with random ones every command would translate libc again.
const EMULATED: &str = "clearcpuid=cx16 norandmaps reboot=t mitigations=off tsc=reliable";

pub struct Qemu {
    program: PathBuf,
    platform: Platform,
}

impl Qemu {
    pub const PROGRAM: &str = "qemu-system-x86_64";

    pub fn find() -> io::Result<Qemu> {
        let missing = || {
            io::Error::other(format!("{} is not installed; `coppice doctor` gives the fix", Qemu::PROGRAM))
        };
        let program = coppice_images::find_program(Qemu::PROGRAM).ok_or_else(missing)?;
        // Patch releases keep the device state's format.
        let [major, minor, _] = super::version_of(&program, "version ")?;
        let platform = Platform {
            vmm: "qemu".into(),
            version: format!("{major}.{minor}"),
            cpu: "emulated".into(),
            kernel: host::kernel_release(),
        };
        Ok(Qemu { program, platform })
    }
}

/// An emulated guest counts the host's time stamps, and can hang trying to calibrate them itself.
fn tsc_khz() -> u64 {
    // SAFETY: every x86-64 CPU has the instruction, and it touches no memory.
    let sample = || (Instant::now(), unsafe { std::arch::x86_64::_rdtsc() });
    let rate = |_| {
        let (then, before) = sample();
        std::thread::sleep(Duration::from_millis(10));
        let (now, after) = sample();
        (u128::from(after.wrapping_sub(before)) * 1_000_000 / (now - then).as_nanos()) as u64
    };
    let mut rates = [(); 3].map(rate);
    rates.sort();
    rates[1]
}

#[tonic::async_trait]
impl Vmm for Qemu {
    fn platform(&self) -> &Platform {
        &self.platform
    }

    fn command(&self, vm: &Vm, outline: Outline) -> io::Result<Command> {
        // QEMU reads its configuration once it has loaded, and before it opens any other file.
        rustix::fs::mkfifoat(CWD, vm.folder.join("latch"), Mode::RUSR | Mode::WUSR)?;
        let mut command = Command::new(&self.program);
        command.current_dir(&vm.folder).args(["-name", &vm.id, "-smp", &vm.shape.cpus.to_string()]);
        command.args(["-m", &format!("{}B", vm.shape.memory_bytes), "-object"]);
        command
            .arg(format!("memory-backend-file,id=ram,size={},mem-path=ram,share=off", vm.shape.memory_bytes));
        command.args(MACHINE.split(' '));
        for disk in 0..2 + VOLUME_SLOTS {
            if let Some(slot) = disk.checked_sub(2) {
                let (name, size) = (super::volume(slot), coppice_store::SLOT_BYTES);
                let backing = match slot < outline.volumes {
                    true => format!("file,filename={name},locking=off,cache.no-flush=on"),
                    false => format!("null-co,size={size},read-zeroes=on"),
                };
                command.args(["-blockdev", &format!("node-name=disk{disk},driver={backing},discard=unmap")]);
            }
            // The guest names disks in the order that they are added.
            command.args(["-device", &format!("virtio-blk-device,drive=disk{disk}")]);
        }
        command.args(OTHER_DEVICES.split(' '));
        if outline.boots {
            let arguments =
                format!("{KERNEL_ARGUMENTS} {EMULATED} tsc_early_khz={} COPPICE_LINK=serial", tsc_khz());
            command
                .args(["-kernel", "kernel", "-initrd", "initramfs", "-append", &arguments])
                .stdin(Stdio::null());
        } else {
            command.args(["-incoming", "fd:0"]).stdin(File::create_new(vm.folder.join("incoming"))?);
        }
        // A later agent is not its parent, and under Yama could not read its pages otherwise.
        let allow_reading = || rustix::process::set_ptracer(PTracer::Any).or(Ok(()));
        // SAFETY: the closure is a bare system call.
        unsafe { command.pre_exec(allow_reading) };
        Ok(command)
    }

    fn control(&self, vm: &Vm, process: &Process) -> Box<dyn Control> {
        Box::new(Running {
            vm: vm.clone(),
            pid: process.pid,
            qmp: Qmp::at(vm.folder.join("qmp")),
            seen: dirty::Seen::default(),
        })
    }

    async fn dial(&self, vm: &Vm) -> io::Result<UnixStream> {
        super::connect(&vm.folder.join("link")).await
    }

    fn drops_channels(&self) -> bool {
        false
    }

    fn release(&self, _: &Id) {}
}

fn memory_file() -> io::Result<File> {
    Ok(rustix::fs::memfd_create("coppice", MemfdFlags::CLOEXEC)?.into())
}

struct Running {
    vm: Vm,
    pid: u32,
    qmp: Qmp,
    seen: dirty::Seen,
}

#[tonic::async_trait]
impl Control for Running {
    async fn start(&mut self, launch: &Launch<'_>) -> io::Result<()> {
        let folder = &self.vm.folder;
        let mut files = vec![("ram", launch.ram), ("disk", launch.disk), ("modules", launch.modules)];
        match launch.from {
            Origin::Boot { kernel, initramfs } => {
                files.extend([("kernel", kernel), ("initramfs", initramfs)])
            }
            Origin::Restore { devices } => {
                File::options().write(true).open(folder.join("incoming"))?.write_all(devices)?
            }
        }
        for (name, target) in files {
            symlink(target, folder.join(name))?;
        }
        for (slot, target) in launch.volumes.iter().enumerate() {
            symlink(target, folder.join(super::volume(slot)))?;
        }
        loop {
            match rustix::fs::open(
                folder.join("latch"),
                OFlags::WRONLY | OFlags::NONBLOCK | OFlags::CLOEXEC,
                Mode::empty(),
            ) {
                Err(Errno::NXIO) => tokio::time::sleep(POLL).await,
                opened => return Ok(opened.map(drop)?),
            }
        }
    }

    async fn set_balloon(&mut self, bytes: u64) -> io::Result<()> {
        let ram = self.vm.shape.memory_bytes;
        self.qmp.execute("balloon", json!({ "value": ram - bytes.min(ram - PAGE) })).await
    }

    async fn capture(&mut self, lost: bool, to_disk: bool) -> io::Result<Capture> {
        self.qmp.execute("stop", json!({})).await?;
        // Despite its name this needs no Xen. An ordinary migration would write all of RAM too.
        self.qmp.execute("xen-save-devices-state", json!({ "filename": "devices", "live": false })).await?;
        let (vm, pid) = (self.vm.clone(), self.pid);
        let mut seen = std::mem::take(&mut self.seen);
        if lost {
            seen = dirty::Seen::default();
        }
        let (capture, seen) = tokio::task::spawn_blocking(move || {
            let state = vm.folder.join("devices");
            let devices = fs::read(&state)?.into();
            // Or the next save would truncate it, and ext4 flushes a truncated file on close.
            fs::remove_file(state)?;
            let reserved = host::Reservation::of(vm.shape.memory_bytes).filter(|_| !to_disk);
            let ram = if reserved.is_some() { memory_file()? } else { tempfile::tempfile_in(&vm.folder)? };
            let written = seen.copy_changed(pid, &vm.folder.join("ram"), &ram)?;
            io::Result::Ok((Capture { devices, ram, written, room: None }, seen))
        })
        .await??;
        self.seen = seen;
        Ok(capture)
    }

    async fn resume(&mut self) -> io::Result<()> {
        self.qmp.execute("cont", json!({})).await
    }
}
