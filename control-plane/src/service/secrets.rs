//! Secrets: sealed at rest, never returned to a caller, and opened only for a gate whose grant names them.

use super::{
    Caller, Service, check,
    json::{from_json, to_json},
    login::Renewal,
    paging,
};
use crate::service::access::Role;
use crate::{
    Result, SECOND,
    catalog::{NewSandbox, SecretRow},
    now, rfc3339, words,
};
use coppice_policy::{AwsKey, Grant, HostPattern, Scheme};
use coppice_proto::{Code, api, node};
use serde::{Deserialize, Serialize};
use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

pub(super) const MAX_VALUE: usize = 16 << 10;
const MAX_HOSTS: usize = 64;
const MAX_VARIABLES: usize = 8;
const PLACEHOLDER: &str = "coppice-placeholder";
/// Gates are told when a secret changes. This bounds the harm if one is not.
const GATE_LIFETIME: i64 = 30 * SECOND;
/// Longer than a template takes to boot.
const BOOT_ERRAND: i64 = 7200 * SECOND;

/// What a secret's envelope holds. It has no `Debug`, so that it cannot be logged.
#[derive(Serialize, Deserialize)]
pub(super) struct Contents {
    pub value: String,
    pub renewal: Option<Renewal>,
}

/// What a secret is sealed with, so that editing the database cannot send it elsewhere.
pub(super) fn context(row: &SecretRow) -> String {
    format!("secret\n{}\n{}\n{}\n{}\n{}", row.team, row.name, row.hosts, row.scheme, row.allow_plaintext)
}

/// Each secret that the grant names, with the hosts that it is named for and whether a header rule does that.
fn named_by(grant: &Grant) -> impl Iterator<Item = (&str, &HostPattern, bool)> {
    let of_rules =
        grant.headers.iter().flat_map(|rule| rule.secrets().into_iter().map(|name| (name, &rule.host, true)));
    grant.allow.iter().filter_map(|rule| Some((rule.secret.as_deref()?, &rule.host, false))).chain(of_rules)
}

/// `github` gives `GITHUB_TOKEN`, and `openai-api-key` gives `OPENAI_API_KEY`.
fn default_variables(name: &str, scheme: &Scheme) -> String {
    let name = name.to_ascii_uppercase().replace(['-', '.'], "_");
    match scheme {
        Scheme::SigV4 => "AWS_ACCESS_KEY_ID AWS_SECRET_ACCESS_KEY".into(),
        Scheme::Rules => String::new(),
        _ if ["KEY", "TOKEN", "SECRET", "PASSWORD"].iter().any(|end| name.ends_with(end)) => name,
        _ => name + "_TOKEN",
    }
}

impl From<SecretRow> for api::Secret {
    fn from(row: SecretRow) -> Self {
        api::Secret {
            hosts: words(&row.hosts),
            env: words(&row.env),
            name: row.name,
            version: row.version as u64,
            scheme: row.scheme,
            allow_plaintext: row.allow_plaintext == 1,
            problem: row.problem,
            labels: from_json(&row.labels),
            created_at: rfc3339(row.created_at),
            updated_at: rfc3339(row.updated_at),
        }
    }
}

impl Caller {
    pub async fn set_secret(self, request: api::SetSecretRequest) -> Result<api::Secret> {
        self.need(Role::Member)?;
        let api::SetSecretRequest { name, hosts, scheme, mut value, env, allow_plaintext, labels } = request;
        check::labels(&labels)?;
        let mut row = if hosts.is_empty() && scheme.is_empty() && env.is_empty() && !allow_plaintext {
            self.service.secret(&self.team, &name).await.map_err(|fault| match fault.code {
                Code::SecretNotFound => fault.code.because(format!(
                    "no secret {} to rotate; a new one needs its hosts (--host) and scheme (--as)",
                    check::quoted(&name)
                )),
                _ => fault,
            })?
        } else {
            SecretRow { allow_plaintext: allow_plaintext.into(), ..self.terms(name, &hosts, scheme, &env)? }
        };
        if !labels.is_empty() {
            row.labels = to_json(&labels);
        }
        check::within("the length of the value", value.len(), 1..=MAX_VALUE)?;
        if let Some(token) = value.strip_prefix("Bearer ").filter(|_| row.scheme == "bearer") {
            value = token.trim_start().into();
        }
        if row.scheme.parse().is_ok_and(|scheme: Scheme| scheme == Scheme::SigV4) {
            let AwsKey { id, secret, session_token } = AwsKey::parse(&value).map_err(check::invalid)?;
            value = [id, secret].into_iter().chain(session_token).collect::<Vec<_>>().join(":");
        }
        if value.contains(char::is_control) {
            return Err(check::invalid(
                "a secret goes in a header, so it must be one line with no control characters",
            ));
        }
        self.store_secret(row, Contents { value, renewal: None }).await
    }

    /// A row that has no value yet.
    pub(super) fn terms(
        &self,
        name: String,
        hosts: &[String],
        scheme: String,
        env: &[String],
    ) -> Result<SecretRow> {
        check::name(Some(&name))?;
        check::within("the number of hosts", hosts.len(), 1..=MAX_HOSTS)?;
        check::within("the number of variables", env.len(), 0..=MAX_VARIABLES)?;
        let parsed: Scheme = scheme.parse().map_err(check::invalid)?;
        let canonical = |host: &String| match host.parse().map_err(check::invalid)? {
            HostPattern::Public if parsed != Scheme::Rules => {
                Err(check::invalid("a secret must name its hosts; `public` would send it to anyone"))
            }
            pattern => Ok(pattern.to_string()),
        };
        let hosts = hosts.iter().map(canonical).collect::<Result<Vec<_>>>()?.join(" ");
        let is_variable = |name: &&String| {
            (1..=128).contains(&name.len()) && name.bytes().all(|it| it.is_ascii_alphanumeric() || it == b'_')
        };
        if !env.iter().all(|name| is_variable(&name)) {
            // Not quoted, since `NAME=VALUE` is the likely mistake.
            return Err(check::invalid(
                "env takes the names of variables: letters, digits and underscores, with no value",
            ));
        }
        let env = if env.is_empty() { default_variables(&name, &parsed) } else { env.join(" ") };
        Ok(SecretRow { team: self.team.clone(), name, hosts, env, scheme, ..SecretRow::default() })
    }

    pub(super) async fn store_secret(self, mut row: SecretRow, contents: Contents) -> Result<api::Secret> {
        self.call.describe(format_args!("secret {}", row.name));
        row.sealed = self.service.vault.seal(&context(&row), &contents)?;
        let service = self.service.clone();
        let store = async move {
            let row = service.catalog.put_secret(&row).await?;
            service.forget_secrets(&row.team).await;
            Ok(row.into())
        };
        self.service.change(store).await
    }

    pub(crate) async fn get_secret(&self, name: &str) -> Result<api::Secret> {
        Ok(self.service.secret(&self.team, name).await?.into())
    }

    pub async fn list_secrets(self, request: api::ListSecretsRequest) -> Result<api::SecretList> {
        let page = paging::page(request.page_size, request.page_token.as_deref())?;
        let mut rows = self.service.catalog.list_secrets(&self.team, &page.after.1, page.limit).await?;
        let next_page_token = paging::next_token(&mut rows, &page, |row| (0, &row.name));
        Ok(api::SecretList { secrets: rows.into_iter().map(Into::into).collect(), next_page_token })
    }

    pub async fn delete_secret(self, request: api::SecretRef) -> Result<api::Empty> {
        self.need(Role::Member)?;
        let (row, service) = (self.service.secret(&self.team, &request.name).await?, self.service.clone());
        self.call.describe(format_args!("secret {}", row.name));
        let delete = async move {
            service.catalog.delete_secret(&row.team, &row.name).await?;
            service.forget_secrets(&row.team).await;
            Ok(api::Empty {})
        };
        self.service.change(delete).await
    }

    /// The gate checks again for each request. This finds the mistake while its author is looking.
    pub(super) async fn check_secrets_of(&self, grant: &Grant) -> Result<()> {
        for (name, host, in_rule) in Vec::from_iter(named_by(grant)) {
            let row = self.service.secret(&self.team, name).await?;
            let listed: Vec<_> = words(&row.hosts);
            let why = match (&*row.scheme, in_rule) {
                ("rules", false) => "is only for header rules".into(),
                ("sigv4", true) => "is an AWS key, which no header rule can send".into(),
                _ if listed.iter().flat_map(|it| it.parse()).any(|it: HostPattern| it.overlaps(host)) => {
                    continue;
                }
                _ => format!("is for {}, not for {host}", listed.join(", ")),
            };
            return Err(Code::InvalidGrant.because(format!("the secret {name} {why}")));
        }
        Ok(())
    }

    /// The variables of the secrets that the sandbox's grant names, but for those that it sets itself.
    pub(super) async fn placeholders(&self, sandbox: &NewSandbox) -> Result<BTreeMap<String, String>> {
        let (own, mut variables): (BTreeMap<String, String>, _) =
            (from_json(&sandbox.lineage.env), self.placeholders_of(&from_json(&sandbox.grant_json)).await?);
        variables.retain(|name, _| !own.contains_key(name));
        Ok(variables)
    }

    pub(super) async fn placeholders_of(&self, grant: &Grant) -> Result<BTreeMap<String, String>> {
        let mut variables = BTreeMap::new();
        for name in named_by(grant).map(|it| it.0).collect::<BTreeSet<_>>() {
            let row = self.service.catalog.find_secret(&self.team, name).await?;
            variables.extend(
                row.iter().flat_map(|row| words::<Vec<_>>(&row.env)).map(|name| (name, PLACEHOLDER.into())),
            );
        }
        Ok(variables)
    }
}

impl Service {
    async fn secret(&self, team: &str, name: &str) -> Result<SecretRow> {
        let found = if check::is_name(name) { self.catalog.find_secret(team, name).await? } else { None };
        found.ok_or_else(|| {
            Code::SecretNotFound.because(format!(
                "no secret {}; `coppice secret ls` lists them, and `secret set` makes one",
                check::quoted(name)
            ))
        })
    }

    pub(super) async fn open_secret(&self, team: &str, name: &str) -> Result<(SecretRow, Contents)> {
        let row = self.secret(team, name).await?;
        let contents = self.vault.open(&context(&row), &row.sealed).ok_or_else(|| {
            tracing::error!("secret {} does not open with the master key; set it again", row.name);
            Code::Internal.because("the secret does not open")
        })?;
        Ok((row, contents))
    }

    async fn forget_secrets(&self, team: &str) {
        self.ask_each(&self.view.up(), |mut node| async move {
            node.forget_secrets(node::Team { id: team.into() }).await
        })
        .await;
    }

    /// Lets a node have the secrets of a build or template for a while.
    pub(super) async fn lend(&self, node: &str, holder: &node::Spec, span: i64) -> Result<()> {
        if named_by(&from_json(&holder.grant)).next().is_none() {
            return Ok(());
        }
        self.catalog.put_errand(node, &holder.id, &holder.team, &holder.grant, now() + span).await
    }

    /// For a node that may have to boot it.
    pub(super) async fn lend_template(&self, node: &str, template: &node::Template) -> Result<()> {
        match template.warmup.as_ref().and_then(|it| it.spec.as_ref()).filter(|it| it.team == template.scope)
        {
            Some(spec) => self.lend(node, spec, BOOT_ERRAND).await,
            None => Ok(()),
        }
    }

    pub(crate) async fn secret_for_gate(
        self: &Arc<Self>,
        node: &str,
        request: node::SecretRequest,
    ) -> Result<node::Secret> {
        let holder = self.catalog.holder_on(node, &request.sandbox).await?;
        let (team, _) = holder
            .filter(|(_, grant)| named_by(&from_json(grant)).any(|it| it.0 == request.name))
            .ok_or_else(|| {
                Code::PermissionDenied.because("that node has no sandbox whose grant names that secret")
            })?;
        self.usable_secret(&team, &request.name).await
    }

    /// A login's token is renewed first, if that is due.
    pub(super) async fn usable_secret(self: &Arc<Self>, team: &str, name: &str) -> Result<node::Secret> {
        let (mut row, mut contents) = self.open_secret(team, name).await?;
        match contents.renewal.as_mut().filter(|renewal| renewal.is_due()) {
            // A slow provider must not hold up requests while the old token is good.
            Some(renewal) if renewal.expires_at - now() > GATE_LIFETIME => {
                let (service, team, name) = (self.clone(), row.team.clone(), row.name.clone());
                tokio::spawn(async move { service.refresh(team, name).await.map(drop) });
                renewal.due_at = now() + SECOND;
            }
            Some(_) => (row, contents) = self.refresh(row.team, row.name).await?,
            None => {}
        }
        if contents.renewal.as_ref().is_some_and(|renewal| renewal.expires_at <= now()) {
            return Err(Code::LoginFailed.because("the login has ended"));
        }
        let left = contents.renewal.map_or(GATE_LIFETIME, |it| it.due_at.min(it.expires_at) - now());
        Ok(node::Secret {
            hosts: words(&row.hosts),
            scheme: row.scheme,
            value: contents.value,
            allow_plaintext: row.allow_plaintext == 1,
            version: row.version as u64,
            lifetime_ms: left.clamp(0, GATE_LIFETIME) as u64 / 1000,
        })
    }
}
