//! Objects as files in a local directory.

use super::{Listed, Objects};
use crate::{Error, Result};
use bytes::Bytes;
use std::{
    fs::{self, File},
    io::{self, Read, Seek, SeekFrom, Write},
    ops::Range,
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
};

/// Holds objects while they are being written.
const PARTIAL: &str = ".partial";

#[derive(Clone)]
pub struct Directory {
    root: PathBuf,
}

fn failed(path: &Path) -> impl FnOnce(io::Error) -> Error {
    move |error| Error::Objects(format!("{}: {error}", path.display()))
}

impl Directory {
    pub fn open(root: PathBuf) -> Result<Directory> {
        create_durably(&root).map_err(failed(&root))?;
        Ok(Directory { root })
    }

    async fn off_thread<T: Send + 'static>(
        &self,
        name: &str,
        action: impl FnOnce(&Path, &Path) -> io::Result<T> + Send + 'static,
    ) -> Result<T> {
        let (root, path) = (self.root.clone(), self.root.join(name));
        tokio::task::spawn_blocking(move || action(&root, &path).map_err(failed(&path))).await?
    }
}

#[tonic::async_trait]
impl Objects for Directory {
    async fn put(&self, name: &str, bytes: Bytes) -> Result<()> {
        self.off_thread(name, move |root, path| {
            let folder = path.parent().unwrap_or(root);
            create_durably(folder)?;
            fs::create_dir_all(root.join(PARTIAL))?;
            let mut file = tempfile::NamedTempFile::new_in(root.join(PARTIAL))?;
            file.write_all(&bytes)?;
            file.as_file().sync_all()?;
            file.persist(path)?;
            File::open(folder)?.sync_all()
        })
        .await
    }

    /// Reads on the calling thread, so that a page fault is answered with no hand-over.
    async fn get(&self, name: &str, range: Option<Range<u64>>) -> Result<Option<Bytes>> {
        let (path, range) = (self.root.join(name), range.unwrap_or(0..u64::MAX));
        let read = || {
            let mut file = File::open(&path)?;
            let length = range.end.min(file.metadata()?.len()).saturating_sub(range.start);
            let mut bytes = Vec::with_capacity(length as usize);
            file.seek(SeekFrom::Start(range.start))?;
            file.take(length).read_to_end(&mut bytes)?;
            Ok(bytes.into())
        };
        absent_as_none(read()).map_err(failed(&path))
    }

    async fn list(&self, folder: &str) -> Result<Vec<Listed>> {
        let mut pending = vec![folder.to_owned()];
        self.off_thread(folder, move |root, _| {
            sweep_partial(root);
            let mut objects = Vec::new();
            while let Some(folder) = pending.pop() {
                for entry in absent_as_none(fs::read_dir(root.join(&folder)))?.into_iter().flatten() {
                    let name = format!("{folder}{}", entry?.file_name().to_string_lossy());
                    match absent_as_none(root.join(&name).metadata())? {
                        _ if name == PARTIAL || name == "lost+found" => {}
                        Some(it) if it.is_dir() => pending.push(name + "/"),
                        Some(it) => objects.push(Listed { name, size: it.len(), modified: it.mtime() }),
                        None => {}
                    }
                }
            }
            Ok(objects)
        })
        .await
    }

    /// Synced, or a power cut could bring back a manifest without the layers that were freed after it.
    async fn delete(&self, name: &str) -> Result<()> {
        self.off_thread(name, |root, path| match absent_as_none(fs::remove_file(path))? {
            Some(()) => File::open(path.parent().unwrap_or(root))?.sync_all(),
            None => Ok(()),
        })
        .await
    }

    fn is_remote(&self) -> bool {
        false
    }
}

/// Removes what killed writers left. No write takes an hour.
fn sweep_partial(root: &Path) {
    for entry in fs::read_dir(root.join(PARTIAL)).into_iter().flatten().flatten() {
        let age = entry.metadata().and_then(|it| it.modified()).ok().and_then(|time| time.elapsed().ok());
        if age.is_some_and(|age| age.as_secs() > 3600) {
            let _ = fs::remove_file(entry.path());
        }
    }
}

fn absent_as_none<T>(result: io::Result<T>) -> io::Result<Option<T>> {
    match result {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
        result => result.map(Some),
    }
}

fn create_durably(folder: &Path) -> io::Result<()> {
    let Some(parent) = folder.parent().filter(|_| !folder.is_dir()) else { return Ok(()) };
    create_durably(parent)?;
    fs::create_dir_all(folder)?;
    File::open(parent)?.sync_all()
}
