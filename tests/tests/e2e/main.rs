//! The end-to-end suite: real VMs under a real `coppice up`. All of it runs on QEMU, and `lifecycle`,
//! `restart`, `leaks` and `gate` also on jailed Firecracker.

mod api;
mod cli;
mod exec;
mod files;
mod gate;
mod leaks;
mod lifecycle;
mod restart;

use coppice_tests::{Sandbox, Server};
use serde_json::{Value, json};

fn sandbox() -> Sandbox<'static> {
    Server::shared().create(json!({}))
}

/// The smallest shape, for tests that fill its memory or disk.
fn small() -> Value {
    json!({ "memory_bytes": 192 << 20, "disk_bytes": 768 << 20 })
}

fn sha256(bytes: &[u8]) -> String {
    hex::encode(aws_lc_rs::digest::digest(&aws_lc_rs::digest::SHA256, bytes))
}

/// What `seq 1 LAST` prints.
fn numbers(last: usize) -> String {
    (1..=last).map(|number| format!("{number}\n")).collect()
}
