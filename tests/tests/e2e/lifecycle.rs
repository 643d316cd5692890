//! Snapshot, fork, rewind, pause and expiry, and guests that break.

use crate::{numbers, sandbox, small};
use coppice_tests::{Dice, Sandbox, Server, rounds, signal, until, vmm};
use parking_lot::Mutex;
use rustix::process::Signal;
use serde_json::json;
use std::{
    collections::HashSet,
    fs,
    thread::{scope, sleep},
    time::{Duration, SystemTime},
};

/// A daemon that holds a value only in its own memory, and tells it to whoever asks.
const KEEPER: &str = "mkfifo ask tell; (kept=$(cat /proc/sys/kernel/random/uuid); while read -r _ < ask; do echo $kept > tell; done) &> /dev/null &";
const ASK: &str = "echo > ask; cat tell";

#[track_caller]
fn assert_clock_is_right(sandbox: &Sandbox<'_>) {
    let now = || SystemTime::UNIX_EPOCH.elapsed().unwrap().as_secs_f64();
    let (before, seen, after) = (now(), sandbox.sh("echo $EPOCHREALTIME").parse::<f64>().unwrap(), now());
    assert!(before - 1.0 < seen && seen < after + 1.0, "{seen} is not between {before} and {after}");
}

#[test]
fn the_first_command_after_any_restore_sees_the_hosts_time() {
    let sandbox = sandbox();
    assert_clock_is_right(&sandbox);
    let snapshot = sandbox.snapshot();
    sandbox.post("/pause");
    sleep(Duration::from_secs(3));
    sandbox.post("/resume");
    assert_clock_is_right(&sandbox);
    sandbox.rewind(&snapshot);
    assert_clock_is_right(&sandbox);
    assert_clock_is_right(&sandbox.server.create(json!({ "snapshot": snapshot })));
}

#[test]
fn forks_carry_processes_draw_their_own_numbers_and_outlive_their_parents() {
    let parent = Server::shared().create(json!({ "env": { "COLOUR": "green" } }));
    let kept = parent.sh(&format!("{KEEPER} echo parent > trail; {ASK}"));
    let mut forks = parent.fork(8);
    drop(parent);
    let draws: HashSet<_> =
        forks.iter().map(|fork| fork.sh("read -r uuid < /proc/sys/kernel/random/uuid; echo $uuid")).collect();
    assert_eq!(draws.len(), 8);
    for fork in &forks {
        assert_eq!(
            fork.sh(&format!("{ASK}; echo $HOSTNAME >> trail; echo $COLOUR $(< trail)")),
            format!("{kept}\ngreen parent {}", fork.id)
        );
    }

    let (middle, grandchild) = (forks[0].id.clone(), forks[0].fork(1).remove(0));
    forks.clear();
    let state =
        format!("sync; echo 3 | sudo tee /proc/sys/vm/drop_caches > /dev/null; {ASK}; echo $(< trail)");
    assert_eq!(grandchild.sh(&state), format!("{kept}\nparent {middle}"));
    let tree = grandchild.call("GET /tree", json!({})).ok();
    assert_eq!(tree["snapshots"][1]["parent"], tree["snapshots"][0]["id"]);
    assert_eq!(tree["sandboxes"][0]["snapshot"], tree["snapshots"][1]["id"]);
}

#[test]
fn rewind_brings_back_memory_disk_and_processes_from_incremental_snapshots() {
    let sandbox = sandbox();
    let state = format!("echo 3 | sudo tee /proc/sys/vm/drop_caches; md5sum big /dev/shm/*; {ASK}");
    let before =
        sandbox.sh(&format!("{KEEPER} head -c 16M /dev/urandom > big; echo one > /dev/shm/a; sync; {state}"));
    let process = sandbox.start("user", "read -r word; echo got $word");
    let first = sandbox.post("/snapshots");
    let after = sandbox.sh("echo two > /dev/shm/b; md5sum /dev/shm/*");
    let second = sandbox.post("/snapshots");
    assert_eq!((&second["parent"], &second["durable"]), (&first["id"], &json!(true)));
    assert!(
        first["stored_bytes"].as_u64().unwrap() > 16 << 20
            && second["stored_bytes"].as_u64().unwrap() < 8 << 20,
        "{first} {second}"
    );

    let mut old_reader = sandbox.output(&process, 0);
    sandbox.sh("pkill -f mkfif[o]; sudo rm -rf big /dev/shm/* /usr/bin/md5sum; sync");
    assert_eq!(sandbox.rewind(first["id"].as_str().unwrap())["sandbox"]["generation"], 2);
    assert_eq!(sandbox.sh(&state), before);
    assert_eq!(old_reader.finish()["error"]["code"], "generation_changed");
    assert_eq!(sandbox.write_stdin(&process, "", "old\n").code(), "generation_changed");

    let listed = sandbox.call("GET /processes", json!({})).ok();
    let process =
        listed["processes"].as_array().unwrap().iter().find(|it| it["exit"].is_null()).unwrap()["id"]
            .as_str()
            .unwrap();
    sandbox.write_stdin(process, "", "new\n").ok();
    sandbox.output(process, 0).wait_for("got new");
    sandbox.rewind(second["id"].as_str().unwrap());
    assert_eq!(sandbox.sh("md5sum /dev/shm/*"), after);
}

#[test]
fn output_has_no_gap_or_repeat_across_pauses() {
    let sandbox = sandbox();
    let process = sandbox.start("user", "n=0; while [ ! -e stop ]; do echo $((n += 1)); sleep 0.02; done");
    let (mut seen, mut offset) = (String::new(), 0);
    for _ in 0..rounds(12) {
        let mut events = sandbox.output(&process, offset);
        events.wait_for("\n");
        assert_eq!(sandbox.post("/pause")["state"], "paused");
        assert_eq!(events.finish()["error"]["code"], "sandbox_paused");
        (seen, offset) = (seen + &events.text(), events.offset);
        sandbox.post("/resume");
    }
    sandbox.sh("touch stop");
    let mut events = sandbox.output(&process, offset);
    assert_eq!(events.finish()["exit"]["exit_code"], 0);
    seen += &events.text();
    assert_eq!(seen, numbers(seen.lines().count()));
}

#[test]
fn unsynced_writes_survive_manual_and_timed_pauses() {
    let (sandbox, mut sums) = (sandbox(), Vec::new());
    for round in 0..rounds(20) {
        sums.push(sandbox.sh(&format!("head -c 100K /dev/urandom > {round:02}; md5sum {round:02}")));
        if round % 2 == 0 {
            sandbox.post("/pause");
        } else {
            sandbox.call("PATCH", json!({ "ttl_seconds": 1 })).ok();
            until("the TTL to pause it", || sandbox.state() == "paused");
            assert!(sandbox.call("PATCH", json!({ "ttl_seconds": 3600 })).ok()["expires_at"].is_null());
        }
        assert!(sandbox.vm().is_none());
        assert!(sandbox.post("/resume")["expires_at"].is_string());
    }
    assert_eq!(sandbox.sh("md5sum ??"), sums.join("\n"));
    assert_eq!(
        sandbox.sh("sync; echo 3 | sudo tee /proc/sys/vm/drop_caches > /dev/null; md5sum ??"),
        sums.join("\n")
    );
}

#[test]
fn a_sandbox_can_be_deleted_at_its_ttl() {
    let sandbox = Server::shared().create(json!({ "ttl_seconds": 1, "on_expiry": "delete" }));
    until("the TTL to delete it", || {
        sandbox.call("GET", json!({})).code() == "sandbox_not_found" && sandbox.vm().is_none()
    });
}

#[test]
fn under_random_concurrent_requests_the_apis_state_is_the_vms() {
    let server = Server::shared();
    let ids = Mutex::new(vec![server.create(json!({})).keep(), server.create(json!({})).keep()]);
    let work = |worker| {
        let mut dice = Dice::new(worker);
        for _ in 0..rounds(20) {
            let (index, id) = ids.lock().iter().cloned().enumerate().cycle().nth(dice.below(64)).unwrap();
            let route =
                ["POST /pause", "POST /resume", "POST /resume", "POST /fork", "POST /snapshots", "DELETE"]
                    [dice.below(6)];
            // The first is never deleted, so that there is always something to act on.
            if (route == "DELETE" && index == 0) || (route == "POST /fork" && ids.lock().len() > 8) {
                continue;
            }
            let sandbox = server.own(&id);
            let reply = sandbox.call(route, json!({}));
            sandbox.keep();
            assert!(["ok", "sandbox_not_found"].contains(&&*reply.code()), "{route}: {reply:?}");
            ids.lock().extend(reply.json()["sandboxes"].as_array().cloned().unwrap_or_default());
        }
    };
    scope(|scope| (0..4).for_each(|worker| drop(scope.spawn(move || work(worker)))));

    for sandbox in ids.lock().iter().map(|id| server.own(id)) {
        let (has_vm, exec) = (sandbox.vm().is_some(), sandbox.exec(json!({ "argv": ["true"] })).code());
        match sandbox.call("GET", json!({})).json()["state"].as_str() {
            None => assert_eq!((has_vm, &*exec), (false, "sandbox_not_found")),
            Some("running") => assert_eq!((has_vm, &*exec), (true, "ok")),
            Some(other) => {
                assert_eq!((other, has_vm, &*exec), ("paused", false, "sandbox_paused"));
                assert_eq!(sandbox.post("/resume")["state"], "running");
                sandbox.sh("true");
            }
        }
    }
}

#[test]
fn delete_does_not_wait_for_a_vmm_that_hangs() {
    let sandbox = sandbox();
    let (vm, pid) = sandbox.vm().unwrap();
    signal(pid, Signal::STOP);
    scope(|scope| {
        let stuck = scope.spawn(|| sandbox.call("POST /snapshots", json!({})));
        until("the snapshot to start", || {
            sandbox.server.data.join("node/vms").join(&vm).join("capturing").exists()
        });
        sandbox.call("DELETE", json!({})).ok();
        assert_eq!(stuck.join().unwrap().code(), "sandbox_not_found");
    });
    until("its VMM to go", || !fs::exists(format!("/proc/{pid}")).unwrap());
}

#[test]
fn a_guest_that_has_dirtied_all_its_ram_is_snapshotted_under_its_limit() {
    let sandbox = Server::shared().create(small());
    let fill = "mount -o remount,size=1G /dev/shm; free=$(awk '/MemAvailable/ { print $2 - 12000 }' /proc/meminfo)
        head -c 1M /dev/urandom > seed; for n in $(seq $((free / 1024))); do echo seed; done | xargs cat > /dev/shm/full
        dd if=/dev/vda of=/dev/null bs=1M count=48 status=none; md5sum /dev/shm/full; awk '/^Shmem:/ { print ($2 > 90000) }' /proc/meminfo";
    let before = sandbox.sh_as("root", fill);
    let (before, filled) = before.split_once('\n').unwrap();
    assert_eq!(filled, "1");
    let (vm, pid) = sandbox.vm().unwrap();
    let snapshot = sandbox.snapshot();

    let status = fs::read_to_string(format!("/proc/{pid}/status")).unwrap();
    assert!(status.contains("Seccomp:\t2"), "{status}");
    if vmm() == "firecracker" {
        let cgroup = |file| fs::read_to_string(format!("/sys/fs/cgroup/coppice/{vm}/{file}")).unwrap();
        assert!(!status.contains("Uid:\t0\t") && !fs::exists(format!("/proc/{pid}/root/etc")).unwrap());
        assert!(cgroup("cgroup.procs").lines().any(|member| member == pid.to_string()));
        until("the limit to come back down", || {
            cgroup("memory.max").trim().parse::<u64>().unwrap() < 300 << 20
        });
        assert!(cgroup("memory.events").contains("oom_kill 0"));
    }
    assert_eq!(sandbox.sh("md5sum /dev/shm/full"), before);
    sandbox.rewind(&snapshot);
    assert_eq!(sandbox.sh("md5sum /dev/shm/full"), before);
}

/// Takes the link's descriptor from PID 1, and writes noise on it.
const GARBAGE: &str = r#"perl -e '
    $init = syscall(434, 1, 0);
    for (glob "/proc/1/fd/*") {
        open($link, ">&=", syscall(438, $init, 0 + (/(\d+)$/)[0], 0)) or next;
        $address = getpeername($link);
        syswrite($link, "garbage " x 100) if readlink($_) =~ /vport/ || unpack("S", $address) == 40;
    }'"#;

#[test]
fn a_broken_guest_gets_its_own_error_harms_no_other_and_can_be_rewound() {
    let (sandbox, neighbour) = (sandbox(), sandbox());
    sandbox.sh("echo kept > file");
    let snapshot = sandbox.snapshot();
    for (script, state, code) in [
        (Some(GARBAGE), "failed", "guest_protocol_error"),
        (Some("echo c > /proc/sysrq-trigger"), "failed", "guest_panicked"),
        (None, "lost", "vmm_died"),
    ] {
        match script {
            Some(script) => assert_eq!(
                sandbox
                    .exec(json!({ "argv": ["bash", "-c", format!("{script}; sleep 600")], "user": "root" }))
                    .code(),
                "sandbox_failed"
            ),
            None => signal(sandbox.vm().unwrap().1, Signal::KILL),
        }
        until("it to stop", || sandbox.state() != "running");
        assert_eq!(
            (&*sandbox.state(), &sandbox.inspect()["error"]["code"]),
            (state, &json!(code)),
            "{}",
            sandbox.log()
        );
        assert_eq!(sandbox.call("POST /resume", json!({})).code(), format!("sandbox_{state}"));
        assert_eq!(neighbour.sh("echo fine"), "fine");
        sandbox.rewind(&snapshot);
        assert_eq!(sandbox.sh("cat file"), "kept");
    }
    assert!(sandbox.log().contains("Kernel panic"));
}
