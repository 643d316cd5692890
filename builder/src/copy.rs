//! `COPY` and `ADD`. One thread walks the source and another writes the disk, each inside its own root.

use crate::{
    disk::{self, Disk},
    tree::{self, Tree},
    unpack,
};
use anyhow::{Context, Result, anyhow, bail, ensure};
use coppice_guest_init::users::User;
use coppice_proto::{
    builder::Copy,
    entries::{self, Entries, Entry, Kind},
    wildcard,
};
use std::{
    collections::HashMap,
    ffi::{OsStr, OsString},
    fs::{self, File, Metadata},
    io::{self, BufReader, Read, Seek},
    os::unix::{ffi::OsStrExt, fs::MetadataExt},
    path::{Path, PathBuf},
    sync::mpsc::{SyncSender, sync_channel},
};

/// Linux's limit on an attribute, and on the list of a file's.
const MAX_ATTRIBUTE: usize = 64 << 10;

/// What the walk finds. Paths start at the destination.
enum Found {
    /// A directory that was named. Its contents follow.
    Top(Entry),
    /// A file that was named, and whether it was the only thing.
    Named(Entry, File, bool),
    Inside(Entry, Option<File>),
}

pub fn copy(disk: &mut Disk, source: &File, request: &Copy) -> Result<()> {
    let mut writer = Writer { tree: Tree::new(Some(disk)), request, owner: owner(&request.owner)? };
    std::thread::scope(|scope| {
        let (sender, found) = sync_channel(16);
        let walking = scope.spawn(move || {
            disk::enter(source).map_err(Into::into).and_then(|()| walk(&request.paths, &sender))
        });
        found.into_iter().try_for_each(|found| writer.take(found))?;
        writer.tree.finish();
        walking.join().map_err(|_| anyhow!("the walk panicked"))?
    })
}

/// A lone number is the group too, as in Docker.
fn owner(spec: &str) -> Result<Option<(u32, u32)>> {
    let spec = match spec.parse::<u32>() {
        Ok(id) => &format!("{id}:{id}"),
        Err(_) if spec.is_empty() => return Ok(None),
        Err(_) => spec,
    };
    let user = User::find(spec).map_err(|fault| anyhow!("--chown: {}", fault.message))?;
    Ok(Some((user.uid, user.gid)))
}

fn children(path: &Path) -> io::Result<Vec<OsString>> {
    let mut names =
        fs::read_dir(path)?.map(|child| Ok(child?.file_name())).collect::<io::Result<Vec<_>>>()?;
    names.sort();
    Ok(names)
}

/// A wildcard may match nothing, as in `COPY package-lock.json* .`
fn expand(pattern: &str) -> Result<Vec<PathBuf>> {
    let mut paths = vec![PathBuf::from("/")];
    for part in entries::clean(pattern.as_ref()).0.iter().map(OsStr::to_string_lossy) {
        let matches = wildcard::matcher(&part);
        let matching = |path: PathBuf| {
            let names = if wildcard::is_pattern(&part) {
                children(&path).unwrap_or_default()
            } else {
                vec![(*part).into()]
            };
            names
                .into_iter()
                .filter(|name| matches(&name.to_string_lossy()))
                .map(|name| path.join(name))
                .collect::<Vec<_>>()
        };
        paths = paths.into_iter().flat_map(matching).collect();
    }
    paths.retain(|path| path.exists());
    ensure!(!paths.is_empty() || wildcard::is_pattern(pattern), "the source has no {pattern:?}");
    Ok(paths)
}

fn describe(path: &Path, to: PathBuf, found: &Metadata) -> io::Result<Entry> {
    let kind = match found.file_type() {
        kind if kind.is_file() => Kind::File,
        kind if kind.is_dir() => Kind::Directory,
        kind if kind.is_symlink() => Kind::Symlink(fs::read_link(path)?),
        _ => Kind::Special(
            found.mode() & 0o170_000,
            rustix::fs::major(found.rdev()),
            rustix::fs::minor(found.rdev()),
        ),
    };
    let (mut names, mut attributes) = (Vec::with_capacity(MAX_ATTRIBUTE), Vec::new());
    rustix::fs::llistxattr(path, rustix::buffer::spare_capacity(&mut names))?;
    for name in names.split(|byte| *byte == 0).filter(|name| !name.is_empty()).map(OsStr::from_bytes) {
        let mut value = Vec::with_capacity(MAX_ATTRIBUTE);
        rustix::fs::lgetxattr(path, name, rustix::buffer::spare_capacity(&mut value))?;
        attributes.push((name.into(), value));
    }
    let (size, owner) = (if kind == Kind::File { found.len() } else { 0 }, (found.uid(), found.gid()));
    Ok(Entry {
        path: to,
        kind,
        size,
        mode: found.mode() & 0o7777,
        owner,
        modified: found.mtime(),
        attributes,
    })
}

fn walk(patterns: &[String], sender: &SyncSender<Found>) -> Result<()> {
    let send = |found| sender.send(found).map_err(|_| anyhow!("the writer has stopped"));
    let tops = patterns.iter().map(|pattern| expand(pattern)).collect::<Result<Vec<_>>>()?.concat();
    for top in &tops {
        // A link that is named is followed, and one inside a directory is not.
        let real = top.canonicalize()?;
        let entry = describe(&real, top.file_name().unwrap_or_default().into(), &real.metadata()?)?;
        match entry.kind {
            Kind::Directory => send(Found::Top(entry))?,
            Kind::File => {
                send(Found::Named(entry, File::open(&real)?, tops.len() == 1))?;
                continue;
            }
            _ => bail!("{top:?} is neither a file nor a directory"),
        }
        let (mut pending, mut linked) = (vec![PathBuf::new()], HashMap::new());
        while let Some(directory) = pending.pop() {
            for to in children(&real.join(&directory))?.into_iter().map(|name| directory.join(name)) {
                let (path, mut content) = (real.join(&to), None);
                let found = path.symlink_metadata()?;
                let mut entry = describe(&path, to.clone(), &found)?;
                if found.is_dir() {
                    pending.push(to);
                } else if let Some(first) = linked.get(&found.ino()) {
                    (entry.kind, entry.size) = (Kind::HardLink(PathBuf::clone(first)), 0);
                } else if found.is_file() {
                    linked.extend((found.nlink() > 1).then_some((found.ino(), to)));
                    content = Some(File::open(path)?);
                }
                send(Found::Inside(entry, content))?;
            }
        }
    }
    Ok(())
}

fn is_archive(mut file: &File) -> io::Result<bool> {
    let mut block = [0; entries::BLOCK as usize];
    let read = unpack::decompressed(BufReader::new(file))?.read_exact(&mut block);
    file.rewind().map(|()| read.is_ok() && entries::is_tar(&block))
}

struct Writer<'a> {
    tree: Tree<'a>,
    request: &'a Copy,
    owner: Option<(u32, u32)>,
}

impl Writer<'_> {
    fn take(&mut self, found: Found) -> Result<()> {
        let destination = Path::new(&self.request.destination);
        match found {
            Found::Top(_) if destination.is_dir() => Ok(()),
            Found::Top(entry) => {
                self.make(destination)?;
                self.place(Entry { path: destination.canonicalize()?, ..entry }, &mut io::empty())
            }
            Found::Named(entry, file, _) if self.request.extract && is_archive(&file)? => {
                self.make(destination)?;
                let mut entries = Entries::new(unpack::decompressed(BufReader::new(file))?);
                // Its `./` says nothing of the destination.
                while let Some(inner) = entries.next_entry().with_context(|| format!("{:?}", entry.path))? {
                    if inner.path != Path::new("") {
                        self.place(inner, &mut entries)?;
                    }
                }
                Ok(())
            }
            Found::Named(entry, mut file, alone) => {
                let is_new_name = alone && !self.request.destination.ends_with('/') && !destination.is_dir();
                let path = if is_new_name { destination.into() } else { destination.join(&entry.path) };
                self.make(&path.with_file_name(""))?;
                self.place(Entry { path, ..entry }, &mut file)
            }
            Found::Inside(entry, Some(mut file)) => self.place(entry, &mut file),
            Found::Inside(entry, None) => self.place(entry, &mut io::empty()),
        }
    }

    fn make(&self, directory: &Path) -> Result<()> {
        tree::make_directories(directory, self.owner.unwrap_or_default())
    }

    /// A relative path starts at the destination.
    fn place(&mut self, mut entry: Entry, content: &mut impl Read) -> Result<()> {
        let destination = Path::new(&self.request.destination);
        entry.path = destination.join(&entry.path);
        match (&mut entry.kind, entry.path.is_dir()) {
            // As with `/bin` and `/lib`, which are links in most images.
            (Kind::Directory, true) => entry.path = entry.path.canonicalize()?,
            (_, true) if !entry.path.is_symlink() => {
                bail!("{:?} is a directory, which a file cannot replace", entry.path)
            }
            (Kind::HardLink(target), _) => *target = destination.join(&target),
            _ => {}
        }
        (entry.owner, entry.mode) =
            (self.owner.unwrap_or(entry.owner), self.request.mode.unwrap_or(entry.mode));
        self.tree.place(&entry, content)
    }
}
