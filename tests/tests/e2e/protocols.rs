//! What the gate carries, and how it reaches upstreams.

use crate::{ask, granted};
use coppice_tests::{Child, GREETER_PORT, Sandbox, Server, TOKEN, Upstream, until};
use serde_json::{Value, json};
use std::{collections::HashSet, fs, net::TcpStream, process::Command};

/// What the upstream saw of each request.
fn seen(sandbox: &Sandbox<'_>, script: &str) -> Vec<Value> {
    sandbox.sh(script).lines().map(|line| serde_json::from_str(line).expect(line)).collect()
}

#[test]
fn both_http_versions_pass_with_their_paths_as_sent_over_pooled_verified_connections() {
    let sandbox =
        granted(json!([{ "host": "*.test", "ports": [80, 443, 8080], "paths": ["/seen/**", "/echo"] }]));
    let target = "/seen/@scope%2Fname//a;b%7e?q=%2e%2e/+&&";
    for (options, origin, http2) in [
        ("--http1.1", "https://api.test", false),
        ("--http1.0 --no-alpn -H Host:", "https://api.test", false),
        ("--http2", "https://api.test", true),
        ("--http2", "https://old.test", false),
        ("--http2", "http://api.test:8080", false),
        ("--http2-prior-knowledge", "http://api.test:8080", true),
    ] {
        let request = seen(&sandbox, &format!("curl -sS {options} '{origin}{target}'")).remove(0);
        assert_eq!(
            (&request["target"], &request["http2"]),
            (&json!(target), &json!(http2)),
            "{options} {origin}"
        );
    }
    assert_eq!(
        seen(&sandbox, "curl -sS -H 'Cookie: a=1' -H 'Cookie: b=2' https://old.test/seen")[0]["cookie"],
        "a=1; b=2"
    );
    for version in ["--http1.1", "--http2"] {
        let requests =
            seen(&sandbox, &format!("for n in 1 2 3; do curl -sS {version} https://other.test/seen; done"));
        assert_eq!(
            requests.iter().map(|it| it["peer"].to_string()).collect::<HashSet<_>>().len(),
            1,
            "{requests:?}"
        );
        sandbox.sh(&format!("head -c 3M /dev/urandom > body; curl -sS {version} -T - https://old.test/echo < body | cmp - body"));
    }
    let refused = sandbox.sh("curl -sS https://impostor.test/seen/impostor");
    assert!(refused.contains("upstream_failed") && refused.contains("certificate"), "{refused}");
    assert_eq!(Upstream::shared().count("GET /seen/impostor"), 0);
}

#[test]
fn raw_tcp_and_ipv6_go_by_name_and_by_range() {
    let upstream = Upstream::shared();
    ["192.0.2.7", "2001:db8::6"].into_iter().for_each(|address| upstream.also_at(address));
    let ports = json!([80, 443, GREETER_PORT]);
    let allow =
        ["*.test", "192.0.2.0/28", "2001:db8::/120"].map(|host| json!({ "host": host, "ports": ports }));
    let sandbox =
        Server::shared().create(json!({ "grant": { "allow": allow, "deny": [{ "host": "192.0.2.8" }] } }));
    sandbox.put("upstream.pem", upstream.authority());
    for host in ["api.test", "six.test", "both.test", "192.0.2.7", "2001:db8::6"] {
        let talk =
            format!("exec 3<> /dev/tcp/{host}/{GREETER_PORT}; head -1 <&3; echo back >&3; head -1 <&3");
        assert_eq!(sandbox.sh(&talk), "greetings\nback", "{host}");
    }
    for (url, expected) in [
        ("https://six.test", "hello"),
        ("https://[2001:db8::6]", "hello"),
        ("http://[2001:db8::6]", "hello"),
        ("http://192.0.2.7", "hello"),
        ("http://192.0.2.8", "denied_by_rule"),
        ("http://192.0.2.17", "host_not_granted"),
        ("http://[2001:db8::100]", "host_not_granted"),
        ("http://missing.test", "exit 6"),
    ] {
        assert_eq!(ask(&sandbox, &format!("--cacert upstream.pem '{url}'")), expected, "{url}");
    }
    assert!(sandbox.sh("(echo > /dev/udp/2001:db8::6/123) 2>&1 || true").contains("unreachable"));
}

#[test]
fn the_gate_goes_through_a_company_proxy_that_guests_cannot_reach() {
    let mut server = Server::private();
    let (settings, log) =
        (server.folder.path().join("tinyproxy.conf"), server.folder.path().join("tinyproxy.log"));
    let lines = format!(
        "Port 3128\nListen 127.0.0.1\nBasicAuth gate pass-word\nConnectPort 443\nLogLevel Connect\nLogFile {log:?}\n"
    );
    fs::write(&settings, lines).unwrap();
    let _proxy = Child::spawn(Command::new("tinyproxy").arg("-dc").arg(&settings));
    until("the proxy", || TcpStream::connect("127.0.0.1:3128").is_ok());
    server.configure_gate(
        "proxy = 'http://gate:pass%2dword@127.0.0.1:3128'\nno_proxy = ['near.test']\nproxy_resolves = true",
    );
    server.start();
    server.set_secret("api --host opened.test --as bearer", &TOKEN);
    let allow = json!([{ "host": "*.test", "ports": [80, 443, 3128, GREETER_PORT] }, { "host": "opened.test", "secret": "api" }]);
    let sandbox = server.create(json!({ "grant": { "allow": allow } }));
    sandbox.put("upstream.pem", Upstream::shared().authority());

    sandbox.sh("getent ahostsv4 unasked.test");
    assert_eq!(Upstream::shared().count("DNS unasked.test"), 0);
    for (arguments, line) in [
        ("https://opened.test/private/a", Some("CONNECT opened.test:443")),
        ("--cacert upstream.pem https://passed.test/", Some("CONNECT passed.test:443")),
        ("http://plain.test/a", Some("GET http://plain.test/a")),
        ("http://near.test/", None),
    ] {
        assert_eq!(ask(&sandbox, arguments), "hello", "{arguments}");
        line.into_iter().for_each(|line| until(line, || fs::read_to_string(&log).unwrap().contains(line)));
    }
    assert!(!fs::read_to_string(&log).unwrap().contains("near.test"));
    assert_eq!(ask(&sandbox, "http://near.test:3128/"), "address_closed");
    sandbox.sh(&format!("cat < /dev/tcp/far.test/{GREETER_PORT} || true"));
    sandbox.assert_decided(&["allow granted connect far.test the proxy answered 403 Forbidden"]);

    // Unless it is trusted with names, it gets the address that the gate checked.
    drop(sandbox);
    server.stop(rustix::process::Signal::INT);
    let mut up = server.up();
    up.env("COPPICE_GATE_PROXY_RESOLVES", "false");
    server.start_as(up);
    assert_eq!(
        ask(&server.create(json!({ "grant": { "allow": allow } })), "https://opened.test/private/a"),
        "hello"
    );
    until("a tunnel by address", || fs::read_to_string(&log).unwrap().contains("CONNECT 127.0.0.1:443"));
}

#[test]
fn running_programs_and_old_snapshots_still_trust_the_gate_after_a_rotation() {
    let mut server = Server::private();
    server.start();
    let grant = json!({ "allow": [{ "host": "api.test", "methods": ["GET"] }] });
    let sandbox = server.create(json!({ "grant": grant }));
    // As a program that read its roots before the rotation.
    sandbox.put("first.pem", server.cli(&["ca", "show"]).ok());
    let snapshot = sandbox.snapshot();
    let rotate = |arguments: &[&str]| {
        let old = server.cli(&["ca", "show"]).ok();
        server.cli(arguments).ok();
        let new = server.cli(&["ca", "show"]).ok();
        until("the guest's roots to change", || sandbox.sh("tail -30 $SSL_CERT_FILE").contains(&new));
        assert!(!sandbox.sh("cat $SSL_CERT_FILE").contains(&old));
        assert_eq!(ask(&sandbox, "https://api.test/"), "hello");
    };
    for _ in 0..2 {
        rotate(&["ca", "rotate"]);
        assert_eq!(ask(&sandbox, "--cacert first.pem --capath /none https://api.test/"), "hello");
    }
    let strictly = "openssl s_client -connect api.test:443 -showcerts < /dev/null > chain.pem
        openssl verify -x509_strict -purpose sslserver -verify_hostname api.test chain.pem
        openssl verify -x509_strict -no-CApath -no-CAstore -CAfile first.pem -untrusted chain.pem chain.pem";
    assert_eq!(sandbox.sh(strictly), "chain.pem: OK\nchain.pem: OK");
    rotate(&["ca", "rotate", "--no-bridge"]);
    assert_eq!(ask(&sandbox, "--cacert first.pem --capath /none https://api.test/"), "exit 60");

    let authority = server.get("/authority");
    drop(sandbox);
    server.stop(rustix::process::Signal::INT);
    server.start();
    assert_eq!(server.get("/authority"), authority);
    assert_eq!(
        ask(&server.create(json!({ "snapshot": snapshot, "grant": grant })), "https://api.test/"),
        "hello"
    );
}
