//! The end-to-end suite: real VMs under a real `coppice up`. All of it runs on QEMU, and the Makefile
//! says which cases also run on jailed Firecracker.

mod abuse;
mod agents;
mod api;
mod builds;
mod cli;
mod console;
mod diff;
mod e2b;
mod exec;
mod farm;
mod files;
mod fleet;
mod gate;
mod govern;
mod grants;
mod images;
mod ingress;
mod kills;
mod leaks;
mod lifecycle;
mod manual;
mod pools;
mod protocols;
mod restart;
mod s3;
mod sdk;
mod secrets;
mod store;
mod tools;
mod volumes;

use coppice_tests::{Sandbox, Server, sha256};
use serde_json::{Value, json};

fn sandbox() -> Sandbox<'static> {
    Server::shared().create(json!({}))
}

fn granted(allow: Value) -> Sandbox<'static> {
    Server::shared().create(json!({ "grant": { "allow": allow } }))
}

/// The reason code that the gate gives `curl ARGUMENTS`, or else the body of the reply.
fn ask(sandbox: &Sandbox<'_>, arguments: &str) -> String {
    let reply = sandbox.sh(&format!("curl -s {arguments} || echo exit $?"));
    serde_json::from_str::<Value>(&reply)
        .ok()
        .and_then(|it| Some(it["error"]["code"].as_str()?.into()))
        .unwrap_or(reply)
}

#[track_caller]
fn text(value: &Value) -> String {
    value.as_str().unwrap_or_else(|| panic!("{value} is not text")).into()
}

/// The smallest shape, for tests that fill its memory or disk.
fn small() -> Value {
    json!({ "memory_bytes": 192 << 20, "disk_bytes": 768 << 20 })
}

/// Overwrites the start of a file with bytes that neither compress nor stay in RAM, and returns their hash.
fn write_noise(sandbox: &Sandbox<'_>, path: &str, mebibytes: usize) -> String {
    let options = format!("bs=1M count={mebibytes} status=none");
    sandbox.sh(&format!(
        "dd if=/dev/urandom of={path} oflag=direct conv=notrunc {options}; dd if={path} iflag=direct {options} | md5sum"
    ))
}

/// A process that counts in its own memory, each time that it is signalled.
struct Counter(String);

fn start_counter(sandbox: &Sandbox<'_>) -> Counter {
    sandbox.start("user", "n=41; trap 'echo $((++n)) > /dev/shm/count' USR1; echo $$ > /dev/shm/pid; while :; do sleep 1000 & wait || :; done");
    Counter(sandbox.sh("until [ -s /dev/shm/pid ]; do sleep 0.1; done; cat /dev/shm/pid"))
}

impl Counter {
    fn assert_goes_on(&self, sandbox: &Sandbox<'_>) {
        let script = format!(
            "kill -USR1 {}; until [ -s /dev/shm/count ]; do sleep 0.1; done; cat /dev/shm/count",
            self.0
        );
        assert_eq!(sandbox.sh(&script), "42");
    }
}

fn ids_of_snapshots(server: &Server) -> Vec<String> {
    server.get("/snapshots")["snapshots"]
        .as_array()
        .unwrap()
        .iter()
        .map(|it| it["id"].as_str().unwrap().into())
        .collect()
}

/// What `seq 1 LAST` prints.
fn numbers(last: usize) -> String {
    (1..=last).map(|number| format!("{number}\n")).collect()
}

/// For texts too long to print: it shows where they part.
#[track_caller]
fn assert_same(found: &str, wanted: &str) {
    let at = found.bytes().zip(wanted.bytes()).take_while(|(a, b)| a == b).count();
    let around = |text: &str| text.chars().skip(at.saturating_sub(40)).take(120).collect::<String>();
    assert_eq!((found.len(), around(found)), (wanted.len(), around(wanted)), "they part at byte {at}");
}
