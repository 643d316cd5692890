//! Far more waiting sandboxes than a node has memory for.

use crate::{
    TRUE, judge, judge_least,
    meter::{median, pss_mib},
    run, time,
};
use coppice_tests::{Server, processes_in};
use serde_json::json;
use std::{fs, thread, time::Duration};

const BUDGET_MIB: usize = 1024;
const MEMORY_MIB: usize = 256;
const NOISE_MIB: usize = 77;
const SANDBOXES: usize = 10 * BUDGET_MIB / MEMORY_MIB;
const AT_ONCE: usize = 2;

/// Files in memory that no process maps, as captures are, are in no PSS.
fn shared_mib() -> f64 {
    let text = fs::read_to_string("/proc/meminfo").unwrap();
    text.split("Shmem:").nth(1).unwrap().split_whitespace().next().unwrap().parse::<f64>().unwrap() / 1024.0
}

fn in_turns<T: Send>(work: impl Fn(usize) -> T + Sync) -> Vec<T> {
    let (work, each) = (&work, SANDBOXES / AT_ONCE);
    thread::scope(|scope| {
        let lanes = Vec::from_iter(
            (0..AT_ONCE)
                .map(|lane| scope.spawn(move || Vec::from_iter((lane * each..(lane + 1) * each).map(work)))),
        );
        lanes.into_iter().flat_map(|lane| lane.join().unwrap()).collect()
    })
}

pub fn measure() {
    let mut server = Server::private();
    server.configure_node(&format!("pool_memory = '0B'\nmemory = '{BUDGET_MIB}MiB'"));
    server.start();
    let request = json!({ "memory_bytes": MEMORY_MIB << 20, "placement": { "wait_seconds": 600 } });
    drop(server.create(request.clone()));
    let (server, shared_before) = (&server, shared_mib());
    let work = || {
        let filled = in_turns(|_| {
            let sandbox = server.create(request.clone());
            (sandbox.sh(&format!("head -c {NOISE_MIB}M /dev/urandom | tee /dev/shm/noise | md5sum")), sandbox)
        });
        let activity = |at: usize| filled[at].1.inspect()["activity"].take();
        coppice_tests::until("all to wait", || (0..SANDBOXES).all(|at| activity(at) != "active"));
        let parked = (0..SANDBOXES).filter(|at| activity(*at) == "parked").count();
        let woken = in_turns(|at| {
            let ((hash, sandbox), was_parked) = (&filled[at], activity(at) == "parked");
            (was_parked.then(|| time(|| run(sandbox, TRUE))), sandbox.sh("md5sum < /dev/shm/noise") == *hash)
        });
        (parked, woken)
    };
    let (peak, (parked, woken)) = thread::scope(|scope| {
        let (working, mut peak) = (scope.spawn(work), 0.0_f64);
        while !working.is_finished() {
            let pids = processes_in(&server.data).into_iter().map(|it| it.0).chain([server.pid()]);
            peak = peak.max(pids.map(pss_mib).sum::<f64>() + (shared_mib() - shared_before).max(0.0));
            thread::sleep(Duration::from_millis(100));
        }
        (peak, working.join().unwrap())
    });
    let (intact, budget) = (woken.iter().filter(|it| it.1).count(), BUDGET_MIB as f64);
    println!(
        "\n{SANDBOXES} sandboxes of {MEMORY_MIB} MiB, each with {NOISE_MIB} MiB of noise, on a node of {BUDGET_MIB} MiB"
    );
    println!("{parked} were parked once all were waiting. The node peaked at {peak:.0} MiB");
    println!(
        "A parked one's first command took {:.0} ms, as a median",
        median(woken.iter().filter_map(|it| it.0))
    );
    judge_least("configured RAM over the budget", (SANDBOXES * MEMORY_MIB) as f64 / budget, 10.0);
    judge_least("random bytes over the budget", (intact * NOISE_MIB) as f64 / budget, 3.0);
    judge("the node's peak over the budget", peak / budget, 1.0);
    judge_least("sandboxes that woke intact, of all", intact as f64 / SANDBOXES as f64, 1.0);
}
