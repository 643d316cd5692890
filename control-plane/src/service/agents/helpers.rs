//! What an agent delegates to: its sandboxes and its sub-agents. Labels pass to them and back.

use super::{MAX_TEXT, clip};
use crate::{
    Result, Service,
    catalog::{AgentRow, SandboxRow, TriggerRow},
    now,
    service::{
        Caller, check,
        govern::Delegation,
        json::{from_json, to_json},
    },
};
use coppice_proto::{Code, Id, api, node::State};
use serde::Deserialize;
use serde_json::{Value, json};
use std::sync::Arc;

const MAX_SANDBOXES: usize = 4;
const IDLE_SECONDS: u64 = 600;
const MAX_SUBAGENTS: i64 = 16;
const MAX_DEPTH: usize = 3;
const MAX_GOAL: usize = 1000;

#[derive(Deserialize)]
pub struct Command {
    command: String,
    stdin: Option<String>,
    sandbox: Option<String>,
    timeout_seconds: Option<u64>,
}

#[derive(Deserialize)]
pub struct Assignment {
    task: String,
    tools: Option<Vec<String>>,
    grant: Option<api::Grant>,
    wait: Option<bool>,
}

impl Service {
    /// It runs. One that was lost is made anew.
    async fn sandbox_of(
        self: &Arc<Self>,
        owner: &Caller,
        agent: &AgentRow,
        name: &str,
    ) -> Result<SandboxRow> {
        let name = format!("{}-{name}", agent.id);
        match self.catalog.find_sandbox(&agent.team, &name).await? {
            Some(row) if row.spec.parent.as_ref() != Some(&agent.id) => {
                return Err(Code::NameTaken.because(format!("sandbox {name} is someone else's")));
            }
            Some(row) if row.is(State::Running) || row.is(State::Paused) => {
                let resume = api::ResumeRequest { sandbox: row.spec.id.clone(), cold_boot: false };
                return owner.clone().keep_running(resume, IDLE_SECONDS).await.map(|_| row);
            }
            Some(row) => self.delete(&row.spec.id).await?,
            None => {}
        }
        if self.catalog.sandboxes_of_agent(&agent.id).await?.len() >= MAX_SANDBOXES {
            return Err(check::invalid(format!(
                "an agent has at most {MAX_SANDBOXES} sandboxes; use one of those"
            )));
        }
        let (terms, holder) = (self.terms_of(agent).await?, self.holder(&agent.id).await?);
        let request = api::CreateSandboxRequest {
            name: Some(name),
            template: terms.manifest.sandbox.and_then(|it| it.template),
            memory_bytes: terms.sandbox_bytes,
            ttl_seconds: Some(IDLE_SECONDS),
            labels: [("agent".into(), agent.name.clone())].into(),
            ..Default::default()
        };
        if holder.grant.allows_nothing() {
            return Err(Code::AgentStopped.because("the agent is stopped"));
        }
        let (plan, owner) = (
            owner
                .plan_under(request, Some(Delegation { grant: holder.grant.clone(), parent: Some(holder) }))
                .await?,
            owner.clone(),
        );
        self.change(async move { owner.start_one(&plan).await }).await
    }

    pub(in crate::service) async fn run_for_agent(
        self: &Arc<Self>,
        agent: &str,
        it: Command,
    ) -> Result<Value> {
        let row = self.agent(agent).await?;
        let owner = self.acting_for(&row.team);
        let sandbox = self.sandbox_of(&owner, &row, it.sandbox.as_deref().unwrap_or("main")).await?;
        let id = &sandbox.spec.id;
        self.mark_sandbox(id, sandbox.grant_revision, &self.holder(agent).await?.standing.history).await?;
        let request = api::ExecRequest {
            sandbox: id.clone(),
            argv: vec!["/bin/sh".into(), "-c".into(), it.command],
            stdin: it.stdin,
            timeout_ms: Some(it.timeout_seconds.unwrap_or(60) * 1000),
            ..Default::default()
        };
        let api::ExecResult { exit_code, stdout, stderr, timed_out, .. } = owner.exec(request).await?;
        self.mark(agent, &self.holder(id).await?.standing.history).await?;
        let [stdout, stderr] = [stdout, stderr].map(|text| clip(text, MAX_TEXT));
        Ok(
            json!({ "sandbox": id, "exit_code": exit_code, "timed_out": timed_out, "stdout": stdout, "stderr": stderr }),
        )
    }

    async fn check_room_below(&self, parent: &AgentRow) -> Result<()> {
        let line = self.catalog.line_of(&parent.id).await?;
        if line.iter().filter(|it| crate::is_agent(&it.id)).count() > MAX_DEPTH {
            return Err(check::invalid(format!("sub-agents go at most {MAX_DEPTH} deep; do this yourself")));
        }
        if self.catalog.count_subagents(&parent.id).await? >= MAX_SUBAGENTS {
            return Err(check::invalid(format!("an agent has at most {MAX_SUBAGENTS} sub-agents at once")));
        }
        Ok(())
    }

    /// It is the built-in loop, with its parent's model and limits.
    pub(in crate::service) async fn spawn_for_agent(
        self: &Arc<Self>,
        parent: &str,
        it: Assignment,
    ) -> Result<Value> {
        let (parent, holder) = (self.agent(parent).await?, self.holder(parent).await?);
        let terms = self.terms_of(&parent).await?;
        let model = terms
            .model
            .as_ref()
            .ok_or_else(|| check::invalid("a sub-agent needs a model, and the manifest names none"))?;
        check::within("the length of the task", it.task.trim().len(), 1..=MAX_TEXT)?;
        self.check_room_below(&parent).await?;
        let asked = match (it.grant, it.tools) {
            (Some(_), Some(_)) => return Err(check::invalid("give `tools` or a `grant`")),
            (Some(mut grant), None) => {
                grant.allow.push(model.entry());
                Some(grant)
            }
            (None, Some(tools)) => {
                let mut grant: api::Grant = from_json(&to_json(&holder.grant));
                grant.allow.retain(|rule| rule.tool.is_none());
                // A model knows its tools by the names that it was shown.
                let known = self.tools_of(&holder).await?;
                let real = |name: String| {
                    known
                        .iter()
                        .find(|it| super::dialects::spelt(&it.name) == name)
                        .map_or(name, |it| it.name.clone())
                };
                grant.allow.extend(
                    tools.into_iter().map(|name| api::Rule { tool: Some(real(name)), ..Default::default() }),
                );
                Some(grant)
            }
            (None, None) => None,
        };
        let delegation = self.acting_for(&parent.team).delegate_from(holder, asked).await?;
        let manifest = api::Manifest {
            goal: clip(it.task.clone(), MAX_GOAL),
            instructions: format!("You do one task for the agent {}, which gets your report.", parent.name),
            component: None,
            grant: None,
            triggers: Vec::new(),
            ..terms.manifest
        };
        let id = Id::random("ag").to_string();
        let (name, team, priority) =
            (format!("{:.50}.{}", parent.name, &id[2..10]), parent.team.clone(), parent.priority);
        let agent = AgentRow {
            id,
            team,
            name,
            parent: Some(parent.id.clone()),
            created_at: now(),
            version: 1,
            priority,
            ..Default::default()
        };
        self.make_agent(&agent, self.version_of(&agent, &manifest, None)?, Vec::new(), &delegation).await?;
        let turn = self
            .queue_turn(&self.new_turn(&agent.id, "agent", &parent.name, "task", [Some(it.task), None])?)
            .await?
            .id;
        if it.wait == Some(false) {
            let watch = TriggerRow {
                agent: parent.id,
                is_own: 1,
                kind: "agent".into(),
                subject: Some(turn.clone()),
                ..Default::default()
            };
            self.catalog
                .put_trigger(
                    &self
                        .with_spec(watch, &api::Trigger { name: agent.name.clone(), ..Default::default() })?,
                )
                .await?;
        }
        Ok(json!({ "agent": agent.name, "turn": turn }))
    }

    /// What a parent is told of a sub-agent's turn, and whether that has failed. `None` until it has ended.
    pub(super) async fn report_of(&self, turn: &str) -> Result<Option<(Value, bool)>> {
        let Some(row) = self.catalog.turn(turn).await? else {
            return Ok(Some((json!({ "turn": turn, "state": "deleted" }), true)));
        };
        let it = self.with_ending(row)?;
        Ok(it.ended_at.map(|_| {
            (
                json!({ "turn": turn, "state": it.state, "report": it.report, "error": it.error }),
                it.report.is_none(),
            )
        }))
    }
}
