//! Each step of a create fails in turn, through a wrapper of the VMM's program that misbehaves on request.

use crate::restart::holdings;
use coppice_tests::{Server, descriptors, eventually, until, vmm};
use serde_json::json;
use std::{
    fs::{self, Permissions},
    os::unix::fs::PermissionsExt,
    path::PathBuf,
};

#[test]
fn a_create_that_fails_at_any_step_leaks_nothing() {
    let mut server = Server::private();
    let (bin, fault) = (server.folder.path().join("bin"), server.folder.path().join("fault"));
    let real = if vmm() == "qemu" {
        PathBuf::from("/usr/bin/qemu-system-x86_64")
    } else {
        let firecracker = PathBuf::from(std::env::var_os("COPPICE_NODE_FIRECRACKER").unwrap());
        fs::copy(&firecracker, bin.join("firecracker")).unwrap();
        firecracker.with_file_name("jailer")
    };
    let program = bin.join(real.file_name().unwrap());
    fs::write(
        &program,
        format!(
            "#!/bin/sh\nnode='{}/node'\n. {}\nexec {} \"$@\"\n",
            server.data.display(),
            fault.display(),
            real.display()
        ),
    )
    .unwrap();
    let set_mode = |mode| fs::set_permissions(&program, Permissions::from_mode(mode)).unwrap();
    set_mode(0o755);
    fs::write(&fault, "").unwrap();
    server.start();

    let measure = || (holdings(&server), descriptors(server.pid()), descriptors(server.pager()));
    server.create(json!({})).sh("true");
    let baseline = eventually("things to settle", || {
        let first = measure();
        std::thread::sleep(std::time::Duration::from_millis(500));
        (measure() == first).then_some(first)
    });
    let fails_with = |code: &str| {
        let reply = server.call("POST /sandboxes", json!({ "name": "doomed" }));
        assert!(reply.code().starts_with(code), "{reply:?}");
        assert_eq!(server.get("/sandboxes")["sandboxes"], json!([]));
    };
    let is_back = |step: &str| until(&format!("the baseline after {step}"), || measure() == baseline);

    for (folder, code) in
        [("node/sandboxes", "store_failed"), ("node/pager", "store_failed"), ("node/vms", "vmm_failed")]
    {
        let (path, aside) = (server.data.join(folder), server.data.join("aside"));
        fs::rename(&path, &aside).unwrap();
        fs::write(&path, "in the way").unwrap();
        fails_with(code);
        fs::remove_file(&path).unwrap();
        fs::rename(&aside, &path).unwrap();
        is_back(folder);
    }
    set_mode(0o644);
    fails_with("vmm_failed");
    set_mode(0o755);
    is_back("a VMM that does not spawn");

    for (step, script, code) in [
        ("a VMM that exits", "exit 1", "vmm_died"),
        (
            "a restore that fails",
            r#"exec < /dev/null; for jail in "$node"/vms/*/jail; do /bin/ln -s "${jail%/jail}/outside" "$jail/devices"; done"#,
            "vmm_",
        ),
        (
            "a record that cannot be saved",
            r#"for folder in "$node"/sandboxes/*; do /bin/mkdir "$folder/record.new"; done"#,
            "store_failed",
        ),
    ] {
        fs::write(&fault, script).unwrap();
        fails_with(code);
        is_back(step);
    }

    fs::write(&fault, "exec /bin/sleep 1000").unwrap();
    std::thread::scope(|scope| {
        scope.spawn(|| fails_with("sandbox_not_found"));
        until("its VMM to start", || holdings(&server).iter().any(|held| held.starts_with("/bin/sleep")));
        assert_eq!(server.get("/sandboxes/doomed")["state"], "starting");
        server.call("DELETE /sandboxes/doomed", json!({})).ok();
    });
    is_back("a VMM that never answers");
}
