//! What comes to an agent from outside: messages, answers and webhooks' deliveries.

use super::{MAX_OPEN_TURNS, MAX_TEXT, digest};
use crate::{
    Result, SECOND, Service,
    catalog::{TriggerRow, TurnRow},
    now,
    service::{Caller, audit::act, check, govern::signature},
};
use coppice_gate::audit::{Decision, Outcome};
use coppice_proto::{Code, Id, agent, api};

/// How far a delivery's timestamp may be from now, in seconds.
const TOLERANCE: u64 = 300;

/// As Standard Webhooks has it.
pub struct Delivery<'a> {
    pub id: &'a str,
    pub timestamp: &'a str,
    pub signatures: &'a str,
    pub body: &'a [u8],
}

impl Delivery<'_> {
    pub const MAX_BODY: usize = MAX_TEXT;
}

fn check_text(text: &str) -> Result<()> {
    check::within("the length of the text", text.len(), 1..=MAX_TEXT).map(drop)
}

impl Service {
    /// Its payload is those parts, each on a line.
    pub(super) fn new_turn(
        &self,
        agent: &str,
        kind: &str,
        name: &str,
        occasion: &str,
        parts: [Option<String>; 2],
    ) -> Result<TurnRow> {
        let (id, payload) =
            (Id::random("tn").to_string(), Vec::from_iter(parts.into_iter().flatten()).join("\n"));
        Ok(TurnRow {
            agent: agent.into(),
            created_at: now(),
            kind: kind.into(),
            name: name.into(),
            occasion: digest(format!("{kind} {occasion}")),
            state: "queued".into(),
            payload: self.vault.seal_message(&id, &payload)?,
            id,
            ..TurnRow::default()
        })
    }

    /// Returns the earlier turn, if the agent has had that occasion.
    pub(super) async fn queue_turn(&self, turn: &TurnRow) -> Result<TurnRow> {
        match self.catalog.insert_turn(turn, MAX_OPEN_TURNS).await? {
            Some(queued) => {
                self.agents.stir();
                Ok(queued)
            }
            None if self.agent(&turn.agent).await?.is_stopped() => {
                Err(Code::AgentStopped.because("the agent is stopped; deploy it again"))
            }
            None => Err(Code::Overloaded.because(format!("the agent has {MAX_OPEN_TURNS} turns waiting"))),
        }
    }

    pub(super) fn key_of_hook(&self, row: &TriggerRow) -> Vec<u8> {
        hex::decode(self.vault.sign(&format!("hook {} {}", row.agent, row.salt))).unwrap_or_default()
    }

    /// Returns the turn's id. One that is not signed learns nothing about which agents there are.
    pub(crate) async fn take_delivery(&self, agent: &str, name: &str, it: Delivery<'_>) -> Result<String> {
        let hooks = if check::is_id(agent) { self.catalog.triggers_of(agent).await? } else { Vec::new() };
        let seconds =
            it.timestamp.parse::<i64>().ok().filter(|time| time.abs_diff(now() / SECOND) <= TOLERANCE);
        let is_signed = |row: &TriggerRow| {
            // Digests compare in constant time.
            let wanted = seconds
                .map(|time| blake3::hash(signature(&self.key_of_hook(row), it.id, time, it.body).as_bytes()));
            !it.id.is_empty()
                && it.signatures.split(' ').any(|given| Some(blake3::hash(given.as_bytes())) == wanted)
        };
        let hook = hooks.iter().find(|row| row.kind == "webhook" && row.name == name && is_signed(row)).ok_or_else(|| {
            Code::Unauthenticated.because(
                "a delivery needs webhook-id, a webhook-timestamp within five minutes of now, and a webhook-signature by that trigger's secret",
            )
        })?;
        let body = String::from_utf8(it.body.into())
            .map_err(|_| check::invalid("a delivery's body must be UTF-8 text"))?;
        let new = self.new_turn(
            agent,
            "webhook",
            name,
            &format!("{name} {}", it.id),
            [self.spec_of(hook)?.message, Some(body)],
        )?;
        let turn = self.queue_turn(&new).await?.id;
        if turn == new.id {
            let detail = Some(format!("{name}, turn {turn}"));
            let record =
                Decision { sandbox: agent.into(), reason: "signed".into(), detail, ..act("webhook", "") };
            let given = Outcome::default().giving(blake3::Hasher::new().update(it.body));
            self.record_act(&self.agent(agent).await?.team, record, Some(given), None)?;
        }
        Ok(turn)
    }
}

impl Caller {
    pub async fn send_to_agent(self, request: api::SendRequest) -> Result<api::Turn> {
        let (agent, service) = (self.own_agent(&request.agent).await?.id, &self.service);
        check_text(&request.text)?;
        self.pass_history_to(&agent).await?;
        let occasion = self.idempotency_key.clone().unwrap_or_else(|| Id::random("").to_string());
        let turn = service
            .queue_turn(&service.new_turn(
                &agent,
                "message",
                "",
                &occasion,
                [Some(request.text.clone()), None],
            )?)
            .await?;
        if service.vault.open_message::<String>(&turn.id, &turn.payload)? != request.text {
            return Err(
                Code::IdempotencyMismatch.because("that idempotency key was used for a different message")
            );
        }
        self.call.describe(format_args!("turn {}, BLAKE3 {}", turn.id, digest(&request.text)));
        Ok(turn.into())
    }

    pub async fn answer_agent(self, request: api::AnswerRequest) -> Result<api::Empty> {
        let (agent, service) = (self.own_agent(&request.agent).await?, &self.service);
        check_text(&request.text)?;
        let none = || {
            Code::NoQuestion.because(format!(
                "agent {} is not waiting for that answer; `coppice agent inspect` shows what it waits for",
                agent.name
            ))
        };
        let question = agent
            .subject
            .clone()
            .filter(|id| request.question.as_ref().is_none_or(|it| it == id))
            .ok_or_else(none)?;
        self.call.describe(format_args!("question {question}, BLAKE3 {}", digest(&request.text)));
        self.pass_history_to(&agent.id).await?;
        let sealed = service
            .vault
            .seal_message(&question, &agent::Outcome { answer: request.text, ..Default::default() })?;
        service.catalog.answer_agent(&agent.id, &question, &sealed).await?.then_some(()).ok_or_else(none)?;
        service.agents.stir();
        Ok(api::Empty {})
    }

    /// What a key has read can be in what it says.
    pub(super) async fn pass_history_to(&self, agent: &str) -> Result<()> {
        match &*self.access.key.history {
            "" => Ok(()),
            history => self.service.mark(agent, history).await.map(drop),
        }
    }
}
