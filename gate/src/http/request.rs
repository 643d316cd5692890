//! One HTTP request: decided, paid for, recorded, given its secret and sent.

use super::{Body, Route, head, keeping, reply::Ending, unread::Lingering, whole, wire};
use crate::{
    Action, Refusal, Secret,
    audit::cut,
    buffer::MAX_HELD,
    connection::forward,
    defer::{not_yet, wait_of},
    destination::{Destination, Held, Use},
    limits::Count,
    model,
    secret::{Echoes, Prepared},
    shelf::Found,
};
use coppice_policy::{Deferral, Denial, Host, Http, Permit, is_model_call};
use coppice_proto::{Id, node::ModelCall};
use futures_util::{FutureExt, future::BoxFuture};
use http_body_util::BodyExt;
use hyper::{
    Request, Response, StatusCode,
    body::{Body as _, Incoming},
    header::{ACCEPT_ENCODING, CONNECTION, CONTENT_TYPE, HeaderValue},
    upgrade::OnUpgrade,
};
use hyper_util::rt::TokioIo;
use parking_lot::Mutex;
use serde_json::{Value, json};
use std::{convert::Infallible, io, sync::Arc};
use tokio::io::BufReader;

pub(crate) struct Opened {
    pub destination: Arc<Destination>,
    /// The TLS server name, or the destination if there was none.
    pub tls: Option<Host>,
    pub http2: bool,
    /// Only a guest's requests are deferred. The service's own have been, or cannot wait.
    pub is_guests: bool,
    /// Set if the connection was refused, and is open only to say why.
    pub refusal: Option<Refusal>,
    /// What the connection goes on as, once an upgrade has been accepted.
    pub tunnel: Mutex<Option<BoxFuture<'static, io::Result<()>>>>,
}

#[derive(Debug, thiserror::Error)]
pub enum Failure {
    #[error("{}", .0.objection)]
    Refused(Refusal),
    #[error("{cause}")]
    Upstream { decision: Id, host: Host, cause: io::Error },
}

impl From<Refusal> for Failure {
    fn from(refusal: Refusal) -> Failure {
        Failure::Refused(refusal)
    }
}

impl Failure {
    pub(super) fn into_response(self) -> Response<Body> {
        match self {
            Failure::Refused(refusal) => refused(&refusal),
            Failure::Upstream { decision, host, cause } => {
                let message = format!("The request was allowed, but {host} did not answer: {cause}");
                let error = json!({ "code": "upstream_failed", "message": message, "decision": &*decision });
                error_response(StatusCode::BAD_GATEWAY, &json!({ "error": error }))
            }
        }
    }
}

struct Decided {
    permit: Permit,
    held: Result<Held, Deferral>,
    named: Host,
    /// The most that it can use, if its budget counts that.
    model: Option<ModelCall>,
}

impl Opened {
    pub fn new(destination: Arc<Destination>, tls: Option<Host>, http2: bool) -> Opened {
        Opened { destination, tls, http2, is_guests: false, refusal: None, tunnel: None.into() }
    }

    /// The future is large, and is made in its box so that it is never copied.
    pub fn answer(
        self: Arc<Self>,
        request: Request<Incoming>,
    ) -> BoxFuture<'static, Result<Response<Body>, Infallible>> {
        let request = request.map(|body| match body.is_end_stream() {
            true => whole(""),
            false if self.http2 => Lingering(Some(body)).boxed_unsync(),
            false => body.boxed_unsync(),
        });
        if !self.destination.gate.has_tape() {
            return Box::pin(async move {
                Ok(self.pass_on(request).await.unwrap_or_else(Failure::into_response))
            });
        }
        Box::pin(async move {
            let answer = |request| self.pass_on(request).map(|it| it.unwrap_or_else(Failure::into_response));
            Ok(self.destination.gate.through_tape(self.destination.action("http"), request, answer).await)
        })
    }

    pub async fn pass_on(&self, mut request: Request<Body>) -> Result<Response<Body>, Failure> {
        let Destination { gate, host, port, .. } = &*self.destination;
        self.refusal.clone().map_or(Ok(()), Err)?;
        let mut action = self.destination.action("http");
        action.record.method = Some(cut(request.method().as_str()));
        action.record.path.get_or_insert_with(|| cut(request.uri().path()));
        let [intent, wait] = ["coppice-intent", "coppice-wait"].map(|name| {
            request.headers_mut().remove(name).map(|it| cut(&String::from_utf8_lossy(it.as_bytes())))
        });
        action.record.intent = intent.or(action.record.intent);
        let Some(slot) = gate.meters.take(Count::Requests) else { return Err(gate.shed(action).into()) };

        // After any upgrade but WebSocket, other requests could follow undecided. So it is offered to
        // the upstream only where the bare connection is allowed.
        let offer = wire::offered_upgrade(&request);
        let is_websocket = offer.is_some_and(|offer| offer.eq_ignore_ascii_case("websocket"));
        let bare = offer.filter(|_| !is_websocket && !self.destination.needs_inspection(None));
        let bare = bare.and_then(|_| self.destination.hold_bare(None, &mut action.clone()).ok());
        let upgrade = (is_websocket || bare.is_some()).then(|| hyper::upgrade::on(&mut request));
        if upgrade.is_some() {
            action.record.kind = "upgrade".into();
        }
        let Decided { permit, held, named, model } =
            match self.decide(&mut request, &mut action, upgrade.is_some()).await {
                Ok(decided) => decided,
                Err(denial) => return Err(gate.refuse(action, denial).await.into()),
            };
        let why = held.as_ref().err().copied();
        if self.is_guests
            && upgrade.is_none()
            && (why.is_some() || action.may_repeat(|| self.target(&request)))
        {
            let wait = wait_of(wait.and_then(|it| it.trim().parse().ok()));
            let postponed = self.postpone(&mut request, (&action, &permit, why), model.clone(), wait);
            if let Some(reply) = Box::pin(postponed).await? {
                return Ok(reply);
            }
        }

        let mut marks = permit.demands.marks.clone();
        marks.extend(bare.iter().flat_map(|it| it.0.demands.marks.clone()));
        let (method, path) = (request.method().as_str(), request.uri().path());
        let asks_a_model = permit.demands.meter
            && is_model_call(&Http { method, path, upgrade: upgrade.is_some(), overridden: false });
        let in_use =
            Arc::new((slot, held.map_err(not_yet)?, bare, asks_a_model.then(|| gate.conduct.wait())));
        let mut request =
            request.map(|body| if body.is_end_stream() { body } else { keeping(body, in_use.clone()) });
        let secret = self.secret_of(&permit, &named).await;
        let prepared = match &secret {
            Ok(Some(secret)) => secret.prepare(&gate.room, host, &mut request).await,
            Ok(None) => Ok(None),
            Err(denial) => Err(*denial),
        };
        let prepared = match prepared {
            Ok(prepared) => prepared,
            Err(denial) => return Err(gate.refuse(action, denial).await.into()),
        };
        let of_rule = permit.headers.as_ref().map(|rule| Vec::from_iter(rule.secrets()).join(" "));
        let name = permit.secret.clone().or(of_rule.filter(|it| !it.is_empty()));
        if let Some((name, version)) = name.zip(prepared.as_ref().map(Prepared::version)) {
            (action.record.secret, action.record.secret_version) = (Some(name), Some(version));
        }

        let model_input = model.as_ref().map(|it| it.input_tokens);
        let (cleared, charge) = gate.pay_and_clear(action, permit, marks, model).await?;
        let ending = Ending::new(gate.clone(), cleared.decision.clone(), charge, model_input);
        let route = Route { host: host.clone(), port: *port, tls: self.tls.clone(), http2: self.http2 };
        let found = match gate.keeping.as_ref().filter(|_| upgrade.is_none()) {
            Some(keeping) => Box::pin(keeping.find_download(&route, cleared.permit(), &mut request)).await,
            None => None,
        };
        let filling = match found {
            Some(Found::Hit(response)) => return Ok(ending.watch(response, in_use)),
            Some(Found::Miss(filling)) => Some(filling),
            None => None,
        };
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
                Some(echoes) => echoes.hide_in(response),
                None => response,
            })
        };
        let sent = match asks_a_model {
            true => Box::pin(futures_util::future::join(sent, gate.conduct.end_turn())).await.0,
            false => sent.await,
        };
        match sent {
            Ok(response) => Ok(match filling {
                Some(filling) => Box::pin(filling.fill(ending.watch(response, in_use))).await,
                None => ending.watch(response, in_use),
            }),
            Err(cause) => {
                ending.fail(&cause);
                Err(Failure::Upstream { decision: cleared.decision, host: host.clone(), cause })
            }
        }
    }

    /// Leaves the request as it is to be sent on.
    async fn decide(
        &self,
        request: &mut Request<Body>,
        action: &mut Action,
        upgrade: bool,
    ) -> Result<Decided, Denial> {
        let (asked, named) = head::read(request, &self.destination, self.tls.as_ref(), upgrade)?;
        let overridden = matches!(asked, Use::Request { overridden: true, .. });
        let (permit, held) = self.destination.decide(asked, action)?;
        wire::as_http1(request);
        wire::end_hop(request.headers_mut(), upgrade);
        let is_metered = permit.demands.meter && action.basis.charter.mandate.grant.budget.counts_models();
        let model =
            if is_metered { Box::pin(self.measure(request, upgrade, overridden)).await? } else { None };
        Ok(Decided { permit, held, named, model })
    }

    /// For a request to a model API. `None` if it uses nothing.
    async fn measure(
        &self,
        request: &mut Request<Body>,
        upgrade: bool,
        overridden: bool,
    ) -> Result<Option<ModelCall>, Denial> {
        let path = request.uri().path().to_owned();
        if !is_model_call(&Http { method: request.method().as_str(), path: &path, upgrade, overridden }) {
            let is_free = (request.method().is_safe() || model::is_free(&path)) && !upgrade && !overridden;
            return if is_free { Ok(None) } else { Err(Denial::CannotMeter) };
        }
        request.headers_mut().insert(ACCEPT_ENCODING, HeaderValue::from_static("identity"));
        let body = self.destination.gate.room.gather(request.body_mut(), MAX_HELD).await;
        body.and_then(|body| model::most_of(&path, &body)).map(Some).ok_or(Denial::CannotMeter)
    }

    async fn secret_of(&self, permit: &Permit, named: &Host) -> Result<Option<Arc<Secret>>, Denial> {
        Ok(match (&permit.secret, &permit.headers) {
            (Some(name), _) => Some(self.secret(name, named).await?),
            (None, Some(rule)) if self.tls.is_some() => {
                let mut secrets = Vec::new();
                for name in rule.secrets() {
                    secrets.push((name, self.secret(name, named).await?));
                }
                Some(Secret::of_rule(rule, &secrets).ok_or(Denial::SecretUnavailable)?.into())
            }
            _ => None,
        })
    }

    async fn secret(&self, name: &str, named: &Host) -> Result<Arc<Secret>, Denial> {
        let secret = self.destination.gate.secrets.get(name).await.ok_or(Denial::SecretUnavailable)?;
        secret.terms.check(&self.destination.host, named, self.tls.is_some()).map(|()| secret)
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

pub(crate) fn refused(refusal: &Refusal) -> Response<Body> {
    let is_busy = refusal.objection.denial == Denial::TooManyConnections;
    error_response(
        if is_busy { StatusCode::TOO_MANY_REQUESTS } else { StatusCode::FORBIDDEN },
        &refusal.json(),
    )
}

fn error_response(status: StatusCode, body: &Value) -> Response<Body> {
    let mut response = Response::new(whole(format!("{body}\n")));
    *response.status_mut() = status;
    for (name, value) in [(CONTENT_TYPE, "application/json"), (CONNECTION, "close")] {
        response.headers_mut().insert(name, HeaderValue::from_static(value));
    }
    response
}
