//! Guests that do their worst.

use crate::{Sandbox, Server};
use serde_json::json;

/// Each script runs as root and without end.
pub const HOSTILE: [(&str, &str); 5] = [
    (
        "A fork bomb",
        "set +e; exec 2> /dev/null; bomb() { while :; do bomb & done; }; bomb & echo -1000 > /proc/self/oom_score_adj; exec sleep infinity",
    ),
    (
        "A full disk",
        "cat /dev/zero > /fill || :; while :; do dd if=/dev/zero of=/fill bs=1M conv=notrunc 2> /dev/null || :; done",
    ),
    ("A flood of output", "exec yes"),
    ("A flood of console text", "exec yes > /dev/console"),
    (
        "A flood of connections",
        r#"exec python3 -c '
import collections, contextlib, itertools, resource, socket
resource.setrlimit(resource.RLIMIT_NOFILE, (4096, 4096))
held = collections.deque(maxlen=2000)
addresses = [socket.gethostbyname("api.test"), "203.0.113.9"]
for address in itertools.cycle(addresses):
    with contextlib.suppress(OSError):
        held.append(socket.create_connection((address, 80)))
        held[-1].send(b"GET /flood HTTP/1.1\r\nHost: api.test\r\n\r\n")
'"#,
    ),
];

/// Does `work` while a new sandbox runs the script and has its output read, and then removes that sandbox.
pub fn beside_hostile<T>(server: &Server, script: &str, work: impl FnOnce(&Sandbox<'_>) -> T) -> T {
    let grant = json!({ "allow": [{ "host": "api.test" }] });
    let hostile =
        server.create(json!({ "memory_bytes": 256 << 20, "disk_bytes": 768 << 20, "grant": grant }));
    let process = hostile.start("root", &format!("read; {script}"));
    let output = hostile.output(&process, 0);
    hostile.write_stdin(&process, "", "\n").ok();
    std::thread::scope(|scope| {
        let reader = scope.spawn(move || output.discard());
        // Dropped here, so that the reader ends after a panic too.
        let hostile = hostile;
        let done = work(&hostile);
        assert!(!reader.is_finished(), "this ended early: {script}");
        hostile.call("DELETE", json!({})).ok();
        done
    })
}
