//! The caller's side of a deferred call: putting it in the queue, and coming for its reply.

use super::{
    Holder,
    ledger::{Unanswered, denying},
};
use crate::{
    Result, SECOND, Service,
    catalog::{HeldRow, Standing},
    micros, now, spaced,
};
use coppice_gate::audit::cut;
use coppice_policy::{Denial, Effect, Host, Objection};
use coppice_proto::{
    Id,
    node::{Answer, Awaiting, Deferral, HeldCall},
};
use std::time::Duration;
use tokio::time::{Instant, sleep, timeout_at};

const MAX_WAITING: i64 = 32;
const MAX_AWAITED: i64 = 128;
const HOUR: i64 = 3600 * SECOND;
const DEFAULT_TIMEOUT: i64 = 24 * HOUR;
const POLL: Duration = Duration::from_millis(100);

/// What its request or reply is sealed with.
pub(super) fn context(part: &str, row: &HeldRow) -> String {
    format!("held {part} {} {} {}", row.id, row.holder, row.digest)
}

pub(super) fn url_of(call: &HeldCall) -> String {
    let (scheme, default_port) = if call.server_name.is_some() { ("https", 443) } else { ("http", 80) };
    let place = call.host.parse::<Host>().map(|host| host.with_port(call.port as u16)).unwrap_or_default();
    let place = place.strip_suffix(&format!(":{default_port}")).unwrap_or(&place);
    format!("{scheme}://{place}{}", call.request.as_ref().map_or("", |it| &it.target))
}

/// By the hour of the deadline, then by effect with the strongest first, then by the deadline.
fn place(deadline: i64, effect: &str) -> i64 {
    let effects = [Effect::Irreversible, Effect::Compensatable, Effect::Idempotent, Effect::Read];
    let weakness = effects.iter().position(|it| it.name() == effect).unwrap_or(0) as i64;
    (deadline / HOUR * effects.len() as i64 + weakness) * HOUR + deadline % HOUR
}

impl Service {
    pub(super) async fn defer(
        &self,
        holder: &Holder,
        key: Option<String>,
        deferral: Deferral,
    ) -> Result<Answer, Unanswered> {
        let joined = self.catalog.uncollected(&holder.id, &deferral.digest).await?;
        if joined.is_some() || deferral.decision.is_empty() {
            return Ok(Answer { approval: joined, ..Answer::default() });
        }
        if let Some(cost) = deferral.cost {
            self.check_affordable(&holder.id, cost).await?;
        }
        let (call, created_at) = (deferral.call.unwrap_or_default(), now());
        let timeout = holder.grant.approval_timeout.map_or(DEFAULT_TIMEOUT, |it| it.0.as_micros() as i64);
        let deadline = holder.grant.expires_at().map_or(i64::MAX, micros).min(created_at + timeout);
        let summary = match &call.request {
            // The query can hold a credential, and viewers see this.
            Some(request) => {
                format!("{} {}", request.method, url_of(&call).split('?').next().unwrap_or_default())
            }
            None => call.tool.clone(),
        };
        let row = HeldRow {
            id: Id::random("ap").to_string(),
            team: holder.team.clone(),
            holder: holder.id.clone(),
            asked_by: key,
            state: if deferral.needs_approval { "pending" } else { "held" }.into(),
            created_at,
            deadline,
            place: place(deadline, &deferral.effect),
            decision: deferral.decision,
            reason: deferral.reason,
            effect: deferral.effect,
            target: deferral.target,
            digest: deferral.digest,
            summary: cut(&summary),
            goal: holder.grant.goal.as_ref().map(|goal| goal.replace('\0', "")),
            intent: call.intent.as_deref().map(cut),
            ..HeldRow::default()
        };
        self.catalog
            .insert_held(&row, &self.vault.seal_message(&context("request", &row), &call)?, MAX_WAITING)
            .await?;
        let approval =
            self.catalog.uncollected(&row.holder, &row.digest).await?.ok_or(Denial::TooManyDeferred)?;
        Ok(Answer {
            approval: Some(approval),
            grant: Some(self.note_awaited(&holder.id).await?.message()),
            ..Answer::default()
        })
    }

    /// It always makes a revision, so that of two which race the later one has seen both calls.
    pub(in crate::service) async fn note_awaited(&self, holder: &str) -> Result<Holder> {
        let note = |standing| async move {
            Ok(Some(Standing {
                awaited: spaced(self.catalog.awaited_targets(holder, MAX_AWAITED).await?),
                ..standing
            }))
        };
        self.amend(holder, note).await
    }

    pub(in crate::service) async fn collect_reply(
        &self,
        holder: &Holder,
        awaiting: Awaiting,
    ) -> Result<Answer, Unanswered> {
        let until = Instant::now() + coppice_gate::wait_of(Some(awaiting.wait_ms / 1000));
        let (row, denial) = loop {
            let row = self.catalog.held(&awaiting.approval).await?.filter(|it| it.holder == holder.id);
            let row = row.ok_or(Denial::ApprovalExpired)?;
            let not_yet = match &*row.state {
                "pending" => Denial::ApprovalPending,
                "held" => Denial::EffectHeld,
                "released" | "running" => Denial::StillRunning,
                "denied" => break (row, Denial::ApprovalDenied),
                "expired" | "dropped" => break (row, Denial::ApprovalExpired),
                _ => break (row, Denial::OutcomeUnknown),
            };
            if Instant::now() >= until || self.closing.is_cancelled() || self.check_open().is_err() {
                return Err(not_yet.into());
            }
            // Those who wait for one call take turns, so that their number does not load the database.
            let turn = async {
                let _turn = self.locks.lock(format!("wait for {}", row.id)).await;
                sleep(POLL).await
            };
            let _ = timeout_at(until, turn).await;
        };
        let answer = match self.catalog.collect_held(&row.id).await? {
            Some(reply) => Answer {
                reply: Some(self.vault.open_message(&context("reply", &row), &reply)?),
                ..Answer::default()
            },
            None => {
                let refused = row.outcome.as_deref().and_then(Denial::named);
                denying(Objection {
                    denial: refused.unwrap_or(denial),
                    detail: row.comment.filter(|_| refused.is_none()),
                })
            }
        };
        // It has any label that the call left.
        Ok(Answer { grant: Some(self.note_awaited(&holder.id).await?.message()), ..answer })
    }
}
