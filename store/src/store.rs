//! One installation's store: its objects, its keys, and what this process knows about them.

use crate::{
    Error, Key, Result, Snapshot,
    cache::Cache,
    format::{
        cipher::Cipher,
        envelope,
        layer::{Layer, LayerName},
        name::{self, CATALOG, OWNER},
    },
    index::Index,
    objects::{self, Objects},
    reader::Recent,
};
use coppice_proto::{Code, Fault, Id, PUBLIC_SCOPE, pager::Settings, store::Manifest};
use parking_lot::Mutex;
use std::{
    collections::{HashMap, HashSet},
    io,
    path::PathBuf,
    sync::{Arc, Weak, atomic::AtomicU64},
    time::Duration,
};
use tokio::sync::{RwLock, Semaphore, watch};

const OWNER_FORMAT: &str = "coppice store 2";
/// Each holds a layer in memory.
const UPLOADS_AT_ONCE: usize = 16;
const WRITERS_AT_ONCE: usize = 8;

pub struct Options {
    pub cache_folder: PathBuf,
    pub cache_bytes: u64,
    /// Whether teams' new data is encrypted. Either kind is always read.
    pub encrypt: bool,
    /// The store's own, which is derived from the installation's.
    pub master_key: [u8; 32],
}

pub struct Store {
    pub(crate) objects: Arc<dyn Objects>,
    pub(crate) cache: Arc<Cache>,
    pub(crate) encrypt: bool,
    pub(crate) master_key: [u8; 32],
    pub(crate) recent: Mutex<Recent>,
    pub(crate) index: Mutex<Index>,
    /// The scopes whose layers have been read into the index since it was last refreshed, or are being.
    pub(crate) indexed: Mutex<HashMap<Id, watch::Receiver<()>>>,
    pub(crate) quarantined: Mutex<HashSet<LayerName>>,
    /// The snapshots that someone holds, stored or not.
    pub(crate) open: Mutex<HashMap<Key, Weak<Snapshot>>>,
    /// Rises when a collector asks what is held. A manifest read before that and opened after it may
    /// have been deleted or replaced, with nothing to keep its chunks.
    pub(crate) inquiries: AtomicU64,
    /// Collection has it alone, and verification shares it.
    pub(crate) upkeep: RwLock<()>,
    pub(crate) uploads: Arc<Semaphore>,
    pub(crate) writers: Arc<Semaphore>,
}

/// The scope that holds a layer which a map of `scope` names.
pub(crate) fn scope_of<'a>(layer: &Layer, scope: &'a str) -> &'a str {
    if layer.public { PUBLIC_SCOPE } else { scope }
}

impl Store {
    pub fn open(objects: Arc<dyn Objects>, options: Options) -> Result<Arc<Store>> {
        Ok(Arc::new(Store {
            cache: Cache::open(objects.clone(), options.cache_folder, options.cache_bytes)?,
            objects,
            encrypt: options.encrypt,
            master_key: options.master_key,
            recent: Recent::new().into(),
            index: Index::new().into(),
            indexed: Mutex::default(),
            quarantined: Mutex::default(),
            open: Mutex::default(),
            inquiries: AtomicU64::default(),
            upkeep: RwLock::default(),
            uploads: Semaphore::new(UPLOADS_AT_ONCE).into(),
            writers: Semaphore::new(WRITERS_AT_ONCE).into(),
        }))
    }

    /// Opens the store that the settings name, without claiming it.
    pub async fn connect(settings: &Settings, cache_folder: PathBuf) -> Result<Arc<Store>> {
        let options = Options {
            cache_folder,
            cache_bytes: settings.cache_bytes,
            encrypt: settings.encrypt,
            master_key: settings.master_key[..].try_into().map_err(io::Error::other)?,
        };
        Store::open(objects::open(&settings.url, settings.endpoint.as_deref()).await?, options)
    }

    pub fn objects(&self) -> &Arc<dyn Objects> {
        &self.objects
    }

    /// Fails during an outage. Work on the whole store is better refused than left waiting.
    pub async fn check_reachable(&self) -> std::result::Result<(), Fault> {
        let mut probe = self.objects.get(OWNER, None);
        loop {
            if let Ok(answer) = tokio::time::timeout(Duration::from_millis(100), &mut probe).await {
                return Ok(answer.map(drop)?);
            }
            if let Some(outage) = self.objects.outage() {
                return Err(Code::Unavailable.because(outage));
            }
        }
    }

    /// Marks a new store as this installation's, and refuses another's: two would collect each other's
    /// uploads. `last_url` is where this one has kept snapshots before, if it has.
    pub async fn claim(&self, url: &str, last_url: Option<&str>) -> Result<()> {
        let mark = hex::encode(blake3::derive_key("coppice store owner v1", &self.master_key));
        let Some(found) = self.objects.get(OWNER, None).await? else {
            return match last_url {
                None => self.objects.put(OWNER, format!("{OWNER_FORMAT}\n{mark}\n").into()).await,
                Some(last) => Err(Error::Objects(format!(
                    "this installation kept its snapshots in {last}, and they are not in {url}; set store.url back, or copy every object over"
                ))),
            };
        };
        match String::from_utf8_lossy(&found).lines().collect::<Vec<_>>()[..] {
            [OWNER_FORMAT, found] if found == mark => Ok(()),
            [format, ..] if format != OWNER_FORMAT && format.starts_with("coppice store ") => {
                Err(Error::Format { object: OWNER.into(), format: format!("{format:.40}") })
            }
            _ => Err(Error::Objects(format!(
                "{url} belongs to an installation with another master-key; use that key, or give store.url a prefix of its own"
            ))),
        }
    }

    /// Refuses a store that another catalog uses: each would collect what the other keeps.
    pub async fn claim_for_catalog(&self, url: &str, id: &str) -> Result<()> {
        match self.objects.get(CATALOG, None).await? {
            None => self.objects.put(CATALOG, id.to_owned().into()).await,
            Some(found) if found == id => Ok(()),
            Some(_) => Err(Error::Objects(format!(
                "{url} is the store of another database's cluster; check database.url and store.url"
            ))),
        }
    }

    pub(crate) fn cipher(&self, scope: &str, encrypted: bool) -> Cipher {
        Cipher::new(scope, encrypted.then_some(&self.master_key))
    }

    /// Whether what is now written to `scope` is encrypted.
    pub(crate) fn encrypts(&self, scope: &str) -> bool {
        self.encrypt && scope != PUBLIC_SCOPE
    }

    pub(crate) async fn read_manifest(&self, key: &Key) -> Result<Manifest> {
        let object = name::manifest(key);
        let bytes =
            self.objects.get(&object, None).await?.ok_or_else(|| Error::NoSnapshot(object.clone()))?;
        envelope::unwrap(envelope::MANIFEST, &object, &bytes, |encrypted| self.cipher(&key.scope, encrypted))
    }

    /// Returns its size.
    pub(crate) async fn write_manifest(&self, key: &Key, manifest: &Manifest) -> Result<u64> {
        let (object, encrypted) = (name::manifest(key), self.encrypts(&key.scope));
        let cipher = self.cipher(&key.scope, encrypted);
        let bytes = envelope::wrap(envelope::MANIFEST, &object, manifest, &cipher, encrypted)?;
        self.objects.put(&object, bytes.clone()).await.map(|()| bytes.len() as u64)
    }
}
