//! From the initramfs to the user's root filesystem.

use crate::modules;
use anyhow::{Context, Result};
use coppice_guest_init::ext4;
use rustix::{
    fs::{CWD, FileType, Mode},
    mount::{self, MountFlags},
    process::{Resource, Rlimit},
    thread::UnshareFlags,
};
use std::{
    ffi::CStr,
    fs::{self, File},
    io::{self, Seek, SeekFrom},
    os::unix::fs::{MetadataExt, lchown, symlink},
    path::{Path, PathBuf},
};

const ROOT_DISK: &str = "/dev/vda";
const MODULES_DISK: &str = "/dev/vdb";

pub fn prepare() -> Result<()> {
    mount_new("devtmpfs", "/dev", "devtmpfs", MountFlags::NOSUID, c"")?;
    mount_new("proc", "/proc", "proc", MountFlags::NOSUID, c"")?;
    // SAFETY: these only change settings, and there is no other thread.
    unsafe {
        // Commands would inherit its being ignored. Neither a signal with no handler nor the OOM killer reaches PID 1.
        libc::signal(libc::SIGPIPE, libc::SIG_DFL);
        // Or each buffer of a transfer would be mapped, faulted in and unmapped.
        libc::mallopt(libc::M_MMAP_THRESHOLD, 1 << 20);
        libc::mallopt(libc::M_TRIM_THRESHOLD, 4 << 20);
        libc::mallopt(libc::M_ARENA_MAX, 1);
    }
    rustix::process::nice(-10)?;
    rustix::process::setrlimit(Resource::Nofile, Rlimit { current: Some(65_536), maximum: Some(1 << 20) })?;

    modules::load_initramfs()?;
    mount_new(MODULES_DISK, modules::TREE, "ext4", MountFlags::RDONLY, c"")?;
    fs::write("/proc/sys/kernel/modprobe", "/init")?;

    mount_root()?;
    enter_root()?;
    mount_new("proc", "/proc", "proc", MountFlags::NOSUID, c"")?;
    mount_new("sysfs", "/sys", "sysfs", MountFlags::NOSUID, c"")?;
    // Without favordynmods, moving a process into a cgroup waits out an RCU grace period.
    mount_new("cgroup2", "/sys/fs/cgroup", "cgroup2", MountFlags::NOSUID, c"favordynmods")?;
    mount_new("devtmpfs", "/dev", "devtmpfs", MountFlags::NOSUID, c"")?;
    mount_new("devpts", "/dev/pts", "devpts", MountFlags::NOSUID, c"gid=5,mode=620,ptmxmode=666")?;
    mount_new("tmpfs", "/dev/shm", "tmpfs", MountFlags::NOSUID, c"mode=1777")?;
    mount_run()?;
    // Opening one of these loads its module, and no udev is here to make them first.
    fs::create_dir_all("/dev/net")?;
    for (path, minor, mode) in
        [("/dev/loop-control", 237, 0o600), ("/dev/fuse", 229, 0o666), ("/dev/net/tun", 200, 0o666)]
    {
        let _ = rustix::fs::mknodat(
            CWD,
            path,
            FileType::CharacterDevice,
            Mode::empty(),
            rustix::fs::makedev(10, minor),
        );
        rustix::fs::chmod(path, Mode::from_raw_mode(mode))?;
    }
    for (name, target) in [("fd", "fd"), ("stdin", "fd/0"), ("stdout", "fd/1"), ("stderr", "fd/2")] {
        symlink(format!("/proc/self/{target}"), format!("/dev/{name}"))?;
    }
    Ok(())
}

fn mount_new(source: &str, target: &str, kind: &str, flags: MountFlags, options: &CStr) -> Result<()> {
    fs::create_dir_all(target)?;
    mount::mount(source, target, kind, flags, options)
        .with_context(|| format!("cannot mount {source} on {target}"))
}

/// Mounts the root disk and grows its filesystem to fill it.
fn mount_root() -> Result<()> {
    // Reading a file must not count as a change.
    mount_new(ROOT_DISK, "/root", "ext4", MountFlags::NOATIME, ext4::OPTIONS)?;
    let bytes = File::open(ROOT_DISK)?.seek(SeekFrom::End(0))?;
    ext4::grow(&File::open("/root")?, bytes).context("cannot grow the root filesystem")
}

/// `/run` is in memory, and starts with what the image has there, such as a server's socket directory.
fn mount_run() -> Result<()> {
    fs::create_dir_all("/run")?;
    // The working directory stays under the mount.
    std::env::set_current_dir("/run")?;
    mount_new("tmpfs", "/run", "tmpfs", MountFlags::NOSUID, c"mode=755")?;
    let mut pending = vec![PathBuf::from(".")];
    while let Some(directory) = pending.pop() {
        for path in fs::read_dir(directory)?.flatten().map(|entry| entry.path()) {
            match copy_one(&path, &Path::new("/run").join(&path)) {
                Ok(is_directory) => pending.extend(is_directory.then_some(path)),
                Err(error) => eprintln!("guest-init: cannot keep {} of /run: {error}", path.display()),
            }
        }
    }
    Ok(std::env::set_current_dir("/")?)
}

/// Returns whether it is a directory, whose contents are left.
fn copy_one(from: &Path, to: &Path) -> io::Result<bool> {
    let found = from.symlink_metadata()?;
    match found.file_type() {
        kind if kind.is_dir() => {
            fs::create_dir(to).and_then(|()| fs::set_permissions(to, found.permissions()))?
        }
        kind if kind.is_file() => drop(fs::copy(from, to)?),
        kind if kind.is_symlink() => symlink(fs::read_link(from)?, to)?,
        _ => return Ok(false),
    }
    lchown(to, Some(found.uid()), Some(found.gid())).map(|()| found.is_dir())
}

fn enter_root() -> Result<()> {
    // Kernel threads share PID 1's root. Leave them the initramfs, where they find the module loader.
    // SAFETY: this unshares only the root and working directory, not the descriptor table.
    unsafe { rustix::thread::unshare_unsafe(UnshareFlags::FS) }?;
    std::env::set_current_dir("/root")?;
    mount::mount_move(".", "/")?;
    rustix::process::chroot(".")?;
    Ok(std::env::set_current_dir("/")?)
}
