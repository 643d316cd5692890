//! The routes in the server's OpenAPI description, and the few beside it.

use super::{OURS, SCENE, assert_covered, native, routes_in, text};
use crate::govern::{MCP_HEADERS, rpc};
use coppice_tests::Upstream;
use serde_json::json;

const SOURCE: &str = include_str!("../../../../../control-plane/src/api/rest/mod.rs");

#[test]
fn every_rest_route_turns_away_those_whom_it_is_not_for() {
    let (scene, mut wrong, mut served) = (&*SCENE, Vec::new(), vec!["Forward".to_owned()]);
    let (description, calls) = (scene.server.get("/openapi.json"), native::calls(scene));
    for (path, item) in description["paths"].as_object().unwrap() {
        for (method, operation) in item.as_object().unwrap() {
            served.push(text(&operation["operationId"]));
            let Some(call) = calls.iter().find(|call| operation["operationId"] == call.name) else {
                continue;
            };
            let (mut body, mut query) = (call.fields.clone(), String::new());
            for parameter in
                operation["parameters"].as_array().unwrap().iter().filter(|it| it["in"] == "query")
            {
                let name = text(&parameter["name"]);
                if let Some(value) = body.as_object_mut().unwrap().remove(&name) {
                    let separator = if query.is_empty() { '?' } else { '&' };
                    query += &format!("{separator}{name}={}", value.to_string().trim_matches('"'));
                }
            }
            let path = path.replace("{id}", &call.subject).replace("{process}", &scene.process);
            let route = format!("{} /{path}{query}", method.to_uppercase());
            wrong.extend(scene.check(&route, call.least, call.stranger, |key| {
                let authorization = key.map(|key| format!("Bearer {key}")).unwrap_or_default();
                scene.send(&route, &[("authorization", &authorization)], &body)
            }));
        }
    }
    assert_covered(served, calls.iter().map(|call| call.name.into()).collect());
    scene.assert_unharmed(&wrong);
}

#[test]
fn the_routes_outside_the_description_show_nothing_of_a_teams() {
    let scene = &*SCENE;
    let open = ["GET /api/v1/openapi.json", "GET /healthz", "GET /readyz", "GET /api/v1/login"];
    let served = routes_in(SOURCE).into_iter().filter(|route| !route.ends_with(" /mcp")).collect();
    assert_covered(
        served,
        open.into_iter()
            .chain(["GET /metrics", "POST /api/v1/login", "POST /api/v1/hooks/{agent}/{name}"])
            .map(String::from)
            .collect(),
    );
    for route in open {
        let outcome = scene.send(&route.replace(" /", " //"), &[], &json!({}));
        assert!(outcome.status == 200 && !outcome.body.contains(OURS), "{route}: {outcome:?}");
    }
    assert_eq!(scene.send("GET //metrics", &[], &json!({})).status, 401);
    let agent = text(&scene.server.get(&format!("/agents/{OURS}"))["id"]);
    assert_eq!(scene.server.call(&format!("POST /hooks/{agent}/any"), json!({})).status, 401);
    let stranger = scene.server.with_key(&scene.plain_admin);
    let metrics = format!("{:?}", stranger.send("GET //metrics", &[], ""));
    assert!(!metrics.contains(&scene.sandbox) && !metrics.contains(OURS), "{metrics}");
}

#[test]
fn the_mcp_endpoint_needs_a_key_and_serves_only_its_teams_callers() {
    let scene = &*SCENE;
    let (list, call) = (
        rpc("tools/list", json!({})),
        rpc("tools/call", json!({ "name": format!("{OURS}.delete"), "arguments": { "path": "/a" } })),
    );
    let send = |key: &str, request| {
        let authorization = format!("Bearer {key}");
        scene.send("POST //mcp", &[&MCP_HEADERS[..], &[("authorization", &*authorization)]].concat(), request)
    };
    assert_eq!(scene.send("POST //mcp", &MCP_HEADERS, &list).status, 401);
    assert_eq!(send("e2b_0000000000000000000000000000000000000000", &list).status, 401);
    let [viewer, approver, member, agent] = scene.lower_roles.each_ref().map(|(_, key)| key.as_str());
    for (key, is_shown) in [(member, true), (agent, true), (scene.plain_admin.as_str(), false)] {
        let outcome = send(key, &list);
        assert!(outcome.status == 200 && outcome.body.contains(OURS) == is_shown, "{outcome:?}");
    }
    for (key, calls) in [(viewer, 0), (approver, 0), (scene.plain_admin.as_str(), 0), (member, 1), (agent, 2)]
    {
        let outcome = send(key, &call);
        assert_eq!(Upstream::shared().tool_calls("access", "delete").len(), calls, "{outcome:?}");
    }
}

#[test]
fn only_an_operator_can_name_another_team() {
    let stranger = SCENE.server.with_key(&SCENE.plain_admin);
    for (route, body) in [
        ("POST /keys", json!({ "name": "theirs", "role": "admin", "team": "default" })),
        ("GET /keys?team=default", json!({})),
        ("GET /usage?team=default", json!({})),
        ("GET /usage?team=*", json!({})),
    ] {
        assert_eq!(stranger.call(route, body).code(), "permission_denied", "{route}");
    }
    let picked = stranger.send("GET /team", &[("coppice-team", "default")], "");
    assert_eq!(picked.code(), "permission_denied");
    assert_eq!(stranger.send("GET /team", &[("coppice-team", "strangers")], "").ok()["name"], "strangers");
}
