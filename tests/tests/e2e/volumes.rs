//! Volumes: what they keep, who may have them, and what forks and rewinds do to them.

use crate::{small, write_noise};
use coppice_tests::{Reply, Sandbox, Server, rounds};
use serde_json::json;

fn volume(server: &Server, name: &str) {
    server.cli(&["volume", "create", name, "--size", "64m"]).ok();
}

fn try_mount(server: &Server, name: &str, read_only: bool) -> Reply {
    let mut request = small();
    request["volumes"] = json!([{ "volume": name, "path": "/data", "read_only": read_only }]);
    server.call("POST /sandboxes", request)
}

fn mount<'a>(server: &'a Server, name: &str, read_only: bool) -> Sandbox<'a> {
    server.own(&try_mount(server, name, read_only).ok())
}

#[test]
fn a_volume_outlives_its_writer_and_takes_one_writer_or_many_readers() {
    let server = Server::shared();
    volume(server, "shared");
    let writer = mount(server, "shared", false);
    assert_eq!(writer.sh("ls -A /data; echo unflushed > /data/note"), "");
    assert_eq!(server.get("/volumes/shared")["writer"], writer.id);
    for read_only in [false, true] {
        assert_eq!(try_mount(server, "shared", read_only).code(), "volume_in_use");
    }
    server.cli(&["volume", "rm", "shared"]).fails(1, &writer.id);
    drop(writer);

    let readers = [(); 2].map(|()| mount(server, "shared", true));
    assert_eq!(try_mount(server, "shared", false).code(), "volume_in_use");
    assert_eq!(readers[0].sh("cat /data/note; ! touch /data/new"), "unflushed");
    // Root can make its own copy writable, and no more than that.
    readers[1].sh_as("root", "mount -o remount,rw /data; echo spoilt > /data/note; sync");
    readers[1].snapshot();
    readers[1].sh_as("root", "! dd if=/dev/zero of=/dev/vdc bs=1M seek=64 count=1 oflag=direct");
    drop(readers);
    assert_eq!(mount(server, "shared", false).sh("cat /data/note"), "unflushed");
    server.cli(&["volume", "rm", "shared"]).ok();
    assert_eq!(try_mount(server, "shared", true).code(), "volume_not_found");
}

#[test]
fn forks_get_copies_and_a_rewind_takes_the_volume_back() {
    let server = Server::shared();
    volume(server, "branching");
    let writer = mount(server, "branching", false);
    writer.sh("echo first > /data/note");
    let first = writer.snapshot();
    let child = writer.fork(1).remove(0);
    assert_eq!(child.inspect()["volumes"][0]["copy"], true);
    writer.sh("echo second > /data/note");
    assert_eq!(child.sh("cat /data/note; echo fork > /data/note; sync"), "first");
    writer.rewind(&first);
    assert_eq!(writer.sh("cat /data/note; echo third >> /data/note"), "first");
    drop(writer);
    child.post("/pause");
    assert_eq!(mount(server, "branching", true).sh("cat /data/note"), "first\nthird");

    server.cli(&["volume", "rm", "branching"]).ok();
    server.cli(&["store", "gc"]).ok();
    child.post("/resume");
    assert_eq!(child.sh("cat /data/note"), "fork");
}

#[test]
fn two_images_alternate_through_one_slot() {
    let (server, read) = (Server::shared(), "dd if=/data/noise iflag=direct bs=1M status=none | md5sum");
    let hashes = ["left", "right"].map(|name| {
        volume(server, name);
        (name, write_noise(&mount(server, name, false), "/data/noise", 2))
    });
    for (name, hash) in hashes.iter().cycle().take(2 * rounds(3)) {
        assert_eq!(mount(server, name, true).sh(read), *hash);
    }
    let sandbox = Server::shared().create(small());
    let snapshots = [(); 2].map(|()| (write_noise(&sandbox, "noise", 2), sandbox.snapshot()));
    for (hash, snapshot) in snapshots.iter().cycle().take(2 * rounds(3)) {
        sandbox.rewind(snapshot);
        assert_eq!(sandbox.sh(&read.replace("/data/", "")), *hash);
    }
}

#[test]
fn a_lost_writer_leaves_its_last_snapshot_and_a_cold_boot_mounts_again() {
    let mut server = Server::private();
    server.start();
    volume(&server, "data");
    volume(&server, "more");
    let writer = mount(&server, "data", false);
    writer.sh("echo saved > /data/note");
    let snapshot = writer.snapshot();
    writer.sh("echo unsaved > /data/note; sync");
    let writer = writer.keep();
    server.lose_node();
    server.start();
    drop(server.own(&writer));
    assert_eq!(
        server
            .cli(&[
                "run",
                "--memory",
                "192m",
                "--disk",
                "768m",
                "-v",
                "data:/in/deep:ro",
                "--",
                "cat",
                "/in/deep/note"
            ])
            .ok(),
        "saved"
    );

    let script = "cat /data/note; echo copied > /more/note";
    assert_eq!(
        server
            .cli(&["run", "--from", &snapshot, "--cold-boot", "-v", "more:/more", "--", "sh", "-c", script])
            .ok(),
        "saved"
    );
    assert_eq!(mount(&server, "more", true).sh("cat /data/note"), "copied");
}

#[test]
fn bad_mounts_are_refused() {
    let server = Server::shared();
    volume(server, "refused");
    for (mounts, saying) in [
        (&["refused:data"][..], "must start with a slash"),
        (&["refused:/"], "cannot be mounted at"),
        (&["refused:/dev/x"], "cannot be mounted at"),
        (&["refused:/a/../b"], "no `..`"),
        (&["refused:/etc/passwd"], "not a directory"),
        (&["refused:/a", "refused:/b"], "given twice"),
        (&["refused:/a/b", "refused:/a/"], "would cover"),
        (&["a:/a", "a:/b", "a:/c", "a:/d", "a:/e"], "from 0 to 4"),
        (&["absent:/a"], "no volume"),
    ] {
        let arguments: Vec<_> =
            ["create"].into_iter().chain(mounts.iter().flat_map(|mount| ["-v", mount])).collect();
        server.cli(&arguments).fails(1, saying);
    }
    server.cli(&["volume", "create", "refused"]).fails(1, "already a volume");
    server.cli(&["volume", "create", "tiny", "--size", "1m"]).fails(1, "from 64");
    server.cli(&["volume", "rm", "refused"]).ok();
}
