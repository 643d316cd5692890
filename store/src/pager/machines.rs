//! What the pager holds: the attached machines and the snapshots that are open.

use super::fuse::{Content, Files, PagedFile};
use crate::{Chunks, Disk, Error, Key, Overlay, Result, Snapshot};
use bytes::Bytes;
use coppice_proto::{Id, pager::Attachment};
use lru::LruCache;
use parking_lot::Mutex;
use std::{
    collections::HashMap,
    fs::File,
    io,
    num::NonZeroUsize,
    path::PathBuf,
    sync::{Arc, Weak},
};

/// Snapshots kept open with no machine on them, so that their pages stay in the kernel's cache.
const RECENT: NonZeroUsize = NonZeroUsize::new(256).unwrap();

/// An open snapshot. Clones share pages only through one inode, so it has one RAM file.
pub struct Open {
    pub snapshot: Arc<Snapshot>,
    ram: Mutex<Option<Arc<PagedFile>>>,
}

struct Machine {
    _source: Arc<Open>,
    /// What the next capture is a difference from.
    head: Arc<Snapshot>,
    disk: Arc<Disk>,
    files: [Arc<PagedFile>; 2],
}

pub struct Machines {
    pub files: Arc<Files>,
    chunks: Arc<Chunks>,
    work: PathBuf,
    mount: PathBuf,
    attached: Mutex<HashMap<Id, Machine>>,
    open: Mutex<HashMap<Key, Weak<Open>>>,
    recent: Mutex<LruCache<Key, Arc<Open>>>,
}

impl Machines {
    pub fn new(chunks: Chunks, work: PathBuf, mount: PathBuf) -> Machines {
        let (files, attached, open) = Default::default();
        Machines {
            files,
            chunks: chunks.into(),
            work,
            mount,
            attached,
            open,
            recent: LruCache::new(RECENT).into(),
        }
    }

    pub fn ids(&self) -> Vec<String> {
        self.attached.lock().keys().map(Id::to_string).collect()
    }

    pub fn open(&self, key: Key) -> Result<Arc<Open>> {
        let held = self.open.lock().get(&key).and_then(Weak::upgrade);
        let open = match held {
            Some(open) => open,
            None => self.register(Snapshot::open(&self.chunks, key.clone())?.into()),
        };
        self.recent.lock().put(key, open.clone());
        Ok(open)
    }

    /// If two callers open a snapshot at once, the first wins.
    fn register(&self, snapshot: Arc<Snapshot>) -> Arc<Open> {
        let mut all = self.open.lock();
        all.retain(|_, open| open.strong_count() > 0);
        let slot = all.entry(snapshot.key.clone()).or_default();
        let open = slot.upgrade().unwrap_or_else(|| Arc::new(Open { snapshot, ram: Mutex::default() }));
        *slot = Arc::downgrade(&open);
        open
    }

    pub fn import(&self, key: Key, image: File) -> Result<()> {
        match Snapshot::open(&self.chunks, key.clone()) {
            Err(Error::NoSnapshot(_) | Error::Damaged(_)) => {
                Snapshot::of_disk(&self.chunks, key, image)?.persist().map(drop)
            }
            opened => opened.map(drop),
        }
    }

    /// A machine that is attached already keeps its files.
    pub fn attach(&self, id: Id, key: Key, ram_bytes: u64, disk_bytes: u64) -> Result<Attachment> {
        let source = self.open(key)?;
        let head = source.snapshot.clone();
        let ram = {
            // A snapshot with RAM is always attached at one size. One without is booted at any.
            let mut ram = source.ram.lock();
            ram.take_if(|file| file.size != ram_bytes);
            ram.get_or_insert_with(|| self.files.create(Content::Ram(head.ram.clone()), ram_bytes)).clone()
        };
        let disk = Arc::new(Disk::new(head.disk.clone(), &self.work)?);
        let files = [ram, self.files.create(Content::Disk(disk.clone()), disk_bytes)];
        let mut attached = self.attached.lock();
        let machine = attached.entry(id).or_insert(Machine { _source: source, head, disk, files });
        let [ram_path, disk_path] = machine
            .files
            .each_ref()
            .map(|file| self.mount.join(file.inode.to_string()).display().to_string());
        Ok(Attachment { ram_path, disk_path, state: machine.head.state.clone() })
    }

    /// The snapshot can be opened for as long as the result is held, which must be until it is durable.
    pub fn capture(&self, id: &Id, key: Key, ram: Overlay, state: Bytes) -> Result<Arc<Open>> {
        let head = self.attached.lock().get(id).map(|machine| machine.head.clone());
        head.map(|head| head.limit_backlog()).transpose()?;
        let mut attached = self.attached.lock();
        let machine =
            attached.get_mut(id).ok_or_else(|| io::Error::other(format!("machine {id} is not attached")))?;
        machine.head = machine.head.child(key.clone(), ram, &machine.disk, state)?.into();
        let open = self.register(machine.head.clone());
        self.recent.lock().put(key, open.clone());
        Ok(open)
    }

    /// Returns why a read of its files failed, if one did.
    pub fn detach(&self, id: &Id) -> Option<String> {
        let machine = self.attached.lock().remove(id)?;
        machine.files.iter().find_map(|file| file.read_error.lock().take())
    }
}
