//! A build's context, as one tar: packing it, and picking from it what one instruction copies.

use crate::{Error, Ignore, Part, Result};
use coppice_proto::{
    entries::{self, Entries, Kind},
    wildcard,
};
use std::{
    fs::{self, File},
    io::{self, BufReader, BufWriter, Read, Write},
    ops::Range,
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
};
use tar::{EntryType, Header};

pub const MAX_CONTEXT: u64 = 4 << 30;
const MAX_ENTRIES: usize = 400_000;
const MAX_PATH: usize = 4095;
const MAX_PATHS: usize = 64 << 20;

fn too_large() -> Error {
    Error::Image(format!(
        "it is over the limit of {} GiB, {MAX_ENTRIES} files or {} MiB of names; leave some out with .dockerignore",
        MAX_CONTEXT >> 30,
        MAX_PATHS >> 20
    ))
}

/// All is root's, as in Docker. Sockets, pipes and devices are left out.
pub fn pack_context(top: &Path, ignore: &Ignore) -> Result<Part> {
    let (mut found, mut pending, mut bytes) = (Vec::new(), vec![PathBuf::new()], 0);
    let naming = |path: &Path, error: io::Error| {
        io::Error::new(error.kind(), format!("{}: {error}", top.join(path).display()))
    };
    while let Some(directory) = pending.pop() {
        for child in fs::read_dir(top.join(&directory)).map_err(|error| naming(&directory, error))? {
            let child = child?;
            let (path, metadata) = (directory.join(child.file_name()), child.metadata()?);
            let (text, kind) = (path.to_string_lossy(), metadata.file_type());
            let is_wanted = !ignore.ignores(&text) && (kind.is_file() || kind.is_dir() || kind.is_symlink());
            if kind.is_dir() && (is_wanted || ignore.may_spare_inside(&text)) {
                pending.push(path.clone());
            }
            if is_wanted {
                bytes += metadata.len();
                found.push((path, metadata));
            }
            if bytes > MAX_CONTEXT || found.len() > MAX_ENTRIES {
                return Err(too_large());
            }
        }
    }
    found.sort_by(|a, b| a.0.cmp(&b.0));
    let file = tempfile::tempfile()?;
    let mut tar = tar::Builder::new(BufWriter::new(&file));
    for (path, metadata) in found {
        append(&mut tar, &top.join(&path), &path, &metadata).map_err(|error| naming(&path, error))?;
    }
    tar.into_inner()?.flush()?;
    Ok(Part::whole(file)?)
}

fn append(
    tar: &mut tar::Builder<impl Write>,
    source: &Path,
    path: &Path,
    metadata: &fs::Metadata,
) -> io::Result<()> {
    let mut header = header(metadata.mode(), metadata.mtime().max(0) as u64);
    if metadata.is_symlink() {
        header.set_entry_type(EntryType::Symlink);
        return tar.append_link(&mut header, path, fs::read_link(source)?);
    }
    if metadata.is_dir() {
        header.set_entry_type(EntryType::Directory);
        return tar.append_data(&mut header, path, io::empty());
    }
    header.set_size(metadata.len());
    tar.append_data(&mut header, path, Part { file: File::open(source)?.into(), range: 0..metadata.len() })
}

fn header(mode: u32, modified: u64) -> Header {
    let mut header = Header::new_gnu();
    header.set_mode(mode & 0o7777);
    header.set_mtime(modified);
    header.set_size(0);
    header
}

struct Listed {
    path: PathBuf,
    kind: Kind,
    range: Range<u64>,
    /// Of all about it but its time and owner.
    hash: blake3::Hash,
}

pub struct Context {
    tar: Part,
    entries: Vec<Listed>,
}

/// A tar, in parts, and a hash that is equal for equal files.
#[derive(Default)]
pub struct Selection {
    pub parts: Vec<Part>,
    pub hash: String,
}

impl Context {
    pub fn read(tar: Part) -> Result<Context> {
        let (mut reader, mut entries, mut names) = (Entries::new(BufReader::new(tar.clone())), Vec::new(), 0);
        loop {
            let start = reader.end();
            let Some(entry) = reader.next_entry().map_err(|error| Error::Image(error.to_string()))? else {
                break;
            };
            let described = format!("{:?}\n", (&entry.path, &entry.kind, entry.mode, &entry.attributes));
            names += described.len();
            if reader.end() > MAX_CONTEXT + (1 << 30)
                || entries.len() == MAX_ENTRIES
                || names > MAX_PATHS
                || entry.path.as_os_str().len() > MAX_PATH
            {
                return Err(too_large());
            }
            let hash =
                blake3::Hasher::new().update(described.as_bytes()).update_reader(&mut reader)?.finalize();
            entries.push(Listed {
                path: entry.path,
                kind: entry.kind,
                range: start..reader.end().min(tar.size()),
                hash,
            });
        }
        Ok(Context { tar, entries })
    }

    /// For a heredoc or a download.
    pub fn of_one_file(name: &str, mode: u32, size: u64, content: impl Read) -> Result<Context> {
        let (file, mut header) = (
            tempfile::tempfile()?,
            header(mode, std::time::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs()),
        );
        header.set_size(size);
        let mut tar = tar::Builder::new(BufWriter::new(&file));
        tar.append_data(&mut header, name, content)?;
        tar.into_inner()?.flush()?;
        Context::read(Part::whole(file)?)
    }

    /// Whether all that it holds is one file, directly in that directory.
    pub fn is_one_file_in(&self, directory: &str) -> bool {
        let directory = entries::clean(directory.as_ref()).0;
        matches!(&self.entries[..], [only] if only.kind == Kind::File && only.path.parent() == Some(&directory))
    }

    /// At least what the patterns match, with the directories above it. It fails with a plain path that is missing.
    pub fn select<'a>(&self, patterns: &'a [String]) -> std::result::Result<Selection, &'a str> {
        let (mut chosen, mut follows_link) = (vec![false; self.entries.len()], false);
        for pattern in patterns {
            let parts = entries::clean(pattern.as_ref()).0;
            let parts: Vec<_> = parts.iter().map(|part| wildcard::matcher(&part.to_string_lossy())).collect();
            let (depth, mut is_there) = (parts.len(), false);
            for (entry, chosen) in self.entries.iter().zip(&mut chosen) {
                if parts.iter().zip(&entry.path).all(|(matches, name)| matches(&name.to_string_lossy())) {
                    let own_depth = entry.path.iter().count();
                    let leads_away = matches!(entry.kind, Kind::HardLink(_))
                        || (matches!(entry.kind, Kind::Symlink(_)) && own_depth <= depth);
                    (*chosen, follows_link, is_there) =
                        (true, follows_link || leads_away, is_there || leads_away || own_depth >= depth);
                }
            }
            if !is_there && depth > 0 && !wildcard::is_pattern(pattern) {
                return Err(pattern);
            }
        }
        let (mut parts, mut hash) = (Vec::<Part>::new(), blake3::Hasher::new());
        for (entry, _) in self.entries.iter().zip(chosen).filter(|(_, chosen)| *chosen || follows_link) {
            hash.update(entry.hash.as_bytes());
            match parts.last_mut() {
                Some(last) if last.range.end == entry.range.start => last.range.end = entry.range.end,
                _ => parts.push(Part { range: entry.range.clone(), ..self.tar.clone() }),
            }
        }
        Ok(Selection { parts, hash: hash.finalize().to_string() })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn picked(top: &Path, pattern: &str) -> Option<(String, String)> {
        let context = Context::read(pack_context(top, &Ignore::parse("*.log").unwrap()).unwrap()).unwrap();
        let Selection { parts, hash } = context.select(&[pattern.into()]).ok()?;
        let tar: Vec<_> = parts.iter().flat_map(|part| part.document().unwrap()).collect();
        let mut entries = Entries::new(&tar[..]);
        let names =
            std::iter::from_fn(|| entries.next_entry().unwrap()).map(|it| it.path.display().to_string());
        Some((names.collect::<Vec<_>>().join(" "), hash))
    }

    #[test]
    fn a_selection_has_what_is_named_and_depends_on_nothing_else() {
        let folder = tempfile::tempdir().unwrap();
        let top = folder.path();
        fs::create_dir(top.join("src")).unwrap();
        ["src/a.py", "src/b.txt", "x.log", "z"]
            .iter()
            .for_each(|name| fs::write(top.join(name), name).unwrap());
        std::os::unix::fs::symlink("src", top.join("link")).unwrap();
        let (names, before) = picked(top, "./src/*.py").unwrap();
        assert_eq!(names, "src src/a.py");
        assert_eq!(picked(top, "link/a.py").unwrap().0, "link src src/a.py src/b.txt z");
        assert_eq!(picked(top, "none*").unwrap().0, "");
        assert_eq!([picked(top, "x.log"), picked(top, "src/none")], [None, None]);

        fs::write(top.join("src/b.txt"), "other").unwrap();
        File::open(top.join("src/a.py")).unwrap().set_modified(std::time::UNIX_EPOCH).unwrap();
        assert_eq!(picked(top, "src/*.py").unwrap().1, before);
        fs::write(top.join("src/a.py"), "other").unwrap();
        assert_ne!(picked(top, "src/*.py").unwrap().1, before);
    }
}
