//! What writers may deduplicate against, and what collection must therefore spare.
//!
//! No read depends on the index, so it can be bounded and start empty. A writer pins each layer that it
//! names. A collector gets only layers that no writer has pinned since it began, and a condemned
//! layer leaves the index in the same step, so a later writer uploads those chunks again. A load that is
//! under way is barred from bringing it back, and a later one finds its marker in the store.

use crate::{
    format::{
        Digest,
        layer::{Layer, LayerName, Place, Table},
    },
    map::PageMap,
};
use bytes::Bytes;
use coppice_proto::Id;
use lru::LruCache;
use std::{
    collections::{HashMap, HashSet, hash_map::Entry},
    sync::{Arc, Weak},
};

/// About 130 bytes of memory each.
const CAPACITY: usize = 4 << 20;

/// What has come into use since a collection began.
#[derive(Default)]
struct Since {
    collection: u64,
    layers: HashSet<LayerName>,
    /// The scope and root of each map that the collector has not been told of.
    maps: HashSet<(Id, Bytes)>,
}

impl Since {
    fn note(&mut self, map: &PageMap) {
        if !map.root.bytes.is_empty() {
            self.maps.insert((map.scope.clone(), map.root.bytes.clone()));
        }
    }
}

pub struct Index {
    chunks: LruCache<Digest, Place>,
    /// The layers whose tables have been added, with their scopes.
    layers: HashMap<LayerName, Id>,
    loads: usize,
    /// What has been removed while loads were under way. Their listings may be older than that.
    barred: HashSet<LayerName>,
    pins: HashMap<LayerName, usize>,
    maps: Vec<Weak<PageMap>>,
    collecting: Option<Since>,
}

impl Index {
    pub fn new() -> Index {
        let (layers, loads, barred, pins, maps, collecting) = Default::default();
        Index { chunks: LruCache::unbounded(), layers, loads, barred, pins, maps, collecting }
    }

    pub fn find(&mut self, digest: &Digest) -> Option<Place> {
        self.chunks.get(digest).copied()
    }

    /// Whether a load should read the layer's table.
    pub fn wants(&self, layer: &LayerName) -> bool {
        self.chunks.len() < CAPACITY && !self.layers.contains_key(layer) && !self.barred.contains(layer)
    }

    /// The layer must be durable, or a snapshot could be deduplicated against data that is then lost.
    pub fn add(&mut self, scope: &Id, layer: Layer, table: &Table) {
        self.layers.insert(layer.name, scope.clone());
        for entry in table.entries.iter().filter(|entry| !entry.is_node) {
            self.chunks.put(entry.digest, Place { layer, offset: entry.offset, length: entry.length });
            if self.chunks.len() > CAPACITY {
                self.chunks.pop_lru();
            }
        }
    }

    /// Comes before a load's listing. Returns the scope's layers that are indexed already.
    pub fn begin_load(&mut self, scope: &Id) -> HashSet<LayerName> {
        self.loads += 1;
        self.layers.iter().filter(|(_, of)| *of == scope).map(|(layer, _)| *layer).collect()
    }

    /// For a layer that a load has found. Its chunks are the first to be forgotten.
    pub fn add_listed(&mut self, scope: &Id, layer: Layer, table: &Table) {
        if !self.wants(&layer.name) {
            return;
        }
        self.layers.insert(layer.name, scope.clone());
        for entry in table.entries.iter().filter(|entry| !entry.is_node) {
            if self.chunks.len() < CAPACITY && !self.chunks.contains(&entry.digest) {
                self.chunks.put(entry.digest, Place { layer, offset: entry.offset, length: entry.length });
                self.chunks.demote(&entry.digest);
            }
        }
    }

    pub fn end_load(&mut self) {
        self.loads -= 1;
        if self.loads == 0 {
            self.barred = HashSet::new();
        }
    }

    pub fn remove(&mut self, layers: &HashSet<LayerName>) {
        if self.loads > 0 {
            self.barred.extend(layers);
        }
        if layers.iter().filter_map(|layer| self.layers.remove(layer)).count() == 0 {
            return;
        }
        let gone = self.chunks.iter().filter(|(_, place)| layers.contains(&place.layer.name));
        for digest in gone.map(|(digest, _)| *digest).collect::<Vec<_>>() {
            self.chunks.pop(&digest);
        }
    }

    pub fn pin(&mut self, layer: LayerName) {
        *self.pins.entry(layer).or_default() += 1;
        self.collecting.iter_mut().for_each(|since| since.layers.extend([layer]));
    }

    pub fn unpin(&mut self, layer: LayerName) {
        if let Entry::Occupied(mut pins) = self.pins.entry(layer) {
            *pins.get_mut() -= 1;
            if *pins.get() == 0 {
                pins.remove();
            }
        }
    }

    /// Collection keeps what a map holds for as long as anyone holds the map.
    pub fn track(&mut self, map: &Arc<PageMap>) {
        if self.maps.len() == self.maps.capacity() {
            self.maps.retain(|map| map.strong_count() > 0);
            self.maps.reserve(self.maps.len());
        }
        self.maps.push(Arc::downgrade(map));
        self.collecting.iter_mut().for_each(|since| since.note(map));
    }

    /// It takes the place of any other. Beginning the same one again forgets nothing.
    pub fn begin_collection(&mut self, collection: u64) {
        let same = self.collecting.take().filter(|since| since.collection == collection);
        let since = self.collecting.insert(same.unwrap_or(Since { collection, ..Since::default() }));
        since.layers.extend(self.pins.keys());
        self.maps.iter().filter_map(Weak::upgrade).for_each(|map| since.note(&map));
    }

    pub fn is_collecting(&self) -> bool {
        self.collecting.is_some()
    }

    /// The maps that have been held at any time since the collection began, less those of earlier
    /// answers. `None` if that collection is not the one being tracked.
    pub fn held_maps(&mut self, collection: u64) -> Option<HashSet<(Id, Bytes)>> {
        let since = self.collecting.as_mut().filter(|since| since.collection == collection)?;
        Some(std::mem::take(&mut since.maps))
    }

    /// Returns those of the layers that no writer here can have named unseen, and that none will name again.
    pub fn condemn(&mut self, collection: u64, mut layers: HashSet<LayerName>) -> HashSet<LayerName> {
        let since = self.collecting.take_if(|since| since.collection == collection);
        layers.retain(|layer| since.as_ref().is_some_and(|since| !since.layers.contains(layer)));
        self.remove(&layers);
        layers
    }
}
