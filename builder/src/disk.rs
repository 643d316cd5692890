//! The disk that a step changes, which grows as it fills, and the sources that the step reads.

use crate::{tree::Tree, unpack};
use anyhow::{Context, Result, anyhow};
use coppice_guest_init::ext4;
use rustix::{mount::MountFlags, thread::UnshareFlags};
use std::{
    fs::{self, File},
    io::{self, BufRead},
    os::unix::fs::FileExt,
    path::{Path, PathBuf},
};

/// Kept free, for the filesystem's own needs.
const SPARE_BYTES: u64 = 64 << 20;
const SPARE_INODES: u64 = 1024;
/// One of ext4's block groups.
const GROUP: u64 = 128 << 20;

pub struct Disk {
    root: File,
    bytes: u64,
    limit: u64,
}

fn mount(slot: u32) -> Result<PathBuf> {
    let path = PathBuf::from(format!("/mnt/{slot}"));
    if fs::create_dir(&path).is_ok() {
        rustix::mount::mount(
            ext4::volume_device(slot as usize)?,
            &path,
            "ext4",
            MountFlags::NOATIME,
            ext4::OPTIONS,
        )?;
    }
    Ok(path)
}

/// Where a step's source is. It is a copy, so writing to it does no harm.
pub fn source(slot: u32, body: &mut (impl BufRead + Send)) -> Result<PathBuf> {
    if slot > 0 {
        return mount(slot);
    }
    let path = PathBuf::from("/mnt/context");
    if fs::create_dir(&path).is_ok() {
        inside(&path, || unpack::plain(&mut Tree::new(None), body)).context("the context")?;
    }
    Ok(path)
}

/// Makes `root` the root of the calling thread, and of no other.
pub fn enter(root: &File) -> io::Result<()> {
    // SAFETY: this unshares only the root and working directory, not the descriptor table.
    unsafe { rustix::thread::unshare_unsafe(UnshareFlags::FS) }?;
    rustix::process::fchdir(root)?;
    rustix::process::chroot(".")?;
    Ok(())
}

/// Does `work` on a thread whose root is `root`.
pub fn inside<T: Send>(root: &Path, work: impl FnOnce() -> Result<T> + Send) -> Result<T> {
    let root = File::open(root)?;
    let done = std::thread::scope(|scope| {
        scope.spawn(|| enter(&root).map_err(Into::into).and_then(|()| work())).join()
    });
    done.map_err(|_| anyhow!("a thread panicked"))?
}

impl Disk {
    pub fn mount(limit: u64) -> Result<Disk> {
        // The superblock starts at 1,024, and its second word counts the blocks.
        let mut blocks = [0; 4];
        File::open(ext4::volume_device(0)?)?.read_exact_at(&mut blocks, 1028)?;
        let (path, bytes) = (mount(0)?, u64::from(u32::from_le_bytes(blocks)) * ext4::BLOCK);
        Ok(Disk { root: File::open(path)?, bytes, limit })
    }

    pub fn enter(&self) -> io::Result<()> {
        enter(&self.root)
    }

    pub fn limit(&self) -> u64 {
        self.limit
    }

    pub fn grow_to(&mut self, bytes: u64) -> Result<()> {
        if bytes > self.bytes {
            ext4::grow(&self.root, bytes).context("cannot grow the filesystem")?;
            self.bytes = bytes;
        }
        Ok(())
    }

    pub fn is_full(&self) -> bool {
        self.lacks(0).is_ok_and(|missing| missing > SPARE_BYTES / 2)
    }

    fn lacks(&self, bytes: u64) -> io::Result<u64> {
        let free = rustix::fs::fstatvfs(&self.root)?;
        let missing = (bytes + SPARE_BYTES).saturating_sub(free.f_bavail * free.f_bsize);
        Ok(if free.f_ffree < SPARE_INODES { missing.max(GROUP) } else { missing })
    }

    /// For one more file of this size, as far as the limit allows.
    pub fn make_room(&mut self, bytes: u64) -> Result<()> {
        match self.lacks(bytes)? {
            0 => Ok(()),
            missing => {
                let wanted = self.bytes + (missing + missing / 16).max(self.bytes / 8);
                self.grow_to(wanted.next_multiple_of(GROUP).min(self.limit))
            }
        }
    }

    /// Leaves the filesystem clean, and returns its size and how much of that is in use.
    pub fn close(self) -> Result<(u64, u64)> {
        ext4::set_option(&self.root, "ro").context("cannot flush the disk")?;
        let usage = rustix::fs::fstatvfs(&self.root)?;
        Ok((self.bytes, (usage.f_blocks - usage.f_bfree) * usage.f_bsize))
    }
}
