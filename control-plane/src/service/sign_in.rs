//! Signing a browser in at the issuer, by an authorization code with PKCE. The server redeems the code, so the client's
//! secret stays here and the console talks to no other origin. What the browser gets is the issuer's own ID token.

use super::{
    Service,
    login::basic,
    oidc::{ASK_AGAIN, Issuer, KEYS_LAST},
};
use crate::Result;
use coppice_proto::Code;
use hyper::{Request, header};
use serde::Deserialize;
use serde_json::Value;
use std::time::Instant;
use tokio::sync::{Mutex, Semaphore};
use url::Url;

/// Anyone can ask for one.
const MAX_REDEMPTIONS: usize = 16;

pub struct OidcClient {
    pub id: String,
    pub secret: Option<String>,
    /// Separated by spaces.
    pub scopes: String,
}

pub(super) struct SignIn {
    client: OidcClient,
    /// Until when it holds, and the issuer's discovery document. That is null if it could not be had.
    discovery: Mutex<(Instant, Value)>,
    redemptions: Semaphore,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Redemption {
    code: String,
    verifier: String,
    redirect_uri: String,
}

impl From<OidcClient> for SignIn {
    fn from(client: OidcClient) -> SignIn {
        SignIn {
            client,
            discovery: (Instant::now(), Value::Null).into(),
            redemptions: Semaphore::new(MAX_REDEMPTIONS),
        }
    }
}

impl SignIn {
    /// The URL of that name, and the whole document.
    async fn endpoint(&self, issuer: &Issuer, name: &str) -> Result<(Url, Value)> {
        let mut known = self.discovery.lock().await;
        if known.0 <= Instant::now() {
            let found = issuer
                .discover()
                .await
                .inspect_err(|error| tracing::warn!("cannot ask the OIDC issuer: {error:?}"));
            *known = (
                Instant::now() + if found.is_ok() { KEYS_LAST } else { ASK_AGAIN },
                found.unwrap_or_default(),
            );
        }
        let url = known.1[name]
            .as_str()
            .and_then(|it| Url::parse(it).ok())
            .filter(|it| ["http", "https"].contains(&it.scheme()));
        let missing = || {
            Code::Unavailable
                .because(format!("the OIDC issuer has given no {name}; the server's log may say why"))
        };
        Ok((url.ok_or_else(missing)?, known.1.clone()))
    }
}

impl Service {
    fn sign_in(&self) -> Option<(&Issuer, &SignIn)> {
        self.oidc.as_ref().and_then(|issuer| Some((issuer, issuer.sign_in.as_ref()?)))
    }

    /// The browser adds its redirect, its state and its challenge. `None` if the operator has named no client.
    pub(crate) async fn authorize_url(&self) -> Result<Option<String>> {
        let Some((issuer, it)) = self.sign_in() else { return Ok(None) };
        let (mut url, _) = it.endpoint(issuer, "authorization_endpoint").await?;
        url.query_pairs_mut().extend_pairs([
            ("response_type", "code"),
            ("client_id", &it.client.id),
            ("scope", &it.client.scopes),
        ]);
        Ok(Some(url.into()))
    }

    pub(crate) async fn redeem(&self, given: Redemption) -> Result<String> {
        let (issuer, it) = self.sign_in().ok_or_else(|| {
            Code::Unsupported.because("signing in needs oidc.client_id in the server's configuration")
        })?;
        let _turn = it
            .redemptions
            .try_acquire()
            .map_err(|_| Code::Overloaded.because("too many are signing in at once"))?;
        let (url, discovery) = it.endpoint(issuer, "token_endpoint").await?;
        let OidcClient { id, secret, .. } = &it.client;
        let mut request =
            Request::post(url.as_str()).header(header::CONTENT_TYPE, "application/x-www-form-urlencoded");
        let mut form = vec![
            ("grant_type", "authorization_code"),
            ("code", &given.code),
            ("code_verifier", &given.verifier),
            ("redirect_uri", &given.redirect_uri),
        ];
        // An issuer that lists no methods takes Basic.
        let takes_basic = discovery["token_endpoint_auth_methods_supported"]
            .as_array()
            .is_none_or(|all| all.iter().any(|it| it == "client_secret_basic"));
        match secret {
            Some(secret) if takes_basic => request = request.header(header::AUTHORIZATION, basic(id, secret)),
            _ => form.extend(
                [("client_id", &**id)].into_iter().chain(secret.as_deref().map(|it| ("client_secret", it))),
            ),
        }
        let body = form_urlencoded::Serializer::new(String::new()).extend_pairs(form).finish();
        let reply = async { issuer.ask(request.body(body.into())?).await }.await;
        let reply =
            reply.map_err(|error| Code::LoginFailed.because(format!("the issuer gave no token: {error}")))?;
        let token = reply["id_token"].as_str().ok_or_else(|| {
            Code::LoginFailed.because("the issuer gave no ID token; oidc.scopes must have openid")
        })?;
        issuer.claims(token.as_bytes()).await.map(|_| token.into())
    }
}
