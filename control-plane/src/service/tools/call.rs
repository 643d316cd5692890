//! One tool call: normalised, decided by the gate, checked against its terms, sent, and checked again.

use super::{offer::Server, read_arguments, session::Session};
use crate::{Result, Service, service::json::to_json};
use coppice_gate::{
    Gate, Refusal, ToolLeave, ToolStep,
    audit::{Outcome, cut, cut_arguments, fits},
};
use coppice_policy::{Arguments, Condition, Denial, Mandate, Objection, Schema, ToolCall, ToolTerms};
use coppice_proto::{
    Id,
    node::{HeldCall, HttpMessage},
};
use serde_json::{Value, json};
use std::{
    sync::Arc,
    time::{Duration, SystemTime},
};

/// As JSON. It goes in the audit log whole.
const MAX_COMPENSATION: usize = 16 << 10;

/// The decision and the result, or why there is none.
pub type Called = Result<(Id, Value), Refusal>;

pub struct Registered {
    server: Server,
    /// The server's own name for it.
    tool: String,
    version: u64,
    terms: ToolTerms,
}

impl Registered {
    /// As of the last time that its server was asked.
    pub fn is_held(&self) -> bool {
        self.server.is_held()
    }
}

/// How a call is made: by a caller who can wait this long, or on its release under the version that was approved.
pub enum Manner {
    Asked(Duration),
    Released(u64),
}

/// What conditions and compensations can point into.
fn known(arguments: &Arguments, result: &Value) -> Value {
    let texts = result["content"].as_array().into_iter().flatten().filter_map(|it| it["text"].as_str());
    let text = Vec::from_iter(texts).join("\n");
    let parsed = result.get("structuredContent").cloned().or_else(|| serde_json::from_str(&text).ok());
    json!({ "args": arguments, "text": text, "json": parsed, "is_error": result["isError"] })
}

struct Sending<'a> {
    gate: &'a Gate,
    server: &'a Server,
    session: Session,
}

impl Sending<'_> {
    /// Says what does not hold.
    async fn check(&self, conditions: &[Condition], known_so_far: &Value) -> Result<(), String> {
        for condition in conditions {
            let Some(step) = &condition.call else {
                condition.judge(known_so_far)?;
                continue;
            };
            let arguments = step
                .arguments(known_so_far)
                .ok_or_else(|| format!("there is nothing to call {} with", step.tool))?;
            let mut action = self.gate.action("tool", "");
            (action.record.tool, action.record.arguments) =
                (Some(self.server.full_name(&step.tool)), Some(cut_arguments(&arguments)));
            let decision =
                self.gate.record_condition(action).await.map_err(|refusal| refusal.objection.to_string())?;
            let judged = self
                .session
                .call(&step.tool, arguments.clone())
                .await
                .and_then(|it| condition.judge(&known(&arguments, &it)));
            self.gate.conclude(&decision, judged.as_ref().err().map_or("ok", String::as_str));
            judged?;
        }
        Ok(())
    }
}

impl Service {
    /// Makes the canonical call. One whose grant could allow no call of the tool learns nothing about it.
    pub(in crate::service) async fn admit_call(
        &self,
        team: &str,
        Mandate { holder, grant, .. }: &Mandate,
        name: &str,
        arguments: Arguments,
    ) -> Result<Result<(Registered, ToolCall), Objection>> {
        if let Err(denial) = grant.reaches_tool(name, SystemTime::now()) {
            return Ok(Err(denial.into()));
        }
        let (server, tool) = name.split_once('.').unwrap_or_default();
        let server = self.server_of_calls(team, server).await?;
        let Some(server) = server.filter(|it| it.serves(holder) && it.accepted.contains_key(tool)) else {
            return Ok(Err(Denial::ToolNotFound.into()));
        };
        let (terms, accepted) = (server.terms(tool)?, server.accepted[tool].clone());
        let schema = Schema::compile(accepted.definition.input_schema);
        let schema = schema.map_err(|why| {
            Objection::new(Denial::InvalidArguments, format!("that schema is itself malformed: {why}"))
        });
        let call = schema.and_then(|schema| terms.admit(name, &schema, arguments));
        Ok(call
            .map(|call| (Registered { server, tool: tool.into(), version: accepted.version, terms }, call)))
    }

    pub(in crate::service) async fn call_through(
        self: &Arc<Self>,
        gate: &Arc<Gate>,
        name: &str,
        arguments: Arguments,
        manner: Manner,
    ) -> Result<Called> {
        let mut action = gate.action("tool", "");
        (action.record.tool, action.record.arguments) = (Some(cut(name)), Some(cut_arguments(&arguments)));
        let (registered, call) =
            match self.admit_call(gate.team(), &gate.charter().mandate, name, arguments).await? {
                Ok(admitted) => admitted,
                Err(objection) => return Ok(Err(gate.refuse(action, objection).await)),
            };
        action.record.tool_version = Some(registered.version);
        let wait = match manner {
            Manner::Asked(wait) => Some(wait),
            Manner::Released(version) if version == registered.version => None,
            Manner::Released(_) => {
                return Ok(Err(gate
                    .refuse(action, Objection::new(Denial::ToolHeld, "the tool has changed since"))
                    .await));
            }
        };
        match gate.decide_tool(action, &call, wait).await {
            Err(refusal) => Ok(Err(refusal)),
            Ok(ToolStep::Answered(decision, result)) => {
                Ok(Ok((decision, serde_json::from_slice(&result).unwrap_or_default())))
            }
            Ok(ToolStep::Allowed(leave)) => {
                let (service, gate) = (self.clone(), gate.clone());
                let send = async move {
                    let called =
                        service.watching(&gate, service.send_call(&gate, *leave, registered, &call)).await;
                    // A rewind on any replica then knows of it.
                    let _ = service.copy_own_spool().await;
                    Ok(called)
                };
                self.change(Box::pin(send)).await
            }
        }
    }

    async fn send_call(
        self: &Arc<Self>,
        gate: &Gate,
        leave: ToolLeave,
        mut it: Registered,
        call: &ToolCall,
    ) -> Called {
        let ready = async {
            // Or a caller with nothing left could use up the team's rate.
            if let Some(cost) = leave.action.cost(None) {
                let affordable = self.check_affordable(&gate.charter().mandate.holder, cost).await;
                affordable.map_err(Objection::from)?;
            }
            let session = match it.server.is_own() {
                true => Session::Own(self.clone(), gate.charter().mandate.holder.clone()),
                false => self
                    .open_session(&mut it.server)
                    .await
                    .map_err(|why| Objection::new(Denial::ToolUnavailable, why))?,
            };
            if it.server.is_held() {
                return Err(Denial::ToolHeld.into());
            }
            if let Some(rate) = it.terms.rate {
                let per = rate.per.0.as_micros() as i64;
                let spent = self
                    .catalog
                    .spend_tool_rate(gate.team(), &call.name, per / i64::from(rate.calls.get()), per)
                    .await;
                spent.map_err(|_| Denial::LedgerUnavailable)?.then_some(()).ok_or(Denial::ToolRateLimited)?;
            }
            let sending = Sending { gate, server: &it.server, session };
            let checked = sending.check(&it.terms.before, &json!({ "args": call.arguments })).await;
            checked.map(|()| sending).map_err(|why| Objection::new(Denial::PreconditionFailed, why))
        };
        let sending = match ready.await {
            Ok(sending) => sending,
            Err(objection) => return Err(gate.refuse(leave.action, objection).await),
        };
        let (decision, sent) =
            gate.send_tool(leave, call, sending.session.call(&it.tool, call.arguments.clone())).await?;
        let result = sent.map_err(|why| {
            gate.conclude(&decision, &*format!("{}: {why}", Denial::ToolFailed.code()));
            Refusal::new(decision.clone(), Objection::new(Denial::ToolFailed, why))
        })?;
        let (known, is_error) = (known(&call.arguments, &result), result["isError"] == true);
        let undo = it.terms.compensation.as_ref().filter(|_| !is_error);
        let undo = undo.and_then(|step| {
            Some(json!({ "tool": sending.server.full_name(&step.tool), "args": step.arguments(&known)? }))
        });
        let compensation = undo.filter(|it| fits(it, MAX_COMPENSATION));
        if let Err(why) = sending.check(&it.terms.after, &known).await {
            gate.conclude(&decision, Outcome { compensation, ..Denial::PostconditionFailed.code().into() });
            return Err(Refusal::new(decision, Objection::new(Denial::PostconditionFailed, why)));
        }
        let outcome = Outcome { compensation, ..outcome_of(&result).into() };
        gate.conclude(&decision, outcome.giving(blake3::Hasher::new().update(result.to_string().as_bytes())));
        Ok((decision, result))
    }

    /// The outcome, and the result as it is kept.
    pub(in crate::service) async fn release_tool_call(
        self: &Arc<Self>,
        gate: &Arc<Gate>,
        call: HeldCall,
    ) -> Result<Result<(String, HttpMessage), Refusal>> {
        let called = self
            .call_through(
                gate,
                &call.tool,
                read_arguments(Some(&call.arguments))?,
                Manner::Released(call.tool_version),
            )
            .await?;
        Ok(called.map(|(_, result)| {
            (
                outcome_of(&result).into(),
                HttpMessage { body: to_json(&result).into(), ..HttpMessage::default() },
            )
        }))
    }
}

fn outcome_of(result: &Value) -> &'static str {
    if result["isError"] == true { "error" } else { "ok" }
}
