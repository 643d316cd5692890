//! Work that starts from a listing of the store: indexing, statistics, collection and verification.

mod collect;
mod mark;
mod repack;
mod verify;

use crate::{
    Error, Key, Result, Store,
    format::{
        layer::{self, Layer, LayerName, Table},
        name::{self, Name, Part},
    },
    objects::Listed,
};
use coppice_proto::{
    Id, PUBLIC_SCOPE,
    api::{Problem, StoreStats},
};
use futures_util::{StreamExt, TryStreamExt, stream};
use parking_lot::Mutex;
use std::{
    collections::{BTreeMap, HashMap},
    sync::Arc,
    time::Duration,
};
use tokio::sync::watch;

const AT_ONCE: usize = 16;
/// Most tables fit in this much of a layer's end.
const TAIL: u64 = 16 << 10;
/// How long the first writer of a scope waits for its index. A large one goes on loading meanwhile.
const INDEX_WAIT: Duration = Duration::from_secs(5);
const MAX_PROBLEMS: usize = 1000;
const MAX_AFFECTED: usize = 100;

/// A listing, sorted out.
#[derive(Default)]
struct Inventory {
    manifests: Vec<Key>,
    layers: HashMap<LayerName, (Id, Listed)>,
    forwards: HashMap<LayerName, (Id, Listed)>,
    quarantines: HashMap<LayerName, (Id, Listed)>,
    bytes: u64,
}

impl Inventory {
    async fn add(&mut self, store: &Store, folder: &str) -> Result<()> {
        for object in store.objects.list(folder).await? {
            let Some(name) = name::parse(&object.name) else { continue };
            self.bytes += object.size;
            match name {
                Name::Manifest(key) => self.manifests.push(key),
                Name::OfLayer(scope, part, layer) => {
                    let objects = match part {
                        Part::Layer => &mut self.layers,
                        Part::Forward => &mut self.forwards,
                        Part::Quarantine => &mut self.quarantines,
                    };
                    objects.insert(layer, (scope, object));
                }
            }
        }
        Ok(())
    }

    async fn of(store: &Store, folder: &str) -> Result<Inventory> {
        let mut inventory = Inventory::default();
        inventory.add(store, folder).await.map(|()| inventory)
    }
}

/// What is wrong, by object.
#[derive(Default)]
struct Problems(Mutex<BTreeMap<String, Problem>>);

impl Problems {
    /// Notes an error that is one object's fault, and passes any other on.
    fn note(&self, error: Error, affected: Option<&Key>) -> Result<()> {
        let (Error::NoSnapshot(object) | Error::Damaged { object, .. } | Error::Format { object, .. }) =
            &error
        else {
            return Err(error);
        };
        let mut problems = self.0.lock();
        let problem = problems.entry(object.clone()).or_insert_with(|| Problem {
            object: object.clone(),
            message: error.to_string(),
            affects: Vec::new(),
        });
        let id = affected
            .map(|key| if *key.scope == *PUBLIC_SCOPE { name::manifest(key) } else { key.id.to_string() });
        problem
            .affects
            .extend(id.filter(|id| problem.affects.len() < MAX_AFFECTED && !problem.affects.contains(id)));
        problem.affects.sort();
        Ok(())
    }

    fn list(&self) -> Vec<Problem> {
        self.0.lock().values().take(MAX_PROBLEMS).cloned().collect()
    }
}

/// Does a job for each item, several at a time, and stops at the first failure.
async fn for_each<T: Send, F: Future<Output = Result<()>> + Send>(
    items: Vec<T>,
    job: impl FnMut(T) -> F + Send,
) -> Result<()> {
    stream::iter(items).map(Ok).try_for_each_concurrent(AT_ONCE, job).await
}

impl Store {
    /// Lets writers deduplicate against what the scope held before this process started.
    pub(crate) async fn load_index(self: &Arc<Self>, scope: &Id) {
        let load = || {
            let (store, scope, (done, loaded)) = (self.clone(), scope.clone(), watch::channel(()));
            tokio::spawn(async move {
                let mut loading = std::pin::pin!(store.index_layers(&scope));
                let early = tokio::time::timeout(INDEX_WAIT, &mut loading).await;
                drop(done);
                if let Err(error) = if let Ok(result) = early { result } else { loading.await } {
                    tracing::warn!("cannot index the layers of {scope}: {error}");
                    store.indexed.lock().remove(&scope);
                }
            });
            loaded
        };
        let mut loaded = self.indexed.lock().entry(scope.clone()).or_insert_with(load).clone();
        let _ = loaded.changed().await;
    }

    /// Newest first, until the index is full.
    async fn index_layers(&self, scope: &Id) -> Result<()> {
        let _no_collection = self.upkeep.read().await;
        let Inventory { layers, forwards, quarantines, .. } =
            Inventory::of(self, &format!("{scope}/")).await?;
        // A layer that has a forward is on its way out.
        let is_usable = |name: &LayerName| !forwards.contains_key(name) && !quarantines.contains_key(name);
        let mut layers: Vec<_> = layers.into_iter().filter(|(name, _)| is_usable(name)).collect();
        layers.sort_by_key(|(_, (_, object))| -object.modified);
        for_each(layers, |(name, (_, object))| async move {
            if self.index.lock().is_full() {
                return Ok(());
            }
            match self.read_table(&name, &object).await {
                Ok(table) => {
                    let quarantined = self.quarantined.lock();
                    if !quarantined.contains(&name) {
                        let layer =
                            Layer { name, public: **scope == *PUBLIC_SCOPE, encrypted: table.encrypted };
                        self.index.lock().add_older(layer, &table);
                    }
                }
                Err(error @ (Error::Damaged { .. } | Error::Format { .. })) => tracing::warn!("{error}"),
                Err(error) => return Err(error),
            }
            Ok(())
        })
        .await
    }

    async fn read_table(&self, name: &LayerName, object: &Listed) -> Result<Table> {
        let read = async |length: u64| {
            let range = object.size.saturating_sub(length)..object.size.max(1);
            Result::Ok(self.objects.get(&object.name, Some(range)).await?.unwrap_or_default())
        };
        let mut tail = read(TAIL).await?;
        let length = layer::table_length(&tail, &object.name)?;
        if length > tail.len() {
            tail = read(length as u64).await?;
        }
        layer::read_table(&tail, object.size, name, &object.name)
    }

    /// A whole layer, from the store itself.
    async fn read_layer(&self, name: &LayerName, object: &Listed) -> Result<(bytes::Bytes, Table)> {
        let bytes = self
            .objects
            .get(&object.name, None)
            .await?
            .ok_or_else(|| Error::damaged(&object.name, "is missing"))?;
        let table = layer::read_table(&bytes, bytes.len() as u64, name, &object.name)?;
        Ok((bytes, table))
    }

    pub async fn stats(&self, scope: &Id) -> Result<StoreStats> {
        let (own, usage) = (Inventory::of(self, &format!("{scope}/")).await?, self.cache.usage());
        Ok(StoreStats {
            manifests: own.manifests.len() as u64,
            layers: own.layers.len() as u64,
            stored_bytes: own.bytes,
            public_bytes: Inventory::of(self, &format!("{PUBLIC_SCOPE}/")).await?.bytes,
            encrypted: self.encrypts(scope),
            cached_bytes: usage.cached,
            pending_bytes: usage.pending,
            cache_limit_bytes: self.cache.limit,
            fetched_bytes: usage.fetched,
        })
    }
}
