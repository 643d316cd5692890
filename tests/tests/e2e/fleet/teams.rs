//! Teams, their keys and tokens, and the record of what they have done.

use super::{events, issuer::ISSUER, small, take_turn, text};
use coppice_tests::{Child, cluster::Team, run, until};
use serde_json::{Value, json};
use std::process::Command;

fn await_refusal(client: &Team) {
    for replica in &client.via {
        until("the key to be refused", || replica.call("GET /team", json!({})).code() == "unauthenticated");
    }
}

#[test]
fn a_key_is_hashed_keeps_under_its_ceiling_expires_and_is_revoked_with_those_it_made() {
    let cluster = take_turn();
    let team = cluster.team("keys");
    let [narrow, wide] = ["api.test", "other.test"].map(|host| json!({ "allow": [{ "host": host }] }));
    let (id, capped) =
        team.new_key(json!({ "name": "capped", "role": "admin", "ceiling": narrow, "ttl_seconds": 3600 }));
    let sandbox = capped.via[1].create(small(json!({ "grant": narrow })));
    for (route, body) in [
        ("POST /sandboxes".into(), small(json!({ "grant": wide }))),
        (sandbox.route("PUT /grant"), json!({ "grant": wide })),
        ("POST /builds".into(), json!({ "names": ["wide"], "dockerfile": "FROM base", "grant": wide })),
        ("POST /keys".into(), json!({ "name": "wider", "ceiling": wide })),
    ] {
        assert_eq!(capped.call(&route, body).code(), "grant_too_wide", "{route}");
    }
    drop(sandbox);

    let (child_id, child) = capped.new_key(json!({ "name": "child", "ceiling": narrow, "ttl_seconds": 60 }));
    assert_eq!(child.via[1].get("/team")["name"], "keys");
    let listed = team.list("keys");
    assert!(listed.iter().any(|key| key["id"] == child_id && key["role"] == "member"), "{listed:?}");
    let dump = run(cluster.postgres.tool("pg_dump").arg(&cluster.database), b"").ok();
    for secret in [&team.key, &capped.key, &child.key, &cluster.operator.key] {
        assert!(!dump.contains(secret) && !json!(listed).to_string().contains(secret));
    }
    assert!(dump.contains(&id));

    await_refusal(&team.new_key(json!({ "name": "brief", "ttl_seconds": 1 })).1);
    team.via[1].call(&format!("DELETE /keys/{id}"), json!({})).ok();
    await_refusal(&capped);
    await_refusal(&child);
    let listed = team.list("keys");
    assert!(listed.iter().any(|key| key["id"] == child_id && key["revoked_at"].is_string()), "{listed:?}");
}

#[test]
fn a_team_is_deleted_only_once_it_is_empty_and_takes_its_keys_along() {
    let cluster = take_turn();
    cluster.operator.call("POST /teams", json!({ "name": "brief" })).ok();
    assert_eq!(cluster.operator.call("POST /teams", json!({ "name": "brief" })).code(), "name_taken");
    let (_, team) = cluster.operator.new_key(json!({ "name": "member", "team": "brief" }));
    let sandbox = team.create(small(json!({})));
    assert_eq!(cluster.operator.call("DELETE /teams/brief", json!({})).code(), "team_in_use");
    drop(sandbox);
    cluster.operator.call("DELETE /teams/brief", json!({})).ok();
    await_refusal(&team);
    assert!(cluster.operator.list("teams").iter().all(|team| team["name"] != "brief"));
}

#[test]
fn an_oidc_token_stands_for_the_key_that_names_one_of_its_claims() {
    let cluster = take_turn();
    let (red, blue) = (cluster.team("red"), cluster.team("blue"));
    let rule =
        cluster.operator.call("POST /keys", json!({ "team": red.get("/team")["name"], "name": "staff", "role": "viewer", "claim": "groups=staff" })).ok();
    assert!(rule["secret"].is_null(), "{rule}");
    let lead =
        json!({ "team": blue.get("/team")["name"], "name": "lead", "role": "admin", "claim": "sub=lead" });
    assert_eq!(blue.call("POST /keys", lead.clone()).code(), "permission_denied");
    cluster.operator.call("POST /keys", lead).ok();

    let staff = red.with_key(&ISSUER.token(json!({ "groups": ["others", "staff"] })));
    staff.via.iter().for_each(|replica| assert_eq!(replica.get("/team")["name"], "red"));
    assert_eq!(staff.call("POST /sandboxes", small(json!({}))).code(), "permission_denied");
    let trespass = staff.send("GET /team", &[("coppice-team", "blue")], "");
    assert!([401, 403].contains(&trespass.status), "{trespass:?}");

    let both = red.with_key(&ISSUER.token(json!({ "sub": "lead", "groups": ["staff"] })));
    for (team, listing_keys) in [("red", "permission_denied"), ("blue", "ok")] {
        assert_eq!(both.send("GET /team", &[("coppice-team", team)], "").ok()["name"], team);
        assert_eq!(both.send("GET /keys", &[("coppice-team", team)], "").code(), listing_keys);
    }

    for (flaw, token) in [
        ("expired", ISSUER.token(json!({ "sub": "lead", "exp": 1_000_000 }))),
        ("for another audience", ISSUER.token(json!({ "sub": "lead", "aud": "another" }))),
        ("from another issuer", ISSUER.token(json!({ "sub": "lead", "iss": "another" }))),
        ("signed by another key", ISSUER.impostor().token(json!({ "sub": "lead" }))),
    ] {
        assert_eq!(red.with_key(&token).call("GET /team", json!({})).code(), "unauthenticated", "{flaw}");
    }
    let unknown = red.with_key(&ISSUER.token(json!({}))).call("GET /team", json!({}));
    assert!([401, 403].contains(&unknown.status), "{unknown:?}");
    red.call(&format!("DELETE /keys/{}", text(&rule["id"])), json!({})).ok();
    until("the rule to end", || [401, 403].contains(&staff.call("GET /team", json!({})).status));
}

#[test]
fn events_are_followed_and_resumed_on_either_replica_and_usage_adds_up() {
    let cluster = take_turn();
    let team = cluster.team("records");
    let mut curl = Command::new("curl");
    curl.args(["-sSN", "-H", &format!("Authorization: Bearer {}", team.key)]);
    let mut follower =
        Child::spawn(curl.arg(format!("http://{}/api/v1/events?after=0&follow=true", team.via[1].address)));

    let ids = ["first", "second"].map(|job| {
        let sandbox = team.create(small(json!({ "labels": { "job": job } })));
        sandbox.post("/pause");
        sandbox.post("/resume");
        sandbox.id.clone()
    });
    let all = events(&team, 0);
    let seen: Vec<_> = all.iter().filter(|it| it["kind"] != "snapshot").map(|it| text(&it["kind"])).collect();
    assert_eq!(seen, ["created", "paused", "resumed", "deleted"].repeat(2));
    for (index, event) in all.iter().enumerate() {
        assert!(event["position"] == index + 1 && ids.contains(&text(&event["sandbox"])), "{event}");
        assert_eq!(serde_json::from_str::<Value>(&follower.line()).unwrap(), *event);
    }
    assert_eq!(events(&team.via[1], 3), all[3..]);

    let rows = |by: &str| team.via[1].get(&format!("/usage?by={by}"))["rows"].as_array().unwrap().clone();
    let number = |row: &Value, field: &str| row[field].as_f64().unwrap();
    let [whole] = &rows("team")[..] else { panic!("{:?}", rows("team")) };
    let seconds = number(whole, "seconds");
    assert!(whole["team"] == "records" && seconds > 0.0, "{whole}");
    assert!((number(whole, "cpu_seconds") - seconds).abs() < 0.01, "{whole}");
    assert!((number(whole, "gib_seconds") - seconds * 192.0 / 1024.0).abs() < 0.01, "{whole}");
    for (by, groups) in [("sandbox", ids), ("label:job", ["first", "second"].map(String::from))] {
        let rows = rows(by);
        assert!(
            rows.len() == 2 && groups.iter().all(|it| rows.iter().any(|row| row["group"] == *it)),
            "{rows:?}"
        );
        assert!(
            (rows.iter().map(|row| number(row, "seconds")).sum::<f64>() - seconds).abs() < 0.01,
            "{rows:?}"
        );
    }
    let everyone = cluster.operator.get("/usage?team=*");
    assert!(everyone["rows"].as_array().unwrap().contains(whole), "{everyone}");
}
