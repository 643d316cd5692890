//! Keys. One that a key makes has no more than that key, and is revoked with it.

use super::{
    Caller,
    access::{OPERATORS, Role},
    check,
    govern::{Delegation, Holder},
    json::{from_json, to_json},
    paging, sha256,
};
use crate::{
    Result,
    catalog::{Catalog, KeyRow},
    micros, now, rfc3339, words,
};
use coppice_policy::Grant;
use coppice_proto::{Code, Id, api};

const AGENT_SECONDS: u64 = 3600;

pub(super) fn random_hex() -> String {
    hex::encode(coppice_proto::random::<20>())
}

/// Older SDKs of E2B's refuse any other form.
pub fn new_secret() -> String {
    format!("e2b_{}", random_hex())
}

/// Makes the operators' team and lets `secret` act as its admin, unless that has been done.
pub(super) async fn ensure_operator(catalog: &Catalog, name: &str, secret: &str) -> Result<()> {
    if catalog.find_team(OPERATORS).await?.is_none() {
        catalog.insert_team(OPERATORS).await?;
    }
    let team = catalog.find_team(OPERATORS).await?.map(|row| row.id).unwrap_or_default();
    let (id, name, role) = (Id::random("ky").to_string(), name.into(), "admin".into());
    let key = KeyRow { id, team, name, role, created_at: now(), ..KeyRow::default() };
    catalog.insert_key(&key, Some(&sha256(secret.as_bytes())), None).await
}

pub(super) async fn for_operator(catalog: &Catalog) -> Result<String> {
    let secret = new_secret();
    ensure_operator(catalog, "bootstrap", &secret).await.map(|()| secret)
}

impl From<KeyRow> for api::Key {
    fn from(row: KeyRow) -> Self {
        api::Key {
            id: row.id,
            name: row.name,
            team: row.team_name,
            role: row.role,
            ceiling: row.ceiling.as_deref().map(from_json),
            claim: row.claim,
            created_at: rfc3339(row.created_at),
            expires_at: row.expires_at.map(rfc3339),
            revoked_at: row.revoked_at.map(rfc3339),
            secret: None,
            history: words(&row.history),
        }
    }
}

impl Caller {
    pub async fn create_key(self, request: api::CreateKeyRequest) -> Result<api::Key> {
        self.need(if request.sandbox.is_some() { Role::Member } else { Role::Admin })?;
        let (team, own) = (self.team_named(request.team.as_deref()).await?, &self.access.key);
        check::name(Some(&request.name))?;
        let role = request
            .role
            .clone()
            .unwrap_or_else(|| if request.sandbox.is_some() { "agent" } else { "member" }.into());
        let is_agent = role.parse::<Role>()? == Role::Agent;
        if request.sandbox.is_some() && (!is_agent || request.claim.is_some() || team.id != self.team) {
            return Err(check::invalid(
                "a key that is delegated from a sandbox is an agent's, in the same team, with no claim",
            ));
        }
        if let Some(claim) = &request.claim {
            // A claim that other teams' people have would lock them out, or draw them in.
            self.need_operator()?;
            check::path("the claim", claim)?;
            if claim.split_once('=').is_none_or(|(name, value)| name.is_empty() || value.is_empty()) {
                return Err(check::invalid("a claim is NAME=VALUE, such as groups=research"));
            }
            self.service.oidc.as_ref().ok_or_else(|| {
                check::invalid("a key for a claim needs oidc.issuer in the server's configuration")
            })?;
        }
        let delegation = self.delegation_for(&request).await?;
        if is_agent && delegation.is_none() {
            return Err(check::invalid("an agent's key needs a ceiling, or a sandbox to be delegated from"));
        }
        let seconds = request.ttl_seconds.or(request.sandbox.as_ref().map(|_| AGENT_SECONDS));
        let asked = seconds.map(check::key_ttl).transpose()?.map(|ttl| now() + ttl);
        let end = delegation.as_ref().filter(|_| is_agent).and_then(|it| it.grant.expires_at()).map(micros);
        let key = KeyRow {
            id: Id::random("ky").to_string(),
            team: team.id,
            team_name: team.name,
            name: request.name,
            claim: request.claim,
            role,
            ceiling: delegation.as_ref().map(|it| to_json(&it.grant)),
            history: delegation.as_ref().map(|it| it.history().into()).unwrap_or_default(),
            created_at: now(),
            expires_at: asked.into_iter().chain(own.expires_at).chain(end).min(),
            ..KeyRow::default()
        };
        let secret = key.claim.is_none().then(new_secret);
        // A team's keys must not end when an operator's is replaced.
        let made_by = (key.team == self.team).then_some(&*own.id);
        self.call.describe(format_args!("key {}, role {}", key.id, key.role));
        let delegation = delegation.unwrap_or_default();
        self.service.enrol(&[&key.id], &delegation).await?;
        self.service
            .catalog
            .insert_key(&key, secret.as_ref().map(|it| sha256(it.as_bytes())).as_deref(), made_by)
            .await?;
        // If this fails, nobody has the secret.
        self.service.confirm(&delegation).await.map(|()| api::Key { secret, ..key.into() })
    }

    /// `None` for a key that is to have no ceiling.
    async fn delegation_for(&self, request: &api::CreateKeyRequest) -> Result<Option<Delegation>> {
        let Some(sandbox) = &request.sandbox else {
            let ceiling = match (request.ceiling.clone(), &self.access.ceiling) {
                (Some(asked), _) => self.under_ceiling(self.vet_grant(asked).await?)?,
                (None, Some(own)) => own.clone(),
                (None, None) => return Ok(None),
            };
            return self.delegate_own(ceiling).await.map(Some);
        };
        let sandbox = Holder::from(self.started_sandbox(sandbox).await?);
        if sandbox.is_uncommitted() {
            return Err(check::invalid(
                "a key's calls would not wait for a commit, so none is delegated from a speculative branch",
            ));
        }
        self.delegate_from(sandbox, request.ceiling.clone()).await.map(Some)
    }

    pub async fn get_caller(self, _: api::Empty) -> Result<api::Caller> {
        Ok(api::Caller { key: Some(self.access.key.clone().into()), is_operator: self.is_operator() })
    }

    pub async fn list_keys(self, request: api::ListKeysRequest) -> Result<api::KeyList> {
        self.need(Role::Admin)?;
        let (team, page) = (
            self.team_named(request.team.as_deref()).await?,
            paging::page(request.page_size, request.page_token.as_deref())?,
        );
        let mut rows = self.service.catalog.list_keys(&team.id, &page).await?;
        let next_page_token = paging::next_token(&mut rows, &page, |row| (row.created_at, &row.id));
        Ok(api::KeyList { keys: rows.into_iter().map(Into::into).collect(), next_page_token })
    }

    pub(super) async fn key(&self, id: &str) -> Result<KeyRow> {
        // Not quoted, since the secret itself is the likely mistake.
        let missing = || Code::KeyNotFound.because("no key has that id; `coppice key ls` lists them");
        let found = if check::is_name(id) { self.service.catalog.key(id).await? } else { None };
        found.filter(|key| key.team == self.team || self.is_operator()).ok_or_else(missing)
    }

    pub async fn revoke_key(self, request: api::KeyRef) -> Result<api::Empty> {
        self.need(Role::Admin)?;
        let (id, service) = (self.key(&request.key).await?.id, self.service.clone());
        if crate::is_agent(&id) {
            return Err(check::invalid("that is an agent; `coppice agent stop` stops it"));
        }
        self.call.describe(format_args!("key {id}"));
        let revoke = async move {
            let mut told = Ok(api::Empty {});
            for cascade in service.catalog.revoke_key(&id, &to_json(&Grant::default())).await? {
                told = service.cascade(&cascade).await.and(told);
            }
            told
        };
        self.service.change(revoke).await
    }
}
