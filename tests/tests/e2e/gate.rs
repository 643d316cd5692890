//! What leaves a sandbox, and what does not. These cases run on both VMMs.

use crate::{assert_same, granted, numbers, sandbox};
use aws_lc_rs::digest::{Context, SHA256};
use coppice_tests::{EVENTS, STAGES, Server, TOKEN, Upstream, download_piece, event, rounds, until};
use serde_json::{Value, json};
use std::{env, thread::scope};

const CURL_RESET: i32 = 56;

#[test]
fn the_gate_adds_a_secret_and_masks_its_echo() {
    Server::shared().set_secret("api --host api.test --as bearer", &TOKEN);
    let sandbox = granted(
        json!([{ "host": "api.test", "methods": ["GET"], "paths": ["/private/**", "/echo"], "secret": "api" }]),
    );
    assert_eq!(
        sandbox.sh(r#"curl -sS -H "Authorization: Bearer ${API_TOKEN?}" 'https://api.test/private/a?key=1'"#),
        "hello"
    );
    let echoed = sandbox.sh("curl -sSi https://api.test/echo");
    assert_eq!(echoed.matches(&format!("Bearer {}", "*".repeat(TOKEN.len()))).count(), 2, "{echoed}");
    for (arguments, code) in [
        ("-X DELETE https://api.test/private/a", "request_not_granted"),
        ("http://api.test/private/a", "secret_needs_tls"),
        ("-H 'Host: other.test' https://api.test/private/a", "host_mismatch"),
    ] {
        let answer = sandbox.sh(&format!("curl -sS -w '%{{http_code}}' {arguments}"));
        let refusal: Value = serde_json::from_str(answer.strip_suffix("403").expect(&answer)).unwrap();
        assert_eq!(refusal["error"]["code"], code);
        assert!(
            sandbox
                .server
                .cli(&["audit", "ls", "--sandbox", &sandbox.id])
                .ok()
                .contains(refusal["error"]["decision"].as_str().unwrap())
        );
    }
    assert_eq!(
        (Upstream::shared().count("GET /private/a"), Upstream::shared().count("DELETE /private/a")),
        (1, 0)
    );
    let seen = sandbox.decisions();
    assert_eq!(
        seen[..2],
        ["allow granted resolve api.test", "allow granted http api.test GET /private/a api 200"]
    );

    sandbox.server.cli(&["secret", "rm", "api"]).ok();
    assert!(sandbox.sh("curl -sS https://api.test/private/a").contains("secret_unavailable"));
}

#[test]
fn with_no_grant_nothing_leaves() {
    let sandbox = sandbox();
    assert_eq!(sandbox.sh("curl -s https://api.test/ungranted || echo $?"), "6");
    assert_eq!(sandbox.sh("ls /sys/class/net"), "lo");
    assert_eq!(sandbox.decisions(), ["deny host_not_granted resolve api.test"]);
    assert_eq!(Upstream::shared().count("GET /ungranted"), 0);
}

#[test]
fn a_granted_host_is_reached_untouched_and_only_as_granted() {
    let sandbox = granted(json!([{ "host": "api.test" }]));
    sandbox.put("upstream.pem", Upstream::shared().authority());
    // Only the upstream's own certificate is trusted here, so the gate cannot have opened this.
    assert_eq!(
        sandbox.sh("curl -sS --cacert upstream.pem --capath /none https://api.test/ http://api.test/"),
        "hellohello"
    );
    assert_eq!(
        sandbox.sh("curl -sk --connect-to other.test:443:api.test:443 https://other.test/fronted || echo $?"),
        "35"
    );
    assert_eq!(
        sandbox.sh("exec 3<> /dev/tcp/api.test/22; cat <&3 2>&1 || true"),
        "cat: -: Connection reset by peer"
    );
    assert!(sandbox.sh("(echo > /dev/udp/api.test/123) 2>&1 || true").contains("unreachable"));

    let seen = sandbox.decisions();
    for expected in [
        "allow granted connect api.test connected",
        "allow granted http api.test GET / 200",
        "deny host_mismatch connect api.test",
        "deny port_not_granted connect api.test",
    ] {
        assert!(seen.iter().any(|decision| decision == expected), "{expected} is not in {seen:#?}");
    }
    assert_eq!(Upstream::shared().count("GET /fronted"), 0);
}

#[test]
fn a_nested_network_namespace_reaches_the_gate_and_its_own_bridge() {
    let sandbox = granted(json!([{ "host": "api.test" }]));
    let container = "ip netns add c; ip link add bridge0 type bridge; ip link add outer type veth peer name eth0 netns c
        printf 'link set outer master bridge0 up\naddress add 172.17.0.1/16 dev bridge0\nlink set bridge0 up' | ip -batch -
        printf 'address add 172.17.0.2/16 dev eth0\nlink set eth0 up\nroute add default via 172.17.0.1' | ip -n c -batch -
        ip netns exec c curl -sS http://api.test/nested; echo
        ip netns exec c curl -s http://other.test/nested || echo $?
        ip netns exec c curl -s http://172.17.0.1:9/ || echo $?";
    assert_eq!(sandbox.sh_as("root", container), "hello\n6\n7");
    assert_eq!(
        sandbox.decisions(),
        [
            "allow granted resolve api.test",
            "allow granted http api.test GET /nested 200",
            "deny host_not_granted resolve other.test"
        ]
    );
}

#[test]
fn a_download_an_event_stream_and_a_command_are_not_disturbed_by_snapshots_or_forks() {
    let mebibytes = env::var("COPPICE_TEST_DOWNLOAD_MIB").map_or(4, |size| size.parse().unwrap());
    let (sandbox, upstream) =
        (granted(json!([{ "host": "api.test", "methods": ["GET"] }])), Upstream::shared());
    let paths = [format!("/download/{mebibytes}"), "/events/snapshots".into()];
    let download =
        sandbox.start("user", &format!("set -o pipefail; curl -sS https://api.test{} | sha256sum", paths[0]));
    let mut events = sandbox
        .output(&sandbox.start("user", &format!("curl -sSN --http1.1 https://api.test{}", paths[1])), 0);
    let counter = sandbox.start("user", "read -r _; seq 1000000");
    let mut counting = sandbox.output(&counter, 0);
    sandbox.write_stdin(&counter, "", "go\n").ok();
    until("the download to start", || upstream.count(&format!("GET {}", paths[0])) == 1);

    let release = || paths.iter().for_each(|path| upstream.release(path));
    for stage in 1..STAGES - 1 {
        // The server has sent nothing more, so the gate cannot be waiting to fill a buffer.
        events.wait_for(&format!("id: {}\n", stage * EVENTS / STAGES - 1));
        counting.nth(3).unwrap();
        release();
        sandbox.snapshot();
    }
    let fork = sandbox.fork(1).remove(0);
    release();

    let (mut hashed, mut hash) = (sandbox.output(&download, 0), Context::new(&SHA256));
    (0..16 * mebibytes).for_each(|index| hash.update(&download_piece(index)));
    for (output, expected) in [
        (&mut hashed, format!("{}  -\n", hex::encode(hash.finish()))),
        (&mut events, String::from_utf8((0..EVENTS).flat_map(event).collect()).unwrap()),
        (&mut counting, numbers(1_000_000)),
    ] {
        let last = output.finish();
        assert_eq!(last["exit"]["exit_code"], 0, "{last}\n{}", sandbox.log());
        assert_same(&output.text(), &expected);
    }
    // The connection stayed with the parent, and the fork's copy was told so.
    assert_eq!(fork.output(&download, 0).finish()["exit"]["exit_code"], CURL_RESET);
    assert_eq!(upstream.count(&format!("GET {}", paths[0])), 1);
}

/// Keeps one connection, and makes another when that fails, as a pooling client does.
const POOLING_CLIENT: &str = r#"mkfifo ask tell
    get() { printf 'GET /pooled HTTP/1.1\r\nHost: api.test\r\n\r\n' >&3 && while read -r -d o text <&3; do [[ $text = *hell ]] && return; done; return 1; }
    (trap '' PIPE; while read -r _ < ask; do get || { exec 3<> /dev/tcp/api.test/80; get; }; echo $? > tell; done) &> /dev/null &"#;

#[test]
fn the_first_request_after_a_rewind_does_not_hang_on_a_pooled_connection() {
    let sandbox = granted(json!([{ "host": "api.test" }]));
    let request = || assert_eq!(sandbox.sh("echo > ask; read -r status < tell; echo $status"), "0");
    sandbox.sh(POOLING_CLIENT);
    request();
    let snapshot = sandbox.snapshot();
    for _ in 0..rounds(100) {
        sandbox.rewind(&snapshot);
        request();
    }
    assert_eq!(Upstream::shared().count("GET /pooled"), rounds(100) + 1);
}

/// Freezes guest-init while a POST waits in its accept queue.
const QUEUED_POST: &str = r#"read -r address _ < <(getent ahostsv4 api.test)
    cd /sys/fs/cgroup; mkdir frozen; echo 1 > frozen/cgroup.procs; echo 1 > frozen/cgroup.freeze
    until grep -q 'frozen 1' frozen/cgroup.events; do :; done
    exec 3<> /dev/tcp/$address/80
    printf 'POST /queued HTTP/1.1\r\nHost: api.test\r\nContent-Length: 0\r\n\r\n' >&3
    echo the POST is queued > /dev/console; sleep 6; echo 0 > frozen/cgroup.freeze
    read -r answer <&3; echo $answer"#;

#[test]
fn forks_do_not_send_the_request_that_their_parent_had_queued() {
    let parent = granted(json!([{ "host": "api.test" }]));
    let process = parent.start("root", QUEUED_POST);
    until("the POST to be queued", || parent.log().contains("the POST is queued"));
    let forks = scope(|scope| {
        let forks = scope.spawn(|| parent.fork(8));
        until("the fork's snapshot", || parent.log().contains("took snapshot"));
        assert_eq!(Upstream::shared().count("POST /queued"), 0, "the POST left before the fork");
        forks.join().unwrap()
    });
    parent.output(&process, 0).wait_for("200 OK");
    forks.iter().for_each(|fork| assert_eq!(fork.output(&process, 0).finish()["exit"]["exit_code"], 1));
    assert_eq!(Upstream::shared().count("POST /queued"), 1);
}

#[test]
fn rewind_reports_what_it_cannot_undo_and_authority_only_narrows() {
    let sandbox = granted(json!([{ "host": "api.test" }, { "host": "other.test" }]));
    sandbox.sh("curl -sS -d x http://api.test/before");
    let snapshot = sandbox.snapshot();
    sandbox.sh("curl -sS http://api.test/read --next -d x http://api.test/after");
    let effects = sandbox.rewind(&snapshot)["effects_not_undone"].take();
    assert_eq!(
        (effects.as_array().unwrap().len(), &effects[0]["path"], &effects[0]["effect"]),
        (1, &json!("/after"), &json!("irreversible"))
    );

    let fork = |host| sandbox.call("POST /fork", json!({ "grant": { "allow": [{ "host": host }] } }));
    assert_eq!(fork("*.test").code(), "grant_too_wide");
    let narrow = sandbox.server.own(&fork("other.test").ok()["sandboxes"][0]);
    let reach = "for host in api other; do curl -s http://$host.test/ | grep -c hello || true; done";
    assert_eq!(narrow.sh(reach), "0\n1");
    // A snapshot carries no grant.
    assert_eq!(sandbox.server.create(json!({ "snapshot": snapshot })).sh(reach), "0\n0");
}
