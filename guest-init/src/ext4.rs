//! Guests' filesystems: where they are, their options, and growing one that is mounted.

use rustix::mount::{self, FsPickFlags};
use std::{ffi::CStr, fs::File, io, os::fd::AsRawFd};

/// Inode tables are zeros already, and idle clones must not write them again. Discarded blocks are not stored.
pub const OPTIONS: &CStr = c"noinit_itable,discard";
pub const BLOCK: u64 = 4096;
const VOLUMES: [&str; coppice_proto::MAX_VOLUMES] = ["/dev/vdc", "/dev/vdd", "/dev/vde", "/dev/vdf"];
const EXT4_IOC_RESIZE_FS: libc::Ioctl = 0x4008_6610;

pub fn volume_device(slot: usize) -> io::Result<&'static str> {
    VOLUMES.get(slot).copied().ok_or(io::ErrorKind::NotFound.into())
}

/// Sets one option of the filesystem whose top is `root`.
pub fn set_option(root: &File, option: &str) -> io::Result<()> {
    let context = mount::fspick(root, "", FsPickFlags::FSPICK_EMPTY_PATH | FsPickFlags::FSPICK_CLOEXEC)?;
    mount::fsconfig_set_flag(&context, option)?;
    Ok(mount::fsconfig_reconfigure(&context)?)
}

pub fn grow(root: &File, bytes: u64) -> io::Result<()> {
    // Under `noinit_itable` a resize writes all the new inode tables at once.
    set_option(root, "init_itable")?;
    // SAFETY: the ioctl reads one u64, which outlives the call.
    if unsafe { libc::ioctl(root.as_raw_fd(), EXT4_IOC_RESIZE_FS, &(bytes / BLOCK)) } != 0 {
        return Err(io::Error::last_os_error());
    }
    set_option(root, "noinit_itable")
}
