//! Giving slots to the agents that are ready.

use super::{Agents, schedule};
use crate::{Result, Service};
use std::{sync::Arc, time::Duration};
use tokio::{
    sync::{Notify, OwnedSemaphorePermit},
    time::timeout,
};

/// For what this replica is not told of: a time that has come, an approval, another replica's work.
const TICK: Duration = Duration::from_millis(250);

#[derive(Clone, Copy, PartialEq)]
pub enum Pool {
    Reasoning,
    Executing,
}

pub struct Slot {
    pub pool: Pool,

    permit: Option<OwnedSemaphorePermit>,
    stirred: Arc<Notify>,
}

impl Drop for Slot {
    fn drop(&mut self) {
        self.permit = None;
        self.stirred.notify_one();
    }
}

impl Agents {
    pub(super) fn slot(&self, pool: Pool) -> Option<Slot> {
        let permit = self.pools[pool as usize].clone().try_acquire_owned().ok()?;
        Some(Slot { pool, permit: Some(permit), stirred: self.stirred.clone() })
    }
}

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
            let _ = timeout(TICK, self.agents.stirred.notified()).await;
        }
    }

    async fn dispatch(self: &Arc<Self>) -> Result<()> {
        let (agents, free) = (&self.agents, || self.agents.pools.each_ref().map(|it| it.available_permits()));
        if free() == [0, 0] {
            return Ok(());
        }
        let mut ready = self.catalog.ready_agents(agents.slots as i64).await?;
        ready.retain(|it| !agents.running.lock().contains(&it.id));
        for agent in schedule::choose(ready, free()) {
            let Some(slot) =
                agents.slot(if agent.needs_tools == 1 { Pool::Executing } else { Pool::Reasoning })
            else {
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
                service.agents.stirred.notify_one();
            });
        }
        Ok(())
    }
}
