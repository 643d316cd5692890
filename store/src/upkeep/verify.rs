//! Verification: it reads every layer from the store itself, then checks every manifest against them.

use super::{Inventory, Problems, for_each};
use crate::{
    Error, Key, Result, Store,
    format::{
        Digest,
        layer::{LayerName, Place},
        name::{self, Part},
        node::{Chunk, Node},
    },
    objects::Listed,
    reader::{MAX_CHUNK, Moves},
    store::scope_of,
};
use coppice_proto::{Id, PUBLIC_SCOPE, api::Verification};
use futures_util::{FutureExt, future::BoxFuture};
use parking_lot::Mutex;
use std::{
    collections::{BTreeMap, HashMap, HashSet},
    sync::Arc,
};

/// The damage below a node, by object.
type Faults = BTreeMap<String, Error>;

/// The chunks of a layer that match their names, by offset, and what is wrong with the rest of it.
#[derive(Default)]
struct Checked {
    sound: HashMap<u32, u64>,
    damage: Option<Error>,
}

struct Verifier<'a> {
    store: &'a Store,
    problems: Problems,
    layers: Mutex<HashMap<LayerName, Checked>>,
    forwards: Mutex<HashMap<LayerName, Result<Arc<Moves>>>>,
    nodes: Mutex<HashMap<Place, Faults>>,
}

/// Enough of a name to tell one chunk from another.
fn short(digest: &Digest) -> u64 {
    digest.first_chunk().map_or(0, |start| u64::from_le_bytes(*start))
}

impl Store {
    /// Checks `scope` and the public scope. Each of `expected` must have a manifest in `scope`.
    pub async fn verify(&self, scope: &Id, expected: Vec<Id>) -> Result<Verification> {
        let _no_collection = self.upkeep.read().await;
        // Manifests are listed first, so that all their layers are in the second listing.
        let (mut first, mut second) = (Inventory::default(), Inventory::default());
        for (inventory, folder) in [(&mut first, "snapshots/"), (&mut second, "")] {
            for scope in HashSet::from([&**scope, PUBLIC_SCOPE]) {
                inventory.add(self, &format!("{scope}/{folder}")).await?;
            }
        }
        let report = Verification {
            manifests: first.manifests.len() as u64,
            layers: second.layers.len() as u64,
            read_bytes: second.total_bytes(),
            problems: Vec::new(),
        };
        let (problems, layers, forwards, nodes) = Default::default();
        let verifier = &Verifier { store: self, problems, layers, forwards, nodes };
        let layers = second.layers.into_iter().collect();
        for_each(layers, |(name, (scope, object))| async move {
            verifier.check_layer(&scope, name, &object).await
        })
        .await?;
        for_each(second.forwards.into_iter().collect(), |(name, (scope, _))| async move {
            let moves = self.read_forward(&scope, &name).await;
            verifier.forwards.lock().insert(name, moves.clone());
            moves.map(drop).or_else(|error| verifier.problems.note(error, None))
        })
        .await?;

        let mut keys: HashSet<_> = first.manifests.into_iter().collect();
        keys.extend(expected.into_iter().map(|id| Key { scope: scope.clone(), id }));
        let listed = &keys;
        for_each(
            keys.iter().cloned().collect(),
            |key| async move { verifier.check_manifest(&key, listed).await },
        )
        .await?;
        Ok(Verification { problems: verifier.problems.list(), ..report })
    }
}

impl Verifier<'_> {
    async fn check_layer(&self, scope: &str, name: LayerName, object: &Listed) -> Result<()> {
        let checked = match self.store.read_layer(&name, object).await {
            Err(damage) => Checked { damage: Some(damage), ..Checked::default() },
            Ok((bytes, table)) => {
                let (cipher, object) = (self.store.cipher(scope, table.encrypted), object.name.clone());
                tokio::task::spawn_blocking(move || {
                    let mut checked = Checked::default();
                    for entry in table.entries {
                        if entry
                            .of(&bytes)
                            .and_then(|stored| cipher.open(&entry.digest, stored, MAX_CHUNK))
                            .is_some()
                        {
                            checked.sound.insert(entry.offset, short(&entry.digest));
                        } else {
                            let how = format!("does not match its hash, at byte {}", entry.offset);
                            checked.damage.get_or_insert(Error::damaged(&object, how));
                        }
                    }
                    checked
                })
                .await?
            }
        };
        if let Some(damage) = checked.damage.clone() {
            self.problems.note(damage, None)?;
            self.store.quarantine(scope, name).await;
        }
        self.layers.lock().insert(name, checked);
        Ok(())
    }

    async fn check_manifest(&self, key: &Key, listed: &HashSet<Key>) -> Result<()> {
        let manifest = match self.store.read_manifest(key).await {
            Ok(manifest) => manifest,
            Err(error) => return self.problems.note(error, Some(key)),
        };
        let needs = manifest
            .needs
            .iter()
            .filter_map(|id| Some(Key { scope: PUBLIC_SCOPE.parse().ok()?, id: id.parse().ok()? }));
        for missing in needs.filter(|need| !listed.contains(need)).collect::<Vec<_>>() {
            self.problems.note(Error::NoSnapshot(name::manifest(&missing)), Some(key))?;
        }
        for bytes in manifest.disks.into_iter().chain([manifest.ram]) {
            let groups: Vec<_> = Node { bytes, ..Node::default() }.branches().collect();
            for (_, group) in groups {
                for (_, error) in self.check_node(&key.scope, group, true).await? {
                    self.problems.note(error, Some(key))?;
                }
            }
        }
        Ok(())
    }

    fn check_node<'a>(
        &'a self,
        scope: &'a str,
        chunk: Chunk,
        is_group: bool,
    ) -> BoxFuture<'a, Result<Faults>> {
        async move {
            if let Some(faults) = self.nodes.lock().get(&chunk.place) {
                return Ok(faults.clone());
            }
            let mut faults = self.check_chunk(scope, &chunk).await?;
            if faults.is_empty() {
                let node = self.store.node(scope, Some(chunk)).await?;
                if is_group {
                    for (_, segment) in node.branches() {
                        faults.extend(self.check_node(scope, segment, false).await?);
                    }
                } else {
                    for extent in node.extents(0) {
                        faults.extend(self.check_chunk(scope, &extent.chunk).await?);
                    }
                }
            }
            self.nodes.lock().insert(chunk.place, faults.clone());
            Ok(faults)
        }
        .boxed()
    }

    async fn check_chunk(&self, scope: &str, chunk: &Chunk) -> Result<Faults> {
        let scope = scope_of(&chunk.place.layer, scope);
        let place = match self.forwards.lock().get(&chunk.place.layer.name) {
            None => chunk.place,
            Some(Ok(moves)) => moves.apply(chunk.place),
            Some(Err(error)) => {
                return Ok([(Part::Forward.name(scope, &chunk.place.layer.name), error.clone())].into());
            }
        };
        let (name, object) = (place.layer.name, || Part::Layer.name(scope, &place.layer.name));
        // It is missing, or newer than the listing: a volume's manifest can have been replaced since.
        if !self.layers.lock().contains_key(&name) {
            self.check_layer(scope, name, &Listed { name: object(), size: 0, modified: 0 }).await?;
        }
        let checked = &self.layers.lock()[&name];
        if checked.sound.get(&place.offset) == Some(&short(&chunk.digest)) {
            return Ok(Faults::new());
        }
        let damage = checked
            .damage
            .clone()
            .unwrap_or_else(|| Error::damaged(object(), "lacks a chunk that a map names"));
        Ok([(object(), damage)].into())
    }
}
