//! An agent's call to a tool, through all the states of its step. Only a read is ever sent again unasked.

use super::{
    clip,
    reasoning::{MAX_TRIES, will_pass},
    slots::Pool,
    turn::{Halt, Run},
};
use crate::{
    Result,
    catalog::{JournalRow, Rest},
    service::{
        govern::Unanswered,
        tools::{Called, Manner, OWN_SERVER, SPAWN, read_arguments},
    },
};
use coppice_gate::audit::cut;
use coppice_policy::{Denial, Objection};
use coppice_proto::{
    agent::{CallTool, Failure, Outcome},
    node::{Answer, Awaiting},
};
use serde_json::Value;
use std::time::Duration;

const MAX_RESULT: usize = 1 << 20;
const SEND_AGAIN: &str = "retry";

fn refused(objection: &Objection) -> Outcome {
    Failure::new(objection.denial.code(), objection).into()
}

/// Of MCP's `CallToolResult`. A model is shown only text.
fn text_of(result: &Value) -> String {
    let part = |it: &Value| match it["text"].as_str().or(it["resource"]["text"].as_str()) {
        Some(text) => text.to_owned(),
        None => format!("[{} left out]", it["type"].as_str().unwrap_or("content")),
    };
    match (result["content"].as_array().filter(|it| !it.is_empty()), result.get("structuredContent")) {
        (Some(parts), _) => Vec::from_iter(parts.iter().map(part)).join("\n"),
        (None, structured) => structured.map(Value::to_string).unwrap_or_default(),
    }
}

impl Run {
    pub async fn call_tool(
        &self,
        step: &mut JournalRow,
        call: CallTool,
        context: Option<String>,
    ) -> Result<Outcome, Halt> {
        let (service, agent) = (&self.service, &self.agent.id);
        let arguments = match read_arguments(Some(&call.arguments)) {
            Ok(arguments) => arguments,
            Err(fault) => return Ok(Failure::new(Denial::InvalidArguments.code(), fault.message).into()),
        };
        let waits = call.name == SPAWN && arguments.get("wait") != Some(&false.into());
        loop {
            let subject = step.subject.clone().unwrap_or_default();
            let wait_for = |what| {
                Err(Rest { waiting_for: Some(what), subject: Some(subject.clone()), ..Rest::default() }
                    .into())
            };
            let ended = match &*step.state {
                "due" => {
                    let gate = self.gate(step, context.clone()).await?;
                    gate.note(|it| it.intent = call.intent.as_deref().map(cut));
                    self.begin(step, Pool::Executing).await?;
                    let called = service
                        .call_through(&gate, &call.name, arguments.clone(), Manner::Asked(Duration::ZERO))
                        .await;
                    match self.sort_out(step, called).await? {
                        Some(ended) => ended,
                        None => continue,
                    }
                }
                "begun" => {
                    match service.catalog.held_since(agent, step.created_at).await? {
                        Some(approval) => (step.state, step.subject) = ("deferred".into(), Some(approval)),
                        None if self.only_reads(&call.name).await? => step.state = "due".into(),
                        None => step.state = "unknown".into(),
                    }
                    continue;
                }
                "deferred" => match service
                    .collect_reply(
                        &service.holder(agent).await?,
                        Awaiting { approval: subject.clone(), wait_ms: 0 },
                    )
                    .await
                {
                    Ok(Answer { reply: Some(reply), .. }) => {
                        Ok(serde_json::from_slice(&reply.body).unwrap_or_default())
                    }
                    Ok(Answer { denial, comment, .. }) => Err(Objection {
                        denial: denial.as_deref().and_then(Denial::named).unwrap_or(Denial::OutcomeUnknown),
                        detail: comment,
                    }),
                    // Its row is gone, and it may have run.
                    Err(Unanswered::Denied(it)) if it.denial == Denial::ApprovalExpired => {
                        Err(Denial::OutcomeUnknown.into())
                    }
                    Err(Unanswered::Denied(_)) => return wait_for("approval"),
                    Err(Unanswered::Failed(fault)) => return Err(fault.into()),
                },
                "spawned" => match service.report_of(&subject).await? {
                    Some((report, is_error)) => {
                        return Ok(self
                            .keep_retrieved(step, &call.name, report.to_string(), is_error)
                            .await?);
                    }
                    None => return wait_for("agent"),
                },
                _ => match self.ask_owner(step, question_about(&call)).await? {
                    answer if answer.trim().eq_ignore_ascii_case(SEND_AGAIN) => {
                        (step.state, step.reply) = ("due".into(), None);
                        continue;
                    }
                    answer => {
                        let why =
                            format!("The call was cut off, and may have run. Your owner says: {answer}");
                        return Ok(Failure::new(Denial::OutcomeUnknown.code(), why).into());
                    }
                },
            };
            match ended {
                Ok(result) if waits && result["isError"] != true => {
                    let made: Value = serde_json::from_str(&text_of(&result)).unwrap_or_default();
                    step.subject = made["turn"].as_str().map(String::from);
                    self.note(step, "spawned").await?;
                }
                Ok(result) => {
                    let (text, is_error) = (clip(text_of(&result), MAX_RESULT), result["isError"] == true);
                    return Ok(self.keep_retrieved(step, &call.name, text, is_error).await?);
                }
                Err(it)
                    if matches!(it.denial, Denial::OutcomeUnknown | Denial::ToolFailed)
                        && !self.only_reads(&call.name).await? =>
                {
                    step.state = "unknown".into()
                }
                Err(objection) => return Ok(refused(&objection)),
            }
        }
    }

    /// `None` if the call is in the queue.
    async fn sort_out(
        &self,
        step: &mut JournalRow,
        called: Result<Called>,
    ) -> Result<Option<Result<Value, Objection>>, Halt> {
        let refusal = match called {
            Ok(Ok((decision, result))) => {
                step.decision = Some(decision.to_string());
                return Ok(Some(Ok(result)));
            }
            Ok(Err(refusal)) => refusal,
            // Only what comes before sending fails that way.
            Err(fault) if fault.code.retryable() => {
                return Err(self.postpone(step, &fault.message).await?.into());
            }
            Err(fault) => return Ok(Some(Err(Objection::new(Denial::OutcomeUnknown, fault)))),
        };
        (step.decision, step.subject) = (Some(refusal.decision.to_string()), refusal.approval);
        let (denial, why) = (refusal.objection.denial, refusal.objection.to_string());
        if step.subject.is_some() {
            self.note(step, "deferred").await?;
            Ok(None)
        } else if denial == Denial::ToolRateLimited && step.tries < 2 * MAX_TRIES {
            Err(Rest {
                waiting_for: Some("rate_limit"),
                needs_tools: true,
                ..self.postpone(step, &why).await?
            }
            .into())
        } else if will_pass(denial) && step.tries < MAX_TRIES {
            Err(Rest { needs_tools: true, ..self.postpone(step, &why).await? }.into())
        } else {
            Ok(Some(Err(refusal.objection)))
        }
    }

    /// The agents' own tools count as reads for a grant, yet a command or a sub-agent must not start twice.
    async fn only_reads(&self, name: &str) -> Result<bool> {
        let tools = self.service.tools_of(&self.service.holder(&self.agent.id).await?).await?;
        Ok(name.split('.').next() != Some(OWN_SERVER)
            && tools.iter().any(|it| it.name == name && it.effect == "read"))
    }
}

fn question_about(CallTool { name, arguments, .. }: &CallTool) -> String {
    format!(
        "A call was cut off, and may or may not have run: {name:.200} {arguments:.4000}\n\
         Check what became of it. Answer \"{SEND_AGAIN}\" to send it again, or else tell the agent what you found."
    )
}
