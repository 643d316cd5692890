//! Requests of the service's own, to URLs that a tenant chose. They are checked and recorded as a guest's are.

use crate::{
    Charter, Failure, Gate, Node, Refusal,
    destination::Destination,
    http::{Body, Opened, Route, whole},
};
use bytes::Bytes;
use coppice_policy::{Denial, Grant, Host};
use coppice_proto::Id;
use http_body_util::{BodyExt, Limited};
use hyper::{Request, Response, Uri, Version};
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
    /// Whether its path can be a credential, and so is not recorded.
    pub hides_path: bool,
}

fn late() -> String {
    format!("no answer in {} s", PATIENCE.as_secs())
}

impl Node {
    /// For a small reply over HTTPS.
    pub async fn fetch(
        self: &Arc<Self>,
        errand: Errand<'_>,
        request: Request<Bytes>,
    ) -> Result<Response<Bytes>, FetchError> {
        let (head, body) = self.open(errand, request).await?.into_parts();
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
        request: Request<Bytes>,
    ) -> Result<Response<Body>, FetchError> {
        let route = route_of(request.uri())
            .filter(|it| it.tls.is_some() || errand.allow_plaintext)
            .ok_or(FetchError::Url)?;
        let entry = route.host.with_port(route.port).parse().map_err(|_| FetchError::Url)?;
        let charter =
            Charter::new(errand.team, errand.build, Grant { allow: vec![entry], ..Grant::default() });
        let gate = Gate::new(self.clone(), charter, Box::new(|_| Box::pin(async { None }))).unpoliced();
        gate.note(|it| {
            (it.secret, it.secret_version) =
                errand.secret.map(|(name, version)| (name.into(), version)).unzip();
            it.path = errand.hides_path.then(String::new);
        });
        match timeout(PATIENCE, Arc::new(gate).send(route, request))
            .await
            .map_err(|_| FetchError::Failed(late()))?
        {
            Ok(response) => Ok(response),
            Err(Failure::Refused(refusal)) => Err(refusal.objection.denial.into()),
            Err(failure) => Err(FetchError::Failed(failure.to_string())),
        }
    }
}

/// `None` unless it is an `http://` or `https://` URL with no login.
pub fn route_of(uri: &Uri) -> Option<Route> {
    let (tls, default_port) = match uri.scheme_str()? {
        "https" => (true, 443),
        "http" => (false, 80),
        _ => return None,
    };
    let host: Host = uri.authority().filter(|it| !it.as_str().contains('@'))?.host().parse().ok()?;
    Some(Route {
        tls: tls.then(|| host.clone()),
        host,
        port: uri.port_u16().unwrap_or(default_port),
        http2: false,
    })
}

impl Gate {
    /// Takes the path of a guest's request. Returns at the reply's head, or once the request is no longer allowed.
    pub async fn send(
        self: &Arc<Self>,
        route: Route,
        mut request: Request<Bytes>,
    ) -> Result<Response<Body>, Failure> {
        let addresses = self.addresses_of(&route.host).await?;
        let destination = Destination::new(self.clone(), route.host, route.port, None, addresses);
        let opened = Opened::new(destination.clone(), route.tls, route.http2);
        *request.version_mut() = Version::HTTP_11;
        tokio::select! {
            biased;
            // First, so that a request which is denied has its own record.
            sent = Box::pin(opened.pass_on(request.map(whole))) => sent,
            denial = destination.revoked() => Err(Refusal::cut_off(Id::random("d"), denial).into()),
        }
    }
}
