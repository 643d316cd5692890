//! From the initramfs to the user's root filesystem.

use crate::modules;
use anyhow::{Context, Result};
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
    os::{fd::AsRawFd, unix::fs::symlink},
};

const ROOT_DISK: &str = "/dev/vda";
const MODULES_DISK: &str = "/dev/vdb";
/// Inode tables are zeros already, and idle clones must not write them again. Discarded blocks are not stored.
pub const EXT4_OPTIONS: &CStr = c"noinit_itable,discard";
const EXT4_IOC_RESIZE_FS: libc::Ioctl = 0x4008_6610;

pub fn prepare() -> Result<()> {
    mount_new("devtmpfs", "/dev", "devtmpfs", MountFlags::NOSUID, c"")?;
    mount_new("proc", "/proc", "proc", MountFlags::NOSUID, c"")?;
    fs::write("/proc/self/oom_score_adj", "-1000")?;
    rustix::process::nice(-10)?;
    rustix::process::setrlimit(Resource::Nofile, Rlimit { current: Some(65_536), maximum: Some(1 << 20) })?;

    modules::load_initramfs()?;
    mount_new(MODULES_DISK, modules::TREE, "ext4", MountFlags::RDONLY, c"")?;
    fs::write("/proc/sys/kernel/modprobe", "/init")?;

    mount_root()?;
    enter_root()?;
    mount_new("proc", "/proc", "proc", MountFlags::NOSUID, c"")?;
    mount_new("sysfs", "/sys", "sysfs", MountFlags::NOSUID, c"")?;
    // Without favordynmods, moving each new process into its cgroup waits out an RCU grace period.
    mount_new("cgroup2", "/sys/fs/cgroup", "cgroup2", MountFlags::NOSUID, c"favordynmods")?;
    mount_new("devtmpfs", "/dev", "devtmpfs", MountFlags::NOSUID, c"")?;
    mount_new("devpts", "/dev/pts", "devpts", MountFlags::NOSUID, c"gid=5,mode=620,ptmxmode=666")?;
    mount_new("tmpfs", "/dev/shm", "tmpfs", MountFlags::NOSUID, c"mode=1777")?;
    mount_new("tmpfs", "/run", "tmpfs", MountFlags::NOSUID, c"mode=755")?;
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
    mount_new(ROOT_DISK, "/root", "ext4", MountFlags::empty(), c"")?;
    let root = File::open("/root")?;
    let blocks = File::open(ROOT_DISK)?.seek(SeekFrom::End(0))? / rustix::fs::fstatvfs(&root)?.f_bsize;
    // SAFETY: the ioctl reads one u64, and `blocks` outlives the call.
    if unsafe { libc::ioctl(root.as_raw_fd(), EXT4_IOC_RESIZE_FS, &blocks) } != 0 {
        return Err(io::Error::last_os_error()).context("cannot grow the root filesystem");
    }
    // This comes after the resize, which would otherwise write all the new inode tables at once.
    Ok(mount::mount_remount("/root", MountFlags::empty(), EXT4_OPTIONS)?)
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
