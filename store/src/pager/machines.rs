//! What the pager holds: the attached machines, and the snapshots that it keeps open.

use super::{
    files::{Content, Files, PagedFile},
    machine::{Capture, Machine, Volume},
};
use crate::{Contents, Disk, Error, Image, Key, Result, SLOT_BYTES, Snapshot, Store};
use coppice_proto::{Id, pager::Attachment, store::Pages};
use lru::LruCache;
use parking_lot::Mutex;
use rangemap::RangeSet;
use std::{
    collections::HashMap,
    fs::File,
    io,
    num::NonZeroUsize,
    path::PathBuf,
    sync::{Arc, Weak},
    time::Duration,
};
use tokio::sync::watch;
use tokio_util::task::TaskTracker;

/// Snapshots kept open with no machine on them, so that their pages stay in the kernel's cache.
const RECENT: NonZeroUsize = NonZeroUsize::new(256).unwrap();
/// How many captures of one machine may wait to be stored. Reads walk through them all.
const MAX_BACKLOG: usize = 16;
const STORE_RETRY: Duration = Duration::from_secs(5);

/// A snapshot, and its RAM file once it has one.
type Kept = (Arc<Snapshot>, Option<Arc<PagedFile>>);

pub struct Attach {
    pub snapshot: Key,
    pub ram_bytes: u64,
    pub disk_bytes: u64,
    pub blank_ram: bool,
    pub volumes: Vec<Slot>,
    pub record: bool,
}

pub struct Slot {
    pub source: Key,
    pub bytes: u64,
    pub write_back: Option<Key>,
}

pub struct Machines {
    pub store: Arc<Store>,
    pub files: Arc<Files>,
    pub storing: TaskTracker,
    work: PathBuf,
    mount: PathBuf,
    blank: Arc<PagedFile>,
    attached: Mutex<HashMap<Id, Machine>>,
    /// Clones share pages only through one inode, so a snapshot has one RAM file.
    ram_files: Mutex<HashMap<Key, Weak<PagedFile>>>,
    recent: Mutex<LruCache<Key, Kept>>,
}

impl Machines {
    pub fn new(store: Arc<Store>, work: PathBuf, mount: PathBuf) -> Machines {
        let (files, (storing, attached, ram_files)) = (Files::new(work.clone()), Default::default());
        let (blank, recent) = (files.blank(), LruCache::new(RECENT).into());
        Machines { store, files, storing, work, mount, blank, attached, ram_files, recent }
    }

    pub fn ids(&self) -> Vec<String> {
        self.attached.lock().keys().map(Id::to_string).collect()
    }

    fn with<T>(&self, id: &Id, action: impl FnOnce(&mut Machine) -> Result<T>) -> Result<T> {
        action(
            self.attached
                .lock()
                .get_mut(id)
                .ok_or_else(|| io::Error::other(format!("machine {id} is not attached")))?,
        )
    }

    pub async fn open(&self, key: &Key) -> Result<Arc<Snapshot>> {
        let snapshot = self.store.snapshot(key).await?;
        let mut recent = self.recent.lock();
        if recent.get(key).is_none_or(|(kept, _)| !Arc::ptr_eq(kept, &snapshot)) {
            recent.put(key.clone(), (snapshot.clone(), None));
        }
        Ok(snapshot)
    }

    pub async fn import(&self, key: Key, image: File) -> Result<()> {
        let snapshot = match self.store.snapshot(&key).await {
            Err(Error::NoSnapshot(_) | Error::Damaged { .. }) => self.store.import(key, image)?,
            opened => opened?,
        };
        snapshot.persist().await.map(drop)
    }

    /// A machine that is attached already keeps its files.
    pub async fn attach(&self, id: Id, request: Attach) -> Result<Attachment> {
        let head = self.open(&request.snapshot).await?;
        let (mut volumes, mut volume_files) = (Vec::new(), Vec::new());
        for (index, slot) in request.volumes.into_iter().enumerate() {
            let image = match head.contents.volumes.get(index) {
                Some(image) => image.clone(),
                None => self.store.latest(&slot.source).await?.contents.disk.clone(),
            };
            let disk = Arc::new(Disk::new(image, &self.work)?);
            volume_files
                .push(self.files.create(Content::Disk(disk.clone(), slot.bytes.min(SLOT_BYTES)), SLOT_BYTES));
            volumes.push(Volume { disk, write_back: slot.write_back });
        }
        let (ram, startup) = match request.blank_ram {
            true => (Image::zeros(&self.store, &head.key.scope), None),
            false => (head.contents.ram.clone(), head.contents.startup.clone()),
        };
        // The kernel would answer a recording's reads from what its siblings have cached.
        let (ram_file, is_first_use) = if request.blank_ram || request.record || request.ram_bytes == 0 {
            (self.files.create(Content::Ram(ram.clone()), request.ram_bytes), false)
        } else {
            self.shared_ram(&head, request.ram_bytes)
        };
        let disk = Arc::new(Disk::new(head.contents.disk.clone(), &self.work)?);
        let disk_file =
            self.files.create(Content::Disk(disk.clone(), request.disk_bytes), request.disk_bytes);
        for file in [&ram_file, &disk_file] {
            *file.recording.lock() = request.record.then(Default::default);
        }

        let (state, files) =
            (head.contents.state.clone(), [vec![ram_file, disk_file], volume_files].concat());
        let likely = startup.iter().flat_map(|it| [&it.ram, &it.written]).flatten();
        let likely: RangeSet<_> =
            likely.map(|run| run.start..run.end).filter(|run| !run.is_empty()).collect();
        let mut attached = self.attached.lock();
        let files = &attached.entry(id).or_insert(Machine { head, ram, startup, disk, volumes, files }).files;
        let path = |file: &Arc<PagedFile>| self.mount.join(file.inode.to_string()).display().to_string();
        Ok(Attachment {
            ram_path: path(&files[0]),
            disk_path: path(&files[1]),
            volume_paths: files[2..].iter().map(path).collect(),
            blank_path: path(&self.blank),
            state,
            startup: likely.into_iter().map(|run| Pages { start: run.start, end: run.end }).collect(),
            is_first_use,
        })
    }

    /// The first to use a snapshot also has its start-up pages fetched, while the VMM starts, and is told that it is.
    fn shared_ram(&self, snapshot: &Arc<Snapshot>, bytes: u64) -> (Arc<PagedFile>, bool) {
        let mut files = self.ram_files.lock();
        let is_its = |file: &Arc<PagedFile>| {
            file.size == bytes
                && matches!(&file.content, Content::Ram(image) if image.is(&snapshot.contents.ram))
        };
        let known = files.get(&snapshot.key).and_then(Weak::upgrade).filter(is_its);
        let file = known.clone().unwrap_or_else(|| {
            let (file, snapshot) =
                (self.files.create(Content::Ram(snapshot.contents.ram.clone()), bytes), snapshot.clone());
            files.retain(|_, file| file.strong_count() > 0);
            files.insert(snapshot.key.clone(), Arc::downgrade(&file));
            // A failure here would come again, with a reader to tell.
            tokio::spawn(async move { snapshot.fetch_ahead().await });
            file
        });
        self.recent.lock().put(snapshot.key.clone(), (snapshot.clone(), Some(file.clone())));
        (file, known.is_none())
    }

    /// Waits for earlier captures to be stored if too many have piled up, or they fill their share of the cache.
    pub async fn admit(&self, id: &Id) -> Result<()> {
        let (head, backlog, bytes) = self.with(id, |machine| {
            let backlog = machine.disks().map(|disk| disk.backlog()).chain([machine.ram.backlog()]).max();
            Ok((machine.head.clone(), backlog, machine.disks().map(|disk| disk.written_bytes()).sum()))
        })?;
        if backlog >= Some(MAX_BACKLOG) {
            head.persist().await?;
        }
        // How much RAM it has written is not known until the guest is stopped.
        self.store.cache.admit(bytes).await;
        Ok(())
    }

    /// With no `capture`, it takes only the volumes that are written back.
    pub fn capture(&self, id: &Id, capture: Option<Capture>) -> Result<()> {
        let made = self.with(id, |machine| match capture {
            Some(capture) => machine.capture(&self.store, capture),
            None => Ok(machine.capture_volumes(&self.store, true)?.1),
        })?;
        for snapshot in made {
            self.recent.lock().put(snapshot.key.clone(), (snapshot.clone(), None));
            let storing = self.storing.clone();
            self.storing.spawn(async move {
                while let Err(error) = snapshot.persist().await {
                    tracing::error!("cannot store snapshot {}: {error}", snapshot.key.id);
                    if storing.is_closed()
                        || snapshot.is_forgotten()
                        || matches!(error, Error::Damaged { .. })
                    {
                        return snapshot.give_up();
                    }
                    tokio::time::sleep(STORE_RETRY).await;
                }
            });
        }
        Ok(())
    }

    pub async fn save_recording(&self, id: &Id, key: Key) -> Result<()> {
        let (head, startup) = self.with(id, |machine| Ok((machine.head.clone(), machine.recorded())))?;
        let contents = Contents { startup: Some(startup), ..head.contents.clone() };
        self.store.capture(key, contents, vec![head]).persist().await.map(drop)
    }

    /// Returns why a read or write of its disks failed, once one has. `None` if it is detached first.
    pub async fn await_read_error(&self, id: &Id) -> Option<String> {
        let watch = |machine: &mut Machine| {
            let errors = machine.files[1..].iter().flat_map(|file| [&file.read_error, &file.write_error]);
            Ok(errors.map(watch::Sender::subscribe).collect())
        };
        let errors: Vec<watch::Receiver<_>> = self.with(id, watch).ok()?;
        let failures = errors
            .into_iter()
            .map(|mut error| Box::pin(async move { error.wait_for(Option::is_some).await.ok()?.clone() }));
        futures_util::future::select_all(failures).await.0
    }

    /// Returns why a read of its files failed, if one did.
    pub fn detach(&self, id: &Id) -> Option<String> {
        let machine = self.attached.lock().remove(id)?;
        // Its siblings may have failed for the same cause, and one that starts later must not be blamed on it.
        self.ram_files
            .lock()
            .retain(|_, file| file.upgrade().is_some_and(|file| file.read_error.borrow().is_none()));
        machine.files.iter().find_map(|file| file.read_error.borrow().clone())
    }

    pub async fn begin_collection(&self, collection: u64, forget: &[Key], keep: &[String]) {
        let let_go = || {
            let mut recent = self.recent.lock();
            let unwanted = recent.iter().filter(|(key, (snapshot, _))| {
                // It may be a version of a volume that another node has replaced, and it has no RAM to share.
                let is_disk =
                    snapshot.has_manifest() && snapshot.contents.state.is_empty() && !key.is_cache();
                is_disk || snapshot.is_forgotten() || !key.is_kept(keep)
            });
            for key in unwanted.map(|(key, _)| key.clone()).collect::<Vec<_>>() {
                recent.pop(&key);
            }
        };
        self.store.begin_collection(collection, forget, let_go).await
    }
}
