//! Which node a sandbox gets, and who goes first when there is no room.

use super::{SLOTS, SMALL_BYTES, pinned, small, take_turn};
use coppice_tests::{cluster::Team, eventually, until};
use serde_json::{Value, json};
use std::thread;

#[test]
fn forks_fill_their_parents_node_and_spill_to_others() {
    let cluster = take_turn();
    let team = cluster.team("spill");
    let parent = team.create(small(json!({ "placement": { "memory_request_bytes": SMALL_BYTES } })));
    parent.sh("echo inherited > /dev/shm/file");
    let (home, forks) = (cluster.node_of(&parent), parent.fork(SLOTS + 1));
    let beside = forks.iter().filter(|fork| cluster.node_of(fork).name == home.name);
    assert_eq!(beside.count(), SLOTS - 1);
    forks.iter().for_each(|fork| assert_eq!(fork.sh("cat /dev/shm/file"), "inherited"));
    until("the node to say that it is full", || {
        cluster.describe(home)["reserved_bytes"] == SLOTS * SMALL_BYTES
    });
}

/// A whole slot of the node `c`.
fn slot(priority: i32, wait_seconds: u64) -> Value {
    let mut placement = pinned("c");
    placement["memory_request_bytes"] = SMALL_BYTES.into();
    placement["priority"] = priority.into();
    placement["wait_seconds"] = wait_seconds.into();
    small(json!({ "placement": placement }))
}

#[test]
fn on_a_full_node_the_team_with_less_goes_first_and_then_the_higher_priority() {
    let cluster = take_turn();
    let (rich, poor) = (cluster.team("rich"), cluster.team("poor"));
    let nowhere = small(json!({ "placement": { "node_labels": { "name": "nonesuch" }, "wait_seconds": 1 } }));
    assert_eq!(rich.call("POST /sandboxes", nowhere).code(), "unschedulable");

    let mut holders: Vec<_> = (0..SLOTS).map(|_| rich.create(slot(0, 60))).collect();
    assert!(holders.iter().all(|holder| cluster.node_of(holder).name == "c"));
    let refused = poor.call("POST /sandboxes", slot(0, 1));
    assert_eq!((refused.status, &*refused.code()), (429, "no_room"));

    // They come in the opposite order to the one in which they are due, and through both replicas.
    let arrivals: [(&str, &Team, i32); 3] = [("low", &rich, -5), ("high", &rich, 5), ("poor", &poor, -9)];
    let waiting = || cluster.postgres.query(&cluster.database, "SELECT count(*) FROM waiters");
    until("the refused one to leave the queue", || waiting() == "0");
    let served = thread::scope(|scope| {
        let mut calls = Vec::new();
        for (index, (name, team, priority)) in arrivals.into_iter().enumerate() {
            let replica = &team.via[index % 2];
            calls.push((name, scope.spawn(move || replica.create(slot(priority, 240)))));
            until("it to wait", || waiting() == calls.len().to_string());
        }
        [(); 3].map(|()| {
            holders.pop();
            let first = eventually("one to start", || calls.iter().position(|(_, call)| call.is_finished()));
            let (name, call) = calls.remove(first);
            (name, call.join().unwrap())
        })
    });
    assert_eq!(served.each_ref().map(|(name, _)| *name), ["poor", "high", "low"]);
}
