//! The team's policy: its versions, getting one to the gates, and trying one on recorded decisions.

use crate::{
    Result, Service,
    catalog::PolicyRow,
    is_key, now, rfc3339,
    service::{
        Caller,
        access::Role,
        audit::{Recorded, before_all},
        check,
    },
};
use coppice_gate::audit::Decision;
use coppice_policy::{Deferral, Facts, Policy, Say};
use coppice_proto::{Code, api, node::TeamPolicy};
use std::{
    collections::{HashMap, hash_map::Entry},
    sync::Arc,
    time::Duration,
};
use tokio::task::block_in_place;

const MAX_LISTED: i64 = 1000;
const MAX_DIFFERENCES: usize = 1000;
const BATCH: i64 = 1000;
const NODE_WAIT: Duration = Duration::from_secs(5);

impl From<PolicyRow> for TeamPolicy {
    fn from(row: PolicyRow) -> Self {
        TeamPolicy { team: row.team, text: row.text, version: row.version as u64, serial: row.serial as u64 }
    }
}

impl From<PolicyRow> for api::Policy {
    fn from(row: PolicyRow) -> Self {
        let (created_at, by) = (row.version > 0).then(|| (rfc3339(row.created_at), row.made_by)).unzip();
        api::Policy {
            version: row.version as u64,
            text: Some(row.text),
            created_at,
            by,
            widens: row.widens == 1,
            pending_nodes: Vec::new(),
        }
    }
}

fn parse(text: &str, version: u64) -> Result<Policy> {
    if text.contains('\0') {
        return Err(Code::InvalidPolicy.because("the policy has a NUL; save it as UTF-8"));
    }
    block_in_place(|| Policy::parse(text, version))
        .map_err(|why| Code::InvalidPolicy.because(format!("the policy is not valid: {why}")))
}

/// What a policy alone says of a recorded call.
fn judge(policy: &Policy, it: &Decision) -> api::Verdict {
    fn text(it: &Option<String>) -> &str {
        it.as_deref().unwrap_or_default()
    }
    let (say, rules) = policy.judge(&Facts {
        holder: &it.sandbox,
        host: &it.host,
        port: it.port.unwrap_or(0),
        is_public: it.public,
        method: text(&it.method),
        path: text(&it.path),
        secret: text(&it.entry_secret),
        tool: text(&it.tool),
        arguments: it.arguments.as_ref().and_then(|it| it.as_object()),
        amount: it.usd,
        effect: it.effect,
        history: Some(&it.history),
        is_speculative: it.speculative,
    });
    let (verdict, reason, message) = match say {
        Say::Allow => ("allow", "granted", String::new()),
        Say::Defer => ("defer", Deferral::Policy.code(), Deferral::Policy.to_string()),
        Say::Deny(denial) => ("deny", denial.code(), denial.to_string()),
    };
    api::Verdict {
        verdict: verdict.into(),
        reason: reason.into(),
        message,
        effect: it.effect.map(|it| it.name().into()),
        rules,
    }
}

fn has_reached_policy(it: &Decision) -> bool {
    ["connect", "http", "upgrade", "tool"].contains(&&*it.kind)
        && it.effect.is_some()
        && (it.sandbox.starts_with("sb") || is_key(&it.sandbox))
}

impl Service {
    async fn policy_row(&self, team: &str, version: u64) -> Result<PolicyRow> {
        let found = if version == 0 {
            Some(PolicyRow::default())
        } else {
            self.catalog.policy(team, version as i64).await?
        };
        found.ok_or_else(|| {
            Code::PolicyNotFound
                .because(format!("the policy has no version {version}; `coppice policy ls` lists them"))
        })
    }

    /// This replica's own gates have it too, afterwards.
    pub(in crate::service) async fn current_policy(&self, team: &str) -> Result<Arc<Policy>> {
        let version = self.catalog.policy_version(team).await? as u64;
        if self.gate.policies.current(team).version < version {
            self.gate.policies.take(self.policy_row(team, version).await?.into()).await;
        }
        Ok(self.gate.policies.current(team))
    }

    pub(in crate::service) async fn policy_at(&self, team: &str, version: u64) -> Result<Arc<Policy>> {
        let current = self.gate.policies.current(team);
        if current.version == version {
            return Ok(current);
        }
        Ok(parse(&self.policy_row(team, version).await?.text, version)
            .unwrap_or(Policy::broken(version))
            .into())
    }
}

impl Caller {
    async fn version_of(&self, request: api::PolicyRef) -> Result<PolicyRow> {
        let version = match request.version {
            Some(version) => version,
            None => self.service.catalog.policy_version(&self.team).await? as u64,
        };
        self.service.policy_row(&self.team, version).await
    }

    pub async fn get_policy(self, request: api::PolicyRef) -> Result<api::Policy> {
        self.version_of(request).await.map(Into::into)
    }

    pub async fn list_policies(self, _: api::Empty) -> Result<api::PolicyList> {
        let rows = self.service.catalog.list_policies(&self.team, MAX_LISTED).await?;
        Ok(api::PolicyList {
            policies: rows.into_iter().rev().map(|row| api::Policy { text: None, ..row.into() }).collect(),
        })
    }

    pub async fn set_policy(self, request: api::SetPolicyRequest) -> Result<api::Policy> {
        self.need(Role::Admin).and(self.need_no_ceiling())?;
        let text =
            request.text.ok_or_else(|| check::invalid("give a `text`; an empty one removes the policy"))?;
        self.service.clone().change(self.replace_policy(move |_| text.clone())).await
    }

    pub async fn revoke_policy(self, request: api::PolicyRef) -> Result<api::Policy> {
        self.need(Role::Admin).and(self.need_no_ceiling())?;
        let (row, service) = (self.version_of(request).await?, self.service.clone());
        if row.widens == 0 {
            return Err(check::invalid(format!(
                "version {} did not widen the policy, so there is nothing to revoke",
                row.version
            )));
        }
        let version = row.version as u64;
        let (before, after) = (
            service.policy_at(&self.team, version - 1).await?,
            service.policy_at(&self.team, version).await?,
        );
        service.change(self.replace_policy(move |current| current.without(&before, &after))).await
    }

    async fn replace_policy(self, text_after: impl Fn(&Policy) -> String) -> Result<api::Policy> {
        let service = &self.service;
        let row = loop {
            let current = service.current_policy(&self.team).await?;
            let (text, version) = (text_after(&current), current.version + 1);
            let (widens, made_by) =
                (current.is_widened_by(&parse(&text, version)?).into(), self.access.key.id.clone());
            let row = PolicyRow {
                team: self.team.clone(),
                version: version as i64,
                serial: 0,
                created_at: now(),
                made_by,
                widens,
                text,
            };
            if service.catalog.insert_policy(&row).await? {
                break row;
            }
        };
        self.call.describe(format_args!(
            "version {}, which {}",
            row.version,
            if row.widens == 1 { "widens" } else { "does not widen" }
        ));
        let (nodes, policy) = (service.view.up(), &TeamPolicy::from(row.clone()));
        let tell = |mut node: crate::service::fleet::Client| async move {
            let told = tokio::time::timeout(NODE_WAIT, node.set_policy(policy.clone())).await;
            told.unwrap_or_else(|_| Err(tonic::Status::unavailable("no answer")))
        };
        let told = service.ask_each(&nodes, tell).await;
        let untold = nodes.into_iter().zip(told).filter(|it| it.1.is_err()).map(|it| it.0);
        Ok(api::Policy { pending_nodes: untold.chain(service.view.down()).collect(), ..row.into() })
    }

    pub async fn test_policy(self, request: api::TestPolicyRequest) -> Result<api::PolicyTest> {
        let mut left = i64::from(check::within("count", request.count.unwrap_or(10_000), 1..=100_000)?);
        let (proposed, sandbox) = (parse(&request.text, 0)?, self.id_of_any_sandbox(request.sandbox).await?);
        let (mut page, mut versions, mut found) = (before_all(0), HashMap::new(), api::PolicyTest::default());
        while left > 0 {
            page.limit = left.min(BATCH);
            let batch = self.latest_decisions(sandbox.as_deref(), &page).await?;
            let Some(Recorded { row: last, .. }) = batch.last() else { break };
            (page.after, left) = ((last.created_at, last.id.clone()), left - batch.len() as i64);
            for it in batch.into_iter().filter(|it| has_reached_policy(&it.decision)) {
                let then = match versions.entry(it.decision.policy_version.unwrap_or(0)) {
                    Entry::Occupied(known) => known.into_mut(),
                    Entry::Vacant(unknown) => {
                        let policy = self.service.policy_at(&self.team, *unknown.key()).await?;
                        unknown.insert(policy)
                    }
                };
                let (was, now) =
                    block_in_place(|| (judge(then, &it.decision), judge(&proposed, &it.decision)));
                found.examined += 1;
                if was.verdict != now.verdict {
                    found.changed += 1;
                    let difference =
                        api::Difference { decision: Some(it.into()), was: Some(was), now: Some(now) };
                    found
                        .differences
                        .extend((found.differences.len() < MAX_DIFFERENCES).then_some(difference));
                }
            }
        }
        found.differences.reverse();
        Ok(found)
    }
}
