//! The gate's secrets and decisions.

use super::{PAGE_SIZE, all_pages, remove_each, terminal::Mode};
use crate::{
    args::{Format, SecretCommand},
    client::{Answer, Client},
    output::{self, or_dash},
};
use anyhow::{Context, Result};
use coppice_proto::api::*;
use std::io::{self, IsTerminal, Read};

/// Past the server's limit, which is the one to say so.
const MAX_INPUT: u64 = 1 << 20;

pub async fn secret(mut client: Client, command: SecretCommand) -> Result<i32> {
    match command {
        SecretCommand::Set { name, hosts, scheme } => {
            let value = read_value().context("cannot read the secret from stdin")?;
            output::line(
                &client.set_secret(SetSecretRequest { name, hosts, scheme, value }).await.answer()?.name,
            )?;
        }
        SecretCommand::Rm { names } => {
            return remove_each(client, names, async |client, name| {
                client.delete_secret(SecretRef { name }).await.answer()
            })
            .await;
        }
        SecretCommand::Ls(format) => {
            let secrets = all_pages(async |page_token| {
                let page = client
                    .list_secrets(ListSecretsRequest { page_size: PAGE_SIZE, page_token })
                    .await
                    .answer()?;
                Ok((page.secrets, page.next_page_token))
            });
            output::show(format, &SecretList { secrets: secrets.await?, next_page_token: None }, |list| {
                let row = |it: &Secret| {
                    [it.name.clone(), it.hosts.join(","), it.scheme.clone(), output::time(&it.updated_at)]
                };
                output::table(["NAME", "HOSTS", "AS", "UPDATED"], list.secrets.iter().map(row))
            })?;
        }
    }
    Ok(0)
}

/// Without the line ending that `echo` and editors add, or the byte order mark that some do.
fn read_value() -> Result<String> {
    let mut value = String::new();
    if io::stdin().is_terminal() {
        output::hint("type the secret and press Enter; it is not shown");
        let _hidden = Mode::hidden()?;
        io::stdin().read_line(&mut value)?;
    } else {
        io::stdin().take(MAX_INPUT).read_to_string(&mut value)?;
    }
    Ok(value.trim_start_matches('\u{feff}').trim().into())
}

pub async fn audit(mut client: Client, sandbox: Option<String>, format: Format) -> Result<()> {
    let decisions = all_pages(async |page_token| {
        let page = client
            .list_decisions(ListDecisionsRequest {
                sandbox: sandbox.clone(),
                page_size: PAGE_SIZE,
                page_token,
            })
            .await
            .answer()?;
        Ok((page.decisions, page.next_page_token))
    });
    output::show(format, &DecisionList { decisions: decisions.await?, next_page_token: None }, |list| {
        table(&list.decisions)
    })
}

pub fn table(decisions: &[Decision]) -> String {
    let row = |it: &Decision| {
        let (verb, port) = (
            it.method.as_ref().unwrap_or(&it.kind),
            it.port.map(|port| format!(":{port}")).unwrap_or_default(),
        );
        let request = format!("{verb} {}{port}{}", it.host, it.path.as_deref().unwrap_or_default());
        [
            output::time(&it.time),
            it.id.clone(),
            it.sandbox.clone(),
            it.verdict.clone(),
            it.reason.clone(),
            or_dash(&it.secret),
            format!("{:.40}", or_dash(&it.outcome)),
            request,
        ]
    };
    output::table(
        ["TIME", "DECISION", "SANDBOX", "VERDICT", "REASON", "SECRET", "OUTCOME", "REQUEST"],
        decisions.iter().map(row),
    )
}
