//! Moves the live chunks of sparse layers into new ones.
//!
//! Maps keep naming the old layer, and its forward says where each chunk is now. A forward always
//! names a real layer, never another forward, so all that lead into a layer are rewritten before it goes.

use super::{collect::Collector, for_each, mark::Live};
use crate::{
    Error, Result,
    format::layer::{Entry, LayerName, Place},
    reader::{MAX_CHUNK, Moves},
    writer::Writer,
};
use bytes::Bytes;
use coppice_proto::Id;
use parking_lot::Mutex;
use std::collections::{HashMap, HashSet};

/// The layers that are repacked between deletions, which bounds the extra space.
const BATCH: usize = 32;

/// Where the live chunks are.
pub struct Whereabouts<'a> {
    live: &'a Live,
    forwards: HashMap<LayerName, Moves>,
    /// For each layer, those whose forwards lead into it.
    origins: HashMap<LayerName, HashSet<LayerName>>,
}

impl<'a> Whereabouts<'a> {
    pub async fn read(collector: &Collector<'_>, live: &'a Live) -> Result<Whereabouts<'a>> {
        let forwards = Mutex::new(HashMap::new());
        let listed = collector.inventory.forwards.iter().filter(|(name, _)| live.contains_key(*name));
        let listed: Vec<(LayerName, Id)> = listed.map(|(name, (scope, _))| (*name, scope.clone())).collect();
        for_each(listed, |(name, scope)| {
            let forwards = &forwards;
            async move {
                match collector.store.read_forward(&scope, &name).await {
                    Ok(moves) => drop(forwards.lock().insert(name, Moves::clone(&moves))),
                    Err(error) => collector.doubt(&scope, error, None)?,
                }
                Ok(())
            }
        })
        .await?;
        let (mut forwards, mut origins) = (forwards.into_inner(), HashMap::<_, HashSet<_>>::new());
        for (origin, moves) in &mut forwards {
            moves.0.retain(|offset, _| live[origin].contains_key(offset));
            moves.0.values().for_each(|(layer, _)| origins.entry(*layer).or_default().extend([*origin]));
        }
        for name in live.keys().filter(|name| !collector.inventory.layers.contains_key(*name)) {
            collector.check_unlisted(name).await?;
        }
        Ok(Whereabouts { live, forwards, origins })
    }

    /// The offset and stored length of each live chunk that is now in the layer.
    pub fn chunks_in(&self, layer: &LayerName) -> HashMap<u32, u32> {
        let mut chunks = self.live.get(layer).cloned().unwrap_or_default();
        chunks.retain(|offset, _| self.forwards.get(layer).is_none_or(|moves| !moves.0.contains_key(offset)));
        for origin in self.origins.get(layer).into_iter().flatten() {
            let arrived = self.forwards[origin].0.iter().filter(|(_, (to, _))| to == layer);
            chunks.extend(arrived.map(|(old, (_, offset))| (*offset, self.live[origin][old])));
        }
        chunks
    }

    /// Returns the layers that it replaced and deleted, and the bytes that it wrote.
    pub async fn repack(
        &mut self,
        collector: &Collector<'_>,
        mut layers: Vec<LayerName>,
    ) -> Result<(Vec<LayerName>, u64)> {
        let listed = |name: &LayerName| &collector.inventory.layers[name];
        // Chunks of one age tend to be read together, and to die together.
        layers.sort_by_key(|name| (&listed(name).0, listed(name).1.modified));
        let (mut repacked, mut written) = (Vec::new(), 0);
        let batches =
            layers.chunk_by(|a, b| listed(a).0 == listed(b).0).flat_map(|scope| scope.chunks(BATCH));
        for batch in batches.collect::<Vec<_>>() {
            let scope = &listed(&batch[0]).0;
            let mut writers = [false, true].map(|encrypted| Writer::new(collector.store, scope, encrypted));
            let mut moved = HashMap::<LayerName, Vec<(u32, Place)>>::new();
            for name in batch {
                match self.read_live(collector, name).await {
                    Ok((encrypted, chunks)) => {
                        for (entry, stored) in chunks {
                            let place = writers[usize::from(encrypted)]
                                .add(entry.digest, &stored, entry.is_node)
                                .await?;
                            moved.entry(*name).or_default().push((entry.offset, place));
                        }
                    }
                    Err(error) => {
                        collector.problems.note(error, None)?;
                        collector.store.quarantine(scope, *name).await;
                    }
                }
            }
            for writer in &mut writers {
                writer.commit().await?;
                written += writer.stored_bytes;
            }
            let mut changed = HashSet::new();
            for (layer, chunks) in &moved {
                let settle = |&(offset, place): &(u32, Place)| {
                    let place = writers[usize::from(place.layer.encrypted)].settle(place);
                    (offset, (place.layer.name, place.offset))
                };
                changed.extend(self.redirect(layer, &chunks.iter().map(settle).collect()));
            }
            for origin in changed {
                written +=
                    collector.store.write_forward(scope, &origin, self.forwards[&origin].clone()).await?;
            }
            let done: Vec<_> = moved.into_keys().collect();
            collector.delete_layers(&done).await?;
            repacked.extend(done);
        }
        Ok((repacked, written))
    }

    /// Whether the layer is encrypted, and its live chunks. Damage must not be copied to where it looks new.
    async fn read_live(
        &self,
        collector: &Collector<'_>,
        name: &LayerName,
    ) -> Result<(bool, Vec<(Entry, Bytes)>)> {
        let ((scope, object), live) = (&collector.inventory.layers[name], self.chunks_in(name));
        let (bytes, table) = collector.store.read_layer(name, object).await?;
        let cipher = collector.store.cipher(scope, table.encrypted);
        let check = |entry: Entry| {
            let stored =
                entry.of(&bytes).filter(|stored| cipher.open(&entry.digest, stored, MAX_CHUNK).is_some())?;
            Some((entry, bytes.slice_ref(stored)))
        };
        let chunks: Vec<_> =
            table.entries.into_iter().filter(|it| live.contains_key(&it.offset)).filter_map(check).collect();
        if chunks.len() != live.len() {
            return Err(Error::damaged(&object.name, "does not match its hash"));
        }
        Ok((table.encrypted, chunks))
    }

    /// Points whatever led into `layer` at its chunks' new places, and returns the forwards that changed.
    fn redirect(&mut self, layer: &LayerName, moved: &HashMap<u32, (LayerName, u32)>) -> HashSet<LayerName> {
        let mut changed = self.origins.remove(layer).unwrap_or_default();
        for origin in &changed {
            let places = self.forwards.entry(*origin).or_default().0.values_mut();
            places.filter(|(to, _)| to == layer).for_each(|place| *place = moved[&place.1]);
        }
        if let Some(named) = self.live.get(layer) {
            let moves = &mut self.forwards.entry(*layer).or_default().0;
            for offset in named.keys() {
                moves.entry(*offset).or_insert_with(|| moved[offset]);
            }
            changed.insert(*layer);
        }
        changed
    }
}
