//! What is done to break the whole: hostile guests, input past the limits, generated requests and a soak.

mod model;
mod soak;

use crate::{govern::team, small, text};
use coppice_tests::{HOSTILE, Server, beside_hostile, cached, limits, run, status_kib, until};
use serde_json::json;
use std::{fs, path::Path, process::Command};

/// At their limits: one is slow, and the others have theirs in bytes.
const UNTRIED: [&str; 4] = ["Forks", "Arguments", "Bytes of stdin", "A policy's statements"];
/// For what has a fixed size in the server: recent chunks take 32 MiB, each of SQLite's connections 2, and each heap keeps up to 4.
const CACHES_MIB: usize = 96;

/// Of the server and of the pager.
fn memory_mib(server: &Server) -> [usize; 2] {
    [server.pid(), server.pager()].map(|pid| status_kib(pid, "RssAnon") >> 10)
}

#[test]
fn what_is_past_a_limit_is_refused_and_told_the_limit() {
    let team = team("past-limits");
    let sandbox = team.create(small());
    let unclear = |limit: &limits::Sized| {
        let reply = limit.request(&sandbox, limit.past)();
        let error = reply.json()["error"].take();
        let is_clear = (400..500).contains(&reply.status)
            && error["retryable"] == false
            && text(&error["message"]).contains(limit.mention);
        (!is_clear).then(|| format!("{}: {} {error}", limit.what, reply.status))
    };
    assert_eq!(Vec::from_iter(limits::sized().iter().filter_map(unclear)), [""; 0]);
    for limit in limits::sized().iter().filter(|it| it.usual.is_some() && !UNTRIED.contains(&it.what)) {
        assert_eq!(limit.request(&sandbox, limit.past - 1)().code(), "ok", "{}", limit.what);
    }
    assert_eq!(sandbox.sh("echo unharmed"), "unharmed");
}

#[test]
fn a_hostile_guest_can_be_snapshotted_and_removed_and_its_neighbour_goes_on() {
    let mut server = Server::private();
    server.start();
    let neighbour = server.create(small());
    let memory = memory_mib(&server);
    for (name, script) in HOSTILE {
        beside_hostile(&server, script, |hostile| {
            for round in 0..20 {
                assert_eq!(neighbour.sh(&format!("sleep 0.2; echo {round}")), round.to_string(), "{name}");
            }
            assert!(memory_mib(&server)[0] <= memory[0] + CACHES_MIB, "{name}");
            hostile.snapshot();
            assert!(hostile.log().len() < 600 << 10, "{name}");
        });
    }
    until("their VMs to go", || fs::read_dir(server.data.join("node/vms")).unwrap().count() == 1);
}

#[test]
fn no_request_that_schemathesis_makes_gets_a_5xx() {
    let mut server = Server::private();
    server.start();
    let quota = json!({ "quota": { "sandboxes": 3, "memory_bytes": 2_u64 << 30 } });
    server.call("PUT /teams/default/quota", quota).ok();
    let sandbox = server.create(small());
    server.call("POST /teams", json!({ "name": "spare" })).ok();
    server.call("PUT /secrets/known", json!({ "hosts": ["a.test"], "scheme": "bearer", "value": "v" })).ok();
    server.cli(&["volume", "create", "known", "--size", "64m"]).ok();
    let manifest = json!({ "goal": "Wait", "instructions": "Wait", "model": { "url": "https://a.test/v1", "name": "m" } });
    server.call("PUT /agents/known", json!({ "manifest": manifest })).ok();
    let known = json!({
        "sandboxes": sandbox.id, "snapshots": sandbox.snapshot(), "processes": sandbox.start("user", "exec cat < /dev/null"),
        "templates": "base", "secrets": "known", "volumes": "known", "teams": "spare", "agents": "known",
    });
    let spared = json!([sandbox.id, server.get("/keys")["keys"][0]["id"], server.team(), "default", "local"]);

    let mut schemathesis = Command::new(cached("test-schema/bin/schemathesis"));
    schemathesis.args(["run", &format!("http://{}/api/v1/openapi.json", server.address), "--header"]);
    schemathesis.arg(format!("Authorization: Bearer {}", server.key)).current_dir(&server.folder);
    // Events are followed without end.
    let options = "--checks not_a_server_error --phases coverage,fuzzing --max-examples 25 --exclude-path /api/v1/events \
                   --generation-with-security-parameters false --generation-database none --no-shrink \
                   --suppress-health-check all --warnings off --request-timeout 300 --no-color --seed";
    schemathesis.args(options.split(' ')).arg(std::env::var("COPPICE_TEST_SEED").unwrap_or("1".into()));
    let hooks = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/e2e/abuse/schema_hooks.py");
    schemathesis.env("SCHEMATHESIS_HOOKS", hooks).env("PYTHONDONTWRITEBYTECODE", "1");
    let summary =
        run(schemathesis.env("KNOWN", known.to_string()).env("SPARED", spared.to_string()), b"").ok();
    println!("{summary}");
    // It was not locked out on the way.
    assert_eq!(sandbox.inspect()["id"], sandbox.id);
}
