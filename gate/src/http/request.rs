//! One HTTP request: decided, recorded, given its secret and sent.

use super::{Body, Route, head, keeping, whole, wire};
use crate::{
    Gate, Secret,
    audit::{Action, Kind},
    connection::forward,
    destination::{Destination, Held, Use},
    limits::Count,
    record::Refusal,
    secret::{Echoes, Prepared},
};
use coppice_policy::{Denial, Host, Permit};
use coppice_proto::Id;
use futures_util::{FutureExt, future::BoxFuture};
use hyper::{
    Request, Response, StatusCode,
    body::{Body as _, Incoming},
    header::{CONNECTION, CONTENT_TYPE, HeaderValue},
    upgrade::OnUpgrade,
};
use hyper_util::rt::TokioIo;
use parking_lot::Mutex;
use std::{io, sync::Arc};
use tokio::io::BufReader;

pub struct Opened {
    pub destination: Arc<Destination>,
    /// The TLS server name, or the destination if there was none.
    pub tls: Option<Host>,
    pub http2: bool,
    /// Set if the connection was refused, and is open only to say why.
    pub refusal: Option<Refusal>,
    /// What the connection goes on as, once an upgrade has been accepted.
    pub tunnel: Mutex<Option<BoxFuture<'static, io::Result<()>>>>,
}

impl Opened {
    pub async fn answer(self: Arc<Self>, request: Request<Incoming>) -> Response<Body> {
        self.pass_on(request).await.unwrap_or_else(|refusal| refused(&refusal))
    }

    async fn pass_on(&self, mut request: Request<Incoming>) -> Result<Response<Body>, Refusal> {
        let Destination { gate, host, port, .. } = &*self.destination;
        self.refusal.clone().map_or(Ok(()), Err)?;
        let mut action =
            Action::http(&host.to_string(), *port, request.method().as_str(), request.uri().path());
        let Some(slot) = gate.meters.take(Count::Requests) else { return Err(gate.shed(action)) };

        // After any upgrade but WebSocket, other requests could follow undecided. So it is offered to
        // the upstream only where the bare connection is allowed.
        let offer = wire::offered_upgrade(&request);
        let bare = offer.and_then(|_| self.destination.hold(Use::Bare(None)).ok());
        let is_websocket = offer.is_some_and(|offer| offer.eq_ignore_ascii_case("websocket"));
        let bare = bare.filter(|_| !is_websocket && !self.destination.needs_inspection(None));
        let upgrade = (is_websocket || bare.is_some()).then(|| hyper::upgrade::on(&mut request));
        if upgrade.is_some() {
            action.kind = Kind::Upgrade;
        }
        let (permit, held, secret) = match self.decide(&mut request, upgrade.is_some()).await {
            Ok(allowed) => allowed,
            Err(denial) => return Err(gate.refuse(action, denial).await),
        };
        let in_use = Arc::new((slot, held, bare));
        wire::as_http1(&mut request);
        wire::end_hop(request.headers_mut(), upgrade.is_some());
        let mut request =
            request.map(|body| if body.is_end_stream() { whole("") } else { keeping(body, in_use.clone()) });
        let prepared = match &secret {
            Some(secret) => match gate.secrets.prepare(secret, host, &mut request).await {
                Ok(prepared) => prepared,
                Err(denial) => return Err(gate.refuse(action, denial).await),
            },
            None => None,
        };

        let of_rule = permit.headers.as_ref().map(|rule| Vec::from_iter(rule.secrets()).join(" "));
        let (name, effect) = (permit.secret.clone().or(of_rule.filter(|it| !it.is_empty())), permit.effect);
        let added = name.as_deref().zip(prepared.as_ref().map(Prepared::version));
        let cleared = gate.clear(action, permit, effect, added).await?;
        let mut outcome = Outcome { gate, decision: &cleared.decision, text: None };
        let route = Route { host: host.clone(), port: *port, tls: self.tls.clone(), http2: self.http2 };
        let sent = async {
            let echoes =
                prepared.as_ref().map(|prepared| prepared.add_to(&mut request)).transpose()?.flatten();
            let mut response = gate.pool.send(&gate.node.upstream, &cleared, route, request).await?;
            if wire::pass_back(&mut response) {
                let guest = upgrade.ok_or_else(|| io::Error::other("it switched protocols unasked"))?;
                let (upstream, echoes, in_use) =
                    (hyper::upgrade::on(&mut response), echoes.clone(), in_use.clone());
                *self.tunnel.lock() = Some(tunnel(guest, upstream, echoes).inspect(|_| drop(in_use)).boxed());
            }
            io::Result::Ok(match echoes {
                Some(echoes) => echoes.hide_in(response).map(|body| keeping(body, in_use)),
                None => response.map(|body| keeping(body, in_use)),
            })
        };
        let sent = sent.await;
        outcome.text =
            Some(sent.as_ref().map_or_else(io::Error::to_string, |it| it.status().as_str().into()));
        Ok(sent.unwrap_or_else(|error| {
            let message = format!("The request was allowed, but {host} did not answer: {error}");
            error_response(StatusCode::BAD_GATEWAY, "upstream_failed", &message, &cleared.decision)
        }))
    }

    async fn decide(
        &self,
        request: &mut Request<Incoming>,
        upgrade: bool,
    ) -> Result<(Permit, Held, Option<Arc<Secret>>), Denial> {
        let (asked, named) = head::read(request, &self.destination, self.tls.as_ref(), upgrade)?;
        let (permit, held) = self.destination.hold(asked)?;
        let secret = match (&permit.secret, &permit.headers) {
            (Some(name), _) => Some(self.secret(name, &named).await?),
            (None, Some(rule)) if self.tls.is_some() => {
                let mut secrets = Vec::new();
                for name in rule.secrets() {
                    secrets.push((name, self.secret(name, &named).await?));
                }
                Some(Secret::of_rule(rule, &secrets).ok_or(Denial::SecretUnavailable)?.into())
            }
            _ => None,
        };
        Ok((permit, held, secret))
    }

    async fn secret(&self, name: &str, named: &Host) -> Result<Arc<Secret>, Denial> {
        let secret = self.destination.gate.secrets.get(name).await.ok_or(Denial::SecretUnavailable)?;
        secret.terms.check(&self.destination.host, named, self.tls.is_some()).map(|()| secret)
    }
}

/// Records what came of a request, also if the guest leaves first.
struct Outcome<'a> {
    gate: &'a Gate,
    decision: &'a Id,
    text: Option<String>,
}

impl Drop for Outcome<'_> {
    fn drop(&mut self) {
        self.gate.node.spool.outcome(self.decision, self.text.as_deref().unwrap_or("abandoned"));
    }
}

async fn tunnel(guest: OnUpgrade, upstream: OnUpgrade, echoes: Option<Arc<Echoes>>) -> io::Result<()> {
    let (guest, upstream) = tokio::try_join!(guest, upstream).map_err(io::Error::other)?;
    let [(from_guest, to_guest), (from_upstream, to_upstream)] =
        [guest, upstream].map(|it| tokio::io::split(TokioIo::new(it)));
    let inward = async {
        match echoes {
            Some(echoes) => forward(Box::pin(echoes.hide_from(from_upstream)), to_guest).await,
            None => forward(BufReader::new(from_upstream), to_guest).await,
        }
    };
    tokio::try_join!(forward(BufReader::new(from_guest), to_upstream), inward).map(drop)
}

fn refused(Refusal { decision, denial }: &Refusal) -> Response<Body> {
    let status = if *denial == Denial::TooManyConnections {
        StatusCode::TOO_MANY_REQUESTS
    } else {
        StatusCode::FORBIDDEN
    };
    error_response(status, denial.code(), &denial.to_string(), decision)
}

fn error_response(status: StatusCode, code: &str, message: &str, decision: &str) -> Response<Body> {
    let body = serde_json::json!({ "error": { "code": code, "message": message, "decision": decision } });
    let mut response = Response::new(whole(format!("{body}\n")));
    *response.status_mut() = status;
    for (name, value) in [(CONTENT_TYPE, "application/json"), (CONNECTION, "close")] {
        response.headers_mut().insert(name, HeaderValue::from_static(value));
    }
    response
}
