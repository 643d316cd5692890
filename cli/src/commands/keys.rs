//! Making and listing API keys.

use super::{PAGE_SIZE, all_pages, grants};
use crate::{
    args::{Format, KeyOptions, Reach},
    client::{Answer, Client},
    output::{self, or_dash},
};
use anyhow::Result;
use coppice_proto::api::{CreateKeyRequest, Key, KeyList, ListKeysRequest};

pub async fn create(mut client: Client, options: KeyOptions) -> Result<()> {
    let KeyOptions { name, role, from, ceiling, allow, ttl, claim, team } = options;
    let ceiling = grants::given(Reach { grant: ceiling, allow })?;
    let ttl_seconds = ttl.map(|ttl| ttl.as_secs());
    let request = CreateKeyRequest { name, role, ceiling, ttl_seconds, claim, team, sandbox: from };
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
                output::yes(it.ceiling.is_some()),
                output::time(&or_dash(&it.expires_at)),
                output::time(&or_dash(&it.revoked_at)),
                or_dash(&it.claim),
                output::filled(&it.history.join(",")),
            ]
        };
        let header = ["ID", "NAME", "TEAM", "ROLE", "CEILING", "EXPIRES", "REVOKED", "CLAIM", "HISTORY"];
        output::table(header, list.keys.iter().map(row))
    })
}
