//! Either replica serves anything, whichever began it.

use super::{TLS, pinned, small, take_turn, text};
use coppice_tests::{pattern, run, sha256};
use serde_json::json;
use std::{fs, process::Command};

#[test]
fn commands_files_and_ports_are_reached_through_either_replica() {
    let cluster = take_turn();
    let team = cluster.team("either");
    let here = team.via[0].create(small(json!({ "placement": pinned("b") })));
    let there = team.via[1].own(&here.inspect());

    let content = pattern(1 << 20);
    here.put("file", content.clone());
    assert!(there.server.send(&there.route("GET /files?path=file"), &[], "").body == content);
    assert_eq!(there.sh("sha256sum < file"), format!("{}  -", sha256(&content)));

    let cat = here.start("user", "cat");
    let mut output = here.output(&cat, 0);
    there.write_stdin(&cat, "close=true", "across").ok();
    output.finish();
    assert_eq!(output.text(), "across");

    there.output(&here.start("user", "python -u -m http.server 8000"), 0).wait_for("Serving");
    let token = text(&here.call("POST /expose", json!({ "port": 8000 })).ok()["token"]);
    for replica in &team.via {
        let headers = [("coppice-sandbox", &*here.id), ("coppice-port", "8000"), ("coppice-key", &*token)];
        let reply = replica.send("GET //file", &headers, "");
        assert!(reply.status == 200 && reply.body == content, "{}", reply.status);
    }

    let [first, second] = [0, 1].map(|index| {
        let append = json!({ "argv": ["sh", "-c", "echo x >> count; wc -l < count"] });
        team.via[index]
            .send(&here.route("POST /exec"), &[("idempotency-key", "once")], append.to_string())
            .ok()
    });
    assert_eq!([&first["stdout"], &second["stdout"]], ["1\n", "1\n"]);
}

#[test]
fn a_build_uses_an_upload_to_the_other_replica_where_its_log_is_read() {
    let cluster = take_turn();
    let (team, context) = (cluster.team("builders"), tempfile::tempdir().unwrap());
    fs::write(context.path().join("greeting"), "uploaded").unwrap();
    let tar = run(Command::new("tar").args(["-c", "greeting"]).current_dir(&context), b"").stdout;
    let digest = format!("sha256:{}", sha256(&tar));
    team.via[0].send(&format!("PUT /blobs/{digest}"), &[], tar).ok();

    let dockerfile = "FROM base\nCOPY greeting /greeting\nRUN echo it was $(cat /greeting)";
    let request = json!({
        "names": ["shared"], "dockerfile": dockerfile, "context": digest, "memory_bytes": super::SMALL_BYTES,
    });
    let build = team.via[1].call("POST /builds", request).ok();
    let log = team.via[0].send(&format!("GET /builds/{}/logs", text(&build["id"])), &[], "").body;
    let log = String::from_utf8_lossy(&log);
    assert!(log.contains("it was uploaded"), "{log}");
    assert_eq!(crate::images::finish(&team.via[0], &build)["state"], "ready", "{log}");
    for node in ["a", "c"] {
        let sandbox = team.create(json!({ "template": "shared", "placement": pinned(node) }));
        assert_eq!(sandbox.sh("cat /greeting"), "uploaded");
    }
}

#[test]
fn the_cli_speaks_tls_to_a_server_that_it_can_verify() {
    let cluster = take_turn();
    let team = cluster.team("private");
    let sandbox = team.create(small(json!({})));
    let exec = |authority: &str| {
        let mut cli = team.command(&["exec", &sandbox.id, "--", "echo", "sealed"]);
        cli.env("COPPICE_URL", format!("https://{}", *TLS));
        run(cli.env("COPPICE_CA_FILE", cluster.folder.path().join(authority)), b"")
    };
    assert_eq!(exec("ca.pem").ok(), "sealed");
    let refused = exec("upstream.pem");
    assert!(
        refused.code != 0 && refused.stdout.is_empty() && refused.stderr.contains("COPPICE_CA_FILE"),
        "{refused:?}"
    );
}
