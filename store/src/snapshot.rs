//! A snapshot: two images and some opaque state. It is committed by writing its manifest last.

use crate::{
    Chunks, Error, Image, Overlay, PAGE, Result,
    map::{PageMap, digest},
};
use bytes::Bytes;
use coppice_proto::Id;
use parking_lot::Mutex;
use std::{fs::File, sync::Arc};

const MAGIC: &[u8; 8] = b"CPSNAP01";
const MANIFEST: usize = MAGIC.len() + 3 * 32;
/// How many captures of one machine may wait to be stored. Reads walk through them all.
const MAX_BACKLOG: usize = 16;

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Key {
    pub scope: Id,
    pub id: Id,
}

impl Key {
    fn manifest(&self) -> String {
        format!("{}/snapshots/{}", self.scope, self.id)
    }
}

pub struct Snapshot {
    pub key: Key,
    pub ram: Image,
    pub disk: Image,
    pub state: Bytes,
    chunks: Arc<Chunks>,
    /// Dropped once this snapshot is durable, so that no chain outlives the backlog.
    parent: Mutex<Option<Arc<Snapshot>>>,
    /// What it added to the store, once it is durable. Locked for as long as it is being stored.
    stored_bytes: Mutex<Option<u64>>,
}

impl Snapshot {
    pub fn open(chunks: &Arc<Chunks>, key: Key) -> Result<Snapshot> {
        let manifest =
            chunks.objects.get(&key.manifest())?.ok_or_else(|| Error::NoSnapshot(key.id.to_string()))?;
        let digests = manifest
            .split_at_checked(MANIFEST)
            .filter(|(body, checksum)| blake3::hash(body) == **checksum)
            .and_then(|(body, _)| body.strip_prefix(MAGIC))
            .ok_or_else(|| Error::Damaged(format!("manifest {} does not match its hash", key.manifest())))?;
        let image = |root| {
            Ok::<_, Error>(Image::stored(
                chunks,
                &key.scope,
                PageMap::load(chunks, &key.scope, &digest(root))?,
            ))
        };
        let (ram, disk, state) =
            (image(digests)?, image(&digests[32..])?, chunks.get(&key.scope, &digest(&digests[64..]))?);
        Ok(Snapshot {
            key,
            ram,
            disk,
            state,
            chunks: chunks.clone(),
            parent: None.into(),
            stored_bytes: Some(0).into(),
        })
    }

    /// A snapshot of a disk image alone, not yet stored.
    pub fn of_disk(chunks: &Arc<Chunks>, key: Key, file: File) -> Result<Snapshot> {
        let empty = || Image::stored(chunks, &key.scope, PageMap::default());
        let pages = 0..file.metadata()?.len() / PAGE as u64;
        let (ram, disk) = (empty(), empty().under(Overlay::new(file, [pages])));
        Ok(Snapshot {
            key,
            ram,
            disk,
            state: Bytes::new(),
            chunks: chunks.clone(),
            parent: None.into(),
            stored_bytes: None.into(),
        })
    }

    /// The next snapshot of a machine that was at this one. It is readable at once, and not yet stored.
    pub fn child(
        self: &Arc<Self>,
        key: Key,
        ram: Overlay,
        disk: &crate::Disk,
        state: Bytes,
    ) -> Result<Snapshot> {
        let (ram, disk, chunks) = (self.ram.under(ram), disk.seal()?, self.chunks.clone());
        Ok(Snapshot {
            key,
            ram,
            disk,
            state,
            chunks,
            parent: Some(self.clone()).into(),
            stored_bytes: None.into(),
        })
    }

    /// Stores it now if too many captures have piled up, whether the store is slow or was failing.
    pub fn limit_backlog(self: &Arc<Self>) -> Result<()> {
        let backlog = std::iter::successors(Some(self.clone()), |snapshot| snapshot.parent.lock().clone());
        if backlog.count() > MAX_BACKLOG { self.persist().map(drop) } else { Ok(()) }
    }

    /// Makes it durable, after all that it inherits, and returns the bytes that it added to the store.
    /// After a failure it stays readable, and can be tried again.
    pub fn persist(&self) -> Result<u64> {
        let mut stored_bytes = self.stored_bytes.lock();
        if let Some(bytes) = *stored_bytes {
            return Ok(bytes);
        }
        let parent = self.parent.lock().clone();
        parent.map(|parent| parent.persist()).transpose()?;

        let scope = &self.key.scope;
        let mut writer = self.chunks.writer(scope)?;
        let (ram, disk) = (self.ram.write_map(&mut writer)?, self.disk.write_map(&mut writer)?);
        let digests = [ram.save(&mut writer)?, disk.save(&mut writer)?, writer.put(&self.state)?];
        let bytes = writer.commit()?;
        let mut manifest = [MAGIC, digests.as_flattened()].concat();
        manifest.extend(blake3::hash(&manifest).as_bytes());
        self.chunks.objects.put(&self.key.manifest(), &manifest)?;

        self.ram.replace(Image::stored(&self.chunks, scope, ram));
        self.disk.replace(Image::stored(&self.chunks, scope, disk));
        *self.parent.lock() = None;
        Ok(*stored_bytes.insert(bytes))
    }
}
