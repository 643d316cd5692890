//! What a team may take, and what one sandbox may take from its neighbours.

use super::{SMALL_BYTES, small, take_turn};
use crate::write_noise;
use coppice_tests::{Server, run, until};
use rustix::mount::{UnmountFlags, unmount};
use serde_json::json;
use std::{fs, path::PathBuf, process::Command, sync::Barrier, thread};

#[test]
fn a_hundred_racing_creates_on_two_replicas_against_a_quota_of_ten_give_ten() {
    let cluster = take_turn();
    let (team, start) = (cluster.team("racers"), Barrier::new(100));
    cluster.set_quota("racers", json!({ "sandboxes": 10 }));
    let codes: Vec<_> = thread::scope(|scope| {
        let race = |replica: &Server| {
            start.wait();
            replica.call("POST /sandboxes", small(json!({}))).code()
        };
        let replicas = team.via.iter().cycle().take(100);
        let racers: Vec<_> = replicas.map(|replica| scope.spawn(move || race(replica))).collect();
        racers.into_iter().map(|racer| racer.join().unwrap()).collect()
    });
    let count = |code: &str| codes.iter().filter(|it| *it == code).count();
    assert_eq!((count("ok"), count("quota_exceeded")), (10, 90), "{codes:?}");
    let sandboxes: Vec<_> = team.list("sandboxes").iter().map(|it| team.own(it)).collect();
    assert_eq!((sandboxes.len(), cluster.nodes.iter().map(|node| node.vms().len()).sum::<usize>()), (10, 10));
    let used = team.get("/team")["used"].take();
    assert!(
        used["sandboxes"] == 10 && used["cpus"] == 10 && used["memory_bytes"] == 10 * SMALL_BYTES,
        "{used}"
    );

    // A fork and a resume count too, and a paused sandbox does not.
    assert_eq!(sandboxes[0].call("POST /fork", json!({})).code(), "quota_exceeded");
    sandboxes[0].post("/pause");
    let _in_its_place = team.via[1].create(small(json!({})));
    assert_eq!(sandboxes[0].call("POST /resume", json!({})).code(), "quota_exceeded");
}

#[test]
fn cpus_memory_stored_bytes_and_requests_have_quotas() {
    let cluster = take_turn();
    let (team, other) = (cluster.team("limited"), cluster.team("unlimited"));
    let sandbox = team.create(small(json!({})));
    for quota in [json!({ "cpus": 1 }), json!({ "memory_bytes": 2 * SMALL_BYTES - 1 })] {
        cluster.set_quota("limited", quota);
        let refused = team.via[1].call("POST /sandboxes", small(json!({})));
        assert_eq!((refused.status, &*refused.code()), (403, "quota_exceeded"));
    }
    sandbox.snapshot();
    cluster.set_quota("limited", json!({ "stored_bytes": 1 }));
    assert_eq!(sandbox.call("POST /snapshots", json!({})).code(), "quota_exceeded");

    cluster.set_quota("limited", json!({ "requests_per_second": 1 }));
    for replica in &team.via {
        until("a refusal", || (0..20).any(|_| replica.call("GET /team", json!({})).code() == "rate_limited"));
    }
    (0..40).for_each(|_| assert_eq!(other.get("/team")["name"], "unlimited"));
    cluster.set_quota("limited", json!({}));
    for replica in &team.via {
        until("the limit to go", || (0..20).all(|_| replica.call("GET /team", json!({})).status == 200));
    }
}

struct Tmpfs(PathBuf);

impl Drop for Tmpfs {
    fn drop(&mut self) {
        let _ = unmount(&self.0, UnmountFlags::DETACH);
    }
}

#[test]
fn a_sandbox_that_fills_the_nodes_disk_spares_its_neighbour() {
    // Made first, so that it goes after the server has stopped.
    let _disk;
    let mut server = Server::private();
    let folder = server.data.join("node/pager");
    fs::create_dir_all(&folder).unwrap();
    run(Command::new("mount").args(["-t", "tmpfs", "-o", "size=320m", "tmpfs"]).arg(&folder), b"").ok();
    _disk = Tmpfs(folder);
    server.configure_store("cache_size = '64MiB'");
    server.start();

    let (hog, neighbour) = (server.create(json!({})), server.create(json!({})));
    let before = write_noise(&neighbour, "before", 2);
    let fill = "yes | dd of=hoard bs=1M count=400 iflag=fullblock oflag=direct";
    let filled = hog.exec(json!({ "argv": ["sh", "-c", fill] })).ok();
    assert!(filled["exit_code"] == 1 && filled["stderr"].to_string().contains("error writing"), "{filled}");

    let after = write_noise(&neighbour, "after", 2);
    let read = "for file in before after; do dd if=$file iflag=direct bs=1M status=none | md5sum; done";
    assert_eq!(neighbour.sh(read), format!("{before}\n{after}"));
    assert_eq!(hog.state(), "running");
    hog.call("DELETE", json!({})).ok();
    let restored = server.create(json!({ "snapshot": neighbour.snapshot() }));
    assert_eq!(restored.sh(read), format!("{before}\n{after}"));
}
