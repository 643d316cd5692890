//! Reading a grant, and changing a sandbox's.

use super::{
    Caller, Service, check,
    govern::Holder,
    json::{from_json, to_json},
};
use crate::{
    Result,
    catalog::{AccountRow, CascadeRow, ChangeRow},
    now, rfc3339,
};
use coppice_gate::{
    Charter,
    audit::{Decision, cut},
};
use coppice_policy::{Budget, Grant};
use coppice_proto::{Code, api};
use std::time::SystemTime;

pub(super) fn read_grant(grant: api::Grant) -> Result<Grant> {
    let malformed =
        |why: &dyn std::fmt::Display| Code::InvalidGrant.because(format!("the grant is malformed: {why}"));
    let grant: Grant =
        serde_json::to_value(grant).and_then(serde_json::from_value).map_err(|error| malformed(&error))?;
    grant.issue(SystemTime::now()).map_err(|error| malformed(&error))
}

/// With the limits of those that the holder descends from, since a gate asks only about what its own grant limits.
pub(super) fn under_budgets(mut grant: Grant, holder: &str, line: &[AccountRow]) -> Grant {
    for account in line.iter().filter(|it| it.id != holder) {
        grant.budget = grant.budget.or(Budget::of(account.limits()));
    }
    grant
}

impl Caller {
    pub(super) async fn vet_grant(&self, grant: api::Grant) -> Result<Grant> {
        let grant = read_grant(grant)?;
        self.check_tools_of(&grant).await.map(|()| grant)
    }

    pub(super) async fn issue_grant(&self, grant: api::Grant) -> Result<Grant> {
        let grant = self.under_ceiling(self.vet_grant(grant).await?)?;
        self.check_secrets_of(&grant).await?;
        Ok(grant)
    }

    pub async fn get_grant(self, request: api::SandboxRef) -> Result<api::Grant> {
        Ok(from_json(&self.sandbox(&request.sandbox).await?.spec.grant_json))
    }

    pub async fn set_grant(self, request: api::SetGrantRequest) -> Result<api::Grant> {
        let Holder { id, grant: before, .. } = self.started_sandbox(&request.sandbox).await?.into();
        let grant =
            request.grant.ok_or_else(|| check::invalid("give a `grant`; an empty one allows nothing"))?;
        let grant = self.delegate_own(self.issue_grant(grant).await?).await?.grant;
        let line = self.service.catalog.line_of(&id).await?;
        let grant = under_budgets(grant, &id, &line);
        // It would not spend from the key's budget, or end when the key is revoked.
        if self.access.ceiling.is_some()
            && line.iter().all(|it| it.id != self.access.key.id)
            && before.is_widened_by(&grant)
        {
            return Err(Code::GrantTooWide
                .because("a key with a ceiling can widen only the sandboxes that descend from it"));
        }
        self.change_grant(id, move |_| grant.clone()).await
    }

    pub async fn list_grant_changes(self, request: api::SandboxRef) -> Result<api::GrantChangeList> {
        let rows = self.service.catalog.grant_changes(&self.sandbox(&request.sandbox).await?.spec.id).await?;
        let change = |row: ChangeRow| api::GrantChange {
            change: row.revision as u64,
            time: rfc3339(row.created_at),
            by: row.made_by,
            widens: row.widens == 1,
            before: Some(from_json(&row.before_json)),
            after: Some(from_json(&row.after_json)),
        };
        Ok(api::GrantChangeList { changes: rows.into_iter().map(change).collect() })
    }

    pub async fn revoke_grant(self, request: api::RevokeGrantRequest) -> Result<api::Grant> {
        let id = self.started_sandbox(&request.sandbox).await?.spec.id;
        let mut bound = Grant::default();
        if let Some(change) = request.change {
            let row = self
                .service
                .catalog
                .grant_changes(&id)
                .await?
                .into_iter()
                .find(|it| it.revision as u64 == change);
            let missing = || {
                check::invalid(format!(
                    "that grant has no change {change}; `coppice grant changes` lists them"
                ))
            };
            bound = from_json(&row.ok_or_else(missing)?.before_json);
        }
        self.change_grant(id, move |own| own.within(&bound)).await
    }

    async fn change_grant(
        self,
        id: String,
        change: impl Fn(&Grant) -> Grant + Send + Sync + 'static,
    ) -> Result<api::Grant> {
        let (service, key, call) = (self.service.clone(), self.access.key.id.clone(), self.call.clone());
        let change = async move {
            let (holder, cascade) = service.store_grant(&id, &key, |own| Some(change(own)), true).await?;
            call.is_recorded();
            let cascade =
                async { if let Some(cascade) = cascade { service.cascade(&cascade).await } else { Ok(()) } };
            let (told, cascaded) = tokio::join!(service.tell_node(&holder), cascade);
            told.and(cascaded).map(|()| from_json(&to_json(&holder.grant)))
        };
        self.service.change(change).await
    }
}

impl Service {
    /// `by` is a key, or the holder whose narrowing this follows. If the change `leads` and takes anything away,
    /// this also returns the cascade that must follow. A widening is on disk before it is stored.
    pub(super) async fn store_grant(
        &self,
        id: &str,
        by: &str,
        change: impl Fn(&Grant) -> Option<Grant>,
        leads: bool,
    ) -> Result<(Holder, Option<CascadeRow>)> {
        loop {
            let holder = self.holder(id).await?;
            let Some(grant) = change(&holder.grant) else { return Ok((holder, None)) };
            // Narrowing adds denials, so it can make one too large. It must hold all the same.
            let grant = match grant.check_size() {
                Ok(()) => grant,
                Err(_) => Grant { budget: grant.budget, ..Grant::default() },
            };
            let (widens, revision) = (holder.grant.is_widened_by(&grant), holder.revision + 1);
            if widens {
                self.record_grant(&holder, &grant, by, "widened").await?;
            }
            let (before_json, after_json) = (to_json(&holder.grant), to_json(&grant));
            let cascade = (leads && grant.is_widened_by(&holder.grant)).then(|| CascadeRow {
                holder: id.into(),
                revision,
                grant_json: after_json.clone(),
            });
            let row = ChangeRow {
                holder: id.into(),
                revision,
                created_at: now(),
                made_by: by.into(),
                widens: widens.into(),
                before_json,
                after_json,
            };
            if !self.catalog.set_grant(&row, grant.budget.amounts(), cascade.as_ref()).await? {
                continue;
            }
            if !widens {
                // It holds even if it cannot be recorded.
                let _ = self.record_grant(&holder, &grant, by, "narrowed").await;
            }
            if grant.allows_nothing() {
                self.catalog.drop_calls_since(id, 0).await?;
            }
            return Ok((Holder { grant, revision, ..holder }, cascade));
        }
    }

    async fn record_grant(&self, holder: &Holder, grant: &Grant, by: &str, reason: &str) -> Result<()> {
        let (hosts, tools) = (
            grant.allow.iter().map(|it| it.host.to_string()),
            grant.allow_tools.iter().map(|it| it.tool.to_string()),
        );
        let decision = Decision {
            sandbox: holder.id.clone(),
            kind: "grant".into(),
            host: cut(&Vec::from_iter(hosts.chain(tools)).join(",")),
            verdict: "allow".into(),
            reason: reason.into(),
            detail: Some(format!("by {by}")),
            ..Decision::default()
        };
        self.record_act(
            &holder.team,
            decision,
            None,
            Some(&Charter::new(&holder.team, &holder.id, grant.clone())),
        )?;
        self.sync_records().await
    }
}
