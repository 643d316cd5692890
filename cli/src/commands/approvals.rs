//! Deferred calls: the queue, its webhook, and the commit that releases a branch's.

use super::{PAGE_SIZE, all_pages};
use crate::{
    args::{ApprovalsCommand, Format, ReviewOptions},
    client::{Answer, Client},
    output,
};
use anyhow::Result;
use coppice_proto::api::*;

pub async fn manage(mut client: Client, command: ApprovalsCommand) -> Result<()> {
    let review = |ReviewOptions { approval, digest, comment }| ReviewRequest { approval, digest, comment };
    match command {
        ApprovalsCommand::Ls { state, sandbox, format } => {
            let approvals = all_pages(async |page_token| {
                let (state, sandbox) = (state.clone(), sandbox.clone());
                let request = ListApprovalsRequest { state, sandbox, page_size: PAGE_SIZE, page_token };
                let page = client.list_approvals(request).await.answer()?;
                Ok((page.approvals, page.next_page_token))
            });
            let list = ApprovalList { approvals: approvals.await?, next_page_token: None };
            output::show(format, &list, |list| table(&list.approvals))
        }
        ApprovalsCommand::Inspect { approval, format } => {
            output::show(format, &client.get_approval(ApprovalRef { approval }).await.answer()?, draw)
        }
        ApprovalsCommand::Approve(options) => {
            let approval = client.approve(review(options)).await.answer()?;
            if approval.state == "held" {
                output::hint(&format!("approved; it runs after `coppice commit {}`", approval.holder));
            }
            Ok(())
        }
        ApprovalsCommand::Deny(options) => Ok(client.deny(review(options)).await.answer().map(drop)?),
        ApprovalsCommand::Webhook { url: None, off: false, format, .. } => {
            output::show(format, &client.get_webhook(Empty {}).await.answer()?, |it| match it.url {
                Some(_) => output::fields(it),
                None => "There is no webhook.\n".into(),
            })
        }
        ApprovalsCommand::Webhook { url, decides, format, .. } => {
            let webhook = client.set_webhook(SetWebhookRequest { url, decides }).await.answer()?;
            output::show(format, &webhook, |it| {
                it.secret.as_ref().map(|it| format!("{it}\n")).unwrap_or_default()
            })
        }
    }
}

pub async fn commit(mut client: Client, sandbox: String, format: Format) -> Result<()> {
    let result = client.commit(SandboxRef { sandbox }).await.answer()?;
    output::show(
        format,
        &result,
        |it| if it.released.is_empty() { String::new() } else { table(&it.released) },
    )?;
    if !result.abandoned.is_empty() {
        output::hint(&format!("these branches are now abandoned: {}", result.abandoned.join(", ")));
    }
    Ok(())
}

fn table(approvals: &[Approval]) -> String {
    let row = |it: &Approval| {
        [
            it.id.clone(),
            it.state.clone(),
            it.holder.clone(),
            it.effect.clone(),
            it.reason.clone(),
            output::time(&it.deadline),
            output::clip(&it.summary, 120),
        ]
    };
    output::table(
        ["ID", "STATE", "CALLER", "EFFECT", "REASON", "DEADLINE", "REQUEST"],
        approvals.iter().map(row),
    )
}

fn draw(it: &Approval) -> String {
    let facts = output::facts([
        ("id", Some(it.id.clone())),
        ("state", Some(it.state.clone())),
        ("caller", Some(it.holder.clone())),
        ("goal", it.goal.clone()),
        ("intent", it.intent.as_deref().map(output::claim)),
        ("effect", Some(it.effect.clone())),
        ("reason", Some(it.reason.clone())),
        ("decision", Some(it.decision.clone())),
        ("created", Some(output::time(&it.created_at))),
        ("deadline", Some(output::time(&it.deadline))),
        ("decided by", it.approver.clone()),
        ("comment", it.comment.clone()),
        ("outcome", it.outcome.clone()),
        ("digest", Some(it.digest.clone())),
    ]);
    facts + &it.request.as_ref().map_or_else(|| output::exact("Request", &it.summary), draw_request)
}

/// Nothing is cut or reformatted, because this is what the approver answers for.
fn draw_request(it: &HeldRequest) -> String {
    let start = it.url.as_ref().map(|url| format!("{} {url}", it.method.as_deref().unwrap_or_default()));
    let headers = Some(it.headers.join("\n"));
    let body = it.body.as_ref().map(|body| format!("Body, {} bytes", body.len())).unwrap_or_default();
    let parts = [
        ("Request", &start),
        ("Headers", &headers),
        (body.as_str(), &it.body),
        ("Body, which is not UTF-8, in base64", &it.body_base64),
        ("Tool", &it.tool),
        ("Arguments", &it.arguments),
    ];
    let parts = parts.into_iter().map(|(title, text)| (title, text.as_deref().unwrap_or_default()));
    parts.filter(|(_, text)| !text.is_empty()).map(|(title, text)| output::exact(title, text)).collect()
}
