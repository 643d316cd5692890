//! The gate's secrets and authority.

use super::{PAGE_SIZE, all_pages, login, remove_each, terminal::Mode};
use crate::{
    args::{CaCommand, SecretCommand},
    client::{Answer, Client},
    files,
    output::{self, or_dash},
};
use anyhow::{Context, Result};
use coppice_proto::api::*;
use std::io::{self, IsTerminal, Read};

/// Past the server's limit, which is the one to say so.
const MAX_INPUT: u64 = 1 << 20;

pub async fn authority(mut client: Client, command: CaCommand) -> Result<()> {
    match command {
        CaCommand::Show(format) => {
            output::show(format, &client.get_authority(Empty {}).await.answer()?, |it| it.certificate.clone())
        }
        CaCommand::Rotate { no_bridge } => {
            Ok(client.rotate_authority(RotateAuthorityRequest { no_bridge }).await.answer().map(drop)?)
        }
    }
}

pub async fn secret(mut client: Client, command: SecretCommand) -> Result<i32> {
    match command {
        SecretCommand::Set { name, hosts, scheme, env, allow_plaintext } => {
            let (scheme, value) = (scheme.unwrap_or_default(), read_value()?);
            let request =
                SetSecretRequest { name, hosts, scheme, value, env, allow_plaintext, ..Default::default() };
            output::line(&client.set_secret(request).await.answer()?.name)?;
        }
        SecretCommand::Login(options) => {
            let client_secret = options.client_secret_stdin.then(read_value).transpose()?;
            output::line(&login::run(client, *options, client_secret).await?.name)?;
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
                    let scheme =
                        format!("{}{}", it.scheme, if it.allow_plaintext { " (plaintext)" } else { "" });
                    [
                        it.name.clone(),
                        it.version.to_string(),
                        it.hosts.join(","),
                        scheme,
                        it.env.join(","),
                        output::time(&it.updated_at),
                        or_dash(&it.problem),
                    ]
                };
                output::table(
                    ["NAME", "VERSION", "HOSTS", "AS", "ENV", "UPDATED", "PROBLEM"],
                    list.secrets.iter().map(row),
                )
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
        io::stdin().read_line(&mut value).context("cannot read the secret")?;
    } else {
        io::stdin()
            .take(MAX_INPUT)
            .read_to_string(&mut value)
            .context("cannot read the secret from stdin")?;
    }
    Ok(files::trimmed(&value).into())
}
