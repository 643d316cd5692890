//! Any process may die at any line.

use crate::numbers;
use coppice_tests::{Dice, Server, processes_in, rounds, signal, until, vmm};
use rustix::process::Signal;
use serde_json::json;
use std::{
    fs,
    io::{BufRead, BufReader, Read},
    process::Stdio,
    time::Duration,
};

pub fn started() -> Server {
    let mut server = Server::private();
    server.start();
    server
}

/// What a server holds on the host, apart from its descriptors.
pub fn holdings(server: &Server) -> Vec<String> {
    let mut held: Vec<_> = processes_in(&server.data).into_iter().map(|(_, line)| line).collect();
    let temporary = server.folder.path().to_str().unwrap();
    held.extend(
        fs::read_to_string("/proc/mounts")
            .unwrap()
            .lines()
            .filter(|mount| mount.contains(temporary))
            .map(String::from),
    );
    for folder in ["node/vms", "node/sandboxes"] {
        held.extend(
            fs::read_dir(server.data.join(folder))
                .unwrap()
                .map(|entry| format!("{:?}", entry.unwrap().file_name())),
        );
    }
    // Other tests have cgroups too, but an empty one stays only if it has leaked.
    let cgroups =
        fs::read_dir("/sys/fs/cgroup/coppice").into_iter().flatten().map(|entry| entry.unwrap().path());
    held.extend(
        cgroups
            .filter(|path| fs::read(path.join("cgroup.procs")).is_ok_and(|members| members.is_empty()))
            .map(|path| format!("{path:?}")),
    );
    held
}

#[test]
fn after_kill_9_vms_are_adopted_output_is_complete_and_all_else_is_there() {
    let mut server = started();
    let (running, paused) = (server.create(json!({})), server.create(json!({})));
    paused.sh("echo parked > file");
    paused.post("/pause");
    running.sh("echo first > file");
    let (snapshot, vm) = (running.snapshot(), running.vm());
    // More than the guest's ring holds, so the writer has to wait for its reader to come back.
    let mut exec = server
        .command(&["exec", &running.id, "--", "seq", "1000000"])
        .stdout(Stdio::piped())
        .spawn()
        .unwrap();
    let (mut output, mut seen) = (BufReader::new(exec.stdout.take().unwrap()), String::new());
    output.read_line(&mut seen).unwrap();
    let (running, paused) = (running.keep(), paused.keep());

    server.stop(Signal::KILL);
    server.start();
    output.read_to_string(&mut seen).unwrap();
    assert!(exec.wait().unwrap().success() && seen == numbers(1_000_000));
    let (running, paused) = (server.own(&running), server.own(&paused));
    assert_eq!((running.state(), running.vm(), paused.state()), ("running".into(), vm, "paused".into()));
    paused.post("/resume");
    assert_eq!(paused.sh("cat file"), "parked");
    running.sh("echo second > file");
    running.rewind(&snapshot);
    assert_eq!(running.sh("cat file"), "first");
}

#[test]
fn ctrl_c_pauses_what_runs_and_leaves_no_process_or_mount() {
    let mut server = started();
    let sandbox = server.create(json!({}));
    let pid = sandbox.sh("sleep 1000 &> /dev/null & echo $!");
    let sandbox = sandbox.keep();
    assert!(server.stop(Signal::INT));
    until("only the sandbox's record to be left", || holdings(&server) == [sandbox["id"].to_string()]);
    assert!(processes_in(&server.data).is_empty());

    server.start();
    let sandbox = server.own(&sandbox);
    assert_eq!(sandbox.state(), "paused");
    sandbox.post("/resume");
    assert_eq!(sandbox.sh("pgrep -x sleep"), pid);
}

#[test]
fn a_capture_lost_in_a_crash_spoils_no_later_snapshot() {
    let mut server = started();
    let kept = server.create(json!({})).keep();
    let before = (0..5).find_map(|_| {
        let sandbox = server.own(&kept);
        sandbox.snapshot();
        let before = sandbox.sh("head -c 1M /dev/urandom > seed; yes seed | head -64 | xargs cat > /dev/shm/data; md5sum /dev/shm/data");
        let (vm, pid) = sandbox.vm().unwrap();
        let journal = server.data.join("node/vms").join(vm).join("capturing");
        let mut client = server.command(&["snapshot", &sandbox.id]).stdout(Stdio::null()).stderr(Stdio::null()).spawn().unwrap();
        sandbox.keep();
        // Once Firecracker has begun to write, it goes on and clears its dirty bits with nobody there.
        let under_way = || journal.exists() && (vmm() == "qemu" || fs::exists(format!("/proc/{pid}/root/memory/ram")).unwrap());
        while !under_way() && client.try_wait().unwrap().is_none() {
            std::thread::sleep(Duration::from_millis(1));
        }
        server.stop(Signal::KILL);
        let lost = journal.exists();
        client.wait().unwrap();
        server.start();
        lost.then_some(before)
    });
    let sandbox = server.own(&kept);
    let restored = server.create(json!({ "snapshot": sandbox.snapshot() }));
    assert_eq!(Some(restored.sh("md5sum /dev/shm/data")), before);
}

#[test]
fn kills_during_forks_leave_all_children_or_none_and_leak_nothing() {
    let (mut server, mut dice) = (started(), Dice::new(0));
    let baseline = holdings(&server);
    let parent = server.create(json!({})).keep();
    for _ in 0..rounds(8) {
        let mut client = server
            .command(&["fork", parent["id"].as_str().unwrap(), "-n", "3"])
            .stdout(Stdio::null())
            .stderr(Stdio::null())
            .spawn()
            .unwrap();
        // The parent has one VM folder, so this waits for no child, one or two.
        let (folders, delay) = (1 + dice.below(3), dice.below(60));
        until("the fork to get that far", || {
            fs::read_dir(server.data.join("node/vms")).unwrap().count() >= folders
        });
        std::thread::sleep(Duration::from_millis(delay as u64));
        server.stop(Signal::KILL);
        let answered = client.wait().unwrap().success();
        server.start();

        let listed = server.get("/sandboxes");
        let mut sandboxes: Vec<_> =
            listed["sandboxes"].as_array().unwrap().iter().map(|it| server.own(it)).collect();
        assert!(sandboxes.len() == 4 || (sandboxes.len() == 1 && !answered), "{listed}");
        sandboxes.iter().for_each(|sandbox| assert_eq!(sandbox.sh("echo $HOSTNAME"), sandbox.id));
        sandboxes.remove(0).keep();
        drop(sandboxes);
        until("the children to go", || fs::read_dir(server.data.join("node/vms")).unwrap().count() == 1);
    }
    drop(server.own(&parent));
    until("the baseline", || holdings(&server) == baseline);
}

#[test]
fn a_dead_pager_or_node_loses_running_sandboxes_which_can_be_rewound_or_deleted() {
    let mut server = started();
    let (sandbox, paused) = (server.create(json!({})), server.create(json!({})));
    sandbox.sh("echo kept > file");
    let snapshot = sandbox.snapshot();
    paused.post("/pause");
    signal(server.pager(), Signal::KILL);
    until("it to be lost", || sandbox.state() == "lost");
    assert_eq!(sandbox.inspect()["error"]["code"], "pager_died");
    sandbox.rewind(&snapshot);
    let (doomed, sandbox, paused) = (sandbox.fork(1).remove(0).keep(), sandbox.keep(), paused.keep());

    // The node dies with all that it had. Only the catalog and the store are left.
    server.stop(Signal::KILL);
    processes_in(&server.data).into_iter().rev().for_each(|(pid, _)| signal(pid, Signal::KILL));
    until("them to die", || processes_in(&server.data).is_empty());
    fs::remove_dir_all(server.data.join("node/sandboxes")).unwrap();
    server.start();
    let [sandbox, paused, doomed] = [sandbox, paused, doomed].map(|it| server.own(&it));
    assert_eq!([&sandbox, &paused, &doomed].map(|it| it.state()), ["lost", "paused", "lost"]);
    doomed.call("DELETE", json!({})).ok();
    paused.post("/resume");
    sandbox.rewind(&snapshot);
    assert_eq!(sandbox.sh("cat file"), "kept");
}

#[test]
fn a_sandbox_with_a_damaged_snapshot_says_so_and_can_be_deleted() {
    let mut server = started();
    let sandbox = server.create(json!({})).keep();
    assert!(server.stop(Signal::TERM));
    let team = server.data.join("store").join(server.team());
    let layer = fs::read_dir(team.join("layers")).unwrap().next().unwrap().unwrap().path();
    let mut bytes = fs::read(&layer).unwrap();
    // Its first half is pages, so the snapshot opens and the VM fails as it runs.
    let half = bytes.len() / 2;
    bytes[..half].fill(7);
    fs::write(&layer, bytes).unwrap();

    server.start();
    let (baseline, sandbox) = (processes_in(&server.data), server.own(&sandbox));
    let refusal = sandbox.call("POST /resume", json!({}));
    assert_eq!(refusal.code(), "snapshot_damaged", "{refusal:?}");
    assert!(
        refusal.json()["error"]["message"]
            .as_str()
            .unwrap()
            .contains(layer.file_name().unwrap().to_str().unwrap())
    );
    assert_eq!((sandbox.state(), processes_in(&server.data)), ("paused".into(), baseline));
    sandbox.call("DELETE", json!({})).ok();
    assert_eq!(server.get("/sandboxes")["sandboxes"], json!([]));
}

#[test]
fn output_is_whole_when_the_node_is_too_slow_to_read_the_link() {
    let server = started();
    let sandbox = server.create(json!({}));
    sandbox.sh("seq 300000 > numbers");
    let request = json!({ "argv": ["cat", "numbers", "numbers"] });
    std::thread::scope(|scope| {
        let readers = [(); 3].map(|()| scope.spawn(|| sandbox.exec(request.clone()).ok()));
        while !readers.iter().all(|reader| reader.is_finished()) {
            for step in [Signal::STOP, Signal::CONT] {
                signal(server.pid(), step);
                std::thread::sleep(Duration::from_millis(200));
            }
        }
        for reader in readers {
            crate::assert_same(
                reader.join().unwrap()["stdout"].as_str().unwrap(),
                &numbers(300_000).repeat(2),
            );
        }
    });
}
