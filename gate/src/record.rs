//! Putting decisions on record, which is what lets the gate act on them.

use crate::{
    Gate,
    audit::{Decision, Outcome, Record, cut},
    charter::Basis,
};
use coppice_policy::{Branch, Denial, Effect, Grounds, Objection, Permit};
use coppice_proto::Id;
use coppice_telemetry::Counter;
use serde_json::{Value, json};
use std::io;
use tracing::Span;

static DECISIONS: Counter = Counter::new("coppice_gate_decisions_total", "What the gates have decided");

/// What was asked for, and as much as is known of why it is decided as it is.
#[derive(Clone)]
pub struct Action {
    pub record: Decision,
    pub(crate) basis: Basis,
}

impl Action {
    pub(crate) fn rest_on(&mut self, Grounds { effect, is_public, secret, rules }: Grounds) {
        let record = &mut self.record;
        (record.effect, record.public, record.entry_secret, record.rules) =
            (effect, is_public, secret, rules);
    }

    pub(crate) fn effect(&self) -> Effect {
        self.record.effect.unwrap_or(Effect::Irreversible)
    }
}

/// An allow that is on record.
pub(crate) struct Cleared<T = Permit> {
    pub decision: Id,
    permit: T,
    _span: Span,
}

impl<T> Cleared<T> {
    pub fn permit(&self) -> &T {
        &self.permit
    }
}

/// Why a caller gets no reply. It is on record, if the spool could take it.
#[derive(Clone, Debug)]
pub struct Refusal {
    pub decision: Id,
    pub objection: Objection,
    /// The call's place in the queue.
    pub approval: Option<String>,
}

impl Refusal {
    pub fn new(decision: Id, objection: impl Into<Objection>) -> Refusal {
        Refusal { decision, objection: objection.into(), approval: None }
    }

    /// For a call that may have been sent.
    pub(crate) fn cut_off(decision: Id, why: Denial) -> Refusal {
        Refusal::new(decision, Objection::new(Denial::OutcomeUnknown, why.code()))
    }

    pub(crate) fn json(&self) -> Value {
        let (code, message) = (self.objection.denial.code(), self.objection.to_string());
        let mut error = json!({ "code": code, "message": message, "decision": &*self.decision });
        if let Some(approval) = &self.approval {
            error["approval"] = approval.as_str().into();
        }
        json!({ "error": error })
    }
}

impl Gate {
    pub fn action(&self, kind: &str, host: &str) -> Action {
        let record = Decision { kind: kind.into(), host: cut(host), ..self.notes.lock().clone() };
        Action { record, basis: self.basis() }
    }

    /// A read waits for its record to be written, and any other effect for it to be on disk.
    pub(crate) async fn clear<T>(&self, action: Action, permit: T) -> Result<Cleared<T>, Refusal> {
        self.meters.await_turn().await;
        if !self.lease.is_held() {
            return Err(self.write_refusal(action, Denial::NodeCutOff.into()));
        }
        let (id, effect) = (Id::random("d"), action.effect());
        let (_span, mut recorded) = self.write(&id, action, "allow", "granted");
        if recorded.is_ok() && effect != Effect::Read {
            self.conduct.acted();
            recorded = self.node.spool.sync().await.map(drop);
        }
        match recorded {
            Ok(()) => Ok(Cleared { decision: id, permit, _span }),
            Err(error) => {
                tracing::error!("cannot write the audit log, so the gate denies: {error}");
                self.conduct.failed();
                Err(Refusal::new(id, Denial::AuditUnavailable))
            }
        }
    }

    pub async fn refuse(&self, action: Action, objection: impl Into<Objection>) -> Refusal {
        self.meters.await_turn().await;
        self.write_refusal(action, objection.into())
    }

    /// For what is over the sandbox's limit, and so must not wait. Past its rate too, it leaves no record.
    pub(crate) fn shed(&self, action: Action) -> Refusal {
        if self.meters.try_turn() {
            return self.write_refusal(action, Denial::TooManyConnections.into());
        }
        Refusal::new(Id::random("d"), Denial::TooManyConnections)
    }

    pub fn conclude(&self, decision: &str, outcome: impl Into<Outcome>) {
        self.node.spool.outcome(&self.team, decision, outcome.into());
    }

    fn write_refusal(&self, mut action: Action, objection: Objection) -> Refusal {
        let id = Id::random("d");
        {
            // What a refusal depends on can change, so a step that has met one is not to be repeated from a cache.
            let mut seen = self.conduct.seen.lock();
            seen.has_acted |= objection.denial != Denial::HostNotGranted;
            seen.was_failed |= matches!(objection.denial, Denial::NodeCutOff | Denial::LedgerUnavailable);
        }
        action.record.detail = objection.detail.as_deref().map(cut).or(action.record.detail);
        self.write_unsent(&id, action, "deny", objection.denial.code());
        Refusal::new(id, objection)
    }

    /// For a decision on which nothing is sent, so that it stands even if it cannot be written.
    pub(crate) fn write_unsent(&self, id: &Id, mut action: Action, verdict: &str, reason: &str) {
        action.record.marks.clear();
        if let Err(error) = self.write(id, action, verdict, reason).1 {
            tracing::error!("cannot write the audit log: {error}");
        }
    }

    fn write(&self, id: &Id, action: Action, verdict: &str, reason: &str) -> (Span, io::Result<()>) {
        let Action { record, basis: Basis { charter, policy } } = action;
        let decision = Decision {
            sandbox: charter.mandate.holder.clone(),
            verdict: verdict.into(),
            reason: reason.into(),
            grant: Some(charter.digest.clone()),
            policy_version: Some(policy.version).filter(|it| *it > 0),
            history: charter.mandate.history.clone(),
            speculative: charter.mandate.branch != Branch::Real,
            ..record
        };
        let span = self.observe(id, &decision);
        let record = Record {
            id: id.to_string(),
            team: self.team.clone(),
            decision: Some(decision),
            ..Record::default()
        };
        (span, self.node.spool.write(record, Some(&charter)))
    }

    fn observe(&self, id: &Id, Decision { sandbox, host, verdict, .. }: &Decision) -> Span {
        DECISIONS.add(&[("verdict", verdict)]);
        let Some(parent) = self.traceparent.lock().clone() else { return Span::none() };
        let span = tracing::info_span!(parent: None, "gate", decision = &**id, sandbox, host, verdict);
        coppice_telemetry::follow(&span, &parent);
        span
    }
}
