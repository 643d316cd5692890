//! Directories on the wire: a tar with modes, times, symbolic links and hard links.

use std::{
    collections::{HashMap, hash_map::Entry},
    ffi::OsStr,
    fs::{self, Permissions},
    io::{self, ErrorKind, Read, Write},
    os::unix::fs::{MetadataExt, PermissionsExt},
    path::{Path, PathBuf},
};

/// What the top-level entry is called in a tar of `path`. `/` and `.` have no name of their own.
pub fn top_name(path: &Path) -> &OsStr {
    path.file_name().unwrap_or("files".as_ref())
}

/// Writes `source` as a tar whose one top-level entry is `name`. Sockets, pipes and devices are left out.
pub fn pack(source: &Path, name: &OsStr, out: impl Write) -> io::Result<()> {
    let mut tar = tar::Builder::new(out);
    tar.follow_symlinks(false);
    let mut linked = HashMap::new();
    let mut pending = vec![(source.to_owned(), PathBuf::from(name))];
    while let Some((path, name)) = pending.pop() {
        let naming = |error: io::Error| io::Error::new(error.kind(), format!("{}: {error}", path.display()));
        let metadata = path.symlink_metadata().map_err(naming)?;
        let mut header = tar::Header::new_gnu();
        header.set_metadata(&metadata);
        if metadata.is_file() && metadata.nlink() > 1 {
            match linked.entry((metadata.dev(), metadata.ino())) {
                Entry::Occupied(first) => {
                    header.set_entry_type(tar::EntryType::Link);
                    header.set_size(0);
                    tar.append_link(&mut header, &name, first.get())?;
                    continue;
                }
                Entry::Vacant(slot) => drop(slot.insert(name.clone())),
            }
        }
        if metadata.is_file() {
            // Files in /proc and /sys give a size of nothing or of one page, whatever they hold.
            if metadata.len() <= 4096 {
                let mut content = Vec::new();
                fs::File::open(&path)
                    .and_then(|file| file.take(1 << 20).read_to_end(&mut content))
                    .map_err(naming)?;
                header.set_size(content.len() as u64);
                tar.append_data(&mut header, &name, &content[..])?;
                continue;
            }
            // A file that grows or shrinks meanwhile must still fill exactly the size in its header.
            let mut content = fs::File::open(&path).map_err(naming)?.take(metadata.len());
            tar.append_data(&mut header, &name, &mut content).map_err(naming)?;
            if content.limit() > 0 {
                return Err(naming(io::Error::other("it shrank while it was being read")));
            }
        } else if metadata.is_dir() || metadata.is_symlink() {
            tar.append_path_with_name(&path, &name).map_err(naming)?;
        } else if path == source {
            return Err(naming(io::Error::new(ErrorKind::InvalidInput, "not a file, directory or link")));
        }
        if metadata.is_dir() {
            for child in fs::read_dir(&path).map_err(naming)? {
                let child = child?.file_name();
                pending.push((path.join(&child), name.join(&child)));
            }
        }
    }
    tar.into_inner()?.flush()
}

/// How far to trust a tar.
#[derive(Clone, Copy)]
pub enum Origin<'a> {
    Owner,
    /// It may hold only this top-level entry, and sets no set-id bit.
    Guest(&'a OsStr),
}

/// Unpacks inside `target` if that is a directory or ends in `/`, and otherwise as `target`. After a
/// target that ends in `/.`, the tar's top directory is merged with it.
///
/// The tar goes to a fresh folder first. That keeps its links from reaching files that were already
/// there, and leaves nothing behind when it is cut short.
pub fn unpack(input: impl Read, target: &Path, origin: Origin<'_>) -> io::Result<()> {
    let spelling = target.as_os_str().as_encoded_bytes();
    let inside = !spelling.ends_with(b"/.") && (spelling.ends_with(b"/") || target.is_dir());
    let target = &std::path::absolute(target)?.components().collect::<PathBuf>();
    let folder = if inside || target.is_dir() { target } else { target.parent().unwrap_or(target) };
    fs::create_dir_all(folder)?;
    let staging =
        tempfile::Builder::new().prefix(".coppice").tempdir_in(folder).map_err(|error| error.kind())?;

    let mut tar = tar::Archive::new(input);
    tar.set_preserve_permissions(true);
    tar.set_mask(if matches!(origin, Origin::Guest(_)) { 0o6000 } else { 0 });
    tar.unpack(staging.path()).map_err(|error| match error.kind() {
        // The tar crate's kind for a malformed archive, and for an error of the input that it wraps.
        ErrorKind::Other => io::Error::new(ErrorKind::InvalidInput, error),
        _ => error,
    })?;
    io::copy(&mut tar.into_inner(), &mut io::sink())?;

    let names =
        fs::read_dir(&staging)?.map(|entry| Ok(entry?.file_name())).collect::<io::Result<Vec<_>>>()?;
    match (&names[..], origin) {
        (names, Origin::Guest(expected)) if names != [expected] => {
            Err(io::Error::new(ErrorKind::InvalidData, "the archive holds entries that were not asked for"))
        }
        (names, _) if inside => {
            names.iter().try_for_each(|name| merge(&staging.path().join(name), &target.join(name)))
        }
        ([name], _) => merge(&staging.path().join(name), target),
        _ => Err(io::Error::new(
            ErrorKind::InvalidInput,
            "not a directory, so the archive must have one top-level entry",
        )),
    }
}

/// Moves `from` over `to`, following no link on either side.
fn merge(from: &Path, to: &Path) -> io::Result<()> {
    let metadata = from.symlink_metadata()?;
    let existing = to.symlink_metadata().ok().map(|existing| existing.is_dir());
    if existing.is_some_and(|is_dir| is_dir != metadata.is_dir()) {
        let clash = format!("{}: a file and a directory cannot replace each other", to.display());
        return Err(io::Error::new(ErrorKind::InvalidInput, clash));
    }
    if !metadata.is_dir() {
        return fs::rename(from, to);
    }
    // Moving a directory, or anything out of one, needs permission to write it.
    fs::set_permissions(from, Permissions::from_mode(0o700))?;
    if existing.is_some() {
        return fs::read_dir(from)?.try_for_each(|child| {
            let child = child?;
            merge(&child.path(), &to.join(child.file_name()))
        });
    }
    fs::rename(from, to)?;
    fs::set_permissions(to, metadata.permissions())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn tar_of(entries: &[(&str, Option<&str>)]) -> Vec<u8> {
        let mut tar = tar::Builder::new(Vec::new());
        for (path, link) in entries {
            let mut header = tar::Header::new_gnu();
            header.set_size(0);
            header.set_mode(0o4755);
            match link {
                Some(target) => {
                    header.set_entry_type(tar::EntryType::Symlink);
                    tar.append_link(&mut header, path, target).unwrap();
                }
                None => tar.append_data(&mut header, path, io::empty()).unwrap(),
            }
        }
        tar.into_inner().unwrap()
    }

    #[test]
    fn a_guests_archive_reaches_nothing_beside_what_was_asked_for() {
        let hostile: [&[_]; 3] = [
            &[("out", None), (".bashrc", None)],
            &[("out", Some(".")), ("out/.bashrc", None)],
            &[("out", Some("..")), ("out/.bashrc", None)],
        ];
        for entries in hostile {
            let home = tempfile::tempdir().unwrap();
            fs::write(home.path().join(".bashrc"), "mine").unwrap();
            assert!(unpack(&tar_of(entries)[..], home.path(), Origin::Guest("out".as_ref())).is_err());
            assert_eq!(fs::read_to_string(home.path().join(".bashrc")).unwrap(), "mine");
            assert_eq!(fs::read_dir(&home).unwrap().count(), 1);
        }
    }

    #[test]
    fn a_guests_archive_sets_no_set_id_bit() {
        let home = tempfile::tempdir().unwrap();
        unpack(&tar_of(&[("out", None)])[..], home.path(), Origin::Guest("out".as_ref())).unwrap();
        assert_eq!(home.path().join("out").metadata().unwrap().mode() & 0o7777, 0o755);
    }
}
