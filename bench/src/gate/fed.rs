//! One gate on one thread, fed from TCP listeners in place of a link.

use super::{FULL_PORT, GATE_PORT, PASSING_PORT, SECRET, UPSTREAM_PORT};
use coppice_gate::{Authority, Charter, Gate, Ledger, Node, Secret, Secrets, Upstream, audit::Spool};
use coppice_policy::{Grant, Limits, Network, Scheme, Terms};
use coppice_proto::node::{Answer, TeamPolicy, question::Kind};
use serde_json::{Value, json};
use std::{fs, net::Ipv4Addr, num::NonZeroU64, sync::Arc, time::Duration};
use tokio::net::TcpListener;

const RULES: usize = 100;
/// What the ledger's stand-in takes to answer.
const LEDGER_DELAY: Duration = Duration::from_millis(2);

/// `entry` among other entries, a history rule and a budget, and a policy with as many statements. A tenth of
/// each are about the host that is asked, and so must be looked at closely.
fn mediation(entry: Value) -> (Value, String) {
    let host =
        |at: usize| if at.is_multiple_of(10) { "localhost".into() } else { format!("host-{at}.example") };
    let other = |at| json!({ "host": host(at), "ports": [UPSTREAM_PORT], "methods": ["PUT"], "paths": [format!("/area-{at}/**")] });
    let allow: Value = (1..RULES).map(other).chain([entry]).collect();
    let history = json!([{ "after": "private", "host": "public", "then": "deny" }]);
    let forbid = |at| {
        format!(
            "forbid (principal, action, resource == Host::{:?}) when {{ context.path like \"/area-{at}/*\" }};",
            host(at)
        )
    };
    let policy = (1..RULES).map(forbid).chain(["permit (principal, action, resource);".into()]).collect();
    (json!({ "allow": allow, "history": history, "budget": { "requests": 1_u64 << 40 } }), policy)
}

fn ledger() -> Ledger {
    Arc::new(|question| {
        Box::pin(async move {
            tokio::time::sleep(LEDGER_DELAY).await;
            let requests = if let Some(Kind::Reserve(cost)) = question.kind { cost.requests } else { 0 };
            Some(Answer { requests, ticket: coppice_proto::Id::random("t").to_string(), ..Answer::default() })
        })
    })
}

/// In the bench's folder.
pub fn serve() {
    let hosts = ["localhost", "passed.localhost"];
    let fixed = hosts.map(|host| (host.parse().unwrap(), Ipv4Addr::LOCALHOST.into()));
    // They are counted against, and never reached.
    let high = NonZeroU64::new(1 << 40);
    let node = Arc::new(Node {
        policies: Default::default(),
        network: Network { reachable_private: vec!["127.0.0.1/32".parse().unwrap()], ..Network::default() }
            .into(),
        limits: Limits { connections: high, requests_per_second: high, bytes_per_second: high },
        authority: tokio::sync::watch::Sender::new(
            Authority::from_pem(&Authority::generate().unwrap()).unwrap().into(),
        ),
        upstream: Upstream::new(fixed.into(), Some(&fs::read("ca.pem").unwrap()), None).unwrap(),
        spool: Spool::open(&std::env::current_dir().unwrap().join("audit.jsonl")).unwrap(),
    });
    let entry = json!({ "host": hosts[0], "ports": [UPSTREAM_PORT], "methods": ["GET", "POST"], "paths": ["/**"], "secret": "token" });
    let gate = |team: &str, grant: Value| {
        let secrets: Secrets = Box::new(move |_| {
            let terms = Terms { hosts: vec![hosts[0].parse().unwrap()], allow_plaintext: false };
            Box::pin(async { Secret::new(terms, &Scheme::Bearer, SECRET, 1, Duration::from_secs(30)) })
        });
        let grant: Grant = serde_json::from_value(grant).unwrap();
        Arc::new(Gate::new(node.clone(), Charter::new(team, "sandbox", grant), secrets).governed(ledger()))
    };
    let (full, text) = mediation(entry.clone());
    let gates = [
        (
            PASSING_PORT,
            hosts[1],
            gate("plain", json!({ "allow": [{ "host": hosts[1], "ports": [UPSTREAM_PORT] }] })),
        ),
        (FULL_PORT, hosts[0], gate("full", full)),
        // Last, since the bench waits for this port.
        (GATE_PORT, hosts[0], gate("plain", json!({ "allow": [entry] }))),
    ];
    tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap().block_on(async {
        node.policies.take(TeamPolicy { team: "full".into(), text, version: 1, serial: 1 }).await;
        for (port, host, gate) in gates {
            let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, port)).await.unwrap();
            tokio::spawn(async move {
                while let Ok((stream, _)) = listener.accept().await {
                    stream.set_nodelay(true).unwrap();
                    tokio::spawn(gate.clone().serve(host, UPSTREAM_PORT, "", stream));
                }
            });
        }
        std::future::pending().await
    })
}
