//! Creates from a warm pool beside the bare VMM's restore, and a burst of creates.

use crate::{
    TRUE,
    bare::Bare,
    by_vmm, judge,
    meter::{await_quiet, median},
    operations::MEMORY,
    run, time,
};
use coppice_tests::{Server, descriptors, processes_in, until};
use serde_json::json;
use std::{
    fs,
    thread::{self, sleep},
    time::{Duration, Instant},
};

const BURST: usize = 128;
const SETTLE: Duration = Duration::from_millis(500);

fn set_pool(server: &Server, size: usize) {
    server.call("PUT /templates/base/pool", json!({ "size": size, "memory_bytes": MEMORY })).ok();
    until("the pool", || server.get("/pools")["pools"][0]["warm"] == size);
    sleep(SETTLE);
    await_quiet();
}

/// Its processes, the node's folders and the server's descriptors, but for those of the database.
fn holdings(server: &Server) -> [usize; 4] {
    let count = |folder: &str| fs::read_dir(server.data.join(folder)).unwrap().count();
    [processes_in(&server.data).len(), count("node/vms"), count("node/sandboxes"), descriptors(server.pid())]
}

pub fn measure() {
    let (bare, server, vmm) = (Bare::boot(MEMORY), Server::shared(), coppice_tests::vmm());
    let (rounds, request) = (by_vmm(21, 9), json!({ "memory_bytes": MEMORY }));
    let sample = |_| {
        set_pool(server, 1);
        let started = Instant::now();
        let sandbox = server.create(request.clone());
        let created = started.elapsed().as_secs_f64() * 1e3;
        let whole = created + time(|| run(&sandbox, TRUE));
        assert!(sandbox.log().contains("out of the warm pool"));
        drop(sandbox);
        // The bare VMM must not share the machine with the refill.
        set_pool(server, 1);
        [created, whole, time(|| bare.restore(&bare.template))]
    };
    let samples: Vec<_> = (0..rounds).map(sample).collect();
    let [created, whole, plain] = [0, 1, 2].map(|column| median(samples.iter().map(|it| it[column])));
    println!("\n{vmm}, {} MiB guests, medians of {rounds}", MEMORY >> 20);
    println!(
        "From a warm pool: {created:.1} ms to create, {whole:.1} ms to the first command; the bare VMM {plain:.1} ms"
    );
    judge("create from a warm pool", whole / plain, 0.1);
    // The emulated host has too little memory for the burst.
    if vmm == "qemu" {
        set_pool(server, 0);
        burst(server);
    }
}

fn burst(server: &Server) {
    let create = || server.create(json!({ "memory_bytes": MEMORY }));
    let running = create();
    // Enough for every spare VMM that the node will keep.
    (0..16).for_each(|_| drop(create()));
    let idle = median((0..21).map(|_| time(|| run(&running, TRUE))));
    sleep(SETTLE * 4);
    let (before, started, mut during) = (holdings(server), Instant::now(), Vec::new());
    let sandboxes: Vec<_> = thread::scope(|scope| {
        let creates: Vec<_> = (0..BURST).map(|_| scope.spawn(create)).collect();
        while creates.iter().any(|create| !create.is_finished()) {
            during.push(time(|| run(&running, TRUE)));
            sleep(SETTLE);
        }
        creates.into_iter().filter_map(|create| create.join().ok()).collect()
    });
    let (seconds, worst) = (started.elapsed().as_secs_f64(), during.iter().copied().fold(0.0, f64::max));
    sandboxes.iter().for_each(|sandbox| run(sandbox, TRUE));
    let failures = BURST - sandboxes.len();
    drop(sandboxes);
    sleep(SETTLE * 10);
    let after = holdings(server);
    println!(
        "A burst of {BURST} creates: {seconds:.1} s, {failures} failed. Processes, VMs, sandboxes and descriptors: {before:?}, then {after:?}"
    );
    println!(
        "A running sandbox's exec: {idle:.0} ms when idle; in the burst {:.0} ms, at worst {worst:.0} ms",
        median(during)
    );
    println!(
        "burst with no failure and no leak: {}",
        if failures == 0 && before == after { "met" } else { "MISSED" }
    );
}
