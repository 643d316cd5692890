//! Tasks, idling, turn snapshots, the two caches, and replay.

mod downloads;
mod idling;
mod replay;
mod steps;
mod tasks;
mod turns;

use crate::text;
use coppice_tests::{Server, TOKEN};
use serde_json::{Value, json};

/// What a request to the model takes. It answers `one `, and `two` once its path is released.
const ASK_MODEL: &str = "curl -sSN -d {} https://api.test";

/// A request for a small sandbox, with more fields.
pub fn small(mut fields: Value) -> Value {
    fields.as_object_mut().unwrap().append(crate::small().as_object_mut().unwrap());
    fields
}

/// It makes `api.test` a model's host, to which the gate adds a secret.
fn model_grant(server: &Server) -> Value {
    server
        .call("PUT /secrets/token", json!({ "hosts": ["api.test"], "scheme": "bearer", "value": *TOKEN }))
        .ok();
    json!({ "allow": [{ "host": "api.test", "secret": "token", "meter": true }] })
}

#[track_caller]
fn lines(server: &Server, route: &str, body: Value) -> Vec<Value> {
    let reply = server.call(route, body);
    assert_eq!(reply.status, 200, "{reply:?}");
    serde_json::Deserializer::from_slice(&reply.body).into_iter().map(Result::unwrap).collect()
}

#[track_caller]
pub fn submit(server: &Server, request: Value) -> String {
    text(&server.call("POST /tasks", request).ok()["id"])
}

/// Waits for them all, and gives them by index.
#[track_caller]
pub fn results(server: &Server, task: &str) -> Vec<Value> {
    let mut results = lines(server, &format!("GET /tasks/{task}/results"), json!({}));
    results.sort_by_key(|it| it["index"].as_u64());
    results
}

fn collect() {
    Server::shared().call("POST /store/gc", json!({})).ok();
}
