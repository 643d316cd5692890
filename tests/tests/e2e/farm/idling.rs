//! Waiting, the balloon and parking.

use super::{ASK_MODEL, model_grant, small};
use crate::restart::holdings;
use coppice_tests::{Sandbox, Server, Upstream, status_kib, until};
use rustix::process::Signal;
use serde_json::json;
use std::time::UNIX_EPOCH;

fn server_with(settings: &str) -> Server {
    let mut server = Server::private();
    server.configure_node(&format!("pool_memory = '0B'\nidle_time = '2s'\n{settings}"));
    server.start();
    server
}

#[track_caller]
fn await_activity(sandbox: &Sandbox<'_>, activity: &str) {
    until(&format!("{} to be {activity}", sandbox.id), || sandbox.inspect()["activity"] == activity);
}

fn fill(sandbox: &Sandbox<'_>, mebibytes: usize) -> String {
    sandbox.sh(&format!("head -c {mebibytes}M /dev/urandom | tee /dev/shm/noise | md5sum"))
}

#[test]
fn the_waiters_are_parked_and_wake_unnoticed() {
    let mut server = server_with("memory = '1100MiB'\novercommit = 1.0");
    let (create, path) = (|fields| server.create(fields), "/v1/parked/completions");
    let thinking = create(json!({ "grant": model_grant(&server), "placement": { "wait_seconds": 300 } }));
    let mut reply = thinking.output(&thinking.start("user", &format!("{ASK_MODEL}{path}")), 0);
    reply.wait_for("one ");
    await_activity(&thinking, "waiting");
    let idle = create(json!({}));
    let noise = fill(&idle, 4);
    await_activity(&idle, "waiting");
    assert!(thinking.vm().is_some(), "it was parked with room to spare");

    // Each of these takes a waiter's room, and cannot be parked itself.
    let firm = || create(json!({ "placement": { "memory_request_bytes": 1, "wait_seconds": 300 } }));
    let first = firm();
    let parked = || [&thinking, &idle].into_iter().filter(|it| it.inspect()["activity"] == "parked").count();
    until("one to be parked", || parked() == 1);
    let second = firm();
    until("both to be parked", || parked() == 2);
    assert_eq!((idle.vm(), idle.state()), (None, "running".into()));
    assert_eq!(server.get("/team")["used"]["memory_bytes"], 1 << 30);
    server.cli(&["store", "gc"]).ok();

    Upstream::shared().release(path);
    reply.wait_for("[DONE]");
    assert_eq!(
        (&reply.finish()["exit"]["exit_code"], Upstream::shared().count(&format!("POST {path}"))),
        (&json!(0), 1)
    );
    await_activity(&thinking, "parked");

    let kept = [thinking, idle, first, second].map(Sandbox::keep);
    server.stop(Signal::KILL);
    server.start();
    let [thinking, idle, first, second] = kept.map(|it| server.own(&it));
    assert_eq!(idle.inspect()["activity"], "parked");
    let before = UNIX_EPOCH.elapsed().unwrap().as_secs();
    assert!(idle.sh("date +%s").parse::<u64>().unwrap() + 1 >= before);
    assert_eq!(idle.sh("md5sum < /dev/shm/noise"), noise);
    drop((first, second));
    assert_eq!(idle.fork(1)[0].sh("md5sum < /dev/shm/noise"), noise);
    drop((thinking, idle));
    until("all to be released", || holdings(&server).iter().all(|it| !it.starts_with('"')));
}

#[test]
fn the_balloon_returns_what_the_guest_has_freed() {
    let server = server_with("");
    let sandbox = server.create(json!({}));
    let own_mebibytes = || status_kib(sandbox.vm().unwrap().1, "RssAnon") >> 10;
    let noise = fill(&sandbox, 2);
    sandbox.sh("dd if=/dev/zero of=/dev/shm/spent bs=1M count=160 status=none");
    let (full, snapshot) = (own_mebibytes(), sandbox.snapshot());
    sandbox.sh("rm /dev/shm/spent");
    until("the memory to come back", || own_mebibytes() + 100 < full);
    sandbox.sh("dd if=/dev/zero of=/dev/shm/again bs=1M count=32 status=none");
    let check = "md5sum < /dev/shm/noise; cmp -n 32M /dev/zero /dev/shm/";
    assert_eq!(sandbox.fork(1)[0].sh(&format!("{check}again")), noise);
    sandbox.rewind(&snapshot);
    assert_eq!(sandbox.sh(&format!("{check}spent")), noise);
}

#[test]
fn sandboxes_at_work_take_turns_when_they_outgrow_the_node() {
    let server = server_with("memory = '480MiB'\novercommit = 8.0");
    let sandboxes = [(); 5].map(|()| server.create(small(json!({}))));
    let script = "yes $RANDOM | head -c 70M > /dev/shm/a; sleep 3; wc -c < /dev/shm/a";
    for mut output in sandboxes.each_ref().map(|it| it.output(&it.start("user", script), 0)) {
        assert_eq!(
            (output.finish()["exit"]["exit_code"].take(), output.text()),
            (json!(0), format!("{}\n", 70 << 20))
        );
    }
    assert!(sandboxes.iter().any(|it| it.log().contains("parked while active")), "{}", server.log());
}
