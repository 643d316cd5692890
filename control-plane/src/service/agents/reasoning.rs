//! An agent's call to its model.

use super::{
    journal::Progress,
    slots::Pool,
    turn::{Halt, MAX_BACKOFF, Run, retry_after},
};
use crate::catalog::{JournalRow, Rest};
use coppice_gate::{Failure as Unsent, MAX_DEFERRED};
use coppice_policy::Denial;
use coppice_proto::{
    Id,
    agent::{CallModel, Failure, Outcome},
    size,
};
use http_body_util::{BodyExt, Limited};
use hyper::{StatusCode, header::RETRY_AFTER};
use std::time::Duration;

const MAX_ITEMS: usize = 2048;
const MAX_NAME: usize = 256;
const PATIENCE: Duration = Duration::from_secs(600);
/// With the backoff, these take about a minute.
pub const MAX_TRIES: i64 = 6;

/// The platform, and not the call, was at fault, and nothing was sent.
pub fn will_pass(denial: Denial) -> bool {
    matches!(
        denial,
        Denial::LedgerUnavailable | Denial::AuditUnavailable | Denial::ToolUnavailable | Denial::NameNotFound
    )
}

/// Its record must show all that it holds.
fn flaw_of(CallModel { messages, tools }: &CallModel) -> Option<String> {
    let ids = messages.iter().flat_map(|it| it.calls.iter().map(|call| &call.id).chain(&it.call_id));
    let has_long_name = ids.chain(tools.iter().map(|it| &it.name)).any(|it| it.len() > MAX_NAME);
    (has_long_name || messages.len().max(tools.len()) > MAX_ITEMS)
        .then(|| format!("a context has at most {MAX_ITEMS} messages and as many tools, and {MAX_NAME} bytes in an id or a name"))
}

impl Run {
    /// It changes nothing, so one that was cut off is made again.
    pub async fn call_model(
        &self,
        step: &mut JournalRow,
        call: CallModel,
        progress: &Progress,
    ) -> Result<Outcome, Halt> {
        let Some(model) = &self.terms.model else {
            return Ok(Failure::new("no_model", "the manifest names no model").into());
        };
        let most = progress.context_bytes;
        if call.size() > most {
            let [size, most] = [call.size(), most].map(|it| size::show(it as u64));
            return Ok(Failure::new(
                "context_too_large",
                format!("the context takes {size}, and memory.context.limit is {most}"),
            )
            .into());
        }
        if let Some(why) = flaw_of(&call) {
            return Ok(Failure::new("context_too_large", why).into());
        }
        self.begin(step, Pool::Reasoning).await?;
        self.keep_context(&step.digest, &call).await?;
        let (gate, request) =
            (self.gate(step, Some(step.digest.clone())).await?, model.request(&call, &progress.echoes)?);
        let send = async {
            let (head, body) = gate.send(model.route.clone(), request).await?.into_parts();
            Ok((head, Limited::new(body, MAX_DEFERRED).collect().await.map(|it| it.to_bytes())))
        };
        let (why, asked_wait) = match self.service.watching(&gate, tokio::time::timeout(PATIENCE, send)).await
        {
            Err(_) => (format!("it gave no reply in {} s", PATIENCE.as_secs()), None),
            Ok(Err(Unsent::Refused(refusal))) => {
                let (denial, why) = (refusal.objection.denial, refusal.objection.to_string());
                step.decision = Some(refusal.decision.to_string());
                // Nobody could raise a sub-agent's.
                if denial == Denial::BudgetExhausted && self.agent.parent.is_none() {
                    self.note(step, "due").await?;
                    let age = self.turn.started_at.map_or(0, |time| crate::now() - time);
                    let rest = retry_after(age.clamp(crate::SECOND, MAX_BACKOFF), &why);
                    return Err(Rest { is_suspended: true, waiting_for: Some("budget"), ..rest }.into());
                }
                if !will_pass(denial) {
                    // A deploy gives its grant before its model, and holds this lock until it has given both.
                    drop(self.service.lock(self.agent.id.clone()).await?);
                    self.check_version().await?;
                    return Ok(Failure::new(
                        denial.code(),
                        format!("the call to the model was refused: {why}"),
                    )
                    .into());
                }
                (why, None)
            }
            Ok(Err(failure)) => (failure.to_string(), None),
            Ok(Ok((_, Err(error)))) => (format!("its reply broke off: {error}"), None),
            Ok(Ok((head, Ok(body)))) => {
                step.decision = head.extensions.get::<Id>().map(Id::to_string);
                if head.status.is_success() {
                    return Ok(model.reply(&call, &body).unwrap_or_else(Into::into));
                }
                let why = format!("it answered {}: {:.500}", head.status, String::from_utf8_lossy(&body));
                if !head.status.is_server_error() && head.status != StatusCode::TOO_MANY_REQUESTS {
                    step.tries = MAX_TRIES;
                }
                (why, head.headers.get(RETRY_AFTER).and_then(|it| it.to_str().ok()?.parse::<u16>().ok()))
            }
        };
        let why = format!("the model {} failed: {why}", model.name);
        if step.tries >= MAX_TRIES {
            return Ok(Failure::new("model_failed", why).into());
        }
        let mut rest = self.postpone(step, &why).await?;
        if let Some(seconds) = asked_wait {
            (rest.waiting_for, rest.wakes_at) =
                (Some("rate_limit"), rest.wakes_at.max(crate::now() + i64::from(seconds) * crate::SECOND));
        }
        Err(rest.into())
    }
}
