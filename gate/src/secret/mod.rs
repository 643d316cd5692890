//! Secrets as a gate holds them, and how one is put on a request.

mod mask;
mod sigv4;

pub(crate) use mask::Echoes;

use crate::{buffer::Room, http::Body};
use aws_credential_types::Credentials;
use base64::{Engine, prelude::BASE64_STANDARD};
use coppice_policy::{AwsKey, Denial, HeaderRule, Host, Scheme, Terms};
use futures_util::future::BoxFuture;
use hyper::{
    Request,
    header::{ACCEPT_ENCODING, HeaderName, HeaderValue, SEC_WEBSOCKET_EXTENSIONS},
};
use parking_lot::Mutex;
use std::{collections::HashMap, io, sync::Arc, time::Duration};
use tokio::{sync::OnceCell, time::Instant};

/// How long a gate goes on without a secret that it could not get.
const RETRY: Duration = Duration::from_secs(1);

/// It has no `Debug`, so that it cannot be logged.
pub struct Secret {
    pub(crate) terms: Terms,
    version: u64,
    /// How long a gate may use it before it asks again.
    lifetime: Duration,
    credential: Credential,
    /// For header rules. An AWS key has none.
    value: Option<String>,
    echoes: Option<Arc<Echoes>>,
}

fn header(name: &str, text: &str) -> Option<(HeaderName, HeaderValue)> {
    let mut value = HeaderValue::from_str(text).ok()?;
    value.set_sensitive(true);
    Some((name.parse().ok()?, value))
}

enum Credential {
    Headers(Vec<(HeaderName, HeaderValue)>),
    Aws(Credentials),
}

impl Secret {
    /// `None` if the value does not fit the scheme.
    pub fn new(
        terms: Terms,
        scheme: &Scheme,
        value: &str,
        version: u64,
        lifetime: Duration,
    ) -> Option<Secret> {
        let header = |name, text: &str| Some(Credential::Headers(vec![header(name, text)?]));
        let (credential, echoes) = match scheme {
            Scheme::Bearer => {
                (header("authorization", &format!("Bearer {value}"))?, Echoes::of(&[], [value]))
            }
            Scheme::Header { name } => (header(name, value)?, Echoes::of(&[], [value])),
            Scheme::Basic { user } => {
                let encoded = BASE64_STANDARD.encode(format!("{user}:{value}"));
                (header("authorization", &format!("Basic {encoded}"))?, Echoes::of(&[&encoded], [value]))
            }
            Scheme::Rules => (Credential::Headers(Vec::new()), Echoes::of(&[], [value])),
            Scheme::SigV4 => {
                let AwsKey { id, secret, session_token } = AwsKey::parse(value).ok()?;
                let credentials = Credentials::new(id, secret, session_token.map(String::from), None, "gate");
                (Credential::Aws(credentials), Echoes::of(&[], session_token.into_iter().chain([secret])))
            }
        };
        let value = (*scheme != Scheme::SigV4).then(|| value.into());
        Some(Secret { terms, version, lifetime, credential, value, echoes: Some(echoes.into()) })
    }

    /// As the control plane gives it.
    pub fn read(secret: &coppice_proto::node::Secret) -> Option<Secret> {
        let hosts = secret.hosts.iter().filter_map(|host| host.parse().ok()).collect();
        let (terms, lifetime) = (
            Terms { hosts, allow_plaintext: secret.allow_plaintext },
            Duration::from_millis(secret.lifetime_ms),
        );
        Secret::new(terms, &secret.scheme.parse().ok()?, &secret.value, secret.version, lifetime)
    }

    /// A rule's headers, filled in from the secrets that it names, for one request. Its version is the first one's.
    pub(crate) fn of_rule(rule: &HeaderRule, secrets: &[(&str, Arc<Secret>)]) -> Option<Secret> {
        let values = secrets.iter().map(|(name, secret)| Some((*name, secret.value.as_deref()?)));
        let values = values.collect::<Option<HashMap<_, _>>>()?;
        let fill = |(name, text): (&String, &String)| {
            header(name, &HeaderRule::fill(text, |name| values.get(name).copied().unwrap_or_default()))
        };
        Some(Secret {
            terms: Terms { hosts: vec![rule.host.clone()], allow_plaintext: false },
            version: secrets.first().map_or(0, |(_, secret)| secret.version),
            lifetime: Duration::ZERO,
            credential: Credential::Headers(rule.set.iter().map(fill).collect::<Option<_>>()?),
            value: None,
            echoes: match secrets {
                [] => None,
                [(_, only)] => only.echoes.clone(),
                _ => Some(Echoes::of(&[], values.into_values()).into()),
            },
        })
    }
}

/// Fetches a secret by name.
pub type Secrets = Box<dyn Fn(String) -> BoxFuture<'static, Option<Secret>> + Send + Sync>;

/// When it goes stale, and what was fetched.
type Fetched = OnceCell<(Instant, Option<Arc<Secret>>)>;

pub(crate) struct Cache {
    fetch: Secrets,
    known: Mutex<HashMap<String, Arc<Fetched>>>,
}

impl Cache {
    pub fn new(fetch: Secrets) -> Cache {
        Cache { fetch, known: Mutex::default() }
    }

    pub fn clear(&self) {
        self.known.lock().clear();
    }

    pub async fn get(&self, name: &str) -> Option<Arc<Secret>> {
        let fetched = {
            let mut known = self.known.lock();
            match known.get(name).filter(|it| it.get().is_none_or(|(stale, _)| Instant::now() < *stale)) {
                Some(fetched) => fetched.clone(),
                None => known.entry(name.into()).insert_entry(Arc::default()).get().clone(),
            }
        };
        let fetch = async || {
            let secret = (self.fetch)(name.into()).await;
            (Instant::now() + secret.as_ref().map_or(RETRY, |it| it.lifetime), secret.map(Arc::new))
        };
        fetched.get_or_init(fetch).await.1.clone()
    }
}

impl Secret {
    /// Does all that can be refused, before the decision is recorded. `None` for a request that goes
    /// without the secret: one to AWS that its client did not sign.
    pub(crate) async fn prepare(
        &self,
        room: &Room,
        host: &Host,
        request: &mut Request<Body>,
    ) -> Result<Option<Prepared<'_>>, Denial> {
        let step = match &self.credential {
            Credential::Headers(headers) => Some(Step::Set(headers)),
            Credential::Aws(key) => {
                Box::pin(sigv4::Plan::read(request, room)).await?.map(|plan| Step::Sign(key, plan))
            }
        };
        if matches!(&step, Some(Step::Sign(_, plan)) if plan.could_mint_keys() && !self.terms.names(host)) {
            return Err(Denial::SecretCouldMintKeys);
        }
        Ok(step.map(|step| Prepared { secret: self, step }))
    }
}

pub(crate) struct Prepared<'a> {
    secret: &'a Secret,
    step: Step<'a>,
}

enum Step<'a> {
    Set(&'a [(HeaderName, HeaderValue)]),
    Sign(&'a Credentials, sigv4::Plan),
}

impl Prepared<'_> {
    pub fn version(&self) -> u64 {
        self.secret.version
    }

    /// It replaces whatever the guest put in the same header.
    pub fn add_to(&self, request: &mut Request<Body>) -> io::Result<Option<Arc<Echoes>>> {
        // An echo could not be found in a compressed reply.
        if self.secret.echoes.is_some() {
            request.headers_mut().insert(ACCEPT_ENCODING, HeaderValue::from_static("identity"));
            request.headers_mut().remove(SEC_WEBSOCKET_EXTENSIONS);
            request.headers_mut().remove("grpc-accept-encoding");
        }
        match &self.step {
            Step::Set(headers) => {
                for (name, value) in *headers {
                    request.headers_mut().insert(name, value.clone());
                }
            }
            Step::Sign(key, plan) => {
                plan.sign(key, request).map_err(|_| io::Error::other("it could not be signed"))?
            }
        }
        Ok(self.secret.echoes.clone())
    }
}
