//! The approver's side of the queue.

use super::queue::{context, url_of};
use crate::{
    Result, Service,
    catalog::HeldRow,
    rfc3339,
    service::{Caller, access::Role, check, paging},
};
use base64::{Engine, prelude::BASE64_STANDARD};
use coppice_gate::audit::{Decision, cut};
use coppice_proto::{Code, api, node::HeldCall};
use std::sync::Arc;

const STATES: [&str; 9] =
    ["pending", "held", "released", "running", "done", "denied", "expired", "dropped", "unknown"];

impl From<HeldRow> for api::Approval {
    fn from(row: HeldRow) -> Self {
        let HeldRow {
            id,
            state,
            holder,
            decision,
            reason,
            effect,
            digest,
            summary,
            goal,
            intent,
            approver,
            comment,
            outcome,
            ..
        } = row;
        let [created_at, deadline] = [row.created_at, row.deadline].map(rfc3339);
        api::Approval {
            id,
            state,
            holder,
            decision,
            reason,
            effect,
            created_at,
            deadline,
            digest,
            summary,
            goal,
            intent,
            request: None,
            approver,
            comment,
            outcome,
        }
    }
}

fn shown(call: HeldCall) -> api::HeldRequest {
    let url = Some(url_of(&call));
    let Some(request) = call.request else {
        return api::HeldRequest {
            tool: Some(call.tool),
            arguments: Some(call.arguments),
            ..Default::default()
        };
    };
    let headers = request
        .headers
        .iter()
        .map(|it| format!("{}: {}", it.name, String::from_utf8_lossy(&it.value)))
        .collect();
    let body = String::from_utf8(request.body.to_vec()).ok();
    let body_base64 = body.is_none().then(|| BASE64_STANDARD.encode(&request.body));
    api::HeldRequest { method: Some(request.method), url, headers, body, body_base64, ..Default::default() }
}

impl Service {
    pub(super) async fn held_call(&self, row: &HeldRow) -> Result<HeldCall> {
        self.vault.open_message(&context("request", row), &self.catalog.held_request(&row.id).await?)
    }

    pub(super) async fn with_request(&self, row: HeldRow) -> Result<api::Approval> {
        Ok(api::Approval { request: Some(shown(self.held_call(&row).await?)), ..row.into() })
    }

    /// Returns false if it is no longer pending. The call's own record names the approver too, before it runs.
    pub(super) async fn review(
        self: &Arc<Self>,
        row: &HeldRow,
        approves: bool,
        approver: &str,
        comment: Option<&str>,
    ) -> Result<bool> {
        let (comment, [verdict, reason, state]) = (
            comment.map(cut),
            if approves { ["allow", "approved", "released"] } else { ["deny", "denied", "denied"] },
        );
        if !self.catalog.review_held(&row.id, state, approver, comment.as_deref()).await? {
            return Ok(false);
        }
        let review = Decision {
            sandbox: row.holder.clone(),
            kind: "review".into(),
            verdict: verdict.into(),
            reason: reason.into(),
            detail: Some(
                cut(&format!("{}, digest {} {}", row.summary, row.digest, comment.unwrap_or_default()))
                    .trim_end()
                    .into(),
            ),
            approval: Some(row.id.clone()),
            approver: Some(approver.into()),
            ..Decision::default()
        };
        self.record_act(&row.team, review, None, None)?;
        self.run_released_soon(row.holder.clone());
        self.sync_records().await.map(|()| true)
    }
}

impl Caller {
    pub(in crate::service) async fn approval(&self, id: &str) -> Result<HeldRow> {
        let found = if check::is_name(id) { self.service.catalog.held(id).await? } else { None };
        found.filter(|row| row.team == self.team).ok_or_else(|| {
            Code::ApprovalNotFound
                .because(format!("no deferred call {}; `coppice approvals ls` lists them", check::quoted(id)))
        })
    }

    pub async fn list_approvals(self, request: api::ListApprovalsRequest) -> Result<api::ApprovalList> {
        let page = paging::page(request.page_size, request.page_token.as_deref())?;
        let state = Some(request.state.as_deref().unwrap_or("pending")).filter(|it| *it != "all");
        if let Some(state) = state.filter(|it| !STATES.contains(it)) {
            return Err(check::invalid(format!(
                "a state is all or one of {}, not {}",
                STATES.join(", "),
                check::quoted(state)
            )));
        }
        let holder = self.id_of_any_sandbox(request.sandbox).await?;
        let mut rows = self.service.catalog.list_held(&self.team, state, holder.as_deref(), &page).await?;
        let next_page_token = paging::next_token(&mut rows, &page, |row| (row.place, &row.id));
        Ok(api::ApprovalList { approvals: rows.into_iter().map(Into::into).collect(), next_page_token })
    }

    pub async fn get_approval(self, request: api::ApprovalRef) -> Result<api::Approval> {
        self.need(Role::Approver)?;
        self.service.with_request(self.approval(&request.approval).await?).await
    }

    pub async fn approve(self, request: api::ReviewRequest) -> Result<api::Approval> {
        self.service.clone().change(self.review(request, true)).await
    }

    pub async fn deny(self, request: api::ReviewRequest) -> Result<api::Approval> {
        self.service.clone().change(self.review(request, false)).await
    }

    async fn review(self, request: api::ReviewRequest, approves: bool) -> Result<api::Approval> {
        // A member's key is what a harness has.
        if !matches!(self.access.role, Role::Approver | Role::Admin) {
            return Err(Code::PermissionDenied.because("that takes the role approver or admin"));
        }
        let (row, key) = (self.approval(&request.approval).await?, &self.access.key.id);
        self.call.is_about(&row.holder);
        if row.asked_by.as_ref() == Some(key) {
            return Err(Code::PermissionDenied.because("this key made the call, so another must decide it"));
        }
        if request.digest.is_some_and(|digest| digest.trim() != row.digest) {
            return Err(Code::DigestMismatch.because("that is not the digest of this call; inspect it again"));
        }
        check::within(
            "the length of the comment",
            request.comment.as_ref().map_or(0, String::len),
            0..=1000,
        )?;
        let is_reviewed = self.service.review(&row, approves, key, request.comment.as_deref()).await?;
        let row = self.approval(&row.id).await?;
        if !is_reviewed {
            let state = if row.state == "pending" { "expired" } else { &row.state };
            return Err(Code::AlreadyDecided
                .because(format!("call {} is {state}, and only a pending one can be decided", row.id)));
        }
        self.call.is_recorded();
        Ok(row.into())
    }
}
