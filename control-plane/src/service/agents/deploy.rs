//! Making an agent, or its next version.

use super::manifest::{self, Terms};
use crate::{
    Result, Service,
    catalog::{AgentRow, Deployment, KeyRow, TriggerRow, VersionRow},
    now,
    service::{Caller, access::Role, check, govern::Delegation, sandboxes::to_json},
};
use coppice_policy::{Budget, Grant};
use coppice_proto::{Code, Id, api};

/// An agent can afford to wait longer than a request can.
const APPROVAL_TIMEOUT: &str = "7d";

fn grant_of(terms: &Terms) -> api::Grant {
    let mut grant = terms.manifest.grant.clone().unwrap_or_default();
    grant.goal.get_or_insert_with(|| terms.manifest.goal.clone());
    grant.approval_timeout.get_or_insert_with(|| APPROVAL_TIMEOUT.into());
    grant.allow.extend(terms.model.iter().map(|it| it.entry()));
    grant
}

impl Service {
    pub(super) fn version_of(
        &self,
        agent: &AgentRow,
        manifest: &api::Manifest,
        parcel: Option<String>,
    ) -> Result<VersionRow> {
        let sealed = self.vault.seal_message(&manifest::context(&agent.id, agent.version), manifest)?;
        Ok(VersionRow { manifest: sealed, component: manifest.component.clone(), parcel })
    }

    pub(super) async fn make_agent(
        &self,
        agent: &AgentRow,
        version: VersionRow,
        triggers: Vec<TriggerRow>,
        delegation: &Delegation,
    ) -> Result<()> {
        let key = KeyRow {
            id: agent.id.clone(),
            team: agent.team.clone(),
            name: agent.name.clone(),
            role: "agent".into(),
            ceiling: Some(to_json(&delegation.grant)),
            history: delegation.history().into(),
            created_at: agent.created_at,
            ..KeyRow::default()
        };
        self.enrol(&[&agent.id], delegation).await?;
        self.catalog
            .deploy_agent(Deployment {
                agent,
                version,
                key: Some(key),
                triggers,
                dropped_triggers: Vec::new(),
            })
            .await?;
        let confirmed = self.confirm(delegation).await;
        if confirmed.is_err() {
            self.catalog.stop_agent(&agent.id).await?;
        }
        confirmed
    }
}

impl Caller {
    pub async fn deploy_agent(self, request: api::DeployAgentRequest) -> Result<api::Agent> {
        self.need(Role::Member).and(check::name(Some(&request.name)))?;
        let terms = Terms::read(request.manifest.ok_or_else(|| check::invalid("give a `manifest`"))?)?;
        self.service.agents.host()?;
        self.service.clone().change(self.deploy(request.name, terms)).await
    }

    async fn deploy(self, name: String, mut terms: Terms) -> Result<api::Agent> {
        let service = &self.service;
        let _alone = service.lock(format!("agent {} {name}", self.team)).await?;
        let known = match service.catalog.find_agent(&self.team, &name).await? {
            Some(known) if known.parent.is_some() => {
                return Err(Code::NameTaken.because(format!("{name} is a sub-agent")));
            }
            Some(known) => Some(self.own_agent(&known.id).await?),
            None => None,
        };
        let new = || AgentRow {
            id: Id::random("ag").to_string(),
            team: self.team.clone(),
            name,
            created_at: now(),
            ..AgentRow::default()
        };
        let mut agent = known.clone().unwrap_or_else(new);
        (agent.version, agent.priority) = (agent.version + 1, terms.manifest.priority.into());
        self.call.is_about(&agent.id);
        let before = match &known {
            Some(known) => Some(service.manifest_of(&known.id, known.version).await?),
            None => None,
        };
        // One that has not changed keeps its time, or stays fired.
        let kept = before.as_ref().map_or(&[][..], |it| &it.triggers);
        let mut triggers = Vec::new();
        for (at, trigger) in terms.manifest.triggers.iter().enumerate() {
            if terms.manifest.triggers[..at].iter().any(|it| it.name == trigger.name) {
                return Err(check::invalid(format!(
                    "two triggers are called {}",
                    check::quoted(&trigger.name)
                )));
            }
            if !kept.contains(trigger) {
                triggers.push(self.plan_trigger(&agent.id, trigger, None).await?);
            } else if agent.is_stopped() {
                match self.plan_trigger(&agent.id, trigger, None).await {
                    // Its time or its subject is past.
                    Err(fault) if !fault.code.retryable() => {}
                    planned => triggers.push(planned?),
                }
            }
        }
        if let Some(template) = terms.manifest.sandbox.as_ref().and_then(|it| it.template.as_deref()) {
            self.await_template(Some(template), None).await?;
        }
        self.issue_grant(grant_of(&terms)).await?;
        let parcel = match &terms.manifest.component {
            Some(digest) => Some(self.store_component(digest).await?),
            None => None,
        };
        // Their settings are for admins, so the manifest keeps only their names.
        for (name, spec) in &mut terms.manifest.connections {
            self.connect(name, std::mem::take(spec)).await?;
        }
        // Again, now that the tools which it names are known.
        let delegation = self.delegate_own(self.issue_grant(grant_of(&terms)).await?).await?;
        let version = service.version_of(&agent, &terms.manifest, parcel)?;
        match known.zip(before) {
            None => service.make_agent(&agent, version, triggers, &delegation).await?,
            Some((known, before)) => {
                if known.is_stopped() {
                    service.stop_agent(&known.id).await?;
                    service.catalog.drop_calls_since(&known.id, 0).await?;
                }
                // So that a stop which is under way cannot clear the new grant.
                let _not_clearing = service.lock(known.id.clone()).await?;
                let stopped = || Code::AgentStopped.because("the agent was stopped meanwhile");
                if service.agent(&known.id).await?.is_stopped() != known.is_stopped() {
                    return Err(stopped());
                }
                self.pass_history_to(&known.id).await?;
                self.regrant(&known.id, delegation).await?;
                let is_dropped = |name: &&str| terms.manifest.triggers.iter().all(|it| it.name != *name);
                let dropped_triggers =
                    before.triggers.iter().map(|it| &*it.name).filter(is_dropped).collect();
                if (known.state == "suspended" || known.is_stopped() || before != terms.manifest)
                    && !service
                        .catalog
                        .deploy_agent(Deployment {
                            agent: &agent,
                            version,
                            key: None,
                            triggers,
                            dropped_triggers,
                        })
                        .await?
                {
                    return Err(stopped());
                }
            }
        }
        service.agents.stirred.notify_one();
        self.describe_agent(service.agent(&agent.id).await?, None).await
    }

    async fn regrant(&self, agent: &str, delegation: Delegation) -> Result<()> {
        let (service, mut grant) = (&self.service, delegation.grant.clone());
        // A gate asks only about what its own grant limits.
        for account in service.catalog.line_of(agent).await?.iter().filter(|it| it.id != agent) {
            grant.budget = grant.budget.or(Budget::of(account.limits()));
        }
        service.replace_grant(agent, &self.access.key.id, &grant).await?;
        let confirmed = service.confirm(&delegation).await;
        if confirmed.is_err() {
            service.replace_grant(agent, &self.access.key.id, &Grant::default()).await?;
        }
        confirmed
    }
}
