//! A git server.

use super::{Body, header, whole};
use bytes::Bytes;
use hyper::{Response, http::request::Parts};
use std::{path::Path, process::Command};

/// Git's own CGI program.
pub fn answer(repository: &Path, head: &Parts, body: &[u8]) -> Response<Body> {
    let mut backend = Command::new("git");
    backend.arg("http-backend").env("GIT_PROJECT_ROOT", repository).envs([
        ("GIT_HTTP_EXPORT_ALL", "1"),
        ("REMOTE_USER", "git"),
        ("REQUEST_METHOD", head.method.as_str()),
        ("PATH_INFO", head.uri.path().split_once(".git").unwrap().1),
        ("QUERY_STRING", head.uri.query().unwrap_or_default()),
        ("CONTENT_TYPE", &header(head, "content-type")),
        ("HTTP_CONTENT_ENCODING", &header(head, "content-encoding")),
        ("GIT_PROTOCOL", &header(head, "git-protocol")),
    ]);
    let output = Bytes::from(crate::run(&mut backend, body).stdout);
    let end = output.windows(4).position(|four| four == b"\r\n\r\n").unwrap();
    let headers =
        std::str::from_utf8(&output[..end]).unwrap().lines().filter_map(|line| line.split_once(": "));
    let response = headers.fold(Response::builder(), |response, (name, value)| match name {
        "Status" => response.status(&value[..3]),
        _ => response.header(name, value),
    });
    whole(response, output.slice(end + 4..))
}
