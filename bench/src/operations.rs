//! Each operation through the public API, beside the bare VMM doing the same from flat files in the
//! same run.

use crate::{TRUE, bare::Bare, by_vmm, judge, meter::Meter, run, time};
use coppice_tests::{Sandbox, Server, until};
use serde_json::json;

pub const MEMORY: u64 = 256 << 20;
pub const FORKS: usize = 16;

/// With no pool, and to its first command.
pub fn create(server: &Server, memory_bytes: u64) -> Sandbox<'_> {
    let sandbox = server.create(json!({ "memory_bytes": memory_bytes }));
    run(&sandbox, TRUE);
    sandbox
}

pub fn turn_pool_off(server: &Server, memory_bytes: u64) {
    server.call("PUT /templates/base/pool", json!({ "size": 0, "memory_bytes": memory_bytes })).ok();
}

pub fn measure() {
    let (bare, server) = (Bare::boot(MEMORY), Server::shared());
    turn_pool_off(server, MEMORY);
    let (ours, mut theirs) = (create(server, MEMORY), bare.writer());
    let meter = Meter { server, watched: &ours, rounds: by_vmm(11, 9) };
    meter.print_head("256 MiB guests");

    let creating = meter.compare(
        "Create, to the first command",
        |timed| drop(timed.time(|| create(server, MEMORY))),
        || time(|| bare.restore(&bare.template)),
    );
    let exec = meter.compare("Exec", |timed| timed.time(|| run(&ours, TRUE)), || time(|| theirs.run(TRUE)));

    let (start, mut head) = (ours.snapshot(), bare.copy_of(&bare.template));
    theirs.snapshot_onto(&mut head, true);
    let rewinding = meter.compare(
        "Rewind, to the first command",
        |timed| timed.time(|| (ours.rewind(&start), run(&ours, TRUE)).1),
        || time(|| bare.restore(&head)),
    );
    let forking = Meter { rounds: by_vmm(7, 3), ..meter }.compare(
        "Fork 16, to the last first command",
        |timed| await_stored(&timed.time(|| fork(&ours, FORKS, TRUE))[0]),
        || {
            time(|| {
                theirs.snapshot_onto(&mut head, false);
                in_parallel(FORKS, |_| bare.restore(&head))
            })
        },
    );
    println!();
    for (what, ratio, limit) in [
        ("create", creating, 1.15),
        ("exec", exec, 1.5),
        ("rewind", rewinding, 1.15),
        ("fork", forking, 1.15),
    ] {
        judge(what, ratio, limit);
    }
}

/// Returns once each has run the command.
pub fn fork<'a>(parent: &Sandbox<'a>, count: usize, command: &str) -> Vec<Sandbox<'a>> {
    let forks = parent.fork(count);
    in_parallel(count, |index| run(&forks[index], command));
    forks
}

pub fn await_stored(fork: &Sandbox<'_>) {
    let snapshot = format!("/snapshots/{}", fork.inspect()["snapshot"].as_str().unwrap());
    until("the fork's snapshot", || fork.server.get(&snapshot)["durable"] == true);
}

pub fn in_parallel<T: Send>(count: usize, work: impl Fn(usize) -> T + Sync) -> Vec<T> {
    std::thread::scope(|scope| {
        let work = &work;
        let threads: Vec<_> = (0..count).map(|index| scope.spawn(move || work(index))).collect();
        threads.into_iter().map(|thread| thread.join().unwrap()).collect()
    })
}
