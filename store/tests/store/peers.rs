//! A collection's peers, as stores in this process.

use crate::rig::Rig;
use bytes::Bytes;
use coppice_proto::{Fault, pager::Holdings};
use coppice_store::{Key, Peers, Store};
use parking_lot::Mutex;
use std::sync::{
    Arc,
    atomic::{AtomicU64, Ordering::Relaxed},
};

static COLLECTIONS: AtomicU64 = AtomicU64::new(1);

#[derive(Clone)]
pub struct Pagers {
    /// A test can replace one, as a restart does.
    pub stores: Arc<Mutex<Vec<Arc<Store>>>>,
    collection: u64,
    forget: Vec<Key>,
}

impl Pagers {
    pub fn of(rigs: &[&Rig], forget: &[Key]) -> Pagers {
        let stores = Arc::new(Mutex::new(rigs.iter().map(|rig| rig.store.clone()).collect()));
        Pagers { stores, collection: COLLECTIONS.fetch_add(1, Relaxed), forget: forget.into() }
    }
}

#[tonic::async_trait]
impl Peers for Pagers {
    async fn begin(&self) -> Result<(), Fault> {
        let stores = self.stores.lock().clone();
        for store in stores {
            store.begin_collection(self.collection, &self.forget, || {}).await;
        }
        Ok(())
    }

    async fn holdings(&self) -> Result<Holdings, Fault> {
        // As a node agent does for its stock templates.
        let mut all = Holdings { keep: vec!["stock".into()], maps: Vec::new() };
        for store in self.stores.lock().iter() {
            let Holdings { keep, maps } = store.holdings(self.collection)?;
            all.keep.extend(keep);
            all.maps.extend(maps);
        }
        Ok(all)
    }

    async fn condemn(&self, layers: Vec<Bytes>) -> Result<Vec<Bytes>, Fault> {
        Ok(self
            .stores
            .lock()
            .iter()
            .flat_map(|store| store.condemn(self.collection, layers.clone()))
            .collect())
    }
}
