//! A span and two metrics for each request, and a record of each that changes something.

use crate::service::ApiCall;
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
    let (method, path) = (request.method().clone(), request.uri().path().to_owned());
    let (verb, pattern) = match path.strip_prefix("/coppice.v1.Coppice/") {
        Some(name) => (name, ""),
        None => (method.as_str(), route.split_once(' ').map_or("", |it| it.1)),
    };
    let answer = observe(route.clone(), request, |request| next.run(request));
    if method.is_safe() || is_unrecorded(verb, pattern) {
        return answer.await;
    }
    let (response, watch) = ApiCall::watch(verb, pattern, answer).await;
    watch.end(status_of(&response), if pattern.is_empty() { "" } else { &path });
    response
}

/// These change nothing, or have a record of another kind.
fn is_unrecorded(verb: &str, pattern: &str) -> bool {
    let rpcs =
        ["Get", "List", "Read", "Check", "Test", "Explain", "Verify", "Export", "Diff", "CallTool", "Resize"];
    rpcs.iter().any(|start| verb.starts_with(start))
        || ["/check", "/test", "/verify", "/diff", "/call", "/resize", "/mcp"]
            .iter()
            .any(|end| pattern.ends_with(end))
}

fn status_of(response: &Response) -> u16 {
    let code =
        response.headers().get(coppice_proto::CODE_KEY).and_then(|it| it.to_str().ok()).and_then(Code::named);
    code.map_or(response.status().as_u16(), Code::http_status)
}

pub async fn observe<F: Future<Output = Response>>(
    route: String,
    request: Request,
    answer: impl FnOnce(Request) -> F,
) -> Response {
    let (started, span) = (Instant::now(), server_span(&route, request.headers()));
    let response = answer(request).instrument(span).await;
    let header = |name| response.headers().get(name).and_then(|it| it.to_str().ok());
    let status = status_of(&response);
    // Anyone can make up a method or an RPC, and must not make a series of each.
    let route = if status == 405 || header("grpc-status") == Some("12") { "other" } else { &route };
    REQUESTS.add(&[("route", route), ("status", &status.to_string())]);
    DURATION.record(started.elapsed().as_secs_f64(), &[("route", route)]);
    response
}
