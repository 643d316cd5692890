//! The figures in `docs/performance.md`, which gives the method.
//! Its argument is the name of one of its modules.

mod agents;
mod bare;
mod bare_init;
mod fleet;
mod gate;
mod idling;
mod memory;
mod meter;
mod neighbours;
mod operations;
mod pools;
mod sizes;
mod snapshots;
mod storage;
mod throughput;

use coppice_tests::Sandbox;
use serde_json::json;
use std::time::Instant;

const TRUE: &str = "/bin/true";

fn main() {
    if bare_init::is_pid_1_of_a_guest() {
        return bare_init::run();
    }
    match std::env::args().nth(1).as_deref() {
        Some("agents") => agents::measure(),
        Some("fleet") => fleet::measure(),
        Some("gate") => gate::measure(),
        Some("fed-gate") => gate::fed::serve(),
        Some("idling") => idling::measure(),
        Some("memory") => memory::measure(),
        Some("neighbours") => neighbours::measure(),
        Some("operations") => operations::measure(),
        Some("pools") => pools::measure(),
        Some("sizes") => sizes::measure(),
        Some("snapshots") => snapshots::measure(),
        Some("storage") => storage::measure(),
        Some("throughput") => throughput::measure(),
        _ => panic!("run this through `make bench`"),
    }
}

fn judge(target: &str, ratio: f64, limit: f64) {
    println!(
        "{target}: {ratio:.3}x against at most {limit}x, {}",
        if ratio <= limit { "met" } else { "MISSED" }
    );
}

fn judge_least(target: &str, ratio: f64, least: f64) {
    println!(
        "{target}: {ratio:.3}x against at least {least}x, {}",
        if ratio >= least { "met" } else { "MISSED" }
    );
}

/// Firecracker in the emulated host is slow, and gets the second.
fn by_vmm<T>(usual: T, emulated_twice: T) -> T {
    let is_native =
        coppice_tests::vmm() == "qemu" || std::env::var("COPPICE_TEST_KVM").as_deref() == Ok("host");
    if is_native { usual } else { emulated_twice }
}

/// It takes what the bare guest takes.
fn run(sandbox: &Sandbox<'_>, command: &str) {
    let argv = command
        .strip_prefix("sh ")
        .map_or_else(|| command.split(' ').collect(), |it| vec!["/bin/sh", "-ec", it]);
    let result = sandbox.exec(json!({ "argv": argv, "user": "root" })).ok();
    assert_eq!(result["exit_code"], 0, "{command}: {}", result["stderr"]);
}

/// In milliseconds. What `work` made is dropped after the clock stops.
fn time<T>(work: impl FnOnce() -> T) -> f64 {
    let started = Instant::now();
    let _made = work();
    started.elapsed().as_secs_f64() * 1e3
}
