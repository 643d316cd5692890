//! A client that has one key and knows every replica.

use crate::{Reply, Server, eventually};
use serde_json::{Value, json};
use std::{
    ops::Deref,
    sync::atomic::{AtomicUsize, Ordering::Relaxed},
};

/// On its own, it calls the first replica.
pub struct Team {
    pub via: Vec<Server>,
}

impl Deref for Team {
    type Target = Server;

    fn deref(&self) -> &Server {
        &self.via[0]
    }
}

impl Team {
    pub fn with_key(&self, key: &str) -> Team {
        Team { via: self.via.iter().map(|replica| replica.with_key(key)).collect() }
    }

    /// Makes a key with this one, and returns its id and its client.
    #[track_caller]
    pub fn new_key(&self, request: Value) -> (String, Team) {
        let key = self.call("POST /keys", request).ok();
        (key["id"].as_str().unwrap().into(), self.with_key(key["secret"].as_str().unwrap()))
    }

    /// The first answer of any replica, as behind a load balancer.
    pub fn fail_over(&self, route: &str, body: Value) -> Reply {
        self.repeat(route, &body, |_| true)
    }

    /// Also tries again after each error that says it may.
    pub fn insist(&self, route: &str, body: Value) -> Reply {
        self.repeat(route, &body, |reply| reply.status == 200 || reply.json()["error"]["retryable"] != true)
    }

    fn repeat(&self, route: &str, body: &Value, is_final: impl Fn(&Reply) -> bool) -> Reply {
        static CALLS: AtomicUsize = AtomicUsize::new(0);
        let mut turn = CALLS.fetch_add(1, Relaxed);
        let key = format!("call{turn}");
        eventually(&format!("an answer to {route}"), || {
            turn += 1;
            let replica = &self.via[turn % self.via.len()];
            let response = replica.open(route, &[("idempotency-key", &key)], body.to_string().into());
            response.map(Reply::read).filter(&is_final)
        })
    }

    /// All of a `kind` such as `sandboxes`.
    #[track_caller]
    pub fn list(&self, kind: &str) -> Vec<Value> {
        let paging = if ["nodes", "teams"].contains(&kind) { "" } else { "?page_size=1000" };
        self.insist(&format!("GET /{kind}{paging}"), json!({})).ok()[kind].as_array().unwrap().clone()
    }

    pub fn delete_all(&self, kind: &str) {
        for item in self.list(kind) {
            let route = format!("DELETE /{kind}/{}", item["id"].as_str().unwrap());
            let reply = self.insist(&route, json!({}));
            assert!([200, 404].contains(&reply.status), "{route}: {reply:?}");
        }
    }
}
