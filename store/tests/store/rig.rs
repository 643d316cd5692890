//! A store whose requests can be counted, held up and failed.

use crate::peers::Pagers;
use bytes::Bytes;
use coppice_proto::{Fault, api::Collection};
use coppice_store::{
    Contents, Disk, Error, Image, Key, Options, Result, Snapshot, Store,
    objects::{Directory, Listed, Objects},
};
use parking_lot::Mutex;
use std::{
    fs,
    io::Write,
    ops::Range,
    path::{Path, PathBuf},
    sync::Arc,
};
use tempfile::TempDir;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

pub const MIB: usize = 1 << 20;

pub fn key(scope: &str, id: impl ToString) -> Key {
    Key { scope: scope.parse().unwrap(), id: id.to_string().parse().unwrap() }
}

pub fn noise(seed: usize, length: usize) -> Vec<u8> {
    let mut bytes = vec![0; length];
    blake3::Hasher::new().update(&seed.to_le_bytes()).finalize_xof().fill(&mut bytes);
    bytes
}

pub struct Watched {
    directory: Directory,
    /// Each request so far, as `VERB NAME`.
    pub log: Mutex<Vec<String>>,
    /// After this many more puts and deletes, all fail.
    pub changes_left: Mutex<usize>,
    /// Requests that start like this wait at the barrier.
    barrier: Mutex<Option<(String, Arc<Semaphore>)>>,
}

impl Watched {
    async fn request(&self, verb: &str, name: &str) -> Result<()> {
        let request = format!("{verb} {name}");
        self.log.lock().push(request.clone());
        let barrier = self.barrier.lock().clone().filter(|(start, _)| request.starts_with(start));
        if let Some((_, barrier)) = barrier {
            drop(barrier.acquire().await);
        }
        let mut left = self.changes_left.lock();
        *left = left
            .checked_sub(matches!(verb, "put" | "delete").into())
            .ok_or(Error::Objects("cut off".into()))?;
        Ok(())
    }

    /// Until the result is dropped.
    pub fn hold(&self, start: &str) -> OwnedSemaphorePermit {
        let barrier = Arc::new(Semaphore::new(1));
        *self.barrier.lock() = Some((start.into(), barrier.clone()));
        self.log.lock().clear();
        barrier.try_acquire_owned().unwrap()
    }

    /// Later requests pass, and those that are held stay so.
    pub fn hold_no_more(&self) {
        *self.barrier.lock() = None;
    }

    pub fn count(&self, start: &str) -> usize {
        self.log.lock().iter().filter(|request| request.starts_with(start)).count()
    }

    pub async fn wait_for(&self, start: &str, count: usize) {
        while self.count(start) < count {
            tokio::time::sleep(std::time::Duration::from_millis(1)).await;
        }
    }
}

#[tonic::async_trait]
impl Objects for Watched {
    async fn put(&self, name: &str, bytes: Bytes) -> Result<()> {
        self.request("put", name).await?;
        self.directory.put(name, bytes).await
    }

    async fn get(&self, name: &str, range: Option<Range<u64>>) -> Result<Option<Bytes>> {
        self.request("get", name).await?;
        self.directory.get(name, range).await
    }

    /// It is held after it has looked, so that its answer can be out of date.
    async fn list(&self, folder: &str) -> Result<Vec<Listed>> {
        let listed = self.directory.list(folder).await;
        self.request("list", folder).await.and(listed)
    }

    async fn delete(&self, name: &str) -> Result<()> {
        self.request("delete", name).await?;
        self.directory.delete(name).await
    }

    fn is_remote(&self) -> bool {
        true
    }
}

pub struct Rig {
    pub store: Arc<Store>,
    pub objects: Arc<Watched>,
    pub root: Arc<TempDir>,
    pub work: TempDir,
}

impl Rig {
    pub fn new() -> Rig {
        Rig::at(tempfile::tempdir().unwrap().into(), |_| {})
    }

    pub fn at(root: Arc<TempDir>, change: impl FnOnce(&mut Options)) -> Rig {
        let (directory, work) = (Directory::open(root.path().into()).unwrap(), tempfile::tempdir().unwrap());
        let (log, barrier) = Default::default();
        let objects = Arc::new(Watched { directory, log, changes_left: usize::MAX.into(), barrier });
        let mut options = Options {
            cache_folder: work.path().join("cache"),
            cache_bytes: 1 << 30,
            encrypt: false,
            master_key: [7; 32],
        };
        change(&mut options);
        Rig { store: Store::open(objects.clone(), options).unwrap(), objects, root, work }
    }

    /// The same objects, as a process with an empty cache finds them.
    pub fn reopen(&self) -> Rig {
        Rig::at(self.root.clone(), |_| {})
    }

    pub fn copy_of(objects: &Path) -> Rig {
        let root = tempfile::tempdir().unwrap();
        assert!(
            std::process::Command::new("cp")
                .arg("-r")
                .arg(objects.join("."))
                .arg(root.path())
                .status()
                .unwrap()
                .success()
        );
        Rig::at(root.into(), |_| {})
    }

    pub fn unstored(&self, key: Key, content: &[u8]) -> Arc<Snapshot> {
        let mut file = tempfile::tempfile().unwrap();
        file.write_all(content).unwrap();
        self.store.import(key, file).unwrap()
    }

    /// Returns the bytes that it added.
    pub async fn import(&self, key: Key, content: &[u8]) -> u64 {
        self.unstored(key, content).persist().await.unwrap()
    }

    pub async fn image(&self, key: &Key) -> Result<Image> {
        Ok(self.store.snapshot(key).await?.contents.disk.clone())
    }

    pub async fn disk(&self, key: &Key) -> Disk {
        Disk::new(self.image(key).await.unwrap(), self.work.path()).unwrap()
    }

    pub fn capture(&self, key: Key, disk: &Disk) -> Arc<Snapshot> {
        self.store.capture(
            key.clone(),
            Contents::of_disk(&self.store, &key.scope, disk.seal().unwrap()),
            Vec::new(),
        )
    }

    /// Stores `to` as `from` with this range discarded.
    pub async fn derive(&self, from: &Key, to: Key, discarded: Range<usize>) {
        let disk = self.disk(from).await;
        disk.discard(discarded.start as u64, discarded.len() as u64).await.unwrap();
        self.capture(to, &disk).persist().await.unwrap();
    }

    pub async fn read(&self, key: &Key, length: usize) -> Result<Bytes> {
        self.image(key).await?.read_at(0, length).await
    }

    pub async fn assert_holds(&self, key: &Key, content: &[u8]) {
        assert!(self.read(key, content.len()).await.unwrap() == content, "{key:?} has other content");
    }

    pub async fn assert_clean(&self, scope: &str) {
        assert_eq!(self.store.verify(&scope.parse().unwrap(), Vec::new()).await.unwrap().problems, []);
    }

    /// With itself as the only peer.
    pub async fn try_collect(
        &self,
        forget: &[Key],
        expected: &[Key],
    ) -> std::result::Result<Collection, Fault> {
        let peers = Pagers::of(&[self], forget);
        Ok(self.store.collect(forget.into(), expected.into(), &peers).await?.0)
    }

    pub async fn collect(&self, forget: &[Key]) -> Collection {
        let done = self.try_collect(forget, &[]).await.unwrap();
        assert_eq!(done.problems, []);
        done
    }

    pub async fn stored(&self, scope: &str) -> usize {
        self.store.stats(&scope.parse().unwrap()).await.unwrap().stored_bytes as usize
    }

    /// The files in a folder of the store, largest first.
    pub fn files(&self, folder: &str) -> Vec<PathBuf> {
        let entries = fs::read_dir(self.root.path().join(folder)).into_iter().flatten();
        let mut paths: Vec<_> = entries.map(|entry| entry.unwrap().path()).collect();
        paths.sort_by_key(|path| std::cmp::Reverse(path.metadata().unwrap().len()));
        paths
    }
}

pub fn without(content: &[u8], discarded: Range<usize>) -> Vec<u8> {
    let mut content = content.to_vec();
    content[discarded].fill(0);
    content
}
