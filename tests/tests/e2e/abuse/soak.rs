//! Clients at work while the server, the pager and VMMs are killed, and what is left afterwards.

use super::{memory_mib, model::Client};
use crate::{ids_of_snapshots, restart::holdings, small};
use coppice_tests::{Dice, Server, Upstream, descriptors, kill_if_alive, processes_in};
use rustix::process::Signal;
use serde_json::json;
use std::{
    collections::{BTreeMap, HashSet},
    sync::atomic::{AtomicUsize, Ordering::SeqCst},
    thread::{self, sleep},
    time::{Duration, Instant},
};

/// For what fills with use and has a fixed size: the server's SQLite caches or the pager's recent chunks,
/// and the free ends of two heaps a CPU.
fn allowance_mib() -> usize {
    32 + 8 * thread::available_parallelism().unwrap().get()
}

/// Waits out the ten seconds within which a process returns what it has freed.
fn resting_memory(server: &Server) -> [usize; 2] {
    sleep(Duration::from_secs(12));
    memory_mib(server)
}

/// Its processes, mounts and folders, and the descriptors of the server and of the pager.
fn counts(server: &Server) -> [usize; 3] {
    [holdings(server).len(), descriptors(server.pid()), descriptors(server.pager())]
}

/// Removes all that the clients made, and returns the counts once the pool and the spares are full again.
fn clear(server: &Server) -> [usize; 3] {
    let listed = server.get("/sandboxes");
    listed["sandboxes"].as_array().unwrap().iter().for_each(|it| drop(server.own(it)));
    for snapshot in ids_of_snapshots(server) {
        server.call(&format!("DELETE /snapshots/{snapshot}"), json!({}));
    }
    server.call("POST /store/gc", json!({})).ok();
    coppice_tests::eventually("things to settle", || {
        let (first, is_warm) = (counts(server), server.get("/pools")["pools"][0]["warm"] == 1);
        sleep(Duration::from_secs(2));
        (is_warm && counts(server) == first).then_some(first)
    })
}

/// A rewind takes a spare VMM and leaves one.
fn warm_up(server: &Server) {
    let sandbox = server.create(small());
    let snapshot = sandbox.snapshot();
    (0..3).for_each(|_| drop(sandbox.rewind(&snapshot)));
}

/// Each client makes at least `steps` calls, and goes on until the time is up. `meanwhile` is called until then.
fn work(
    clients: &mut [Client<'_>],
    (steps, time): (usize, Duration),
    may_fail: bool,
    mut meanwhile: impl FnMut(),
) {
    let end = Instant::now() + time;
    thread::scope(|scope| {
        let start = |client: &'_ mut Client<'_>| {
            for _ in (0..).take_while(|step| *step < steps || Instant::now() < end) {
                assert!(client.step() || may_fail, "{}", client.last_failure);
            }
        };
        let threads: Vec<_> = clients.iter_mut().map(|client| scope.spawn(move || start(client))).collect();
        while !threads.iter().all(|it| it.is_finished()) {
            meanwhile();
        }
    });
    clients.iter_mut().for_each(Client::mend);
}

#[test]
fn random_work_with_kills_matches_a_model_and_leaves_nothing_behind() {
    let time =
        Duration::from_secs(std::env::var("COPPICE_TEST_SOAK_SECONDS").map_or(0, |it| it.parse().unwrap()));
    let (mut server, mut dice, blows) = (Server::private(), Dice::new(50), AtomicUsize::new(0));
    server.configure_node("starts = 2");
    server.start();
    let mut pool = small();
    pool["size"] = 1.into();
    server.call("PUT /templates/base/pool", pool).ok();
    warm_up(&server);
    let (baseline, memory) = (clear(&server), resting_memory(&server));

    let (mut clients, mut kills) = ([1, 2].map(|number| Client::new(&server, number, &blows)), 0_usize);
    work(&mut clients, (30, time * 2 / 3), true, || {
        sleep(Duration::from_millis(dice.below(if time.is_zero() { 6000 } else { 12_000 }) as u64));
        // In turn, so that a short run has each.
        kills += 1;
        let is_pager = |(_, line): &(u32, String)| line.contains(" pager ");
        let victims: Vec<_> =
            processes_in(&server.data).into_iter().filter(|it| is_pager(it) == (kills % 4 == 3)).collect();
        match kills % 4 {
            0 => drop(server.call("POST /store/gc", json!({}))),
            1 => {
                server.stop(Signal::KILL);
                server.start();
            }
            _ if victims.is_empty() => {}
            _ => {
                blows.fetch_add(1, SeqCst);
                kill_if_alive(victims[dice.below(victims.len())].0);
                blows.fetch_add(1, SeqCst);
            }
        }
    });
    // A restart would hide a leak, so the last third has no kills, and no call may fail.
    work(&mut clients, (15, time / 3), false, || {
        sleep(Duration::from_secs(3));
        server.call("POST /store/gc", json!({})).ok();
    });
    assert_eq!(server.call("POST /store/verify", json!({})).ok()["problems"], json!([]));

    warm_up(&server);
    let (after, grown) = (clear(&server), resting_memory(&server));
    let mut tally =
        BTreeMap::from([("server kills", kills.div_ceil(4)), ("other kills", blows.load(SeqCst) / 2)]);
    clients
        .iter()
        .flat_map(|it| &it.tally)
        .for_each(|(what, count)| *tally.entry(what).or_default() += count);
    println!(
        "{tally:?}\nholdings and descriptors: {baseline:?}, then {after:?}\nMiB of memory: {memory:?}, then {grown:?}"
    );
    assert!(tally["losses"] > 0 && tally["rewinds"] > 0);
    assert_eq!(after, baseline);
    assert!(grown.iter().zip(memory).all(|(now, then)| *now <= then + allowance_mib()));
    assert_eq!(server.get("/store")["stored_bytes"], 0);

    let allowed = server.records("kind=http&verdict=allow");
    let allowed: HashSet<_> =
        allowed.iter().map(|it| format!("POST {}", it["path"].as_str().unwrap())).collect();
    let sent = Upstream::shared().requests("POST /echo/soak-");
    assert!(!sent.is_empty() && sent.iter().all(|request| allowed.contains(request)));
    server.cli(&["audit", "verify"]).ok();
}
