//! What is delegated is a subset, and stays one.

use super::{add_tools, call, check, cli, expect, new_key, open_stream, outcome, team, with_role, write};
use coppice_tests::{Upstream, until};
use serde_json::json;
use std::thread;

#[test]
fn narrowing_and_revoking_reach_every_descendant_and_cut_calls_in_flight() {
    let (team, upstream) = (team("delegation"), Upstream::shared());
    add_tools(&team, "shop", "delegation", json!({}));
    let (api, other) = (json!({ "host": "api.test", "methods": ["GET"] }), json!({ "host": "other.test" }));
    let guarded = json!({ "host": "other.test", "paths": ["/delegated/guarded"], "approval": true });
    let whole = json!({ "allow": [api, other, guarded, { "tool": "shop.*" }] });
    let (root, harness) = new_key(&team, json!({ "name": "harness", "ceiling": whole }));
    let mut expiring = whole.clone();
    expiring["expires"] = "2h".into();
    let parent = team.own(&harness.create(json!({ "grant": expiring })).keep());

    let wide = json!({ "allow": [{ "host": "api.test" }] });
    for (route, body) in [
        (parent.route("POST /fork"), json!({ "grant": wide })),
        ("POST /sandboxes".into(), json!({ "parent": parent.id, "grant": wide })),
        ("POST /keys".into(), json!({ "name": "wide", "sandbox": parent.id, "ceiling": wide })),
    ] {
        assert_eq!(team.call(&route, body).code(), "grant_too_wide", "{route}");
    }

    let (_, stranger) = new_key(&team, json!({ "name": "stranger", "ceiling": { "allow": [other] } }));
    let bare = team.create(json!({}));
    let widening = json!({ "grant": { "allow": [other] } });
    assert_eq!(stranger.call(&bare.route("PUT /grant"), widening).code(), "grant_too_wide");
    drop(bare);

    write(
        &team,
        "child.toml",
        "[[allow]]\nhost = 'api.test'\nmethods = ['GET']\n[[allow]]\nhost = 'other.test'",
    );
    let child = cli(&team, &format!("create --parent {} --grant child.toml", parent.id)).ok();
    // The child is deleted at once, and the chain must hold without it.
    let grandchild = team.own(&json!({ "id": child })).fork(1).remove(0);
    assert_eq!(grandchild.inspect()["grant"]["expires"], parent.inspect()["grant"]["expires"]);
    assert_eq!(check(&grandchild, "POST", "https://other.test/delegated/guarded"), "defer approval_required");
    let member = with_role(&team, "member");
    let agent = team.with_key(&cli(&member, &format!("key create outside --from {}", parent.id)).ok());
    assert_eq!(outcome(&call(&agent, "shop.rooms", json!({ "city": "oslo" }))), "ok");
    assert_eq!(agent.call("GET /sandboxes", json!({})).code(), "permission_denied");

    let mut stream = open_stream(&grandchild, "delegated");
    thread::scope(|scope| {
        let stalled = scope.spawn(|| call(&agent, "shop.stall", json!({ "why": "to be cut off" })));
        until("the call to be in flight", || upstream.tool_calls("delegation", "stall").len() == 1);
        parent.call("PUT /grant", json!({ "grant": { "allow": [other, guarded] } })).ok();
        assert_eq!(outcome(&stalled.join().unwrap()), "outcome_unknown");
    });
    assert_ne!(stream.finish()["exit"]["exit_code"], 0);

    parent.call("PUT /grant", json!({ "grant": whole })).ok();
    assert_eq!(check(&parent, "GET", "https://api.test/"), "allow granted");
    assert_eq!(outcome(&call(&agent, "shop.rooms", json!({ "city": "oslo" }))), "tool_not_granted");
    expect(
        &grandchild,
        [("https://api.test/delegated", "exit 6"), ("https://other.test/delegated", "hello")],
    );

    team.call(&format!("DELETE /keys/{root}"), json!({})).ok();
    expect(&grandchild, [("https://other.test/delegated", "exit 6")]);
    assert_eq!(check(&parent, "GET", "https://other.test/"), "deny host_not_granted");
    assert_eq!(upstream.count("GET /delegated"), 1);
}
