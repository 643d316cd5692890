//! Packs new chunks into layers, and uploads those while it goes on.

use crate::{
    Result, Store,
    format::{
        Digest,
        cipher::Cipher,
        layer::{Builder, Layer, LayerName, Place},
        name::Part,
        node::{Chunk, OWN_LAYER},
    },
};
use coppice_proto::{Id, PUBLIC_SCOPE};
use std::{
    collections::{HashMap, HashSet},
    sync::Arc,
};
use tokio::task::JoinSet;

const LAYER_SIZE: usize = 8 << 20;

/// It pins every layer that it names, so it must be kept until something else holds what it wrote.
///
/// A layer has no name until it is full. Chunks in it have its number instead, until [`Self::settle`].
pub struct Writer {
    pub store: Arc<Store>,
    pub scope: Id,
    encrypted: bool,
    cipher: Cipher,
    layer: Builder,
    sealed: Vec<LayerName>,
    written: HashMap<Digest, Place>,
    pins: HashSet<LayerName>,
    uploads: JoinSet<Result<()>>,
    pub stored_bytes: u64,
}

impl Writer {
    pub fn new(store: &Arc<Store>, scope: &Id, encrypted: bool) -> Writer {
        let (layer, sealed, written, pins, uploads, stored_bytes) = Default::default();
        let (store, scope, cipher) = (store.clone(), scope.clone(), store.cipher(scope, encrypted));
        Writer { store, scope, encrypted, cipher, layer, sealed, written, pins, uploads, stored_bytes }
    }

    /// Stores the pages, unless the scope has them.
    pub async fn put(&mut self, pages: &[u8]) -> Result<Chunk> {
        let digest = self.cipher.name(pages);
        if let Some(place) = self.written.get(&digest).copied().or_else(|| self.find_and_pin(&digest)) {
            return Ok(Chunk { digest, place });
        }
        let place = self.add(digest, &self.cipher.seal(&digest, pages)?, false).await?;
        self.written.insert(digest, place);
        Ok(Chunk { digest, place })
    }

    fn find_and_pin(&mut self, digest: &Digest) -> Option<Place> {
        let mut index = self.store.index.lock();
        let place = index.find(digest)?;
        if self.pins.insert(place.layer.name) {
            index.pin(place.layer.name);
        }
        Some(place)
    }

    /// The chunks in it must have been settled since the last chunk was added.
    pub async fn put_node(&mut self, node: Vec<u8>) -> Result<Chunk> {
        let digest = self.cipher.name(&node);
        let place = self.add(digest, &self.cipher.seal(&digest, &node)?, true).await?;
        self.store.recent.lock().keep(digest, node.into());
        Ok(Chunk { digest, place })
    }

    /// Adds bytes that are in their stored form already.
    pub async fn add(&mut self, digest: Digest, stored: &[u8], is_node: bool) -> Result<Place> {
        let layer = self.layer_named((self.sealed.len() as u128 + 1).to_le_bytes());
        let place =
            Place { layer, offset: self.layer.add(digest, stored, is_node), length: stored.len() as u32 };
        if self.layer.size() >= LAYER_SIZE {
            self.upload().await?;
        }
        Ok(place)
    }

    /// Gives a place its layer's name, as the next node to be added must spell it.
    pub fn settle(&self, mut place: Place) -> Place {
        if let Ok(number) = u32::try_from(u128::from_le_bytes(place.layer.name)) {
            place.layer.name = *self.sealed.get((number as usize).wrapping_sub(1)).unwrap_or(&OWN_LAYER);
        }
        place
    }

    /// Makes every chunk durable.
    pub async fn commit(&mut self) -> Result<()> {
        if self.layer.size() > 0 {
            self.upload().await?;
        }
        while let Some(uploaded) = self.uploads.join_next().await {
            uploaded??;
        }
        Ok(())
    }

    fn layer_named(&self, name: LayerName) -> Layer {
        Layer { name, public: *self.scope == *PUBLIC_SCOPE, encrypted: self.encrypted }
    }

    async fn upload(&mut self) -> Result<()> {
        let turn = self.store.uploads.clone().acquire_owned().await;
        while let Some(uploaded) = self.uploads.try_join_next() {
            uploaded??;
        }
        let (name, bytes, table) = std::mem::take(&mut self.layer).finish(self.encrypted);
        self.store.index.lock().pin(name);
        self.pins.insert(name);
        self.sealed.push(name);
        self.stored_bytes += bytes.len() as u64;
        let (store, scope, layer) = (self.store.clone(), self.scope.clone(), self.layer_named(name));
        self.uploads.spawn(async move {
            store.objects.put(&Part::Layer.name(&scope, &name), bytes.clone()).await?;
            store.index.lock().add(&scope, layer, &table);
            tokio::task::spawn_blocking(move || store.cache.insert(&name, 0, &bytes)).await?;
            drop(turn);
            Ok(())
        });
        Ok(())
    }
}

impl Drop for Writer {
    fn drop(&mut self) {
        // After a failure, uploads that are still going may yet enter the index, so their pins must outlast them.
        let (store, pins, mut uploads) =
            (self.store.clone(), std::mem::take(&mut self.pins), std::mem::take(&mut self.uploads));
        let unpin = move || pins.into_iter().for_each(|layer| store.index.lock().unpin(layer));
        if uploads.is_empty() {
            return unpin();
        }
        tokio::spawn(async move {
            while uploads.join_next().await.is_some() {}
            unpin();
        });
    }
}
