//! Finds the chunks that page maps hold. A node that many maps share is walked once.

use crate::{
    Result, Store,
    format::{
        layer::LayerName,
        node::{Chunk, Node},
    },
    store::scope_of,
};
use futures_util::future::join_all;
use parking_lot::Mutex;
use std::collections::HashMap;

/// For each layer that a map names, the offsets and stored lengths of the chunks that it names there.
pub type Live = HashMap<LayerName, HashMap<u32, u32>>;

#[derive(Default)]
pub struct Marks {
    pub live: Mutex<Live>,
    /// The scope of each of those layers.
    pub scopes: Mutex<HashMap<LayerName, String>>,
}

impl Marks {
    /// Returns those that were not marked yet.
    fn mark(&self, scope: &str, chunks: impl Iterator<Item = Chunk>) -> Vec<Chunk> {
        let mut live = self.live.lock();
        let is_new = |Chunk { place, .. }: &Chunk| {
            let chunks = live.entry(place.layer.name).or_insert_with(|| {
                self.scopes.lock().insert(place.layer.name, scope_of(&place.layer, scope).into());
                HashMap::new()
            });
            chunks.insert(place.offset, place.length).is_none()
        };
        chunks.filter(is_new).collect()
    }

    /// Goes on past a node that cannot be read, since other maps count on it for the nodes that it marked.
    pub async fn walk(&self, store: &Store, scope: &str, root: &Node) -> Result<()> {
        let mut result = Ok(());
        for group in self.mark(scope, root.branches().map(|(_, chunk)| chunk)) {
            let walk_group = async {
                let group = store.node(scope, Some(group)).await?;
                let walk_segment = async |segment| {
                    let segment = store.node(scope, Some(segment)).await;
                    segment.map(|segment| drop(self.mark(scope, segment.extents(0).map(|it| it.chunk))))
                };
                let segments = self.mark(scope, group.branches().map(|(_, chunk)| chunk));
                join_all(segments.into_iter().map(walk_segment)).await.into_iter().collect::<Result<()>>()
            };
            result = result.and(walk_group.await);
        }
        result
    }
}
