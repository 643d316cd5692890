//! The routes in the source of E2B's face, and the ways into a sandbox that take tokens.

use super::{OURS, Role, Role::*, SCENE, Stranger, Stranger::*, assert_covered, routes_in, text};
use coppice_tests::sha256;
use serde_json::{Value, json};

const SOURCE: &str = include_str!("../../../../../control-plane/src/api/e2b/mod.rs");

/// No key opens these. Each is there with a request to it, which has no good ticket or signature.
const KEYLESS: [(&str, &str); 5] = [
    ("PUT /uploads/{id}", "PUT //uploads/made.up.9999999999.00"),
    ("ANY /files", "GET //files?path=/etc/passwd&signature=v1_00"),
    ("ANY /volumes", "GET //volumes"),
    ("ANY /volumes/{*rest}", "GET //volumes/precious"),
    ("ANY /volumecontent/{*rest}", "GET //volumecontent/precious/file"),
];

fn keyed() -> Vec<(&'static str, Role, Stranger, Value)> {
    let (none, tags) = (json!({}), json!({ "target": OURS, "tags": ["latest"] }));
    vec![
        ("POST /sandboxes", Member, Hidden, json!({ "templateID": OURS })),
        ("POST /v2/sandboxes", Member, Hidden, json!({ "templateID": OURS })),
        ("GET /sandboxes", Viewer, Apart, none.clone()),
        ("GET /v2/sandboxes", Viewer, Apart, none.clone()),
        ("GET /sandboxes/{id}", Viewer, Hidden, none.clone()),
        ("DELETE /sandboxes/{id}", Member, Hidden, none.clone()),
        ("POST /sandboxes/{id}/timeout", Member, Hidden, json!({ "timeout": 1 })),
        ("POST /sandboxes/{id}/refreshes", Member, Hidden, none.clone()),
        ("PUT /sandboxes/{id}/paused-retention", Member, Hidden, none.clone()),
        ("POST /sandboxes/{id}/pause", Member, Hidden, none.clone()),
        ("POST /sandboxes/{id}/resume", Member, Hidden, none.clone()),
        ("POST /sandboxes/{id}/connect", Member, Hidden, none.clone()),
        ("POST /v2/sandboxes/{id}/connect", Member, Hidden, none.clone()),
        ("PUT /sandboxes/{id}/network", Member, Hidden, none.clone()),
        ("POST /sandboxes/{id}/fork", Member, Hidden, none.clone()),
        ("POST /sandboxes/{id}/snapshots", Member, Hidden, none.clone()),
        ("GET /snapshots", Viewer, Apart, none.clone()),
        ("GET /sandboxes/metrics", Viewer, Apart, none.clone()),
        ("GET /sandboxes/{id}/metrics", Viewer, Hidden, none.clone()),
        ("GET /sandboxes/{id}/logs", Viewer, Hidden, none.clone()),
        ("GET /v2/sandboxes/{id}/logs", Viewer, Hidden, none.clone()),
        ("POST /secrets", Member, Apart, json!({ "name": "also-theirs", "value": "v" })),
        ("GET /secrets", Viewer, Apart, none.clone()),
        ("GET /secrets/{id}", Viewer, Hidden, none.clone()),
        ("POST /secrets/{id}", Member, Hidden, json!({ "value": "changed" })),
        ("DELETE /secrets/{id}", Member, Hidden, none.clone()),
        ("GET /templates", Viewer, Apart, none.clone()),
        ("GET /v2/templates", Viewer, Apart, none.clone()),
        ("GET /templates/{id}", Viewer, Hidden, none.clone()),
        ("GET /v2/templates/{id}", Viewer, Hidden, none.clone()),
        ("DELETE /templates/{id}", Member, Hidden, none.clone()),
        ("GET /templates/aliases/{id}", Viewer, Hidden, none.clone()),
        ("POST /templates/tags", Member, Hidden, tags.clone()),
        ("DELETE /templates/tags", Member, Hidden, tags),
        ("GET /templates/{id}/tags", Viewer, Hidden, none.clone()),
        ("GET /templates/{id}/builds", Viewer, Hidden, none.clone()),
        ("POST /v3/templates", Member, Apart, json!({ "name": "announced" })),
        // It hands out a ticket to upload with.
        ("GET /templates/{id}/files/{part}", Member, Apart, none.clone()),
        ("POST /v2/templates/{id}/builds/{part}", Member, Hidden, json!({ "fromTemplate": "base" })),
        ("GET /templates/{id}/builds/{part}/status", Viewer, Hidden, none),
    ]
}

#[test]
fn every_route_of_e2bs_turns_away_those_whom_it_is_not_for() {
    let (scene, keyed, mut wrong) = (&*SCENE, keyed(), Vec::new());
    let listed = keyed.iter().map(|row| row.0).chain(KEYLESS.map(|row| row.0)).chain(["GET /health"]);
    assert_covered(routes_in(SOURCE), listed.map(String::from).collect());

    let draft = scene.server.call("POST //v3/templates", json!({ "name": OURS })).json();
    for (pattern, least, stranger, body) in keyed {
        let id = if pattern.contains("/sandboxes/") { scene.sandbox.as_str() } else { OURS };
        let part = if pattern.contains("/files/") { sha256(b"") } else { text(&draft["buildID"]) };
        let mut route = pattern.replace(" /", " //").replace("{id}", id).replace("{part}", &part);
        if pattern == "GET /sandboxes/metrics" {
            route += &format!("?sandbox_ids={id}");
        }
        wrong.extend(scene.check(&route, least, stranger, |key| {
            scene.send(&route, key.map(|key| ("x-api-key", key)).as_slice(), &body)
        }));
    }
    for (_, route) in KEYLESS {
        for key in ["", &scene.plain_admin, &scene.lower_roles[0].1] {
            let outcome = scene.send(route, &[("x-api-key", key)], &json!({}));
            wrong.extend((!(400..500).contains(&outcome.status)).then(|| format!("{route}: {outcome:?}")));
        }
    }
    assert_eq!(scene.send("GET //health", &[], &json!({})).status, 200);
    scene.assert_unharmed(&wrong);
}

#[test]
fn neither_a_viewer_nor_another_team_gets_into_a_sandbox_by_envd_or_ingress() {
    let scene = &*SCENE;
    let (id, stranger) = (scene.sandbox.as_str(), scene.server.with_key(&scene.plain_admin));
    let detail = |key: &str, id: &str| scene.server.with_key(key).get(&format!("//sandboxes/{id}"));
    let [viewer, approver, member, agent] = scene.lower_roles.each_ref().map(|(_, key)| key.as_str());
    for key in [viewer, approver] {
        let seen = detail(key, id);
        assert!(seen["envdAccessToken"].is_null() && seen["trafficAccessToken"].is_null(), "{seen}");
    }

    let theirs = stranger.create(super::super::small(json!({})));
    let their_detail = detail(&stranger.key, &theirs.id);
    let their_tokens = [
        text(&their_detail["envdAccessToken"]),
        text(&their_detail["trafficAccessToken"]),
        text(&theirs.call("POST /expose", json!({ "port": 8000 })).ok()["token"]),
    ];
    let host = format!("8000-{id}.localhost");
    let envd = [("e2b-sandbox-id", id), ("content-type", "application/json")];
    let doors: [(&str, &[(&str, &str)]); 8] = [
        ("GET //health", &envd),
        ("GET //files?path=/etc/passwd", &envd),
        ("POST //files?path=/tmp/planted", &envd),
        ("POST //process.Process/List", &envd),
        ("POST //filesystem.Filesystem/Stat", &envd),
        ("GET //", &[("e2b-sandbox-id", id), ("e2b-sandbox-port", "8000")]),
        ("GET //", &[("coppice-sandbox", id), ("coppice-port", "8000")]),
        ("GET //", &[("host", &host)]),
    ];
    let secrets = ["", viewer, approver, agent, &stranger.key]
        .into_iter()
        .chain(their_tokens.iter().map(String::as_str));
    for secret in secrets {
        let bearer = format!("Bearer {secret}");
        let places = ["x-api-key", "x-access-token", "e2b-traffic-access-token", "coppice-key"];
        let shown = places.map(|name| (name, secret)).into_iter().chain([("authorization", &*bearer)]);
        for header in shown {
            for (route, address) in doors {
                let outcome = scene.send(route, &[address, &[header]].concat(), &json!({}));
                assert!(
                    [401, 403, 404].contains(&outcome.status),
                    "{route} {address:?} {}: {outcome:?}",
                    header.0
                );
            }
        }
    }

    // A member gets in, and finds that nothing listens.
    let token = text(&detail(member, id)["envdAccessToken"]);
    assert_eq!(scene.send(doors[0].0, &[envd[0], ("x-access-token", &token)], &json!({})).status, 204);
    for (route, address) in &doors[6..] {
        let outcome = scene.send(route, &[*address, &[("coppice-key", member)]].concat(), &json!({}));
        assert!(outcome.body.contains("port_closed"), "{outcome:?}");
    }
}
