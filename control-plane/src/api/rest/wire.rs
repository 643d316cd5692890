//! How REST spells callers, inputs, outputs and errors.

use super::routes::Operation;
use crate::{
    Result, Service,
    service::{ByteStream, Caller},
};
use axum::{
    body::Body,
    extract::{FromRequestParts, MatchedPath, RawPathParams, Request},
    http::{HeaderValue, StatusCode, Uri, header, request::Parts},
    response::{IntoResponse, Response},
};
use base64::{Engine, prelude::BASE64_STANDARD};
use coppice_proto::{
    Code, Fault, MAX_MESSAGE,
    api::{self, process_event::Event},
};
use futures_util::{StreamExt, TryStreamExt, stream::BoxStream};
use serde::{Deserialize, Serialize, de::DeserializeOwned};
use serde_json::{Value, json};
use std::sync::Arc;
use utoipa::{IntoParams, ToSchema};

/// The routes that an agent's key opens.
const FOR_TOOLS: [&str; 3] = ["/mcp", "/api/v1/tools", "/api/v1/tools/{id}/call"];
const NDJSON: &str = "application/x-ndjson";

/// The caller, and the variables of the route's path.
pub struct Call {
    pub caller: Caller,
    pub id: String,
    pub process: String,
}

impl FromRequestParts<Arc<Service>> for Call {
    type Rejection = Failure;

    async fn from_request_parts(
        parts: &mut Parts,
        service: &Arc<Service>,
    ) -> std::result::Result<Call, Failure> {
        let header = |name| parts.headers.get(name).map(HeaderValue::as_bytes);
        let caller =
            service.authenticate_for_tools(header("authorization"), &parts.headers).await.map_err(Failure)?;
        let is_for_tools =
            parts.extensions.get::<MatchedPath>().is_some_and(|it| FOR_TOOLS.contains(&it.as_str()));
        let caller = if is_for_tools { caller } else { caller.unless_agent().map_err(Failure)? };
        let variables = RawPathParams::from_request_parts(parts, service)
            .await
            .map_err(|error| Failure(Code::InvalidArgument.because(error)))?;
        let variable = |wanted| {
            variables
                .iter()
                .find(|(name, _)| *name == wanted)
                .map(|(_, value)| value.into())
                .unwrap_or_default()
        };
        Ok(Call { caller, id: variable("id"), process: variable("process") })
    }
}

pub struct Failure(pub Fault);

#[derive(Serialize, ToSchema)]
pub struct ErrorBody {
    error: api::Error,
}

impl IntoResponse for Failure {
    fn into_response(self) -> Response {
        let status =
            StatusCode::from_u16(self.0.code.http_status()).unwrap_or(StatusCode::INTERNAL_SERVER_ERROR);
        let advice = match status {
            StatusCode::TOO_MANY_REQUESTS | StatusCode::SERVICE_UNAVAILABLE => {
                Some([(header::RETRY_AFTER, "1")])
            }
            StatusCode::UNAUTHORIZED => Some([(header::WWW_AUTHENTICATE, "Bearer")]),
            _ => None,
        };
        (status, advice, axum::Json(ErrorBody { error: self.0.into() })).into_response()
    }
}

pub trait Input: Sized + Send + 'static {
    fn read(request: Request) -> impl Future<Output = Result<Self>> + Send;
    fn describe(operation: &mut Operation<'_>);
}

pub trait Output: 'static {
    fn respond(self) -> Response;
    /// Returns the answer's `content`.
    fn describe(operation: &mut Operation<'_>) -> Value;
}

pub struct Json<T>(pub T);
pub struct Query<T>(pub T);
pub struct Raw(pub ByteStream);
pub struct NoInput;
/// One JSON object to a line.
pub struct Lines<T>(pub BoxStream<'static, Result<T>>);
pub struct Events(pub BoxStream<'static, Result<api::ProcessEvent>>);

#[derive(Default, Deserialize, IntoParams)]
#[serde(default, deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub struct StdinQuery {
    /// Where the body starts in the input, which makes a retry safe.
    pub offset: Option<u64>,
    /// End the input after the body.
    pub close: bool,
}

pub fn query<T: DeserializeOwned>(uri: &Uri) -> Result<T> {
    let parsed = axum::extract::Query::try_from_uri(uri);
    parsed.map(|query| query.0).map_err(|error| Code::InvalidArgument.because(error.body_text()))
}

/// An empty body counts as `{}`, and the content type is not looked at, so that a bare `curl -d` works.
pub async fn body<T: DeserializeOwned>(request: Request) -> Result<T> {
    let too_large = |_| {
        Code::TooLarge
            .because(format!("the body is cut short, or over the limit of {} MiB", MAX_MESSAGE >> 20))
    };
    let bytes = axum::body::to_bytes(request.into_body(), MAX_MESSAGE).await.map_err(too_large)?;
    // Serde would read an array as the fields in order.
    if bytes.trim_ascii_start().starts_with(b"[") {
        return Err(Code::InvalidArgument.because("the body must be a JSON object"));
    }
    let parsed = axum::Json::from_bytes(if bytes.is_empty() { b"{}" } else { &bytes });
    parsed
        .map(|json| json.0)
        .map_err(|error| Code::InvalidArgument.because(format!("{:.500}", error.body_text())))
}

impl<T: DeserializeOwned + ToSchema + Send + 'static> Input for Json<T> {
    async fn read(request: Request) -> Result<Self> {
        query::<api::Empty>(request.uri())?;
        body(request).await.map(Json)
    }

    fn describe(operation: &mut Operation<'_>) {
        operation.json["requestBody"] = json!({ "content": operation.content::<T>("application/json") });
    }
}

impl<T: DeserializeOwned + IntoParams + Send + 'static> Input for Query<T> {
    async fn read(request: Request) -> Result<Self> {
        query(request.uri()).map(Query)
    }

    fn describe(operation: &mut Operation<'_>) {
        T::into_params(|| None).into_iter().for_each(|parameter| operation.add_parameter(json!(parameter)));
    }
}

impl<T: DeserializeOwned + IntoParams + Send + 'static> Input for (Query<T>, Raw) {
    async fn read(request: Request) -> Result<Self> {
        let query = Query(query(request.uri())?);
        Ok((
            query,
            Raw(request
                .into_body()
                .into_data_stream()
                .map_err(|error| Code::InvalidArgument.because(error))
                .boxed()),
        ))
    }

    fn describe(operation: &mut Operation<'_>) {
        Query::<T>::describe(operation);
        operation.json["requestBody"] = json!({ "content": Raw::describe(operation) });
    }
}

impl Input for NoInput {
    async fn read(request: Request) -> Result<Self> {
        Json::<api::Empty>::read(request).await.map(|_| NoInput)
    }

    fn describe(_: &mut Operation<'_>) {}
}

impl<T: Serialize + ToSchema + 'static> Output for Json<T> {
    fn respond(self) -> Response {
        axum::Json(self.0).into_response()
    }

    fn describe(operation: &mut Operation<'_>) -> Value {
        operation.content::<T>("application/json")
    }
}

/// A failure part of the way breaks the connection, so that it cannot be taken for the end.
impl Output for Raw {
    fn respond(self) -> Response {
        let headers =
            [(header::CONTENT_TYPE, "application/octet-stream"), (header::X_CONTENT_TYPE_OPTIONS, "nosniff")];
        (headers, Body::from_stream(self.0)).into_response()
    }

    fn describe(_: &mut Operation<'_>) -> Value {
        json!({ "application/octet-stream": { "schema": { "type": "string", "format": "binary" } } })
    }
}

impl<T: Serialize + ToSchema + 'static> Output for Lines<T> {
    fn respond(self) -> Response {
        let lines = self.0.map_ok(|line| format!("{}\n", json!(line)));
        ([(header::CONTENT_TYPE, NDJSON)], Body::from_stream(lines)).into_response()
    }

    fn describe(operation: &mut Operation<'_>) -> Value {
        operation.content::<T>(NDJSON)
    }
}

/// One line of a process's output. The last line has `exit` or `error`.
#[derive(Serialize, ToSchema)]
struct OutputLine {
    /// Where to read from to get what follows this line.
    #[serde(skip_serializing_if = "Option::is_none")]
    next_offset: Option<u64>,
    #[serde(flatten)]
    event: OutputEvent,
}

#[derive(Serialize, ToSchema)]
#[serde(rename_all = "snake_case")]
enum OutputEvent {
    /// Base64.
    Stdout(String),
    /// Base64.
    Stderr(String),
    /// This many bytes left the ring before anyone read them.
    Gap(u64),
    Exit(api::Exit),
    Error(api::Error),
}

impl Output for Events {
    fn respond(self) -> Response {
        let lines = self.0.map(|event| {
            let next_offset = event.as_ref().ok().map(|event| event.next_offset);
            let event = match event
                .and_then(|event| event.event.ok_or_else(|| Code::Internal.because("an empty event")))
            {
                Ok(Event::Stdout(bytes)) => OutputEvent::Stdout(BASE64_STANDARD.encode(bytes)),
                Ok(Event::Stderr(bytes)) => OutputEvent::Stderr(BASE64_STANDARD.encode(bytes)),
                Ok(Event::Gap(bytes)) => OutputEvent::Gap(bytes),
                Ok(Event::Exit(exit)) => OutputEvent::Exit(exit),
                Err(fault) => OutputEvent::Error(fault.into()),
            };
            Ok(OutputLine { next_offset, event })
        });
        Lines(lines.boxed()).respond()
    }

    fn describe(operation: &mut Operation<'_>) -> Value {
        Lines::<OutputLine>::describe(operation)
    }
}
