//! What E2B's daemon would answer inside a sandbox. Here the host does, over the link.

mod connect;
mod files;
mod filesystem;
mod multipart;
mod process;

use super::{
    address::{ACCESS_TOKEN, unreachable},
    wire::done,
};
use crate::Service;
use axum::{
    extract::{Request, State},
    response::{IntoResponse, Response},
};
use coppice_proto::Code;
use std::sync::Arc;

pub async fn answer(service: &Arc<Service>, sandbox: &str, request: Request) -> Response {
    let token = request.headers().get(ACCESS_TOKEN).and_then(|it| it.to_str().ok()).map(String::from);
    let path = request.uri().path().to_owned();
    if path == "/files" {
        return files::answer(service, Some(sandbox), token, request).await;
    }
    let inside = match service.enter(sandbox, &token.unwrap_or_default()).await {
        Ok(inside) => inside,
        Err(fault) => return unreachable(fault).into_response(),
    };
    let call = connect::Call::new(request);
    match path.trim_start_matches('/').split_once('/').unwrap_or((&path, "")) {
        ("/health", _) => done(()).into_response(),
        ("process.Process", method) => process::answer(inside, method, call).await,
        ("filesystem.Filesystem", method) => filesystem::answer(inside, method, call).await,
        _ => super::missing(Code::RouteNotFound).into_response(),
    }
}

/// Under the URL overrides, a signed URL does not say which sandbox it is for.
pub async fn by_signature(State(service): State<Arc<Service>>, request: Request) -> Response {
    files::answer(&service, None, None, request).await
}
