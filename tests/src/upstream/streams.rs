//! Replies that come in parts. Those with stages go on only as a test releases them.

use super::{Body, Upstream, header, pattern, whole};
use aws_lc_rs::digest::{SHA1_FOR_LEGACY_USE_ONLY, digest};
use base64::{Engine, prelude::BASE64_STANDARD};
use bytes::Bytes;
use futures_util::{StreamExt, stream};
use http_body_util::{BodyExt, StreamBody};
use hyper::{HeaderMap, Response, body::Frame, http::request::Parts, upgrade::OnUpgrade};
use hyper_util::rt::TokioIo;
use serde_json::json;
use std::sync::LazyLock;
use tokio::io::{AsyncReadExt, AsyncWriteExt};

/// Of a download and of the event stream. The first needs no release.
pub const STAGES: usize = 7;
pub const EVENTS: usize = 700;

/// Sixteen make a MiB.
pub fn download_piece(index: usize) -> Bytes {
    static REST: LazyLock<Vec<u8>> = LazyLock::new(|| pattern((64 << 10) - 8));
    [&index.to_le_bytes()[..], &REST].concat().into()
}

pub fn event(index: usize) -> Bytes {
    format!("id: {index}\ndata: {}\n\n", "x".repeat(index)).into()
}

fn staged(
    upstream: &'static Upstream,
    path: String,
    content_type: &str,
    (count, stages): (usize, usize),
    piece: impl Fn(usize) -> Bytes + Send + 'static,
) -> Response<Body> {
    let frames = stream::iter(0..count).then(move |index| {
        let (piece, path) = (piece(index), path.clone());
        async move {
            upstream.await_stage(&path, index * stages / count).await;
            Ok(Frame::data(piece))
        }
    });
    Response::builder()
        .header("content-type", content_type)
        .body(StreamBody::new(frames).boxed_unsync())
        .unwrap()
}

/// `/download/MEBIBYTES`, and then anything.
pub fn download(upstream: &'static Upstream, path: String) -> Response<Body> {
    let mebibytes: usize = path.split('/').nth(2).unwrap().parse().unwrap();
    staged(upstream, path, "application/octet-stream", (16 * mebibytes, STAGES), download_piece)
}

/// `/bulk/MEBIBYTES`, which waits for no release.
pub fn bulk(upstream: &'static Upstream, path: String) -> Response<Body> {
    let mebibytes: usize = path.split('/').nth(2).unwrap().parse().unwrap();
    staged(upstream, path, "application/octet-stream", (16 * mebibytes, 1), download_piece)
}

pub fn events(upstream: &'static Upstream, path: String) -> Response<Body> {
    staged(upstream, path, "text/event-stream", (EVENTS, STAGES), event)
}

/// Two words, as OpenAI's or Anthropic's API streams them. The second needs a release.
pub fn model(upstream: &'static Upstream, path: String) -> Response<Body> {
    let is_anthropic = path == "/v1/messages";
    staged(upstream, path, "text/event-stream", (2, 2), move |index| {
        let (word, end) = [("one ", ""), ("two", "data: [DONE]\n\n")][index];
        if is_anthropic {
            let delta = json!({ "type": "content_block_delta", "index": 0, "delta": { "type": "text_delta", "text": word } });
            return format!("event: content_block_delta\ndata: {delta}\n\n").into();
        }
        let chunk = json!({ "object": "chat.completion.chunk", "choices": [{ "index": 0, "delta": { "content": word } }] });
        format!("data: {chunk}\n\n{end}").into()
    })
}

/// It sends the `Authorization` that it got, and then echoes frames of under 64 KiB.
pub fn websocket(head: &Parts, upgrade: OnUpgrade) -> Response<Body> {
    let credential = header(head, "authorization");
    tokio::spawn(async move {
        let mut socket = TokioIo::new(upgrade.await.ok()?);
        let (mut kind, mut payload) = (0x81, credential.into_bytes());
        loop {
            let length = match payload.len() {
                short @ ..126 => vec![short as u8],
                long => [&[126], &(long as u16).to_be_bytes()[..]].concat(),
            };
            socket.write_all(&[&[kind], &length[..], &payload].concat()).await.ok()?;
            socket.flush().await.ok()?;
            if kind == 0x88 {
                return socket.shutdown().await.ok();
            }
            kind = socket.read_u8().await.ok()?;
            let length = match socket.read_u8().await.ok()? & 0x7f {
                126 => socket.read_u16().await.ok()?,
                short => short.into(),
            };
            let mask = socket.read_u32().await.ok()?.to_be_bytes();
            payload = vec![0; length.into()];
            socket.read_exact(&mut payload).await.ok()?;
            payload.iter_mut().zip(mask.iter().cycle()).for_each(|(byte, mask)| *byte ^= mask);
        }
    });
    let key = header(head, "sec-websocket-key") + "258EAFA5-E914-47DA-95CA-C5AB0DC85B11";
    let accept = BASE64_STANDARD.encode(digest(&SHA1_FOR_LEGACY_USE_ONLY, key.as_bytes()));
    let response =
        Response::builder().status(101).header("connection", "upgrade").header("upgrade", "websocket");
    whole(response.header("sec-websocket-accept", accept), Bytes::new())
}

/// `Say` echoes, with the `Authorization` in a trailer. Any other method fails, with no body.
pub fn grpc(head: &Parts, message: Bytes) -> Response<Body> {
    let response = Response::builder().header("content-type", "application/grpc");
    if head.uri.path() != "/test.Echo/Say" {
        return whole(response.header("grpc-status", "12"), Bytes::new());
    }
    let trailers = [("grpc-status", "0".into()), ("x-echo", header(head, "authorization"))];
    let trailers: HeaderMap =
        trailers.into_iter().map(|(name, value)| (name.parse().unwrap(), value.parse().unwrap())).collect();
    let frames = stream::iter([Frame::data(message), Frame::trailers(trailers)].map(Ok));
    response.body(StreamBody::new(frames).boxed_unsync()).unwrap()
}
