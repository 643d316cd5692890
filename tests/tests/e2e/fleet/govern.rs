//! Budgets and approvals hold across nodes and replicas, and the audit log across a node's death.

use super::{SMALL_BYTES, TURN, pinned, small, take_turn, text};
use crate::govern::{add_tools, agent, await_state, call, expect, outcome, review};
use coppice_tests::{Server, Upstream, cluster::Cluster, until};
use rustix::process::Signal;
use serde_json::json;
use std::{collections::BTreeSet, sync::Barrier, thread};

const FORKS: usize = 32;
const TRIES: usize = 5;

/// Bash that sends one request and reads its `status`. Under emulation, curl would take much of a CPU.
fn request(line: &str) -> String {
    format!(
        r#"exec 3<> /dev/tcp/api.test/80
        printf '%s HTTP/1.1\r\nHost: api.test\r\nContent-Length: 0\r\n\r\n' "{line}" >&3
        read -r -t 120 -u 3 _ status _"#
    )
}

#[test]
fn thirty_two_forks_on_two_nodes_racing_for_a_hundred_requests_make_a_hundred() {
    // The shared nodes are too small, but their cases should not compete with this one.
    let _turn = TURN.lock();
    Server::shared().create(crate::small());
    let mut cluster = Cluster::new(None);
    cluster.seed(&Server::shared().data.join("store"));
    cluster.add_replica("");
    cluster.add_replica("");
    cluster.bootstrap();
    // Each has room for half of the forks, and the parent.
    let memory = ((FORKS / 2 + 1) * SMALL_BYTES / 4) >> 20;
    cluster.add_nodes(
        &["left", "right"],
        &format!("node.memory = '{memory}MiB'\nnode.overcommit = 4.0\nnode.park = false"),
    );

    let team = cluster.team("racers");
    let grant = json!({ "allow": [{ "host": "api.test" }], "budget": { "requests": 100 } });
    let parent = team.create(small(json!({ "grant": grant, "placement": { "wait_seconds": 300 } })));
    let script = format!(
        "echo set; read -r _; for _ in {{1..{TRIES}}}; do {}; echo $status; done",
        request("GET /raced")
    );
    let racer = parent.start("user", &script);
    parent.output(&racer, 0).wait_for("set\n");
    let (forks, start) = (parent.fork(FORKS), Barrier::new(FORKS));
    assert_eq!(BTreeSet::from_iter(forks.iter().map(|fork| text(&fork.inspect()["node"]))).len(), 2);

    let statuses: String = thread::scope(|scope| {
        let (racer, start) = (&racer, &start);
        let running = Vec::from_iter(forks.iter().map(|fork| {
            scope.spawn(move || {
                start.wait();
                fork.write_stdin(racer, "", "go\n").ok();
                let mut output = fork.output(racer, 0);
                output.finish();
                output.text()
            })
        }));
        running.into_iter().map(|fork| fork.join().unwrap()).collect()
    });
    assert_eq!(Upstream::shared().count("GET /raced"), 100);
    let refused = FORKS * TRIES - 100;
    assert_eq!(["200", "403"].map(|status| statuses.matches(status).count()), [100, refused], "{statuses}");
    let accounts = forks[0].call("GET /budget", json!({})).ok()["accounts"].take();
    let shared = accounts.as_array().unwrap().iter().find(|it| it["holder"] == parent.id);
    assert!(shared.is_some_and(|it| it["spent"]["requests"] == 100), "{accounts}");
    until("every request to be on record", || team.records("kind=http").len() == FORKS * TRIES);
    assert_eq!(
        team.records("verdict=deny").iter().filter(|it| it["reason"] == "budget_exhausted").count(),
        refused
    );
}

#[test]
fn a_node_that_is_killed_leaves_no_effect_without_its_record() {
    let (cluster, upstream) = (take_turn(), Upstream::shared());
    let (team, node) = (cluster.team("lineage"), &cluster.nodes[0]);
    let grant = json!({ "allow": [{ "host": "api.test" }] });
    let sandbox = team.create(small(json!({ "grant": grant, "placement": pinned(&node.name) })));
    let script =
        format!("while :; do n=$((n + 1)); ({}) 2> /dev/null || sleep 0.2; done", request("POST /effect/$n"));
    sandbox.start("user", &script);
    let await_effects = || {
        let before = upstream.requests("POST /effect/").len();
        until("more effects", || upstream.requests("POST /effect/").len() >= before + 3);
    };

    await_effects();
    node.stop(Signal::KILL);
    node.start();
    await_effects();
    // The control plane can have copied none of the last ones, and the guest dies too.
    node.host().partition();
    await_effects();
    node.lose();
    node.host().heal();
    node.start();

    until("every effect to have its record", || {
        let records = team.records(&format!("sandbox={}&kind=http&verdict=allow", sandbox.id));
        let recorded = BTreeSet::from_iter(records.iter().map(|it| format!("POST {}", text(&it["path"]))));
        upstream.requests("POST /effect/").iter().all(|effect| recorded.contains(effect))
    });
    assert_eq!(team.via[1].call("POST /audit/verify", json!({})).ok()["problems"], json!([]));
}

#[test]
fn a_released_call_runs_once_whichever_replica_lives() {
    let (cluster, upstream) = (take_turn(), Upstream::shared());
    let team = cluster.team("released");
    let (first, second) = (&team.via[0], &team.via[1]);
    add_tools(first, "shop", "released", json!({ "stall": { "approval": true } }));
    let grant = json!({ "allow": [{ "host": "api.test", "approval": true }] });
    let sandbox = team.create(small(json!({ "grant": grant })));
    let order = "-d n=1 https://api.test/released/order";
    let [pending] = expect(&sandbox, [(order, "approval_pending")]);
    let mut reviews = thread::scope(|scope| {
        let approval = &pending["approval"];
        [first, second]
            .map(|it| scope.spawn(move || review(it, "approve", approval)))
            .map(|it| it.join().unwrap())
    });
    reviews.sort();
    assert_eq!(reviews, ["already_decided", "ok"]);
    await_state(second, &pending["approval"], "done");
    expect(&sandbox, [(order, "hello")]);
    assert_eq!(upstream.count("POST /released/order"), 1);

    let (asker, why) =
        (agent(second, json!({ "allow": [{ "tool": "shop.*" }] })), json!({ "why": "no end" }));
    let approval = call(&asker, "shop.stall", why.clone())["approval"].take();
    assert_eq!(review(second, "approve", &approval), "ok");
    until("the call to be in flight", || upstream.tool_calls("released", "stall").len() == 1);
    // Either may have taken it.
    for replica in &cluster.replicas {
        replica.stop(Signal::KILL);
        replica.start();
    }
    await_state(first, &approval, "unknown");
    assert_eq!(outcome(&call(&asker, "shop.stall", why)), "outcome_unknown");
    assert_eq!(upstream.tool_calls("released", "stall").len(), 1);
    until("its record", || {
        team.records("kind=tool&verdict=allow").iter().any(|it| it["approval"] == approval)
    });
}

#[test]
fn nothing_is_spent_while_the_database_is_away() {
    let (cluster, upstream) = (take_turn(), Upstream::shared());
    let team = cluster.team("thrifty");
    let grant = json!({ "allow": [{ "host": "api.test" }], "budget": { "irreversible": 1000 } });
    let sandbox = team.create(small(json!({ "grant": grant })));
    // Reads cost nothing, so the guest can report each status through one.
    let (spend, report) = (request("POST /thrifty"), request("GET /spent/$status"));
    sandbox.start("user", &format!("while :; do {spend}; {report}; sleep 0.5; done"));
    until("a call", || upstream.count("GET /spent/200") > 0);
    cluster.postgres.kill();
    until("a refusal", || upstream.count("GET /spent/403") > 0);
    let made = upstream.count("POST /thrifty");
    assert_eq!(made, upstream.count("GET /spent/200"));
    cluster.postgres.restart();
    until("calls to go on", || upstream.count("POST /thrifty") > made);
    let denials = team.insist("GET /audit?verdict=deny", json!({})).ok();
    assert!(denials.to_string().contains("ledger_unavailable"), "{denials}");
}
