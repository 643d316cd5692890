//! Whoever holds a grant, which is a sandbox or a key.

use crate::{
    Result, Service,
    catalog::{KeyRow, SandboxRow, Standing},
    is_key, now,
    service::json::{from_json, to_json},
    words,
};
use coppice_gate::Charter;
use coppice_policy::Grant;
use coppice_proto::{Code, node};
use std::time::{Duration, SystemTime};

#[derive(Clone)]
pub struct Holder {
    pub id: String,
    pub team: String,
    pub grant: Grant,
    pub revision: i64,
    pub standing: Standing,
    /// The rest is only a sandbox's.
    pub branch: Option<String>,
    pub branched_from: Option<String>,
    pub snapshot: Option<String>,
    pub node: Option<String>,
}

impl From<SandboxRow> for Holder {
    fn from(row: SandboxRow) -> Holder {
        Holder {
            id: row.spec.id,
            team: row.spec.team,
            grant: from_json(&row.spec.grant_json),
            revision: row.grant_revision,
            standing: Standing { history: row.spec.lineage.history, awaited: row.awaited },
            branch: row.spec.branch,
            branched_from: row.spec.branched_from,
            snapshot: row.snapshot,
            node: Some(row.node),
        }
    }
}

impl From<KeyRow> for Holder {
    fn from(row: KeyRow) -> Holder {
        let grant = match (row.revoked_at, &row.ceiling) {
            (Some(_), _) => Grant::default(),
            (None, ceiling) => ceiling.as_deref().map_or_else(Grant::of_all_tools, from_json),
        };
        Holder {
            id: row.id,
            team: row.team,
            grant: grant.ending_by(
                row.expires_at.map(|end| SystemTime::UNIX_EPOCH + Duration::from_micros(end as u64)),
            ),
            revision: row.grant_revision,
            standing: Standing { history: row.history, awaited: row.awaited },
            branch: None,
            branched_from: None,
            snapshot: None,
            node: None,
        }
    }
}

impl Holder {
    /// As a gate is told it.
    pub fn message(&self) -> node::Grant {
        let Standing { history, awaited } = &self.standing;
        let standing = node::Standing {
            history: words(history),
            awaited: words(awaited),
            branch: self.branch.clone().unwrap_or_default(),
        };
        node::Grant {
            sandbox: self.id.clone(),
            json: to_json(&self.grant),
            revision: self.revision as u64,
            standing: Some(standing),
        }
    }

    pub fn charter(&self) -> Result<Charter> {
        Charter::read(&self.team, &self.message()).map_err(|error| Code::Internal.because(error))
    }

    /// Whether its effects do not happen, or not yet.
    pub fn is_uncommitted(&self) -> bool {
        self.branch.as_ref().is_some_and(|it| it != "committed")
    }
}

impl Service {
    pub(in crate::service) async fn find_holder(&self, id: &str) -> Result<Option<Holder>> {
        Ok(match is_key(id) {
            true => self.catalog.key(id).await?.map(Into::into),
            false => self.catalog.sandbox_of_any_team(id).await?.map(Into::into),
        })
    }

    pub(in crate::service) async fn holder(&self, id: &str) -> Result<Holder> {
        let code = if is_key(id) { Code::KeyNotFound } else { Code::SandboxNotFound };
        self.find_holder(id).await?.ok_or_else(|| code.because(format!("{id} is gone")))
    }

    /// Tries until no other change has come between. `None` from `change` leaves it as it is.
    pub(super) async fn amend<F>(&self, id: &str, change: impl Fn(Standing) -> F) -> Result<Holder>
    where
        F: Future<Output = Result<Option<Standing>>>,
    {
        loop {
            let holder = self.holder(id).await?;
            let Some(standing) = change(holder.standing.clone()).await? else { return Ok(holder) };
            if self.catalog.set_standing(id, holder.revision + 1, &standing).await? {
                return Ok(Holder { revision: holder.revision + 1, standing, ..holder });
            }
        }
    }

    /// Fails only if a VM may be acting on an older revision. Its node then gets this one at its next report.
    pub(in crate::service) async fn tell_node(&self, holder: &Holder) -> Result<()> {
        let (Some(node), grant) = (&holder.node, &holder.message()) else { return Ok(()) };
        if node.is_empty() {
            return Ok(());
        }
        let Err(fault) = self.ask(node, |mut node| async move { node.set_grant(grant.clone()).await }).await
        else {
            return Ok(());
        };
        self.catalog.ask_for_all(node).await?;
        // A sandbox that has no VM is given its grant when it gets one.
        let row = self.catalog.sandbox_of_any_team(&holder.id).await?;
        if fault.code == Code::SandboxNotFound
            || row.is_none_or(|it| it.holds == 0 && it.fenced_at.is_none_or(|time| time <= now()))
        {
            return Ok(());
        }
        Err(fault.code.because(format!(
            "the change is stored, but the node of {} does not have it yet: {}",
            holder.id, fault.message
        )))
    }
}
