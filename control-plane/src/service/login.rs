//! OAuth 2.0 logins: by device code (RFC 8628), by authorization code with PKCE (RFC 7636), or by client
//! credentials. A login in progress is a sealed value that its caller holds.

use super::{
    Caller, Service, check,
    secrets::{Contents, MAX_VALUE, context},
};
use crate::service::access::Role;
use crate::{Result, SECOND, catalog::SecretRow, now};
use aws_lc_rs::digest::{SHA256, digest};
use base64::{
    Engine,
    prelude::{BASE64_STANDARD, BASE64_URL_SAFE_NO_PAD},
};
use coppice_policy::Scheme;
use coppice_proto::{Code, Fault, Id, api};
use hyper::{Request, Uri, header};
use serde::{Deserialize, Serialize};
use serde_json::Value;
use std::sync::Arc;

const LOGIN_LIFETIME: i64 = 1800 * SECOND;
/// For a token that does not say how long it lasts.
const ASSUMED_LIFETIME: i64 = 3600 * SECOND;
/// A token is refreshed this long before it ends, or halfway if that is later.
const MARGIN: i64 = 300 * SECOND;
const RETRY: i64 = 10 * SECOND;

type Form = Vec<(String, String)>;

fn form<const N: usize>(fields: [(&str, &str); N]) -> Form {
    fields
        .into_iter()
        .filter(|(_, value)| !value.is_empty())
        .map(|(name, value)| (name.into(), value.into()))
        .collect()
}

/// The `Authorization` by which an OAuth client proves itself.
pub(super) fn basic(id: &str, secret: &str) -> String {
    let login = [id, secret].map(|it| String::from_iter(form_urlencoded::byte_serialize(it.as_bytes())));
    format!("Basic {}", BASE64_STANDARD.encode(login.join(":")))
}

fn encode(form: &Form) -> String {
    form_urlencoded::Serializer::new(String::new()).extend_pairs(form).finish()
}

#[derive(Clone, Serialize, Deserialize)]
struct Client {
    token_url: String,
    id: String,
    secret: Option<String>,
}

#[derive(Serialize, Deserialize)]
struct Pending {
    terms: SecretRow,
    client: Client,
    /// The token request, less any authorization code.
    request: Form,
    until: i64,
}

/// How a login's token is replaced.
#[derive(Serialize, Deserialize)]
pub(super) struct Renewal {
    client: Client,
    /// Empty if the provider gave no way.
    request: Form,
    pub due_at: i64,
    pub expires_at: i64,
}

impl Renewal {
    pub fn is_due(&self) -> bool {
        self.due_at <= now()
    }
}

fn failed(message: impl std::fmt::Display) -> Fault {
    Code::LoginFailed.because(message)
}

fn https_url<'a>(what: &str, url: &'a str) -> Result<&'a str> {
    match url.parse::<Uri>() {
        Ok(parsed) if parsed.scheme_str() == Some("https") && url.len() <= 2048 => Ok(url),
        _ => Err(check::invalid(format!("{what} must be an https:// URL, not {}", check::quoted(url)))),
    }
}

/// Some providers send a number as a string.
fn seconds(value: &Value) -> Option<u64> {
    value.as_u64().or_else(|| value.as_str()?.parse().ok()).filter(|seconds| (1..1 << 32).contains(seconds))
}

impl Caller {
    pub async fn begin_login(self, request: api::BeginLoginRequest) -> Result<api::Login> {
        self.need(Role::Member)?;
        let scheme = request.scheme.unwrap_or_else(|| "bearer".into());
        if scheme.parse().is_ok_and(|scheme: Scheme| scheme == Scheme::SigV4) {
            return Err(check::invalid("a login gives a token, which cannot sign for AWS"));
        }
        let terms = self.terms(request.name, &request.hosts, scheme, &request.env)?;
        let (token_url, scope) =
            (https_url("the token URL", &request.token_url)?.into(), request.scopes.join(" "));
        check::within("the length of the client id", request.client_id.len(), 1..=1024)?;
        check::within("the length of the scopes", scope.len(), 0..=4096)?;
        check::within(
            "the length of the client secret",
            request.client_secret.as_ref().map_or(1, String::len),
            1..=MAX_VALUE,
        )?;
        let client = Client { token_url, id: request.client_id, secret: request.client_secret };

        let (request, login) = match (&request.device_url, &request.authorize_url, &request.redirect_uri) {
            (Some(url), None, None) => {
                self.by_device(https_url("the device URL", url)?, &client, &scope).await?
            }
            (None, Some(url), Some(back)) => {
                by_code(https_url("the authorize URL", url)?, back, &client, &scope)
            }
            (None, None, None) if client.secret.is_some() => {
                (form([("grant_type", "client_credentials"), ("scope", &scope)]), api::Login::default())
            }
            _ => {
                return Err(check::invalid(
                    "a login needs a device URL, or an authorize URL and a redirect URI, or a client secret alone",
                ));
            }
        };
        let context = self.login_context(&terms.name);
        let pending = Pending { terms, client, request, until: now() + LOGIN_LIFETIME };
        Ok(api::Login { login: self.service.vault.seal(&context, &pending)?, ..login })
    }

    async fn by_device(&self, url: &str, client: &Client, scope: &str) -> Result<(Form, api::Login)> {
        let reply = self.service.ask_provider(&self.team, url, client, form([("scope", scope)])).await?;
        let text = |name: &str| reply[name].as_str().map(String::from);
        let code = text("device_code").ok_or_else(|| failed("the provider gave no device_code"))?;
        let login = api::Login {
            url: ["verification_uri_complete", "verification_uri", "verification_url"]
                .into_iter()
                .find_map(text),
            user_code: text("user_code"),
            interval_seconds: seconds(&reply["interval"]).unwrap_or(5),
            ..Default::default()
        };
        Ok((
            form([("grant_type", "urn:ietf:params:oauth:grant-type:device_code"), ("device_code", &code)]),
            login,
        ))
    }

    pub async fn finish_login(self, request: api::FinishLoginRequest) -> Result<api::Secret> {
        self.need(Role::Member)?;
        let pending = self.service.vault.open::<Pending>(&self.login_context(&request.name), &request.login);
        let Pending { terms, client, request: mut fields, .. } = pending
            .filter(|pending| now() < pending.until)
            .ok_or_else(|| Code::SecretNotFound.because("no such login is in progress; begin it again"))?;
        let by_credentials = fields.iter().any(|(_, value)| value == "client_credentials");
        let again = if by_credentials { fields.clone() } else { Form::new() };
        fields.extend(request.code.map(|code| ("code".into(), code)));
        let contents = self.service.get_token(&self.team, client, fields, again).await?;
        self.store_secret(terms, contents).await
    }

    fn login_context(&self, name: &str) -> String {
        format!("login\n{}\n{name}", self.team)
    }
}

fn by_code(url: &str, back: &str, client: &Client, scope: &str) -> (Form, api::Login) {
    let (verifier, state) =
        (["a", "b", "c"].map(|part| Id::random(part).to_string()).concat(), Id::random("state"));
    let challenge = BASE64_URL_SAFE_NO_PAD.encode(digest(&SHA256, verifier.as_bytes()));
    let query = form([
        ("response_type", "code"),
        ("client_id", &client.id),
        ("redirect_uri", back),
        ("scope", scope),
        ("state", &state),
        ("code_challenge", &challenge),
        ("code_challenge_method", "S256"),
    ]);
    let url = format!("{url}{}{}", if url.contains('?') { '&' } else { '?' }, encode(&query));
    let request =
        form([("grant_type", "authorization_code"), ("redirect_uri", back), ("code_verifier", &verifier)]);
    (request, api::Login { url: Some(url), state: Some(state.to_string()), ..Default::default() })
}

impl Service {
    /// After a failure the secret keeps its old token, and is due again soon.
    pub(super) async fn refresh(
        self: &Arc<Self>,
        team: String,
        name: String,
    ) -> Result<(SecretRow, Contents)> {
        let service = self.clone();
        // As a change, since a new refresh token that was not stored would end the login.
        self.change(async move {
            // A provider may take a refresh token only once.
            let _alone = service.lock(format!("refresh {team} {name}")).await?;
            let (row, mut contents) = service.open_secret(&team, &name).await?;
            if let Some(renewal) = contents.renewal.as_mut().filter(|renewal| renewal.is_due()) {
                let (client, request) = (renewal.client.clone(), renewal.request.clone());
                let renewed = if request.is_empty() {
                    Err(failed("the provider gave no refresh token; log in again"))
                } else {
                    service.get_token(&team, client, request.clone(), request).await
                };
                renewal.due_at = now() + RETRY;
                let problem = renewed.map(|renewed| contents = renewed).err().map(|fault| fault.message);
                let sealed = service.vault.seal(&context(&row), &contents)?;
                service.catalog.refresh_secret(&row, &sealed, problem.as_deref()).await?;
                if let Some(problem) = problem.filter(|problem| row.problem.as_ref() != Some(problem)) {
                    tracing::warn!("cannot refresh secret {name}: {problem}");
                }
            }
            Ok((row, contents))
        })
        .await
    }

    /// `again` renews the token, unless the provider gives a refresh token.
    async fn get_token(&self, team: &str, client: Client, request: Form, again: Form) -> Result<Contents> {
        let (asked_at, reply) = (now(), self.ask_provider(team, &client.token_url, &client, request).await?);
        let fits = |token: &&str| (1..=MAX_VALUE).contains(&token.len()) && !token.contains(char::is_control);
        let value = reply["access_token"]
            .as_str()
            .filter(fits)
            .ok_or_else(|| failed("the provider gave no access_token"))?;
        let refresh_token = reply["refresh_token"].as_str().filter(fits);
        let request = refresh_token
            .map_or(again, |token| form([("grant_type", "refresh_token"), ("refresh_token", token)]));
        let lifetime = seconds(&reply["expires_in"]).map(|seconds| seconds as i64 * SECOND);
        let renewal = (lifetime.is_some() || !request.is_empty()).then(|| {
            let span = lifetime.unwrap_or(ASSUMED_LIFETIME);
            let expires_at = lifetime.map_or(i64::MAX, |lifetime| asked_at + lifetime);
            Renewal { client, request, due_at: asked_at + span - MARGIN.min(span / 2), expires_at }
        });
        Ok(Contents { value: value.into(), renewal })
    }

    /// Providers differ on where a client's secret goes, so it is tried in the body and then as Basic.
    async fn ask_provider(&self, team: &str, url: &str, client: &Client, mut fields: Form) -> Result<Value> {
        fields.push(("client_id".into(), client.id.clone()));
        let in_body =
            [fields.clone(), form([("client_secret", client.secret.as_deref().unwrap_or_default())])]
                .concat();
        let (mut status, mut reply) = self.post_form(team, url, &in_body, None).await?;
        if let Some(secret) =
            client.secret.as_ref().filter(|_| status == 401 || reply["error"] == "invalid_client")
        {
            (status, reply) = self.post_form(team, url, &fields, Some(basic(&client.id, secret))).await?;
        }
        // Some quote the token or secret that they were sent.
        let mut reason =
            reply["error_description"].as_str().map(|text| format!(": {text}")).unwrap_or_default();
        for (_, value) in
            in_body.iter().filter(|(name, _)| ["token", "secret", "code"].iter().any(|it| name.ends_with(it)))
        {
            reason = reason.replace(value, "…");
        }
        let reason = format!("{reason:.200}").replace(char::is_control, " ");
        match reply["error"].as_str() {
            Some(error @ ("authorization_pending" | "slow_down")) => Err(Code::LoginPending.because(error)),
            Some(error) => Err(failed(format!("the provider refused with {}{reason}", check::quoted(error)))),
            None if status == 200 && reply.is_object() => Ok(reply),
            None => Err(failed(format!("{url} answered {status}, with no OAuth reply"))),
        }
    }

    async fn post_form(
        &self,
        team: &str,
        url: &str,
        fields: &Form,
        authorization: Option<String>,
    ) -> Result<(u16, Value)> {
        let request = Request::post(url)
            .header(header::CONTENT_TYPE, "application/x-www-form-urlencoded")
            .header(header::ACCEPT, "application/json")
            .header(header::USER_AGENT, "coppice");
        let request =
            authorization.into_iter().fold(request, |request, it| request.header(header::AUTHORIZATION, it));
        let errand = coppice_gate::Errand { team, ..Default::default() };
        let reply =
            self.gate.fetch(errand, request.body(encode(fields).into()).map_err(check::invalid)?).await;
        let reply = reply.map_err(|error| failed(format!("cannot reach {url}: {error}")))?;
        Ok((reply.status().as_u16(), serde_json::from_slice(reply.body()).unwrap_or_default()))
    }
}
