//! HTTP on an opened connection: one decision for each request.

mod head;
mod pool;
pub mod wire;

pub(crate) use pool::{Pool, Route};

use crate::{
    Duplex, Gate, Secret,
    audit::{Action, Kind},
    connection::forward,
    destination::{Destination, Held, Use},
    limits::Count,
    record::Refusal,
    secret::{Echoes, Prepared},
};
use bytes::Bytes;
use coppice_policy::{Denial, Host, Permit};
use coppice_proto::Id;
use futures_util::{FutureExt, future::BoxFuture};
use http_body_util::{BodyExt, Full, combinators::UnsyncBoxBody};
use hyper::{
    Request, Response, StatusCode,
    body::{Body as _, Incoming},
    header::{CONNECTION, CONTENT_TYPE, HeaderValue},
    server::conn::{http1, http2},
    upgrade::OnUpgrade,
};
use hyper_util::rt::TokioIo;
use parking_lot::Mutex;
use std::{convert::Infallible, io, sync::Arc};
use tokio::io::BufReader;
use tokio_util::sync::CancellationToken;

/// Bounds a message's head, and what each side of a stream buffers.
const BUFFER: usize = 128 << 10;
const STREAMS: u32 = 100;
const STREAM_WINDOW: u32 = 512 << 10;

pub(crate) type Body = UnsyncBoxBody<Bytes, hyper::Error>;

pub(crate) fn whole(bytes: impl Into<Bytes>) -> Body {
    Full::new(bytes.into()).map_err(|never| match never {}).boxed_unsync()
}

/// A body that keeps `kept` for as long as it lasts.
fn keeping(
    body: impl hyper::body::Body<Data = Bytes, Error = hyper::Error> + Send + 'static,
    kept: impl Send + 'static,
) -> Body {
    body.map_err(move |error| {
        let _ = &kept;
        error
    })
    .boxed_unsync()
}

struct Opened {
    destination: Arc<Destination>,
    /// The TLS server name, or the destination if there was none.
    tls: Option<Host>,
    http2: bool,
    /// Set if the connection was refused, and is open only to say why.
    refusal: Option<Refusal>,
    /// What the connection goes on as, once an upgrade has been accepted.
    tunnel: Mutex<Option<BoxFuture<'static, io::Result<()>>>>,
}

/// Runs the tasks of one connection, until its token is cancelled.
#[derive(Clone, Default)]
struct Tasks(CancellationToken);

impl<F: Future<Output: Send> + Send + 'static> hyper::rt::Executor<F> for Tasks {
    fn execute(&self, task: F) {
        tokio::spawn(self.0.clone().run_until_cancelled_owned(task));
    }
}

pub(crate) async fn serve(
    destination: &Arc<Destination>,
    stream: Box<dyn Duplex>,
    tls: Option<Host>,
    http2: bool,
    refusal: Option<Refusal>,
) -> io::Result<()> {
    let opened =
        Arc::new(Opened { destination: destination.clone(), tls, http2, refusal, tunnel: None.into() });
    let service = hyper::service::service_fn(|request| {
        let opened = opened.clone();
        async move { Ok::<_, Infallible>(opened.answer(request).await.unwrap_or_else(|it| refused(&it))) }
            .boxed()
    });
    if http2 {
        let tasks = Tasks::default();
        let _ending = tasks.0.clone().drop_guard();
        let mut server = http2::Builder::new(tasks);
        server.max_concurrent_streams(STREAMS).max_header_list_size(BUFFER as u32).max_send_buf_size(BUFFER);
        server.initial_stream_window_size(STREAM_WINDOW).initial_connection_window_size(2 * STREAM_WINDOW);
        let serving =
            Box::pin(server.auto_date_header(false).serve_connection(TokioIo::new(stream), service));
        return serving.await.map_err(io::Error::other);
    }
    let mut server = http1::Builder::new();
    server.max_buf_size(BUFFER).preserve_header_case(true).auto_date_header(false).writev(false);
    server.serve_connection(TokioIo::new(stream), service).with_upgrades().await.map_err(io::Error::other)?;
    let tunnel = opened.tunnel.lock().take();
    if let Some(tunnel) = tunnel { tunnel.await } else { Ok(()) }
}

impl Opened {
    async fn answer(&self, mut request: Request<Incoming>) -> Result<Response<Body>, Refusal> {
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

        let (name, effect) = (permit.secret.clone(), permit.effect);
        let added = name.as_deref().zip(prepared.as_ref().map(Prepared::version));
        let cleared = gate.clear(action, permit, effect, added).await?;
        let mut outcome = Outcome { gate, decision: &cleared.decision, text: None };
        let route = Route { host: host.clone(), port: *port, tls: self.tls.clone(), http2: self.http2 };
        let sent = async {
            let echoes = prepared.as_ref().map(|prepared| prepared.add_to(&mut request)).transpose()?;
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
        let Some(name) = &permit.secret else { return Ok((permit, held, None)) };
        let secret = self.destination.gate.secrets.get(name).await.ok_or(Denial::SecretUnavailable)?;
        secret.terms.check(&self.destination.host, &named, self.tls.is_some())?;
        Ok((permit, held, Some(secret)))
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
