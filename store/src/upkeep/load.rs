//! Fills the index from the store, so that writers deduplicate against what other processes have written.

use super::{Inventory, for_each};
use crate::{
    Error, Result, Store,
    format::layer::{self, Layer, LayerName, Table},
    objects::Listed,
};
use coppice_proto::{Id, PUBLIC_SCOPE};
use std::{
    sync::Arc,
    time::{Duration, Instant},
};
use tokio::sync::watch;

/// Most tables fit in this much of a layer's end.
const TAIL: u64 = 16 << 10;
/// How long a writer waits for its scope's index. A large one goes on loading meanwhile.
const INDEX_WAIT: Duration = Duration::from_secs(5);
/// A load that met a collection is repeated, but no sooner than this many times as long as it took.
const REST: u32 = 10;

impl Store {
    /// The next writer of each scope reads anew which layers there are, and which are damaged.
    pub fn refresh_index(&self) {
        self.indexed.lock().clear();
    }

    /// Brings the index up to date with the scope, unless that has been done since the last refresh.
    pub(crate) async fn load_index(self: &Arc<Self>, scope: &Id) {
        let load = || {
            let (done, loaded) = watch::channel(());
            tokio::spawn(self.clone().load(scope.clone(), done));
            loaded
        };
        let mut loaded = self.indexed.lock().entry(scope.clone()).or_insert_with(load).clone();
        let _ = loaded.changed().await;
    }

    /// Writers wait until `done` is dropped.
    async fn load(self: Arc<Self>, scope: Id, done: watch::Sender<()>) {
        let (started, mut loading) = (Instant::now(), std::pin::pin!(self.index_layers(&scope)));
        let early = tokio::time::timeout(INDEX_WAIT, &mut loading).await;
        drop(done);
        match if let Ok(result) = early { result } else { loading.await } {
            Ok(true) => return,
            Ok(false) => tokio::time::sleep(started.elapsed() * REST).await,
            Err(error) => tracing::warn!("cannot index the layers of {scope}: {error}"),
        }
        self.indexed.lock().remove(&scope);
    }

    /// Newest first, until the index is full. Returns false if a collection has yet to finish with the scope.
    async fn index_layers(&self, scope: &Id) -> Result<bool> {
        let mut known = self.index.lock().begin_load(scope);
        let loaded = async {
            let Inventory { mut layers, forwards, quarantines, condemnations, .. } =
                Inventory::of(self, &format!("{scope}/")).await?;
            // A layer that has a forward is on its way out.
            for unusable in forwards.keys().chain(quarantines.keys()).chain(condemnations.keys()) {
                layers.remove(unusable);
            }
            known.retain(|name| !layers.contains_key(name));
            self.index.lock().remove(&known);
            let mut layers: Vec<_> = layers.into_iter().collect();
            layers.sort_by_key(|(_, (_, object))| -object.modified);
            for_each(layers, |(name, (_, object))| self.index_layer(scope, name, object)).await?;
            Ok(condemnations.is_empty())
        }
        .await;
        self.index.lock().end_load();
        loaded
    }

    async fn index_layer(&self, scope: &Id, name: LayerName, object: Listed) -> Result<()> {
        if !self.index.lock().wants(&name) || self.quarantined.lock().contains(&name) {
            return Ok(());
        }
        match self.read_table(&name, &object).await {
            Ok(Some(table)) => {
                let layer = Layer { name, public: **scope == *PUBLIC_SCOPE, encrypted: table.encrypted };
                self.index.lock().add_listed(scope, layer, &table);
            }
            // A listing takes time, and can have a collected layer without the marker that went after it.
            Ok(None) => {}
            Err(error @ (Error::Damaged { .. } | Error::Format { .. })) => tracing::warn!("{error}"),
            Err(error) => return Err(error),
        }
        Ok(())
    }

    /// From the store itself. `None` if the layer is gone.
    async fn read_table(&self, name: &LayerName, object: &Listed) -> Result<Option<Table>> {
        let read = |length: u64| {
            self.objects.get(&object.name, Some(object.size.saturating_sub(length)..object.size.max(1)))
        };
        let Some(tail) = read(TAIL).await? else { return Ok(None) };
        let length = layer::table_length(&tail, &object.name)?;
        let tail = if length > tail.len() { read(length as u64).await? } else { Some(tail) };
        tail.map(|tail| layer::read_table(&tail, object.size, name, &object.name)).transpose()
    }
}
