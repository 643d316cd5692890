//! One gate on one thread, fed from TCP listeners in place of a link.

use super::{GATE_PORT, PASSING_PORT, SECRET, UPSTREAM_PORT};
use coppice_gate::{Authority, Gate, Node, Secret, Secrets, Upstream, audit::Spool};
use coppice_policy::{Grant, Limits, Network, Scheme, Terms};
use serde_json::json;
use std::{fs, net::Ipv4Addr, num::NonZeroU64, sync::Arc, time::Duration};
use tokio::net::TcpListener;

/// In the bench's folder.
pub fn serve() {
    let hosts = ["localhost", "passed.localhost"];
    let fixed = hosts.map(|host| (host.parse().unwrap(), Ipv4Addr::LOCALHOST.into()));
    // They are counted against, and never reached.
    let high = NonZeroU64::new(1 << 40);
    let node = Node {
        network: Network { reachable_private: vec!["127.0.0.1/32".parse().unwrap()], ..Network::default() }
            .into(),
        limits: Limits { connections: high, requests_per_second: high, bytes_per_second: high },
        authority: tokio::sync::watch::Sender::new(
            Authority::from_pem(&Authority::generate().unwrap()).unwrap().into(),
        ),
        upstream: Upstream::new(fixed.into(), Some(&fs::read("ca.pem").unwrap()), None).unwrap(),
        spool: Spool::open(&std::env::current_dir().unwrap().join("audit.jsonl")).unwrap(),
    };
    let allow = json!([
        { "host": hosts[0], "ports": [UPSTREAM_PORT], "methods": ["GET", "POST"], "paths": ["/**"], "secret": "token" },
        { "host": hosts[1], "ports": [UPSTREAM_PORT] },
    ]);
    let grant: Grant = serde_json::from_value(json!({ "allow": allow })).unwrap();
    let secrets: Secrets = Box::new(move |_| {
        let terms = Terms { hosts: vec![hosts[0].parse().unwrap()], allow_plaintext: false };
        Box::pin(async { Secret::new(terms, &Scheme::Bearer, SECRET, 1, Duration::from_secs(30)) })
    });
    let gate = Arc::new(Gate::new(node.into(), "team".into(), "sandbox".into(), grant, secrets));
    let listen = async |host: &'static str, listener: TcpListener| {
        while let Ok((stream, _)) = listener.accept().await {
            stream.set_nodelay(true).unwrap();
            tokio::spawn(gate.clone().serve(host, UPSTREAM_PORT, stream));
        }
    };
    tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap().block_on(async {
        let bind = async |port| TcpListener::bind((Ipv4Addr::LOCALHOST, port)).await.unwrap();
        let (passing, opening) = (bind(PASSING_PORT).await, bind(GATE_PORT).await);
        tokio::join!(listen(hosts[0], opening), listen(hosts[1], passing))
    });
}
