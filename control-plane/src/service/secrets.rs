//! Secrets: sealed at rest, never returned to a caller, and opened only for a gate whose grant names them.

use super::{Caller, Service, check, paging, sandboxes::from_json};
use crate::{Result, catalog::SecretRow, now, rfc3339};
use aws_lc_rs::{
    aead::{AES_256_GCM, Aad, LessSafeKey, NONCE_LEN, Nonce, UnboundKey},
    rand::{SecureRandom, SystemRandom},
};
use base64::{Engine, prelude::BASE64_STANDARD};
use coppice_policy::{Grant, HostPattern, Scheme};
use coppice_proto::{Code, api, node};

const MAX_VALUE: usize = 16 << 10;
const MAX_HOSTS: usize = 64;

pub struct Vault(LessSafeKey);

/// Binding these to the value means that editing the database cannot send a secret elsewhere.
fn associated(row: &SecretRow) -> Aad<String> {
    Aad::from([&row.team, &row.name, &row.hosts, &row.scheme].map(String::as_str).join("\n"))
}

impl Vault {
    pub fn new(key: &[u8; 32]) -> Result<Vault> {
        Ok(Vault(LessSafeKey::new(
            UnboundKey::new(&AES_256_GCM, key)
                .map_err(|_| Code::Internal.because("the master key is unusable"))?,
        )))
    }

    fn seal(&self, row: &SecretRow, mut value: Vec<u8>) -> Option<String> {
        let mut nonce = [0; NONCE_LEN];
        SystemRandom::new().fill(&mut nonce).ok()?;
        self.0
            .seal_in_place_append_tag(Nonce::assume_unique_for_key(nonce), associated(row), &mut value)
            .ok()?;
        Some(BASE64_STANDARD.encode([&nonce[..], &value].concat()))
    }

    fn open(&self, row: &SecretRow) -> Option<Vec<u8>> {
        let mut sealed = BASE64_STANDARD.decode(&row.sealed).ok()?;
        let (nonce, value) = sealed.split_first_chunk_mut()?;
        Some(
            self.0.open_in_place(Nonce::assume_unique_for_key(*nonce), associated(row), value).ok()?.to_vec(),
        )
    }
}

fn hosts(row: &SecretRow) -> Vec<String> {
    row.hosts.split(' ').map(String::from).collect()
}

impl From<SecretRow> for api::Secret {
    fn from(row: SecretRow) -> Self {
        api::Secret {
            hosts: hosts(&row),
            name: row.name,
            scheme: row.scheme,
            updated_at: rfc3339(row.updated_at),
        }
    }
}

impl Caller {
    pub async fn set_secret(self, request: api::SetSecretRequest) -> Result<api::Secret> {
        let api::SetSecretRequest { name, hosts, scheme, value } = request;
        check::name(Some(&name))?;
        scheme.parse::<Scheme>().map_err(check::invalid)?;
        check::within("the number of hosts", hosts.len(), 1..=MAX_HOSTS)?;
        check::within("the length of the value", value.len(), 1..=MAX_VALUE)?;
        if value.contains(char::is_control) || scheme.contains(char::is_control) {
            return Err(check::invalid(
                "a secret goes in a header, so it must be one line with no control characters",
            ));
        }
        let canonical = |host: &String| match host.parse().map_err(check::invalid)? {
            HostPattern::Public => {
                Err(check::invalid("a secret must name its hosts; `public` would send it to anyone"))
            }
            pattern => Ok(pattern.to_string()),
        };
        let hosts = hosts.iter().map(canonical).collect::<Result<Vec<_>>>()?.join(" ");
        let mut row = SecretRow {
            team: self.team.clone(),
            name,
            hosts,
            scheme,
            sealed: String::new(),
            updated_at: now(),
        };
        row.sealed = self
            .service
            .vault
            .seal(&row, value.into())
            .ok_or_else(|| Code::Internal.because("cannot encrypt the secret"))?;
        self.service.catalog.put_secret(&row).await?;
        Ok(row.into())
    }

    pub async fn list_secrets(self, request: api::ListSecretsRequest) -> Result<api::SecretList> {
        let page = paging::page(request.page_size, request.page_token.as_deref())?;
        let mut rows = self.service.catalog.list_secrets(&self.team, &page.after.1, page.limit).await?;
        let next_page_token = paging::next_token(&mut rows, &page, |row| (0, &row.name));
        Ok(api::SecretList { secrets: rows.into_iter().map(Into::into).collect(), next_page_token })
    }

    pub async fn delete_secret(self, request: api::SecretRef) -> Result<api::Empty> {
        let row = self.service.secret(&self.team, &request.name).await?;
        self.service.catalog.delete_secret(&row.team, &row.name).await.map(|()| api::Empty {})
    }

    /// The gate checks again for each request. This finds the mistake while its author is looking.
    pub(super) async fn check_secrets_of(&self, grant: &Grant) -> Result<()> {
        for (rule, name) in grant.allow.iter().filter_map(|rule| Some((rule, rule.secret.as_deref()?))) {
            let listed = hosts(&self.service.secret(&self.team, name).await?);
            if !listed
                .iter()
                .filter_map(|host| host.parse::<HostPattern>().ok())
                .any(|host| host.overlaps(&rule.host))
            {
                return Err(Code::InvalidGrant.because(format!(
                    "the secret {name} is for {}, not for {}",
                    listed.join(", "),
                    rule.host
                )));
            }
        }
        Ok(())
    }
}

impl Service {
    async fn secret(&self, team: &str, name: &str) -> Result<SecretRow> {
        let found = if check::is_name(name) { self.catalog.find_secret(team, name).await? } else { None };
        found.ok_or_else(|| {
            Code::SecretNotFound
                .because(format!("no secret {}; `coppice secret set` makes one", check::quoted(name)))
        })
    }

    pub(crate) async fn secret_for_gate(&self, request: node::SecretRequest) -> Result<node::Secret> {
        let names_it =
            |grant: Grant| grant.allow.iter().any(|rule| rule.secret.as_ref() == Some(&request.name));
        let sandbox = self
            .catalog
            .sandbox_of_any_team(&request.sandbox)
            .await?
            .filter(|row| names_it(from_json(&row.spec.grant_json)));
        let sandbox = sandbox
            .ok_or_else(|| Code::PermissionDenied.because("the sandbox's grant does not name that secret"))?;
        let row = self.secret(&sandbox.spec.team, &request.name).await?;
        let value = self.vault.open(&row).ok_or_else(|| {
            tracing::error!("secret {} does not open with the master key; set it again", row.name);
            Code::Internal.because("the secret does not open")
        })?;
        Ok(node::Secret { hosts: hosts(&row), scheme: row.scheme, value: value.into() })
    }
}
