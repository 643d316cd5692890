//! What a jailed Firecracker can see, and what it may use.
//!
//! Files have the same names in every jail, so a snapshot loads with no overrides. They are mounted in
//! a namespace that only the VMM has, so the host's mount table never changes and nothing can leak.

use crate::vmm::{Launch, Origin, VOLUME_SLOTS, Vm, volume};
use coppice_proto::Id;
use firecracker_rs_sdk::jailer::JailerOption;
use parking_lot::Mutex;
use rustix::{
    fs::{AtFlags, CWD, Mode, OFlags},
    mount::{self, MountFlags, MountPropagationFlags, MoveMountFlags, OpenTreeFlags},
    thread::{LinkNameSpaceType, UnshareFlags},
};
use std::{
    ffi::CString,
    fs::{self, File},
    io,
    os::{
        fd::{AsFd, OwnedFd},
        unix::{
            ffi::OsStrExt,
            fs::{MetadataExt, chown, symlink},
            process::CommandExt,
        },
    },
    path::{Path, PathBuf},
    process::{Command, Stdio},
    sync::Arc,
};
use tokio::sync::oneshot;

/// Where captures go: a tmpfs, or the jail's own disk when memory is short.
pub const MEMORY_FOLDER: &str = "memory";
pub const DISK_FOLDER: &str = "spill";
const PARENT_CGROUP: &str = "coppice";
/// For the VMM itself and the page cache that it works through. Page tables come on top.
const MEMORY_OVERHEAD: u64 = 96 << 20;
/// Each VM runs as its own user, from a range far above those of people and containers.
const FIRST_UID: u32 = 0x7100_0000;
const TMPFS_MAGIC: i64 = 0x0102_1994;
const EXT4_MAGIC: i64 = 0xef53;

pub fn jailer_beside(firecracker: &Path) -> PathBuf {
    firecracker.with_file_name(
        firecracker.file_name().unwrap_or_default().to_string_lossy().replace("firecracker", "jailer"),
    )
}

/// A link to the jail, whose own path depends on what the program was called when it started.
pub fn root(vm: &Vm) -> PathBuf {
    vm.folder.join("jail")
}

fn cgroup(id: &Id) -> PathBuf {
    Path::new("/sys/fs/cgroup").join(PARENT_CGROUP).join(id)
}

pub fn remove_cgroup(id: &Id) {
    if let Some(error) =
        fs::remove_dir(cgroup(id)).err().filter(|error| error.kind() != io::ErrorKind::NotFound)
    {
        tracing::warn!("cannot remove the cgroup of VM {id}: {error}");
    }
}

pub struct Jail<'a> {
    vm: &'a Vm,
    program: &'a Path,
    root: PathBuf,
}

impl<'a> Jail<'a> {
    pub fn of(vm: &'a Vm, program: &'a Path) -> Jail<'a> {
        Jail {
            vm,
            program,
            root: vm.folder.join(program.file_name().unwrap_or_default()).join(&vm.id).join("root"),
        }
    }

    pub fn prepare(&self) -> io::Result<Command> {
        let uid = FIRST_UID + u32::from_le_bytes(crate::random()) % (1 << 24);
        for folder in [MEMORY_FOLDER, DISK_FOLDER] {
            fs::create_dir_all(self.root.join(folder))?;
            chown(self.root.join(folder), Some(uid), Some(uid))?;
        }
        symlink(&self.root, root(self.vm))?;
        let memory = CString::new(self.root.join(MEMORY_FOLDER).as_os_str().as_bytes())?;
        // The cgroup is what limits it.
        let options = CString::new(format!("size=0,huge=never,mode=700,uid={uid}"))?;
        let mount_memory = move || {
            // SAFETY: this unshares only the mount namespace, not the descriptor table.
            unsafe { rustix::thread::unshare_unsafe(UnshareFlags::NEWNS) }?;
            mount::mount_change(c"/", MountPropagationFlags::DOWNSTREAM | MountPropagationFlags::REC)?;
            Ok(mount::mount(c"tmpfs", &*memory, c"tmpfs", MountFlags::NOSUID | MountFlags::NODEV, &*options)?)
        };

        let mut command = self.jailer(uid)?;
        // SAFETY: the closure makes only system calls, on strings that were made beforehand.
        unsafe { command.stdin(Stdio::null()).pre_exec(mount_memory) };
        Ok(command)
    }

    fn jailer(&self, uid: u32) -> io::Result<Command> {
        let shape = self.vm.shape;
        let limits = [
            ("memory.max", MemoryLimit::of(self.vm).bytes(0).to_string()),
            // Half a CPU more, for the thread that emulates devices.
            ("cpu.max", (shape.cpus * 100_000 + 50_000).to_string()),
            ("pids.max", (shape.cpus + 32).to_string()),
        ];
        let mut command = JailerOption::new(
            jailer_beside(self.program),
            self.program,
            &*self.vm.id,
            uid as usize,
            uid as usize,
        )
        .chroot_base_dir(Some(&self.vm.folder))
        .cgroup_version(Some(2))
        .parent_cgroup(Some(PARENT_CGROUP.into()))
        .cgroup(limits.map(|(file, value)| (file.into(), value)).into())
        .resource_limit(vec![("fsize".into(), shape.memory_bytes.max(coppice_store::SLOT_BYTES) as usize)])
        .build_cmd()
        .map_err(io::Error::other)?;
        command.args(["--", "--level", "Error"]);
        Ok(command)
    }
}

/// Mounts the guest's files in a jail that is complete, and whose VMM has run no guest.
pub async fn furnish(vm: &Vm, pid: u32, launch: &Launch<'_>) -> io::Result<()> {
    let volumes = launch.volumes.iter().copied().chain(std::iter::repeat(launch.blank));
    let disks = [("disk".into(), launch.disk)].into_iter().chain((0..VOLUME_SLOTS).map(volume).zip(volumes));
    let mut read_only = vec![("modules", launch.modules)];
    match launch.from {
        Origin::Boot { kernel, initramfs } => {
            read_only.extend([("kernel", kernel), ("initramfs", initramfs)])
        }
        Origin::Restore { devices } => {
            let (path, owner) = (root(vm).join("devices"), root(vm).join(DISK_FOLDER).metadata()?);
            fs::write(&path, devices).and_then(|()| chown(path, Some(owner.uid()), Some(owner.gid())))?;
            // A VMM that could write it would change its siblings' pages.
            read_only.push(("ram", launch.ram));
        }
    }
    let files = disks.map(|(name, source)| (name, source.to_owned(), false));
    let files = files.chain(read_only.into_iter().map(|(name, source)| (name.into(), source.into(), true)));
    let (files, (done, mounted)) = (files.collect(), oneshot::channel());
    // A thread that has entered the jail is of no other use.
    std::thread::Builder::new().spawn(move || done.send(mount_inside(pid, files)))?;
    mounted.await.map_err(io::Error::other)?
}

/// Takes each file's name there, its source, and whether it is read-only.
fn mount_inside(pid: u32, files: Vec<(String, PathBuf, bool)>) -> io::Result<()> {
    let copy = OpenTreeFlags::OPEN_TREE_CLONE | OpenTreeFlags::OPEN_TREE_CLOEXEC;
    let sources = files.iter().map(|(_, source, _)| mount::open_tree(CWD, source, copy));
    let sources = sources.collect::<Result<Vec<_>, _>>()?;
    let [namespace, jail] = ["ns/mnt", "root"].map(|name| File::open(format!("/proc/{pid}/{name}")));
    // SAFETY: this unshares only the root and working directory, not the descriptor table.
    unsafe { rustix::thread::unshare_unsafe(UnshareFlags::FS) }?;
    rustix::thread::move_into_link_name_space(namespace?.as_fd(), Some(LinkNameSpaceType::Mount))?;
    rustix::process::fchdir(jail?)?;
    for ((name, _, read_only), source) in files.iter().zip(sources) {
        File::create_new(name)?;
        mount::move_mount(source, "", CWD, name, MoveMountFlags::MOVE_MOUNT_F_EMPTY_PATH)?;
        if *read_only {
            mount::mount_remount(name, MountFlags::BIND | MountFlags::RDONLY, c"")?;
        }
    }
    Ok(())
}

/// A capture to memory is charged to the VM's cgroup, so the limit rises for as long as it exists.
#[derive(Clone)]
pub struct MemoryLimit {
    file: PathBuf,
    ram: u64,
    captures: Arc<Mutex<u64>>,
}

pub struct Room(MemoryLimit);

impl MemoryLimit {
    pub fn of(vm: &Vm) -> MemoryLimit {
        MemoryLimit {
            file: cgroup(&vm.id).join("memory.max"),
            ram: vm.shape.memory_bytes,
            captures: Arc::default(),
        }
    }

    fn bytes(&self, captures: u64) -> u64 {
        (self.ram + self.ram / 64) * (1 + captures) + MEMORY_OVERHEAD
    }

    fn change(&self, by: i64) -> io::Result<()> {
        let mut captures = self.captures.lock();
        let count = captures.saturating_add_signed(by);
        fs::write(&self.file, self.bytes(count).to_string())?;
        *captures = count;
        Ok(())
    }

    pub fn make_room(&self) -> io::Result<Room> {
        self.change(1).map(|()| Room(self.clone()))
    }
}

impl Drop for Room {
    fn drop(&mut self) {
        // The VM may be gone.
        let _ = self.0.change(-1);
    }
}

/// A folder that the VMM writes to, so nothing in it is trusted to be what it seems.
pub struct Folder(OwnedFd);

impl Folder {
    pub fn open(pid: u32, name: &str) -> io::Result<Folder> {
        let flags = OFlags::DIRECTORY | OFlags::NOFOLLOW | OFlags::CLOEXEC;
        Ok(Folder(rustix::fs::open(format!("/proc/{pid}/root/{name}"), flags, Mode::empty())?))
    }

    pub fn has_exact_holes(&self) -> io::Result<bool> {
        let filesystem = rustix::fs::fstatfs(&self.0)?;
        Ok([TMPFS_MAGIC, EXT4_MAGIC].contains(&filesystem.f_type) && filesystem.f_bsize == 4096)
    }

    pub fn file(&self, name: &str) -> io::Result<File> {
        let file = File::from(rustix::fs::openat(
            &self.0,
            name,
            OFlags::NOFOLLOW | OFlags::NONBLOCK | OFlags::CLOEXEC,
            Mode::empty(),
        )?);
        if file.metadata()?.is_file() {
            Ok(file)
        } else {
            Err(io::Error::other(format!("{name} is not a file")))
        }
    }

    pub fn remove(&self, names: [&str; 2]) {
        for name in names {
            let _ = rustix::fs::unlinkat(&self.0, name, AtFlags::empty());
        }
    }
}
