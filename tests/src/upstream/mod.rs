//! The world, as guests see it: servers on loopback that remember what they were asked.

mod dns;
mod git;
mod mcp;
mod models;
mod oauth;
mod scripted;
mod streams;

pub use scripted::script;
pub use streams::{EVENTS, STAGES, download_piece, event};

use crate::{RUNTIME, bucket, run};
use base64::{Engine, prelude::BASE64_STANDARD};
use bytes::Bytes;
use coppice_gate::{Authority, Duplex, wire};
use http_body_util::{BodyExt, Full, combinators::UnsyncBoxBody};
use hyper::{
    HeaderMap, Request, Response, Version,
    body::Incoming,
    http::request::Parts,
    server::conn::{http1, http2},
};
use hyper_util::rt::{TokioExecutor, TokioIo};
use parking_lot::Mutex;
use serde_json::json;
use std::{
    collections::HashMap,
    net::{IpAddr, SocketAddr},
    path::{Path, PathBuf},
    process::Command,
    sync::{Arc, LazyLock},
    time::Duration,
};
use tokio::{
    io::AsyncWriteExt,
    net::{TcpListener, TcpStream},
};
use tokio_rustls::LazyConfigAcceptor;

/// What the private routes demand. It is random, since the demo's guest clones this file.
pub static TOKEN: LazyLock<&str> =
    LazyLock::new(|| std::fs::read_to_string("/proc/sys/kernel/random/uuid").unwrap().leak().trim());
/// It greets first, as SSH and SMTP servers do, and then echoes.
pub const GREETER_PORT: u16 = 2525;

const PAGE: &str = "<title>Shop</title><form action=/seen><input name=q><button>Go</button></form><script>document.write(6 * 7)</script>";

type Body = UnsyncBoxBody<Bytes, hyper::Error>;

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
    repositories: Mutex<Vec<(String, PathBuf)>>,
    files: Mutex<PathBuf>,
    registry: Mutex<PathBuf>,
    provider: oauth::Provider,
    shops: Mutex<HashMap<String, mcp::Shop>>,
    inbox: Mutex<Vec<(String, HeaderMap, Bytes)>>,
}

impl Upstream {
    /// It has ports 53, 80, 443 and 8080, which are free in the tests' own network namespace.
    pub fn shared() -> &'static Upstream {
        static SHARED: LazyLock<&Upstream> = LazyLock::new(|| {
            let authority = Authority::from_pem(&Authority::generate().unwrap()).unwrap();
            let (seen, released, repositories, files, registry, provider, shops, inbox) = Default::default();
            let upstream: &Upstream = Box::leak(Box::new(Upstream {
                authority,
                seen,
                released,
                repositories,
                files,
                registry,
                provider,
                shops,
                inbox,
            }));
            upstream.listen_at([127, 0, 0, 1].into());
            RUNTIME.spawn(dns::serve(upstream));
            upstream
        });
        &SHARED
    }

    /// Gives loopback one more address, and answers there too.
    pub fn also_at(&'static self, address: &str) {
        let mut add = Command::new("ip");
        add.args(["address", "add", address, "dev", "lo"]).args(address.contains(':').then_some("nodad"));
        run(&mut add, b"").ok();
        self.listen_at(address.parse().unwrap());
    }

    fn listen_at(&'static self, address: IpAddr) {
        for port in [80, 443, 8080, GREETER_PORT] {
            let listener = RUNTIME.block_on(TcpListener::bind((address, port))).unwrap();
            RUNTIME.spawn(async move {
                while let Ok((stream, peer)) = listener.accept().await {
                    tokio::spawn(self.accept(stream, peer, (address, port).into()));
                }
            });
        }
    }

    pub fn authority(&self) -> &str {
        self.authority.certificate()
    }

    /// How many requests have come as `METHOD PATH`, or look-ups as `DNS NAME`.
    pub fn count(&self, request: &str) -> usize {
        self.seen.lock().iter().filter(|seen| *seen == request).count()
    }

    /// Those that start with this, in order.
    pub fn requests(&self, start: &str) -> Vec<String> {
        self.seen.lock().iter().filter(|seen| seen.starts_with(start)).cloned().collect()
    }

    /// The headers and body of each request to a path under `/inbox/` or `/scripted/`. The former get a webhook's approval for a reply,
    /// but the first to a path that ends in `flaky`.
    pub fn received(&self, path: &str) -> Vec<(HeaderMap, Bytes)> {
        self.inbox.lock().iter().filter(|it| it.0 == path).map(|it| (it.1.clone(), it.2.clone())).collect()
    }

    /// Lets the stream at `path` go one stage further.
    pub fn release(&self, path: &str) {
        self.released.lock().push(path.into());
    }

    async fn await_stage(&self, path: &str, stage: usize) {
        while self.released.lock().iter().filter(|released| *released == path).count() < stage {
            tokio::time::sleep(Duration::from_millis(20)).await;
        }
    }

    /// Serves this repository as `/NAME`, which ends in `.git`.
    pub fn serve_repository(&self, name: &str, path: &Path) {
        self.repositories.lock().push((name.into(), path.into()));
    }

    /// Serves what is in this folder under `/files/`, by paths as they are sent.
    pub fn serve_files(&self, path: &Path) {
        *self.files.lock() = path.into();
    }

    /// Serves a registry's token as `/token`, and the files that it redirects to.
    pub(crate) fn serve_registry(&self, path: &Path) {
        *self.registry.lock() = path.into();
    }

    /// Each token that the OAuth provider has given out.
    pub fn oauth_tokens(&self) -> Vec<String> {
        self.provider.issued()
    }

    /// `old.test` speaks only HTTP/1.1, and `impostor.test` has the certificate of another name.
    async fn accept(&'static self, mut stream: TcpStream, peer: SocketAddr, own: SocketAddr) -> Option<()> {
        stream.set_nodelay(true).ok()?;
        let (stream, http2): (Box<dyn Duplex>, _) = match own.port() {
            GREETER_PORT => {
                stream.write_all(b"greetings\n").await.ok()?;
                let (mut reader, mut writer) = stream.split();
                return tokio::io::copy(&mut reader, &mut writer).await.ok().map(drop);
            }
            443 => {
                let hello = LazyConfigAcceptor::new(Default::default(), stream).await.ok()?;
                let name = hello
                    .client_hello()
                    .server_name()
                    .map_or_else(|| own.ip().to_string(), |it| it.replace("impostor", "api"));
                let mut config = Arc::unwrap_or_clone(self.authority.server_for(&name.parse().ok()?).ok()?);
                config.alpn_protocols.retain(|protocol| name != "old.test" || protocol != b"h2");
                let stream = hello.into_stream(config.into()).await.ok()?;
                let http2 = stream.get_ref().1.alpn_protocol() == Some(b"h2");
                (Box::new(stream), http2)
            }
            _ => {
                let mut start = [0; 3];
                stream.peek(&mut start).await.ok()?;
                (Box::new(stream), start == *b"PRI")
            }
        };
        let (stream, service) =
            (TokioIo::new(stream), hyper::service::service_fn(move |request| self.answer(request, peer)));
        if http2 {
            return http2::Builder::new(TokioExecutor::new()).serve_connection(stream, service).await.ok();
        }
        http1::Builder::new().serve_connection(stream, service).with_upgrades().await.ok()
    }

    async fn answer(
        &'static self,
        mut request: Request<Incoming>,
        peer: SocketAddr,
    ) -> hyper::Result<Response<Body>> {
        let (version, path) = (request.version(), request.uri().path().to_owned());
        self.seen.lock().push(format!("{} {path}", request.method()));
        wire::as_http1(&mut request);
        if request.headers()["host"] == "s3.test" {
            return Ok(bucket::pass_to_minio(request).await?.map(BodyExt::boxed_unsync));
        }
        let upgrade = hyper::upgrade::on(&mut request);
        let (head, body) = request.into_parts();
        let (body, credential) = (body.collect().await?.to_bytes(), header(&head, "authorization"));
        let basic = format!("Basic {}", BASE64_STANDARD.encode(format!("git:{}", *TOKEN)));
        let accepted = [format!("Bearer {}", *TOKEN), basic].contains(&credential)
            || header(&head, "x-api-key") == *TOKEN;
        let repository =
            |name| self.repositories.lock().iter().find(|it| it.0 == name).map(|it| it.1.clone());
        let (first, ok) = (path.split('/').nth(1).unwrap_or_default(), Response::builder());
        Ok(match first {
            _ if !accepted
                && (["private", "files", "token", "v1", "mcp", "scripted", "socket", "test.Echo"]
                    .contains(&first)
                    || first.ends_with(".git")) =>
            {
                whole(ok.status(401), "who are you?".into())
            }
            "echo" => whole(ok.header("x-echo", &credential), [credential.as_bytes(), &body].concat().into()),
            "digest" => whole(ok, crate::sha256(credential.as_bytes()).into()),
            "seen" => {
                let (target, http2) = (head.uri.to_string(), version == Version::HTTP_2);
                let seen = json!({ "target": target, "http2": http2, "peer": peer, "cookie": header(&head, "cookie") });
                whole(ok, format!("{seen}\n").into())
            }
            "redirect" => whole(ok.status(302).header("location", head.uri.query().unwrap()), Bytes::new()),
            "release" => {
                self.release(&path["/release".len()..]);
                whole(ok, Bytes::new())
            }
            "files" => {
                match std::fs::read(self.files.lock().join(path["/files/".len()..].trim_end_matches('/'))) {
                    Ok(content) if path.ends_with('/') => {
                        whole(ok.header("content-type", "text/html"), content.into())
                    }
                    Ok(content) => whole(ok, content.into()),
                    Err(_) => whole(ok.status(404), Bytes::new()),
                }
            }
            // As at S3, a signed URL takes no other credential.
            "docker" if !credential.is_empty() => whole(ok.status(400), Bytes::new()),
            "docker" | "token" => {
                whole(ok, std::fs::read(self.registry.lock().join(&path[1..])).unwrap().into())
            }
            "pool" => whole(ok, pattern(5 << 20).into()),
            "bulk" => streams::bulk(self, path),
            "download" => streams::download(self, path),
            "events" => streams::events(self, path),
            "v1" => streams::model(self, path),
            "metered" => models::answer(&path, &body),
            "scripted" => {
                self.inbox.lock().push((path.clone(), head.headers, body.clone()));
                scripted::answer(self, &path, &body).await
            }
            "shop-page" => {
                whole(ok.header("content-type", "text/html").header("set-cookie", "seen=1"), PAGE.into())
            }
            "mcp" => mcp::answer(self, &head, &body).await,
            "inbox" => {
                let fails = path.ends_with("flaky") && self.received(&path).is_empty();
                self.inbox.lock().push((path, head.headers, body));
                let response =
                    ok.status(if fails { 503 } else { 200 }).header("content-type", "application/json");
                whole(response, json!({ "decision": "approve" }).to_string().into())
            }
            "socket" => streams::websocket(&head, upgrade),
            "test.Echo" => streams::grpc(&head, body),
            "oauth" => self.provider.answer(&head, &body),
            _ => match repository(first) {
                Some(path) => {
                    tokio::task::spawn_blocking(move || git::answer(&path, &head, &body)).await.unwrap()
                }
                None => whole(ok, "hello".into()),
            },
        })
    }
}

fn header(head: &Parts, name: &str) -> String {
    head.headers.get(name).map(|value| value.to_str().unwrap().into()).unwrap_or_default()
}

fn whole(response: hyper::http::response::Builder, body: Bytes) -> Response<Body> {
    response.body(Full::new(body).map_err(|never| match never {}).boxed_unsync()).unwrap()
}
