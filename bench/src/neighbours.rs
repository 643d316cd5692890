//! A sandbox's exec beside a hostile guest, against the same beside one that is merely busy.

use crate::{TRUE, judge, meter::median, operations::MEMORY, run, time};
use coppice_tests::{HOSTILE, Server};
use serde_json::json;
use std::{thread, time::Duration};

const SAMPLES: usize = 41;

pub fn measure() {
    let mut server = Server::private();
    server.start();
    let neighbour = server.create(json!({ "memory_bytes": MEMORY }));
    let beside = |script: &str| {
        coppice_tests::beside_hostile(&server, script, |_| {
            thread::sleep(Duration::from_secs(3));
            let sample = |_| (time(|| run(&neighbour, TRUE)), thread::sleep(Duration::from_millis(100))).0;
            let mut samples: Vec<_> = (0..SAMPLES).map(sample).collect();
            samples.sort_by(f64::total_cmp);
            [median(samples.clone()), samples[SAMPLES * 9 / 10]]
        })
    };
    println!(
        "\n{}, {SAMPLES} execs\n\n| Beside | Median, ms | 90th percentile, ms |\n|---|---|---|",
        coppice_tests::vmm()
    );
    let all = [("A busy loop", "while :; do :; done")].into_iter().chain(HOSTILE).map(|(name, script)| {
        let [middle, late] = beside(script);
        println!("| {name} | {middle:.1} | {late:.1} |");
        (name, middle)
    });
    let all: Vec<_> = all.collect();
    all[1..].iter().for_each(|(name, latency)| judge(name, latency / all[0].1, 3.0));
}
