//! Reads chunks: from memory, the cache or the store, following forwards, and always checked by hash.

use crate::{
    Error, PAGE, Result, Store,
    cache::BLOCK,
    format::{
        Digest, envelope,
        layer::{Layer, LayerName, Place},
        name::Part,
        node::{Chunk, MAX_CHUNK_PAGES},
    },
    store::scope_of,
};
use bytes::Bytes;
use coppice_proto::store::{Forward, Move};
use futures_util::future::try_join_all;
use lru::LruCache;
use rangemap::RangeSet;
use std::{
    collections::{BTreeMap, HashMap},
    num::NonZeroUsize,
    sync::Arc,
};

pub const MAX_CHUNK: usize = MAX_CHUNK_PAGES * PAGE;
const CHUNK_BYTES: usize = 32 << 20;
const FORWARDS: NonZeroUsize = NonZeroUsize::new(4096).unwrap();
/// When fetching ahead, a gap this small is cheaper to read than to make another request for.
const GAP: u64 = 4 * BLOCK;

/// From a chunk's offset in a repacked layer to its layer and offset now.
#[derive(Clone, Default, PartialEq)]
pub struct Moves(pub BTreeMap<u32, (LayerName, u32)>);

impl Moves {
    pub fn apply(&self, place: Place) -> Place {
        let Some(&(name, offset)) = self.0.get(&place.offset) else { return place };
        Place { layer: Layer { name, ..place.layer }, offset, ..place }
    }
}

/// What was read lately.
pub struct Recent {
    chunks: LruCache<Digest, Bytes>,
    chunk_bytes: usize,
    forwards: LruCache<LayerName, Arc<Moves>>,
}

impl Recent {
    pub fn new() -> Recent {
        Recent { chunks: LruCache::unbounded(), chunk_bytes: 0, forwards: LruCache::new(FORWARDS) }
    }

    pub fn keep(&mut self, digest: Digest, chunk: Bytes) {
        self.chunk_bytes += chunk.len();
        self.chunk_bytes -= self.chunks.put(digest, chunk).map_or(0, |twin| twin.len());
        while let Some((_, oldest)) =
            (self.chunk_bytes > CHUNK_BYTES).then(|| self.chunks.pop_lru()).flatten()
        {
            self.chunk_bytes -= oldest.len();
        }
    }

    pub fn drop_chunks(&mut self) {
        (self.chunks, self.chunk_bytes) = (LruCache::unbounded(), 0);
    }

    fn place(&mut self, first: Place) -> Place {
        self.forwards.get(&first.layer.name).map_or(first, |moves| moves.apply(first))
    }
}

impl Store {
    /// `scope` is that of the map which names the chunk.
    pub(crate) async fn chunk(&self, scope: &str, chunk: &Chunk) -> Result<Bytes> {
        let mut place = {
            let mut recent = self.recent.lock();
            if let Some(bytes) = recent.chunks.get(&chunk.digest) {
                return Ok(bytes.clone());
            }
            recent.place(chunk.place)
        };
        let scope = scope_of(&place.layer, scope);
        let cipher = self.cipher(scope, place.layer.encrypted);
        let open = |stored: &Option<Bytes>| cipher.open(&chunk.digest, stored.as_ref()?, MAX_CHUNK);
        loop {
            let object = Part::Layer.name(scope, &place.layer.name);
            let mut stored = self.cache.read(&object, &place.layer.name, place.bytes()).await?;
            let mut bytes = open(&stored);
            if bytes.is_none() && stored.is_some() {
                // The fault may be the cache's.
                self.cache.discard(&place.layer.name);
                stored = self.objects.get(&object, Some(place.bytes())).await?;
                bytes = open(&stored);
            }
            if let Some(bytes) = bytes {
                self.recent.lock().keep(chunk.digest, bytes.clone());
                return Ok(bytes);
            }
            let moved = self.read_forward(scope, &chunk.place.layer.name).await?.apply(chunk.place);
            if moved == place {
                self.quarantine(scope, place.layer.name).await;
                let how = match stored {
                    None => "is missing".into(),
                    Some(stored) if stored.len() < place.length as usize => "is cut short".into(),
                    Some(_) => format!("does not match its hash, at byte {}", place.offset),
                };
                return Err(Error::damaged(object, how));
            }
            place = moved;
        }
    }

    /// Brings the chunks into the cache, with few large reads.
    pub(crate) async fn fetch_ahead(&self, scope: &str, chunks: &[Chunk]) -> Result<()> {
        let mut by_layer = HashMap::<Layer, Vec<Place>>::new();
        chunks.iter().for_each(|chunk| by_layer.entry(chunk.place.layer).or_default().push(chunk.place));
        let fetch = async |(layer, places): (Layer, Vec<Place>)| {
            let scope = scope_of(&layer, scope);
            if !self.warm(scope, &places).await? {
                self.read_forward(scope, &layer.name).await?;
                self.warm(scope, &places).await?;
            }
            Result::Ok(())
        };
        try_join_all(by_layer.into_iter().map(fetch)).await.map(drop)
    }

    /// Returns whether all their layers exist.
    async fn warm(&self, scope: &str, places: &[Place]) -> Result<bool> {
        let mut spans = HashMap::<LayerName, RangeSet<u64>>::new();
        for place in places {
            let place = self.recent.lock().place(*place);
            spans.entry(place.layer.name).or_default().insert(place.bytes().start..place.bytes().end + GAP);
        }
        let mut reads = Vec::new();
        for (layer, spans) in spans {
            reads.extend(spans.into_iter().map(|span| async move {
                self.cache.warm(&Part::Layer.name(scope, &layer), &layer, span.start..span.end - GAP).await
            }));
        }
        Ok(!try_join_all(reads).await?.contains(&false))
    }

    /// From the store itself. It is empty if the layer has no forward.
    pub(crate) async fn read_forward(&self, scope: &str, layer: &LayerName) -> Result<Arc<Moves>> {
        let object = Part::Forward.name(scope, layer);
        let Some(bytes) = self.objects.get(&object, None).await? else { return Ok(Arc::default()) };
        let forward: Forward =
            envelope::unwrap(envelope::FORWARD, &object, &bytes, |it| self.cipher(scope, it))?;
        let decode = |it: &Move| Some((it.old_offset, (it.layer[..].try_into().ok()?, it.offset)));
        let moves = Arc::new(Moves(forward.moves.iter().filter_map(decode).collect()));
        self.recent.lock().forwards.put(*layer, moves.clone());
        Ok(moves)
    }

    /// Returns its size.
    pub(crate) async fn write_forward(&self, scope: &str, layer: &LayerName, moves: Moves) -> Result<u64> {
        let encode = |(&old_offset, &(layer, offset)): (&u32, &(LayerName, u32))| Move {
            old_offset,
            layer: layer.to_vec().into(),
            offset,
        };
        let (object, forward) =
            (Part::Forward.name(scope, layer), Forward { moves: moves.0.iter().map(encode).collect() });
        let bytes = envelope::wrap(envelope::FORWARD, &object, &forward, &self.cipher(scope, false), false)?;
        self.objects.put(&object, bytes.clone()).await?;
        self.recent.lock().forwards.put(*layer, moves.into());
        Ok(bytes.len() as u64)
    }

    /// From now on, a snapshot that has the same pages stores them again.
    pub(crate) async fn quarantine(&self, scope: &str, layer: LayerName) {
        if self.quarantined.lock().insert(layer) {
            self.index.lock().remove(&[layer].into());
            if let Err(error) = self.objects.put(&Part::Quarantine.name(scope, &layer), Bytes::new()).await {
                tracing::warn!("cannot mark a layer as damaged: {error}");
            }
        }
    }
}
