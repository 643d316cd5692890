//! Making an agent, or its next version.

use super::manifest::{self, Terms};
use crate::{
    Result, Service,
    catalog::{AgentRow, Deployment, KeyRow, TriggerRow, VersionRow},
    now,
    service::{
        Caller,
        access::Role,
        audit::ApiCall,
        check,
        govern::Delegation,
        grants::{read_grant, under_budgets},
        json::to_json,
    },
    spaced,
};
use coppice_policy::Grant;
use coppice_proto::{Code, Id, api};

/// An agent can afford to wait longer than a request can.
const APPROVAL_TIMEOUT: &str = "7d";

struct Deployed {
    row: AgentRow,
    manifest: api::Manifest,
}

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
        let known = self.deployed(&name).await?;
        let new = || AgentRow {
            id: Id::random("ag").to_string(),
            team: self.team.clone(),
            name,
            created_at: now(),
            ..AgentRow::default()
        };
        let mut agent = known.as_ref().map_or_else(new, |it| it.row.clone());
        (agent.version, agent.priority) = (agent.version + 1, terms.manifest.priority.into());
        self.call.is_about(&agent.id);
        // What the manifest names would put itself in the call's record.
        let aside = Caller { call: ApiCall::default(), ..self.clone() };
        let kept = known.as_ref().map_or(&[][..], |it| &it.manifest.triggers);
        let triggers = aside.plan_triggers(&agent, &terms.manifest.triggers, kept).await?;
        if let Some(template) = terms.manifest.sandbox.as_ref().and_then(|it| it.template.as_deref()) {
            aside.await_template(Some(template), None).await?;
        }
        // So that a faulty grant registers no connection.
        self.issue_grant(grant_of(&terms)).await?;
        let parcel = match &terms.manifest.component {
            Some(digest) => Some(self.store_component(digest).await?),
            None => None,
        };
        let connections = spaced(terms.manifest.connections.keys());
        self.call.describe(format_args!("{}, with the connections [{connections}]", agent.name));
        // Their settings are for admins, so the manifest keeps only their names.
        for (name, spec) in &mut terms.manifest.connections {
            aside.connect(name, std::mem::take(spec)).await?;
        }
        // Again, now that the tools which it names are known.
        let grant = self.issue_grant(grant_of(&terms)).await?;
        self.check_all_tools_of(&read_grant(grant_of(&terms))?).await?;
        let delegation = self.delegate_own(grant).await?;
        let version = service.version_of(&agent, &terms.manifest, parcel)?;
        match known {
            None => service.make_agent(&agent, version, triggers, &delegation).await?,
            Some(known) => {
                let is_dropped = |name: &&str| terms.manifest.triggers.iter().all(|it| it.name != *name);
                let dropped_triggers =
                    known.manifest.triggers.iter().map(|it| &*it.name).filter(is_dropped).collect();
                let next = Deployment { agent: &agent, version, key: None, triggers, dropped_triggers };
                let is_needed = known.row.state == "suspended"
                    || known.row.is_stopped()
                    || known.manifest != terms.manifest;
                self.update(&known.row, delegation, is_needed.then_some(next)).await?
            }
        }
        service.agents.stir();
        self.describe_agent(service.agent(&agent.id).await?, None).await
    }

    async fn deployed(&self, name: &str) -> Result<Option<Deployed>> {
        let Some(found) = self.service.catalog.find_agent(&self.team, name).await? else { return Ok(None) };
        if found.parent.is_some() {
            return Err(Code::NameTaken.because(format!("{name} is a sub-agent")));
        }
        let row = self.own_agent(&found.id).await?;
        Ok(Some(Deployed { manifest: self.service.manifest_of(&row.id, row.version).await?, row }))
    }

    /// One that is among those `kept` keeps its time, or stays fired.
    async fn plan_triggers(
        &self,
        agent: &AgentRow,
        wanted: &[api::Trigger],
        kept: &[api::Trigger],
    ) -> Result<Vec<TriggerRow>> {
        let mut triggers = Vec::new();
        for (at, trigger) in wanted.iter().enumerate() {
            if wanted[..at].iter().any(|it| it.name == trigger.name) {
                return Err(check::invalid(format!(
                    "two triggers are called {}",
                    check::quoted(&trigger.name)
                )));
            }
            if !kept.contains(trigger) {
                triggers.push(self.plan_trigger(&agent.id, trigger, None).await?);
            } else if agent.is_stopped()
                && [&trigger.after, &trigger.at, &trigger.cron].iter().any(|it| it.is_some())
            {
                match self.plan_trigger(&agent.id, trigger, None).await {
                    // Its time is past.
                    Err(fault) if !fault.code.retryable() => {}
                    planned => triggers.push(planned?),
                }
            }
        }
        Ok(triggers)
    }

    /// The grant is issued anew even if there is no `next` version.
    async fn update(
        &self,
        known: &AgentRow,
        delegation: Delegation,
        next: Option<Deployment<'_>>,
    ) -> Result<()> {
        let (service, id) = (&self.service, &known.id);
        if known.is_stopped() {
            service.stop_agent(id).await?;
            service.catalog.drop_calls_since(id, 0).await?;
        }
        // So that a stop which is under way cannot clear the new grant.
        let _not_clearing = service.lock(id.clone()).await?;
        let stopped = || Code::AgentStopped.because("the agent was stopped meanwhile");
        if service.agent(id).await?.is_stopped() != known.is_stopped() {
            return Err(stopped());
        }
        self.pass_history_to(id).await?;
        let grant = under_budgets(delegation.grant.clone(), id, &service.catalog.line_of(id).await?);
        service.replace_grant(id, &self.access.key.id, &grant).await?;
        if let Err(fault) = service.confirm(&delegation).await {
            return service.replace_grant(id, &self.access.key.id, &Grant::default()).await.and(Err(fault));
        }
        match next {
            Some(next) => service.catalog.deploy_agent(next).await?.then_some(()).ok_or_else(stopped),
            None => Ok(()),
        }
    }
}
