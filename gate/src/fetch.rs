//! Requests of the service's own, to URLs that a tenant chose. They are checked and recorded as a guest's are.

use crate::{
    Gate, Node,
    audit::Action,
    destination::{Destination, Use},
    http::{Route, whole, wire},
};
use bytes::Bytes;
use coppice_policy::{Denial, Grant, Host};
use http_body_util::{BodyExt, Limited};
use hyper::{Request, Response, Version};
use std::{sync::Arc, time::Duration};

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

impl Node {
    /// It follows no redirect.
    pub async fn fetch(
        self: &Arc<Self>,
        team: &str,
        request: Request<Bytes>,
    ) -> Result<Response<Bytes>, FetchError> {
        let fetched = tokio::time::timeout(PATIENCE, self.fetch_patiently(team, request)).await;
        fetched.map_err(|_| FetchError::Failed(format!("no answer in {} s", PATIENCE.as_secs())))?
    }

    async fn fetch_patiently(
        self: &Arc<Self>,
        team: &str,
        mut request: Request<Bytes>,
    ) -> Result<Response<Bytes>, FetchError> {
        let (method, uri) = (request.method().clone(), request.uri().clone());
        let authority =
            uri.authority().filter(|it| uri.scheme_str() == Some("https") && !it.as_str().contains('@'));
        let host: Host = authority.and_then(|it| it.host().parse().ok()).ok_or(FetchError::Url)?;
        let port = uri.port_u16().unwrap_or(443);
        let grant = Grant {
            allow: vec![host.with_port(port).parse().map_err(|_| FetchError::Url)?],
            ..Grant::default()
        };
        let no_secrets = Box::new(|_| Box::pin(async { None }) as _);
        let gate = Arc::new(Gate::new(self.clone(), team.into(), String::new(), grant, no_secrets));

        let addresses = gate.addresses_of(&host).await.map_err(|refusal| refusal.denial)?;
        let action = Action::http(&host.to_string(), port, method.as_str(), uri.path());
        let asked = Use::Request { named: host.clone(), method, uri, upgrade: false, overridden: false };
        let permit = match Destination::new(gate.clone(), host.clone(), port, addresses).hold(asked) {
            Ok((permit, _)) => permit,
            Err(denial) => return Err(gate.refuse(action, denial).await.denial.into()),
        };
        let effect = permit.effect;
        let cleared = gate.clear(action, permit, effect, None).await.map_err(|refusal| refusal.denial)?;

        *request.version_mut() = Version::HTTP_11;
        wire::as_http1(&mut request);
        let route = Route { tls: Some(host.clone()), host, port, http2: false };
        let sent = gate.pool.send(&self.upstream, &cleared, route, request.map(whole)).await;
        let outcome = sent.as_ref().map_or_else(ToString::to_string, |it| it.status().as_str().into());
        self.spool.outcome(&cleared.decision, &outcome);
        let (head, body) = sent.map_err(|_| FetchError::Failed(outcome))?.into_parts();
        let body = Limited::new(body, MAX_REPLY)
            .collect()
            .await
            .map_err(|error| FetchError::Failed(error.to_string()))?;
        Ok(Response::from_parts(head, body.to_bytes()))
    }
}
