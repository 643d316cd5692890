//! Sandboxes and snapshots going from node to node.

use super::{beacon::Beacon, history, pinned, small, take_turn};
use crate::{start_counter, write_noise};
use coppice_tests::until;
use serde_json::json;

#[test]
fn a_counter_goes_on_counting_after_a_drain() {
    let cluster = take_turn();
    let team = cluster.team("drain");
    let beacon = Beacon::start(&team, json!({}));
    let (sandbox, from) = (&beacon.sandbox, cluster.node_of(&beacon.sandbox));
    let mut output = sandbox.output(&beacon.process, 0);
    output.wait_for("1\n");

    cluster.set_draining(from, true);
    cluster.await_state(from, "drained");
    until("it to run again", || sandbox.state() == "running");
    let to = cluster.node_of(sandbox);
    assert_ne!(to.name, from.name);
    beacon.await_call_from(to);
    beacon.assert_ran_on(&[from, to]);
    beacon.assert_only_counted_up();
    assert_eq!(sandbox.inspect()["generation"], 1);
    assert_eq!(history(sandbox), ["created", "moving", "moved"]);

    // The stream that was opened before the move has every line.
    let last = *beacon.counts().last().unwrap() as usize;
    output.wait_for(&format!("\n{last}\n"));
    assert!(output.text().starts_with(&crate::numbers(last)), "{}", output.text());

    until("the old VM to go", || from.vms().is_empty());
    let mut placement = pinned(&from.name);
    placement["wait_seconds"] = 1.into();
    let refused = team.call("POST /sandboxes", small(json!({ "placement": placement })));
    assert!(["no_room", "unschedulable"].contains(&&*refused.code()), "{refused:?}");
    cluster.set_draining(from, false);
    let again = team.create(small(json!({ "placement": pinned(&from.name) })));
    assert_eq!(cluster.node_of(&again).name, from.name);
}

#[test]
fn a_snapshot_from_one_node_forks_on_another() {
    let cluster = take_turn();
    let team = cluster.team("elsewhere");
    let first = team.create(small(json!({ "placement": pinned("a") })));
    let (noise, counter) = (write_noise(&first, "noise", 4), start_counter(&first));
    let second = team.via[1].create(json!({ "snapshot": first.snapshot(), "placement": pinned("b") }));
    let fork = second.fork(1).remove(0);
    assert_eq!([&first, &second, &fork].map(|it| &*cluster.node_of(it).name), ["a", "b", "b"]);
    for sandbox in [&first, &second, &fork] {
        assert_eq!(sandbox.sh("dd if=noise iflag=direct bs=1M status=none | md5sum"), noise);
        counter.assert_goes_on(sandbox);
    }
}
