//! Agents and their turns, as users see them.

use super::turn::ending_context;
use crate::{
    Result, Service,
    catalog::{AgentRow, JournalRow, TriggerRow, TurnRow},
    now, rfc3339,
    service::{
        Caller,
        access::Role,
        check,
        govern::secret_of,
        json::{from_json, to_json},
        paging,
    },
    words,
};
use coppice_proto::{
    Code,
    agent::{Act, act::Kind},
    api,
};

impl From<AgentRow> for api::Agent {
    fn from(row: AgentRow) -> Self {
        let is_asleep = row.wakes_at > now() && !row.is_stopped();
        let (state, waiting_for) = match &*row.state {
            "suspended" if is_asleep || row.waiting_for.as_deref() == Some("budget") => {
                ("suspended", row.waiting_for)
            }
            "waiting" | "suspended" if row.open_turns == 0 => ("waiting", Some("trigger".into())),
            "waiting" if is_asleep || row.subject.is_some() => ("waiting", row.waiting_for),
            "waiting" | "suspended" => ("waiting", Some("slot".into())),
            other => (other, None),
        };
        api::Agent {
            state: state.into(),
            waiting_for,
            id: row.id,
            name: row.name,
            version: row.version as u64,
            subject: row.subject,
            wakes_at: is_asleep.then(|| rfc3339(row.wakes_at)),
            problem: row.problem,
            open_turns: row.open_turns as u64,
            priority: row.priority as i32,
            parent: row.parent,
            created_at: rfc3339(row.created_at),
            ..Default::default()
        }
    }
}

impl From<TurnRow> for api::Turn {
    fn from(row: TurnRow) -> Self {
        api::Turn {
            id: row.id,
            agent: row.agent,
            state: row.state,
            trigger: row.kind,
            trigger_name: row.name,
            version: row.version.map(|it| it as u64),
            created_at: rfc3339(row.created_at),
            started_at: row.started_at.map(rfc3339),
            ended_at: row.ended_at.map(rfc3339),
            ..Default::default()
        }
    }
}

impl From<JournalRow> for api::TurnStep {
    fn from(JournalRow { created_at, kind, summary, outcome, decision, subject, .. }: JournalRow) -> Self {
        api::TurnStep { time: rfc3339(created_at), kind, summary, outcome, decision, subject }
    }
}

impl Service {
    pub(super) fn with_ending(&self, row: TurnRow) -> Result<api::Turn> {
        let ending = row
            .ending
            .as_ref()
            .map(|it| self.vault.open_message::<Act>(&ending_context(&row.id), it))
            .transpose()?;
        let mut turn = api::Turn::from(row);
        match ending.and_then(|it| it.kind) {
            Some(Kind::Report(report)) => turn.report = Some(report),
            Some(Kind::Failure(it)) => {
                turn.error = Some(api::Error { code: it.code, message: it.message, retryable: false })
            }
            _ => {}
        }
        Ok(turn)
    }

    fn show_trigger(&self, row: TriggerRow) -> Result<api::TriggerState> {
        let is_hook = row.kind == "webhook";
        Ok(api::TriggerState {
            trigger: Some(self.spec_of(&row)?),
            is_own: row.is_own == 1,
            due_at: row.due_at.map(rfc3339),
            path: is_hook.then(|| format!("/api/v1/hooks/{}/{}", row.agent, row.name)),
            secret: is_hook.then(|| secret_of(self.key_of_hook(&row).as_ref())),
        })
    }
}

impl Caller {
    pub(super) async fn describe_agent(&self, row: AgentRow, version: Option<u64>) -> Result<api::Agent> {
        let service = &self.service;
        if !self.may_act_for(&row.id).await? {
            return Ok(row.into());
        }
        let (holder, triggers) =
            (service.holder(&row.id).await?, service.catalog.triggers_of(&row.id).await?);
        Ok(api::Agent {
            question: row.question.as_ref().map(|it| service.vault.open_message(&row.id, it)).transpose()?,
            manifest: Some(service.manifest_of(&row.id, version.map_or(row.version, |it| it as i64)).await?),
            grant: Some(from_json(&to_json(&holder.grant))),
            history: words(&holder.standing.history),
            triggers: triggers.into_iter().map(|it| service.show_trigger(it)).collect::<Result<_>>()?,
            ..row.into()
        })
    }

    pub async fn get_agent(self, request: api::GetAgentRequest) -> Result<api::Agent> {
        self.describe_agent(self.agent(&request.agent).await?, request.version).await
    }

    pub async fn list_agents(self, request: api::ListAgentsRequest) -> Result<api::AgentList> {
        let page = paging::page(request.page_size, request.page_token.as_deref())?;
        let mut rows = self.service.catalog.list_agents(&self.team, &page).await?;
        let next_page_token = paging::next_token(&mut rows, &page, |row| (row.created_at, &row.id));
        Ok(api::AgentList { agents: rows.into_iter().map(Into::into).collect(), next_page_token })
    }

    pub async fn list_turns(self, request: api::ListTurnsRequest) -> Result<api::TurnList> {
        let (agent, mut page) = (
            self.agent(&request.agent).await?.id,
            paging::page(request.page_size, request.page_token.as_deref())?,
        );
        if page.after.1.is_empty() {
            page.after.0 = i64::MAX;
        }
        let mut rows = self.service.catalog.list_turns(&agent, &page).await?;
        let next_page_token = paging::next_token(&mut rows, &page, |row| (row.created_at, &row.id));
        Ok(api::TurnList { turns: rows.into_iter().map(Into::into).collect(), next_page_token })
    }

    pub async fn get_turn(self, request: api::TurnRef) -> Result<api::Turn> {
        self.need(Role::Member)?;
        let (service, missing) = (&self.service, || {
            Code::TurnNotFound.because(format!("no turn {}", check::quoted(&request.turn)))
        });
        let row =
            if check::is_name(&request.turn) { service.catalog.turn(&request.turn).await? } else { None };
        let row = row.ok_or_else(missing)?;
        self.own_agent(&row.agent)
            .await
            .map_err(|fault| if fault.code == Code::AgentNotFound { missing() } else { fault })?;
        Ok(api::Turn {
            payload: Some(service.vault.open_message(&row.id, &row.payload)?),
            steps: service.catalog.journal(&row.id).await?.into_iter().map(Into::into).collect(),
            ..service.with_ending(row)?
        })
    }
}
