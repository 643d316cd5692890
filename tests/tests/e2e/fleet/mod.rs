//! A cluster of two replicas and three nodes. The cases share it, and take turns.

mod access;
mod agents;
mod beacon;
mod collector;
mod faults;
mod govern;
mod issuer;
mod moves;
mod placement;
mod quotas;
mod recovery;
mod replicas;
mod tasks;
mod teams;
mod telemetry;
mod trust;
mod web;
mod workload;

use crate::{farm::small, text};
use coppice_tests::{
    Sandbox, Server,
    cluster::{Cluster, reserve},
    run,
};
use parking_lot::{Mutex, MutexGuard};
use serde_json::{Value, json};
use std::{net::SocketAddr, ops::Deref, process::Command, sync::LazyLock, time::Duration};

const NODE_TIMEOUT: Duration = Duration::from_secs(15);
/// A node has room for this many sandboxes that request all their memory, and for twice as many others.
const SLOTS: usize = 4;
const SMALL_BYTES: usize = 192 << 20;

/// The first replica's second port, and what makes its certificate and that one's authority.
static TLS: LazyLock<SocketAddr> = LazyLock::new(|| reserve([127, 0, 0, 2].into()));
const CERTIFICATE: &str = "
    new() { openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 2 \"$@\"; }
    new -subj /CN=authority -keyout ca.key -out ca.pem -addext keyUsage=keyCertSign
    new -subj /CN=api -keyout key.pem -out cert.pem -CA ca.pem -CAkey ca.key \
        -addext subjectAltName=IP:127.0.0.2 -addext basicConstraints=CA:FALSE";

static TURN: Mutex<()> = Mutex::new(());
static CLUSTER: LazyLock<Cluster> = LazyLock::new(|| {
    // The shared server then has the booted snapshot of this shape, and three nodes need not each make one.
    Server::shared().create(crate::small());
    let mut cluster = Cluster::new(None);
    cluster.seed(&Server::shared().data.join("store"));
    run(Command::new("bash").args(["-ec", CERTIFICATE]).current_dir(&cluster.folder), b"").ok();

    let telemetry = format!(
        "telemetry.otlp_endpoint = 'http://{}'\ntelemetry.log_format = 'json'",
        collector::COLLECTOR.address
    );
    let replica = format!(
        "{telemetry}\nfleet.node_timeout = '{}s'\nfleet.offline_time = '30s'\n{}",
        NODE_TIMEOUT.as_secs(),
        issuer::ISSUER.settings()
    );
    cluster.add_replica(&format!(
        "{replica}\ntls.listen = '{}'\ntls.certificate = 'cert.pem'\ntls.key = 'key.pem'",
        *TLS
    ));
    cluster.add_replica(&format!("{replica}\ntelemetry.listen = '{}'", *telemetry::SCRAPED));
    cluster.bootstrap();
    let memory = (SLOTS * SMALL_BYTES) >> 20;
    cluster.add_nodes(
        &["a", "b", "c"],
        &format!("{telemetry}\nnode.memory = '{memory}MiB'\nnode.overcommit = 2.0\nnode.park = false"),
    );
    cluster
});

struct Turn {
    _held: MutexGuard<'static, ()>,
}

/// The cluster, whole and empty.
fn take_turn() -> Turn {
    let turn = Turn { _held: TURN.lock() };
    turn.repair();
    turn
}

impl Deref for Turn {
    type Target = Cluster;

    fn deref(&self) -> &Cluster {
        &CLUSTER
    }
}

impl Drop for Turn {
    fn drop(&mut self) {
        if let Some(cluster) = LazyLock::get(&CLUSTER).filter(|_| std::thread::panicking()) {
            cluster.show_logs();
        }
    }
}

fn pinned(node: &str) -> Value {
    json!({ "node_labels": { "name": node } })
}

fn events(server: &Server, after: u64) -> Vec<Value> {
    let reply = server.send(&format!("GET /events?after={after}"), &[], "");
    assert_eq!(reply.status, 200, "{reply:?}");
    serde_json::Deserializer::from_slice(&reply.body).into_iter().map(Result::unwrap).collect()
}

/// The kinds of its events, apart from snapshots.
fn history(sandbox: &Sandbox<'_>) -> Vec<String> {
    let own = events(sandbox.server, 0).into_iter().filter(|event| event["sandbox"] == sandbox.id);
    own.map(|event| text(&event["kind"])).filter(|kind| kind != "snapshot").collect()
}

/// The gate adds the secret `token` to its calls to `api.test`.
fn grant_with_secret(server: &Server) -> Value {
    let secret = json!({ "hosts": ["api.test"], "scheme": "bearer", "value": *coppice_tests::TOKEN });
    server.call("PUT /secrets/token", secret).ok();
    json!({ "allow": [{ "host": "api.test", "secret": "token" }] })
}

#[track_caller]
fn assert_secret_is_added(sandbox: &Sandbox<'_>) {
    assert_eq!(crate::ask(sandbox, "https://api.test/private"), "hello");
}
