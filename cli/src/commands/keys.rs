//! Making and listing API keys.

use super::{PAGE_SIZE, all_pages, sandboxes};
use crate::{
    args::{Format, KeyOptions, Reach},
    client::{Answer, Client},
    output::{self, or_dash},
};
use anyhow::Result;
use coppice_proto::api::{CreateKeyRequest, Key, KeyList, ListKeysRequest};

pub async fn create(mut client: Client, options: KeyOptions) -> Result<()> {
    let KeyOptions { name, role, ceiling, allow, ttl, claim, team } = options;
    // An empty ceiling would allow nothing.
    let has_ceiling = ceiling.is_some() || !allow.is_empty();
    let ceiling = has_ceiling.then(|| sandboxes::grant(Reach { grant: ceiling, allow })).transpose()?;
    let ttl_seconds = ttl.map(|ttl| ttl.as_secs());
    let request = CreateKeyRequest { name, role, ceiling, ttl_seconds, claim, team };
    let key = client.create_key(request).await.answer()?;
    output::line(&key.secret.unwrap_or(key.id))
}

pub async fn list(mut client: Client, team: Option<String>, format: Format) -> Result<()> {
    let keys = all_pages(async |page_token| {
        let request = ListKeysRequest { team: team.clone(), page_size: PAGE_SIZE, page_token };
        let page = client.list_keys(request).await.answer()?;
        Ok((page.keys, page.next_page_token))
    });
    output::show(format, &KeyList { keys: keys.await?, next_page_token: None }, |list| {
        let row = |it: &Key| {
            [
                it.id.clone(),
                it.name.clone(),
                it.team.clone(),
                it.role.clone(),
                if it.ceiling.is_some() { "yes" } else { "-" }.into(),
                output::time(&or_dash(&it.expires_at)),
                output::time(&or_dash(&it.revoked_at)),
                or_dash(&it.claim),
            ]
        };
        let header = ["ID", "NAME", "TEAM", "ROLE", "CEILING", "EXPIRES", "REVOKED", "CLAIM"];
        output::table(header, list.keys.iter().map(row))
    })
}
