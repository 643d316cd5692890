//! A tool call on the gate's path. Its caller knows the tool's server, and the gate says whether it may go.

use crate::{
    Action, Gate, MAX_DEFERRED, Refusal,
    audit::cut_arguments,
    defer::{Postponed, digest, not_yet},
};
use bytes::Bytes;
use coppice_policy::{Denial, Effect, Objection, ToolCall, ToolPermit, Verdict};
use coppice_proto::{Id, node::HeldCall};
use serde_json::Value;
use std::time::{Duration, SystemTime};

/// The arguments, and what surrounds them.
pub const MAX_TOOL_MESSAGE: usize = MAX_DEFERRED + (64 << 10);

pub enum ToolStep {
    Allowed(Box<ToolLeave>),
    /// It was deferred and has run. These are the decision and what was kept of its result.
    Answered(Id, Bytes),
}

/// An allow that has yet to be paid for and recorded.
pub struct ToolLeave {
    pub action: Action,
    permit: ToolPermit,
}

impl Gate {
    /// `wait` is for a call that is deferred. One that has been released has none.
    pub async fn decide_tool(
        &self,
        mut action: Action,
        call: &ToolCall,
        wait: Option<Duration>,
    ) -> Result<ToolStep, Refusal> {
        (action.record.arguments, action.record.usd) = (Some(cut_arguments(&call.arguments)), call.amount);
        let ruling = action.basis.charter.mandate.decide_tool(&action.basis.policy, call, SystemTime::now());
        action.rest_on(ruling.grounds);
        let (permit, why) = match ruling.verdict {
            Verdict::Deny(objection) => return Err(self.refuse(action, objection).await),
            Verdict::Defer(_, why) if wait.is_none() => return Err(not_yet(why)),
            Verdict::Defer(permit, why) => (permit, Some(why)),
            Verdict::Allow(permit) => (permit, None),
        };
        let target = || digest([call.name.as_bytes()]);
        if let Some(wait) = wait.filter(|_| why.is_some() || action.may_repeat(target)) {
            let arguments = Value::from(call.arguments.clone()).to_string();
            if arguments.len() > MAX_DEFERRED {
                return Err(self.refuse(action, Denial::CannotDefer).await);
            }
            let (digest, tool_version) = (
                digest([call.name.as_bytes(), arguments.as_bytes()]),
                action.record.tool_version.unwrap_or(0),
            );
            let held = HeldCall { tool: call.name.clone(), arguments, tool_version, ..HeldCall::default() };
            let postponed = Postponed { why, target: target(), digest, call: held, model: None, wait };
            if let Some((decision, reply)) = self.defer(action.clone(), postponed).await? {
                return Ok(ToolStep::Answered(decision, reply.body));
            }
        }
        Ok(ToolStep::Allowed(ToolLeave { action, permit }.into()))
    }

    /// Runs `send` once the call is paid for and on record, for as long as it stays allowed.
    pub async fn send_tool<T>(
        &self,
        leave: ToolLeave,
        call: &ToolCall,
        send: impl Future<Output = T>,
    ) -> Result<(Id, T), Refusal> {
        let ToolLeave { action, permit } = leave;
        let (brought, marks) = (action.basis.new_among(&permit.demands.marks), permit.demands.marks.clone());
        let (cleared, _charge) = self.pay_and_clear(action, permit, marks, None).await?;
        let ruled_out = self.until_ruled_out(|basis, now| {
            match basis.mandate_before(&brought).decide_tool(&basis.policy, call, now).verdict {
                Verdict::Allow(_) => None,
                Verdict::Defer(..) => Some(Objection::from(Denial::CannotDefer)),
                Verdict::Deny(objection) => Some(objection),
            }
        });
        tokio::select! {
            biased;
            objection = ruled_out => {
                self.conclude(&cleared.decision, &*format!("cut off: {}", objection.denial.code()));
                Err(Refusal::cut_off(cleared.decision, objection.denial))
            }
            sent = send => Ok((cleared.decision, sent)),
        }
    }

    /// For the read that a tool's condition makes. The terms ask for it, so the caller's grant has no say.
    pub async fn record_condition(&self, mut action: Action) -> Result<Id, Refusal> {
        (action.record.kind, action.record.effect) = ("condition".into(), Some(Effect::Read));
        self.clear(action, ()).await.map(|cleared| cleared.decision)
    }
}
