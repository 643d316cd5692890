//! Calls that must wait for an approver or a commit. The control plane keeps and runs them, and the gate
//! only queues one and fetches its reply.

use crate::{Action, Gate, Refusal, audit::Outcome, ledger::PATIENCE};
use coppice_policy::{Deferral, Denial};
use coppice_proto::{
    Id,
    node::{self, Awaiting, HeldCall, HttpMessage, ModelCall, question::Kind},
};
use std::time::Duration;

/// Of a deferred call's body or arguments, and of its reply.
pub const MAX_DEFERRED: usize = 4 << 20;
const DEFAULT_WAIT: u64 = 20;
const MAX_WAIT: u64 = 300;
/// The reason of an allowed call that only fetches the reply to a deferred one.
const REPEAT: &str = "repeats_deferred";

/// How long a caller who has asked for this many seconds waits.
pub fn wait_of(seconds: Option<u64>) -> Duration {
    Duration::from_secs(seconds.unwrap_or(DEFAULT_WAIT).min(MAX_WAIT))
}

/// Each part is framed, so that no two lists give the same one.
pub(crate) fn digest<'a>(parts: impl IntoIterator<Item = &'a [u8]>) -> String {
    let mut hasher = blake3::Hasher::new();
    for part in parts {
        hasher.update(&(part.len() as u64).to_le_bytes()).update(part);
    }
    hasher.finalize().to_string()
}

pub(crate) struct Postponed {
    /// `None` for a call that is allowed now, and may repeat one that was deferred.
    pub why: Option<Deferral>,
    /// Of what is known before the body, and of all that an approval covers.
    pub target: String,
    pub digest: String,
    pub call: HeldCall,
    pub model: Option<ModelCall>,
    pub wait: Duration,
}

/// For a released call that would have to wait again. Its detail is the reason's code.
pub(crate) fn not_yet(why: Deferral) -> Refusal {
    let denial = if why == Deferral::Speculative { Denial::EffectHeld } else { Denial::ApprovalPending };
    Refusal::new(Id::random("d"), coppice_policy::Objection::new(denial, why.code()))
}

impl Action {
    pub(crate) fn may_repeat(&self, target: impl FnOnce() -> String) -> bool {
        let awaited = &self.basis.charter.awaited;
        !awaited.is_empty() && awaited.contains(&target())
    }
}

impl Gate {
    /// The decision and the reply. `None` if the call is allowed and repeats nothing.
    pub(crate) async fn defer(
        &self,
        mut action: Action,
        postponed: Postponed,
    ) -> Result<Option<(Id, HttpMessage)>, Refusal> {
        let (Postponed { why, target, digest, call, model, wait }, id) = (postponed, Id::random("d"));
        self.meters.await_turn().await;
        let _wait = self.conduct.wait();
        let deferral = node::Deferral {
            decision: why.map(|_| id.to_string()).unwrap_or_default(),
            reason: why.map_or(REPEAT, Deferral::code).into(),
            needs_approval: why != Some(Deferral::Speculative),
            effect: action.effect().name().into(),
            digest,
            target,
            call: Some(HeldCall {
                intent: action.record.intent.clone(),
                process: action.record.process.clone(),
                context: action.record.context.clone(),
                ..call
            }),
            cost: action.cost(model),
        };
        let approval = match self.consult(Kind::Defer(deferral), "", PATIENCE).await.map(|it| it.approval) {
            Ok(Some(approval)) => approval,
            Ok(None) if why.is_none() => return Ok(None),
            Ok(None) => return Err(self.refuse(action, Denial::LedgerUnavailable).await),
            Err(objection) => return Err(self.refuse(action, objection).await),
        };
        action.record.approval = Some(approval.clone());
        self.write_unsent(&id, action, "defer", why.map_or(REPEAT, Deferral::code));

        let awaiting = Awaiting { approval: approval.clone(), wait_ms: wait.as_millis() as u64 };
        match self.consult(Kind::Collect(awaiting), "", wait + PATIENCE).await {
            Ok(answer) => {
                let reply = answer.reply.unwrap_or_default();
                let text = if reply.status == 0 { "answered".into() } else { reply.status.to_string() };
                self.conclude(&id, Outcome::from(&*text).giving(blake3::Hasher::new().update(&reply.body)));
                Ok(Some((id, reply)))
            }
            Err(objection) => {
                self.conclude(&id, objection.denial.code());
                Err(Refusal { decision: id, objection, approval: Some(approval) })
            }
        }
    }
}
