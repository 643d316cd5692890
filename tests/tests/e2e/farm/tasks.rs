//! The queue, on one machine. `fleet::tasks` has it under faults.

use super::{results, small, submit};
use crate::{govern::team, restart::started, text};
use coppice_tests::{Server, Upstream, eventually, signal, until};
use rustix::process::Signal;
use serde_json::{Value, json};
use std::fs;

fn script(script: &str, mut fields: Value) -> Value {
    fields["argv"] = json!(["bash", "-ec", script]);
    fields["sandbox"] = small(fields.get("sandbox").cloned().unwrap_or(json!({})));
    fields
}

fn task(server: &Server, id: &str) -> Value {
    server.get(&format!("/tasks/{id}"))
}

fn await_state(server: &Server, id: &str, state: &str) {
    until(&format!("{id} to be {state}"), || task(server, id)["state"] == state);
}

#[test]
fn a_group_gives_its_output_files_and_usage_and_leaves_no_sandbox() {
    let team = team("tasks-group");
    let work = "head -c 3M /dev/zero > big; mkdir out; echo $COPPICE_ROLLOUT > out/n; echo $COPPICE_TASK; exit $COPPICE_ROLLOUT";
    let submitted = [
        "task",
        "submit",
        "-n2",
        "--memory=192m",
        "--disk=768m",
        "--collect=big",
        "--collect=out",
        "--collect=/no",
    ];
    let id = team.cli(&[&submitted[..], &["--", "bash", "-c", work]].concat()).ok();
    for (index, rollout) in results(&team, &id).iter().enumerate() {
        assert_eq!((&rollout["state"], &rollout["attempts"]), (&json!("exited"), &json!(1)), "{rollout}");
        assert_eq!(
            (&rollout["result"]["exit_code"], text(&rollout["result"]["stdout"])),
            (&json!(index), format!("{id}\n"))
        );
        for figure in ["seconds", "cpu_seconds", "peak_memory_bytes"] {
            assert!(rollout["resources"][figure].as_f64() > Some(0.0), "{rollout}");
        }
        assert_eq!(rollout["files"][2]["error"]["code"], "file_not_found");
    }
    super::collect();
    let saved = team.folder.path().join("saved");
    let shown = team.cli(&["task", "results", &id, "--save", saved.to_str().unwrap()]);
    assert!(
        shown.code == 1 && String::from_utf8_lossy(&shown.stdout).contains("rollout 1: exited with 1"),
        "{shown:?}"
    );
    assert!(fs::read(saved.join("1/files/big")).unwrap() == vec![0; 3 << 20]);
    assert!(fs::read(saved.join("0/files/out.tar")).unwrap().windows(5).any(|it| it == b"out/n"));
    assert_eq!(task(&team, &id)["state"], "failed");
    until("its sandboxes to go", || team.get("/sandboxes")["sandboxes"] == json!([]));

    let elsewhere =
        submit(&team, script("echo 1 > reward", json!({ "workdir": "/tmp", "collect": ["reward"] })));
    assert_eq!(results(&team, &elsewhere)[0]["files"][0]["size_bytes"], 2);
    team.cli(&["task", "results", &elsewhere, "--save", saved.to_str().unwrap()])
        .fails(125, "another task's");

    let missing =
        results(&team, &submit(&team, json!({ "sandbox": crate::small(), "argv": ["nowhere"] }))).remove(0);
    assert_eq!([&missing["state"], &missing["cause"]["code"]], ["failed", "program_not_found"]);
}

#[test]
fn groups_start_whole_by_priority_after_what_they_need_and_before_their_deadline() {
    let team = team("tasks-order");
    Server::shared().call("PUT /teams/tasks-order/quota", json!({ "quota": { "sandboxes": 2 } })).ok();
    let blocker = submit(&team, script("sleep 1000", json!({})));
    await_state(&team, &blocker, "running");
    let low = submit(&team, script("true", json!({ "count": 2, "priority": 1 })));
    let late = submit(&team, script("true", json!({ "deadline_seconds": 1 })));
    until("it to wait", || task(&team, &low)["problem"]["code"] == "quota_exceeded");
    let high = submit(&team, script("true", json!({ "count": 2, "priority": 2 })));
    let [then, never] = [&low, &late]
        .map(|earlier| submit(&team, script("true", json!({ "after": [earlier], "priority": 9 }))));
    await_state(&team, &never, "skipped");
    assert!(text(&results(&team, &never)[0]["cause"]["message"]).contains(&late));
    until("it to wait", || task(&team, &high)["problem"]["code"] == "quota_exceeded");
    assert_eq!(results(&team, &late)[0]["state"], "expired");
    assert_eq!(team.get("/sandboxes")["sandboxes"].as_array().unwrap().len(), 1);

    team.cli(&["task", "cancel", &blocker]).ok();
    assert_eq!(results(&team, &blocker)[0]["state"], "cancelled");
    await_state(&team, &then, "succeeded");
    assert!([high, low, then].map(|id| text(&task(&team, &id)["started_at"])).is_sorted());

    for (fields, code) in [
        (json!({ "count": 3 }), "quota_exceeded"),
        (json!({ "count": 65 }), "invalid_argument"),
        (json!({ "after": ["tk0"] }), "task_not_found"),
        (json!({ "sandbox": { "name": "a" } }), "invalid_argument"),
        (json!({ "sandbox": { "template": "none" } }), "template_not_found"),
    ] {
        assert_eq!(team.call("POST /tasks", script("true", fields.clone())).code(), code, "{fields}");
    }
}

#[test]
fn the_platforms_failures_are_retried_and_never_reported_as_the_tasks() {
    let mut server = started();
    let with_grant =
        json!({ "sandbox": { "grant": { "allow": [{ "host": "api.test", "methods": ["GET"] }] } } });
    let download = submit(&server, script("curl -sSfo /dev/null https://api.test/events/task", with_grant));
    until("its request", || Upstream::shared().count("GET /events/task") == 1);
    let waiting = "touch began; until [ -e go ]; do sleep 0.1; done; echo done";
    // Its own failure stays its own, since the restarts cut no connection of its.
    let failing = submit(
        &server,
        script(
            &format!("{waiting}; exit 3"),
            json!({ "sandbox": { "grant": { "allow": [{ "host": "api.test" }] } } }),
        ),
    );
    let [survivor, retried, lost] =
        [5, 5, 1].map(|most| submit(&server, script(waiting, json!({ "max_attempts": most }))));
    let sandbox_of = |server: &Server, id: &str| {
        eventually("its command", || {
            let listed = server.get("/sandboxes")["sandboxes"].take();
            let found = listed.as_array()?.iter().find(|it| it["labels"]["task"] == id)?.clone();
            (server.send(&format!("GET /sandboxes/{}/files?path=began", text(&found["id"])), &[], "").status
                == 200)
                .then_some(found)
        })
    };
    for id in [&retried, &lost] {
        let sandbox = server.own(&sandbox_of(&server, id));
        signal(sandbox.vm().unwrap().1, Signal::KILL);
        sandbox.keep();
    }
    await_state(&server, &lost, "lost");
    assert_eq!(server.cli(&["task", "results", &lost]).code, 125);
    for by in [Signal::KILL, Signal::INT] {
        [&survivor, &retried, &failing].into_iter().for_each(|id| drop(sandbox_of(&server, id)));
        server.stop(by);
        server.start();
    }
    (0..7).for_each(|_| Upstream::shared().release("/events/task"));
    for (id, attempts) in [(&survivor, 1), (&retried, 2), (&failing, 1)] {
        server
            .send(&format!("PUT /sandboxes/{}/files?path=go", text(&sandbox_of(&server, id)["id"])), &[], "")
            .ok();
        let rollout = results(&server, id).remove(0);
        assert_eq!(
            (&rollout["result"]["stdout"], &rollout["attempts"]),
            (&json!("done\n"), &json!(attempts)),
            "{rollout}"
        );
    }
    let rollout = results(&server, &download).remove(0);
    assert!(rollout["result"]["exit_code"] == 0 && rollout["attempts"].as_u64() > Some(1), "{rollout}");
}
