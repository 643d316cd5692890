//! Describes files.

use coppice_guest_init::users::Names;
use coppice_proto::guest::Entry;
use std::{
    collections::BTreeMap,
    io,
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
    time::UNIX_EPOCH,
};

/// On ext4, all of a file's attributes share one block.
const ATTRIBUTE_BYTES: usize = 4096;

pub fn describe(path: &Path, names: &Names) -> io::Result<Entry> {
    let own = path.symlink_metadata()?;
    let text = |path: PathBuf| path.to_string_lossy().into_owned();
    let modified = own.modified()?.duration_since(UNIX_EPOCH).unwrap_or_default();
    let mut entry = Entry {
        path: text(path.into()),
        mode: own.mode(),
        size: own.len(),
        owner: names.user(own.uid()),
        group: names.group(own.gid()),
        modified_unix_micros: modified.as_micros() as u64,
        attributes: attributes(path),
        ..Entry::default()
    };
    if own.is_symlink() {
        entry.target = text(path.canonicalize().or_else(|_| path.read_link())?);
        entry.target_mode = path.metadata().ok().map(|target| target.mode());
    }
    Ok(entry)
}

/// Those of the `user` namespace that are text. A filesystem need not have any.
pub fn attributes(path: &Path) -> BTreeMap<String, String> {
    let (mut names, mut value) = ([0; ATTRIBUTE_BYTES], [0; ATTRIBUTE_BYTES]);
    let length = rustix::fs::listxattr(path, &mut names).unwrap_or(0);
    let names = names[..length].split(|byte| *byte == 0).flat_map(str::from_utf8);
    let read = |name: &str| {
        let length = rustix::fs::getxattr(path, name, &mut value).ok()?;
        Some((name.into(), str::from_utf8(&value[..length]).ok()?.into()))
    };
    names.filter(|name| name.starts_with("user.")).filter_map(read).collect()
}
