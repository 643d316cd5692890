//! Uploads and downloads, by the access token or by a signed URL.

use super::{
    super::{
        address::unreachable,
        wire::{Answer, Failure, bytes_of, gunzip, ok},
    },
    filesystem::{METADATA, metadata_of, name_of},
    multipart::Files,
};
use crate::{
    Result, SECOND, Service,
    api::rest,
    now,
    service::{ByteStream, Inside, Replies, Token, check, unexpected},
};
use aws_lc_rs::{
    constant_time::verify_slices_are_equal,
    digest::{SHA256, digest},
};
use axum::{
    body::Body,
    extract::Request,
    http::{HeaderMap, HeaderName, Method, StatusCode, header},
    response::{IntoResponse, Response},
};
use base64::{Engine, prelude::BASE64_STANDARD_NO_PAD};
use coppice_proto::{
    Code, Fault,
    guest::{self, Entry, files::Action, reply::Kind},
};
use futures_util::{StreamExt, TryStreamExt};
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use serde::Deserialize;
use serde_json::{Value, json};
use std::{collections::BTreeMap, sync::Arc};

/// A signed URL can share the API's origin, so no browser may take a guest's file for a page.
const INERT: [(HeaderName, &str); 3] = [
    (header::X_CONTENT_TYPE_OPTIONS, "nosniff"),
    (header::CONTENT_SECURITY_POLICY, "sandbox; default-src 'none'"),
    (header::CACHE_CONTROL, "no-store"),
];
const MAX_METADATA_BYTES: usize = 3500;
const MAX_FILES: usize = 10_000;

#[derive(Default, Deserialize)]
#[serde(default)]
struct Asked {
    path: String,
    username: String,
    signature: Option<String>,
    signature_expiration: Option<i64>,
}

impl Asked {
    fn is_signed_by(&self, token: &str, operation: &str) -> bool {
        let expiry = self.signature_expiration.map(|time| format!(":{time}")).unwrap_or_default();
        let text = format!("{}:{operation}:{}:{token}{expiry}", self.path, self.username);
        let wanted = format!("v1_{}", BASE64_STANDARD_NO_PAD.encode(digest(&SHA256, text.as_bytes())));
        self.signature
            .as_ref()
            .is_some_and(|it| verify_slices_are_equal(it.as_bytes(), wanted.as_bytes()).is_ok())
    }

    /// Returns the sandbox and its token.
    async fn check_signature(
        &self,
        service: &Service,
        sandbox: Option<&str>,
        operation: &str,
    ) -> Result<(String, String)> {
        check::path("the path", &self.path).and(check::path("the user", &self.username))?;
        // With a colon in the user, one signature would cover other paths.
        if self.signature.is_none() || self.username.contains(':') {
            return Err(Code::Unauthenticated.because("send the sandbox's access token, or use a signed URL"));
        }
        if self.signature_expiration.is_some_and(|time| time < now() / SECOND) {
            return Err(Code::Unauthenticated.because("signature is already expired"));
        }
        let fits = |token: &str| self.is_signed_by(token, operation);
        let found = match sandbox {
            Some(id) => Some((id.into(), service.token(Token::Access, id))).filter(|it| fits(&it.1)),
            None => service.search_tokens(fits).await?,
        };
        found.ok_or_else(|| Code::Unauthenticated.because("invalid signature, or its sandbox is gone"))
    }

    async fn call(
        &self,
        inside: &Inside,
        path: &str,
        action: Action,
        body: Option<ByteStream>,
    ) -> Result<(Entry, Replies)> {
        if path.is_empty() {
            return Err(check::invalid("the path is missing"));
        }
        let request = guest::Files { path: path.into(), user: self.username.clone(), action: Some(action) };
        let mut replies = inside.files(request, body).await?;
        if let Some(Kind::Entry(entry)) = replies.try_next().await? {
            Ok((entry, replies))
        } else {
            Err(unexpected())
        }
    }
}

fn failure(fault: Fault) -> Failure {
    match fault.code {
        Code::UnknownUser => Failure { status: StatusCode::UNAUTHORIZED, fault },
        Code::DiskFull => Failure { status: StatusCode::INSUFFICIENT_STORAGE, fault },
        _ => unreachable(fault),
    }
}

pub async fn answer(
    service: &Arc<Service>,
    sandbox: Option<&str>,
    token: Option<String>,
    request: Request,
) -> Response {
    let answered = async {
        let asked: Asked = rest::query(request.uri())?;
        let operation = match *request.method() {
            Method::GET | Method::HEAD => "read",
            Method::POST => "write",
            _ => {
                return Err(Code::MethodNotAllowed
                    .because("files are read by GET and written by POST")
                    .into());
            }
        };
        let (sandbox, token) = match sandbox.zip(token) {
            Some((sandbox, token)) => (sandbox.into(), token),
            None => asked.check_signature(service, sandbox, operation).await?,
        };
        let inside = service.enter(&sandbox, &token).await.map_err(failure)?;
        match operation {
            "read" => download(&inside, &asked, request.into_parts().0.headers).await,
            _ => ok(upload(&inside, &asked, request).await.map_err(failure)?),
        }
    };
    (INERT, answered.await).into_response()
}

/// The first and last byte of a single range. Any other `Range` gets the whole file, as HTTP allows.
fn range(header: &str, size: u64) -> Option<(u64, u64)> {
    let last = size.checked_sub(1)?;
    match header.strip_prefix("bytes=")?.split_once('-')? {
        ("", count) => Some((size.saturating_sub(count.parse().ok()?), last)),
        (first, "") => Some((first.parse().ok()?, last)),
        (first, end) => Some((first.parse().ok()?, last.min(end.parse().ok()?))),
    }
}

async fn download(inside: &Inside, asked: &Asked, headers: HeaderMap) -> Answer {
    let (mut part, mut status, mut content_range) = (guest::Range::default(), StatusCode::OK, None);
    if let Some(wanted) = headers.get(header::RANGE).and_then(|it| it.to_str().ok()) {
        let stat =
            asked.call(inside, &asked.path, Action::Read(guest::Range { offset: 0, length: Some(0) }), None);
        let size = stat.await.map_err(failure)?.0.size;
        if let Some((first, last)) = range(wanted, size) {
            if first > last {
                return Ok((
                    StatusCode::RANGE_NOT_SATISFIABLE,
                    [(header::CONTENT_RANGE, format!("bytes */{size}"))],
                )
                    .into_response());
            }
            (part, status) =
                (guest::Range { offset: first, length: Some(last - first + 1) }, StatusCode::PARTIAL_CONTENT);
            content_range = Some([(header::CONTENT_RANGE, format!("bytes {first}-{last}/{size}"))]);
        }
    }
    let (_, replies) = asked.call(inside, &asked.path, Action::Read(part), None).await.map_err(failure)?;
    let name = utf8_percent_encode(asked.path.rsplit('/').next().unwrap_or_default(), NON_ALPHANUMERIC);
    let headers = [
        (header::CONTENT_TYPE, "application/octet-stream".into()),
        (header::CONTENT_DISPOSITION, format!("attachment; filename*=UTF-8''{name}")),
    ];
    let bytes =
        replies.map(|reply| if let Kind::Data(bytes) = reply? { Ok(bytes) } else { Err(unexpected()) });
    Ok((status, content_range, headers, Body::from_stream(bytes)).into_response())
}

fn read_metadata(headers: &HeaderMap) -> Result<guest::Attributes> {
    let pairs = headers
        .iter()
        .filter_map(|(name, value)| Some((name.as_str().strip_prefix("x-metadata-")?, value.as_bytes())));
    let values: BTreeMap<String, String> =
        pairs.map(|(name, value)| (name.into(), String::from_utf8_lossy(value).into())).collect();
    // With what ext4 adds to each.
    let bytes = values.iter().map(|(name, value)| name.len() + value.len() + 28).sum();
    check::within("the size of the metadata", bytes, 0..=MAX_METADATA_BYTES)?;
    Ok(guest::Attributes { prefix: METADATA.into(), values })
}

async fn upload(inside: &Inside, asked: &Asked, request: Request) -> Result<Value> {
    let headers = request.headers().clone();
    let header = |name| headers.get(name).and_then(|it| it.to_str().ok()).unwrap_or_default();
    let (attributes, boundary) =
        (&read_metadata(&headers)?, multer::parse_boundary(header(header::CONTENT_TYPE)));
    let body = match header(header::CONTENT_ENCODING) {
        "" | "identity" => bytes_of(request),
        "gzip" => gunzip(bytes_of(request)),
        _ => return Err(Code::Unsupported.because("an upload is plain or gzip")),
    };
    let write = |path: String, body: ByteStream| async move {
        let (entry, _) = asked.call(inside, &path, Action::Write(attributes.clone()), Some(body)).await?;
        Result::<_>::Ok(
            json!({ "name": name_of(&entry), "type": "file", "path": entry.path, "metadata": metadata_of(&entry) }),
        )
    };
    let Ok(boundary) = boundary else { return Ok(json!([write(asked.path.clone(), body).await?])) };
    let (mut parts, mut written) = (Files::new(body, boundary), Vec::new());
    while let Some((name, content)) = parts.next().await? {
        // A signature covers the path in the query, and no other.
        if !asked.path.is_empty() && !written.is_empty() {
            return Err(check::invalid("with a `path`, an upload holds one file"));
        }
        check::within("the number of files", written.len() + 1, 1..=MAX_FILES)?;
        written.push(write(if asked.path.is_empty() { name } else { asked.path.clone() }, content).await?);
    }
    if written.is_empty() {
        Err(check::invalid("the upload has no part called `file`"))
    } else {
        Ok(written.into())
    }
}
