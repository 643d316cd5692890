//! The E2B face: its REST API at the root of the API's port, and what its daemon `envd` would answer.

mod address;
mod builds;
mod envd;
mod listing;
mod network;
mod observe;
mod sandboxes;
mod secrets;
mod snapshots;
mod templates;
mod wire;

pub use address::{Address, TRAFFIC_TOKEN};

use crate::Service;
use axum::{
    Router,
    http::HeaderMap,
    response::{IntoResponse, Response},
    routing::{any, get, post, put},
};
use coppice_proto::Code;
use std::sync::Arc;
use wire::{Failure, unsupported};

pub fn router(service: Arc<Service>) -> Router {
    let no_volumes = any(async || {
        unsupported("E2B's volume API", "make a volume with `coppice volume create`, and mount it by name")
    });
    Router::new()
        .route("/health", get(async || "ok\n"))
        .route("/sandboxes", post(sandboxes::create::<15>).get(listing::list_running))
        .route("/v2/sandboxes", post(sandboxes::create::<300>).get(listing::list))
        .route("/sandboxes/{id}", get(sandboxes::show).delete(sandboxes::kill))
        .route("/sandboxes/{id}/timeout", post(sandboxes::set_timeout))
        .route("/sandboxes/{id}/refreshes", post(sandboxes::refresh))
        .route("/sandboxes/{id}/paused-retention", put(sandboxes::set_retention))
        .route("/sandboxes/{id}/pause", post(sandboxes::pause))
        .route("/sandboxes/{id}/resume", post(sandboxes::connect))
        .route("/sandboxes/{id}/connect", post(sandboxes::connect))
        .route("/v2/sandboxes/{id}/connect", post(sandboxes::connect))
        .route("/sandboxes/{id}/network", put(network::update))
        .route("/sandboxes/{id}/fork", post(snapshots::fork))
        .route("/sandboxes/{id}/snapshots", post(snapshots::create))
        .route("/snapshots", get(snapshots::list))
        .route("/sandboxes/metrics", get(observe::latest_metrics))
        .route("/sandboxes/{id}/metrics", get(observe::metrics))
        .route("/sandboxes/{id}/logs", get(observe::logs))
        .route("/v2/sandboxes/{id}/logs", get(observe::log_entries))
        .route("/secrets", post(secrets::create).get(secrets::list))
        .route("/secrets/{id}", get(secrets::show).post(secrets::update).delete(secrets::delete))
        .route("/templates", get(templates::list))
        .route("/v2/templates", get(templates::list))
        .route("/templates/{id}", get(templates::show).delete(templates::delete))
        .route("/v2/templates/{id}", get(templates::show))
        .route("/templates/aliases/{id}", get(templates::alias))
        .route("/templates/tags", post(templates::assign_tags).delete(templates::remove_tags))
        .route("/templates/{id}/tags", get(templates::tags))
        .route("/templates/{id}/builds", get(templates::builds))
        .route("/v3/templates", post(builds::announce))
        .route("/templates/{id}/files/{part}", get(builds::locate_upload))
        .route("/uploads/{id}", put(builds::upload))
        .route("/v2/templates/{id}/builds/{part}", post(builds::start))
        .route("/templates/{id}/builds/{part}/status", get(builds::status))
        .route("/files", any(envd::by_signature))
        .route("/volumes", no_volumes.clone())
        .route("/volumes/{*rest}", no_volumes.clone())
        .route("/volumecontent/{*rest}", no_volumes)
        .method_not_allowed_fallback(async || missing(Code::MethodNotAllowed))
        .with_state(service)
}

fn missing(code: Code) -> Failure {
    code.because("Coppice does not support this route of E2B's; its docs/e2b.md lists what it does").into()
}

/// For a client of E2B's, in the form that it can read.
pub fn no_route(headers: &HeaderMap) -> Option<Response> {
    headers.contains_key(wire::API_KEY).then(|| missing(Code::RouteNotFound).into_response())
}
