//! What wakes an agent, and what a manifest may say.

use super::{codes, deliver, deploy, ended, manifest, order, results, sign, turn_of, turns};
use crate::{
    farm::{small, submit},
    govern::{add_tools, agent, call, cli, new_key, review, team},
    text,
};
use serde_json::{Value, json};

#[test]
fn a_webhook_needs_a_fresh_signature_and_a_repeat_is_one_turn() {
    let team = team("agents-hooks");
    let hooks = json!([{ "name": "a", "webhook": true }, { "name": "b", "webhook": true }]);
    let [hook, other] = <[Value; 2]>::try_from(
        deploy(&team, "hooked", json!({ "triggers": hooks }))["triggers"].as_array().unwrap().clone(),
    )
    .unwrap();
    for signed in [
        sign(&hook, "1", 400, "{}"),
        sign(&hook, "1", 0, "{ }"),
        sign(&other, "1", 0, "{}"),
        sign(&hook, "", 0, "{}"),
    ] {
        assert_eq!(deliver(&team, &hook, &signed, "{}").status, 401);
    }
    let large = "x".repeat(300 << 10);
    assert_eq!(deliver(&team, &hook, &sign(&hook, "1", 0, &large), &large).status, 413);
    let send = |id, age| deliver(&team, &hook, &sign(&hook, id, age, "{}"), "{}");
    let turn = send("1", 0).ok()["turn"].take();
    assert_eq!((send("1", 5).ok()["turn"].take(), turns(&team, "hooked").len()), (turn.clone(), 1));
    assert_eq!(ended(&team, &text(&turn))["payload"], "{}");

    cli(&team, "agent stop hooked").ok();
    assert_eq!(send("2", 0).code(), "agent_stopped");
    deploy(&team, "hooked", json!({ "triggers": [hooks[0]] }));
    assert_eq!(ended(&team, &text(&send("2", 0).ok()["turn"]))["state"], "done");
    assert_eq!(deliver(&team, &other, &sign(&other, "3", 0, "{}"), "{}").status, 401);
    let [first, again] = [0, 1].map(|_| {
        team.send("POST /agents/hooked/messages", &[("idempotency-key", "k")], r#"{"text":"hi"}"#).ok()
    });
    assert_eq!(first["id"], again["id"]);
}

#[test]
fn timers_cron_and_the_ends_of_approvals_sandboxes_and_tasks_each_start_a_turn() {
    let team = team("agents-triggers");
    let triggers = json!([{ "name": "soon", "after": "1s", "message": "wake up" }, { "name": "often", "cron": "* * * * *", "time_zone": "Asia/Tokyo" }]);
    deploy(&team, "sleeper", json!({ "triggers": triggers }));
    add_tools(&team, "shop", "triggers", json!({ "book": { "approval": true } }));
    let approval = call(
        &agent(&team, json!({ "allow": [{ "tool": "shop.book" }] })),
        "shop.book",
        json!({ "city": "oslo" }),
    )["approval"]
        .take();
    let (sandbox, task) = (
        team.create(small(json!({ "name": "box" }))),
        submit(&team, json!({ "sandbox": small(json!({})), "argv": ["false"] })),
    );
    let set = |fields: Value| json!(["set_trigger", fields]);
    let turn = order(
        &team,
        "sleeper",
        json!([
            set(json!({ "name": "answered", "approval": approval })),
            set(json!({ "name": "gone", "sandbox": sandbox.id })),
            set(json!({ "name": "ran", "task": task })),
            set(json!({ "name": "never", "after": "1h" })),
            set(json!({ "name": "never" })),
            set(json!({ "name": "probe", "sandbox": "box" })),
            set(json!({ "name": "both", "after": "1s", "cron": "* * * * *" })),
        ]),
    );
    assert_eq!(
        codes(&results(&team, &turn)),
        ["ok", "ok", "ok", "ok", "ok", "invalid_argument", "invalid_argument"]
    );
    assert_eq!(turn_of(&team, "sleeper", "soon")["payload"], "wake up");
    let state = |name| super::parsed(&text(&turn_of(&team, "sleeper", name)["payload"]))["state"].take();
    assert_eq!(state("ran"), "failed");
    assert!(
        turns(&team, "sleeper").iter().all(|it| it["trigger"] != "sandbox" && it["trigger"] != "approval")
    );
    review(&team, "deny", &approval);
    drop(sandbox);
    assert_eq!([state("answered"), state("gone")], ["denied", "deleted"]);
    assert_eq!(turn_of(&team, "sleeper", "often")["trigger"], "cron");
    let left = deploy(&team, "sleeper", json!({ "triggers": triggers, "priority": 1 }))["triggers"].take();
    assert!(left[0]["trigger"]["name"] == "often" && left[1].is_null(), "{left}");
    cli(&team, "agent rm sleeper").ok();
    assert_eq!(team.get("/agents")["agents"], json!([]));
}

#[test]
fn a_manifest_is_refused_with_its_cause_and_a_ceiling_binds_what_it_deploys() {
    let team = team("agents-manifests");
    add_tools(&team, "shop", "manifests", json!({}));
    for (fields, saying) in [
        (json!({ "goal": " " }), "goal"),
        (json!({ "model": null }), "model"),
        (json!({ "model": { "url": "api.test/v1", "name": "m" } }), "model.url"),
        (json!({ "limits": { "memory": "64" } }), "limits.memory"),
        (json!({ "memory": { "note": {} } }), "note"),
        (json!({ "triggers": [{ "name": "a", "cron": "daily" }] }), "cron"),
        (json!({ "triggers": [{ "name": "a", "at": "2001-01-01" }] }), "past"),
        (json!({ "connections": { "mail": {} } }), "not registered"),
        (json!({ "connections": { "shop": { "url": "https://other.test/mcp" } } }), "other settings"),
        (json!({ "grant": { "deny": [{ "tool": "coppice.rnu" }] } }), "coppice.rnu"),
    ] {
        let refused = team.call("PUT /agents/bad", manifest("bad", fields));
        assert!(
            refused.status == 400 && text(&refused.json()["error"]["message"]).contains(saying),
            "{saying}: {refused:?}"
        );
    }
    let ceiling = json!({ "allow": [{ "host": "api.test", "secret": "token", "meter": true }, { "tool": "shop.rooms" }] });
    let (key, limited) = new_key(&team, json!({ "name": "limited", "ceiling": ceiling }));
    let put = |name: &str, tool| {
        limited
            .call(
                &format!("PUT /agents/{name}"),
                manifest(name, json!({ "grant": super::allowing(&[tool]) })),
            )
            .code()
    };
    deploy(&team, "theirs", json!({}));
    assert_eq!(
        [put("mine", "shop.book"), put("theirs", "shop.rooms"), put("mine", "shop.rooms")],
        ["grant_too_wide", "permission_denied", "ok"]
    );
    assert_eq!(
        limited.call("POST /agents/theirs/messages", json!({ "text": "hi" })).code(),
        "permission_denied"
    );
    deploy(&team, "mine", json!({ "grant": super::allowing(&["shop.book"]) }));
    assert_eq!(
        limited.call("POST /agents/mine/messages", json!({ "text": "hi" })).code(),
        "permission_denied"
    );
    assert!(limited.get("/agents/theirs")["manifest"].is_null());
    assert_eq!(call(&team, "coppice.run", json!({ "command": "true" }))["refusal"], "tool_not_found");
    team.call(&format!("DELETE /keys/{key}"), json!({})).ok();
    assert_eq!(ended(&team, &order(&team, "mine", json!([])))["error"]["code"], "host_not_granted");
}
