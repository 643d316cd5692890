//! The two steps of a browser's sign-in at the OIDC issuer. They take no key.

use super::wire::Failure;
use crate::{Service, service::Redemption};
use axum::{
    Json,
    body::to_bytes,
    extract::{Request, State},
    http::header::CACHE_CONTROL,
    response::IntoResponse,
};
use coppice_proto::Code;
use serde_json::{Value, json};
use std::sync::Arc;

const MAX_BODY: usize = 16 << 10;

pub async fn begin(State(service): State<Arc<Service>>) -> Result<Json<Value>, Failure> {
    Ok(Json(json!({ "authorize_url": service.authorize_url().await.map_err(Failure)? })))
}

pub async fn finish(
    State(service): State<Arc<Service>>,
    request: Request,
) -> Result<impl IntoResponse, Failure> {
    let body = to_bytes(request.into_body(), MAX_BODY)
        .await
        .map_err(|error| Failure(Code::TooLarge.because(error)))?;
    let given: Redemption =
        serde_json::from_slice(&body).map_err(|error| Failure(Code::InvalidArgument.because(error)))?;
    Ok((
        [(CACHE_CONTROL, "no-store")],
        Json(json!({ "token": service.redeem(given).await.map_err(Failure)? })),
    ))
}
