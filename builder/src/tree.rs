//! Puts entries in place under the thread's root, with their owners, modes, times and attributes.

use crate::disk::Disk;
use anyhow::{Context, Result, ensure};
use coppice_proto::entries::{Entry, Kind};
use rustix::{
    fs::{AtFlags, CWD, FileType, Mode, Timespec, Timestamps, XattrFlags},
    io::Errno,
};
use std::{
    fs::{self, File, Permissions},
    io::{self, ErrorKind, Read},
    os::unix::fs::{FileExt, PermissionsExt, chown, lchown, symlink},
    path::{Path, PathBuf},
};

const MAX_ENTRIES: u64 = 2_000_000;
const PIECE: u64 = 128 << 10;
/// They describe the machine that the image was made on.
const FOREIGN_ATTRIBUTES: [&str; 3] = ["security.selinux", "trusted.overlay.", "com.apple."];

pub struct Tree<'a> {
    disk: Option<&'a mut Disk>,
    pub entries: u64,
    bytes: u64,
    /// Their times are set last, since filling a directory changes them.
    directories: Vec<(PathBuf, i64)>,
    buffer: Vec<u8>,
}

/// Those that are missing become `owner`'s.
pub fn make_directories(path: &Path, owner: (u32, u32)) -> Result<()> {
    let missing: Vec<_> = path.ancestors().take_while(|it| !it.is_dir()).collect();
    for path in missing.into_iter().rev() {
        let make = || {
            // A link to a directory that is still to come.
            if let Ok(target) = fs::read_link(path) {
                return fs::create_dir_all(path.with_file_name("").join(target));
            }
            fs::create_dir(path).and_then(|()| chown(path, Some(owner.0), Some(owner.1)))
        };
        make().with_context(|| format!("cannot make the directory {path:?}"))?;
    }
    Ok(())
}

/// Follows no link. A path that is not there is no error.
pub fn remove(path: &Path) -> io::Result<()> {
    match path.symlink_metadata() {
        Ok(found) if found.is_dir() => fs::remove_dir_all(path),
        Ok(_) => fs::remove_file(path),
        Err(_) => Ok(()),
    }
}

fn set_time(path: &Path, seconds: i64) -> io::Result<()> {
    let time = Timespec { tv_sec: seconds, tv_nsec: 0 };
    let times = Timestamps { last_access: time, last_modification: time };
    Ok(rustix::fs::utimensat(CWD, path, &times, AtFlags::SYMLINK_NOFOLLOW)?)
}

impl<'a> Tree<'a> {
    pub fn new(disk: Option<&'a mut Disk>) -> Tree<'a> {
        Tree { disk, entries: 0, bytes: 0, directories: Vec::new(), buffer: Vec::new() }
    }

    /// Counts an entry against the limits, before any of it is read.
    pub fn admit(&mut self, entry: &Entry) -> Result<()> {
        (self.entries, self.bytes) = (self.entries + 1, self.bytes + entry.size);
        ensure!(self.entries <= MAX_ENTRIES, "it has more than {MAX_ENTRIES} entries");
        match &mut self.disk {
            Some(disk) if self.bytes > disk.limit() => Err(io::Error::from(ErrorKind::StorageFull).into()),
            Some(disk) => disk.make_room(entry.size),
            None => Ok(()),
        }
    }

    /// It takes the place of what is there, except that two directories merge.
    pub fn place(&mut self, entry: &Entry, content: &mut impl Read) -> Result<()> {
        let path = Path::new("/").join(&entry.path);
        let placed = self.admit(entry).and_then(|()| self.write(&path, entry, content));
        placed.with_context(|| format!("{:.200}", format!("{path:?}")))
    }

    fn write(&mut self, path: &Path, entry: &Entry, content: &mut impl Read) -> Result<()> {
        let found = path.symlink_metadata().ok().map(|found| found.is_dir());
        let merges = entry.kind == Kind::Directory && found == Some(true);
        match path.parent() {
            _ if merges || entry.kind == Kind::HardLink(entry.path.clone()) => {}
            Some(parent) if found.is_none() => make_directories(parent, (0, 0))?,
            Some(_) => remove(path)?,
            None => anyhow::bail!("the root must be a directory"),
        }
        match &entry.kind {
            Kind::Directory if merges => {}
            Kind::Directory => fs::create_dir(path)?,
            Kind::File => self.fill(&File::create_new(path)?, entry.size, content)?,
            Kind::Symlink(target) => symlink(target, path)?,
            Kind::HardLink(target) if *target == entry.path => return Ok(()),
            Kind::HardLink(target) => {
                return fs::hard_link(Path::new("/").join(target), path).context("its link's target");
            }
            &Kind::Special(kind, major, minor) => {
                let (kind, device) = (FileType::from_raw_mode(kind), rustix::fs::makedev(major, minor));
                rustix::fs::mknodat(CWD, path, kind, Mode::empty(), device)?
            }
        }
        // A change of owner clears set-id bits and capabilities, so it comes first.
        lchown(path, Some(entry.owner.0), Some(entry.owner.1))?;
        if !matches!(entry.kind, Kind::Symlink(_)) {
            fs::set_permissions(path, Permissions::from_mode(entry.mode))?;
        }
        for (name, value) in &entry.attributes {
            if !FOREIGN_ATTRIBUTES.iter().any(|start| name.as_encoded_bytes().starts_with(start.as_bytes())) {
                match rustix::fs::lsetxattr(path, name, value, XattrFlags::empty()) {
                    Ok(()) | Err(Errno::NOTSUP | Errno::PERM) => {}
                    Err(error) => anyhow::bail!("its attribute {name:?}: {error}"),
                }
            }
        }
        if entry.kind == Kind::Directory {
            self.directories.push((path.into(), entry.modified));
        }
        Ok(set_time(path, entry.modified)?)
    }

    /// Runs of zeros become holes.
    fn fill(&mut self, file: &File, size: u64, content: &mut impl Read) -> io::Result<()> {
        static ZEROS: [u8; PIECE as usize] = [0; PIECE as usize];
        self.buffer.resize(ZEROS.len(), 0);
        for offset in (0..size).step_by(ZEROS.len()) {
            let piece = &mut self.buffer[..PIECE.min(size - offset) as usize];
            content.read_exact(piece)?;
            if *piece != ZEROS || offset + PIECE == size {
                file.write_all_at(piece, offset)?;
            }
        }
        Ok(())
    }

    pub fn finish(&mut self) {
        for (path, modified) in self.directories.drain(..) {
            // A later entry may have removed it.
            let _ = set_time(&path, modified);
        }
    }
}
