//! Chunks by hash: where each one is, a cache of recent ones, and writing new ones into layers.

use crate::{Error, Result, directory::Directory, layer};
use bytes::Bytes;
use coppice_proto::PUBLIC_SCOPE;
use lru::LruCache;
use parking_lot::{Mutex, RwLock};
use std::{
    collections::{HashMap, HashSet},
    path::PathBuf,
    sync::Arc,
};

const LAYER_SIZE: usize = 8 << 20;
const CACHE_SIZE: usize = 32 << 20;
/// No chunk is larger, so a damaged table cannot ask for more.
const MAX_CHUNK: usize = 64 << 20;
const ZSTD_LEVEL: i32 = 1;

pub type Digest = [u8; 32];

/// Keyed by scope, so that teams share no chunk and learn nothing from deduplication.
fn key_of(scope: &str) -> [u8; 32] {
    blake3::derive_key("coppice chunk name v1", scope.as_bytes())
}

struct Layer {
    name: String,
    key: [u8; 32],
}

pub struct Chunks {
    pub(crate) objects: Directory,
    index: RwLock<HashMap<Digest, (Arc<Layer>, layer::Entry)>>,
    /// Chunks that failed to read back. A writer stores them again.
    damaged: Mutex<HashSet<Digest>>,
    /// The layers in the index, by scope.
    indexed: Mutex<HashMap<String, HashSet<String>>>,
    /// The chunks and their total size.
    cache: Mutex<(LruCache<Digest, Bytes>, usize)>,
}

impl Chunks {
    pub fn in_directory(root: PathBuf) -> Chunks {
        let cache = Mutex::new((LruCache::unbounded(), 0));
        Chunks {
            objects: Directory::new(root),
            index: RwLock::default(),
            damaged: Mutex::default(),
            indexed: Mutex::default(),
            cache,
        }
    }

    /// A verified chunk of `scope` or of the public scope.
    pub(crate) fn get(&self, scope: &str, digest: &Digest) -> Result<Bytes> {
        if let Some(chunk) = self.cache.lock().0.get(digest) {
            return Ok(chunk.clone());
        }
        let chunk = self.fetch(scope, digest)?;
        let (cache, size) = &mut *self.cache.lock();
        *size += chunk.len();
        *size -= cache.put(*digest, chunk.clone()).map_or(0, |twin| twin.len());
        while let Some((_, oldest)) = (*size > CACHE_SIZE).then(|| cache.pop_lru()).flatten() {
            *size -= oldest.len();
        }
        Ok(chunk)
    }

    fn fetch(&self, scope: &str, digest: &Digest) -> Result<Bytes> {
        if !self.has(digest) {
            self.index_new_layers(scope)?;
            self.index_new_layers(PUBLIC_SCOPE)?;
        }
        let found = self.index.read().get(digest).cloned();
        let (layer, entry) =
            found.ok_or_else(|| Error::Damaged(format!("no layer holds chunk {}", hex::encode(digest))))?;
        let damaged = |how| {
            self.damaged.lock().insert(*digest);
            Error::Damaged(format!("chunk {} in layer {} {how}", hex::encode(digest), layer.name))
        };
        let stored = self.objects.get_range(&layer.name, entry.offset, entry.stored_length as usize)?;
        zstd::bulk::decompress(
            &stored.ok_or_else(|| damaged("is missing"))?,
            MAX_CHUNK.min(entry.length as usize),
        )
        .ok()
        .filter(|chunk| blake3::keyed_hash(&layer.key, chunk) == *digest)
        .map(Bytes::from)
        .ok_or_else(|| damaged("does not match its hash"))
    }

    fn has(&self, digest: &Digest) -> bool {
        self.index.read().contains_key(digest)
    }

    fn index_new_layers(&self, scope: &str) -> Result<()> {
        let mut indexed = self.indexed.lock();
        let known = indexed.entry(scope.into()).or_default();
        for (name, size) in self.objects.list(&format!("{scope}/layers"))? {
            if !known.contains(&name) {
                match layer::read_table(&self.objects, &name, size) {
                    Ok(entries) => self.index_layer(known, scope, name, entries),
                    // Snapshots that do not need it must still open.
                    Err(error @ Error::Damaged(_)) => tracing::warn!("{error}"),
                    Err(error) => return Err(error),
                }
            }
        }
        Ok(())
    }

    fn index_layer(
        &self,
        known: &mut HashSet<String>,
        scope: &str,
        name: String,
        entries: Vec<layer::Entry>,
    ) {
        known.insert(name.clone());
        let layer = Arc::new(Layer { name, key: key_of(scope) });
        self.index.write().extend(entries.into_iter().map(|entry| (entry.digest, (layer.clone(), entry))));
    }

    pub(crate) fn writer<'a>(&'a self, scope: &'a str) -> Result<Writer<'a>> {
        if !self.indexed.lock().contains_key(scope) {
            self.index_new_layers(scope)?;
        }
        let compressor = zstd::bulk::Compressor::new(ZSTD_LEVEL)?;
        let (layer, in_layer) = Default::default();
        Ok(Writer { chunks: self, scope, key: key_of(scope), compressor, layer, in_layer, stored_bytes: 0 })
    }
}

/// Packs new chunks into layers. A chunk enters the index only when its layer is durable, so no
/// snapshot is ever deduplicated against data that could still be lost.
pub struct Writer<'a> {
    pub chunks: &'a Chunks,
    pub scope: &'a str,
    key: [u8; 32],
    compressor: zstd::bulk::Compressor<'static>,
    layer: layer::Builder,
    in_layer: HashSet<Digest>,
    stored_bytes: u64,
}

impl Writer<'_> {
    pub fn put(&mut self, chunk: &[u8]) -> Result<Digest> {
        let digest = blake3::keyed_hash(&self.key, chunk).into();
        let needed = !self.chunks.has(&digest) || self.chunks.damaged.lock().contains(&digest);
        if needed && self.in_layer.insert(digest) {
            self.layer.add(digest, chunk.len(), &self.compressor.compress(chunk)?);
            if self.layer.size() >= LAYER_SIZE {
                self.flush()?;
            }
        }
        Ok(digest)
    }

    /// Makes every chunk durable, and returns how many bytes that added to the store.
    pub fn commit(mut self) -> Result<u64> {
        if self.layer.size() > 0 {
            self.flush()?;
        }
        Ok(self.stored_bytes)
    }

    fn flush(&mut self) -> Result<()> {
        let (bytes, entries) = std::mem::take(&mut self.layer).finish();
        let name = format!("{}/layers/{}", self.scope, blake3::keyed_hash(&self.key, &bytes));
        self.chunks.objects.put(&name, &bytes)?;
        self.chunks.index_layer(
            self.chunks.indexed.lock().entry(self.scope.into()).or_default(),
            self.scope,
            name,
            entries,
        );
        self.chunks.damaged.lock().retain(|digest| !self.in_layer.contains(digest));
        self.in_layer.clear();
        self.stored_bytes += bytes.len() as u64;
        Ok(())
    }
}
