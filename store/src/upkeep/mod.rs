//! Work that starts from a listing of the store: indexing, statistics, collection and verification.

mod collect;
mod load;
mod mark;
mod peer;
mod repack;
mod verify;

pub use collect::Peers;

use crate::{
    Error, Key, Result, Store,
    format::{
        layer::{self, LayerName, Table},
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
use std::collections::{BTreeMap, HashMap};

const AT_ONCE: usize = 16;
const MAX_PROBLEMS: usize = 1000;
const MAX_AFFECTED: usize = 100;

/// A listing, sorted out.
#[derive(Default)]
struct Inventory {
    manifests: Vec<Key>,
    layers: HashMap<LayerName, (Id, Listed)>,
    forwards: HashMap<LayerName, (Id, Listed)>,
    quarantines: HashMap<LayerName, (Id, Listed)>,
    condemnations: HashMap<LayerName, (Id, Listed)>,
    /// By scope.
    bytes: HashMap<String, u64>,
}

impl Inventory {
    async fn add(&mut self, store: &Store, folder: &str) -> Result<()> {
        for object in store.objects.list(folder).await? {
            let Some(name) = name::parse(&object.name) else { continue };
            let (Name::Manifest(Key { scope, .. }) | Name::OfLayer(scope, ..)) = &name;
            *self.bytes.entry(scope.to_string()).or_default() += object.size;
            match name {
                Name::Manifest(key) => self.manifests.push(key),
                Name::OfLayer(scope, part, layer) => {
                    let objects = match part {
                        Part::Layer => &mut self.layers,
                        Part::Forward => &mut self.forwards,
                        Part::Quarantine => &mut self.quarantines,
                        Part::Condemnation => &mut self.condemnations,
                    };
                    objects.insert(layer, (scope, object));
                }
            }
        }
        Ok(())
    }

    fn total_bytes(&self) -> u64 {
        self.bytes.values().sum()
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

    /// Only the figures for this process's cache.
    pub(crate) fn cache_stats(&self) -> StoreStats {
        let usage = self.cache.usage();
        StoreStats {
            cached_bytes: usage.cached,
            pending_bytes: usage.pending,
            cache_limit_bytes: self.cache.limit,
            fetched_bytes: usage.fetched,
            ..StoreStats::default()
        }
    }

    pub async fn stats(&self, scope: &Id) -> Result<StoreStats> {
        let own = Inventory::of(self, &format!("{scope}/")).await?;
        Ok(StoreStats {
            manifests: own.manifests.len() as u64,
            layers: own.layers.len() as u64,
            stored_bytes: own.total_bytes(),
            public_bytes: Inventory::of(self, &format!("{PUBLIC_SCOPE}/")).await?.total_bytes(),
            encrypted: self.encrypts(scope),
            ..self.cache_stats()
        })
    }
}
