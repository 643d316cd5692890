//! The four classes of memory.

use super::{allowing, codes, deploy, ended, order, prompts, results, turns};
use crate::{
    govern::{add_tools, cli, column, team, why, with_role},
    text,
};
use coppice_tests::until;
use serde_json::json;

#[test]
fn each_class_has_its_own_limit_retention_and_deletion() {
    let team = team("agents-memory");
    add_tools(&team, "shop", "memory", json!({ "rooms": { "effect": "read", "marks": ["private"] } }));
    let with =
        |memory| deploy(&team, "mindful", json!({ "grant": allowing(&["shop.rooms"]), "memory": memory }));
    let id = text(&with(json!({ "notes": { "limit": "1KiB" } }))["id"]);
    let kept = |query: &str| team.get(&format!("/agents/mindful/memory?class={query}"))["items"].take();
    let save = |name: &str, text: &str| json!(["save_note", { "name": name, "text": text }]);
    let rooms = json!(["shop__rooms", { "city": "oslo" }]);
    let turn = order(
        &team,
        "mindful",
        json!([save("a", "one"), rooms, save("a", "two"), save("a", "two"), save("b", &"x".repeat(900))]),
    );
    assert_eq!(codes(&results(&team, &turn)), ["ok", "ok", "ok", "ok", "too_large"]);
    let notes = kept("notes&name=a");
    assert_eq!(
        [column(&notes, "text"), column(&notes, "labels")],
        [json!(["two", "one"]), json!([["private"], []])]
    );
    let retrieved = kept("retrieved")[0].take();
    assert!(
        text(&retrieved["source"]).starts_with("shop.rooms") && retrieved["labels"] == json!(["private"]),
        "{retrieved}"
    );

    // Reading what was kept brings its labels back.
    cli(&team, &format!("history clear --key {id} private --reason test")).ok();
    cli(&team, "agent forget mindful notes a").ok();
    assert_eq!(team.get("/agents/mindful")["history"], json!([]));
    let recall = json!([["recall", { "digest": retrieved["digest"] }], ["recall", { "name": "a" }]]);
    let given = results(&team, &order(&team, "mindful", recall.clone()));
    assert_eq!((&*given[0], &*codes(&given)[1]), (r#"{"free":3}"#, "file_not_found"));
    assert_eq!(team.get("/agents/mindful")["history"], json!(["private"]));

    let decision = &ended(&team, &turn)["steps"][3]["decision"];
    assert_eq!(
        column(&why(&team, decision)["context"], "role"),
        json!(["system", "user", "assistant", "tool"])
    );
    let seen = why(&with_role(&team, "viewer"), decision)["context"][0].take();
    assert!(seen["text"].is_null() && seen["digest"].is_string(), "{seen}");
    ["context", "retrieved", "records"]
        .iter()
        .for_each(|class| drop(cli(&team, &format!("agent forget mindful {class}")).ok()));
    assert!(cli(&team, &format!("audit why {}", text(decision))).ok().contains("no longer kept"));
    assert!(turns(&team, "mindful").is_empty() && kept("retrieved") == json!([]));

    with(json!({ "retrieved": { "retention": "1s" }, "records": { "limit": "1KiB" } }));
    let last = [0, 1].map(|_| ended(&team, &order(&team, "mindful", json!([rooms])))["id"].take());
    assert_eq!(column(&json!(turns(&team, "mindful")), "id"), json!([last[1]]));
    until("the content to expire", || kept("retrieved") == json!([]));

    with(json!({ "context": { "limit": "1KiB" } }));
    let calls = prompts("mindful").len();
    assert_eq!(ended(&team, &order(&team, "mindful", recall))["error"]["code"], "context_too_large");
    assert_eq!(prompts("mindful").len(), calls);
}

#[test]
fn the_rest_of_a_long_message_can_be_recalled() {
    let team = team("agents-long");
    deploy(&team, "reader", json!({}));
    ended(&team, &super::say(&team, "reader", &format!("{}THE END", "x".repeat(100_000))));
    let shown = text(&prompts("reader")[0]["messages"][1]["content"]);
    let (digest, offset) =
        shown.split_once("recall digest ").unwrap().1.split_once(", from offset ").unwrap();
    let recall = json!({ "digest": digest, "offset": offset.trim_end_matches(']').parse::<u64>().unwrap() });
    assert!(results(&team, &order(&team, "reader", json!([["recall", recall]])))[0].ends_with("xTHE END"));
}
