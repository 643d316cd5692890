//! An agent's sandboxes and sub-agents, and what stopping it does to them.

use super::{codes, deploy, ended, order, parsed, results, turns, waiting_for};
use crate::{
    govern::{add_tools, assert_has, cli, column, queue, team},
    text,
};
use coppice_tests::{Upstream, eventually, script, until};
use serde_json::{Value, json};

fn spawn(calls: Value, mut fields: Value) -> Value {
    fields["task"] = script(calls).into();
    json!(["coppice__spawn", fields])
}

fn report(result: &str) -> Vec<String> {
    serde_json::from_str(&text(&parsed(result)["report"])).unwrap()
}

#[test]
fn a_sub_agent_has_a_part_of_the_grant_and_spends_from_the_same_budget() {
    let team = team("agents-subagents");
    add_tools(&team, "shop", "subagents", json!({ "rooms": { "effect": "read", "marks": ["private"] } }));
    let mut grant = super::allowing(&["shop.book", "shop.rooms", "coppice.spawn"]);
    grant["budget"] = json!({ "irreversible": 1 });
    deploy(&team, "boss", json!({ "grant": grant }));
    let [book, rooms] = ["shop__book", "shop__rooms"].map(|tool| json!([tool, { "city": "oslo" }]));
    let turn = order(
        &team,
        "boss",
        json!([
            spawn(json!([rooms, book]), json!({ "tools": ["shop__rooms"] })),
            spawn(json!([]), json!({ "tools": ["shop.delete"] })),
            spawn(json!([book]), json!({})),
            book,
            spawn(json!([]), json!({ "wait": false })),
            spawn(json!([rooms]), json!({ "grant": { "budget": { "requests": 1 } } })),
        ]),
    );
    let given = results(&team, &turn);
    assert_eq!(codes(&report(&given[0])), ["ok", "tool_not_granted"]);
    assert!(given[1].contains("grant_too_wide") && given[5].contains("budget_exhausted"), "{given:?}");
    assert_eq!((codes(&report(&given[2])), &*codes(&given)[3]), (vec!["ok".into()], "budget_exhausted"));
    assert_eq!(Upstream::shared().tool_calls("subagents", "book").len(), 1);
    assert_eq!(team.get("/agents/boss")["history"], json!(["private"]));
    let woken =
        eventually("its report", || turns(&team, "boss").into_iter().find(|it| it["trigger"] == "agent"));
    assert_has(
        &parsed(&text(&ended(&team, &text(&woken["id"]))["payload"])),
        json!({ "state": "done", "report": "[]" }),
    );
    until("them to be stopped", || {
        column(&team.get("/agents")["agents"], "state")
            == json!(["waiting", "stopped", "stopped", "stopped", "stopped"])
    });
}

#[test]
fn code_runs_in_a_microvm_under_the_grant_and_a_stop_takes_all_that_was_delegated() {
    let team = team("agents-stop");
    add_tools(
        &team,
        "shop",
        "stop",
        json!({ "book": { "compensation": { "tool": "cancel", "args": { "id": "${/json/id}" } } }, "delete": { "approval": true } }),
    );
    let allow = json!([{ "tool": "*" }, { "host": "other.test", "marks": ["private"] }]);
    deploy(&team, "coder", json!({ "grant": { "allow": allow }, "sandbox": { "memory": "192MiB" } }));
    let run = |command: &str| json!(["coppice__run", { "command": command }]);
    let given = results(
        &team,
        &order(
            &team,
            "coder",
            json!([
                run("curl -s other.test > page; exit 3"),
                run("cat page; curl -s git.test || echo , refused")
            ]),
        ),
    );
    assert_eq!(
        (parsed(&given[0])["exit_code"].take(), parsed(&given[1])["stdout"].take()),
        (json!(3), json!("hello, refused\n"))
    );
    assert_eq!(team.get("/agents/coder")["history"], json!(["private"]));
    let sandbox = text(&parsed(&given[0])["sandbox"]);
    let fork =
        team.own(&team.call(&format!("POST /sandboxes/{sandbox}/fork"), json!({})).ok()["sandboxes"][0]);

    let turn = order(
        &team,
        "coder",
        json!([spawn(
            json!([["shop__book", { "city": "oslo" }], ["shop__delete", { "path": "/" }]]),
            json!({})
        )]),
    );
    waiting_for(&team, "coder", "agent");
    until("the sub-agent's request", || queue(&team, "pending") != json!([]));
    let stopped = cli(&team, "agent stop coder");
    assert!(stopped.code == 0 && stopped.stderr.contains("calls shop.cancel"), "{stopped:?}");
    assert_eq!(column(&team.get("/agents")["agents"], "state"), json!(["stopped", "stopped"]));
    assert_eq!(
        (ended(&team, &turn)["state"].take(), column(&queue(&team, "all"), "state")),
        (json!("cancelled"), json!(["dropped"]))
    );
    assert_eq!(column(&team.get("/sandboxes")["sandboxes"], "id"), json!([fork.id]));
    assert_eq!(fork.inspect()["grant"]["allow"], json!([]));
    cli(&team, "agent send coder hello").fails(1, "agent_stopped");
}
