//! Collection: it marks from every manifest and every map in memory, then frees the rest.
//!
//! Snapshots are taken and opened all the while; `index.rs` says why that is safe. Objects go in an
//! order that leaves every snapshot readable wherever this stops.

use super::{
    Inventory, Problems, for_each,
    mark::{Live, Marks},
    repack::Whereabouts,
};
use crate::{
    Error, Key, Result, Store,
    format::{
        layer::{ENTRY, LayerName},
        name::Part,
        node::Node,
    },
};
use coppice_proto::{PUBLIC_SCOPE, api::Collection};
use parking_lot::Mutex;
use std::{
    collections::{HashMap, HashSet},
    sync::Arc,
};

/// A layer is repacked once a quarter of it is dead, if that frees at least this much.
const MIN_WASTE: u64 = 64 << 10;

pub(super) struct Collector<'a> {
    pub store: &'a Arc<Store>,
    pub inventory: Inventory,
    pub problems: Problems,
    marks: Marks,
    needs: Mutex<HashSet<String>>,
    /// Scopes in which something that could not be read may hold chunks. Nothing in them is freed.
    unsure: Mutex<HashSet<String>>,
}

struct Ending<'a>(&'a Store);

impl Drop for Ending<'_> {
    fn drop(&mut self) {
        self.0.index.lock().end_collection();
    }
}

impl Store {
    /// Deletes these manifests, and those that are neither kept nor needed. Then
    /// frees all that nothing holds. `let_go` is called in between, to drop what is only cached. A manifest
    /// that is `expected` and missing counts as damage.
    pub async fn collect(
        self: &Arc<Self>,
        forget: Vec<Key>,
        expected: Vec<Key>,
        is_kept: impl Fn(&Key) -> bool + Sync,
        let_go: impl FnOnce() + Send,
    ) -> Result<Collection> {
        let _alone = self.upkeep.write().await;
        let mut report = Collection { manifests_deleted: forget.len() as u64, ..Collection::default() };
        for_each(forget, |key| async move { self.forget(&key).await }).await?;
        let_go();

        self.index.lock().begin_collection();
        let _ending = Ending(self);
        let (problems, marks, needs, unsure) = Default::default();
        let collector = Collector {
            store: self,
            inventory: Inventory::of(self, "").await?,
            problems,
            marks,
            needs,
            unsure,
        };
        report.manifests_deleted += collector.mark(expected, is_kept).await?;
        collector.sweep(&mut report).await?;
        Ok(Collection { problems: collector.problems.list(), ..report })
    }
}

impl Collector<'_> {
    /// Returns how many it deleted.
    async fn mark(&self, expected: Vec<Key>, is_kept: impl Fn(&Key) -> bool + Sync) -> Result<u64> {
        let manifests =
            self.inventory.manifests.iter().cloned().chain(expected).collect::<HashSet<_>>().into_iter();
        let (kept, rest): (Vec<_>, Vec<_>) = manifests.partition(&is_kept);
        for_each(kept, |key| self.mark_manifest(key)).await?;
        let (needed, stale): (Vec<_>, Vec<_>) = rest.into_iter().partition(|key| {
            self.needs.lock().contains(&*key.id)
                || self.store.held(key).is_some()
                || self.is_unsure(PUBLIC_SCOPE)
        });
        for_each(needed, |key| self.mark_manifest(key)).await?;
        let deleted = stale.len() as u64;
        for_each(stale, |key| async move { self.store.forget(&key).await }).await?;

        // After the manifests, since a volume's can be replaced while its last content is still in use.
        let held = self.store.index.lock().held_maps();
        for_each(held, |map| async move {
            let walked = self.marks.walk(self.store, &map.scope, &map.root).await;
            walked.or_else(|error| self.doubt(&map.scope, error, None))
        })
        .await?;
        Ok(deleted)
    }

    async fn mark_manifest(&self, key: Key) -> Result<()> {
        let manifest = match self.store.read_manifest(&key).await {
            Ok(manifest) => manifest,
            Err(error) => return self.doubt(&key.scope, error, Some(&key)),
        };
        self.needs.lock().extend(manifest.needs);
        for bytes in manifest.disks.into_iter().chain([manifest.ram]) {
            if let Err(error) =
                self.marks.walk(self.store, &key.scope, &Node { bytes, ..Node::default() }).await
            {
                self.doubt(&key.scope, error, Some(&key))?;
            }
        }
        Ok(())
    }

    /// The object may yet be restored from a backup, and what it names must then still be there.
    pub fn doubt(&self, scope: &str, error: Error, affected: Option<&Key>) -> Result<()> {
        self.unsure.lock().extend([scope.into(), PUBLIC_SCOPE.into()]);
        self.problems.note(error, affected)
    }

    /// For a layer that a map names, and that was not listed. Unless it is newer
    /// than the listing, it may have lost a forward, whose chunks would look dead.
    pub async fn check_unlisted(&self, layer: &LayerName) -> Result<()> {
        let scope = self.marks.scopes.lock()[layer].clone();
        let object = Part::Layer.name(&scope, layer);
        if self.inventory.forwards.contains_key(layer)
            || self.store.objects.get(&object, Some(0..1)).await?.is_some()
        {
            return Ok(());
        }
        self.doubt(&scope, Error::damaged(object, "is missing"), None)
    }

    fn is_unsure(&self, scope: &str) -> bool {
        self.unsure.lock().contains(scope)
    }

    async fn sweep(&self, report: &mut Collection) -> Result<()> {
        let live: Live = std::mem::take(&mut self.marks.live.lock());
        let mut whereabouts = Whereabouts::read(self, &live).await?;
        let Inventory { layers, forwards, quarantines, .. } = &self.inventory;
        let mut candidates = HashMap::new();
        for (name, (_, object)) in layers.iter().filter(|(_, (scope, _))| !self.is_unsure(scope)) {
            let chunks = whereabouts.chunks_in(name);
            let waste = object
                .size
                .saturating_sub(chunks.values().map(|length| u64::from(*length) + ENTRY as u64).sum());
            if chunks.is_empty() || (waste >= MIN_WASTE && waste >= object.size / 4) {
                candidates.insert(*name, chunks.is_empty());
            }
        }
        let condemned = self.store.index.lock().condemn(candidates.keys().copied().collect());
        let (dead, sparse): (Vec<_>, Vec<_>) = condemned.into_iter().partition(|name| candidates[name]);

        report.layers_deleted = dead.len() as u64;
        let mut freed = self.delete_layers(&dead).await?;
        let (repacked, written) = whereabouts.repack(self, sparse).await?;
        report.layers_repacked = repacked.len() as u64;
        freed += repacked.iter().map(|name| layers[name].1.size).sum::<u64>();

        // A forward also keeps a layer that a crash left beside it out of the index, so it outlasts the layer.
        let gone: HashSet<_> = dead.iter().chain(&repacked).collect();
        let is_unused = |name: &LayerName| {
            !live.contains_key(name) && (gone.contains(name) || !layers.contains_key(name))
        };
        let mut unused = Vec::new();
        for (name, (scope, object)) in forwards.iter().chain(quarantines) {
            if is_unused(name) && !self.is_unsure(scope) {
                freed += object.size;
                unused.push(object.name.clone());
            }
        }
        for_each(unused, |name| async move { self.store.objects.delete(&name).await }).await?;
        report.freed_bytes = freed.saturating_sub(written);
        Ok(())
    }

    /// Returns their size.
    pub async fn delete_layers(&self, layers: &[LayerName]) -> Result<u64> {
        for_each(layers.to_vec(), |name| async move {
            self.store.objects.delete(&Part::Layer.name(&self.inventory.layers[&name].0, &name)).await?;
            self.store.cache.discard(&name);
            Ok(())
        })
        .await?;
        Ok(layers.iter().map(|name| self.inventory.layers[name].1.size).sum())
    }
}
