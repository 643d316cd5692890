//! A real `coppice up` or a whole cluster, their clients, PostgreSQL, an S3 server, a registry, and an upstream for
//! guests to reach. Everything here panics on failure, with what it saw.

mod bucket;
pub mod cluster;
pub mod components;
mod hostile;
mod http;
pub mod limits;
mod postgres;
mod registry;
mod sandbox;
mod search;
mod server;
mod upstream;
mod usage;

pub use bucket::{Bucket, Exchange, Fate, Minio};
pub use hostile::{HOSTILE, beside_hostile};
pub use http::Reply;
pub use postgres::Postgres;
pub use registry::Registry;
pub use sandbox::{Events, Sandbox};
pub use search::Search;
pub use server::{Child, Ran, Server, await_exit, coppice, kill_if_alive, processes_in, run, signal};
pub use upstream::{EVENTS, GREETER_PORT, STAGES, TOKEN, Upstream, download_piece, event, pattern, script};
pub use usage::{descriptors, status_field, status_kib};

use std::{
    env,
    path::PathBuf,
    sync::LazyLock,
    time::{Duration, Instant},
};
use tokio::runtime::Runtime;

pub static RUNTIME: LazyLock<Runtime> = LazyLock::new(|| Runtime::new().unwrap());

pub fn sha256(bytes: &[u8]) -> String {
    hex::encode(aws_lc_rs::digest::digest(&aws_lc_rs::digest::SHA256, bytes))
}

/// Where the Makefile puts the programs that the tests need.
pub fn cached(name: &str) -> PathBuf {
    let cache =
        env::var_os("XDG_CACHE_HOME").map_or_else(|| env::home_dir().unwrap().join(".cache"), PathBuf::from);
    let path = cache.join("coppice").join(name);
    assert!(path.exists(), "{} is missing; run `make minio tools`", path.display());
    path
}

/// `qemu`, unless `COPPICE_NODE_VMM` says otherwise.
pub fn vmm() -> String {
    env::var("COPPICE_NODE_VMM").unwrap_or_else(|_| "qemu".into())
}

/// A quarter of `full` under `COPPICE_TEST_SHORT`, which is for the doubly emulated host in CI.
pub fn rounds(full: usize) -> usize {
    if env::var_os("COPPICE_TEST_SHORT").is_some() { full.div_ceil(4) } else { full }
}

/// Polls until `check` gives a value. The deadline only turns a hang into a failure.
pub fn eventually<T>(what: &str, mut check: impl FnMut() -> Option<T>) -> T {
    let (started, mut pause) = (Instant::now(), Duration::from_millis(1));
    loop {
        if let Some(value) = check() {
            return value;
        }
        assert!(started.elapsed() < Duration::from_secs(300), "gave up waiting for {what}");
        std::thread::sleep(pause);
        pause = (pause * 5 / 4).min(Duration::from_millis(200));
    }
}

pub fn until(what: &str, mut holds: impl FnMut() -> bool) {
    eventually(what, || holds().then_some(()));
}

/// A seeded source of choices. `COPPICE_TEST_SEED` changes them all.
pub struct Dice(u64);

impl Dice {
    pub fn new(stream: u64) -> Dice {
        Dice(env::var("COPPICE_TEST_SEED").map_or(1, |seed| seed.parse().unwrap()) * 1000 + stream)
    }

    pub fn below(&mut self, limit: usize) -> usize {
        self.0 = self.0.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1_442_695_040_888_963_407);
        (self.0 >> 33) as usize % limit
    }
}

/// Holds a page of `docs/reference` to the text that the code gives. With `COPPICE_TEST_WRITE` it writes that.
#[track_caller]
pub fn assert_generated(name: &str, text: &str) {
    let path = PathBuf::from(env!("CARGO_MANIFEST_DIR")).join("../docs/reference").join(name);
    let text = format!("<!-- `make reference` writes this page from the code. -->\n\n{text}");
    if env::var_os("COPPICE_TEST_WRITE").is_some() {
        std::fs::write(&path, &text).unwrap();
    }
    assert!(
        std::fs::read_to_string(path).is_ok_and(|it| it == text),
        "{name} is out of date; run `make reference`"
    );
}
