//! Giving slots to the agents that are ready.

use super::{schedule, slots::Pool};
use crate::{Result, Service, catalog::Ready};
use std::{sync::Arc, time::Duration};
use tokio::time::timeout;

/// For what this replica is not told of: a time that has come, an approval, another replica's work.
const TICK: Duration = Duration::from_millis(250);

impl Service {
    pub(in crate::service) async fn tend_agents(self: Arc<Self>) -> Result<()> {
        self.fire_triggers().await.and(self.stop_spent_agents().await)
    }

    pub(in crate::service) async fn dispatch_agents(self: Arc<Self>) {
        while self.agents.host.is_some() && self.check_open().is_ok() {
            self.await_contact(true).await;
            if let Err(fault) = self.unless_cut_off(self.dispatch()).await {
                tracing::warn!("cannot start agents' turns: {fault}");
                tokio::time::sleep(4 * TICK).await;
            }
            let _ = timeout(TICK, self.agents.pools.stirred.notified()).await;
        }
    }

    async fn dispatch(self: &Arc<Self>) -> Result<()> {
        let (agents, pools) = (&self.agents, &self.agents.pools);
        if pools.free() == [0, 0] {
            return Ok(());
        }
        let mut ready = self.catalog.ready_agents(pools.size() as i64).await?;
        let pool_of = |it: &Ready| if it.needs_tools == 1 { Pool::Executing } else { Pool::Reasoning };
        ready.retain(|it| !agents.running.lock().contains(&it.id) && pools.has_room(pool_of(it), &it.team));
        for agent in schedule::choose(ready, pools.free()) {
            let Some(slot) = pools.take(pool_of(&agent), &agent.team) else {
                // Its team has run out of room meanwhile, and the next round offers the slot to another.
                agents.stir();
                continue;
            };
            agents.running.lock().insert(agent.id.clone());
            let (service, turn) =
                (self.clone(), tokio::spawn(self.clone().run_agent(agent.id.clone(), slot)));
            tokio::spawn(async move {
                if !matches!(turn.await, Ok(true)) {
                    // Its row still says that it is ready.
                    tokio::time::sleep(4 * TICK).await;
                }
                service.agents.running.lock().remove(&agent.id);
                service.agents.stir();
            });
        }
        Ok(())
    }
}
