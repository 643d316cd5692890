//! HTTP/1.1 on an opened connection: one decision for each request.

use crate::{
    Cleared, Gate, Refusal, Secret,
    audit::Action,
    connection::{Destination, Duplex},
};
use bytes::Bytes;
use coppice_policy::{Denial, Host, Http, Permit};
use http_body_util::{BodyExt, Full, combinators::UnsyncBoxBody};
use hyper::{
    Method, Request, Response, StatusCode, Uri,
    body::Incoming,
    client::conn::http1::SendRequest,
    header::{CONNECTION, CONTENT_TYPE, HOST, UPGRADE},
    http::uri::Authority,
};
use hyper_util::rt::TokioIo;
use std::{convert::Infallible, io, net::SocketAddr, sync::Arc, time::SystemTime};
use tokio::sync::Mutex;

/// Bounds a request's head, and what each side buffers.
const BUFFER: usize = 128 << 10;

pub(crate) type Body = UnsyncBoxBody<Bytes, hyper::Error>;

struct Exchange {
    gate: Arc<Gate>,
    destination: Destination,
    tls: bool,
    /// Set if the connection was refused, and is open only to say why.
    refusal: Option<Refusal>,
    /// Kept for the next request, if that is permitted for the same addresses.
    upstream: Mutex<Option<(Vec<SocketAddr>, SendRequest<Incoming>)>>,
}

pub(crate) async fn serve(
    gate: Arc<Gate>,
    destination: Destination,
    stream: Box<dyn Duplex>,
    tls: bool,
    refusal: Option<Refusal>,
) -> io::Result<()> {
    let exchange = Arc::new(Exchange { gate, destination, tls, refusal, upstream: Mutex::default() });
    let service = hyper::service::service_fn(|request| {
        let exchange = exchange.clone();
        async move { Ok::<_, Infallible>(exchange.answer(request).await) }
    });
    let mut server = hyper::server::conn::http1::Builder::new();
    server.max_buf_size(BUFFER).preserve_header_case(true).auto_date_header(false);
    server.serve_connection(TokioIo::new(stream), service).await.map_err(io::Error::other)
}

impl Exchange {
    async fn answer(&self, mut request: Request<Incoming>) -> Response<Body> {
        if let Some(refusal) = &self.refusal {
            return refused(refusal);
        }
        let (host, port) = (self.destination.host.to_string(), self.destination.port);
        let action = Action::http(&host, port, request.method().as_str(), request.uri().path());
        let (verdict, secret) = match self.decide(&request).await {
            Ok((permit, secret)) => (Ok(permit), secret),
            Err(denial) => (Err(denial), None),
        };
        let cleared = match self.gate.record(action, verdict).await {
            Ok(cleared) => cleared,
            Err(refusal) => return refused(&refusal),
        };

        // After an upgrade no request could be decided, so the upstream is never offered one.
        request.headers_mut().remove(UPGRADE);
        *request.uri_mut() = request.uri().path_and_query().cloned().map(Uri::from).unwrap_or_default();
        let mask = secret.map(|secret| secret.add_to(request.headers_mut()));
        let sent = self.send(&cleared, request).await;
        let outcome =
            sent.as_ref().map_or_else(io::Error::to_string, |response| response.status().as_str().into());
        self.gate.node.spool.outcome(&cleared.decision, &outcome);
        match (sent, mask) {
            (Ok(response), Some(mask)) => mask.hide_in(response),
            (Ok(response), None) => response.map(BodyExt::boxed_unsync),
            (Err(error), _) => {
                let message = format!("The request was allowed, but {host} did not answer: {error}");
                error_response(StatusCode::BAD_GATEWAY, "upstream_failed", &message, &cleared.decision)
            }
        }
    }

    async fn decide(&self, request: &Request<Incoming>) -> Result<(Permit, Option<Secret>), Denial> {
        let (method, path) = (request.method(), request.uri().path());
        let hosts: Vec<_> = request.headers().get_all(HOST).iter().collect();
        let [host] = hosts[..] else { return Err(Denial::Malformed) };
        let host = Authority::try_from(host.as_bytes()).map_err(|_| Denial::Malformed)?;
        if method == Method::CONNECT || host.as_str().contains('@') {
            return Err(Denial::Malformed);
        }
        if ![host.host()].into_iter().chain(request.uri().host()).all(|name| self.destination.goes_by(name)) {
            return Err(Denial::HostMismatch);
        }
        let http = Some(Http { method: method.as_str(), path, tls: self.tls });
        let named = host.host().parse::<Host>().map_err(|_| Denial::Malformed)?;
        let asked = coppice_policy::Request { http, alias: Some(&named), ..self.destination.request() };
        let permit = self.gate.grant.decide(&self.gate.node.network, &asked, SystemTime::now())?;
        let Some(name) = permit.secret.clone() else { return Ok((permit, None)) };

        let secret = (self.gate.secrets)(name).await.ok_or(Denial::SecretUnavailable)?;
        // The Host header counts too, since one address can serve many sites.
        if !secret.is_for(&self.destination.host) || !secret.is_for(&named) {
            return Err(Denial::SecretHostMismatch);
        }
        Ok((permit, Some(secret)))
    }

    async fn send(
        &self,
        cleared: &Cleared,
        mut request: Request<Incoming>,
    ) -> io::Result<Response<Incoming>> {
        let mut upstream = self.upstream.lock().await;
        if let Some((_, sender)) =
            upstream.as_mut().filter(|(addresses, _)| addresses == cleared.permit.addresses())
            && sender.ready().await.is_ok()
        {
            // Only a request that never left is sent again.
            request = match sender.try_send_request(request).await {
                Ok(response) => return Ok(response),
                Err(mut error) => error.take_message().ok_or_else(|| io::Error::other(error.into_error()))?,
            };
        }
        let dialler = &self.gate.node.upstream;
        let stream: Box<dyn Duplex> = if self.tls {
            Box::new(dialler.dial_tls(cleared, &self.destination.host).await?)
        } else {
            Box::new(dialler.dial(cleared).await?)
        };
        let mut client = hyper::client::conn::http1::Builder::new();
        client.max_buf_size(BUFFER).preserve_header_case(true);
        let (sender, connection) = client.handshake(TokioIo::new(stream)).await.map_err(io::Error::other)?;
        tokio::spawn(connection);
        let (_, sender) = upstream.insert((cleared.permit.addresses().into(), sender));
        sender.send_request(request).await.map_err(io::Error::other)
    }
}

fn refused(refusal: &Refusal) -> Response<Body> {
    error_response(
        StatusCode::FORBIDDEN,
        refusal.denial.code(),
        &refusal.denial.to_string(),
        &refusal.decision,
    )
}

fn error_response(status: StatusCode, code: &str, message: &str, decision: &str) -> Response<Body> {
    let body = serde_json::json!({ "error": { "code": code, "message": message, "decision": decision } });
    let mut response =
        Response::new(Full::from(format!("{body}\n")).map_err(|never| match never {}).boxed_unsync());
    *response.status_mut() = status;
    for (name, value) in [(CONTENT_TYPE, "application/json"), (CONNECTION, "close")] {
        response.headers_mut().insert(name, hyper::header::HeaderValue::from_static(value));
    }
    response
}
