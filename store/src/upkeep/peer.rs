//! A pager's part in a collection. `collect.rs` gives the protocol.

use crate::{Key, Store};
use bytes::Bytes;
use coppice_proto::{
    Code, Fault,
    pager::{HeldMap, Holdings},
};
use std::{
    collections::BTreeSet,
    sync::{Weak, atomic::Ordering::SeqCst},
};

impl Store {
    /// Returns once no manifest of `forget` can be written from here. `let_go` is called before the
    /// tracking starts, to drop what is only cached.
    pub async fn begin_collection(&self, collection: u64, forget: &[Key], let_go: impl FnOnce()) {
        for key in forget {
            self.forget(key).await;
        }
        let_go();
        self.index.lock().begin_collection(collection);
    }

    /// Fails unless this process has tracked the collection from its beginning.
    pub fn holdings(&self, collection: u64) -> Result<Holdings, Fault> {
        // First, so that a snapshot being opened either is in this answer or reads its manifest again.
        self.inquiries.fetch_add(1, SeqCst);
        let maps = self.index.lock().held_maps(collection).ok_or_else(|| {
            Code::Unavailable.because("a pager missed the start of this collection; run it again")
        })?;
        let open: Vec<_> = self.open.lock().values().filter_map(Weak::upgrade).collect();
        let mut keep = BTreeSet::new();
        for snapshot in open {
            keep.extend(snapshot.key.is_cache().then(|| snapshot.key.id.to_string()));
            // Its manifest, which says so too, may be newer than the collector's listing.
            keep.extend(snapshot.contents.needs.iter().cloned());
        }
        let maps = maps.into_iter().map(|(scope, root)| HeldMap { scope: scope.to_string(), root });
        Ok(Holdings { keep: keep.into_iter().collect(), maps: maps.collect() })
    }

    /// Ends the tracking, and returns the layers that must stay: all, if it has not tracked this collection.
    pub fn condemn(&self, collection: u64, mut layers: Vec<Bytes>) -> Vec<Bytes> {
        let names = layers.iter().filter_map(|name| name[..].try_into().ok()).collect();
        let condemned = self.index.lock().condemn(collection, names);
        self.refresh_index();
        layers.retain(|name| !condemned.contains(&name[..]));
        layers
    }
}
