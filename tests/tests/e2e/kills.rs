//! `kill -9` at seeded points of snapshots, uploads and collections.

use crate::{ids_of_snapshots, small};
use coppice_store::objects::Objects;
use coppice_tests::{Dice, Fate, RUNTIME, Server, await_exit, kill_if_alive};
use rustix::process::Signal;
use serde_json::json;
use std::{
    collections::BTreeMap,
    sync::{Arc, OnceLock},
    thread,
    time::Duration,
};

/// Each rewrites a part of what is there, so that older layers turn sparse.
const WRITE: &str = "for file in data /dev/shm/data /volume/data; do
    dd if=/dev/urandom of=$file bs=256K seek=$((RANDOM % 4)) count=2 conv=notrunc status=none; done";
/// The point lay past the end of the work. Such a round is checked too, and does not count.
const AFTER: &str = "after the answer";
const READ: &str = "cat data /dev/shm/data /volume/data | md5sum";

#[test]
fn no_acknowledged_snapshot_is_lost_wherever_the_pager_or_the_server_is_killed() {
    let points: usize = std::env::var("COPPICE_TEST_KILLS").map_or(12, |count| count.parse().unwrap());
    let ((mut server, bucket), mut dice) = (Server::on_s3(""), Dice::new(40));
    server.start();
    server.cli(&["volume", "create", "data", "--size", "64m"]).ok();
    let mut request = small();
    request["volumes"] = json!([{ "volume": "data", "path": "/volume" }]);
    let sandbox = server.create(request).keep();
    let (id, mut acknowledged, mut hit) =
        (sandbox["id"].as_str().unwrap(), Vec::new(), BTreeMap::<String, usize>::new());

    while hit.iter().filter(|(place, _)| *place != AFTER).map(|(_, count)| count).sum::<usize>() < points {
        let handle = server.own(&sandbox);
        acknowledged.push((handle.sh(&format!("{WRITE}; {READ}")), handle.snapshot()));
        let content = handle.sh(&format!("{WRITE}; {READ}"));
        handle.keep();
        while acknowledged.len() > 3 {
            acknowledged.remove(dice.below(acknowledged.len()));
        }
        for unwanted in
            ids_of_snapshots(&server).iter().filter(|id| acknowledged.iter().all(|(_, kept)| kept != *id))
        {
            server.call(&format!("DELETE /snapshots/{unwanted}"), json!({}));
        }

        // The point is a moment, or a change to the store either before or after MinIO makes it.
        let victims = [vec![server.pager()], vec![server.pid()], vec![server.pager(), server.pid()]]
            [dice.below(3)]
        .clone();
        let (killed, own_victims) = (Arc::new(OnceLock::new()), victims.clone());
        let kill = {
            let killed = killed.clone();
            move |place: String| {
                if killed.set(place).is_ok() {
                    own_victims.iter().for_each(|pid| kill_if_alive(*pid));
                }
            }
        };
        let (snapshots, collects) =
            [(true, false), (false, true), (false, true), (true, true)][dice.below(4)];
        let moment = (dice.below(4) == 0).then(|| Duration::from_millis(dice.below(80) as u64));
        let (mut changes, judge_kill) = (dice.below(if collects { 16 } else { 8 }), kill.clone());
        bucket.judge(move |exchange| {
            if exchange.method == "GET" || moment.is_some() {
                return Fate::Pass;
            }
            changes = changes.wrapping_sub(1);
            if changes != usize::MAX {
                return Fate::Pass;
            }
            judge_kill(format!("{} {}", exchange.method, exchange.object.split('/').nth(1).unwrap()));
            Fate::Drop
        });
        let answer = thread::scope(|scope| {
            let taking = snapshots.then(|| {
                scope.spawn(|| server.try_call(&format!("POST /sandboxes/{id}/snapshots"), json!({})))
            });
            let collecting = collects.then(|| scope.spawn(|| server.try_call("POST /store/gc", json!({}))));
            if let Some(moment) = moment {
                thread::sleep(moment);
                let is_busy = taking.iter().chain(&collecting).any(|call| !call.is_finished());
                kill(if is_busy { "a moment" } else { AFTER }.into());
            }
            taking.and_then(|taking| taking.join().unwrap()).filter(|reply| reply.status == 200)
        });
        kill(AFTER.into());
        *hit.entry(killed.get().unwrap().clone()).or_default() += 1;
        acknowledged.extend(answer.map(|reply| (content, reply.ok()["id"].as_str().unwrap().to_owned())));
        bucket.judge(|_| Fate::Pass);
        bucket.take_log();

        for pid in victims {
            if pid == server.pid() {
                server.stop(Signal::KILL);
                server.start();
            } else {
                await_exit(pid);
            }
        }
        assert_eq!(
            server.call("POST /store/verify", json!({})).ok()["problems"],
            json!([]),
            "after {killed:?}"
        );
        let handle = server.own(&sandbox);
        for (_, snapshot) in &acknowledged {
            assert_eq!(server.get(&format!("/snapshots/{snapshot}"))["durable"], true);
        }
        // The newest is the one at risk from a snapshot, and any other from a collection.
        let (content, snapshot) =
            &acknowledged[if snapshots { acknowledged.len() - 1 } else { dice.below(acknowledged.len()) }];
        handle.rewind(snapshot);
        assert_eq!(handle.sh(READ), *content, "after {killed:?}");
        handle.keep();
    }
    println!("killed at: {hit:?}");

    server.lose_node();
    server.start();
    let handle = server.own(&sandbox);
    for (content, snapshot) in &acknowledged {
        handle.rewind(snapshot);
        assert_eq!(handle.sh(READ), *content);
    }
    // Nor has any kill left something that cannot be collected.
    drop(handle);
    server.cli(&["volume", "rm", "data"]).ok();
    ids_of_snapshots(&server)
        .iter()
        .for_each(|snapshot| drop(server.cli(&["snapshots", "rm", snapshot]).ok()));
    server.cli(&["store", "gc"]).ok();
    assert_eq!(RUNTIME.block_on(bucket.objects.list("team")).unwrap(), []);
}
