//! The store as a whole: its statistics, its collection and its verification.

use super::{Caller, Service};
use crate::Result;
use coppice_proto::{
    PUBLIC_SCOPE, api,
    node::{CollectRequest, SnapshotKey, Team, VerifyRequest},
};

impl Caller {
    pub async fn get_store_stats(self, _: api::Empty) -> Result<api::StoreStats> {
        Ok(self.service.node().store_stats(Team { id: self.team }).await?.into_inner())
    }

    pub async fn collect_store(self, _: api::Empty) -> Result<api::Collection> {
        let mut collection = self.service.collect().await?;
        collection.problems.retain(|it| {
            it.object.split('/').next().is_some_and(|scope| [&self.team, PUBLIC_SCOPE].contains(&scope))
        });
        Ok(collection)
    }

    pub async fn verify_store(self, _: api::Empty) -> Result<api::Verification> {
        let _alone = self.service.store_upkeep.lock().await;
        let expected = self.service.catalog.durable_ids().await?.into_iter();
        let expected = expected.filter(|(team, _)| *team == self.team).map(|(_, id)| id).collect();
        Ok(self
            .service
            .node()
            .verify_store(VerifyRequest { team: self.team.clone(), expected })
            .await?
            .into_inner())
    }
}

impl Service {
    /// The store lets go only what it is told to, so a catalog that is behind can lose nothing.
    pub(super) async fn collect(&self) -> Result<api::Collection> {
        let _alone = self.store_upkeep.lock().await;
        self.check_open()?;
        self.catalog.remove_expired_snapshots().await?;
        self.catalog.remove_unneeded_snapshots().await?;
        self.remove_unneeded_builds().await?;
        let mut templates = Vec::new();
        for row in self.catalog.all_templates().await? {
            templates.push(self.locate(&row.into()).await?);
        }
        let removed = self.catalog.removed_ids().await?;
        let keys = |ids: Vec<_>| ids.into_iter().map(|(scope, id)| SnapshotKey { scope, id }).collect();
        let request = CollectRequest {
            forget: keys(removed.clone()),
            expected: keys(self.catalog.durable_ids().await?),
            templates,
        };
        let collection = self.node().collect_store(request).await?.into_inner();
        self.catalog.drop_removed(&removed).await.map(|()| collection)
    }
}
