//! What writers may deduplicate against, and what collection must therefore spare.
//!
//! No read depends on the index, so it can be bounded and start empty. A writer pins each layer that it
//! names. Collection condemns only layers that no writer has pinned since it began, and a condemned
//! layer leaves the index in the same step, so a later writer uploads those chunks again.

use crate::{
    format::{
        Digest,
        layer::{Layer, LayerName, Place, Table},
    },
    map::PageMap,
};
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
    layers: HashSet<LayerName>,
    maps: Vec<Arc<PageMap>>,
}

pub struct Index {
    chunks: LruCache<Digest, Place>,
    pins: HashMap<LayerName, usize>,
    maps: Vec<Weak<PageMap>>,
    collecting: Option<Since>,
}

impl Index {
    pub fn new() -> Index {
        Index { chunks: LruCache::unbounded(), pins: HashMap::new(), maps: Vec::new(), collecting: None }
    }

    pub fn find(&mut self, digest: &Digest) -> Option<Place> {
        self.chunks.get(digest).copied()
    }

    pub fn is_full(&self) -> bool {
        self.chunks.len() >= CAPACITY
    }

    /// The layer must be durable, or a snapshot could be deduplicated against data that is then lost.
    pub fn add(&mut self, layer: Layer, table: &Table) {
        for entry in table.entries.iter().filter(|entry| !entry.is_node) {
            self.chunks.put(entry.digest, Place { layer, offset: entry.offset, length: entry.length });
            if self.chunks.len() > CAPACITY {
                self.chunks.pop_lru();
            }
        }
    }

    /// For a layer that is older than all that the index has, so that it is the first to be forgotten.
    pub fn add_older(&mut self, layer: Layer, table: &Table) {
        self.add(layer, table);
        table.entries.iter().for_each(|entry| _ = self.chunks.demote(&entry.digest));
    }

    pub fn remove(&mut self, layers: &HashSet<LayerName>) {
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
        self.collecting.iter_mut().for_each(|since| since.maps.push(map.clone()));
    }

    pub fn begin_collection(&mut self) {
        let (layers, maps) = (self.pins.keys().copied(), self.maps.iter().filter_map(Weak::upgrade));
        self.collecting = Some(Since { layers: layers.collect(), maps: maps.collect() });
    }

    /// Every map that has been held at any time since the collection began.
    pub fn held_maps(&mut self) -> Vec<Arc<PageMap>> {
        self.collecting.as_mut().map(|since| std::mem::take(&mut since.maps)).unwrap_or_default()
    }

    /// Returns those of the layers that no writer can have named unseen, and that none will name again.
    pub fn condemn(&mut self, mut layers: HashSet<LayerName>) -> HashSet<LayerName> {
        let since = self.collecting.take();
        layers.retain(|layer| since.as_ref().is_some_and(|since| !since.layers.contains(layer)));
        self.remove(&layers);
        layers
    }

    pub fn end_collection(&mut self) {
        self.collecting = None;
    }
}
