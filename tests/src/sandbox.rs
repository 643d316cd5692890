//! One sandbox, through the REST API.

use crate::{Reply, Server, http, processes_in};
use base64::{Engine, prelude::BASE64_STANDARD};
use hyper::body::Incoming;
use serde_json::{Value, json};

pub struct Sandbox<'a> {
    pub server: &'a Server,
    pub id: String,
}

impl<'a> Sandbox<'a> {
    /// `route` is a method and a path under the sandbox's own.
    pub fn route(&self, route: &str) -> String {
        let (method, path) = route.split_once(' ').unwrap_or((route, ""));
        format!("{method} /sandboxes/{}{path}", self.id)
    }

    pub fn call(&self, route: &str, body: Value) -> Reply {
        self.server.call(&self.route(route), body)
    }

    #[track_caller]
    pub fn post(&self, path: &str) -> Value {
        self.call(&format!("POST {path}"), json!({})).ok()
    }

    pub fn inspect(&self) -> Value {
        self.call("GET", json!({})).ok()
    }

    pub fn state(&self) -> String {
        self.inspect()["state"].as_str().unwrap().into()
    }

    pub fn log(&self) -> String {
        self.call("GET /logs", json!({})).ok()["text"].as_str().unwrap().into()
    }

    /// Each as `VERDICT REASON WHAT`, without the API calls about it.
    pub fn decisions(&self) -> Vec<String> {
        let listed = self.server.records(&format!("sandbox={}", self.id));
        let describe = |it: &Value| {
            let fields = ["verdict", "reason", "kind", "host", "method", "path", "secret", "outcome"];
            fields.iter().filter_map(|field| it[field].as_str()).collect::<Vec<_>>().join(" ")
        };
        listed.iter().filter(|it| it["kind"] != "api").map(describe).collect()
    }

    /// Waits, since a connection can end before its record is written.
    #[track_caller]
    pub fn assert_decided(&self, expected: &[&str]) {
        let missing = || {
            let seen = self.decisions();
            expected
                .iter()
                .find(|it| !seen.iter().any(|decision| decision == *it))
                .map(|it| format!("{it} is not in {seen:#?}"))
        };
        for _ in 0..100 {
            if missing().is_none() {
                return;
            }
            std::thread::sleep(std::time::Duration::from_millis(100));
        }
        assert_eq!(missing(), None);
    }

    pub fn put(&self, path: &str, content: impl Into<bytes::Bytes>) {
        self.server.send(&self.route(&format!("PUT /files?path={path}")), &[], content).ok();
    }

    pub fn exec(&self, request: Value) -> Reply {
        self.call("POST /exec", request)
    }

    /// Runs a script that must succeed, and returns its output, trimmed.
    #[track_caller]
    pub fn sh(&self, script: &str) -> String {
        self.sh_as("user", script)
    }

    #[track_caller]
    pub fn sh_as(&self, user: &str, script: &str) -> String {
        let result = self.exec(json!({ "argv": ["bash", "-ec", script], "user": user })).ok();
        assert_eq!(result["exit_code"], 0, "{script}\n{result}\n{}", self.log());
        result["stdout"].as_str().unwrap().trim().into()
    }

    /// Starts a script, and returns its process's id.
    pub fn start(&self, user: &str, script: &str) -> String {
        let request = json!({ "argv": ["bash", "-ec", script], "user": user, "stdin": true });
        self.call("POST /processes", request).ok()["id"].as_str().unwrap().into()
    }

    pub fn write_stdin(&self, process: &str, query: &str, input: &str) -> Reply {
        self.server.send(
            &self.route(&format!("POST /processes/{process}/stdin?{query}")),
            &[],
            input.to_owned(),
        )
    }

    #[track_caller]
    pub fn output(&self, process: &str, offset: u64) -> Events {
        let response = self
            .server
            .open(&self.route(&format!("GET /processes/{process}/output?offset={offset}")), &[], "".into())
            .unwrap();
        assert!(response.status() == 200, "{:?}", Reply::read(response));
        Events { body: response.into_body(), buffer: Vec::new(), offset, bytes: Vec::new() }
    }

    #[track_caller]
    pub fn snapshot(&self) -> String {
        self.post("/snapshots")["id"].as_str().unwrap().into()
    }

    #[track_caller]
    pub fn rewind(&self, snapshot: &str) -> Value {
        self.call("POST /rewind", json!({ "snapshot": snapshot })).ok()
    }

    #[track_caller]
    pub fn fork(&self, count: usize) -> Vec<Sandbox<'a>> {
        self.call("POST /fork", json!({ "count": count })).ok()["sandboxes"]
            .as_array()
            .unwrap()
            .iter()
            .map(|it| self.server.own(it))
            .collect()
    }

    /// The id of its VM and the pid of its VMM, if it has one.
    pub fn vm(&self) -> Option<(String, u32)> {
        let record =
            std::fs::read(self.server.data.join("node/sandboxes").join(&self.id).join("record")).ok()?;
        let record = String::from_utf8_lossy(&record);
        processes_in(&self.server.data).into_iter().find_map(|(pid, line)| {
            let vm = line.split(' ').find(|word| word.len() == 18 && word.starts_with("vm"))?;
            record.contains(vm).then(|| (vm.into(), pid))
        })
    }

    /// Leaves the sandbox in place, and returns what [`Server::own`] takes.
    pub fn keep(mut self) -> Value {
        json!({ "id": std::mem::take(&mut self.id) })
    }
}

impl Drop for Sandbox<'_> {
    fn drop(&mut self) {
        if !self.id.is_empty() {
            self.server.open(&self.route("DELETE"), &[], "".into());
        }
    }
}

/// A process's output, a line of the stream at a time.
pub struct Events {
    body: Incoming,
    buffer: Vec<u8>,
    /// Where to attach again.
    pub offset: u64,
    /// The stdout read so far.
    pub bytes: Vec<u8>,
}

impl Iterator for Events {
    type Item = Value;

    fn next(&mut self) -> Option<Value> {
        while !self.buffer.contains(&b'\n') {
            self.buffer.extend(http::next_bytes(&mut self.body)?);
        }
        let end = self.buffer.iter().position(|byte| *byte == b'\n')?;
        let event: Value = serde_json::from_slice(self.buffer.drain(..=end).as_slice()).unwrap();
        self.offset = event["next_offset"].as_u64().unwrap_or(self.offset);
        self.bytes.extend(
            event["stdout"].as_str().map(|text| BASE64_STANDARD.decode(text).unwrap()).unwrap_or_default(),
        );
        Some(event)
    }
}

impl Events {
    pub fn text(&self) -> String {
        String::from_utf8_lossy(&self.bytes).into()
    }

    #[track_caller]
    pub fn wait_for(&mut self, text: &str) {
        while !self.text().contains(text) {
            assert!(self.next().is_some(), "the output ended without {text:?}: {}", self.text());
        }
    }

    /// Reads to the end, and looks at nothing.
    pub fn discard(mut self) {
        while http::next_bytes(&mut self.body).is_some() {}
    }

    /// Reads to the end, and returns the last line.
    pub fn finish(&mut self) -> Value {
        self.by_ref().inspect(|event| assert!(event["gap"].is_null(), "{event}")).last().unwrap()
    }
}
