//! A remote tool server. Its requests go through a gate, which adds the secret and keeps to open addresses.

use super::{offer::Server, session::MAX_PAGES};
use crate::Service;
use bytes::Bytes;
use coppice_gate::{Body, Charter, Gate, MAX_DEFERRED, Route, route_of};
use coppice_policy::{Effect, Grant, Rule};
use futures_util::{StreamExt, stream::BoxStream};
use http_body_util::{BodyExt, Limited, combinators::UnsyncBoxBody};
use hyper::{
    Method, Request, Response, StatusCode,
    header::{ACCEPT, CONTENT_TYPE, HeaderName, HeaderValue},
};
use rmcp::{
    ClientLifecycleMode, ClientServiceExt, RoleClient,
    model::{CallToolRequestParams, CallToolResult, ClientJsonRpcMessage, Tool},
    service::{ClientInitializeError, RunningService},
    transport::streamable_http_client::{
        StreamableHttpClient, StreamableHttpClientTransport, StreamableHttpClientTransportConfig,
        StreamableHttpError, StreamableHttpPostResponse,
    },
};
use sse_stream::{Sse, SseStream};
use std::{collections::HashMap, io, sync::Arc};

const SESSION: &str = "mcp-session-id";

type Failure = StreamableHttpError<io::Error>;
type Headers = HashMap<HeaderName, HeaderValue>;

pub struct Remote(RunningService<RoleClient, ()>);

/// The route, and the grant under which the server's requests are made.
pub fn reach(url: &str, secret: Option<String>) -> Option<(Route, Grant)> {
    let route = route_of(&url.parse().ok()?)?;
    let entry: Rule = route.host.with_port(route.port).parse().ok()?;
    // The tool call that they carry has its own record and its own effect.
    Some((
        route,
        Grant { allow: vec![Rule { secret, effect: Some(Effect::Read), ..entry }], ..Grant::default() },
    ))
}

impl Remote {
    pub async fn open(service: &Arc<Service>, server: &Server) -> Result<Remote, String> {
        let (url, team) = (server.spec.url.as_deref().unwrap_or_default(), &server.row.team);
        let (route, grant) = reach(url, server.spec.secret.clone()).ok_or("its URL is malformed")?;
        let gate = Gate::new(service.gate.clone(), Charter::new(team, "", grant), service.secrets_of(team))
            .unpoliced();
        // Its path can be a credential.
        gate.note(|it| {
            (it.detail, it.path) =
                (Some(format!("for the tool server {}", server.row.name)), Some(String::new()))
        });
        let mut config = StreamableHttpClientTransportConfig::with_uri(url);
        // That would send a call again.
        config.reinit_on_expired_session = false;
        let transport =
            StreamableHttpClientTransport::with_client(Carrier { gate: gate.into(), route }, config);
        let opened = ().serve_with_lifecycle(transport, ClientLifecycleMode::Initialize).await;
        opened.map(Remote).map_err(|error| match error {
            // Its own text is mostly the names of types.
            ClientInitializeError::TransportError { error, .. } => {
                error.error.to_string().trim_start_matches("Client error: ").into()
            }
            error => error.to_string(),
        })
    }

    pub async fn list(&self) -> Result<Vec<Tool>, String> {
        self.0
            .list_all_tools_with_max_pages(MAX_PAGES)
            .await
            .map(|it| it.items)
            .map_err(|error| error.to_string())
    }

    pub async fn call(&self, params: CallToolRequestParams) -> Result<CallToolResult, String> {
        self.0.peer().call_tool(params).await.map_err(|error| error.to_string())
    }
}

#[derive(Clone)]
struct Carrier {
    gate: Arc<Gate>,
    route: Route,
}

fn failure(error: impl std::fmt::Display) -> Failure {
    StreamableHttpError::Client(io::Error::other(error.to_string()))
}

fn limited(body: Body) -> UnsyncBoxBody<Bytes, io::Error> {
    Limited::new(body, 2 * MAX_DEFERRED).map_err(io::Error::other).boxed_unsync()
}

impl Carrier {
    async fn send(
        &self,
        method: Method,
        uri: &str,
        session: Option<&str>,
        headers: Headers,
        body: Bytes,
    ) -> Result<Response<Body>, Failure> {
        let request = Request::builder().method(method).uri(uri);
        let request = request
            .header(CONTENT_TYPE, "application/json")
            .header(ACCEPT, "application/json, text/event-stream");
        let mut request =
            session.into_iter().fold(request, |it, id| it.header(SESSION, id)).body(body).map_err(failure)?;
        request.headers_mut().extend(headers);
        self.gate.send(self.route.clone(), request).await.map_err(failure)
    }
}

impl StreamableHttpClient for Carrier {
    type Error = io::Error;

    async fn post_message(
        &self,
        uri: Arc<str>,
        message: ClientJsonRpcMessage,
        session: Option<Arc<str>>,
        _: Option<String>,
        headers: Headers,
    ) -> Result<StreamableHttpPostResponse, Failure> {
        let reply = self
            .send(Method::POST, &uri, session.as_deref(), headers, serde_json::to_vec(&message)?.into())
            .await?;
        let (head, body) = reply.into_parts();
        let header = |name: &str| head.headers.get(name).and_then(|it| it.to_str().ok()).map(String::from);
        let (status, session) = (head.status, header(SESSION));
        let is_stream = header(CONTENT_TYPE.as_str()).is_some_and(|it| it.starts_with("text/event-stream"));
        let body = limited(body);
        if !status.is_success() {
            Err(failure(format!("it answered {status}")))
        } else if status == StatusCode::ACCEPTED || !matches!(message, ClientJsonRpcMessage::Request(_)) {
            Ok(StreamableHttpPostResponse::Accepted)
        } else if is_stream {
            Ok(StreamableHttpPostResponse::Sse(SseStream::new(body).boxed(), session))
        } else {
            Ok(StreamableHttpPostResponse::Json(
                serde_json::from_slice(&body.collect().await?.to_bytes())?,
                session,
            ))
        }
    }

    async fn delete_session(
        &self,
        uri: Arc<str>,
        session: Arc<str>,
        _: Option<String>,
        headers: Headers,
    ) -> Result<(), Failure> {
        self.send(Method::DELETE, &uri, Some(&session), headers, Bytes::new()).await.map(drop)
    }

    /// Nothing that a server says unasked is passed on.
    async fn get_stream(
        &self,
        _: Arc<str>,
        _: Option<Arc<str>>,
        _: Option<String>,
        _: Option<String>,
        _: Headers,
    ) -> Result<BoxStream<'static, Result<Sse, sse_stream::Error>>, Failure> {
        Err(StreamableHttpError::ServerDoesNotSupportSse)
    }
}
