//! The figures in `docs/performance.md`, which gives the method.
//! Its argument is `agents`, `fleet`, `gate`, `idling`, `operations`, `pools` or `storage`.

mod agents;
mod bare;
mod bare_init;
mod fleet;
mod gate;
mod idling;
mod meter;
mod operations;
mod pools;
mod storage;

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
        Some("operations") => operations::measure(),
        Some("pools") => pools::measure(),
        Some("storage") => storage::measure(),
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

fn run(sandbox: &Sandbox<'_>, command: &str) {
    let argv: Vec<_> = command.split(' ').collect();
    assert_eq!(sandbox.exec(json!({ "argv": argv, "user": "root" })).ok()["exit_code"], 0);
}

/// In milliseconds. What `work` made is dropped after the clock stops.
fn time<T>(work: impl FnOnce() -> T) -> f64 {
    let started = Instant::now();
    let _made = work();
    started.elapsed().as_secs_f64() * 1e3
}
