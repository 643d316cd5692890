//! Stopping an agent. Its row says so first, so any replica can do the rest.

use super::manifest::Class;
use crate::{DAY, Result, SECOND, Service, now, service::Caller};
use coppice_policy::Grant;
use coppice_proto::api;
use std::sync::Arc;

/// By then a sub-agent has its first turn, unless its replica has died.
const SPAWN_TIME: i64 = 60 * SECOND;
const SUBAGENTS_LAST: i64 = 7 * DAY;

impl Service {
    /// All that descends from it is cut down to the new grant. Calls in flight that it does not allow are cut off.
    pub(super) async fn replace_grant(self: &Arc<Self>, agent: &str, by: &str, grant: &Grant) -> Result<()> {
        match self.store_grant(agent, by, |own| (own != grant).then(|| grant.clone()), true).await?.1 {
            Some(cascade) => self.cascade(&cascade).await,
            None => Ok(()),
        }
    }

    pub(super) async fn stop_agent(self: &Arc<Self>, id: &str) -> Result<()> {
        let mut cleared = Ok(());
        for id in self.catalog.stop_agent(id).await? {
            cleared = self.clear_agent(&id).await.and(cleared);
        }
        cleared
    }

    async fn clear_agent(self: &Arc<Self>, id: &str) -> Result<()> {
        let _alone = self.lock(id.into()).await?;
        let Some(agent) =
            self.catalog.agent(id).await?.filter(|it| it.is_stopped() && it.cleared_at.is_none())
        else {
            return Ok(());
        };
        let revoked = self.replace_grant(id, "its stop", &Grant::default()).await;
        for sandbox in self.catalog.sandboxes_of_agent(id).await? {
            self.delete(&sandbox).await?;
        }
        // A sub-agent that was being made has either been refused by now, or is found.
        revoked.and(self.catalog.stop_agent(id).await)?;
        self.catalog.clear_agent(id, self.terms_of(&agent).await?.expiry(Class::Records)).await
    }

    pub(super) async fn stop_spent_agents(self: &Arc<Self>) -> Result<()> {
        for id in self.catalog.agents_to_stop(now() - SPAWN_TIME).await? {
            let service = self.clone();
            self.changing_chore(format!("stop agent {id}"), async move {
                match service.agent(&id).await?.parent {
                    Some(_) => service.stop_agent(&id).await,
                    // It may have been deployed again since.
                    None => service.clear_agent(&id).await,
                }
            });
        }
        Ok(())
    }

    pub(in crate::service) async fn forget_agents_past(&self) -> Result<()> {
        self.catalog.forget_subagents_before(now() - SUBAGENTS_LAST).await?;
        self.catalog.forget_expired_memory().await
    }
}

impl Caller {
    async fn stopped_agent(&self, id_or_name: &str) -> Result<String> {
        let (id, service) = (self.own_agent(id_or_name).await?.id, self.service.clone());
        self.service.change(async move { service.stop_agent(&id).await.map(|()| id) }).await
    }

    pub async fn stop_agent(self, request: api::AgentRef) -> Result<api::StopResult> {
        let id = self.stopped_agent(&request.agent).await?;
        Ok(api::StopResult {
            agent: Some(self.service.agent(&id).await?.into()),
            compensations: self.compensations_of(&id).await?,
        })
    }

    pub async fn delete_agent(self, request: api::AgentRef) -> Result<api::Empty> {
        self.service
            .catalog
            .delete_agent(&self.stopped_agent(&request.agent).await?)
            .await
            .map(|()| api::Empty {})
    }
}
