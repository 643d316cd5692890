//! Effects that wait for a commit, and those that a rewind cannot undo.

use super::{add_tools, assert_has, await_state, cli, column, expect, items, outcome, review, team};
use crate::text;
use coppice_tests::Upstream;
use serde_json::{Value, json};

#[test]
fn the_first_branch_to_commit_has_its_effects_run_in_order_and_the_other_has_its_dropped() {
    let (team, upstream) = (team("branches"), Upstream::shared());
    let guarded = json!({ "host": "api.test", "paths": ["/branch/guarded"], "approval": true });
    let parent = team.create(json!({ "grant": { "allow": [{ "host": "api.test" }, guarded] } }));
    let forked = cli(&team, &format!("fork {} -n 2 --speculative", parent.id)).ok();
    let forks: Vec<_> = forked.lines().map(|id| team.own(&json!({ "id": id }))).collect();
    let [winner, loser] = &forks[..] else { panic!("{forked}") };
    let post = |name: &str| format!("-d x https://api.test/branch/{name}");
    let read = ("https://api.test/branch/read", "hello");

    let snapshot = winner.snapshot();
    let [rewound] = expect(winner, [(&post("rewound"), "effect_held")]);
    assert_eq!(winner.rewind(&snapshot)["effects_not_undone"], json!([]));
    await_state(&team, &rewound["approval"], "dropped");
    let [_, _, second, guarded] = expect(
        winner,
        [
            read,
            (&post("first"), "effect_held"),
            (&post("second"), "effect_held"),
            (&post("guarded"), "approval_pending"),
        ],
    );
    let [lost] = expect(loser, [(&post("lost"), "effect_held")]);
    assert_eq!(upstream.requests("POST /branch/"), [""; 0]);

    assert_eq!(parent.call("POST /commit", json!({})).code(), "not_speculative");
    cli(&team, &format!("commit {}", winner.id)).ok();
    assert_eq!(loser.call("POST /commit", json!({})).code(), "branch_abandoned");
    assert_eq!([winner, loser].map(|fork| text(&fork.inspect()["branch"])), ["committed", "abandoned"]);
    await_state(&team, &lost["approval"], "dropped");
    await_state(&team, &second["approval"], "done");
    assert_eq!(upstream.requests("POST /branch/"), ["POST /branch/first", "POST /branch/second"]);
    assert_eq!(review(&team, "approve", &guarded["approval"]), "ok");
    await_state(&team, &guarded["approval"], "done");

    // The first of these only fetches the reply to the call that was held.
    expect(winner, [(&post("first"), "hello"), (&post("later"), "hello")]);
    expect(loser, [read, (&post("too-late"), "branch_abandoned")]);
    let sent = ["first", "second", "guarded", "later"].map(|name| format!("POST /branch/{name}"));
    assert_eq!(upstream.requests("POST /branch/"), sent);
}

#[test]
fn a_rewind_lists_what_it_could_not_undo_and_a_compensation_runs_once() {
    let (team, upstream) = (team("compensation"), Upstream::shared());
    let undo = json!({ "tool": "cancel", "args": { "id": "${/json/id}" } });
    add_tools(
        &team,
        "shop",
        "compensation",
        json!({ "book": { "compensation": undo }, "rooms": { "effect": "read" } }),
    );
    let sandbox = team.create(json!({ "grant": { "allow": [{ "tool": "shop.*" }] } }));
    let call = |tool: &str, arguments: Value| {
        let request = json!({ "sandbox": sandbox.id, "arguments": arguments });
        assert_eq!(outcome(&team.call(&format!("POST /tools/shop.{tool}/call"), request).ok()), "ok");
    };
    call("book", json!({ "city": "bergen" }));
    let snapshot = sandbox.snapshot();
    call("rooms", json!({ "city": "oslo" }));
    call("book", json!({ "city": "oslo" }));
    call("delete", json!({ "path": "/draft" }));

    let effects = sandbox.rewind(&snapshot)["effects_not_undone"].take();
    assert_eq!(column(&effects, "tool"), json!(["shop.book", "shop.delete"]));
    let [booking, deletion] = items(&effects) else { panic!("{effects}") };
    assert_has(
        booking,
        json!({ "effect": "compensatable", "compensation": { "args": { "id": "in-oslo" } } }),
    );
    assert_has(deletion, json!({ "effect": "irreversible", "compensation": null }));
    assert!(upstream.tool_calls("compensation", "cancel").is_empty());

    let compensate = |effect: &Value| cli(&team, &format!("audit compensate {}", text(&effect["id"])));
    compensate(deletion).fails(1, "not_compensatable");
    compensate(booking).ok();
    assert_has(&super::why(&team, &booking["id"])["decision"], json!({ "compensated": true }));
    let repeated = compensate(booking);
    assert_eq!(upstream.tool_calls("compensation", "cancel"), [json!({ "id": "in-oslo" })], "{repeated:?}");
}
