//! `coppice diff`.

use crate::small;
use coppice_tests::Server;
use serde_json::json;

#[test]
fn diff_lists_what_changed_between_snapshots_and_sandboxes() {
    let (server, sandbox) = (Server::shared(), Server::shared().create(small()));
    sandbox.sh("mkdir -p w/gone w/kind; cd w; echo 1 | tee same touched edited mode gone/file kind/file; ln -s same link");
    let before = sandbox.snapshot();
    // None of it is flushed, and the edit keeps the size and the modification time.
    sandbox
        .sh("cd w; touch touched; echo 2 > edited; touch -r same edited; chmod +x mode; ln -sf edited link
         rm -r gone kind; ln -s /etc kind; mkdir new; touch new/$'odd\\n\\e\\xff'");
    let after = sandbox.snapshot();
    let expected = "C /home/user/w/edited\nD /home/user/w/gone/\nD /home/user/w/gone/file\nC /home/user/w/kind\n\
        D /home/user/w/kind/file\nC /home/user/w/link\nC /home/user/w/mode\nA /home/user/w/new/\nA /home/user/w/new/odd\\n\\u{1b}\u{fffd}";
    let diff = |from: &str, to: &str, path: &str| server.cli(&["diff", from, to, "--path", path]);
    // The whole disk takes a minute under two emulators.
    assert_eq!(
        diff(&before, &after, if coppice_tests::vmm() == "qemu" { "/" } else { "/home" }).ok(),
        expected
    );

    sandbox.sh("echo live > w/live");
    assert_eq!(diff(&after, &sandbox.id, "/home/user/w/").ok(), "A /home/user/w/live");
    assert_eq!(sandbox.inspect()["snapshot"], after);
    sandbox.post("/pause");
    let changes = server
        .call("POST /diff", json!({ "from": sandbox.id, "to": after, "path": "/home/user/w/live" }))
        .ok();
    assert_eq!(
        changes["changes"],
        json!([{ "kind": "removed", "path": "/home/user/w/live", "file_type": "file" }])
    );
    diff(&sandbox.id, &sandbox.id, "/home/user/w/kind/passwd").fails(1, "neither side has");
    diff(&after, "absent", "/").fails(1, "no snapshot or sandbox");
}

#[test]
fn a_wrecked_filesystem_fails_only_the_diff() {
    let (server, sandbox) = (Server::shared(), Server::shared().create(small()));
    let before = server.cli(&["snapshot", &sandbox.id, "--disk-only"]).ok();
    sandbox.sh_as("root", "mount -o remount,ro / || echo u > /proc/sysrq-trigger; sleep 1; dd if=/dev/urandom of=/dev/vda bs=1M count=1 oflag=direct");
    server.cli(&["diff", &before, &sandbox.id]).fails(1, "no filesystem that mounts");
    assert_eq!(sandbox.state(), "running");
}
