//! A bucket on a real MinIO server, behind a relay that can watch, delay and break each request.

use crate::{RUNTIME, until};
use bytes::Bytes;
use coppice_store::objects::{Directory, Objects, S3};
use futures_util::{StreamExt, stream};
use http_body_util::{BodyExt, StreamBody};
use hyper::{
    Request, Response,
    body::{Frame, Incoming},
    service::service_fn,
};
use hyper_util::rt::TokioIo;
use parking_lot::Mutex;
use std::{
    env, fs, io,
    net::{IpAddr, SocketAddr},
    path::Path,
    process::{Child, Command, Stdio},
    sync::{
        Arc, LazyLock,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
    time::Duration,
};
use tempfile::TempDir;
use tokio::net::{TcpListener, TcpStream};

/// It ends with the tests' process namespace.
static MINIO: LazyLock<Minio> = LazyLock::new(|| Minio::start_at([127, 0, 0, 3].into()));

/// A server with one bucket, which is called `bucket`.
pub struct Minio {
    pub address: SocketAddr,
    process: Mutex<Option<Child>>,
    folder: TempDir,
}

impl Minio {
    pub fn start_at(address: IpAddr) -> Minio {
        let folder = tempfile::tempdir().unwrap();
        fs::create_dir_all(folder.path().join("data/bucket")).unwrap();
        let address = std::net::TcpListener::bind((address, 0)).unwrap().local_addr().unwrap();
        let minio = Minio { address, process: Mutex::default(), folder };
        minio.restart();
        minio
    }

    pub fn kill(&self) {
        if let Some(mut process) = self.process.lock().take() {
            let _ = process.kill().and_then(|()| process.wait());
        }
    }

    /// Kills it if it runs, and starts it on the same address and data.
    pub fn restart(&self) {
        self.kill();
        let mut minio = Command::new(crate::cached("test-minio/bin/minio"));
        minio.args(["server", "--quiet", "--address", &self.address.to_string()]);
        minio.arg(self.folder.path().join("data")).env("HOME", self.folder.path());
        for (own, given) in
            [("MINIO_ROOT_USER", "AWS_ACCESS_KEY_ID"), ("MINIO_ROOT_PASSWORD", "AWS_SECRET_ACCESS_KEY")]
        {
            minio.env(own, env::var(given).expect("this runs under tests/isolate.sh"));
        }
        minio.envs(["MINIO_UPDATE", "MINIO_BROWSER", "MINIO_CALLHOME_ENABLE"].map(|name| (name, "off")));
        let mut process = self.process.lock();
        let minio = minio.stdin(Stdio::null()).stdout(Stdio::null()).stderr(Stdio::null()).spawn();
        let minio = process.insert(minio.unwrap());
        until("MinIO", || {
            assert!(minio.try_wait().unwrap().is_none(), "MinIO exited");
            RUNTIME.block_on(S3::connect("bucket", Some(&format!("http://{}", self.address)))).is_ok()
        });
    }

    pub fn is_running(&self) -> bool {
        self.process.lock().is_some()
    }

    /// `location` is as `S3::connect` takes it.
    pub fn copy_in(&self, location: &str, store: &Path, folder: &str) {
        let directory = Directory::open(store.into()).unwrap();
        RUNTIME.block_on(async {
            let objects = S3::connect(location, Some(&format!("http://{}", self.address))).await.unwrap();
            for object in directory.list(folder).await.unwrap() {
                let bytes = directory.get(&object.name, None).await.unwrap().unwrap();
                objects.put(&object.name, bytes).await.unwrap();
            }
        });
    }
}

impl Drop for Minio {
    fn drop(&mut self) {
        self.kill();
    }
}

/// MinIO checks the signature of the request as it is.
pub(crate) async fn pass_to_minio(request: Request<Incoming>) -> hyper::Result<Response<Incoming>> {
    let address = tokio::task::spawn_blocking(|| MINIO.address).await.unwrap();
    let stream = TcpStream::connect(address).await.unwrap();
    let (mut sender, connection) = hyper::client::conn::http1::handshake(TokioIo::new(stream)).await?;
    tokio::spawn(connection);
    sender.send_request(request).await
}

#[derive(Clone, Debug)]
pub struct Exchange {
    pub method: String,
    /// The object's name in the store. It is empty for a listing.
    pub object: String,
    pub range: Option<String>,
    /// The size of the reply's body, once MinIO has answered.
    pub answered: Option<usize>,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Fate {
    Pass,
    /// The connection closes with no reply.
    Drop,
    /// A 503.
    Refuse,
    /// The reply stops halfway.
    Cut,
}

type Judge = Box<dyn FnMut(&Exchange) -> Fate + Send>;

struct Relay {
    prefix: String,
    delay: Mutex<Duration>,
    judge: Mutex<Judge>,
    log: Mutex<Vec<Exchange>>,
}

pub struct Bucket {
    /// Goes straight to MinIO.
    pub objects: S3,
    pub address: SocketAddr,
    relay: Arc<Relay>,
}

impl Bucket {
    #[allow(clippy::new_without_default)]
    pub fn new() -> Bucket {
        static MADE: AtomicUsize = AtomicUsize::new(0);
        let prefix = format!("some/prefix{}", MADE.fetch_add(1, Relaxed));
        let (location, direct) = (format!("bucket/{prefix}"), format!("http://{}", MINIO.address));
        let objects = RUNTIME.block_on(S3::connect(&location, Some(&direct))).unwrap();
        let judge: Judge = Box::new(|_| Fate::Pass);
        let relay =
            Arc::new(Relay { prefix, delay: Mutex::default(), judge: judge.into(), log: Mutex::default() });
        let listener = RUNTIME.block_on(TcpListener::bind("127.0.0.1:0")).unwrap();
        let (address, serving) = (listener.local_addr().unwrap(), relay.clone());
        RUNTIME.spawn(async move {
            while let Ok((stream, _)) = listener.accept().await {
                let (relay, _) = (serving.clone(), stream.set_nodelay(true));
                let service = service_fn(move |request| relay.clone().pass(request));
                tokio::spawn(
                    hyper::server::conn::http1::Builder::new()
                        .serve_connection(TokioIo::new(stream), service),
                );
            }
        });
        Bucket { objects, address, relay }
    }

    /// As `S3::connect` takes it.
    pub fn location(&self) -> String {
        format!("bucket/{}", self.relay.prefix)
    }

    /// The `[store]` keys that lead here.
    pub fn settings(&self) -> String {
        format!("url = 's3://{}'\nendpoint = 'http://{}'", self.location(), self.address)
    }

    pub fn copy_in(&self, store: &Path, folder: &str) {
        MINIO.copy_in(&self.location(), store, folder);
    }

    pub fn delay(&self, by: Duration) {
        *self.relay.delay.lock() = by;
    }

    /// `judge` sees each request before MinIO does, and again once MinIO has answered.
    pub fn judge(&self, judge: impl FnMut(&Exchange) -> Fate + Send + 'static) {
        *self.relay.judge.lock() = Box::new(judge);
    }

    /// The requests that MinIO has answered since this was last called.
    pub fn take_log(&self) -> Vec<Exchange> {
        std::mem::take(&mut self.relay.log.lock())
    }
}

type Body = StreamBody<stream::BoxStream<'static, io::Result<Frame<Bytes>>>>;

impl Relay {
    async fn pass(
        self: Arc<Self>,
        request: Request<Incoming>,
    ) -> Result<Response<Body>, Box<dyn std::error::Error + Send + Sync>> {
        let mut exchange = Exchange {
            method: request.method().to_string(),
            object: request
                .uri()
                .path()
                .split_once(&format!("{}/", self.prefix))
                .unwrap_or_default()
                .1
                .into(),
            range: request.headers().get("range").map(|range| range.to_str().unwrap().into()),
            answered: None,
        };
        let delay = *self.delay.lock();
        tokio::time::sleep(delay).await;
        let mut fate = (self.judge.lock())(&exchange);
        let (mut reply, mut body) = (Response::new(()), Bytes::new());
        if matches!(fate, Fate::Pass | Fate::Cut) {
            let stream = TcpStream::connect(MINIO.address).await?;
            stream.set_nodelay(true)?;
            let (mut sender, connection) =
                hyper::client::conn::http1::handshake(TokioIo::new(stream)).await?;
            tokio::spawn(connection);
            let (head, incoming) = sender.send_request(request).await?.into_parts();
            (reply, body) = (Response::from_parts(head, ()), incoming.collect().await?.to_bytes());
            exchange.answered = Some(body.len());
            fate = (self.judge.lock())(&exchange);
            self.log.lock().push(exchange);
        }
        let frames = match fate {
            Fate::Pass => vec![Ok(body)],
            Fate::Cut => vec![Ok(body.slice(..body.len() / 2)), Err(io::Error::other("cut"))],
            Fate::Drop => return Err("dropped".into()),
            Fate::Refuse => {
                reply = Response::builder().status(503).body(())?;
                vec![Ok("<Error><Code>SlowDown</Code><Message>Try later.</Message></Error>".into())]
            }
        };
        // The pause lets each frame be sent before the next can end the connection.
        let frames = stream::iter(frames)
            .then(async |frame| (tokio::task::yield_now().await, frame.map(Frame::data)).1);
        Ok(reply.map(|()| StreamBody::new(frames.boxed())))
    }
}
