//! Immutable objects in a local directory.

use crate::{Error, Result};
use std::{
    fs::{self, File},
    io::{self, Write},
    os::unix::fs::FileExt,
    path::{Path, PathBuf},
};

pub struct Directory {
    root: PathBuf,
}

impl Directory {
    pub fn new(root: PathBuf) -> Directory {
        Directory { root }
    }

    fn at<T>(&self, name: &str, action: impl FnOnce(&Path) -> io::Result<T>) -> Result<T> {
        let path = self.root.join(name);
        action(&path).map_err(|source| Error::Object { path, source })
    }

    /// Durable on return, and whole or absent after a crash.
    pub fn put(&self, name: &str, bytes: &[u8]) -> Result<()> {
        self.at(name, |path| {
            let folder = path.parent().unwrap_or(&self.root);
            create_durably(folder)?;
            let mut file = tempfile::Builder::new().prefix(".").tempfile_in(folder)?;
            file.write_all(bytes)?;
            file.as_file().sync_all()?;
            file.persist(path)?;
            File::open(folder)?.sync_all()
        })
    }

    pub fn get(&self, name: &str) -> Result<Option<Vec<u8>>> {
        self.at(name, |path| absent_as_none(fs::read(path)))
    }

    /// `None` if the object is missing or too short.
    pub fn get_range(&self, name: &str, offset: u64, length: usize) -> Result<Option<Vec<u8>>> {
        let mut bytes = vec![0; length];
        let read = self.at(name, |path| {
            absent_as_none(File::open(path).and_then(|file| file.read_exact_at(&mut bytes, offset)))
        })?;
        Ok(read.map(|()| bytes))
    }

    /// The name and size of each object under `prefix`.
    pub fn list(&self, prefix: &str) -> Result<Vec<(String, u64)>> {
        self.at(prefix, |path| {
            let mut objects = Vec::new();
            for entry in absent_as_none(fs::read_dir(path))?.into_iter().flatten() {
                let entry = entry?;
                if let Some(name) = entry.file_name().to_str().filter(|name| !name.starts_with('.')) {
                    objects.push((format!("{prefix}/{name}"), entry.metadata()?.len()));
                }
            }
            Ok(objects)
        })
    }
}

fn absent_as_none<T>(result: io::Result<T>) -> io::Result<Option<T>> {
    match result {
        Err(error) if matches!(error.kind(), io::ErrorKind::NotFound | io::ErrorKind::UnexpectedEof) => {
            Ok(None)
        }
        result => result.map(Some),
    }
}

fn create_durably(folder: &Path) -> io::Result<()> {
    let Some(parent) = folder.parent().filter(|_| !folder.is_dir()) else { return Ok(()) };
    create_durably(parent)?;
    fs::create_dir_all(folder)?;
    File::open(parent)?.sync_all()
}
