//! What a caller has read limits what it may then do.

use super::{add_tools, agent, call, check, cli, column, expect, new_key, outcome, queue, team, why};
use coppice_tests::{Upstream, until};
use serde_json::json;

const POST_OUT: &str = "-d x https://other.test/history/out";

#[test]
fn a_label_rules_out_writes_passes_to_all_that_descends_and_is_cleared_on_record() {
    let team = team("history");
    add_tools(&team, "shop", "history", json!({}));
    let sandbox = team.create(json!({ "grant": {
        "allow": [{ "host": "crm.test", "marks": ["private"] }, { "host": "*.test" }, { "tool": "shop.*" }],
        "history": [
            { "after": "private", "host": "other.test", "then": "deny" },
            { "after": "private", "host": "public", "except": ["crm.test"], "then": "deny" },
            { "after": "private", "host": "api.test", "then": "defer" },
            { "after": "private", "tool": "shop.*", "then": "deny" },
        ],
    } }));
    let clean = sandbox.snapshot();
    // A check looks nothing up, so these names count as public.
    let checks = || ["paste", "crm"].map(|name| check(&sandbox, "POST", &format!("https://{name}.test/")));
    assert_eq!(checks(), ["allow granted", "allow granted"]);
    let [_, _, denied, _, _] = expect(
        &sandbox,
        [
            (POST_OUT, "hello"),
            ("https://crm.test/history/customers", "hello"),
            (POST_OUT, "history_forbids"),
            ("https://other.test/history/read", "hello"),
            ("-d x https://api.test/history/deferred", "approval_pending"),
        ],
    );
    assert_eq!(checks(), ["deny history_forbids", "allow granted"]);
    assert_eq!(column(&queue(&team, "pending"), "reason"), json!(["history_defers"]));
    let story = why(&team, &denied["decision"]);
    assert_eq!(story["decision"]["history"], json!(["private"]));
    assert_eq!(column(&story["marked_by"], "path"), json!(["/history/customers"]));

    let (fork, child) = (sandbox.fork(1).remove(0), team.create(json!({ "parent": sandbox.id })));
    let (_, key) = new_key(&team, json!({ "name": "outside", "sandbox": sandbox.id }));
    assert_eq!(outcome(&call(&key, "shop.cancel", json!({ "id": "a" }))), "history_forbids");
    let marked = sandbox.snapshot();
    sandbox.rewind(&clean);
    for heir in
        [sandbox.inspect(), fork.inspect(), child.inspect(), team.get(&format!("/snapshots/{marked}"))]
    {
        assert_eq!(heir["history"], json!(["private"]), "{heir}");
    }

    let unexplained = json!({ "sandbox": sandbox.id, "labels": ["private"] });
    assert_eq!(team.call("POST /history/clear", unexplained).code(), "invalid_argument");
    cli(&team, &format!("history clear {} privat --reason a-slip", sandbox.id)).fails(1, "it has [private]");
    cli(&team, &format!("history clear {} private --reason only-test-data", sandbox.id)).ok();
    expect(&sandbox, [(POST_OUT, "hello")]);
    expect(&fork, [(POST_OUT, "history_forbids")]);
    let posted = Upstream::shared().requests("POST /history/");
    assert_eq!(posted, ["POST /history/out"; 2]);
    until("the clearing's record", || {
        json!(team.records(&format!("sandbox={}", sandbox.id))).to_string().contains("only-test-data")
    });
    assert_eq!(sandbox.rewind(&marked)["sandbox"]["history"], json!(["private"]));
}

#[test]
fn a_tool_marks_the_key_that_called_it_and_no_other() {
    let team = team("marks");
    add_tools(&team, "shop", "marks", json!({ "rooms": { "effect": "read", "marks": ["customer"] } }));
    let ceiling = json!({
        "allow": [{ "tool": "shop.*" }],
        "history": [{ "after": "customer", "tool": "shop.*", "reads": true, "then": "deny" }],
    });
    let (id, reader) = new_key(&team, json!({ "name": "reader", "role": "agent", "ceiling": ceiling }));
    let other = agent(&team, ceiling);
    for (caller, expected) in [(&reader, "ok"), (&reader, "history_forbids"), (&other, "ok")] {
        assert_eq!(outcome(&call(caller, "shop.rooms", json!({ "city": "oslo" }))), expected);
    }
    team.call("POST /history/clear", json!({ "key": id, "labels": ["customer"], "reason": "a new task" }))
        .ok();
    assert_eq!(outcome(&call(&reader, "shop.rooms", json!({ "city": "oslo" }))), "ok");
}
