//! The Connect protocol, with its JSON codec.
//!
//! A unary call is one JSON body each way. A stream is frames of a flag byte, a 32-bit big-endian length
//! and JSON. Its reply is always a 200, and its last frame has the flag 2 and holds any error.

use super::super::{address::unreachable, wire::bytes_of};
use crate::{
    Result,
    api::{listener::Peer, rest},
    service::{ByteStream, check},
};
use axum::{
    body::Body,
    extract::{ConnectInfo, Request},
    http::{StatusCode, Version, header},
    response::{IntoResponse, Response},
};
use base64::{Engine, prelude::BASE64_STANDARD};
use bytes::Bytes;
use coppice_proto::{Code, Fault, MAX_MESSAGE};
use futures_util::{StreamExt, TryStreamExt, stream, stream::BoxStream};
use serde::de::DeserializeOwned;
use serde_json::{Value, json};
use std::{io, time::Duration};
use tokio::{
    io::{AsyncRead, AsyncReadExt},
    time::{Instant, sleep},
};
use tokio_util::io::StreamReader;

const END: u8 = 2;
const DEFAULT_KEEPALIVE_SECONDS: u64 = 90;
const LONGEST_MS: u64 = 365 * 86_400_000;

pub type Messages = BoxStream<'static, Result<Value>>;

pub struct Call {
    request: Request,
    /// Empty for the sandbox's default.
    pub user: String,
    pub timeout_ms: Option<u64>,
}

/// What a stream's reply needs of its request.
pub struct Responder {
    keepalive: Duration,
    timeout: Duration,
    /// Unless other calls share the connection.
    peer: Option<Peer>,
}

pub struct Frames(Box<dyn AsyncRead + Send + Unpin>);

pub fn timed_out() -> Fault {
    Code::GuestUnresponsive.because("the call's timeout has passed")
}

pub fn no_method() -> Fault {
    Code::RouteNotFound.because("Coppice does not support this method of E2B's")
}

fn error(fault: &Fault) -> (StatusCode, Value) {
    let (code, status) = match fault.code {
        Code::UnknownUser | Code::Unauthenticated => ("unauthenticated", StatusCode::UNAUTHORIZED),
        Code::FileNotFound | Code::ProcessNotFound => ("not_found", StatusCode::NOT_FOUND),
        Code::FileExists => ("already_exists", StatusCode::CONFLICT),
        Code::PermissionDenied => ("permission_denied", StatusCode::FORBIDDEN),
        Code::StdinClosed => ("failed_precondition", StatusCode::BAD_REQUEST),
        Code::Overloaded => ("resource_exhausted", StatusCode::TOO_MANY_REQUESTS),
        Code::GuestUnresponsive => ("deadline_exceeded", StatusCode::GATEWAY_TIMEOUT),
        Code::RouteNotFound => ("unimplemented", StatusCode::NOT_IMPLEMENTED),
        _ if is_cut_off(fault) => ("unavailable", StatusCode::SERVICE_UNAVAILABLE),
        code if [400, 413].contains(&code.http_status()) => ("invalid_argument", StatusCode::BAD_REQUEST),
        _ => ("internal", StatusCode::INTERNAL_SERVER_ERROR),
    };
    (status, json!({ "code": code, "message": fault.message }))
}

fn is_cut_off(fault: &Fault) -> bool {
    matches!(fault.code, Code::Unavailable | Code::GenerationChanged)
        || unreachable(fault.clone()).status == StatusCode::BAD_GATEWAY
}

pub fn respond(result: Result<Value>) -> Response {
    let (status, body) = result.map_or_else(|fault| error(&fault), |body| (StatusCode::OK, body));
    (status, [("should-retry", "false")], axum::Json(body)).into_response()
}

fn frame(flag: u8, message: &Value) -> Bytes {
    let text = message.to_string();
    [&[flag][..], &(text.len() as u32).to_be_bytes(), text.as_bytes()].concat().into()
}

fn number(request: &Request, name: &str) -> Option<u64> {
    request.headers().get(name)?.to_str().ok()?.parse().ok().filter(|number| *number > 0)
}

impl Call {
    pub fn new(request: Request) -> Call {
        let basic =
            request.headers().get(header::AUTHORIZATION).and_then(|it| it.as_bytes().strip_prefix(b"Basic "));
        let login = basic.map(|encoded| BASE64_STANDARD.decode(encoded).unwrap_or_else(|_| encoded.into()));
        let user = String::from_utf8_lossy(&login.unwrap_or_default()).trim_end_matches(':').into();
        Call {
            user,
            timeout_ms: number(&request, "connect-timeout-ms").map(|it| it.min(LONGEST_MS)),
            request,
        }
    }

    pub async fn message<T: DeserializeOwned>(self) -> Result<T> {
        rest::body(self.request).await
    }

    pub fn open(self) -> (Frames, Responder) {
        let peer = self.request.extensions().get::<ConnectInfo<Peer>>().map(|it| it.0.clone());
        let keepalive = number(&self.request, "keepalive-ping-interval").unwrap_or(DEFAULT_KEEPALIVE_SECONDS);
        let responder = Responder {
            keepalive: Duration::from_secs(keepalive.min(3600)),
            timeout: Duration::from_millis(self.timeout_ms.unwrap_or(LONGEST_MS)),
            peer: peer.filter(|_| self.request.version() < Version::HTTP_2),
        };
        let bytes: ByteStream = bytes_of(self.request);
        (Frames(Box::new(StreamReader::new(bytes.map_err(io::Error::other)))), responder)
    }
}

impl Frames {
    pub async fn next<T: DeserializeOwned>(&mut self) -> Result<Option<T>> {
        let mut head = [0; 5];
        if self.0.read(&mut head[..1]).await.map_err(check::invalid)? == 0 {
            return Ok(None);
        }
        self.0.read_exact(&mut head[1..]).await.map_err(check::invalid)?;
        let [flag, length @ ..] = head;
        check::within("a frame's flags", flag, 0..=0)?;
        let length =
            check::within("a frame's length", u32::from_be_bytes(length).into(), 0..=MAX_MESSAGE as u64)?;
        let mut message = Vec::new();
        (&mut self.0).take(length).read_to_end(&mut message).await.map_err(check::invalid)?;
        serde_json::from_slice(&message).map_err(|error| {
            check::invalid(format!("the message is not the JSON that is wanted: {:.300}", error.to_string()))
        })
    }

    /// The body is read to its end, or the connection could not be used again.
    pub async fn only<T: DeserializeOwned>(mut self) -> Result<T> {
        match (self.next().await?, self.next::<Value>().await?) {
            (Some(message), None) => Ok(message),
            _ => Err(check::invalid("this method takes one message")),
        }
    }
}

impl Responder {
    /// `keepalive` is sent when there is nothing else, but never first.
    pub fn respond(self, messages: Result<Messages>, keepalive: Value) -> Response {
        let messages = messages.unwrap_or_else(|fault| stream::iter([Err(fault)]).boxed());
        let (deadline, Responder { keepalive: interval, peer, .. }) = (Instant::now() + self.timeout, self);
        let frames = stream::unfold(Some((messages, false)), move |state| {
            let (keepalive, peer) = (keepalive.clone(), peer.clone());
            async move {
                let (mut messages, has_begun) = state?;
                let next = tokio::select! {
                    biased;
                    () = tokio::time::sleep_until(deadline) => Some(Err(timed_out())),
                    next = messages.next() => next,
                    () = sleep(interval), if has_begun => Some(Ok(keepalive)),
                };
                Some(match next {
                    Some(Ok(message)) => (Ok(frame(0, &message)), Some((messages, true))),
                    // Only after a reset do all versions of the SDKs ask whether the sandbox is gone.
                    Some(Err(fault)) if has_begun && is_cut_off(&fault) => {
                        peer.iter().for_each(Peer::reset_on_close);
                        (Err(fault), None)
                    }
                    Some(Err(fault)) => (Ok(frame(END, &json!({ "error": error(&fault).1 }))), None),
                    None => (Ok(frame(END, &json!({}))), None),
                })
            }
        });
        ([(header::CONTENT_TYPE, "application/connect+json")], Body::from_stream(frames)).into_response()
    }
}
