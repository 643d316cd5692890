//! Collection, TTLs, damage and cold boots, on a store in the data directory.

use crate::{ids_of_snapshots, small, start_counter, write_noise};
use coppice_tests::{Server, rounds, until};
use rustix::process::Signal;
use serde_json::json;
use std::{fs, os::unix::fs::PermissionsExt};

fn stored_mib(server: &Server) -> u64 {
    server.get("/store")["stored_bytes"].as_u64().unwrap() >> 20
}

fn started() -> Server {
    let mut server = Server::private();
    server.start();
    server
}

#[test]
fn rewriting_a_file_across_pauses_costs_one_copy_after_collection() {
    let (server, times) = (started(), rounds(10) as u64);
    let (sandbox, mut hash, mut after_one) = (server.create(small()), String::new(), None);
    for _ in 0..times {
        hash = write_noise(&sandbox, "data", 16);
        sandbox.post("/pause");
        sandbox.post("/resume");
        after_one.get_or_insert_with(|| stored_mib(&server));
    }
    assert!(stored_mib(&server) >= 16 * times);
    assert!(server.cli(&["store", "gc"]).ok().starts_with("freed "));
    assert!(stored_mib(&server) <= after_one.unwrap() * 3 / 2, "{after_one:?} {}", server.get("/store"));
    assert_eq!(ids_of_snapshots(&server).len(), 1);
    sandbox.post("/pause");
    sandbox.post("/resume");
    assert_eq!(sandbox.sh("dd if=data iflag=direct bs=1M status=none | md5sum"), hash);
    assert!(server.cli(&["store", "verify"]).ok().ends_with(": 0 damaged"));

    drop(sandbox);
    server.cli(&["store", "gc"]).ok();
    assert_eq!(server.get("/store")["stored_bytes"], 0);
}

#[test]
fn a_running_sandbox_outlives_the_collection_of_all_its_snapshots() {
    let server = started();
    let origin = server.create(small());
    let (hash, snapshot) = (write_noise(&origin, "data", 4), origin.snapshot());
    let sandbox = server.create(json!({ "snapshot": snapshot }));
    drop(origin);
    for snapshot in [snapshot, sandbox.snapshot()] {
        server.cli(&["snapshots", "rm", &snapshot]).ok();
    }
    server.cli(&["store", "gc"]).ok();
    sandbox.post("/pause");
    server.cli(&["store", "gc"]).ok();
    server.cli(&["store", "verify"]).ok();
    sandbox.post("/resume");
    assert_eq!(sandbox.sh("dd if=data iflag=direct bs=1M status=none | md5sum"), hash);
}

#[test]
fn the_timer_takes_expired_snapshots_and_those_that_nothing_needs() {
    let mut server = Server::private();
    server.configure_store("gc_interval = '1s'");
    server.start();
    let sandbox = server.create(small());
    let snapshot = |options: &[&str]| server.cli(&[&["snapshot", &sandbox.id], options].concat()).ok();
    let head = || sandbox.inspect()["snapshot"].as_str().unwrap().to_owned();
    let (plain, _brief, later) = (snapshot(&[]), snapshot(&["--ttl", "1s"]), snapshot(&["--ttl", "1h"]));
    drop(sandbox.fork(1));
    let (child, shared) = (sandbox.fork(1), head());
    drop(sandbox.fork(1));
    server.cli(&["snapshots", "keep", &head(), "--name", "fork"]).ok();
    let kept = head();
    sandbox.post("/pause");
    let asked_for = snapshot(&[]);
    assert_eq!(snapshot(&["--ttl", "1s"]), asked_for);
    sandbox.post("/resume");
    sandbox.post("/pause");

    let expected = [plain, later, shared, kept, asked_for, head()];
    until("the others to go", || {
        ids_of_snapshots(&server) == expected && server.get("/store")["manifests"] == 6
    });
    assert!(server.get(&format!("/snapshots/{}", expected[1]))["expires_at"].is_string());
    drop(child);
    until("the fork's snapshot to go", || !ids_of_snapshots(&server).contains(&expected[2]));
    sandbox.post("/resume");
    sandbox.rewind("fork");
}

#[test]
fn discarded_blocks_and_zeros_are_not_stored() {
    let sandbox = Server::shared().create(small());
    write_noise(&sandbox, "data", 32);
    sandbox.sh_as(
        "root",
        "dd if=/dev/zero of=zeros bs=1M count=32 oflag=direct status=none; sync; rm ~user/data; sync",
    );
    // The filesystem discards a moment after the sync.
    until("the discards", || {
        sandbox.sh("awk '{ print $14 }' /sys/block/vda/stat").parse::<u64>().unwrap() >= 65_536
    });
    let snapshot = sandbox.call("POST /snapshots", json!({ "disk_only": true })).ok();
    assert!(snapshot["stored_bytes"].as_u64().unwrap() < 1 << 20, "{snapshot}");
}

#[test]
fn damage_fails_the_read_and_is_named_in_the_log_and_by_verify() {
    let mut server = started();
    let sandbox = server.create(small());
    write_noise(&sandbox, "data", 6);
    let snapshot = server.cli(&["snapshot", &sandbox.id, "--disk-only"]).ok();
    drop(sandbox);
    server.stop(Signal::INT);
    let layers = format!("{}/layers", server.team());
    let path = fs::read_dir(server.data.join("store").join(&layers)).unwrap().next().unwrap().unwrap().path();
    let (mut bytes, object) =
        (fs::read(&path).unwrap(), format!("{layers}/{}", path.file_name().unwrap().display()));
    bytes[3 << 20] ^= 1;
    fs::write(&path, bytes).unwrap();

    server.start();
    let sandbox = server.create(json!({ "snapshot": snapshot }));
    server.cli(&["exec", &sandbox.id, "--", "md5sum", "data"]).fails(1, "Input/output error");
    until("the log to name it", || sandbox.log().contains(&format!("{object} does not match its hash")));
    let verified = server.cli(&["store", "verify"]);
    let report = String::from_utf8(verified.stdout).unwrap();
    assert!(
        verified.code == 1 && report.contains(&object) && report.contains(&format!("needed by {snapshot}")),
        "{report}"
    );

    drop(sandbox);
    server.stop(Signal::INT);
    fs::remove_file(server.data.join("store").join(server.team()).join("snapshots").join(&snapshot)).unwrap();
    server.start();
    server.cli(&["create", "--from", &snapshot]).fails(1, "snapshot_damaged");
    server.cli(&["store", "gc"]).fails(1, "kept some data from being freed");
    assert!(path.exists());
    server.cli(&["snapshots", "rm", &snapshot]).ok();
    server.cli(&["store", "gc"]).ok();
    server.cli(&["store", "verify"]).ok();
}

#[test]
fn a_disk_only_snapshot_and_a_cold_boot_keep_files_and_drop_processes() {
    let (server, sandbox) = (Server::shared(), Server::shared().create(small()));
    let counter = start_counter(&sandbox);
    sandbox.sh("echo unflushed > note; echo ram > /dev/shm/note");
    let disk = sandbox.call("POST /snapshots", json!({ "disk_only": true })).ok();
    assert!(disk["disk_only"] == true && disk["stored_bytes"].as_u64().unwrap() < 1 << 20, "{disk}");
    // The RAM that it left out is in the next one.
    let whole = sandbox.snapshot();
    sandbox.rewind(&whole);
    assert_eq!(sandbox.sh("cat /dev/shm/note"), "ram");
    counter.assert_goes_on(&sandbox);

    let is_booted = "cat note; test ! -e /dev/shm/note; grep -c . /etc/ssl/certs/ca-certificates.crt";
    let expected = format!("unflushed\n{}", sandbox.sh("grep -c . /etc/ssl/certs/ca-certificates.crt"));
    sandbox.rewind(disk["id"].as_str().unwrap());
    assert_eq!(sandbox.sh(is_booted), expected);
    assert!(sandbox.log().contains("booted from the disk of snapshot"));

    let reshape = ["create", "--from", &whole, "--memory", "256m", "--disk", "1g"];
    server.cli(&reshape).fails(1, "--cold-boot");
    server
        .cli(&["create", "--from", &whole, "--cold-boot", "--disk", "512m"])
        .fails(1, "disk in MiB must be from 768");
    let larger = server.own(&json!({ "id": server.cli(&[&reshape[..], &["--cold-boot"]].concat()).ok() }));
    assert_eq!(larger.sh(is_booted), expected);
    assert!(larger.sh("df -m --output=size . | tail -1").parse::<u32>().unwrap() > 900);
    larger.sh("echo again > /dev/shm/note");
    larger.rewind(&larger.snapshot());
    assert_eq!(larger.sh("cat /dev/shm/note"), "again");
    assert_eq!(server.cli(&["tree", &larger.id]).ok().lines().count(), 3);
}

#[test]
fn another_vmm_release_refuses_the_ram_and_boots_the_disk_on_request() {
    let mut server = started();
    let sandbox = server.create(small());
    let before = sandbox.snapshot();
    sandbox.sh("echo kept > note");
    let sandbox = sandbox.keep();
    server.stop(Signal::INT);
    let wrapper = server.folder.path().join("bin/qemu-system-x86_64");
    let script = "#!/bin/sh\n[ \"$1\" = --version ] && exec echo version 99.0.0\nexec /usr/bin/qemu-system-x86_64 \"$@\"\n";
    fs::write(&wrapper, script).unwrap();
    fs::set_permissions(&wrapper, fs::Permissions::from_mode(0o755)).unwrap();

    server.start();
    let sandbox = server.own(&sandbox);
    server.cli(&["resume", &sandbox.id]).fails(1, "this node runs qemu 99.0");
    assert_eq!(sandbox.state(), "paused");
    let diff = server.call("POST /diff", json!({ "from": before, "to": sandbox.id, "path": "/home" })).ok();
    assert_eq!(
        (&diff["unflushed"], &diff["changes"][0]["path"]),
        (&json!([before]), &json!("/home/user/note"))
    );
    server.cli(&["resume", &sandbox.id, "--cold-boot"]).ok();
    assert_eq!((sandbox.sh("cat note"), &sandbox.inspect()["generation"]), ("kept".into(), &json!(2)));

    // The other release's booted templates are of no more use.
    let count = |start: &str| {
        let public = fs::read_dir(server.data.join("store/public/snapshots")).unwrap().flatten();
        public.filter(|it| it.file_name().to_string_lossy().starts_with(start)).count()
    };
    assert!(count("boot") > 1);
    server.cli(&["store", "gc"]).ok();
    // Other cases may have added stock disks to the store that this one copies.
    assert_eq!((count("boot"), count("disk") >= 2), (1, true));
    server.cli(&["store", "verify"]).ok();
}

#[test]
fn a_disk_only_pause_keeps_unflushed_files_and_ends_the_processes() {
    let (sandbox, server) = (crate::sandbox(), Server::shared());
    let process = sandbox.start("user", "sleep 1000");
    sandbox.sh("echo kept > note; echo lost > /dev/shm/note");
    server.cli(&["pause", "--disk-only", &sandbox.id]).ok();
    server.cli(&["resume", &sandbox.id]).ok();
    assert_eq!(sandbox.sh("cat note; ls /dev/shm"), "kept");
    let signal = format!("POST /sandboxes/{}/processes/{process}/signal", sandbox.id);
    assert_eq!(server.call(&signal, json!({ "signal": 9 })).code(), "generation_changed");
}
