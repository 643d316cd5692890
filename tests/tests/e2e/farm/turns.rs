//! Snapshots at the ends of turns.

use super::{model_grant, small};
use crate::govern::team;
use coppice_tests::{Sandbox, until};
use serde_json::{Value, json};

fn turns_with_snapshots(sandbox: &Sandbox<'_>) -> Value {
    let listed = sandbox.server.get(&format!("/snapshots?sandbox={}", sandbox.id));
    listed["snapshots"].as_array().unwrap().iter().map(|it| it["turn"].clone()).collect()
}

#[test]
fn an_agent_outside_can_rewind_to_any_turn_and_idle_ones_cost_nothing() {
    let team = team("turns-outside");
    let sandbox = team.create(small(json!({ "turn_snapshots": true })));
    for (turn, script) in (1..).zip([
        "echo a > note",
        "cat note /etc/passwd; ls /usr",
        "echo b > note",
        "chmod 600 note",
        "true",
    ]) {
        sandbox.sh(script);
        until("the turn to end", || sandbox.inspect()["turns"] == turn);
    }
    super::collect();
    assert_eq!(turns_with_snapshots(&sandbox), json!([1, 3, 4]));
    for (turn, state) in [("2", "a\n644"), ("5", "b\n600"), ("3", "b\n644")] {
        team.cli(&["rewind", &sandbox.id, "--turn", turn]).ok();
        assert_eq!(sandbox.sh("cat note; stat -c %a note"), state);
    }
    assert_eq!(sandbox.call("POST /rewind", json!({ "turn": 99 })).code(), "invalid_argument");

    let listed = team.get(&format!("/snapshots?sandbox={}", sandbox.id));
    team.call(&format!("DELETE /snapshots/{}", crate::text(&listed["snapshots"][2]["id"])), json!({})).ok();
    assert_eq!(sandbox.call("POST /rewind", json!({ "turn": 5 })).code(), "snapshot_not_found");
}

#[test]
fn calls_that_overlap_are_one_turn() {
    let team = team("turns-overlap");
    let sandbox = team.create(small(json!({ "turn_snapshots": true })));
    let mut open = sandbox.output(&sandbox.start("user", "echo ready; read"), 0);
    open.wait_for("ready");
    ["a", "b"].iter().for_each(|name| sandbox.put(name, "text"));
    let next = sandbox.inspect()["turns"].as_u64().unwrap() + 1;
    drop(open);
    until("the turn to end", || sandbox.inspect()["turns"].as_u64() >= Some(next));
    std::thread::sleep(std::time::Duration::from_secs(2));
    assert_eq!(sandbox.inspect()["turns"], next);
}

#[test]
fn an_agent_inside_ends_a_turn_with_each_model_call() {
    let team = team("turns-inside");
    let sandbox = team.create(small(json!({ "turn_snapshots": true, "grant": model_grant(&team) })));
    let agent = r#"think() { curl -sSfo /dev/null -d '{"model":"m"}' https://api.test/turns/v1/chat/completions; }
        echo a > note; think; cat note; think; echo b > note; think; echo done; read"#;
    let process = sandbox.start("user", agent);
    let mut output = sandbox.output(&process, 0);
    output.wait_for("done");
    assert_eq!(
        (sandbox.inspect()["turns"].take(), turns_with_snapshots(&sandbox)),
        (json!(3), json!([1, 3]))
    );
    drop(output);
    sandbox.call("POST /rewind", json!({ "turn": 2 })).ok();
    assert_eq!(sandbox.sh("cat note"), "a");
}
