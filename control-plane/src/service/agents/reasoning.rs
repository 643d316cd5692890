//! An agent's call to its model.

use super::{
    dispatch::Pool,
    turn::{Halt, Run},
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

impl Run {
    /// It changes nothing, so one that was cut off is made again.
    pub async fn call_model(
        &self,
        step: &mut JournalRow,
        call: CallModel,
        most: usize,
    ) -> Result<Outcome, Halt> {
        let Some(model) = &self.terms.model else {
            return Ok(Failure::new("no_model", "the manifest names no model").into());
        };
        if call.size() > most {
            let [size, most] = [call.size(), most].map(|it| size::show(it as u64));
            return Ok(Failure::new(
                "context_too_large",
                format!("the context takes {size}, and memory.context.limit is {most}"),
            )
            .into());
        }
        self.begin(step, Pool::Reasoning).await?;
        self.keep_context(&step.digest, &call).await?;
        let (gate, request) = (self.gate(step, Some(step.digest.clone())).await?, model.request(&call)?);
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
                if denial == Denial::BudgetExhausted {
                    let rest = self.postpone(step, &why).await?;
                    return Err(Rest { is_suspended: true, waiting_for: Some("budget"), ..rest }.into());
                }
                if !will_pass(denial) {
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
                    return Ok(model
                        .reply(&call, &body)
                        .map_or_else(Into::into, |it| Outcome { message: Some(it), ..Outcome::default() }));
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
