//! A grant holds against a guest that works against it, can be replaced, and sets limits.

use crate::{ask, granted};
use coppice_tests::{GREETER_PORT, Server, TOKEN, Upstream};
use rustix::process::Signal;
use serde_json::json;
use std::fs;

#[test]
fn a_root_guest_that_changes_its_network_or_lies_about_names_reaches_nothing_more() {
    let upstream = Upstream::shared();
    upstream.also_at("192.0.2.130");
    let allow =
        json!([{ "host": "api.test", "paths": ["/open/**"] }, { "host": "git.test", "ports": [443, 8080] }]);
    let sandbox = granted(allow);
    sandbox.sh_as("root", "echo '192.0.2.130 other.test' >> /etc/hosts");
    for (arguments, expected) in [
        ("https://api.test/open/a", "hello"),
        ("http://other.test/forbidden", "host_not_granted"),
        ("--resolve api.test:443:192.0.2.130 https://api.test/forbidden", "host_not_granted"),
        ("-k --connect-to other.test:443:api.test:443 https://other.test/open/forbidden", "exit 35"),
        ("-k --connect-to other.test:443:git.test:443 https://other.test/forbidden", "exit 35"),
        ("-H 'Host: other.test' https://api.test/open/forbidden", "host_mismatch"),
        ("--http1.1 -H 'Host: api.test:8080' https://api.test/open/forbidden", "host_mismatch"),
        ("--http1.1 -H 'Host: api.test@other.test' https://api.test/open/forbidden", "malformed"),
        ("-H 'Host: other.test' http://git.test:8080/forbidden", "host_mismatch"),
        ("--request-target http://other.test/open/forbidden http://api.test/", "host_mismatch"),
        ("--proxy http://git.test:8080 http://other.test/forbidden", "host_mismatch"),
        ("--proxy http://git.test:8080 https://other.test/forbidden", "exit 56"),
        ("--proxy http://192.0.2.130:80 http://api.test/open/forbidden", "host_not_granted"),
        ("--path-as-is https://api.test/open/../forbidden", "ambiguous_path"),
        ("https://api.test/open/%2e%2e%2fforbidden", "ambiguous_path"),
        ("-H 'X-Original-URL: /forbidden' https://api.test/open/forbidden", "ambiguous_request"),
        ("https://data-in-a-name.api.test/", "exit 6"),
    ] {
        assert_eq!(ask(&sandbox, arguments), expected, "{arguments}");
    }
    // A record that servers skip must not hide the hello after it.
    sandbox.sh(r"exec 3<> /dev/tcp/git.test/443; printf '\x15\x03\x01\x00\x02\x01\x5a' >&3; cat <&3 || true");
    sandbox.assert_decided(&["deny malformed connect git.test", "deny host_mismatch connect git.test"]);

    let rerouted = "echo 'nameserver 192.0.2.130' > /etc/resolv.conf; ! getent hosts another-resolver.test
        ip rule flush; ip rule add lookup main priority 100; ip route add default dev lo; ip -6 route add default dev lo
        https_proxy=http://192.0.2.130:8080 curl -fsm 2 https://api.test/forbidden || curl -fsm 2 http://192.0.2.130/forbidden || echo stuck";
    assert_eq!(sandbox.sh_as("root", rerouted), "stuck");
    for request in
        ["GET /forbidden", "GET /open/forbidden", "DNS data-in-a-name.api.test", "DNS another-resolver.test"]
    {
        assert_eq!(upstream.count(request), 0, "{request}");
    }
    let allowed = granted(json!([{ "host": "*.granted.test" }]));
    allowed.sh("getent ahostsv4 a.granted.test");
    assert!(upstream.count("DNS a.granted.test") > 0, "the resolver hears of granted names");
}

#[test]
fn a_new_grant_closes_what_it_does_not_allow_and_outlasts_a_restart() {
    let (mut server, upstream) = (Server::private(), Upstream::shared());
    server.start();
    server.set_secret("late --host api.test --as bearer", &TOKEN);
    let raw = |host| json!({ "host": host, "ports": [GREETER_PORT] });
    let sandbox = server.create(json!({ "grant": { "allow": [{ "host": "api.test", "paths": ["/events/*"] }, raw("kept.test"), raw("cut.test")] } }));
    let start = |script: &str, first: &str| {
        let process = sandbox.start("user", script);
        let mut output = sandbox.output(&process, 0);
        output.wait_for(first);
        (process, output)
    };
    let [mut kept_stream, mut cut_stream] =
        ["kept", "cut"].map(|name| start(&format!("curl -sSN https://api.test/events/{name}"), "id: 99\n").1);
    let talk =
        |host| start(&format!("exec 3<> /dev/tcp/{host}/{GREETER_PORT}; cat <&0 >&3 & cat <&3"), "greetings");
    let [(kept, mut kept_raw), (_, mut cut_raw)] = ["kept.test", "cut.test"].map(talk);

    let file = server.folder.path().join("grant.toml");
    fs::write(&file, "\u{feff}[[allow]]\r\nhost = 'api.test'\r\npaths = ['/events/kept']\r\n[[allow]]\r\nhost = 'api.test'\r\npaths = ['/private/*']\r\nsecret = 'late'\r\n").unwrap();
    server
        .cli(&[
            "grant",
            "set",
            &sandbox.id,
            file.to_str().unwrap(),
            "--allow",
            &format!("kept.test:{GREETER_PORT}"),
        ])
        .ok();
    assert_ne!(cut_stream.finish()["exit"]["exit_code"], 0);
    assert_ne!(cut_raw.finish()["exit"]["exit_code"], 0);
    upstream.release("/events/kept");
    kept_stream.wait_for("id: 199\n");
    sandbox.write_stdin(&kept, "", "still here\n").ok();
    kept_raw.wait_for("still here");
    assert_eq!(ask(&sandbox, "https://api.test/private/${LATE_TOKEN?}"), "hello");
    sandbox.assert_decided(&[
        "allow widened grant api.test,api.test,kept.test",
        "deny host_not_granted connect cut.test",
        "deny request_not_granted connect api.test",
    ]);

    // What `show` prints is what `set` takes, and a bad grant changes nothing.
    let shown = server.cli(&["grant", "show", &sandbox.id]).ok();
    fs::write(&file, &shown).unwrap();
    server.cli(&["grant", "set", &sandbox.id, "--grant", file.to_str().unwrap()]).ok();
    assert_eq!(
        sandbox.call("PUT /grant", json!({ "grant": { "allow": [{ "host": "*" }] } })).code(),
        "invalid_grant"
    );
    assert_eq!(sandbox.call("PUT /grant", json!({})).code(), "invalid_argument");
    for (text, saying) in [("\r\n", "it is empty"), ("[allow]\nhost = 'api.test'", "two brackets")] {
        fs::write(&file, text).unwrap();
        server.cli(&["grant", "set", &sandbox.id, file.to_str().unwrap()]).fails(1, saying);
    }
    assert_eq!(server.cli(&["grant", "show", &sandbox.id]).ok(), shown);

    let kept = sandbox.keep();
    server.stop(Signal::KILL);
    server.start();
    let sandbox = server.own(&kept);
    assert_eq!(ask(&sandbox, "https://api.test/events/cut"), "request_not_granted");
    let snapshot = sandbox.snapshot();
    server.cli(&["grant", "revoke", &sandbox.id]).ok();
    sandbox.rewind(&snapshot);
    assert_eq!(ask(&sandbox, "https://api.test/private/a"), "exit 6");
    sandbox.assert_decided(&["allow narrowed grant "]);
}

#[test]
fn open_connections_end_with_their_grant() {
    let sandbox = granted(json!([{ "host": "api.test", "ports": [GREETER_PORT] }]));
    let mut output =
        sandbox.output(&sandbox.start("user", &format!("cat < /dev/tcp/api.test/{GREETER_PORT}")), 0);
    output.wait_for("greetings");
    let mut grant = sandbox.inspect()["grant"].take();
    grant["expires"] = "2s".into();
    sandbox.call("PUT /grant", json!({ "grant": grant })).ok();
    assert_eq!(output.finish()["exit"]["exit_code"], 1);
    sandbox.assert_decided(&["deny grant_expired connect api.test"]);
}

/// Prints how many of its connections were greeted.
const CONNECT_MANY: &str = "import socket, sys
def greeted(connection):
    try: return connection.recv(99) == b'greetings\\n'
    except ConnectionError: return False
address = socket.gethostbyname('api.test'), int(sys.argv[1])
def connect():
    try: return [socket.create_connection(address)]
    except ConnectionError: return []
held = [it for _ in range(int(sys.argv[2])) for it in connect()]
print(sum(map(greeted, held)))";

#[test]
fn a_sandbox_gets_no_more_connections_than_its_limit_and_its_neighbour_is_not_touched() {
    let allow = json!([{ "host": "api.test", "ports": [443, GREETER_PORT], "effect": "read" }]);
    let limited =
        Server::shared().create(json!({ "grant": { "allow": allow, "limits": { "connections": 3 } } }));
    let neighbour = granted(allow.clone());
    for (sandbox, asked, expected) in [(&limited, 10, "3"), (&neighbour, 1000, "1000")] {
        sandbox.put("many.py", CONNECT_MANY);
        assert_eq!(sandbox.sh(&format!("python many.py {GREETER_PORT} {asked}")), expected);
    }
    limited.assert_decided(&["deny too_many_connections connect api.test"]);
    assert_eq!(
        limited.call("POST /fork", json!({ "grant": { "limits": { "connections": 4 } } })).code(),
        "grant_too_wide"
    );

    // The streams of one HTTP/2 connection count too.
    limited.call("PUT /grant", json!({ "grant": { "allow": [{ "host": "api.test", "methods": ["GET"] }], "limits": { "connections": 3 } } })).ok();
    let process = limited.start("user", "curl -sZ --no-progress-meter 'https://api.test/events/many[1-4]' -o 'out#1' -w '%{stderr}%{http_code}\\n' 2>&1");
    limited.output(&process, 0).wait_for("429");
}
