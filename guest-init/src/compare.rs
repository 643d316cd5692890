//! In a helper VM, lists the files that differ between the filesystems in the first two volume slots.

use crate::{calls::failed, volumes};
use coppice_link::Stream;
use coppice_proto::{
    Code, Fault, framing,
    guest::{Change, Reply, reply::Kind},
};
use std::{
    collections::BTreeSet,
    fs::{self, File, Metadata},
    io::{self, Read},
    os::unix::{ffi::OsStrExt, fs::MetadataExt},
    path::{Path, PathBuf},
};
use tokio::runtime::Handle;

const ROOTS: [&str; 2] = ["/run/a", "/run/b"];
const PIECE: u64 = 1 << 20;

/// Compares what is at or below `within`. Symbolic links are never followed.
pub fn slots(within: &str, stream: &mut Stream) -> Result<(), Fault> {
    for (slot, root) in ROOTS.into_iter().enumerate() {
        volumes::mount(slot, Path::new(root), true).map_err(|error| {
            Code::GuestError.because(format!("a disk has no filesystem that mounts: {error}"))
        })?;
    }
    let (within, mut found) = (Path::new(within.trim_start_matches('/')), false);
    // Each path comes with whether its parent is a directory on each side.
    let mut pending = vec![(PathBuf::new(), [true; 2])];
    while let Some((path, possible)) = pending.pop() {
        let shown = Path::new("/").join(&path);
        let mut visit = || {
            let paths = ROOTS.map(|root| Path::new(root).join(&path));
            let [before, after] =
                [0, 1].map(|side| possible[side].then(|| metadata(&paths[side])).transpose());
            let sides = [before?.flatten(), after?.flatten()];
            found |= path == within;
            if path.starts_with(within) && differ(&paths, &sides)? {
                let [before, after] = sides.each_ref().map(|side| side.as_ref().map(MetadataExt::mode));
                let change = Change { path: shown.as_os_str().as_bytes().to_vec().into(), before, after };
                Handle::current()
                    .block_on(framing::send(stream, &Reply { kind: Some(Kind::Change(change)) }))?;
            }
            let (is_folder, mut children) =
                (sides.map(|side| side.is_some_and(|it| it.is_dir())), BTreeSet::new());
            for side in (0..2).filter(|side| is_folder[*side]) {
                for entry in fs::read_dir(&paths[side])? {
                    children.insert(entry?.file_name());
                }
            }
            let children = children.into_iter().rev().map(|name| (path.join(name), is_folder));
            pending
                .extend(children.filter(|(child, _)| child.starts_with(within) || within.starts_with(child)));
            io::Result::Ok(())
        };
        visit().map_err(failed(shown.display()))?;
    }
    if found {
        return Ok(());
    }
    Err(Code::FileNotFound
        .because(format!("neither side has /{}, without following links", within.display())))
}

fn metadata(path: &Path) -> io::Result<Option<Metadata>> {
    match path.symlink_metadata() {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
        found => found.map(Some),
    }
}

fn differ(paths: &[PathBuf; 2], sides: &[Option<Metadata>; 2]) -> io::Result<bool> {
    let [Some(before), Some(after)] = sides else { return Ok(true) };
    let kind =
        |it: &Metadata| (it.mode(), it.uid(), it.gid(), it.rdev(), if it.is_dir() { 0 } else { it.len() });
    // A program can set a file's other times, and not this one.
    let stamp = |it: &Metadata| (it.ino(), it.ctime(), it.ctime_nsec(), it.mtime(), it.mtime_nsec());
    if kind(before) != kind(after) {
        return Ok(true);
    }
    if stamp(before) == stamp(after) || !(before.is_file() || before.is_symlink()) {
        return Ok(false);
    }
    if before.is_symlink() {
        return Ok(fs::read_link(&paths[0])?.as_os_str() != fs::read_link(&paths[1])?.as_os_str());
    }
    let files = [File::open(&paths[0])?, File::open(&paths[1])?];
    let mut pieces = [(); 2].map(|()| Vec::with_capacity(before.len().min(PIECE) as usize));
    loop {
        for (file, piece) in files.iter().zip(&mut pieces) {
            piece.clear();
            file.take(PIECE).read_to_end(piece)?;
        }
        if pieces[0] != pieces[1] || pieces[0].is_empty() {
            return Ok(pieces[0] != pieces[1]);
        }
    }
}
