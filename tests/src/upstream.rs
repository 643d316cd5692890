//! The world, as guests see it: a web and git server on loopback that remembers what it was asked.

use crate::RUNTIME;
use base64::{Engine, prelude::BASE64_STANDARD};
use bytes::Bytes;
use coppice_gate::Authority;
use futures_util::{StreamExt, stream};
use http_body_util::{BodyExt, Full, StreamBody, combinators::UnsyncBoxBody};
use hyper::{
    Request, Response,
    body::{Frame, Incoming},
    http::request::Parts,
};
use hyper_util::rt::TokioIo;
use parking_lot::Mutex;
use std::{
    convert::Infallible,
    path::{Path, PathBuf},
    process::Command,
    sync::LazyLock,
    time::Duration,
};
use tokio::{
    io::{AsyncRead, AsyncWrite},
    net::TcpListener,
};
use tokio_rustls::LazyConfigAcceptor;

/// What `/private/` and the git server demand. It is random, since the demo's guest clones this file.
pub static TOKEN: LazyLock<&str> =
    LazyLock::new(|| std::fs::read_to_string("/proc/sys/kernel/random/uuid").unwrap().leak().trim());
const PIECE: usize = 64 << 10;

type Body = UnsyncBoxBody<Bytes, Infallible>;

/// Bytes that neither compress to nothing nor repeat at any round size.
pub fn pattern(length: usize) -> Vec<u8> {
    (0..length.div_ceil(4) as u32)
        .flat_map(|index| index.wrapping_mul(2_654_435_761).to_le_bytes())
        .take(length)
        .collect()
}

pub struct Upstream {
    authority: Authority,
    seen: Mutex<Vec<String>>,
    released: Mutex<Vec<String>>,
    repository: Mutex<PathBuf>,
}

impl Upstream {
    /// It listens on ports 80 and 443, which are free in the tests' own network namespace.
    pub fn shared() -> &'static Upstream {
        static SHARED: LazyLock<&Upstream> = LazyLock::new(|| {
            let (authority, (seen, released, repository)) =
                (Authority::from_pem(&Authority::generate().unwrap()).unwrap(), Default::default());
            let upstream: &Upstream = Box::leak(Box::new(Upstream { authority, seen, released, repository }));
            for port in [80, 443] {
                let listener = RUNTIME.block_on(TcpListener::bind(("127.0.0.1", port))).unwrap();
                RUNTIME.spawn(upstream.listen(listener, port == 443));
            }
            upstream
        });
        &SHARED
    }

    pub fn authority(&self) -> &str {
        self.authority.certificate()
    }

    /// How many requests have come as `METHOD PATH`.
    pub fn count(&self, request: &str) -> usize {
        self.seen.lock().iter().filter(|seen| *seen == request).count()
    }

    /// Lets the download at `path` go past its middle.
    pub fn release(&self, path: &str) {
        self.released.lock().push(path.into());
    }

    /// Serves this repository as `/repo.git`.
    pub fn serve_repository(&self, path: &Path) {
        *self.repository.lock() = path.into();
    }

    async fn listen(&'static self, listener: TcpListener, tls: bool) {
        while let Ok((stream, _)) = listener.accept().await {
            tokio::spawn(async move {
                if !tls {
                    return self.serve(stream).await;
                }
                let hello = LazyConfigAcceptor::new(Default::default(), stream).await.ok()?;
                let config =
                    self.authority.server_for(&hello.client_hello().server_name()?.parse().ok()?).ok()?;
                self.serve(hello.into_stream(config).await.ok()?).await
            });
        }
    }

    async fn serve(&'static self, stream: impl AsyncRead + AsyncWrite + Unpin) -> Option<()> {
        let service = hyper::service::service_fn(|request| self.answer(request));
        hyper::server::conn::http1::Builder::new().serve_connection(TokioIo::new(stream), service).await.ok()
    }

    async fn answer(&'static self, request: Request<Incoming>) -> Result<Response<Body>, hyper::Error> {
        let (head, body) = request.into_parts();
        let (body, path) = (body.collect().await?.to_bytes(), head.uri.path().to_owned());
        self.seen.lock().push(format!("{} {path}", head.method));
        let credential = header(&head, "authorization");
        let accepted = [
            format!("Bearer {}", *TOKEN),
            format!("Basic {}", BASE64_STANDARD.encode(format!("git:{}", *TOKEN))),
        ]
        .contains(&credential);
        Ok(match path.split('/').nth(1).unwrap_or_default() {
            "private" | "repo.git" if !accepted => {
                whole(Response::builder().status(401), "who are you?".into())
            }
            "repo.git" => tokio::task::spawn_blocking(move || self.git(&head, &body)).await.unwrap(),
            "echo" => whole(
                Response::builder().header("x-echo", &credential),
                [credential.as_bytes(), &body].concat().into(),
            ),
            "download" => self.download(path),
            _ => whole(Response::builder(), "hello".into()),
        })
    }

    /// 4 MiB of the pattern, held up in the middle.
    fn download(&'static self, path: String) -> Response<Body> {
        let content = Bytes::from(pattern(64 * PIECE));
        let pieces = stream::iter(0..64).then(move |index| {
            let (piece, path) = (content.slice(index * PIECE..(index + 1) * PIECE), path.clone());
            async move {
                while index == 32 && !self.released.lock().contains(&path) {
                    tokio::time::sleep(Duration::from_millis(20)).await;
                }
                Ok(Frame::data(piece))
            }
        });
        Response::new(StreamBody::new(pieces).boxed_unsync())
    }

    /// Git's own CGI program.
    fn git(&self, head: &Parts, body: &[u8]) -> Response<Body> {
        let mut backend = Command::new("git");
        backend.arg("http-backend").env("GIT_PROJECT_ROOT", &*self.repository.lock()).envs([
            ("GIT_HTTP_EXPORT_ALL", "1"),
            ("REQUEST_METHOD", head.method.as_str()),
            ("PATH_INFO", head.uri.path().trim_start_matches("/repo.git")),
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
}

fn header(head: &Parts, name: &str) -> String {
    head.headers.get(name).map(|value| value.to_str().unwrap().into()).unwrap_or_default()
}

fn whole(response: hyper::http::response::Builder, body: Bytes) -> Response<Body> {
    response.body(Full::new(body).boxed_unsync()).unwrap()
}
