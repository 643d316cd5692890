//! Collection: it marks from every manifest and every map that a pager holds, then frees the rest.
//!
//! The collector is a process apart from the pagers, its peers, which take and open snapshots all the while.
//!
//! 1. Each peer begins to note the maps that it holds and the layers that its writers name.
//! 2. The collector deletes the forgotten manifests, lists the store, and marks from the manifests.
//! 3. It marks from the peers' maps. A manifest that it did not see names only chunks that are now
//!    marked, and layers that a peer has noted.
//! 4. It writes a marker for each layer that it wants to delete or repack. No index that is loaded
//!    from now on takes those in.
//! 5. Each peer spares those that it has noted, and drops the rest from its index.
//! 6. What no peer spared goes, and its marker after it.
//!
//! Objects go in an order that leaves every snapshot readable wherever this stops.

use super::{
    Inventory, Problems, for_each,
    mark::{Live, Marks},
    repack::Whereabouts,
};
use crate::{
    Error, Key, Store,
    format::{
        layer::{ENTRY, LayerName},
        name::{self, Part},
        node::Node,
    },
};
use bytes::Bytes;
use coppice_proto::{
    Fault, PUBLIC_SCOPE,
    api::Collection,
    pager::{HeldMap, Holdings},
};
use parking_lot::Mutex;
use std::{
    collections::{HashMap, HashSet},
    sync::Arc,
};

/// A layer is repacked once a quarter of it is dead, if that frees at least this much.
const MIN_WASTE: u64 = 64 << 10;

type Result<T, E = Error> = std::result::Result<T, E>;

/// Every pager that uses the store, as one. Each call goes to all of them, and fails if any does not answer.
#[tonic::async_trait]
pub trait Peers: Sync {
    /// Starts a collection with a new id, and tells them which snapshots are forgotten.
    async fn begin(&self) -> Result<(), Fault>;

    /// The union of their answers.
    async fn holdings(&self) -> Result<Holdings, Fault>;

    /// Returns the layers that any of them spares. It must also go to a pager that has started since
    /// `begin`, which spares them all.
    async fn condemn(&self, layers: Vec<Bytes>) -> Result<Vec<Bytes>, Fault>;
}

/// The layers that are worth freeing, and whether each is wholly dead.
type Candidates = HashMap<LayerName, bool>;

pub(super) struct Collector<'a> {
    pub store: &'a Arc<Store>,
    pub inventory: Inventory,
    pub problems: Problems,
    marks: Marks,
    needs: Mutex<HashSet<String>>,
    /// Scopes in which something that could not be read may hold chunks. Nothing in them is freed.
    unsure: Mutex<HashSet<String>>,
}

impl Store {
    /// Deletes these manifests, and the booted and public ones that are neither kept nor needed. Then
    /// frees all that nothing holds. A manifest that is `expected` and missing counts as damage.
    /// Also returns the bytes that each scope then has, where an absent scope has none.
    ///
    /// Only one process may collect at a time, and its own writers count only if it is among the peers.
    pub async fn collect(
        self: &Arc<Self>,
        forget: Vec<Key>,
        expected: Vec<Key>,
        peers: &dyn Peers,
    ) -> Result<(Collection, HashMap<String, u64>), Fault> {
        let _alone = self.upkeep.write().await;
        let collected = self.collect_alone(forget, expected, peers).await;
        if collected.is_err() {
            // Or they would go on tracking until the next collection.
            let _ = peers.condemn(Vec::new()).await;
        }
        // Many are of snapshots that are gone, and the next collection finds the others in the cache.
        self.recent.lock().drop_chunks();
        collected
    }

    async fn collect_alone(
        self: &Arc<Self>,
        forget: Vec<Key>,
        expected: Vec<Key>,
        peers: &dyn Peers,
    ) -> Result<(Collection, HashMap<String, u64>), Fault> {
        peers.begin().await?;
        let mut report = Collection { manifests_deleted: forget.len() as u64, ..Collection::default() };
        self.delete_all(forget.iter().map(name::manifest).collect()).await?;

        let (inventory, (problems, marks, needs, unsure)) =
            (Inventory::of(self, "").await?, Default::default());
        let collector = Collector { store: self, inventory, problems, marks, needs, unsure };
        let Holdings { keep, mut maps } = peers.holdings().await?;
        report.manifests_deleted += collector.mark_manifests(expected, &keep).await?;
        // After the manifests, since one can be deleted or replaced while its last content is still in use.
        maps.extend(peers.holdings().await?.maps);
        collector.mark_maps(maps).await?;
        collector.sweep(peers, &mut report).await?;

        let mut stored: HashMap<_, _> =
            collector.inventory.bytes.into_keys().map(|scope| (scope, 0)).collect();
        stored.extend(Inventory::of(self, "").await?.bytes);
        Ok((Collection { problems: collector.problems.list(), ..report }, stored))
    }

    async fn delete_all(&self, objects: Vec<String>) -> Result<()> {
        for_each(objects, |object| async move { self.objects.delete(&object).await }).await
    }
}

impl Collector<'_> {
    /// Returns how many it deleted.
    async fn mark_manifests(&self, expected: Vec<Key>, keep: &[String]) -> Result<u64> {
        let manifests: HashSet<_> = self.inventory.manifests.iter().cloned().chain(expected).collect();
        let (kept, rest): (Vec<_>, Vec<_>) = manifests.into_iter().partition(|key| key.is_kept(keep));
        for_each(kept, |key| self.mark_manifest(key)).await?;
        let (needed, stale): (Vec<_>, Vec<_>) = rest
            .into_iter()
            .partition(|key| self.is_unsure(PUBLIC_SCOPE) || self.needs.lock().contains(&*key.id));
        for_each(needed, |key| self.mark_manifest(key)).await?;
        self.store.delete_all(stale.iter().map(name::manifest).collect()).await?;
        Ok(stale.len() as u64)
    }

    async fn mark_maps(&self, maps: Vec<HeldMap>) -> Result<()> {
        for_each(maps, |HeldMap { scope, root }| async move {
            let walked = self.marks.walk(self.store, &scope, &Node { bytes: root, ..Node::default() }).await;
            walked.or_else(|error| self.doubt(&scope, error, None))
        })
        .await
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

    fn candidates(&self, whereabouts: &Whereabouts) -> Candidates {
        let (layers, mut candidates) = (&self.inventory.layers, Candidates::new());
        for (name, (_, object)) in layers.iter().filter(|(_, (scope, _))| !self.is_unsure(scope)) {
            let chunks = whereabouts.chunks_in(name);
            let waste = object
                .size
                .saturating_sub(chunks.values().map(|length| u64::from(*length) + ENTRY as u64).sum());
            if chunks.is_empty() || (waste >= MIN_WASTE && waste >= object.size / 4) {
                candidates.insert(*name, chunks.is_empty());
            }
        }
        candidates
    }

    fn marker(&self, layer: &LayerName) -> String {
        Part::Condemnation.name(&self.inventory.layers[layer].0, layer)
    }

    /// Returns those that no writer will name again.
    async fn condemn(&self, candidates: &Candidates, peers: &dyn Peers) -> Result<Vec<LayerName>, Fault> {
        // One that a stopped collection left stays even if it is spared, since its deletion may be under way.
        let is_new = |name: &&LayerName| !self.inventory.condemnations.contains_key(*name);
        let markers: Vec<_> = candidates.keys().filter(is_new).map(|name| self.marker(name)).collect();
        for_each(markers, |marker| async move { self.store.objects.put(&marker, Bytes::new()).await })
            .await?;

        let names = candidates.keys().map(|name| Bytes::copy_from_slice(name)).collect();
        let spared: HashSet<_> = peers.condemn(names).await?.into_iter().collect();
        let (spared, condemned): (Vec<LayerName>, _) =
            candidates.keys().partition(|name| spared.contains(&name[..]));
        self.store.delete_all(spared.iter().filter(is_new).map(|name| self.marker(name)).collect()).await?;
        Ok(condemned)
    }

    async fn sweep(&self, peers: &dyn Peers, report: &mut Collection) -> Result<(), Fault> {
        let live: Live = std::mem::take(&mut self.marks.live.lock());
        let mut whereabouts = Whereabouts::read(self, &live).await?;
        let Inventory { layers, forwards, quarantines, condemnations, .. } = &self.inventory;
        let candidates = self.candidates(&whereabouts);
        let condemned = self.condemn(&candidates, peers).await?;
        // A condemned layer is gone by the time that these are deleted, or in quarantine.
        let mut unused: Vec<_> = condemned.iter().map(|name| self.marker(name)).collect();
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
        for (name, (scope, object)) in forwards.iter().chain(quarantines) {
            if is_unused(name) && !self.is_unsure(scope) {
                freed += object.size;
                unused.push(object.name.clone());
            }
        }
        for (name, (scope, object)) in condemnations {
            if !candidates.contains_key(name) && !self.is_unsure(scope) {
                unused.push(object.name.clone());
            }
        }
        self.store.delete_all(unused).await?;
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
