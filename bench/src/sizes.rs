//! What ten times the usual size costs, and how soon what is past a limit is refused.

use crate::{
    judge,
    meter::median,
    operations::{MEMORY, create},
    run, time,
};
use coppice_tests::{Sandbox, Server, limits, pattern, status_kib};
use serde_json::json;
use std::fs;

const ROUNDS: usize = 3;
/// Growth below this is the allocator's own coming and going.
const NOISE_MIB: f64 = 2.0;

/// Its milliseconds, and by how many MiB the server's peak rose over what it held before.
fn cost(server: &Server, work: impl FnOnce()) -> [f64; 2] {
    let peak = || status_kib(server.pid(), "VmHWM") as f64 / 1024.0;
    fs::write(format!("/proc/{}/clear_refs", server.pid()), "5").unwrap();
    let before = peak();
    [time(work), peak() - before]
}

/// Returns the two ratios.
fn compare(what: &str, usual: usize, once: impl Fn(usize) -> [f64; 2]) -> [f64; 2] {
    let [small, large] = [usual, 10 * usual].map(|size| {
        let samples: Vec<_> = (0..ROUNDS).map(|_| once(size)).collect();
        [median(samples.iter().map(|it| it[0])), samples.iter().map(|it| it[1]).fold(0.0, f64::max)]
    });
    println!("| {what} | {usual} | {:.1} | {:.1} | {:.1} | {:.1} |", small[0], large[0], small[1], large[1]);
    [large[0] / small[0], large[1] / small[1].max(NOISE_MIB)]
}

fn remove_others(sandbox: &Sandbox<'_>) {
    let listed = sandbox.server.get("/sandboxes");
    listed["sandboxes"]
        .as_array()
        .unwrap()
        .iter()
        .filter(|it| it["id"] != sandbox.id)
        .for_each(|it| drop(sandbox.server.own(it)));
}

pub fn measure() {
    let mut server = Server::private();
    server.start();
    let (server, sandbox) = (&server, &create(&server, MEMORY));
    (0..1000).for_each(|_| drop(server.call("DELETE /secrets/none", json!({}))));
    println!(
        "\n| Size | Usual | ms | At ten times, ms | The server's growth, MiB | At ten times, MiB |\n|---|---|---|---|---|---|"
    );
    let mut ratios = Vec::new();
    for (limit, usual) in limits::sized().iter().filter_map(|it| Some((it, it.usual?))) {
        ratios.push(compare(limit.what, usual, |size| {
            let send = limit.request(sandbox, size);
            (cost(server, || drop(send().ok())), remove_others(sandbox)).0
        }));
    }
    let get =
        |route: &str| cost(server, || assert_eq!(server.send(&sandbox.route(route), &[], "").status, 200));
    let files = |count: usize| {
        run(sandbox, &format!("sh rm -rf /many; mkdir /many; cd /many; seq {count} | xargs touch"))
    };
    ratios.extend([
        compare("Bytes of output", 1 << 20, |size| {
            cost(server, || run(sandbox, &format!("sh yes | head -c {size}")))
        }),
        compare("Bytes of an upload", 4 << 20, |size| {
            let bytes = pattern(size);
            cost(server, || sandbox.put("/tmp/file", bytes))
        }),
        compare("Entries of a listing", 1000, |count| (files(count), get("GET /directory?path=/many")).1),
        compare("Files of an archive", 1000, |count| (files(count), get("GET /archive?path=/many")).1),
    ]);
    for (column, what) in ["time", "memory"].into_iter().enumerate() {
        judge(
            &format!("The worst {what} at ten times the size"),
            ratios.iter().map(|it| it[column]).fold(0.0, f64::max),
            10.0,
        );
    }

    let refuse = |limit: &limits::Sized| {
        let send = limit.request(sandbox, limit.past);
        (time(|| assert!((400..500).contains(&send().status))), limit.what)
    };
    let mut refusals: Vec<_> = limits::sized().iter().map(refuse).collect();
    refusals.sort_by(|a, b| b.0.total_cmp(&a.0));
    println!(
        "{} refusals: a median of {:.1} ms, and at worst {:.0?}",
        refusals.len(),
        refusals[refusals.len() / 2].0,
        &refusals[..2]
    );
}
