//! The journal, by which a turn that is run again makes no call twice. A step is on disk before it is taken.
//!
//! | State | The step |
//! |---|---|
//! | `due` | is known not to have been sent |
//! | `begun` | may have been sent |
//! | `deferred`, `spawned` | waits for its subject, which is an approval or a sub-agent's turn |
//! | `unknown` | was cut off. It is never stored, as it leads straight to the next |
//! | `asked`, `answered` | has been put to the owner; has the answer |
//! | `done` | has its outcome |

use super::{
    dialects::Echo,
    digest, failure_of,
    manifest::{Class, MAX_TRIGGERS},
    slots::Pool,
    turn::{Halt, Run, backoff, retry_after},
};
use crate::{
    Result,
    catalog::{JournalRow, Rest},
    now,
    service::check,
};
use coppice_gate::{Gate, audit::cut};
use coppice_proto::{
    Id,
    agent::{Act, Brief, Failure, Outcome, SetTrigger, act::Kind},
    api,
};
use prost::Message;
use std::sync::Arc;

const MAX_QUESTION: usize = 16 << 10;

/// What a run knows from the steps so far.
#[derive(Clone, Default)]
pub struct Progress {
    number: i64,
    bytes: usize,
    pub context_bytes: usize,
    /// The digest of the latest model call's.
    context: Option<String>,
    pub echoes: Vec<Arc<Echo>>,
}

impl Progress {
    pub fn new(brief: &Brief) -> Progress {
        Progress { context_bytes: brief.context_bytes as usize, ..Progress::default() }
    }
}

fn describe(act: &Kind) -> (&'static str, String) {
    match act {
        Kind::CallModel(it) => (
            "model",
            format!("{} messages, {}", it.messages.len(), coppice_proto::size::show(it.size() as u64)),
        ),
        Kind::CallTool(it) => ("tool", format!("{:.200} {:.1000}", it.name, it.arguments)),
        Kind::AskOwner(question) => ("ask", format!("{question:.1000}")),
        Kind::WriteNote(it) => ("remember", format!("write {:.100}", it.name)),
        Kind::ReadNote(it) => ("remember", format!("read {:.100}", it.name)),
        Kind::Recall(digest) => ("remember", format!("recall {digest:.100}")),
        Kind::SetTrigger(it) => ("trigger", format!("{:.100}", it.name)),
        Kind::Report(_) | Kind::Failure(_) => ("end", String::new()),
    }
}

/// A fault of the request's is the agent's to handle.
fn or_failure(done: Result<Outcome>) -> Result<Outcome> {
    done.or_else(|fault| match fault.code.retryable() {
        true => Err(fault),
        false => Ok(failure_of(fault).into()),
    })
}

impl Run {
    pub fn seal(&self, step: &mut JournalRow, reply: &impl Message) -> Result<()> {
        step.reply =
            Some(self.service.vault.seal_message(&format!("step {} {}", step.turn, step.number), reply)?);
        Ok(())
    }

    pub fn open<T: Message + Default>(&self, step: &JournalRow) -> Result<T> {
        self.service.vault.open_message(
            &format!("step {} {}", step.turn, step.number),
            step.reply.as_deref().unwrap_or_default(),
        )
    }

    pub async fn step(self: &Arc<Self>, progress: &mut Progress, act: Kind) -> Result<Outcome, Halt> {
        let fail = |code, why: String| Err(Halt::Fail(Failure::new(code, why)));
        progress.number += 1;
        let ((kind, summary), whole) = (describe(&act), Act { kind: Some(act) });
        let digest = digest(whole.encode_to_vec());
        if kind == "model" {
            progress.context = Some(digest.clone());
        }
        let journalled = self.service.catalog.journalled(&self.turn.id, progress.number).await?;
        if journalled.as_ref().is_none_or(|it| it.state != "done") {
            self.check_version().await?;
        }
        let step = match journalled {
            Some(step) if step.digest == digest => step,
            Some(step) => {
                return fail(
                    "diverged",
                    format!("when it was run again, step {} was another call", step.number),
                );
            }
            None if progress.number > self.terms.steps => {
                return fail(
                    "too_many_steps",
                    format!("it reached limits.steps, which is {}", self.terms.steps),
                );
            }
            None if progress.bytes > self.terms.limit(Class::Records) => {
                return fail("too_large", "its journal reached memory.records.limit".into());
            }
            None => JournalRow {
                turn: self.turn.id.clone(),
                number: progress.number,
                created_at: now(),
                kind: kind.into(),
                digest,
                summary: cut(&summary),
                state: "due".into(),
                ..Default::default()
            },
        };
        let mut outcome: Outcome = match whole.kind.filter(|_| step.state != "done") {
            None => self.open(&step)?,
            Some(act) => {
                let (is_tool_call, take) = (kind == "tool", self.clone().take(step, act, progress.clone()));
                // A stopping replica waits for a tool's outcome, and for nothing else.
                let outcome = match is_tool_call {
                    true => self.service.change(async move { Ok(take.await) }).await??,
                    false => take.await?,
                };
                self.go_on().map(|()| outcome)?
            }
        };
        progress.bytes += outcome.encoded_len();
        progress.echoes.extend(serde_json::from_str(&std::mem::take(&mut outcome.echo)).map(Arc::new));
        Ok(outcome)
    }

    async fn take(
        self: Arc<Self>,
        mut step: JournalRow,
        act: Kind,
        progress: Progress,
    ) -> Result<Outcome, Halt> {
        let outcome = match act {
            Kind::CallModel(call) => Box::pin(self.call_model(&mut step, call, &progress)).await?,
            Kind::CallTool(call) => Box::pin(self.call_tool(&mut step, call, progress.context)).await?,
            Kind::AskOwner(question) => {
                match check::within("the length of a question", question.trim().len(), 1..=MAX_QUESTION) {
                    Ok(_) => {
                        Outcome { answer: self.ask_owner(&mut step, question).await?, ..Outcome::default() }
                    }
                    Err(fault) => or_failure(Err(fault))?,
                }
            }
            // Each of the rest comes to the same when it is done twice.
            act => {
                if step.state == "due" {
                    self.begin(&mut step, Pool::Reasoning).await?;
                }
                or_failure(match act {
                    Kind::WriteNote(note) => self.write_note(note).await,
                    Kind::ReadNote(note) => self.recall(Class::Notes, &note.name, note.version).await,
                    Kind::Recall(digest) => self.recall(Class::Retrieved, &digest, 0).await,
                    Kind::SetTrigger(it) => {
                        self.set_trigger(it, step.created_at).await.map(|()| Outcome::default())
                    }
                    _ => Err(check::invalid("that is no step")),
                })?
            }
        };
        step.outcome = Some(match (&outcome.failure, &outcome.content) {
            (Some(failure), _) => failure.code.clone(),
            (_, Some(content)) if content.is_error => "error".into(),
            _ => "ok".into(),
        });
        self.seal(&mut step, &outcome)?;
        self.note(&mut step, "done").await?;
        Ok(outcome)
    }

    pub async fn begin(&self, step: &mut JournalRow, pool: Pool) -> Result<(), Halt> {
        self.enter(pool)?;
        (step.state, step.created_at) = ("begun".into(), now());
        let state = if pool == Pool::Executing { "executing" } else { "reasoning" };
        self.service.catalog.begin_step(&self.agent.id, state, step).await?.then_some(()).ok_or(Halt::Lost)
    }

    pub async fn note(&self, step: &mut JournalRow, state: &str) -> Result<()> {
        step.state = state.into();
        self.service.insist(|| self.service.catalog.note_step(step)).await
    }

    /// For a step that has not happened, and is to be tried again later.
    pub async fn postpone(&self, step: &mut JournalRow, problem: &str) -> Result<Rest> {
        step.tries += 1;
        self.note(step, "due").await.map(|()| retry_after(backoff(step.tries - 1), problem))
    }

    pub async fn ask_owner(&self, step: &mut JournalRow, question: String) -> Result<String, Halt> {
        let vault = &self.service.vault;
        if let ("answered", Some(id)) = (&*step.state, &step.subject) {
            return Ok(vault.open_message::<Outcome>(id, step.reply.as_deref().unwrap_or_default())?.answer);
        }
        if step.state != "asked" {
            step.subject = Some(Id::random("qs").to_string());
            self.note(step, "asked").await?;
        }
        let question = Some(vault.seal_message(&self.agent.id, &question)?);
        Err(Rest { waiting_for: Some("owner"), subject: step.subject.clone(), question, ..Rest::default() }
            .into())
    }

    pub async fn gate(&self, step: &JournalRow, context: Option<String>) -> Result<Arc<Gate>> {
        let gate = self.service.gate_of(&self.service.holder(&self.agent.id).await?, None, false).await?;
        gate.note(|it| {
            (it.process, it.context) = (Some(format!("turn {}, step {}", step.turn, step.number)), context)
        });
        Ok(gate)
    }

    async fn set_trigger(&self, it: SetTrigger, time: i64) -> Result<()> {
        let (catalog, agent) = (&self.service.catalog, &self.agent.id);
        check::name(Some(&it.name))?;
        if it.is_cancelling() {
            return catalog.remove_own_trigger(agent, &it.name).await;
        }
        let SetTrigger { name, message, after, at, cron, approval, sandbox, task } = it;
        if catalog.triggers_of(agent).await?.iter().filter(|it| it.is_own == 1 && it.name != name).count()
            >= MAX_TRIGGERS
        {
            return Err(check::invalid(format!("an agent can set {MAX_TRIGGERS} triggers; cancel one")));
        }
        let message = Some(message).filter(|it| !it.is_empty());
        let trigger =
            api::Trigger { name, message, after, at, cron, approval, sandbox, task, ..Default::default() };
        catalog
            .put_trigger(
                &self.service.acting_for(&self.agent.team).plan_trigger(agent, &trigger, Some(time)).await?,
            )
            .await
    }
}
