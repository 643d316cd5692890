//! Handing on part of a grant, and cutting down all that descends from one which has narrowed.

use super::Holder;
use crate::{
    Result, SECOND, Service,
    catalog::CascadeRow,
    now,
    service::{Caller, json::from_json},
};
use coppice_policy::Grant;
use coppice_proto::{Code, api};
use futures_util::{StreamExt, stream};
use std::sync::Arc;

const CUTS_AT_ONCE: usize = 16;
/// After this long, a cascade is taken to have failed.
const STALE: i64 = 30 * SECOND;

/// The grant of a new sandbox or key, and whose it was.
#[derive(Default)]
pub struct Delegation {
    pub parent: Option<Holder>,
    pub grant: Grant,
}

impl Delegation {
    pub fn history(&self) -> &str {
        self.parent.as_ref().map_or("", |it| &it.standing.history)
    }

    /// The state of a sandbox that gets it, and which branches that one competes with.
    pub fn branch(&self, is_speculative: bool) -> (Option<String>, Option<String>) {
        match &self.parent {
            Some(parent) if parent.is_uncommitted() => (parent.branch.clone(), parent.branched_from.clone()),
            Some(parent) if is_speculative => (Some("speculative".into()), Some(parent.id.clone())),
            _ => (None, None),
        }
    }
}

impl Caller {
    /// With no grant asked for, it is the sandbox's own.
    pub(in crate::service) async fn delegate_from(
        &self,
        sandbox: Holder,
        asked: Option<api::Grant>,
    ) -> Result<Delegation> {
        let Some(asked) = asked else {
            return Ok(Delegation { grant: sandbox.grant.clone(), parent: Some(sandbox) });
        };
        let grant = sandbox.grant.delegate(self.vet_grant(asked).await?).map_err(|why| {
            Code::GrantTooWide.because(format!("that grant may allow no more than its parent's: {why}"))
        })?;
        self.check_secrets_of(&grant).await.map(|()| Delegation { parent: Some(sandbox), grant })
    }

    /// For a grant that is within the key's ceiling. If it has one, the grant ends when the key does.
    pub(in crate::service) async fn delegate_own(&self, grant: Grant) -> Result<Delegation> {
        if self.access.ceiling.is_none() {
            return Ok(Delegation { parent: None, grant });
        }
        let key = self.service.holder(&self.access.key.id).await?;
        if key.revision != self.access.key.grant_revision
            && key.grant.is_widened_by(&grant.clone().ending_by(key.grant.expires_at()))
        {
            return Err(changed());
        }
        Ok(Delegation { grant: grant.ending_by(key.grant.expires_at()), parent: Some(key) })
    }
}

fn changed() -> coppice_proto::Fault {
    Code::Unavailable.because("the grant that this one comes from has just changed; try again")
}

impl Service {
    /// Comes before the rows of those who get the grant.
    pub(in crate::service) async fn enrol(&self, ids: &[&str], delegation: &Delegation) -> Result<()> {
        let (parent, budget) = (delegation.parent.as_ref().map(|it| &*it.id), delegation.grant.budget);
        if parent.is_none() && !budget.is_set() {
            return Ok(());
        }
        self.catalog.insert_holders(ids, parent, budget.amounts()).await
    }

    /// Comes after those rows. Any later change of the parent's finds them.
    pub(in crate::service) async fn confirm(&self, delegation: &Delegation) -> Result<()> {
        let Some(then) = &delegation.parent else { return Ok(()) };
        let now = self.holder(&then.id).await?;
        if now.grant == then.grant && now.branch == then.branch { Ok(()) } else { Err(changed()) }
    }

    /// Parents go first, so that a child which is made meanwhile is either found or refused.
    pub(in crate::service) async fn cascade(self: &Arc<Self>, cascade: &CascadeRow) -> Result<()> {
        let (bound, mut generation, mut told) =
            (&from_json::<Grant>(&cascade.grant_json), vec![cascade.holder.clone()], Ok(()));
        while !generation.is_empty() {
            let mut children = Vec::new();
            for parent in generation {
                children.extend(self.catalog.children_of(&parent).await?);
            }
            let cut = |id: String| async move {
                let narrow = |own: &Grant| bound.is_widened_by(own).then(|| own.within(bound));
                match self.store_grant(&id, &cascade.holder, narrow, false).await {
                    Err(fault) if matches!(fault.code, Code::SandboxNotFound | Code::KeyNotFound) => {
                        Ok(Ok(()))
                    }
                    Ok((holder, _)) => Ok(self.tell_node(&holder).await),
                    Err(fault) => Err(fault),
                }
            };
            let cuts: Vec<_> =
                stream::iter(children.clone()).map(cut).buffer_unordered(CUTS_AT_ONCE).collect().await;
            for cut in cuts {
                told = told.and(cut?);
            }
            generation = children;
        }
        self.catalog.end_cascade(cascade).await.and(told)
    }

    pub(in crate::service) async fn resume_cascades(self: &Arc<Self>) -> Result<()> {
        for cascade in self.catalog.stalled_cascades(now() - STALE).await? {
            let service = self.clone();
            self.changing_chore(format!("narrow what descends from {}", cascade.holder), async move {
                service.cascade(&cascade).await
            });
        }
        Ok(())
    }
}
