//! Each operation through the public API, beside the bare VMM doing the same from flat files in the
//! same run.

use crate::{
    TRUE,
    bare::{self, Bare},
    judge,
    meter::{Meter, median, pss_mib},
    run, time,
};
use coppice_tests::{Sandbox, Server, until};
use serde_json::json;

pub const MEMORY: u64 = 256 << 20;
const LARGE_MEMORY: u64 = 2 << 30;
pub const CLONES: usize = 8;
/// 8 MiB that neither compress nor repeat, into guest RAM.
const DIRTY: &str = "/bin/dd if=/dev/urandom of=/dev/dirty bs=1M count=8 conv=notrunc status=none";

pub fn measure() {
    let (bare, server, vmm) = (Bare::boot(MEMORY), Server::shared(), coppice_tests::vmm());
    let rounds = if vmm == "qemu" { 11 } else { 5 };
    for memory in [MEMORY, LARGE_MEMORY] {
        server.call("PUT /templates/base/pool", json!({ "size": 0, "memory_bytes": memory })).ok();
    }
    let create = |memory| {
        let sandbox = server.create(json!({ "memory_bytes": memory }));
        run(&sandbox, TRUE);
        sandbox
    };
    let (ours, mut theirs) = (create(MEMORY), bare.restore(&bare.template, 0));
    let meter = Meter { server, watched: &ours, rounds };
    println!("\n{vmm}, {} MiB guests, medians of {rounds}\n", MEMORY >> 20);
    println!(
        "| Operation | Coppice, ms | Bare VMM, ms | Ratio | Host CPU, ms | fsyncs | FUSE requests |\n|---|---|---|---|---|---|---|"
    );

    let create_ratio = meter.compare(
        "Create, to the first command",
        |timed| drop(timed.time(|| create(MEMORY))),
        || time(|| bare.restore(&bare.template, 1)),
    );
    meter.compare("Exec", |timed| timed.time(|| run(&ours, TRUE)), || time(|| theirs.run(TRUE)));

    let (start, mut bare_start) = (ours.snapshot(), bare.copy_of(&bare.template));
    theirs.snapshot_onto(&mut bare_start, true);
    let mut current = Some(bare.restore(&bare_start, 1));
    let rewind_ratio = meter.compare(
        "Rewind, to the first command",
        |timed| {
            timed.time(|| {
                ours.rewind(&start);
                run(&ours, TRUE);
            })
        },
        || {
            current.iter().for_each(bare::Guest::kill);
            time(|| current.replace(bare.restore(&bare_start, 1)))
        },
    );
    drop(current);

    let mut head = bare.copy_of(&bare_start);
    meter.compare(
        "Snapshot, 8 MiB written",
        |timed| {
            run(&ours, DIRTY);
            timed.time(|| ours.snapshot());
        },
        || {
            theirs.run(DIRTY);
            time(|| theirs.snapshot_onto(&mut head, true))
        },
    );
    meter.compare(
        "Fork 8, to the last first command",
        |timed| {
            let forks = timed.time(|| {
                let forks = ours.fork(CLONES);
                in_parallel(|index| run(&forks[index], TRUE));
                forks
            });
            until("the fork's snapshot", || server.get(&format!("/snapshots/{}", forks[0].inspect()["snapshot"].as_str().unwrap()))["durable"] == true);
        },
        || {
            time(|| {
                theirs.snapshot_onto(&mut head, false);
                in_parallel(|index| bare.restore(&head, 1 + index))
            })
        },
    );

    let own_before = meter.own_pss_mib();
    let clones = in_parallel(|_| create(MEMORY));
    let own = clones.iter().map(|clone| pss_mib(clone.vm().unwrap().1)).sum::<f64>()
        + (meter.own_pss_mib() - own_before).max(0.0);
    drop(clones);
    let plain = in_parallel(|index| bare.restore(&bare.template, 1 + index))
        .iter()
        .map(|clone| pss_mib(clone.pid()))
        .sum::<f64>();
    println!(
        "\nMemory per idle clone, of {CLONES}: {:.1} MiB, bare {:.1} MiB, ratio {:.2}",
        own / CLONES as f64,
        plain / CLONES as f64,
        own / plain
    );

    let sized = [MEMORY, LARGE_MEMORY].map(create);
    let snapshot_once = |sandbox: &Sandbox<'_>| {
        run(sandbox, DIRTY);
        time(|| sandbox.snapshot())
    };
    let samples: Vec<_> = (0..rounds).map(|_| sized.each_ref().map(snapshot_once)).collect();
    let [small, large] = [0, 1].map(|size| median(samples.iter().map(|pair| pair[size])));
    println!(
        "Snapshot with 8 MiB written: {small:.0} ms at 256 MiB of RAM, {large:.0} ms at 2 GiB, ratio {:.2}\n",
        large / small
    );

    judge("create", create_ratio, 2.0);
    judge("rewind", rewind_ratio, 2.0);
    judge("snapshot by RAM size", large / small, 1.5);
}

fn in_parallel<T: Send>(work: impl Fn(usize) -> T + Sync) -> Vec<T> {
    std::thread::scope(|scope| {
        let work = &work;
        let threads: Vec<_> = (0..CLONES).map(|index| scope.spawn(move || work(index))).collect();
        threads.into_iter().map(|thread| thread.join().unwrap()).collect()
    })
}
