//! Where a secret goes, how it changes, and what it is kept under.

use crate::{ask, granted};
use coppice_tests::{Child, Search, Server, TOKEN, Upstream, run, sha256, until};
use rustix::process::Signal;
use serde_json::{Value, json};
use std::{
    fs,
    io::{BufRead, BufReader},
    process::{Command, Stdio},
};

fn listed(server: &Server, name: &str) -> Value {
    server.get("/secrets")["secrets"]
        .as_array()
        .unwrap()
        .iter()
        .find(|it| it["name"] == name)
        .unwrap()
        .clone()
}

/// What `/digest` answers for this token.
fn digest_of(token: &str) -> String {
    sha256(format!("Bearer {token}").as_bytes())
}

#[test]
fn a_secret_rotates_at_once_and_goes_nowhere_that_its_owner_did_not_name() {
    let server = Server::shared();
    server.set_secret("turning --host api.test --as bearer --env ONE --env TWO", "the first value");
    server.set_secret("plain --host git.test --as bearer --allow-plaintext", "a plain value");
    let allow = json!([{ "host": "*.test", "paths": ["/digest", "/redirect", "/echo"], "ports": [443], "secret": "turning" }, { "host": "git.test", "ports": [80], "secret": "plain" }, { "host": "other.test", "ports": [80] }]);
    let sandbox = server.create(json!({ "grant": { "allow": allow }, "env": { "TWO": "own" } }));
    assert_eq!(sandbox.sh("echo $ONE $TWO $PLAIN_TOKEN"), "coppice-placeholder own coppice-placeholder");
    for (arguments, expected) in [
        ("https://api.test/digest", digest_of("the first value")),
        ("http://git.test/digest", digest_of("a plain value")),
        ("-L 'https://api.test/redirect?http://other.test/digest'", sha256(b"")),
        ("-L 'https://api.test/redirect?https://other.test/digest'", "secret_host_mismatch".into()),
        // A placeholder in a body is ordinary text.
        ("-d $ONE https://api.test/echo", format!("Bearer {}coppice-placeholder", "*".repeat(15))),
    ] {
        assert_eq!(ask(&sandbox, arguments), expected, "{arguments}");
    }
    server.set_secret("cloud --host *.cloud.test --as sigv4", "id:a-secret-access-key");
    let cloud = granted(json!([{ "host": "*.cloud.test", "secret": "cloud" }]));
    for (service, expected) in [("sqs", "hello"), ("sts", "secret_could_mint_keys")] {
        let signed =
            format!("--aws-sigv4 aws:amz:eu-west-1:{service} -u $AWS_ACCESS_KEY_ID:$AWS_SECRET_ACCESS_KEY");
        assert_eq!(ask(&cloud, &format!("{signed} -d body https://{service}.cloud.test/")), expected);
    }
    server.set_secret("turning", "Bearer the second value");
    assert_eq!(ask(&sandbox, "https://api.test/digest"), digest_of("the second value"));
    let (secret, audit) =
        (listed(server, "turning"), server.records(&format!("sandbox={}&kind=http", sandbox.id)));
    assert_eq!(
        (&secret["version"], &secret["env"], &secret["hosts"]),
        (&json!(2), &json!(["ONE", "TWO"]), &json!(["api.test"]))
    );
    assert_eq!(audit.last().unwrap()["secret_version"], 2);

    for (arguments, value, saying) in [
        ("nonesuch", "v", "--host"),
        ("s --host a.test --as sigv4", "only-one-part", "ACCESS_KEY_ID:SECRET_ACCESS_KEY"),
        ("s --host a.test --as bearer", "two\nlines", "one line"),
        ("s --host a.test --as bearer --env A=b", "v", "no value"),
    ] {
        run(server.command(&["secret", "set"]).args(arguments.split(' ')), value.as_bytes()).fails(1, saying);
    }
}

fn login(name: &str, rest: &str) -> Command {
    let mut command = Server::shared().command(&["secret", "login", name, "--host", "api.test"]);
    command.args(["--token-url", "https://api.test/oauth/token"]).args(rest.split(' '));
    command
}

/// Plays the browser: the provider takes the challenge for a code.
fn login_by_browser(name: &str, client: &str) {
    let mut login = login(
        name,
        &format!("--client-id {client} --scope a --scope b --authorize-url https://api.test/authorize?x=1"),
    );
    let mut login = Child::spawn(login.stderr(Stdio::piped()));
    let hint = BufReader::new(login.0.stderr.take().unwrap()).lines().next().unwrap().unwrap();
    let query: std::collections::HashMap<_, _> =
        form_urlencoded::parse(hint.split_once('?').expect(&hint).1.as_bytes()).collect();
    assert_eq!((&*query["scope"], &*query["x"]), ("a b", "1"));
    for state in ["forged", &query["state"]] {
        let code = if state == "forged" { "wrong" } else { &query["code_challenge"] };
        run(Command::new("curl").arg(format!("{}?state={state}&code={code}", query["redirect_uri"])), b"");
    }
    assert_eq!(login.line(), name);
}

#[test]
fn an_oauth_login_is_made_once_and_refreshed_by_the_host() {
    let (server, upstream) = (Server::shared(), Upstream::shared());
    let ran = run(&mut login("by-device", "--client-id app --device-url https://api.test/oauth/device"), b"");
    assert!(ran.stderr.contains("https://api.test/activate and enter WXYZ"), "{ran:?}");
    assert_eq!(ran.ok(), "by-device");
    run(&mut login("by-client", "--client-id app --client-secret-stdin"), TOKEN.as_bytes()).ok();
    run(&mut login("wrong", "--client-id app --client-secret-stdin"), b"wrong").fails(1, "invalid_client");
    login_by_browser("by-browser", "app");
    login_by_browser("ending", "once");

    let names = ["by-device", "by-client", "by-browser", "ending"];
    let sandbox = granted(
        names
            .map(|name| json!({ "host": "api.test", "paths": [format!("/digest/{name}")], "secret": name }))
            .into(),
    );
    for name in &names[..3] {
        let mut digests = Vec::new();
        until("two refreshes", || {
            // A refresh token works once, so requests that race must share one refresh.
            for digest in sandbox
                .sh(&format!(
                    "for n in 1 2 3; do echo $(curl -sS https://api.test/digest/{name}) & done; wait"
                ))
                .lines()
            {
                // On a busy machine, a token can end before it is stored. `problem` shows a real failure.
                if digest.contains("secret_unavailable") {
                    assert!(listed(server, name)["problem"].is_null());
                    continue;
                }
                assert!(upstream.oauth_tokens().iter().any(|token| digest_of(token) == digest), "{digest}");
                if !digests.iter().any(|known| known == digest) {
                    digests.push(digest.to_owned());
                }
            }
            digests.len() >= 3
        });
        assert!(listed(server, name)["problem"].is_null());
    }
    until("the login to end", || ask(&sandbox, "https://api.test/digest/ending") == "secret_unavailable");
    assert!(server.cli(&["secret", "ls"]).ok().contains("invalid_grant"));

    let tokens = upstream.oauth_tokens();
    let mut search = Search::of(tokens.iter().map(String::as_str).chain([*TOKEN, "by-browser"]));
    for name in ["catalog.db", "catalog.db-wal", "audit.jsonl"] {
        search.look("the data directory", &fs::read(server.data.join(name)).unwrap());
    }
    search.look("the log", server.log().as_bytes());
    assert_eq!(Vec::from_iter(search.found), ["by-browser in the data directory"]);

    // The provider's address gets the check that a guest's would.
    let request = json!({ "hosts": ["a.test"], "client_id": "app", "token_url": "https://a.test/", "device_url": format!("https://{}/", server.address) });
    let refused = server.call("POST /secrets/own/login", request).json();
    assert!(refused["error"]["message"].as_str().unwrap().contains("Coppice's own"), "{refused}");
}

#[test]
fn the_master_key_comes_from_a_file_a_systemd_credential_or_the_keychain() {
    let mut server = Server::private();
    let (folder, own) = (server.folder.path().to_owned(), server.data.join("master-key"));
    server.start();
    server.set_secret("kept --host api.test --as bearer", &TOKEN);
    server.stop(Signal::INT);

    let bus = format!("unix:path={}/bus", folder.display());
    let in_session = |command: &mut Command| {
        command
            .env("DBUS_SESSION_BUS_ADDRESS", &bus)
            .env("XDG_DATA_HOME", &folder)
            .env("XDG_RUNTIME_DIR", &folder);
    };
    let mut daemon = Command::new("dbus-daemon");
    in_session(daemon.args(["--session", "--print-address", "--address", &bus]).stderr(Stdio::null()));
    let mut daemon = Child::spawn(&mut daemon);
    daemon.line();
    let mut keyring = Command::new("sh");
    in_session(keyring.args([
        "-c",
        "printf password | gnome-keyring-daemon --unlock --components=secrets > /dev/null 2>&1",
    ]));
    run(&mut keyring, b"").ok();

    let up = |server: &Server, source: &str| {
        let mut up = server.up();
        in_session(up.env("COPPICE_SERVER_MASTER_KEY", source).env("CREDENTIALS_DIRECTORY", &folder));
        up
    };
    server.start_as(up(&server, "keychain"));
    server.stop(Signal::INT);
    let (moved, wrong) = (folder.join("moved"), folder.join("wrong"));
    fs::write(&moved, format!("\u{feff}{}\r\n", fs::read_to_string(&own).unwrap())).unwrap();
    fs::write(&wrong, "ab".repeat(32)).unwrap();
    fs::remove_file(&own).unwrap();

    run(&mut server.up(), b"").fails(1, "master-key is missing");
    for (source, saying) in [
        ("systemd:wrong", "not the one"),
        ("systemd:config.toml", "64 hex digits"),
        ("systemd:absent", "No such file"),
    ] {
        run(&mut up(&server, source), b"").fails(1, saying);
    }
    for source in ["keychain", "systemd:moved", moved.to_str().unwrap()] {
        server.start_as(up(&server, source));
        let sandbox =
            server.create(json!({ "grant": { "allow": [{ "host": "api.test", "secret": "kept" }] } }));
        assert_eq!(ask(&sandbox, "https://api.test/private/kept"), "hello", "{source}");
        drop(sandbox);
        server.stop(Signal::INT);
    }
}
