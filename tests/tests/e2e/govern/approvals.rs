//! The queue of deferred calls, those who decide them, and the webhook.

use super::{
    add_tools, agent, assert_has, assert_mentions, await_state, call, call_waiting, cli, column, expect,
    items, outcome, queue, review, set_token, team, with_role,
};
use crate::{restart::started, text};
use aws_lc_rs::hmac;
use base64::{Engine, prelude::BASE64_STANDARD};
use coppice_tests::{TOKEN, Upstream, eventually, until};
use rustix::process::Signal;
use serde_json::{Value, json};

fn guarded_booking() -> Value {
    json!({ "book": { "approval": true } })
}

#[test]
fn an_approval_covers_the_exact_request_once_and_its_caller_can_wait_or_come_back() {
    let (team, upstream) = (team("approvals"), Upstream::shared());
    set_token(&team);
    let entry =
        json!({ "host": "api.test", "secret": "token", "approval": true, "declared_headers": ["x-account"] });
    let (sandbox, approver) = (
        team.create(json!({ "grant": { "goal": "Pay the rent", "allow": [entry] } })),
        with_role(&team, "approver"),
    );
    let url = "https://api.test/inbox/rent?month=5";
    let pay = format!("-H 'X-Account: ann' -d sum=700 '{url}'");

    let waiting = sandbox
        .start("user", &format!("curl -sS -H 'Coppice-Wait: 300' -H 'Coppice-Intent: it is due' {pay}"));
    let first = eventually("the call to be queued", || items(&queue(&team, "pending")).first().cloned());
    let (id, digest) = (text(&first["id"]), text(&first["digest"]));
    let shown = approver.get(&format!("/approvals/{id}"));
    assert_has(&shown["request"], json!({ "method": "POST", "url": url, "body": "sum=700" }));
    assert!(first["request"].is_null() && !shown.to_string().contains(*TOKEN), "{first}\n{shown}");
    assert_mentions(&cli(&approver, "approvals ls").ok(), &[&id]);
    assert_mentions(
        &cli(&approver, &format!("approvals inspect {id}")).ok(),
        &[url, "x-account: ann", "sum=700", "Pay the rent", "it is due"],
    );
    cli(&approver, &format!("approvals approve {id} --digest {}", "0".repeat(digest.len())))
        .fails(1, "digest_mismatch");
    assert_eq!(upstream.count("POST /inbox/rent"), 0);

    cli(&approver, &format!("approvals approve {id} --digest {digest}")).ok();
    let mut output = sandbox.output(&waiting, 0);
    output.finish();
    assert_eq!(output.text(), r#"{"decision":"approve"}"#);
    assert_eq!(["approve", "deny"].map(|verb| review(&team, verb, &first["id"])), ["already_decided"; 2]);
    let (headers, body) = upstream.received("/inbox/rent").remove(0);
    assert!(body == "sum=700" && headers["x-account"] == "ann", "{headers:?} {body:?}");
    assert_eq!(headers["authorization"], format!("Bearer {}", *TOKEN));
    assert!(headers.keys().all(|name| !name.as_str().starts_with("coppice-")), "{headers:?}");

    let variants = [
        pay.clone(),
        format!("-H 'X-Trace: 2' {pay}"),
        pay.replace("700", "7000"),
        pay.replace("ann", "bob"),
        pay.replace("month=5", "month=6"),
    ];
    let pending = expect(&sandbox, variants.each_ref().map(|request| (request.as_str(), "approval_pending")));
    let [again, retraced, others @ ..] = pending.map(|mut refusal| refusal["approval"].take());
    assert!(again != first["id"] && retraced == again, "{again} {retraced}");
    assert_eq!(items(&queue(&team, "pending")).len(), 4);

    cli(&approver, &format!("approvals deny {} --comment paid-already", text(&again))).ok();
    let socket =
        "--http1.1 -H 'Connection: upgrade' -H 'Upgrade: websocket' https://api.test/socket/deferred";
    let [denied, _] = expect(&sandbox, [(&pay, "approval_denied"), (socket, "cannot_defer")]);
    assert_mentions(&denied.to_string(), &["paid-already"]);

    drop(sandbox);
    for approval in &others {
        await_state(&team, approval, "dropped");
    }
    assert_eq!(upstream.count("POST /inbox/rent"), 1);
}

#[test]
fn no_caller_decides_its_own_call_and_a_released_one_is_decided_again() {
    let team = team("reviews");
    add_tools(
        &team,
        "shop",
        "reviews",
        json!({ "book": { "approval": true }, "rooms": { "effect": "read", "approval": true } }),
    );
    let (all, oslo) = (json!([{ "tool": "shop.*" }]), json!({ "city": "oslo" }));

    // The expiry gives both one deadline, so that the stronger effect goes first.
    let asker = agent(&team, json!({ "allow": all, "expires": "2h" }));
    let [read, booking] =
        ["shop.rooms", "shop.book"].map(|tool| call(&asker, tool, oslo.clone())["approval"].take());
    assert_eq!(column(&queue(&team, "pending"), "id"), json!([booking, read]));
    let own = call(&team, "shop.book", json!({ "city": "bergen" }))["approval"].take();
    for (reviewer, approval) in [(&asker, &booking), (&with_role(&team, "member"), &booking), (&team, &own)] {
        assert_eq!(review(reviewer, "approve", approval), "permission_denied");
    }

    let hasty = agent(&team, json!({ "allow": all, "approval_timeout": "1s" }));
    let late = call_waiting(&hasty, "shop.book", json!({ "city": "molde" }), 300);
    assert_eq!(outcome(&late), "approval_expired");
    let expired = eventually("it to be listed", || items(&queue(&team, "expired")).first().cloned());
    assert_eq!(review(&team, "approve", &expired["id"]), "already_decided");

    team.call("PUT /policy", json!({ "text": "forbid (principal, action, resource);" })).ok();
    assert_eq!(review(&team, "approve", &booking), "ok");
    let path = format!("/approvals/{}", text(&booking));
    assert_eq!(
        eventually("its outcome", || team.get(&path)["outcome"].as_str().map(String::from)),
        "policy_forbids"
    );
    assert!(Upstream::shared().tool_calls("reviews", "book").is_empty());
}

#[test]
fn a_caller_cannot_flood_the_queue() {
    let team = team("flood");
    add_tools(&team, "shop", "flood", guarded_booking());
    let book =
        |city: usize| outcome(&call(&team, "shop.book", json!({ "city": city.to_string() }))).to_owned();
    assert_eq!(Vec::from_iter((0..32).map(book)), ["approval_pending"; 32]);
    assert_eq!([32, 0].map(book), ["too_many_deferred", "approval_pending"]);
    assert_eq!(items(&queue(&team, "pending")).len(), 32);
}

#[test]
fn the_queue_and_a_reply_outlast_the_server() {
    let mut server = started();
    add_tools(&server, "shop", "durable", guarded_booking());
    let (member, oslo) = (with_role(&server, "member"), json!({ "city": "oslo" }));
    let approval = call(&member, "shop.book", oslo.clone())["approval"].take();
    server.stop(Signal::KILL);
    server.start();
    assert_eq!(review(&server, "approve", &approval), "ok");
    await_state(&server, &approval, "done");
    server.stop(Signal::KILL);
    server.start();
    assert_mentions(&call(&member, "shop.book", oslo.clone())["result"].to_string(), &["in-oslo"]);
    assert_eq!(Upstream::shared().tool_calls("durable", "book"), [oslo]);
    assert_eq!(server.call("POST /audit/verify", json!({})).ok()["problems"], json!([]));
}

#[test]
fn the_webhook_is_signed_is_repeated_until_it_is_taken_and_decides_only_if_it_may() {
    let (team, upstream) = (team("webhook"), Upstream::shared());
    add_tools(&team, "shop", "webhook", guarded_booking());
    let plain = json!({ "url": "http://api.test/inbox/plain" });
    assert_eq!(team.call("PUT /webhook", plain).code(), "invalid_argument");
    let secret = cli(&team, "approvals webhook https://api.test/inbox/flaky").ok();
    let key = BASE64_STANDARD.decode(secret.strip_prefix("whsec_").expect(&secret)).unwrap();
    assert_has(&team.get("/webhook"), json!({ "url": "https://api.test/inbox/flaky", "secret": null }));

    let told = call(&team, "shop.book", json!({ "city": "oslo" }))["approval"].take();
    until("a second delivery", || upstream.received("/inbox/flaky").len() >= 2);
    let deliveries = upstream.received("/inbox/flaky");
    for (headers, body) in &deliveries {
        let [id, time, signature] =
            ["id", "timestamp", "signature"].map(|name| headers[format!("webhook-{name}")].to_str().unwrap());
        let signed = [format!("{id}.{time}.").as_bytes(), &body[..]].concat();
        let tag = hmac::sign(&hmac::Key::new(hmac::HMAC_SHA256, &key), &signed);
        assert_eq!(signature, format!("v1,{}", BASE64_STANDARD.encode(tag)));
        assert_eq!(deliveries[0].0["webhook-id"], id);
        let event: Value = serde_json::from_slice(body).unwrap();
        assert_has(&event, json!({ "type": "approval.pending", "data": { "id": told, "state": "pending" } }));
    }
    assert_eq!(review(&with_role(&team, "approver"), "deny", &told), "ok", "the reply's approval counted");

    assert_ne!(cli(&team, "approvals webhook https://api.test/inbox/judge --decides").ok(), secret);
    assert_eq!(outcome(&call_waiting(&team, "shop.book", json!({ "city": "bergen" }), 300)), "ok");
    assert_eq!(column(&queue(&team, "done"), "approver"), json!(["webhook"]));
    assert_eq!(upstream.tool_calls("webhook", "book"), [json!({ "city": "bergen" })]);
    cli(&team, "approvals webhook --off").ok();
    assert!(team.get("/webhook")["url"].is_null());
}
