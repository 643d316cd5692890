//! An agent's turn passes from a dead replica to the other.

use super::take_turn;
use crate::{
    agents::{deploy, model_path, order, prompts, results, waiting_for},
    govern::{add_tools, column, review},
};
use coppice_tests::{
    Upstream,
    components::{reporting, upload},
    script, until,
};
use rustix::process::Signal;
use serde_json::json;

#[test]
fn the_other_replica_finishes_a_turn_and_books_nothing_twice() {
    let (cluster, upstream) = (take_turn(), Upstream::shared());
    let team = cluster.team("hosts");
    let ([first, second], replicas) = ([&team.via[0], &team.via[1]], &cluster.replicas);
    assert!(replicas[1].stop(Signal::TERM));
    add_tools(first, "shop", "handover", json!({ "book": { "approval": true } }));
    deploy(first, "handover", json!({ "grant": { "allow": [{ "tool": "*" }] } }));
    deploy(first, "echo", json!({ "component": upload(first, reporting("", "")) }));
    let turn = order(
        first,
        "handover",
        json!([
            ["shop__book", { "city": "oslo" }],
            ["hold", {}],
            ["save_note", { "name": "trip", "text": "booked" }],
            ["ask_owner", { "question": "More?" }],
            ["coppice__spawn", { "task": script(json!([])) }],
            ["set_trigger", { "name": "later", "after": "1s" }],
        ]),
    );
    review(first, "approve", &waiting_for(first, "handover", "approval")["subject"]);
    until("the model to have the booking", || prompts("handover").len() == 2);
    replicas[1].start();
    replicas[0].stop(Signal::KILL);
    upstream.release(&model_path("handover"));

    waiting_for(second, "handover", "owner");
    second.cli(&["agent", "answer", "handover", "no"]).ok();
    assert_eq!(results(second, &turn)[1..3], ["Done.", "no"]);
    assert_eq!(upstream.tool_calls("handover", "book").len(), 1);
    until("its timer", || {
        column(&second.get("/agents/handover/turns")["turns"], "state") == json!(["done", "done"])
    });
    assert_eq!(second.cli(&["agent", "send", "echo", "here too", "--wait"]).ok(), "here too");
    second.cli(&["agent", "rm", "handover", "echo"]).ok();
    assert_eq!(second.get("/agents")["agents"], json!([]));
}
