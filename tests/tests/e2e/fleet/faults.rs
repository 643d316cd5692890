//! Each part of the cluster dies, is cut off or is restarted, while clients are at work.

use super::{
    NODE_TIMEOUT,
    beacon::Beacon,
    history, pinned, small, take_turn, text,
    workload::{Weather, Workload},
};
use coppice_tests::{
    Sandbox,
    cluster::{Cluster, Team},
    eventually, until,
};
use rustix::process::Signal;
use serde_json::json;
use std::{fs, thread};

#[test]
fn whatever_dies_no_snapshot_is_lost_and_nothing_runs_twice_sticks_or_leaks() {
    let cluster = take_turn();
    let team = cluster.team("faults");
    let workload = Workload::new(&team, Weather::Foul);
    for fault in [an_agent_and_a_replica_die, the_database_and_the_store_die, a_node_is_cut_off, a_node_dies]
    {
        fault(&cluster, &team, &workload);
        until("every sandbox to go", || team.list("sandboxes").is_empty());
    }
    workload.assert_every_snapshot_restores();
    assert_nothing_is_left(&cluster, &team);
}

#[track_caller]
fn await_loss(sandbox: &Sandbox<'_>) {
    until("it to be lost", || sandbox.state() == "lost");
    assert_eq!(sandbox.inspect()["error"]["code"], "node_lost");
}

fn await_running(sandbox: &Sandbox<'_>, generation: u64) {
    until(&format!("it to run in generation {generation}"), || {
        let now = sandbox.inspect();
        now["state"] == "running" && now["generation"] == generation
    });
}

fn an_agent_and_a_replica_die(cluster: &Cluster, team: &Team, workload: &Workload<'_>) {
    let (node, beacon) = (&cluster.nodes[0], Beacon::start(&team.via[1], pinned("a")));
    let vms = node.vms();
    assert_eq!(vms.len(), 1);
    workload.during(|| {
        node.stop(Signal::KILL);
        node.start();
        beacon.await_calls();
        workload.await_progress();

        cluster.replicas[0].stop(Signal::KILL);
        workload.await_progress();
        cluster.replicas[0].start();
    });
    await_running(&beacon.sandbox, 1);
    assert!(node.vms().contains(&vms[0]));
    beacon.assert_ran_on(&[node]);
    beacon.assert_only_counted_up();
}

fn the_database_and_the_store_die(cluster: &Cluster, team: &Team, workload: &Workload<'_>) {
    let (node, beacon) = (&cluster.nodes[1], Beacon::start(team, pinned("b")));
    let (route, mut snapshot) = (beacon.sandbox.route("POST /snapshots"), String::new());
    workload.during(|| {
        cluster.postgres.kill();
        beacon.await_calls();
        assert_eq!(team.call("GET /sandboxes", json!({})).code(), "unavailable");
        // Every node's last report grows too old, through no fault of its own.
        thread::sleep(NODE_TIMEOUT);
        cluster.postgres.restart();
        workload.await_progress();

        beacon.sandbox.sh("echo through the outage > file");
        cluster.s3.kill();
        thread::scope(|scope| {
            let taking = scope.spawn(|| team.insist(&route, json!({})));
            until("the node to miss the store", || {
                taking.is_finished() || cluster.describe(node)["problem"].is_string()
            });
            let was_early = taking.is_finished();
            cluster.s3.restart();
            let reply = taking.join().unwrap();
            assert!(!was_early, "with no store, a snapshot gave {reply:?}");
            snapshot = text(&reply.ok()["id"]);
        });
    });
    assert_eq!(history(&beacon.sandbox), ["created"]);
    beacon.assert_ran_on(&[node]);
    beacon.assert_only_counted_up();
    let elsewhere = team.create(json!({ "snapshot": snapshot, "placement": pinned("c") }));
    assert_eq!(elsewhere.sh("cat file"), "through the outage");
}

/// The node can still reach the world, so only its own lease keeps its copies quiet.
fn a_node_is_cut_off(cluster: &Cluster, team: &Team, workload: &Workload<'_>) {
    let node = &cluster.nodes[2];
    let [restored, rewound, left] = cluster.only_on(node, || {
        [json!({ "restore": true }), json!({}), json!({})].map(|placement| Beacon::start(team, placement))
    });
    let [_, snapshot] = [&restored, &rewound].map(|beacon| beacon.sandbox.snapshot());
    workload.during(|| {
        node.host().partition();
        cluster.await_state(node, "down");
        [&rewound, &left].into_iter().for_each(|beacon| await_loss(&beacon.sandbox));
        eventually("the rewind to be let through", || {
            let reply = rewound.sandbox.call("POST /rewind", json!({ "snapshot": snapshot }));
            (reply.code() != "unavailable").then(|| reply.ok())
        });
        for beacon in [&restored, &rewound] {
            await_running(&beacon.sandbox, 2);
            beacon.await_call_from(cluster.node_of(&beacon.sandbox));
        }

        node.host().heal();
        cluster.await_state(node, "ready");
        await_running(&left.sandbox, 1);
    });
    until("the old copies to go", || node.vms().len() == 1);
    for beacon in [&restored, &rewound] {
        let home = cluster.node_of(&beacon.sandbox);
        assert_ne!(home.name, node.name);
        beacon.assert_ran_on(&[node, home]);
    }
    left.assert_ran_on(&[node]);
    left.assert_only_counted_up();
    assert_eq!(history(&left.sandbox), ["created", "lost", "recovered"]);
    until("the refusals", || left.sandbox.decisions().iter().any(|it| it.starts_with("deny node_cut_off")));
}

fn a_node_dies(cluster: &Cluster, team: &Team, workload: &Workload<'_>) {
    let node = &cluster.nodes[0];
    let (restored, [lost, paused]) = cluster.only_on(node, || {
        (Beacon::start(team, json!({ "restore": true })), [(); 2].map(|()| team.create(small(json!({})))))
    });
    restored.sandbox.sh("echo durable > file");
    restored.sandbox.snapshot();
    restored.sandbox.sh("echo fleeting > file");
    paused.sh("echo parked > /dev/shm/file");
    let parked = format!("/snapshots/{}", text(&paused.post("/pause")["snapshot"]));
    until("the pause to be durable", || team.get(&parked)["durable"] == true);
    workload.during(|| {
        node.lose();
        cluster.await_state(node, "down");
        await_loss(&lost);
        assert_eq!(cluster.operator.call("POST /store/gc", json!({})).code(), "unavailable");
        await_running(&restored.sandbox, 2);
        assert_eq!(restored.sandbox.sh("cat file"), "durable");
        paused.post("/resume");
        assert_eq!(paused.sh("cat /dev/shm/file"), "parked");

        node.start();
        cluster.await_state(node, "ready");
    });
    assert_eq!(lost.state(), "lost");
    restored.assert_ran_on(&[node, cluster.node_of(&restored.sandbox)]);
}

fn assert_nothing_is_left(cluster: &Cluster, team: &Team) {
    let assert_is_sound =
        || assert_eq!(team.call("POST /store/verify", json!({})).ok()["problems"], json!([]));
    assert_is_sound();
    assert!(team.list("sandboxes").is_empty());
    team.delete_all("snapshots");
    until("the team's data to be collected", || {
        assert_eq!(cluster.operator.insist("POST /store/gc", json!({})).ok()["problems"], json!([]));
        let stats = team.get("/store");
        stats["manifests"] == 0 && stats["layers"] == 0
    });
    assert_is_sound();
    let nothing = json!({ "sandboxes": 0, "cpus": 0, "memory_bytes": 0, "stored_bytes": 0 });
    assert_eq!(team.get("/team")["used"], nothing);
    for node in &cluster.nodes {
        until(&format!("{} to have no VM", node.name), || node.vms().is_empty());
        for folder in ["node/vms", "node/sandboxes"].map(|folder| node.data.join(folder)) {
            until(&format!("{} to be empty", folder.display()), || {
                fs::read_dir(&folder).unwrap().count() == 0
            });
        }
        until(&format!("{} to set nothing aside", node.name), || {
            cluster.describe(node)["reserved_bytes"] == 0
        });
    }
    for table in ["sandboxes", "waiters", "mounts", "idempotent_calls WHERE response IS NULL"] {
        let count = format!("SELECT count(*) FROM {table}");
        until(&format!("no rows in {table}"), || cluster.postgres.query(&cluster.database, &count) == "0");
    }
}

#[test]
fn replicas_and_agents_restart_one_at_a_time_with_no_failed_call() {
    let cluster = take_turn();
    let team = cluster.team("upgrade");
    let (workload, beacon) = (Workload::new(&team, Weather::Fair), Beacon::start(&team, pinned("b")));
    let node = &cluster.nodes[1];
    let vm = node.vms()[0];
    workload.during(|| {
        for replica in &cluster.replicas {
            assert!(replica.stop(Signal::TERM), "{}", replica.log());
            replica.start();
        }
        // One command spans the restart of its node's agent.
        thread::scope(|scope| {
            let script = "seq 1000; : > begun; until [ -e go ]; do sleep 0.5; done; seq 1001 2000";
            let request = json!({ "argv": ["sh", "-ec", script], "timeout_ms": 300_000 });
            let running = scope.spawn(|| beacon.sandbox.exec(request).ok());
            beacon.sandbox.sh("until [ -e begun ]; do sleep 0.2; done");
            for node in &cluster.nodes {
                assert!(node.stop(Signal::TERM), "{}", node.log());
                node.start();
            }
            beacon.sandbox.put("go", "");
            crate::assert_same(&text(&running.join().unwrap()["stdout"]), &crate::numbers(2000));
        });
    });
    assert!(node.vms().contains(&vm));
    assert_eq!(history(&beacon.sandbox), ["created"]);
    beacon.assert_ran_on(&[node]);
    beacon.assert_only_counted_up();
    workload.assert_every_snapshot_restores();
}
