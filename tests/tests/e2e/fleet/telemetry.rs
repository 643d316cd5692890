//! Traces, metrics and logs.

use super::{
    collector::{COLLECTOR, TRACE},
    grant_with_secret, small, take_turn, text,
};
use coppice_tests::{Server, TOKEN, cluster::reserve, eventually, until};
use serde_json::{Value, json};
use std::{net::SocketAddr, sync::LazyLock};

/// Where the second replica serves its metrics.
pub static SCRAPED: LazyLock<SocketAddr> = LazyLock::new(|| reserve([127, 0, 0, 2].into()));
const CALLER: &str = "00f067aa0ba902b7";

/// The names of the spans from the caller's child down to the gate's, once all have arrived.
fn path_to_the_gate() -> Option<Vec<String>> {
    let spans = COLLECTOR.spans.lock();
    spans.iter().filter(|span| span.name == "gate").find_map(|mut span| {
        let mut names = vec![span.name.clone()];
        while hex::encode(&span.parent_span_id) != CALLER {
            span = spans.iter().find(|parent| parent.span_id == span.parent_span_id)?;
            names.insert(0, span.name.clone());
        }
        Some(names)
    })
}

#[test]
fn a_trace_runs_from_the_api_to_the_gate_and_metrics_and_logs_come_out() {
    let cluster = take_turn();
    let team = cluster.team("traced");
    let sandbox = team.via[1].create(small(json!({ "grant": grant_with_secret(&team) })));
    let script = r#"echo $TRACEPARENT; curl -sS -H "traceparent: $TRACEPARENT" https://api.test/private"#;
    let (parent, request) = (format!("00-{TRACE}-{CALLER}-01"), json!({ "argv": ["sh", "-c", script] }));
    let ran =
        sandbox.server.send(&sandbox.route("POST /exec"), &[("traceparent", &parent)], request.to_string());
    let printed = text(&ran.ok()["stdout"]);
    assert!(printed.starts_with(&format!("00-{TRACE}-")) && printed.ends_with("\nhello"), "{ran:?}");

    let path = eventually("the spans", path_to_the_gate);
    let guest = path.iter().position(|name| name == "guest");
    assert!(path[0].to_lowercase().contains("exec") && guest.is_some_and(|at| at >= 2), "{path:?}");
    assert!(!format!("{:?}", COLLECTOR.spans.lock()).contains(*TOKEN));

    for name in ["coppice_gate_decisions", "coppice_node_sandboxes"] {
        until(name, || COLLECTOR.metrics.lock().iter().any(|metric| metric.starts_with(name)));
    }
    let scraped = Server::at(&SCRAPED.to_string(), "").send("GET //metrics", &[], "");
    let scraped = String::from_utf8_lossy(&scraped.body);
    assert!(scraped.contains("# TYPE coppice_"), "{scraped}");

    for daemon in cluster.replicas.iter().chain(&cluster.nodes) {
        let log = daemon.log();
        let is_record = |line| serde_json::from_str::<Value>(line).is_ok_and(|it| it["level"].is_string());
        assert!(log.lines().any(is_record), "{log}");
        assert!([*TOKEN, &team.key, &cluster.operator.key].iter().all(|secret| !log.contains(secret)));
    }
}
