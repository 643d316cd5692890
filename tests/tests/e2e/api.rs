//! Keys, teams, bad input, and the conventions that every route shares.

use crate::{sandbox, sha256, text};
use coppice_proto::{
    Code, Fault,
    api::{ListSandboxesRequest, coppice_client::CoppiceClient},
};
use coppice_tests::{RUNTIME, Server, eventually};
use futures_util::stream;
use serde_json::{Value, json};
use std::fs;
use tonic_health::pb::{
    HealthCheckRequest, health_check_response::ServingStatus, health_client::HealthClient,
};
use tonic_reflection::pb::v1::{
    ServerReflectionRequest, server_reflection_client::ServerReflectionClient,
    server_reflection_request::MessageRequest,
};

/// Every `METHOD PATH` in the server's own description.
fn routes(server: &Server) -> Vec<String> {
    let description = server.send("GET /openapi.json", &[("authorization", "")], "").ok();
    for reference in description.to_string().split("#/components/schemas/").skip(1) {
        assert!(
            description["components"]["schemas"][reference.split('"').next().unwrap()].is_object(),
            "{reference:.40}"
        );
    }
    let paths = description["paths"].as_object().unwrap().iter();
    paths
        .flat_map(|(path, item)| {
            item.as_object()
                .unwrap()
                .keys()
                .map(move |method| format!("{} {}", method.to_uppercase(), &path[7..]))
        })
        .collect()
}

#[test]
fn every_route_needs_a_key_and_shows_a_team_only_its_own() {
    let (sandbox, server) = (sandbox(), Server::shared());
    let (snapshot, process) = (
        sandbox.snapshot(),
        sandbox.start("user", "getent hosts a.test; getent ahostsv4 a.test; sleep 1000"),
    );
    server.call("PUT /secrets/ours", json!({ "hosts": ["a.test"], "scheme": "bearer", "value": "v" })).ok();
    server.call("POST /teams", json!({ "name": "others" })).ok();
    let key = server.call("POST /keys", json!({ "name": "theirs", "team": "others", "role": "admin" })).ok();
    let theirs = &*format!("Bearer {}", key["secret"].as_str().unwrap());

    server.cli(&["volume", "create", "ours", "--size", "64m"]).ok();
    let build = server.call("POST /builds", json!({ "names": ["ours"], "dockerfile": "FROM base" })).ok();
    let (build, blob) = (crate::images::finish(server, &build), format!("sha256:{}", sha256(b"{}")));
    server.send(&format!("PUT /blobs/{blob}"), &[], "{}").ok();
    server.call("PUT /templates/ours/pool", json!({ "size": 0 })).ok();
    let looked_up = || server.records(&format!("sandbox={}&kind=resolve", sandbox.id)).pop();
    let decision = text(&eventually("a decision", looked_up)["id"]);
    let routes = routes(server);
    assert!(routes.len() >= 30, "{routes:?}");
    for route in routes {
        let id = if route.contains("/snapshots/") {
            &snapshot
        } else if route.contains("/builds/") {
            build["id"].as_str().unwrap()
        } else if route.contains("/audit/") {
            &decision
        } else if route.contains("/blobs/") {
            &blob
        } else if ["/secrets/", "/volumes/", "/templates/"].iter().any(|kind| route.contains(kind)) {
            "ours"
        } else {
            &sandbox.id
        };
        let takes_path = ["/files", "/archive", "/directory"].iter().any(|it| route.ends_with(it));
        let query = if takes_path { "?path=/etc/passwd" } else { "" };
        let filled = route.replace("{id}", id).replace("{process}", &process) + query;
        for key in ["", "Bearer e2b_0000000000000000000000000000000000000000"] {
            assert_eq!(
                server.send(&filled, &[("authorization", key)], "").code(),
                "unauthenticated",
                "{route}"
            );
        }
        let body = match route.rsplit('/').next().unwrap() {
            "exec" | "processes" if route.starts_with("POST") => json!({ "argv": ["true"] }),
            "signal" => json!({ "signal": 9 }),
            "resize" => json!({ "columns": 1, "rows": 1 }),
            "sandboxes" if route.starts_with("POST") => json!({ "snapshot": snapshot }),
            "tasks" if route.starts_with("POST") => {
                json!({ "argv": ["true"], "sandbox": { "snapshot": snapshot } })
            }
            "diff" => json!({ "from": snapshot, "to": sandbox.id }),
            "check" => json!({ "url": "https://other.test/" }),
            "clear" => json!({ "sandbox": sandbox.id, "labels": ["private"], "reason": "none" }),
            // Their own calls are in their log.
            _ if route.contains("/audit") && !route.contains('{') => {
                let reply = server.send(&filled, &[("authorization", theirs)], "{}");
                let shown = String::from_utf8_lossy(&reply.body);
                assert!(reply.status == 200 && !shown.contains("a.test"), "{route}: {reply:?}");
                continue;
            }
            // These would make the other team something of its own, and collection shows nobody's data.
            _ if [
                "PUT /secrets/{id}",
                "POST /volumes",
                "POST /store/gc",
                "POST /secrets/{id}/login",
                "POST /builds",
                "PUT /blobs/{id}",
                "PUT /agents/{id}",
                "POST /steps/prune",
            ]
            .contains(&&*route) =>
            {
                continue;
            }
            // These are the team's own or an operator's, and `fleet::access` walks them.
            _ if ["/team", "/keys", "/nodes", "/usage", "/events"].iter().any(|it| route.contains(it)) => {
                continue;
            }
            _ if ["/policy", "/prices", "/webhook", "/tool"].iter().any(|it| route.contains(it)) => continue,
            "me" => {
                let reply = server.send(&filled, &[("authorization", theirs)], "").ok();
                assert_eq!([&reply["key"]["id"], &reply["key"]["secret"]], [&key["id"], &Value::Null]);
                continue;
            }
            "hints" => json!({ "template": build["template"] }),
            "templates" | "pools" => {
                let listed = server.send(&filled, &[("authorization", theirs)], "").ok().to_string();
                assert!(!listed.contains("ours") && !listed.contains("target"), "{listed}");
                continue;
            }
            // All teams share the authority.
            "authority" | "rotate" => continue,
            "store" | "verify" => {
                let reply = server.send(&filled, &[("authorization", theirs)], "").ok();
                let public = fs::read_dir(server.data.join("store/public/snapshots")).unwrap().count();
                assert!(
                    reply["manifests"].as_u64().unwrap()
                        <= if route == "GET /store" { 0 } else { public as u64 },
                    "{reply}"
                );
                continue;
            }
            _ => json!({}),
        };
        let reply = server.send(&filled, &[("authorization", theirs)], body.to_string());
        let is_empty_list =
            || reply.json().as_object().unwrap().values().all(|field| field.is_null() || *field == json!([]));
        assert!(
            reply.status == 404 || (route.starts_with("GET") && !route.contains('{') && is_empty_list()),
            "{route}: {reply:?}"
        );
    }
    for path in ["healthz", "readyz"] {
        assert_eq!(server.send(&format!("GET //{path}"), &[("authorization", "")], "").status, 200);
    }
    assert_eq!(sandbox.state(), "running");
}

#[test]
fn bad_input_gets_a_specific_error() {
    let (sandbox, stranger) = (Server::shared().create(json!({ "name": "taken" })), sandbox());
    let create = "POST /sandboxes";
    let cases: Vec<(String, Value, &str, &str)> = vec![
        ("GET /sandboxes/nonesuch".into(), json!({}), "sandbox_not_found", "nonesuch"),
        ("GET /sandboxes/%00".into(), json!({}), "sandbox_not_found", "no sandbox"),
        ("GET /nonesuch".into(), json!({}), "route_not_found", "openapi.json"),
        ("PUT /sandboxes".into(), json!({}), "method_not_allowed", "method"),
        ("GET /sandboxes?page_size=0".into(), json!({}), "invalid_argument", "page_size"),
        ("GET /sandboxes?page_token=x".into(), json!({}), "invalid_argument", "page_token"),
        (create.into(), json!({ "template": "nonesuch" }), "template_not_found", "template ls"),
        (create.into(), json!({ "snapshot": "nonesuch" }), "snapshot_not_found", "nonesuch"),
        (create.into(), json!({ "tempalte": "base" }), "invalid_argument", "tempalte"),
        (create.into(), json!({ "cpus": "two" }), "invalid_argument", "cpus"),
        (create.into(), json!([]), "invalid_argument", "object"),
        (create.into(), json!({ "cpus": 0 }), "invalid_argument", "from 1 to 32"),
        (create.into(), json!({ "memory_bytes": 512 }), "invalid_argument", "memory"),
        (create.into(), json!({ "memory_bytes": 1u64 << 40 }), "invalid_argument", "at most"),
        (create.into(), json!({ "disk_bytes": u64::MAX }), "invalid_argument", "disk"),
        (create.into(), json!({ "ttl_seconds": u64::MAX }), "invalid_argument", "TTL"),
        (create.into(), json!({ "name": "../up" }), "invalid_argument", "name"),
        (create.into(), json!({ "name": "taken" }), "name_taken", "taken"),
        (create.into(), json!({ "env": { "A=B": "" } }), "invalid_argument", "A=B"),
        (create.into(), json!({ "labels": { "a": "x".repeat(17 << 20) } }), "too_large", "16 MiB"),
        (
            create.into(),
            json!({ "grant": { "allow": [{ "host": "https://a.test" }] } }),
            "invalid_grant",
            "scheme",
        ),
        (
            create.into(),
            json!({ "grant": { "allow": [{ "host": "a.test", "methods": [] }] } }),
            "invalid_argument",
            "empty list",
        ),
        (
            create.into(),
            json!({ "grant": { "allow": [{ "host": "a.test", "secret": "nonesuch" }] } }),
            "secret_not_found",
            "secret set",
        ),
        (
            "PUT /secrets/s".into(),
            json!({ "hosts": ["a.test"], "scheme": "bearer", "value": "a\r\nHost: b" }),
            "invalid_argument",
            "one line",
        ),
        (sandbox.route("POST /fork"), json!({ "count": 1000 }), "invalid_argument", "count"),
        (sandbox.route("POST /pause"), json!({ "force": true }), "invalid_argument", "force"),
        (
            sandbox.route("POST /rewind"),
            json!({ "snapshot": stranger.snapshot() }),
            "invalid_argument",
            "tree",
        ),
    ];
    for (route, body, code, mention) in cases {
        let error = sandbox.server.call(&route, body).json()["error"].take();
        assert!(
            error["code"] == code
                && error["message"].as_str().unwrap().contains(mention)
                && error["retryable"] == false,
            "{route}: {error}"
        );
    }
    assert_eq!(sandbox.sh("echo unharmed"), "unharmed");
}

#[test]
fn an_idempotency_key_makes_a_call_happen_once() {
    let server = Server::shared();
    let once =
        |route: &str, key, body: Value| server.send(route, &[("idempotency-key", key)], body.to_string());
    let [first, second] = std::thread::scope(|scope| {
        [(); 2]
            .map(|()| scope.spawn(|| once("POST /sandboxes", "a", json!({})).ok()))
            .map(|call| call.join().unwrap())
    });
    let sandbox = server.own(&first);
    assert_eq!(first, second);
    assert_eq!(once("POST /sandboxes", "a", json!({ "cpus": 2 })).code(), "idempotency_mismatch");

    let append = json!({ "argv": ["sh", "-c", "echo x >> count; wc -l < count"] });
    for (key, expected) in [("b", "1\n"), ("b", "1\n"), ("c", "2\n")] {
        assert_eq!(once(&sandbox.route("POST /exec"), key, append.clone()).ok()["stdout"], expected);
    }
}

#[test]
fn snapshots_are_paged_named_and_removed_without_breaking_their_children() {
    let (sandbox, server) = (sandbox(), Server::shared());
    sandbox.sh("echo inherited > file");
    let named = sandbox.call("POST /snapshots", json!({ "name": "named", "no_wait": true })).ok();
    assert_eq!(sandbox.call("POST /snapshots", json!({ "name": "named" })).code(), "name_taken");
    let middle = sandbox.snapshot();
    let last = sandbox.post("/pause")["snapshot"].as_str().unwrap().to_owned();
    assert_eq!(sandbox.snapshot(), last);
    coppice_tests::until("it to be durable", || server.get("/snapshots/named")["durable"] == true);

    let page = server.get(&format!("/snapshots?sandbox={}&page_size=2", sandbox.id));
    let rest = server.get(&format!(
        "/snapshots?sandbox={}&page_size=2&page_token={}",
        sandbox.id,
        page["next_page_token"].as_str().unwrap()
    ));
    assert_eq!(
        [&page["snapshots"][0]["id"], &page["snapshots"][1]["id"], &rest["snapshots"][0]["id"]],
        [&named["id"], &json!(middle), &json!(last)]
    );
    assert!(rest["next_page_token"].is_null());

    assert_eq!(server.call(&format!("DELETE /snapshots/{last}"), json!({})).code(), "snapshot_in_use");
    server.call(&format!("DELETE /snapshots/{middle}"), json!({})).ok();
    assert_eq!(server.get(&format!("/snapshots/{last}"))["parent"], named["id"]);
    assert_eq!(sandbox.fork(1)[0].sh("cat file"), "inherited");
}

#[test]
fn grpc_shares_the_port_and_has_health_and_reflection() {
    let url = format!("http://{}", Server::shared().address);
    RUNTIME.block_on(async {
        let channel = tonic::transport::Endpoint::new(url).unwrap().connect().await.unwrap();
        let health = HealthClient::new(channel.clone())
            .check(HealthCheckRequest { service: "coppice.v1.Coppice".into() })
            .await
            .unwrap();
        assert_eq!(health.get_ref().status(), ServingStatus::Serving);

        let ask = ServerReflectionRequest {
            host: String::new(),
            message_request: Some(MessageRequest::ListServices(String::new())),
        };
        let mut answers = ServerReflectionClient::new(channel.clone())
            .server_reflection_info(stream::iter([ask]))
            .await
            .unwrap();
        assert!(format!("{:?}", answers.get_mut().message().await.unwrap()).contains("coppice.v1.Coppice"));

        let refused =
            CoppiceClient::new(channel).list_sandboxes(ListSandboxesRequest::default()).await.unwrap_err();
        assert_eq!(
            (refused.code(), Fault::from(refused).code),
            (tonic::Code::Unauthenticated, Code::Unauthenticated)
        );
    });
}
