//! Whole HTTP messages, as they are kept and as they pass between a gate and the control plane.

use bytes::Bytes;
use coppice_proto::node::{Header, HttpMessage};
use hyper::{
    HeaderMap, Request, Response,
    header::{CONTENT_LENGTH, TRANSFER_ENCODING},
    http::{self, request, response},
};

/// The length is left to whoever sends it.
fn listed(headers: &HeaderMap) -> Vec<Header> {
    let kept = headers.iter().filter(|(name, _)| ![CONTENT_LENGTH, TRANSFER_ENCODING].contains(name));
    kept.map(|(name, value)| Header { name: name.to_string(), value: value.as_bytes().to_vec().into() })
        .collect()
}

pub fn of_request(head: &request::Parts, body: Bytes) -> HttpMessage {
    let target = head.uri.path_and_query().map_or("/", |it| it.as_str()).into();
    HttpMessage { method: head.method.to_string(), target, headers: listed(&head.headers), body, status: 0 }
}

pub fn of_reply(head: &response::Parts, body: Bytes) -> HttpMessage {
    HttpMessage {
        status: head.status.as_u16().into(),
        headers: listed(&head.headers),
        body,
        ..HttpMessage::default()
    }
}

pub fn to_request(message: HttpMessage) -> http::Result<Request<Bytes>> {
    let mut request = Request::builder().method(&*message.method).uri(message.target);
    if !["GET", "HEAD"].contains(&&*message.method) {
        request = request.header(CONTENT_LENGTH, message.body.len());
    }
    message
        .headers
        .iter()
        .fold(request, |it, header| it.header(&header.name, &*header.value))
        .body(message.body)
}

pub fn to_reply(message: HttpMessage) -> http::Result<Response<Bytes>> {
    let reply = Response::builder().status(message.status as u16);
    message
        .headers
        .iter()
        .fold(reply, |it, header| it.header(&header.name, &*header.value))
        .body(message.body)
}
