//! The node's cache: blocks of layers as files, within a limit that captures awaiting upload share.
//!
//! Nothing here is synced or trusted. A reader checks each chunk's hash, and discards what fails.

use crate::{Result, format::layer::LayerName, objects::Objects};
use bytes::Bytes;
use futures_util::{
    FutureExt,
    future::{BoxFuture, Shared},
};
use lru::LruCache;
use parking_lot::Mutex;
use std::{
    collections::HashMap,
    fs::{self, File},
    io,
    num::NonZeroUsize,
    ops::Range,
    os::unix::fs::{FileExt, MetadataExt},
    path::PathBuf,
    sync::Arc,
};
use tokio::sync::Notify;

pub const BLOCK: u64 = 256 << 10;
/// No layer has more blocks.
const MAX_BLOCKS: u64 = 64;
/// The most blocks that a miss fetches beyond what it needs.
const READ_AHEAD: u64 = 16;

/// How many layers can be read in order at once and be noticed.
const STREAMS: NonZeroUsize = NonZeroUsize::new(256).unwrap();

type Block = (LayerName, u64);
/// One request for a run of blocks, which all who want any of them share. `None` if the layer is missing.
type Fetch = Shared<BoxFuture<'static, Result<Option<Bytes>>>>;

enum Source {
    File,
    /// The fetch, and the first block that it reads.
    Fetch(Fetch, u64),
}

#[derive(Clone, Copy, Default)]
pub struct Usage {
    pub cached: u64,
    pub pending: u64,
    pub fetched: u64,
}

struct State {
    /// The size of each on disk.
    blocks: LruCache<Block, u64>,
    fetching: HashMap<Block, (Fetch, u64)>,
    /// For layers that have had a miss lately: the blocks that it fetched.
    misses: LruCache<LayerName, Range<u64>>,
    usage: Usage,
}

pub struct Cache {
    objects: Arc<dyn Objects>,
    folder: PathBuf,
    pub limit: u64,
    state: Mutex<State>,
    uploaded: Notify,
    /// Captures are admitted in turn, or small ones could keep a large one out for ever.
    admitting: tokio::sync::Mutex<()>,
}

/// Bytes that are captured and not yet in the store. They are not the cache's to evict, so blocks make way.
pub struct Pending(Arc<Cache>, u64);

impl Drop for Pending {
    fn drop(&mut self) {
        self.0.state.lock().usage.pending -= self.1;
        self.0.uploaded.notify_waiters();
    }
}

fn on_disk(length: u64) -> u64 {
    length.next_multiple_of(crate::PAGE as u64)
}

impl Cache {
    /// Takes over the blocks that an earlier pager left.
    pub fn open(objects: Arc<dyn Objects>, folder: PathBuf, limit: u64) -> io::Result<Arc<Cache>> {
        fs::create_dir_all(&folder)?;
        let describe = |entry: fs::DirEntry| {
            let (name, metadata) = (entry.file_name().into_string().ok()?, entry.metadata().ok()?);
            let (layer, number) = name.split_once('.')?;
            let block: Block = (hex::FromHex::from_hex(layer).ok()?, number.parse().ok()?);
            Some((metadata.atime(), block, on_disk(metadata.len())))
        };
        let mut found: Vec<_> = fs::read_dir(&folder)?.flatten().filter_map(describe).collect();
        found.sort();
        let mut state = State {
            blocks: LruCache::unbounded(),
            fetching: HashMap::new(),
            misses: LruCache::new(STREAMS),
            usage: Usage::default(),
        };
        for (_, block, size) in found {
            state.blocks.put(block, size);
            state.usage.cached += size;
        }
        let cache = Cache {
            objects,
            folder,
            limit,
            state: state.into(),
            uploaded: Notify::new(),
            admitting: Default::default(),
        };
        cache.make_room(&mut cache.state.lock(), 0);
        Ok(cache.into())
    }

    pub fn usage(&self) -> Usage {
        self.state.lock().usage
    }

    fn path(&self, (layer, number): &Block) -> PathBuf {
        self.folder.join(format!("{}.{number}", hex::encode(layer)))
    }

    /// Some bytes of a layer, or fewer if it is too short. `None` if it is missing.
    pub async fn read(
        self: &Arc<Self>,
        object: &str,
        layer: &LayerName,
        range: Range<u64>,
    ) -> Result<Option<Bytes>> {
        if !self.objects.is_remote() {
            return self.objects.get(object, Some(range)).await;
        }
        let mut bytes = Vec::with_capacity((range.end - range.start).min(2 * BLOCK) as usize);
        for (number, source) in self.sources(object, layer, &range) {
            let wanted = range.start.max(number * BLOCK)..range.end.min((number + 1) * BLOCK);
            let (had, length) = (bytes.len(), (wanted.end - wanted.start) as usize);
            match source {
                Source::Fetch(fetch, first) => {
                    let Some(fetched) = fetch.await? else { return Ok(None) };
                    let from = fetched.get((wanted.start - first * BLOCK) as usize..).unwrap_or_default();
                    bytes.extend(&from[..length.min(from.len())]);
                }
                Source::File => {
                    bytes.resize(had + length, 0);
                    let file = File::open(self.path(&(*layer, number)));
                    // It was evicted this instant, or someone has removed it.
                    if file
                        .and_then(|file| file.read_exact_at(&mut bytes[had..], wanted.start % BLOCK))
                        .is_err()
                    {
                        self.evict(&mut self.state.lock(), &(*layer, number));
                        return self.objects.get(object, Some(range)).await;
                    }
                }
            }
        }
        Ok(Some(bytes.into()))
    }

    /// Returns once the range is cached, with whether the layer exists.
    pub async fn warm(self: &Arc<Self>, object: &str, layer: &LayerName, range: Range<u64>) -> Result<bool> {
        for (_, source) in self.sources(object, layer, &range) {
            if let Source::Fetch(fetch, _) = source
                && fetch.await?.is_none()
            {
                return Ok(false);
            }
        }
        Ok(true)
    }

    /// Where each block of the range will come from. Each run of absent ones gets one request, and one
    /// that goes on where the layer's last ended is twice as long, so that a large file streams.
    fn sources(self: &Arc<Self>, object: &str, layer: &LayerName, range: &Range<u64>) -> Vec<(u64, Source)> {
        let (blocks, state) =
            (range.start / BLOCK..range.end.div_ceil(BLOCK).min(MAX_BLOCKS), &mut *self.state.lock());
        let is_absent = |state: &State, number| {
            !state.blocks.contains(&(*layer, number)) && !state.fetching.contains_key(&(*layer, number))
        };
        let source = |number| {
            if is_absent(state, number) {
                let last = state.misses.get(layer).filter(|last| last.end == number);
                let ahead = last.map_or(0, |last| READ_AHEAD.min(2 * (last.end - last.start)));
                let end = blocks.end.max(number + ahead).min(MAX_BLOCKS);
                let end = (number..end).find(|next| !is_absent(state, *next)).unwrap_or(end);
                state.misses.put(*layer, number..end);
                let task = tokio::spawn(self.clone().fetch(object.into(), *layer, number..end));
                let fetch = async { task.await? }.boxed().shared();
                state.fetching.extend((number..end).map(|each| ((*layer, each), (fetch.clone(), number))));
            }
            state.blocks.promote(&(*layer, number));
            let fetching = state.fetching.get(&(*layer, number)).cloned();
            (number, fetching.map_or(Source::File, |(fetch, first)| Source::Fetch(fetch, first)))
        };
        blocks.clone().map(source).collect()
    }

    async fn fetch(
        self: Arc<Self>,
        object: String,
        layer: LayerName,
        blocks: Range<u64>,
    ) -> Result<Option<Bytes>> {
        let fetched = self.objects.get(&object, Some(blocks.start * BLOCK..blocks.end * BLOCK)).await;
        let bytes = fetched.clone().ok().flatten().unwrap_or_default();
        // Readers need not wait for the files, since they find this fetch until those are written.
        tokio::task::spawn_blocking(move || {
            self.insert(&layer, blocks.start, &bytes);
            let mut state = self.state.lock();
            state.usage.fetched += bytes.len() as u64;
            blocks.for_each(|number| drop(state.fetching.remove(&(layer, number))));
        });
        fetched
    }

    /// Keeps as many of these blocks as there is room for.
    pub fn insert(&self, layer: &LayerName, first: u64, bytes: &[u8]) {
        for (number, bytes) in
            (first..).zip(bytes.chunks(BLOCK as usize)).filter(|_| self.objects.is_remote())
        {
            let (block, size) = ((*layer, number), on_disk(bytes.len() as u64));
            {
                let state = &mut *self.state.lock();
                if !self.make_room(state, size) {
                    return;
                }
                state.usage.cached += size;
            }
            let written = fs::write(self.path(&block), bytes);
            let state = &mut *self.state.lock();
            state.usage.cached -= state.blocks.put(block, size).unwrap_or(0);
            if written.is_err() {
                self.evict(state, &block);
                // Someone may have emptied the cache by removing its folder.
                let _ = fs::create_dir(&self.folder);
            }
        }
    }

    pub fn discard(&self, layer: &LayerName) {
        let state = &mut *self.state.lock();
        (0..MAX_BLOCKS).for_each(|number| self.evict(state, &(*layer, number)));
    }

    fn evict(&self, state: &mut State, block: &Block) {
        if let Some(size) = state.blocks.pop(block) {
            let _ = fs::remove_file(self.path(block));
            state.usage.cached -= size;
        }
    }

    fn make_room(&self, state: &mut State, size: u64) -> bool {
        while state.usage.cached + size + state.usage.pending > self.limit {
            let Some(oldest) = state.blocks.peek_lru().map(|(block, _)| *block) else { return false };
            self.evict(state, &oldest);
        }
        true
    }

    pub fn hold(self: &Arc<Self>, bytes: u64) -> Pending {
        let state = &mut *self.state.lock();
        state.usage.pending += bytes;
        self.make_room(state, 0);
        Pending(self.clone(), bytes)
    }

    /// Waits until this many more bytes of captures fit in half the limit, or would be the only ones.
    pub async fn admit(&self, bytes: u64) {
        let _turn = self.admitting.lock().await;
        loop {
            let (uploaded, pending) = (self.uploaded.notified(), self.usage().pending);
            if pending == 0 || pending + bytes <= self.limit / 2 {
                return;
            }
            uploaded.await;
        }
    }
}
