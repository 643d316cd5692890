//! Taking a snapshot, and starting from one that nothing has opened before.

use crate::{
    TRUE,
    bare::Bare,
    by_vmm, judge,
    meter::{Meter, median},
    operations::{FORKS, await_stored, create, fork, in_parallel, turn_pool_off},
    run, time,
};
use coppice_tests::{Sandbox, Server};
use std::cell::RefCell;

const MEMORY: u64 = 512 << 20;
const LARGE_MEMORY: u64 = 2 << 30;
/// The working set: bytes in guest RAM that neither compress nor repeat.
const FILL: &str = "sh head -c 200M /dev/urandom > /dev/shm/set";
const READ: &str = "/bin/dd if=/dev/shm/set of=/dev/null bs=1M status=none";

/// Changes every page in that much of the working set.
fn dirty(mebibytes: usize) -> String {
    let pages = mebibytes << 8;
    format!(
        "sh python3 -IS -c 'import mmap, os; m = mmap.mmap(os.open(\"/dev/shm/set\", 2), {pages} << 12); \
         m[::4096] = os.urandom({pages}); m[1::4096] = os.urandom({pages})'"
    )
}

/// By its log, in milliseconds.
fn last_stop(sandbox: &Sandbox<'_>) -> f64 {
    sandbox.log().rsplit("stopped for ").next().unwrap().split(' ').next().unwrap().parse().unwrap()
}

pub fn measure() {
    let (bare, server) = (Bare::boot(MEMORY), Server::shared());
    turn_pool_off(server, MEMORY);
    let (ours, mut theirs, mut head) = (create(server, MEMORY), bare.writer(), bare.copy_of(&bare.template));
    run(&ours, FILL);
    theirs.run(FILL);
    ours.snapshot();
    theirs.snapshot_onto(&mut head, true);
    let meter = Meter { server, watched: &ours, rounds: by_vmm(5, 3) };
    meter.print_head("512 MiB guests");

    let mut verdicts = Vec::new();
    for mebibytes in [8, 200] {
        let stops = RefCell::new([Vec::new(), Vec::new()]);
        meter.compare(
            &format!("Snapshot, {mebibytes} MiB written, until it is durable"),
            |timed| {
                run(&ours, &dirty(mebibytes));
                timed.time(|| ours.snapshot());
                stops.borrow_mut()[0].push(last_stop(&ours));
            },
            || {
                theirs.run(&dirty(mebibytes));
                time(|| stops.borrow_mut()[1].push(theirs.snapshot_onto(&mut head, true)))
            },
        );
        let [own, plain] = stops.into_inner().map(|stops| median(stops.into_iter().take(meter.rounds)));
        println!("| The guest is stopped for | {own:.1} | {plain:.1} | {:.2} | | | |", own / plain);
        verdicts.push((format!("stop with {mebibytes} MiB written"), own / plain, 1.2));
    }

    for (what, command) in [("the first command", TRUE), ("having read the 200 MiB", READ)] {
        let name = format!("Rewind to an unopened snapshot, to {what}");
        let ratio = meter.compare(
            &name,
            |timed| {
                run(&ours, &dirty(8));
                let snapshot = ours.snapshot();
                timed.time(|| (ours.rewind(&snapshot), run(&ours, command)));
            },
            || {
                theirs.run(&dirty(8));
                theirs.snapshot_onto(&mut head, true);
                time(|| bare.restore_to(&head, command))
            },
        );
        verdicts.push((name, ratio, 1.15));
    }
    for (count, what, command) in [(FORKS, "the last first command", TRUE), (2, "both having read it", READ)]
    {
        let name = format!("Fork {count} with 200 MiB written, to {what}");
        let ratio = Meter { rounds: 3, ..meter }.compare(
            &name,
            |timed| {
                run(&ours, &dirty(200));
                await_stored(&timed.time(|| fork(&ours, count, command))[0]);
            },
            || {
                theirs.run(&dirty(200));
                time(|| {
                    theirs.snapshot_onto(&mut head, false);
                    in_parallel(count, |_| bare.restore_to(&head, command))
                })
            },
        );
        verdicts.push((name, ratio, 1.15));
    }
    println!();
    verdicts.iter().for_each(|(what, ratio, limit)| judge(what, *ratio, *limit));
    compare_sizes(server, meter.rounds);
}

fn compare_sizes(server: &Server, rounds: usize) {
    turn_pool_off(server, LARGE_MEMORY);
    let sized = [MEMORY, LARGE_MEMORY].map(|memory| create(server, memory));
    let snapshot_once = |sandbox: &Sandbox<'_>| {
        run(sandbox, "/bin/dd if=/dev/urandom of=/dev/shm/set bs=1M count=8 conv=notrunc status=none");
        time(|| sandbox.snapshot())
    };
    let samples: Vec<_> = (0..rounds).map(|_| sized.each_ref().map(snapshot_once)).collect();
    let [small, large] = [0, 1].map(|size| median(samples.iter().map(|pair| pair[size])));
    println!("Snapshot with 8 MiB written: {small:.0} ms at 512 MiB of RAM, {large:.0} ms at 2 GiB");
    judge("snapshot by RAM size", large / small, 1.5);
}
