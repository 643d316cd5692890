//! Requests of the service's own, to URLs that a tenant chose. They are checked and recorded as a guest's are.

use crate::{
    Gate, Node,
    audit::Action,
    destination::{Destination, Use},
    http::{Body, Route, whole, wire},
};
use bytes::Bytes;
use coppice_policy::{Denial, Grant, Host};
use http_body_util::{BodyExt, Limited};
use hyper::{Request, Response, Version};
use std::{sync::Arc, time::Duration};
use tokio::time::timeout;

const MAX_REPLY: usize = 1 << 20;
const PATIENCE: Duration = Duration::from_secs(30);

#[derive(Debug, thiserror::Error)]
pub enum FetchError {
    #[error("it is not an https:// URL")]
    Url,
    #[error(transparent)]
    Denied(#[from] Denial),
    #[error("{0}")]
    Failed(String),
}

/// Whom a request is recorded for.
#[derive(Clone, Copy, Default)]
pub struct Errand<'a> {
    pub team: &'a str,
    /// It stands where a sandbox's id would.
    pub build: &'a str,
    /// The name and version of a secret that the request carries.
    pub secret: Option<(&'a str, u64)>,
    /// Whether the URL may be `http://`.
    pub allow_plaintext: bool,
}

fn late() -> String {
    format!("no answer in {} s", PATIENCE.as_secs())
}

impl Node {
    /// For a small reply over HTTPS.
    pub async fn fetch(
        self: &Arc<Self>,
        team: &str,
        request: Request<Bytes>,
    ) -> Result<Response<Bytes>, FetchError> {
        let (head, body) = self.open(Errand { team, ..Errand::default() }, request).await?.into_parts();
        let body = timeout(PATIENCE, Limited::new(body, MAX_REPLY).collect())
            .await
            .map_err(|_| FetchError::Failed(late()))?;
        Ok(Response::from_parts(
            head,
            body.map_err(|error| FetchError::Failed(error.to_string()))?.to_bytes(),
        ))
    }

    /// Returns at the reply's head. It follows no redirect.
    pub async fn open(
        self: &Arc<Self>,
        errand: Errand<'_>,
        mut request: Request<Bytes>,
    ) -> Result<Response<Body>, FetchError> {
        let (method, uri) = (request.method().clone(), request.uri().clone());
        let (tls, default_port) = match uri.scheme_str() {
            Some("https") => (true, 443),
            Some("http") if errand.allow_plaintext => (false, 80),
            _ => return Err(FetchError::Url),
        };
        let authority = uri.authority().filter(|it| !it.as_str().contains('@'));
        let host: Host = authority.and_then(|it| it.host().parse().ok()).ok_or(FetchError::Url)?;
        let port = uri.port_u16().unwrap_or(default_port);
        let grant = Grant {
            allow: vec![host.with_port(port).parse().map_err(|_| FetchError::Url)?],
            ..Grant::default()
        };
        let no_secrets = Box::new(|_| Box::pin(async { None }) as _);
        let gate =
            Arc::new(Gate::new(self.clone(), errand.team.into(), errand.build.into(), grant, no_secrets));

        let addresses =
            timeout(PATIENCE, gate.addresses_of(&host)).await.map_err(|_| FetchError::Failed(late()))?;
        let addresses = addresses.map_err(|refusal| refusal.denial)?;
        let action = Action::http(&host.to_string(), port, method.as_str(), uri.path());
        let asked = Use::Request { named: host.clone(), method, uri, upgrade: false, overridden: false };
        let permit = match Destination::new(gate.clone(), host.clone(), port, addresses).hold(asked) {
            Ok((permit, _)) => permit,
            Err(denial) => return Err(gate.refuse(action, denial).await.denial.into()),
        };
        let effect = permit.effect;
        let cleared =
            gate.clear(action, permit, effect, errand.secret).await.map_err(|refusal| refusal.denial)?;

        *request.version_mut() = Version::HTTP_11;
        wire::as_http1(&mut request);
        let route = Route { tls: tls.then(|| host.clone()), host, port, http2: false };
        let sent =
            timeout(PATIENCE, gate.pool.send(&self.upstream, &cleared, route, request.map(whole))).await;
        let sent = sent.map_or_else(|_| Err(late()), |sent| sent.map_err(|error| error.to_string()));
        self.spool.outcome(
            &cleared.decision,
            &sent.as_ref().map_or_else(String::clone, |it| it.status().as_str().into()),
        );
        sent.map_err(FetchError::Failed)
    }
}
