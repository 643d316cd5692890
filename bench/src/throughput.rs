//! Files and downloads beside the raw channel, and the guest's disk beside a plain file.

use crate::{
    bare::Bare,
    by_vmm, judge_least,
    meter::median,
    operations::{MEMORY, turn_pool_off},
    run, time,
};
use coppice_tests::{Server, pattern};
use serde_json::json;
use std::cell::RefCell;

const ROUNDS: usize = 5;
const RANDOM: &str = "sh python3 -IS -c 'import mmap, os; f, b = os.open(\"/noise\", 2 | os.O_DIRECT), [mmap.mmap(-1, 4096)]; b[0].write(os.urandom(4096)); \
                      n = os.fstat(f).st_size >> 12; [os.CALL(f, b, i * 7919 % n << 12) for i in range(COUNT)]'";

/// The medians of each, in milliseconds, taken in turn.
fn in_turn<const N: usize>(mut sides: [&mut dyn FnMut() -> f64; N]) -> [f64; N] {
    let samples: Vec<_> = (0..ROUNDS).map(|_| sides.each_mut().map(|side| side())).collect();
    std::array::from_fn(|side| median(samples.iter().map(|round| round[side])))
}

pub fn measure() {
    let (bare, mut server, mebibytes) = (Bare::boot(MEMORY), Server::private(), by_vmm(32, 16));
    server.configure_gate("bytes_per_second = 100_000_000_000");
    server.start();
    turn_pool_off(&server, MEMORY);
    let grant = json!({ "allow": [{ "host": "api.test" }] });
    let (ours, theirs) =
        (server.create(json!({ "memory_bytes": MEMORY, "grant": grant })), RefCell::new(bare.writer()));
    let bytes = bytes::Bytes::from(pattern(mebibytes << 20));
    let on_both = |script: &str| (run(&ours, script), theirs.borrow_mut().run(script));

    println!("\n{}, {mebibytes} MiB, medians of {ROUNDS}\n", coppice_tests::vmm());
    println!(
        "| MB/s | Coppice | Raw channel | Ratio | Raw channel and the same file | Ratio |\n|---|---|---|---|---|---|"
    );
    let mut verdicts = Vec::new();
    let mut row = |name: &'static str, times: &[f64]| {
        let rate = |milliseconds: f64| bytes.len() as f64 / milliseconds / 1e3;
        let others =
            times[1..].iter().map(|other| format!(" {:.0} | {:.2} |", rate(*other), other / times[0]));
        println!("| {name} | {:.0} |{}", rate(times[0]), others.collect::<String>());
        verdicts.push((name, times[1] / times[0], 0.7));
    };
    let put = |path| time(|| theirs.borrow_mut().put(path, &bytes));
    let upload = &mut || {
        on_both("sh rm -f /tmp/file; sync");
        time(|| server.send(&ours.route("PUT /files?path=/tmp/file&user=root"), &[], bytes.clone()).ok())
    };
    row("File copy in", &in_turn([upload, &mut || put("-"), &mut || put("/tmp/file")]));
    on_both("/bin/sync");
    let get = |path| time(|| theirs.borrow_mut().get(path, bytes.len()));
    let download = &mut || {
        time(|| {
            assert_eq!(server.send(&ours.route("GET /files?path=/tmp/file"), &[], "").body.len(), bytes.len())
        })
    };
    row("File copy out", &in_turn([download, &mut || get("-"), &mut || get("/tmp/file")]));
    let fetch = &mut || {
        let script = format!(
            "curl -sf -o /dev/null -w '%{{size_download}} %{{time_starttransfer}} %{{time_total}}' http://api.test/bulk/{mebibytes}"
        );
        let printed: Vec<f64> = ours.sh(&script).split(' ').map(|it| it.parse().unwrap()).collect();
        assert_eq!(printed[0], bytes.len() as f64);
        (printed[2] - printed[1]) * 1e3
    };
    row("A download through the gate", &in_turn([fetch, &mut || put("-")]));

    println!(
        "\n| Guest disk | Coppice, ms | A plain file, ms | Speed ratio | FUSE requests |\n|---|---|---|---|---|"
    );
    let noise = format!("sh head -c {}M /dev/urandom > /noise; sync", 2 * mebibytes);
    on_both("sh rm /tmp/file; tar -cf /tree.tar -C /usr/lib python3.11");
    on_both(&noise);
    let random = |call| RANDOM.replace("CALL", call).replace("COUNT", by_vmm("4000", "500"));
    let read = "/bin/dd if=/noise of=/dev/null iflag=direct bs=1M status=none";
    let write =
        format!("/bin/dd if=/dev/zero of=/new oflag=direct bs=1M count={} status=none", 2 * mebibytes);
    for (name, command) in [
        ("Sequential read", read),
        ("Sequential write", &write),
        ("4 KiB random reads", &random("preadv")),
        ("4 KiB random writes", &random("pwritev")),
        ("Unpacking a source tree", "sh mkdir /new; tar -xf /tree.tar -C /new; sync"),
        ("Sequential read, from the store", read),
        ("4 KiB random reads, from the store", &random("preadv")),
    ] {
        if name == "Sequential read, from the store" {
            // The random writes have left pages that repeat.
            on_both(&noise);
            ours.snapshot();
        }
        let mut requests = Vec::new();
        let [own, plain] = in_turn([
            &mut || {
                run(&ours, "sh rm -rf /new; sync");
                let (before, milliseconds) = (server.fuse_requests(), time(|| run(&ours, command)));
                requests.push(server.fuse_requests() - before);
                milliseconds
            },
            &mut || {
                theirs.borrow_mut().run("sh rm -rf /new; sync");
                time(|| theirs.borrow_mut().run(command))
            },
        ]);
        println!("| {name} | {own:.0} | {plain:.0} | {:.2} | {} |", plain / own, median(requests));
        verdicts.push((name, plain / own, 0.8));
    }
    println!();
    verdicts.iter().for_each(|(what, ratio, least)| judge_least(what, *ratio, *least));
}
