//! The data directory: a server's state, and how local clients find that server.

use anyhow::{Context, Result, bail};
use coppice_images::Cache;
use std::{
    env,
    fs::{self, File, Permissions, TryLockError},
    io::Write,
    os::unix::fs::PermissionsExt,
    path::{Path, PathBuf},
    time::Duration,
};

const POLL: Duration = Duration::from_millis(50);
/// Each is there while its process serves: a server's, which holds its URL, and a node's.
pub const URL: &str = "url";
pub const READY: &str = "ready";

fn xdg(variable: &str, default: &str) -> Result<PathBuf> {
    let folder = env::var_os(variable)
        .map(PathBuf::from)
        .filter(|path| path.is_absolute())
        .or_else(|| Some(env::home_dir()?.join(default)));
    Ok(folder.with_context(|| format!("set HOME or {variable}"))?.join("coppice"))
}

pub fn cache_folder() -> Result<PathBuf> {
    xdg("XDG_CACHE_HOME", ".cache")
}

pub fn cache() -> Result<Cache> {
    cache_folder().map(Cache::at)
}

#[derive(Clone)]
pub struct DataDir(PathBuf);

impl DataDir {
    pub fn new(path: Option<PathBuf>) -> Result<DataDir> {
        Ok(DataDir(
            path.map_or_else(|| xdg("XDG_DATA_HOME", ".local/share"), |path| Ok(std::path::absolute(path)?))?,
        ))
    }

    pub fn path(&self) -> &Path {
        &self.0
    }

    pub fn join(&self, name: &str) -> PathBuf {
        self.0.join(name)
    }

    /// Only its owner may enter it: it holds keys, and sockets that ask for none.
    pub fn open_lock(&self, name: &str) -> Result<File> {
        // A directory that is in other use must not be made private, or have its folders swept.
        let is_foreign = |entry: fs::DirEntry| {
            entry.file_name() != "lost+found" && entry.path().extension().is_none_or(|end| end != "lock")
        };
        if self.0.read_dir().is_ok_and(|entries| entries.flatten().any(is_foreign))
            && !self.join("server.lock").exists()
        {
            bail!("{} holds other files; give Coppice a directory of its own", self.0.display());
        }
        let open = || {
            fs::create_dir_all(&self.0)?;
            fs::set_permissions(&self.0, Permissions::from_mode(0o700))?;
            File::create(self.join(name))
        };
        open().with_context(|| format!("cannot use the data directory {}", self.0.display()))
    }

    /// Makes the caller this directory's server for as long as it keeps the file. `None` if it has one.
    pub async fn claim(&self) -> Result<Option<File>> {
        let lock = self.open_lock("server.lock")?;
        // A client holds the lock for a moment to see whether a server does.
        for _ in 0..10 {
            match lock.try_lock() {
                Ok(()) => {
                    self.withdraw();
                    return Ok(Some(lock));
                }
                Err(TryLockError::WouldBlock) => tokio::time::sleep(POLL).await,
                Err(TryLockError::Error(error)) => return Err(error.into()),
            }
        }
        Ok(None)
    }

    /// Stops telling others that this directory's process serves.
    pub fn withdraw(&self) {
        for sign in [URL, READY] {
            let _ = fs::remove_file(self.join(sign));
        }
    }

    /// The URL of this directory's server, if it has one. Waits for one that is starting.
    pub async fn server(&self) -> Result<Option<String>> {
        for waited in 0.. {
            let is_held =
                File::open(self.join("server.lock")).is_ok_and(|lock| lock.try_lock_shared().is_err());
            if !is_held || self.join(READY).exists() {
                break;
            }
            if let Ok(url) = fs::read_to_string(self.join(URL)) {
                return Ok(Some(url));
            }
            if waited == 40 {
                crate::output::hint("waiting for the server to start");
            }
            tokio::time::sleep(POLL).await;
        }
        Ok(None)
    }

    pub fn key(&self) -> Result<String> {
        let key = fs::read_to_string(self.join("api-key"));
        Ok(key.context("this data directory has no key; set COPPICE_API_KEY")?.trim().into())
    }

    /// The file's content, which `make` supplies the first time.
    pub fn read_or_create(&self, name: &str, make: impl FnOnce() -> Result<String>) -> Result<String> {
        let path = self.join(name);
        if !path.exists() {
            self.write(name, &make()?)?;
        }
        fs::read_to_string(&path).with_context(|| format!("cannot read {}", path.display()))
    }

    /// Durably, whole or not at all, and for the owner alone.
    pub fn write(&self, name: &str, content: &str) -> Result<()> {
        let path = self.join(name);
        let write = || {
            let mut file = tempfile::NamedTempFile::new_in(&self.0)?;
            file.write_all(content.as_bytes())?;
            file.as_file().sync_all()?;
            file.persist(&path)?;
            File::open(&self.0)?.sync_all()
        };
        write().with_context(|| format!("cannot write {}", path.display()))
    }
}
