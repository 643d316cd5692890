//! A snapshot: some images and some opaque state. It is committed by writing its manifest last.

use crate::{
    Image, Overlay, PAGE, Result, Store, data_pages,
    map::{Kind, PageMap},
    writer::Writer,
};
use bytes::Bytes;
use coppice_proto::{
    BOOTED_PREFIX, Id, PUBLIC_SCOPE,
    store::{Manifest, Pages, Startup},
};
use futures_util::{
    FutureExt,
    future::{BoxFuture, try_join},
};
use parking_lot::Mutex;
use prost::Message;
use std::{
    fs::File,
    sync::{
        Arc, OnceLock, Weak,
        atomic::{AtomicBool, Ordering::SeqCst},
    },
};

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Key {
    pub scope: Id,
    pub id: Id,
}

impl Key {
    /// Booted and public snapshots can be made again, so they stay only while something wants them.
    pub(crate) fn is_kept(&self, keep: &[String]) -> bool {
        !self.is_cache() || keep.iter().any(|start| self.id.starts_with(start))
    }

    pub(crate) fn is_cache(&self) -> bool {
        *self.scope == *PUBLIC_SCOPE || self.id.starts_with(BOOTED_PREFIX)
    }
}

#[derive(Clone)]
pub struct Contents {
    pub ram: Image,
    pub disk: Image,
    pub volumes: Vec<Image>,
    pub state: Bytes,
    pub startup: Option<Startup>,
    /// Ids in the public scope.
    pub needs: Vec<String>,
}

impl Contents {
    pub fn of_disk(store: &Arc<Store>, scope: &Id, disk: Image) -> Contents {
        let (volumes, state, startup, needs) = Default::default();
        Contents { ram: Image::zeros(store, scope), disk, volumes, state, startup, needs }
    }

    fn images(&self) -> impl Iterator<Item = (&Image, Kind)> {
        let disks = [&self.disk].into_iter().chain(&self.volumes);
        [(&self.ram, Kind::Ram)].into_iter().chain(disks.map(|disk| (disk, Kind::Disk)))
    }
}

pub struct Snapshot {
    pub key: Key,
    pub contents: Contents,
    store: Arc<Store>,
    /// What is stored before it. Dropped once it is durable, so that no chain outlives the backlog.
    after: Mutex<Vec<Arc<Snapshot>>>,
    /// What it added to the store, once it is durable. Locked for as long as it is being stored.
    stored_bytes: tokio::sync::Mutex<Option<u64>>,
    /// Its pages are stored, since later snapshots inherit them, and its manifest is not.
    forgotten: AtomicBool,
    writing_manifest: tokio::sync::Mutex<()>,
    /// The hash of its manifest, once it has had one.
    manifest: OnceLock<blake3::Hash>,
    /// It was opened during a collection, perhaps too late to keep its manifest.
    doubted: AtomicBool,
}

fn hash(manifest: &Manifest) -> blake3::Hash {
    blake3::hash(&manifest.encode_to_vec())
}

impl Store {
    fn assemble(
        self: &Arc<Self>,
        key: Key,
        contents: Contents,
        after: Vec<Arc<Snapshot>>,
        stored: Option<u64>,
    ) -> Arc<Snapshot> {
        let (forgotten, writing_manifest, manifest) = Default::default();
        let doubted = (key.is_cache() && self.index.lock().is_collecting()).into();
        let (store, after, stored_bytes) = (self.clone(), after.into(), stored.into());
        Arc::new(Snapshot {
            key,
            contents,
            store,
            after,
            stored_bytes,
            forgotten,
            writing_manifest,
            manifest,
            doubted,
        })
    }

    pub(crate) fn held(&self, key: &Key) -> Option<Arc<Snapshot>> {
        self.open.lock().get(key).and_then(Weak::upgrade)
    }

    /// The one that someone holds, or else the stored one.
    pub async fn snapshot(self: &Arc<Self>, key: &Key) -> Result<Arc<Snapshot>> {
        self.find(key, false).await
    }

    /// For a volume, whose manifest another node may have replaced: the stored version, unless one
    /// that was captured here is not yet durable.
    pub async fn latest(self: &Arc<Self>, key: &Key) -> Result<Arc<Snapshot>> {
        self.find(key, !key.is_cache()).await
    }

    async fn find(self: &Arc<Self>, key: &Key, afresh: bool) -> Result<Arc<Snapshot>> {
        loop {
            let (inquiries, held) = (self.inquiries.load(SeqCst), self.held(key));
            let is_current = |it: &&Arc<Snapshot>| !it.has_manifest() || !(afresh || it.doubted.load(SeqCst));
            if let Some(snapshot) = held.as_ref().filter(is_current) {
                return Ok(snapshot.clone());
            }
            let was_collecting = self.index.lock().is_collecting();
            let manifest = self.read_manifest(key).await?;
            // Clones share memory only through one snapshot, so one that has not changed is kept.
            let same = held.clone().filter(|it| it.manifest.get() == Some(&hash(&manifest)));
            let snapshot = same.unwrap_or_else(|| self.of_manifest(key, manifest));
            let mut open = self.open.lock();
            let now = open.get(key).filter(|it| it.strong_count() > 0).map(Weak::as_ptr);
            if self.inquiries.load(SeqCst) == inquiries && now == held.as_ref().map(Arc::as_ptr) {
                snapshot.doubted.fetch_and(was_collecting || self.index.lock().is_collecting(), SeqCst);
                open.retain(|_, snapshot| snapshot.strong_count() > 0);
                open.insert(key.clone(), Arc::downgrade(&snapshot));
                return Ok(snapshot);
            }
        }
    }

    fn of_manifest(self: &Arc<Self>, key: &Key, manifest: Manifest) -> Arc<Snapshot> {
        let (hash, Manifest { ram, disks, state, startup, needs }) = (hash(&manifest), manifest);
        let image = |root| Image::stored(self, &key.scope, root);
        let mut disks = disks.into_iter();
        let (ram, disk) = (image(ram), image(disks.next().unwrap_or_default()));
        let contents = Contents { ram, disk, volumes: disks.map(image).collect(), state, startup, needs };
        let snapshot = self.assemble(key.clone(), contents, Vec::new(), Some(0));
        snapshot.manifest.get_or_init(|| hash);
        snapshot
    }

    /// Makes a snapshot that is readable at once, and not yet stored. It takes the place of any with its key.
    pub fn capture(
        self: &Arc<Self>,
        key: Key,
        contents: Contents,
        mut after: Vec<Arc<Snapshot>>,
    ) -> Arc<Snapshot> {
        let mut open = self.open.lock();
        open.retain(|_, snapshot| snapshot.strong_count() > 0);
        after.extend(open.get(&key).and_then(Weak::upgrade));
        let snapshot = self.assemble(key.clone(), contents, after, None);
        open.insert(key, Arc::downgrade(&snapshot));
        snapshot
    }

    /// A snapshot of a disk image alone, not yet stored.
    pub fn import(self: &Arc<Self>, key: Key, file: File) -> Result<Arc<Snapshot>> {
        let pages = data_pages(&file, file.metadata()?.len() / PAGE as u64)?;
        // The file is not the pager's, and takes none of its room.
        let disk = Image::zeros(self, &key.scope).under_counted(Overlay::new(file, pages), 0);
        Ok(self.capture(key.clone(), Contents::of_disk(self, &key.scope, disk), Vec::new()))
    }

    /// Sees that no manifest is written for it from here. Those who hold it can go on reading it.
    pub(crate) async fn forget(&self, key: &Key) {
        // A volume's earlier versions, which the latest waits for, have the same key.
        let earlier = |later: &Arc<Snapshot>| later.after.lock().iter().find(|it| it.key == *key).cloned();
        for snapshot in std::iter::successors(self.held(key), earlier).collect::<Vec<_>>() {
            snapshot.forget();
            drop(snapshot.writing_manifest.lock().await);
        }
    }
}

impl Snapshot {
    pub(crate) fn forget(&self) {
        self.forgotten.store(true, SeqCst);
    }

    /// For one that cannot be stored, and must not keep others waiting for room.
    pub(crate) fn give_up(&self) {
        self.contents.images().for_each(|(image, _)| image.stop_counting());
    }

    pub(crate) fn is_forgotten(&self) -> bool {
        self.forgotten.load(SeqCst)
    }

    /// Whether it has had one. That may since have been deleted or replaced.
    pub(crate) fn has_manifest(&self) -> bool {
        self.manifest.get().is_some()
    }

    /// Brings its start-up pages into the cache.
    pub async fn fetch_ahead(&self) -> Result<()> {
        let Some(startup) = self.contents.startup.as_ref().filter(|_| self.store.objects.is_remote()) else {
            return Ok(());
        };
        let fetch = async |image: &Image, pages: &[Pages]| {
            let runs: Vec<_> = pages.iter().map(|run| run.start..run.end).collect();
            self.store.fetch_ahead(&self.key.scope, &image.chunks_of(runs.into_iter()).await?).await
        };
        let ram = [&startup.ram[..], &startup.written].concat();
        try_join(fetch(&self.contents.ram, &ram), fetch(&self.contents.disk, &startup.disk)).await.map(drop)
    }

    /// Makes it durable, after all that it inherits, and returns the bytes that it added to the store.
    /// That goes on if the caller stops waiting. After a failure it stays readable, and can be tried again.
    pub fn persist(self: &Arc<Self>) -> BoxFuture<'static, Result<u64>> {
        let snapshot = self.clone();
        let task = tokio::spawn(async move {
            let mut stored_bytes = snapshot.stored_bytes.lock().await;
            if let Some(bytes) = *stored_bytes {
                return Ok(bytes);
            }
            let after = snapshot.after.lock().clone();
            for earlier in after {
                earlier.persist().await?;
            }
            snapshot.store.load_index(&snapshot.key.scope).await;
            let _turn = snapshot.store.writers.acquire().await;
            // Hashing and compressing must not hold up the threads that answer page faults.
            let (runtime, own) = (tokio::runtime::Handle::current(), snapshot.clone());
            let bytes = tokio::task::spawn_blocking(move || runtime.block_on(own.write())).await??;
            snapshot.after.lock().clear();
            Ok(*stored_bytes.insert(bytes))
        });
        async { task.await? }.boxed()
    }

    async fn write(&self) -> Result<u64> {
        let mut writer = Writer::new(&self.store, &self.key.scope, self.store.encrypts(&self.key.scope));
        let mut drafts = Vec::new();
        for (image, kind) in self.contents.images() {
            drafts.push(image.write(kind, &mut writer).await?);
        }
        writer.commit().await?;
        let maps: Vec<Arc<PageMap>> = drafts.into_iter().map(|draft| draft.finish(&writer)).collect();
        let mut roots = maps.iter().map(|map| map.root.bytes.clone());
        let Contents { state, startup, needs, .. } = self.contents.clone();
        let manifest =
            Manifest { ram: roots.next().unwrap_or_default(), disks: roots.collect(), state, startup, needs };

        let _writing = self.writing_manifest.lock().await;
        let mut size = 0;
        if !self.is_forgotten() {
            size = self.store.write_manifest(&self.key, &manifest).await?;
            self.manifest.get_or_init(|| hash(&manifest));
        }
        self.contents.images().zip(maps).for_each(|((image, _), map)| image.stored_as(map));
        Ok(writer.stored_bytes + size)
    }
}
