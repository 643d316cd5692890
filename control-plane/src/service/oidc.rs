//! OIDC tokens. One that the operator's issuer has signed stands for the key that names one of its claims.

use super::{
    Service,
    access::{Role, check_current},
    sign_in::{OidcClient, SignIn},
};
use crate::{Result, catalog::KeyRow};
use bytes::Bytes;
use coppice_proto::{Code, Fault};
use http_body_util::{BodyExt, Full, Limited};
use hyper::Request;
use hyper_rustls::{HttpsConnector, HttpsConnectorBuilder};
use hyper_util::{
    client::legacy::{Client, connect::HttpConnector},
    rt::TokioExecutor,
};
use jsonwebtoken::{AlgorithmFamily, DecodingKey, Validation, jwk::Jwk};
use serde_json::Value;
use std::time::{Duration, Instant};

const MAX_DOCUMENT: usize = 1 << 20;
const PATIENCE: Duration = Duration::from_secs(10);
pub(super) const KEYS_LAST: Duration = Duration::from_secs(600);
/// Anyone can send a token with an unknown key id.
pub(super) const ASK_AGAIN: Duration = Duration::from_secs(5);

type Asked = std::result::Result<Value, Box<dyn std::error::Error + Send + Sync>>;

pub struct Oidc {
    pub issuer: String,
    pub audience: String,
    pub tls: rustls::ClientConfig,
    /// With it, the console can sign its users in.
    pub client: Option<OidcClient>,
}

pub(super) struct Issuer {
    url: String,
    audiences: Vec<String>,
    http: Client<HttpsConnector<HttpConnector>, Full<Bytes>>,
    pub sign_in: Option<SignIn>,
    /// When it was last asked, and its keys.
    keys: parking_lot::Mutex<(Option<Instant>, Vec<Jwk>)>,
    asking: tokio::sync::Mutex<()>,
}

impl From<Oidc> for Issuer {
    fn from(Oidc { issuer: url, audience, tls, client }: Oidc) -> Issuer {
        let connector = HttpsConnectorBuilder::new().with_tls_config(tls);
        let connector =
            if url.starts_with("http://") { connector.https_or_http() } else { connector.https_only() };
        let audiences = client.iter().map(|it| it.id.clone()).chain([audience]).collect();
        let http = Client::builder(TokioExecutor::new()).build(connector.enable_http1().build());
        Issuer {
            url,
            audiences,
            http,
            sign_in: client.map(Into::into),
            keys: Default::default(),
            asking: Default::default(),
        }
    }
}

fn refused(why: impl std::fmt::Display) -> Fault {
    Code::Unauthenticated.because(format!("the OIDC token is not valid: {why}"))
}

impl Issuer {
    pub async fn ask(&self, request: Request<Full<Bytes>>) -> Asked {
        let url = request.uri().clone();
        let ask = async {
            let (head, body) = self.http.request(request).await?.into_parts();
            let body = Limited::new(body, MAX_DOCUMENT).collect().await?.to_bytes();
            match head.status.is_success() {
                true => Ok(serde_json::from_slice(&body)?),
                false => {
                    Err(format!("{url} answered {}: {:.200}", head.status, String::from_utf8_lossy(&body))
                        .into())
                }
            }
        };
        tokio::time::timeout(PATIENCE, ask).await?
    }

    async fn fetch(&self, url: &str) -> Asked {
        self.ask(Request::get(url).body(Full::default())?).await
    }

    pub async fn discover(&self) -> Asked {
        self.fetch(&format!("{}/.well-known/openid-configuration", self.url.trim_end_matches('/'))).await
    }

    /// While the issuer is out of reach, its last keys serve.
    async fn key(&self, id: Option<&str>) -> Result<Jwk> {
        let find = || {
            let (asked_at, keys) = &*self.keys.lock();
            let key = keys.iter().find(|key| id.is_none() || key.common.key_id.as_deref() == id).cloned();
            let is_due =
                asked_at.is_none_or(|at| at.elapsed() > if key.is_some() { KEYS_LAST } else { ASK_AGAIN });
            (key, is_due, keys.is_empty())
        };
        if find().1 {
            let _alone = self.asking.lock().await;
            if find().1 {
                let keys = async {
                    let discovery = self.discover().await?;
                    self.fetch(discovery["jwks_uri"].as_str().ok_or("it names no jwks_uri")?).await
                };
                match tokio::time::timeout(PATIENCE, keys).await.unwrap_or_else(|late| Err(late.into())) {
                    Ok(set) => {
                        let keys = set["keys"].as_array().into_iter().flatten();
                        self.keys.lock().1 =
                            keys.flat_map(|key| serde_json::from_value(key.clone())).collect();
                    }
                    Err(error) => tracing::warn!("cannot get the keys of {}: {error:?}", self.url),
                }
                self.keys.lock().0 = Some(Instant::now());
            }
        }
        match find() {
            (Some(key), ..) => Ok(key),
            (None, _, true) => {
                Err(Code::Unavailable.because("the OIDC issuer has given no keys; the server's log says why"))
            }
            (None, ..) => Err(refused("the issuer has no key of that id")),
        }
    }

    pub async fn claims(&self, token: &[u8]) -> Result<Value> {
        let header = jsonwebtoken::decode_header(token).map_err(refused)?;
        let key = DecodingKey::from_jwk(&self.key(header.kid.as_deref()).await?).map_err(refused)?;
        // Published keys are public, so they cannot serve as shared secrets.
        if key.family() == AlgorithmFamily::Hmac {
            return Err(refused("its key is symmetric"));
        }
        let mut validation = Validation::new_for_family(key.family());
        validation.set_issuer(&[&self.url]);
        validation.set_audience(&self.audiences);
        validation.set_required_spec_claims(&["exp", "iss", "aud"]);
        validation.validate_nbf = true;
        Ok(jsonwebtoken::decode(token, &key, &validation).map_err(refused)?.claims)
    }
}

fn has_claim(claims: &Value, claim: &str) -> bool {
    let (name, wanted) = claim.split_once('=').unwrap_or_default();
    // At many issuers, anyone can type any address.
    let is_vouched = name != "email" || claims["email_verified"] == true;
    is_vouched
        && (claims[name] == wanted
            || claims[name].as_array().is_some_and(|all| all.iter().any(|it| it == wanted)))
}

impl Service {
    /// Of a team's keys that match, the oldest with the highest role.
    pub(super) async fn key_of_token(
        &self,
        issuer: &Issuer,
        token: &[u8],
        team: Option<&[u8]>,
    ) -> Result<KeyRow> {
        let (claims, mut keys) = (issuer.claims(token).await?, self.catalog.keys_of_claims().await?);
        keys.retain(|key| {
            has_claim(&claims, key.claim.as_deref().unwrap_or_default())
                && team.is_none_or(|team| key.is_of(team))
                && check_current(key).is_ok()
        });
        if keys.iter().any(|key| key.team != keys[0].team) {
            return Err(Code::Unauthenticated
                .because("the token fits several teams; name one in `Coppice-Team`, or COPPICE_TEAM"));
        }
        let key =
            keys.into_iter().rev().max_by_key(|key| key.role.parse().map_or(0, |role: Role| role as u8));
        key.ok_or_else(|| {
            Code::Unauthenticated.because(
                "no key names a claim of this token; an operator makes one with `coppice key create --claim`",
            )
        })
    }
}
