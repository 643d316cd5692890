//! Putting decisions on record, which is what lets the gate act on them.

use crate::{
    Gate,
    audit::{Action, Decision, Kind},
};
use coppice_policy::{Denial, Effect, Grant, Permit};
use coppice_proto::Id;
use coppice_telemetry::Counter;
use std::io;
use tracing::Span;

static DECISIONS: Counter = Counter::new("coppice_gate_decisions_total", "What the gates have decided");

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

/// A denial that is on record, if the spool could take it.
#[derive(Clone)]
pub(crate) struct Refusal {
    pub decision: Id,
    pub denial: Denial,
}

impl Gate {
    /// `secret` is the name and version of one that will be added. A read waits for its record to be
    /// written, and any other effect for it to be on disk.
    pub(crate) async fn clear<T>(
        &self,
        action: Action,
        permit: T,
        effect: Effect,
        secret: Option<(&str, u64)>,
    ) -> Result<Cleared<T>, Refusal> {
        self.meters.await_turn().await;
        if !self.lease.is_held() {
            return Err(self.write_refusal(action, Denial::NodeCutOff));
        }
        let ((secret, secret_version), id) = (secret.unzip(), Id::random("d"));
        let _span = self.observe(&id, &action, "allow");
        let decision = Decision {
            effect: Some(effect),
            secret,
            secret_version,
            ..self.decision(action, "allow", "granted")
        };
        let mut recorded = self.node.spool.decision(&id, decision);
        if recorded.is_ok() && effect != Effect::Read {
            recorded = self.node.spool.sync().await.map(drop);
        }
        match recorded {
            Ok(()) => Ok(Cleared { decision: id, permit, _span }),
            Err(error) => {
                tracing::error!("cannot write the audit log, so the gate denies: {error}");
                Err(Refusal { decision: id, denial: Denial::AuditUnavailable })
            }
        }
    }

    pub(crate) async fn refuse(&self, action: Action, denial: Denial) -> Refusal {
        self.meters.await_turn().await;
        self.write_refusal(action, denial)
    }

    /// For what is over the sandbox's limit, and so must not wait. Past its rate too, it leaves no record.
    pub(crate) fn shed(&self, action: Action) -> Refusal {
        if self.meters.try_turn() {
            return self.write_refusal(action, Denial::TooManyConnections);
        }
        Refusal { decision: Id::random("d"), denial: Denial::TooManyConnections }
    }

    fn write_refusal(&self, action: Action, denial: Denial) -> Refusal {
        let id = Id::random("d");
        let _span = self.observe(&id, &action, "deny");
        if let Err(error) = self.node.spool.decision(&id, self.decision(action, "deny", denial.code())) {
            tracing::error!("cannot write the audit log: {error}");
        }
        Refusal { decision: id, denial }
    }

    pub(crate) async fn record_grant(&self, grant: &Grant, reason: &str) -> io::Result<()> {
        let hosts: Vec<_> = grant.allow.iter().map(|rule| rule.host.to_string()).collect();
        let action = Action::new(Kind::Grant, &hosts.join(","));
        self.node.spool.decision(&Id::random("d"), self.decision(action, "allow", reason))?;
        self.node.spool.sync().await.map(drop)
    }

    fn observe(&self, id: &Id, action: &Action, verdict: &str) -> Span {
        DECISIONS.add(&[("verdict", verdict)]);
        let Some(parent) = self.traceparent.lock().clone() else { return Span::none() };
        let (decision, sandbox, host) = (&**id, &self.sandbox, &action.host);
        let span = tracing::info_span!(parent: None, "gate", decision, sandbox, host, verdict);
        coppice_telemetry::follow(&span, &parent);
        span
    }

    fn decision<'a>(&'a self, action: Action, verdict: &'a str, reason: &'a str) -> Decision<'a> {
        let (team, sandbox) = (&self.team, &self.sandbox);
        Decision { team, sandbox, action, verdict, reason, effect: None, secret: None, secret_version: None }
    }
}
