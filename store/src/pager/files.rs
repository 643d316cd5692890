//! The files that the pager presents, and what reading and writing each does.

use super::{ahead::Ahead, room::Room};
use crate::{Disk, Error, Image, Result, SLOT_BYTES, image::pages_of};
use bytes::Bytes;
use parking_lot::{Mutex, RwLock};
use rangemap::RangeSet;
use std::{
    collections::HashMap,
    io,
    ops::Range,
    path::PathBuf,
    sync::{
        Arc, Weak,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
};
use tokio::sync::{Semaphore, watch};

pub const ROOT: u64 = 1;
/// How many runs of one file are read ahead at once. They wait for as long as the store does, and the guest need not.
const DECODERS: usize = 4;

pub enum Content {
    Ram(Image),
    /// Writes past this many bytes fail.
    Disk(Arc<Disk>, u64),
    /// For a slot with no volume.
    Blank,
}

/// It is in the directory for as long as someone holds it.
pub struct PagedFile {
    pub inode: u64,
    pub size: u64,
    pub content: Content,
    /// Why the last read that failed did.
    pub read_error: watch::Sender<Option<String>>,
    /// Likewise for writes. It is kept apart, since it is no sign of a damaged snapshot.
    pub write_error: watch::Sender<Option<String>>,
    /// The pages that have been read, while that is wanted.
    pub recording: Mutex<Option<RangeSet<u64>>>,
    ahead: Mutex<Ahead>,
    decoders: Arc<Semaphore>,
    files: Arc<Files>,
}

impl Drop for PagedFile {
    fn drop(&mut self) {
        self.files.by_inode.write().remove(&self.inode);
    }
}

impl PagedFile {
    pub async fn read(&self, offset: u64, length: u32) -> Result<Bytes> {
        let length = self.size.saturating_sub(offset).min(length.into()) as usize;
        self.recording.lock().iter_mut().for_each(|pages| pages.insert(pages_of(offset, length)));
        self.read_ahead(pages_of(offset, length));
        let read = match &self.content {
            Content::Ram(image) => image.read_at(offset, length).await,
            Content::Disk(disk, _) => disk.read_at(offset, length).await,
            Content::Blank => Ok(vec![0; length].into()),
        };
        read.inspect_err(|error| drop(self.read_error.send_replace(Some(error.to_string()))))
    }

    fn read_ahead(&self, read: Range<u64>) {
        let Some(pages) = self.ahead.lock().after(read) else { return };
        let Ok(place) = self.decoders.clone().try_acquire_owned() else { return };
        let (wanted, image) = match &self.content {
            Content::Ram(image) => (vec![pages], image.clone()),
            Content::Disk(disk, _) => disk.unwritten(&pages),
            Content::Blank => return,
        };
        // A failure here would come again, with a reader to tell.
        tokio::spawn(async move { (image.decode_ahead(wanted).await, place).0 });
    }

    pub async fn write(&self, offset: u64, data: &[u8]) -> Result<()> {
        let disk = self.writable(offset, data.len() as u64)?;
        let written = async {
            let growth = disk.growth(offset, data.len());
            if growth > 0 {
                self.files.room.take(growth, disk.unsaved_bytes(), || self.files.most_unsaved())?;
            }
            disk.write_at(offset, data).await
        };
        written.await.inspect_err(|error| drop(self.write_error.send_replace(Some(error.to_string()))))
    }

    /// The disk, if these bytes of it may be changed.
    pub fn writable(&self, offset: u64, length: u64) -> Result<&Disk> {
        match &self.content {
            Content::Disk(disk, limit) if length <= limit.saturating_sub(offset) => Ok(disk),
            _ => Err(Error::from(io::Error::from(io::ErrorKind::ReadOnlyFilesystem))),
        }
    }
}

pub struct Files {
    room: Room,
    by_inode: RwLock<HashMap<u64, Weak<PagedFile>>>,
    created: AtomicU64,
    pub requests: AtomicU64,
}

impl Files {
    pub fn new(work: PathBuf) -> Arc<Files> {
        let (by_inode, created, requests) = Default::default();
        Arc::new(Files { room: Room::new(work), by_inode, created, requests })
    }

    fn most_unsaved(&self) -> u64 {
        // Dropping a file takes the lock, so none is dropped under it.
        let files: Vec<_> = self.by_inode.read().values().filter_map(Weak::upgrade).collect();
        let unsaved = |file: &Arc<PagedFile>| match &file.content {
            Content::Disk(disk, _) => disk.unsaved_bytes(),
            Content::Ram(_) | Content::Blank => 0,
        };
        files.iter().map(unsaved).max().unwrap_or(0)
    }

    pub fn create(self: &Arc<Self>, content: Content, size: u64) -> Arc<PagedFile> {
        let inode = ROOT + 1 + self.created.fetch_add(1, Relaxed);
        let (read_error, write_error, recording, ahead) = Default::default();
        let file = Arc::new(PagedFile {
            inode,
            size,
            content,
            read_error,
            write_error,
            recording,
            ahead,
            decoders: Semaphore::new(DECODERS).into(),
            files: self.clone(),
        });
        self.by_inode.write().insert(inode, Arc::downgrade(&file));
        file
    }

    pub fn blank(self: &Arc<Self>) -> Arc<PagedFile> {
        self.create(Content::Blank, SLOT_BYTES)
    }

    /// Every request starts here, and is counted.
    pub fn requested(&self, inode: u64) -> Option<Arc<PagedFile>> {
        self.requests.fetch_add(1, Relaxed);
        self.by_inode.read().get(&inode)?.upgrade()
    }
}
