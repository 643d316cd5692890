//! One run of a turn, from its start until it ends or has to wait. Nothing of it outlasts that but its journal.

use super::{
    MAX_TEXT, clip, failure_of,
    manifest::{Class, Terms},
    slots::{Pool, Slot},
};
use crate::{
    Result, SECOND, Service,
    catalog::{AgentRow, JournalRow, Rest, TurnRow},
    now, rfc3339,
};
use coppice_gate::audit::cut;
use coppice_proto::{
    Code, Fault,
    agent::{Act, Brief, Failure, Order, Start, Tool, act, order},
};
use coppice_telemetry::Counter;
use futures_util::stream;
use parking_lot::Mutex;
use std::{sync::Arc, time::Duration};
use tokio::{sync::mpsc, time::sleep};
use tonic::Streaming;

/// How soon a turn learns that its agent is stopped.
const WATCH_TICK: Duration = Duration::from_millis(500);
const MAX_CRASHES: i64 = 5;
pub const MAX_BACKOFF: i64 = 3600 * SECOND;
/// After this long, a turn asks the scheduler again for a slot that others may want.
const SLICE: i64 = 10 * SECOND;
const MAX_TOOLS_BYTES: usize = 4 << 20;

static TURNS: Counter = Counter::new("coppice_agent_turns_total", "Agents' turns, by how they ended");

/// Why a run stops short of a report.
pub enum Halt {
    Wait(Box<Rest>),
    Fail(Failure),
    /// This replica no longer has the agent.
    Lost,
}

impl From<Rest> for Halt {
    fn from(rest: Rest) -> Halt {
        Halt::Wait(rest.into())
    }
}

impl From<Fault> for Halt {
    fn from(fault: Fault) -> Halt {
        match fault.code.retryable() {
            true => retry_after(SECOND, &fault.to_string()).into(),
            false => Halt::Fail(failure_of(fault)),
        }
    }
}

pub fn retry_after(span: i64, problem: &str) -> Rest {
    Rest {
        waiting_for: Some("retry"),
        problem: Some(cut(problem)),
        wakes_at: now() + span,
        ..Rest::default()
    }
}

/// It doubles from a second.
pub fn backoff(tries: i64) -> i64 {
    MAX_BACKOFF.min(SECOND << tries.clamp(0, 20))
}

pub struct Run {
    pub service: Arc<Service>,
    pub agent: AgentRow,
    pub turn: TurnRow,
    /// The latest. Only the brief is of the version that the turn began under.
    pub terms: Terms,
    began_at: i64,
    slot: Mutex<Slot>,
}

impl Service {
    /// Returns whether it has left the agent in order.
    pub(super) async fn run_agent(self: Arc<Self>, id: String, slot: Slot) -> bool {
        let run = async {
            if !self.catalog.claim_agent(&id).await? {
                return Ok(());
            }
            let agent = self.agent(&id).await?;
            let Some(turn) = self.catalog.next_turn(&id).await? else {
                return self.catalog.release_agent(&agent, &Rest::default()).await;
            };
            let terms = self.terms_of(&agent).await?;
            Arc::new(Run { service: self.clone(), agent, turn, terms, began_at: now(), slot: slot.into() })
                .see_through()
                .await
        };
        run.await.inspect_err(|fault| tracing::warn!("cannot run agent {id}: {fault}")).is_ok()
    }
}

impl Run {
    /// A turn never waits for a slot with an instance.
    pub fn enter(&self, pool: Pool) -> Result<(), Halt> {
        let mut slot = self.slot.lock();
        if slot.pool != pool {
            *slot = self
                .service
                .agents
                .pools
                .take(pool, &self.agent.team)
                .ok_or(Rest { needs_tools: pool == Pool::Executing, ..Rest::default() })?;
        }
        Ok(())
    }

    /// After a deploy, the turn is run again under the new model and limits.
    pub async fn check_version(&self) -> Result<(), Halt> {
        let is_latest = self.service.agent(&self.agent.id).await?.version == self.agent.version;
        is_latest.then_some(()).ok_or_else(|| Rest::default().into())
    }

    /// For when a step has been taken.
    pub fn go_on(&self) -> Result<(), Halt> {
        self.enter(Pool::Reasoning)?;
        let is_full = !self.service.agents.pools.has_room(Pool::Reasoning, &self.agent.team);
        if is_full && now() - self.began_at > SLICE { Err(Rest::default().into()) } else { Ok(()) }
    }

    async fn see_through(self: Arc<Self>) -> Result<()> {
        let (service, catalog) = (&self.service, &self.service.catalog);
        let lost = async {
            loop {
                sleep(WATCH_TICK).await;
                if catalog
                    .agent(&self.agent.id)
                    .await
                    .is_ok_and(|it| it.and_then(|it| it.replica).as_ref() != Some(&catalog.replica))
                {
                    return;
                }
            }
        };
        let ending = tokio::select! {
            ending = Box::pin(self.converse()) => ending,
            () = lost => Err(Halt::Lost),
            () = service.stopping.cancelled() => Err(Halt::Lost),
        };
        match ending {
            // A tool call may still be under way, so the agent stays this replica's until that has gone.
            _ if service.check_open().is_err() => Ok(()),
            Err(Halt::Lost) => Ok(()),
            Err(Halt::Wait(rest)) => service.insist(|| catalog.release_agent(&self.agent, &rest)).await,
            Err(Halt::Fail(failure)) => self.end(Err(failure)).await,
            Ok(report) => self.end(Ok(report)).await,
        }
    }

    async fn end(&self, mut ending: Result<String, Failure>) -> Result<()> {
        let (service, agent, terms) = (&self.service, &self.agent, &self.terms);
        // A parent gets no report without its labels.
        if let Some(parent) = &agent.parent
            && let Err(fault) = service.mark(parent, &service.holder(&agent.id).await?.standing.history).await
        {
            if fault.code.retryable() {
                return Err(fault);
            }
            ending = Err(failure_of(fault));
        }
        let next_start = self.turn.started_at.unwrap_or(self.began_at) + terms.spacing;
        let mut rest = Rest {
            waiting_for: Some("rate_limit"),
            wakes_at: next_start,
            failures: Some(0),
            ..Rest::default()
        };
        let (state, kind) = match ending {
            Ok(report) => ("done", act::Kind::Report(clip(report, MAX_TEXT))),
            Err(Failure { code, message }) => {
                rest = Rest {
                    is_suspended: true,
                    waiting_for: Some("backoff"),
                    problem: Some(format!("turn {} failed with {}", self.turn.id, cut(&code))),
                    wakes_at: next_start.max(now() + backoff(agent.failures)),
                    failures: Some(agent.failures + 1),
                    ..rest
                };
                ("failed", act::Kind::Failure(Failure { code, message: clip(message, MAX_TEXT) }))
            }
        };

        let ending =
            Some(service.vault.seal_message(&ending_context(&self.turn.id), &Act { kind: Some(kind) })?);
        let turn = TurnRow { state: state.into(), ending, ..self.turn.clone() };
        let most = terms.limit(Class::Records) as i64;
        TURNS.add(&[("state", state)]);
        service
            .insist(|| service.catalog.end_turn_of(agent, &turn, terms.expiry(Class::Records), &rest, most))
            .await
    }

    /// It is made once, so that each run of the turn starts alike.
    async fn brief(&self) -> Result<Brief, Halt> {
        let (service, agent, turn, manifest) = (&self.service, &self.agent, &self.turn, &self.terms.manifest);
        let mut step = JournalRow {
            turn: turn.id.clone(),
            created_at: now(),
            kind: "brief".into(),
            state: "done".into(),
            ..Default::default()
        };
        if turn.started_at.is_some() {
            return Ok(self.open(&service.catalog.journalled(&turn.id, 0).await?.unwrap_or(step))?);
        }
        let tools = service.tools_of(&service.holder(&agent.id).await?).await?.into_iter();
        let tools = Vec::from_iter(tools.map(|it| Tool {
            name: it.name,
            description: it.description,
            input_schema: it.input_schema.unwrap_or_default(),
        }));
        if tools.iter().map(prost::Message::encoded_len).sum::<usize>() > MAX_TOOLS_BYTES {
            return Err(Halt::Fail(Failure::new(
                "too_large",
                "the tools that its grant allows take over 4 MiB; grant fewer",
            )));
        }
        let mut brief = Brief {
            agent: agent.name.clone(),
            goal: manifest.goal.clone(),
            instructions: manifest.instructions.clone(),
            time: rfc3339(step.created_at),
            trigger: turn.kind.clone(),
            trigger_name: turn.name.clone(),
            payload: service.vault.open_message(&turn.id, &turn.payload)?,
            tools,
            notes: self.notes().await?,
            context_bytes: self.terms.limit(Class::Context) as u64,
            component: manifest.component.clone(),
            payload_digest: None,
        };
        if brief.payload.len() > brief.share() {
            brief.payload_digest = Some(self.keep_payload(&brief.payload).await?);
        }
        self.seal(&mut step, &brief)?;
        service.catalog.begin_turn(agent, &step).await?.then_some(brief).ok_or(Halt::Lost)
    }

    async fn instantiate(&self, brief: &Brief) -> Result<(mpsc::Sender<Order>, Streaming<Act>)> {
        let Terms { fuel, memory_bytes, cpu_micros, .. } = self.terms;
        let (orders, mut given) = mpsc::channel(1);
        let start = Start { brief: Some(brief.clone()), fuel, memory_bytes, cpu_micros };
        let _ = orders.try_send(Order { kind: Some(order::Kind::Start(start)) });
        let acts =
            self.service.agents.host()?.run(stream::poll_fn(move |context| given.poll_recv(context))).await?;
        Ok((orders, acts.into_inner()))
    }

    async fn converse(self: &Arc<Self>) -> Result<String, Halt> {
        if self.turn.crashes >= MAX_CRASHES {
            return Err(Halt::Fail(Failure::new(
                "host_died",
                format!("the agent host died {MAX_CRASHES} times during this turn"),
            )));
        }
        let brief = self.brief().await?;
        let (orders, mut acts) = match (self.instantiate(&brief).await, &brief.component) {
            (Err(fault), Some(digest)) if fault.code == Code::BlobNotFound => {
                self.service.acting_for(&self.agent.team).prepare_component(digest).await?;
                self.instantiate(&brief).await?
            }
            (started, _) => started?,
        };
        let mut progress = super::journal::Progress::new(&brief);
        loop {
            let outcome = match acts.message().await.ok().flatten().and_then(|it| it.kind) {
                Some(act::Kind::Report(report)) => return Ok(report),
                Some(act::Kind::Failure(failure)) if failure.code == Failure::HOST_FULL => {
                    return Err(retry_after(5 * SECOND, &failure.message).into());
                }
                Some(act::Kind::Failure(failure)) => return Err(Halt::Fail(failure)),
                Some(act) => self.step(&mut progress, act).await?,
                None => {
                    self.service.catalog.count_crash(&self.turn.id).await?;
                    return Err(retry_after(backoff(self.turn.crashes), "the agent host died").into());
                }
            };
            let _ = orders.send(Order { kind: Some(order::Kind::Outcome(outcome)) }).await;
        }
    }
}

pub fn ending_context(turn: &str) -> String {
    format!("ending {turn}")
}
