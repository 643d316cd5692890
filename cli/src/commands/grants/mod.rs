//! Showing and changing a sandbox's grant and history.

mod check;
mod file;

pub use file::{as_file, check_brackets, given, of};

use crate::{
    args::{GrantCommand, HistoryCommand, Reach},
    client::{Answer, Client},
    output,
};
use anyhow::Result;
use coppice_proto::api::*;

pub async fn manage(mut client: Client, command: GrantCommand) -> Result<i32> {
    match command {
        GrantCommand::Show { sandbox, format } => {
            let grant = client.get_grant(SandboxRef { sandbox }).await.answer()?;
            let text = as_file(&grant)?;
            output::show(format, &grant, |_| text)?;
        }
        GrantCommand::Set { sandbox, file, grant, allow } => {
            let grant = Some(of(Reach { grant: file.or(grant), allow })?);
            client.set_grant(SetGrantRequest { sandbox, grant }).await.answer()?;
        }
        GrantCommand::Check(options) => return check::run(client, *options).await,
        GrantCommand::Changes { sandbox, format } => {
            let list = client.list_grant_changes(SandboxRef { sandbox }).await.answer()?;
            output::show(format, &list, |list| {
                output::table(["CHANGE", "TIME", "BY", "WIDENS", "WHAT"], list.changes.iter().map(row))
            })?;
        }
        GrantCommand::Revoke { sandbox, change } => {
            client.revoke_grant(RevokeGrantRequest { sandbox, change }).await.answer()?;
        }
    }
    Ok(0)
}

pub async fn history(mut client: Client, command: HistoryCommand) -> Result<()> {
    let HistoryCommand::Clear { holder, labels, key, reason } = command;
    let (sandbox, key) = if key { (None, Some(holder)) } else { (Some(holder), None) };
    Ok(client.clear_history(ClearHistoryRequest { sandbox, key, labels, reason }).await.answer().map(drop)?)
}

fn row(it: &GrantChange) -> [String; 5] {
    let none = Grant::default();
    let what = difference(it.before.as_ref().unwrap_or(&none), it.after.as_ref().unwrap_or(&none));
    [
        it.change.to_string(),
        output::time(&it.time),
        output::filled(&it.by),
        output::yes(it.widens),
        output::filled(&what),
    ]
}

/// The allow entries that went and came, and the names of the other parts that changed.
fn difference(before: &Grant, after: &Grant) -> String {
    let mut parts = Vec::new();
    for (sign, one, other) in [('-', before, after), ('+', after, before)] {
        let own = one.allow.iter().filter(|rule| !other.allow.contains(rule));
        parts.extend(own.map(|rule| format!("{sign}{}", rule.tool.as_ref().unwrap_or(&rule.host))));
    }
    let others = [
        ("deny", before.deny != after.deny),
        ("require", before.require != after.require),
        ("history", before.history != after.history),
        ("headers", before.headers != after.headers),
        ("budget", before.budget != after.budget),
        ("limits", before.limits != after.limits),
        ("expires", before.expires != after.expires),
        ("approval_timeout", before.approval_timeout != after.approval_timeout),
        ("goal", before.goal != after.goal),
    ];
    parts.extend(others.into_iter().filter(|(_, differs)| *differs).map(|(name, _)| name.to_owned()));
    parts.join(" ")
}
