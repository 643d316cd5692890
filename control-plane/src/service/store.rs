//! The store as a whole: its statistics, its collection and its verification. Only a replica deletes from it.

use super::{Caller, Service, access::Role};
use crate::{Result, SECOND, now};
use bytes::Bytes;
use coppice_proto::{
    Code, PUBLIC_SCOPE, api,
    node::{self, CollectRequest, HoldingsRequest, SnapshotKey},
    pager::{Holdings, Layers, Settings},
};
use coppice_store::{Key, Peers, Store};
use std::sync::Arc;

/// The lock that a collection holds, and whatever must not see one halfway.
pub(super) const COLLECTION: &str = "collection";
/// Settings that hold the times of the last one.
pub(super) const LAST_BEGUN: &str = "collection begun";
pub(super) const LAST_ENDED: &str = "collection ended";
const CLAIMED_URL: &str = "store";
/// A copy of the catalog gets a new one.
const CATALOG_ID: &str = "catalog";
/// It holds only the nodes of page maps.
const CACHE_BYTES: u64 = 256 << 20;

impl Caller {
    pub async fn get_store_stats(self, _: api::Empty) -> Result<api::StoreStats> {
        let service = &self.service;
        let mut stats = service.reachable_store().await?.stats(&self.team.parse()?).await?;
        (stats.cached_bytes, stats.pending_bytes, stats.cache_limit_bytes, stats.fetched_bytes) =
            (0, 0, 0, 0);
        // The caches are shared by all teams.
        let nodes = if self.is_operator() { service.view.up() } else { Vec::new() };
        let infos = service.ask_each(&nodes, |mut node| async move { node.info(node::Empty {}).await }).await;
        for cache in infos.into_iter().flatten().filter_map(|info| info.cache) {
            stats.cached_bytes += cache.cached_bytes;
            stats.pending_bytes += cache.pending_bytes;
            stats.cache_limit_bytes += cache.cache_limit_bytes;
            stats.fetched_bytes += cache.fetched_bytes;
        }
        Ok(stats)
    }

    pub async fn collect_store(self, _: api::Empty) -> Result<api::Collection> {
        self.need_operator()?;
        // It goes on if the caller hangs up, so that the next one does not race with its last deletions.
        tokio::spawn(self.service.collect()).await.map_err(|panic| Code::Internal.because(panic))?
    }

    pub async fn verify_store(self, _: api::Empty) -> Result<api::Verification> {
        self.need(Role::Admin)?;
        let (service, _alone) = (&self.service, self.service.lock(COLLECTION.into()).await?);
        let expected =
            service.catalog.durable_ids().await?.into_iter().filter(|(team, _)| *team == self.team);
        let expected = expected.map(|(_, id)| id.parse()).collect::<Result<_>>()?;
        let verification = service.reachable_store().await?.verify(&self.team.parse()?, expected).await?;
        if !verification.problems.is_empty() {
            service
                .ask_each(
                    &service.view.up(),
                    |mut node| async move { node.refresh_index(node::Empty {}).await },
                )
                .await;
        }
        Ok(verification)
    }
}

/// Every node's pager, for one collection.
struct Pagers<'a> {
    service: &'a Service,
    request: CollectRequest,
    /// Booted snapshots that stay whatever the nodes say.
    keep: Vec<String>,
}

impl Pagers<'_> {
    /// Read anew at each step, since a node that has just joined may be writing too.
    async fn nodes(&self) -> Result<Vec<String>> {
        // One that has joined and not yet reported counts as down.
        let mut nodes = self.service.catalog.nodes_changed_since(0).await?;
        nodes.retain(|node| node.removed == 0);
        match nodes.iter().find(|node| node.down == 1) {
            None => Ok(nodes.into_iter().map(|node| node.id).collect()),
            Some(node) => Err(Code::Unavailable.because(format!(
                "node {} is down, and its VMs may still use any layer; bring it back, or remove it with `coppice nodes rm`",
                node.name.as_deref().unwrap_or_default()
            ))),
        }
    }
}

#[tonic::async_trait]
impl Peers for Pagers<'_> {
    async fn begin(&self) -> Result<()> {
        let (nodes, request) = (self.nodes().await?, &self.request);
        let begun = self
            .service
            .ask_each(&nodes, |mut node| async move { node.begin_collection(request.clone()).await })
            .await;
        begun.into_iter().try_for_each(|it| it.map(drop))
    }

    async fn holdings(&self) -> Result<Holdings> {
        let request = &HoldingsRequest {
            collection: self.request.collection,
            templates: self.request.templates.clone(),
        };
        let (nodes, mut all) = (self.nodes().await?, Holdings { keep: self.keep.clone(), maps: Vec::new() });
        for holdings in self
            .service
            .ask_each(&nodes, |mut node| async move { node.get_holdings(request.clone()).await })
            .await
        {
            let Holdings { keep, maps } = holdings?;
            all.keep.extend(keep);
            all.maps.extend(maps);
        }
        Ok(all)
    }

    async fn condemn(&self, names: Vec<Bytes>) -> Result<Vec<Bytes>> {
        let (nodes, request) = (self.nodes().await?, &Layers { collection: self.request.collection, names });
        let spared = self
            .service
            .ask_each(&nodes, |mut node| async move { node.condemn(request.clone()).await })
            .await;
        Ok(spared.into_iter().collect::<Result<Vec<_>>>()?.into_iter().flat_map(|it| it.names).collect())
    }
}

impl Service {
    pub(super) async fn open_store(&self) -> Result<&Arc<Store>> {
        let settings = Settings { cache_bytes: CACHE_BYTES, ..self.store.clone() };
        let opened =
            self.opened_store.get_or_try_init(|| Store::connect(&settings, self.scratch.clone())).await;
        opened.map_err(|error| Code::Unavailable.because(error))
    }

    /// Work on the whole store is better refused than left waiting.
    pub(super) async fn reachable_store(&self) -> Result<&Arc<Store>> {
        let store = self.open_store().await?;
        store.check_reachable().await.map(|()| store)
    }

    /// Refuses another cluster's store, or an empty one in place of this cluster's.
    pub(super) async fn claim_store(&self) -> Result<()> {
        let last = self.catalog.setting(CLAIMED_URL).await?;
        let id = self.catalog.put_setting_once(CATALOG_ID, &coppice_proto::Id::random("cat")).await?;
        let store = self.open_store().await?;
        store.claim(&self.store.url, last.as_deref()).await?;
        store.claim_for_catalog(&self.store.url, &id).await?;
        self.catalog.put_setting(CLAIMED_URL, &self.store.url).await
    }

    pub(super) async fn collect(self: Arc<Self>) -> Result<api::Collection> {
        let _alone = self.lock(COLLECTION.into()).await?;
        self.check_open()?;
        // Another replica would take the lock from one that is out of touch.
        self.unless_cut_off(self.collect_alone()).await
    }

    /// The store lets go only what it is told to, so a catalog that is behind can lose nothing.
    async fn collect_alone(&self) -> Result<api::Collection> {
        let (store, catalog, begun) = (self.reachable_store().await?, &self.catalog, now());
        catalog.put_setting(LAST_BEGUN, &begun.to_string()).await?;
        catalog.remove_expired_snapshots().await?;
        catalog.remove_unneeded_snapshots().await?;
        self.remove_unneeded_builds().await?;
        self.refresh_view().await?;
        let mut templates = self.view.stock();
        for row in catalog.all_templates().await? {
            templates.push(self.locate(&row.into()).await?);
        }
        let mut keep = catalog.booted_to_restore().await?;
        keep.extend(
            templates
                .iter()
                .flat_map(|it| &it.disk)
                .filter(|it| it.scope == PUBLIC_SCOPE)
                .map(|it| it.id.clone()),
        );
        let (removed, expected) = (catalog.removed_ids().await?, catalog.durable_ids().await?);
        let forget = removed.iter().cloned().map(|(scope, id)| SnapshotKey { scope, id }).collect();
        let pagers = Pagers {
            service: self,
            request: CollectRequest { collection: begun as u64, forget, templates },
            keep,
        };
        let keys = |ids: &[(String, String)]| -> Result<Vec<_>> {
            ids.iter().map(|(scope, id)| Ok(Key { scope: scope.parse()?, id: id.parse()? })).collect()
        };
        let (collection, sizes) = store.collect(keys(&removed)?, keys(&expected)?, &pagers).await?;
        catalog.drop_removed(&removed).await?;
        let (parcels, listed) = (store.parcels(), store.parcels().list().await?);
        let parcelled = parcels
            .sweep(listed, &catalog.parcel_owners().await?.into_iter().collect(), now() / SECOND)
            .await?;
        for team in catalog.all_teams().await? {
            catalog
                .set_stored_bytes(
                    &team.id,
                    sizes.get(&team.id).into_iter().chain(parcelled.get(&team.id)).sum(),
                )
                .await?;
        }
        catalog.put_setting(LAST_ENDED, &now().to_string()).await.map(|()| collection)
    }
}
