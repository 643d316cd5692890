//! How E2B spells callers, inputs, pages and errors.

pub use crate::service::guest_time;

use crate::{
    Service,
    api::rest,
    service::{ByteStream, Caller, check},
};
use async_compression::tokio::bufread::GzipDecoder;
use axum::{
    extract::{FromRequest, FromRequestParts, RawPathParams, Request},
    http::{HeaderValue, StatusCode, request::Parts},
    response::{IntoResponse, Response},
};
use coppice_proto::{Code, Fault};
use futures_util::{StreamExt, TryStreamExt};
use serde::{Deserialize, de::DeserializeOwned};
use serde_json::{Value, json};
use std::{io, sync::Arc};
use tokio_util::io::{ReaderStream, StreamReader};

pub const API_KEY: &str = "x-api-key";
/// The SDKs turn features on by it.
pub const ENVD_VERSION: &str = "0.6.4";
pub const MIB: u64 = 1 << 20;

pub type Answer<T = Response> = Result<T, Failure>;

pub struct Failure {
    pub status: StatusCode,
    pub fault: Fault,
}

impl From<Fault> for Failure {
    fn from(fault: Fault) -> Failure {
        Failure { status: StatusCode::from_u16(fault.code.http_status()).unwrap_or_default(), fault }
    }
}

impl IntoResponse for Failure {
    fn into_response(self) -> Response {
        // The SDKs would repeat even a POST, and one that failed here may have had an effect.
        let advice = match self.fault.code {
            Code::Overloaded => ("retry-after", "1"),
            _ => ("should-retry", "false"),
        };
        let mut body = json!({ "code": self.status.as_u16(), "message": self.fault.message });
        if self.status != StatusCode::UNAUTHORIZED {
            body["error_code"] = self.fault.code.name().into();
        }
        (self.status, [advice], axum::Json(body)).into_response()
    }
}

pub fn unsupported(what: &str, instead: &str) -> Failure {
    Code::Unsupported.because(format!("Coppice does not support {what}; {instead}")).into()
}

pub fn reply(status: StatusCode, body: Value) -> Answer {
    Ok((status, axum::Json(body)).into_response())
}

pub fn ok(body: Value) -> Answer {
    reply(StatusCode::OK, body)
}

pub fn done<T>(_: T) -> Answer {
    Ok(StatusCode::NO_CONTENT.into_response())
}

pub fn page(items: Vec<Value>, next: Option<String>) -> Answer {
    Ok((next.map(|token| [("x-next-token", token)]), axum::Json(items)).into_response())
}

/// The caller, and the variables of the route's path.
pub struct Call {
    pub service: Arc<Service>,
    caller: Caller,
    pub id: String,
    pub part: String,
}

impl Call {
    pub fn caller(&self) -> Caller {
        self.caller.clone()
    }
}

impl FromRequestParts<Arc<Service>> for Call {
    type Rejection = Failure;

    async fn from_request_parts(parts: &mut Parts, service: &Arc<Service>) -> Answer<Call> {
        let header = |name| parts.headers.get(name).map(HeaderValue::as_bytes);
        let key = header(API_KEY).map(|key| [b"Bearer ", key].concat());
        let key = key.as_deref().or(header("authorization"));
        let key = key.ok_or_else(|| Code::Unauthenticated.because("send the API key as `X-API-Key: KEY`"))?;
        let caller = service.authenticate(Some(key), &parts.headers).await?;
        let variables = RawPathParams::from_request_parts(parts, service).await.map_err(check::invalid)?;
        let [id, part] =
            ["id", "part"].map(|name| variables.iter().find(|it| it.0 == name).unwrap_or_default().1.into());
        Ok(Call { service: service.clone(), caller, id, part })
    }
}

pub struct Json<T>(pub T);
pub struct Query<T>(pub T);

impl<T: DeserializeOwned, S: Sync> FromRequest<S> for Json<T> {
    type Rejection = Failure;

    async fn from_request(request: Request, _: &S) -> Answer<Self> {
        Ok(Json(rest::body(request).await?))
    }
}

impl<T: DeserializeOwned, S: Sync> FromRequestParts<S> for Query<T> {
    type Rejection = Failure;

    async fn from_request_parts(parts: &mut Parts, _: &S) -> Answer<Self> {
        Ok(Query(rest::query(&parts.uri)?))
    }
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Paging {
    pub limit: Option<u32>,
    pub next_token: Option<String>,
}

impl Paging {
    /// One page of a whole list, and the next one's token.
    pub fn cut<T>(self, items: Vec<T>) -> Answer<(Vec<T>, Option<String>)> {
        let start = self.next_token.map_or(Ok(0), |token| token.parse::<u32>());
        let start =
            start.map_err(|_| check::invalid("nextToken is not one that this server gave out"))? as usize;
        let end = start + check::within("limit", self.limit.unwrap_or(100), 1..=1000)? as usize;
        let next = (end < items.len()).then(|| end.to_string());
        Ok((items.into_iter().take(end).skip(start).collect(), next))
    }
}

pub fn bytes_of(request: Request) -> ByteStream {
    request
        .into_body()
        .into_data_stream()
        .map_err(|error| check::invalid(format!("the body: {error}")))
        .boxed()
}

pub fn gunzip(bytes: ByteStream) -> ByteStream {
    let mut decoder = GzipDecoder::new(StreamReader::new(bytes.map_err(io::Error::other)));
    decoder.multiple_members(true);
    ReaderStream::with_capacity(decoder, 256 << 10)
        .map_err(|error| check::invalid(format!("the gzip: {error}")))
        .boxed()
}
