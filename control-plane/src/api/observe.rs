//! A span and two metrics for each request.

use axum::{
    extract::{MatchedPath, Request},
    middleware::Next,
    response::Response,
};
use coppice_proto::Code;
use coppice_telemetry::{Counter, Histogram, server_span};
use std::time::Instant;
use tracing::Instrument;

static REQUESTS: Counter = Counter::new("coppice_api_requests_total", "Requests by route and HTTP status");
static DURATION: Histogram =
    Histogram::new("coppice_api_request_duration_seconds", "The time to the head of the reply");

pub async fn api(request: Request, next: Next) -> Response {
    let route = match request.extensions().get::<MatchedPath>().map(MatchedPath::as_str) {
        Some(path) if path.starts_with("/coppice.v1.") => request.uri().path().into(),
        Some(path) => format!("{} {path}", request.method()),
        None => "other".into(),
    };
    observe(route, request, |request| next.run(request)).await
}

pub async fn observe<F: Future<Output = Response>>(
    route: String,
    request: Request,
    answer: impl FnOnce(Request) -> F,
) -> Response {
    let (started, span) = (Instant::now(), server_span(&route, request.headers()));
    let response = answer(request).instrument(span).await;
    let header = |name| response.headers().get(name).and_then(|it| it.to_str().ok());
    let status = header("coppice-error-code")
        .and_then(Code::named)
        .map_or(response.status().as_u16(), Code::http_status);
    // Anyone can make up a method or an RPC, and must not make a series of each.
    let route = if status == 405 || header("grpc-status") == Some("12") { "other" } else { &route };
    REQUESTS.add(&[("route", route), ("status", &status.to_string())]);
    DURATION.record(started.elapsed().as_secs_f64(), &[("route", route)]);
    response
}
