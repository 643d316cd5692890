//! REST clients that create sandboxes for each team in turn, over connections that they keep open.

use bytes::Bytes;
use coppice_tests::RUNTIME;
use futures_util::future::try_join_all;
use http_body_util::{BodyExt, Full};
use hyper::{
    Request,
    client::conn::http1,
    header::{AUTHORIZATION, CONTENT_TYPE, HOST},
};
use hyper_util::rt::TokioIo;
use std::{
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
    time::{Duration, Instant},
};
use tokio::{net::TcpStream, time::timeout};

/// None may expire during a run.
const BODY: &[u8] = br#"{"ttl_seconds":86400}"#;
const HANG: Duration = Duration::from_secs(120);

pub struct Clients {
    address: String,
    bearers: Vec<String>,
    made: AtomicUsize,
}

impl Clients {
    pub fn new(address: &str, keys: &[String]) -> Arc<Clients> {
        let bearers = keys.iter().map(|key| format!("Bearer {key}")).collect();
        Arc::new(Clients { address: address.into(), bearers, made: AtomicUsize::new(0) })
    }

    pub fn made(&self) -> usize {
        self.made.load(Relaxed)
    }

    /// Returns the milliseconds that each create took, and panics if one fails.
    pub fn create(self: &Arc<Self>, count: usize, clients: usize) -> Vec<f64> {
        let (next, end) = (Arc::new(AtomicUsize::new(self.made())), self.made() + count);
        let tasks = (0..clients).map(|_| RUNTIME.spawn(self.clone().client(next.clone(), end)));
        RUNTIME.block_on(try_join_all(tasks)).expect("a create failed").concat()
    }

    async fn client(self: Arc<Self>, next: Arc<AtomicUsize>, end: usize) -> Vec<f64> {
        let stream = TcpStream::connect(self.address.as_str()).await.unwrap();
        stream.set_nodelay(true).unwrap();
        let (mut sender, connection) =
            http1::handshake::<_, Full<Bytes>>(TokioIo::new(stream)).await.unwrap();
        tokio::spawn(connection);
        let mut times = Vec::new();
        loop {
            let number = next.fetch_add(1, Relaxed);
            if number >= end {
                return times;
            }
            let request = Request::post("/api/v1/sandboxes")
                .header(HOST, self.address.as_str())
                .header(AUTHORIZATION, self.bearers[number % self.bearers.len()].as_str())
                .header(CONTENT_TYPE, "application/json")
                .body(Full::new(Bytes::from_static(BODY)))
                .unwrap();
            sender.ready().await.unwrap();
            let started = Instant::now();
            let response =
                timeout(HANG, sender.send_request(request)).await.expect("a create hangs").unwrap();
            let status = response.status().as_u16();
            let body = response.into_body().collect().await.unwrap().to_bytes();
            times.push(started.elapsed().as_secs_f64() * 1e3);
            assert_eq!(status, 200, "create {number}: {}", String::from_utf8_lossy(&body));
            self.made.fetch_add(1, Relaxed);
        }
    }
}
