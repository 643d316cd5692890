//! The gates that this replica opens, for the calls that it makes under a holder's grant.

use super::Holder;
use crate::{Result, Service};
use coppice_gate::{Gate, Ledger, Secret, Secrets};
use std::{sync::Arc, time::Duration};

/// How soon a call that this replica is making learns of a change.
const WATCH_TICK: Duration = Duration::from_millis(500);

impl Service {
    pub(in crate::service) fn secrets_of(self: &Arc<Self>, team: &str) -> Secrets {
        let (service, team) = (self.clone(), team.to_owned());
        Box::new(move |name| {
            let (service, team) = (service.clone(), team.clone());
            Box::pin(async move { Secret::read(&service.usable_secret(&team, &name).await.ok()?) })
        })
    }

    /// For calls that this replica makes under the holder's grant. `key` is the one that asks for them.
    pub(in crate::service) async fn gate_of(
        self: &Arc<Self>,
        holder: &Holder,
        key: Option<String>,
        is_approved: bool,
    ) -> Result<Arc<Gate>> {
        self.current_policy(&holder.team).await?;
        let (service, asker, mut charter) = (self.clone(), key.clone(), holder.charter()?);
        let ledger: Ledger = Arc::new(move |question| {
            let (service, asker) = (service.clone(), asker.clone());
            Box::pin(async move { service.answer(None, asker, question).await.ok() })
        });
        charter.mandate.is_approved = is_approved;
        let gate = Gate::new(self.gate.clone(), charter, self.secrets_of(&holder.team)).governed(ledger);
        gate.note(|it| (it.key, it.snapshot) = (key, holder.snapshot.clone()));
        gate.join_trace();
        Ok(gate.into())
    }

    /// Keeps one of those gates up to date while `work` runs.
    pub(in crate::service) async fn watching<T>(&self, gate: &Gate, work: impl Future<Output = T>) -> T {
        let watch = async {
            loop {
                tokio::time::sleep(WATCH_TICK).await;
                let _ = self.current_policy(gate.team()).await;
                match self.find_holder(&gate.charter().mandate.holder).await {
                    Ok(Some(holder)) => holder.charter().into_iter().for_each(|charter| gate.take(charter)),
                    Ok(None) => gate.close(),
                    Err(_) => {}
                }
            }
        };
        tokio::select! { done = work => done, never = watch => never }
    }
}
