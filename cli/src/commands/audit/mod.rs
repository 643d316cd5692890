//! Reading, exporting and checking the audit log.

mod decision;
mod export;
mod story;
mod verify;

pub use decision::{summary, table};
pub use verify::verify_file;

use super::{PAGE_SIZE, all_pages, tools};
use crate::{
    args::AuditCommand,
    client::{Answer, Client},
    files, output,
};
use anyhow::Result;
use coppice_proto::api::{Decision, DecisionList, DecisionRef, ListDecisionsRequest, VerifyAuditRequest};

/// Lists effects under that title, and says how to undo them, the latest first.
pub fn offer_undoing(title: &str, effects: &[Decision]) {
    if !effects.is_empty() {
        output::hint(&format!("{title}:\n{}", table(effects).trim_end()));
    }
    effects.iter().rev().filter_map(decision::undoing).for_each(|advice| output::hint(&advice));
}

pub async fn manage(mut client: Client, command: AuditCommand) -> Result<i32> {
    match command {
        AuditCommand::Ls { sandbox, kind, verdict, format } => {
            let filter =
                ListDecisionsRequest { sandbox, kind, verdict, page_size: PAGE_SIZE, ..Default::default() };
            let decisions = all_pages(async |page_token| {
                let request = ListDecisionsRequest { page_token, ..filter.clone() };
                let page = client.list_decisions(request).await.answer()?;
                Ok((page.decisions, page.next_page_token))
            });
            let list = DecisionList { decisions: decisions.await?, next_page_token: None };
            output::show(format, &list, |list| table(&list.decisions))?
        }
        AuditCommand::Why { decision, format } => {
            let explanation = client.explain_decision(DecisionRef { decision }).await.answer()?;
            let story = story::tell(&explanation)?;
            output::show(format, &explanation, |_| story)?
        }
        AuditCommand::Export { after } => export::run(client, after).await?,
        AuditCommand::Verify { checkpoint, format, .. } => {
            let checkpoint = checkpoint.map(|text| files::trimmed(&text).to_owned());
            let verification = client.verify_audit(VerifyAuditRequest { checkpoint }).await.answer()?;
            return verify::report(&verification, format);
        }
        AuditCommand::Compensate { decision, format } => {
            return tools::show_result(&client.compensate(DecisionRef { decision }).await.answer()?, format);
        }
    }
    Ok(0)
}
