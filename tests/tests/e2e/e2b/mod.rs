//! E2B's published clients, run unmodified after `eval "$(coppice env)"`. The files beside this one drive them.

use crate::images::Workshop;
use coppice_tests::{Registry, Server, TOKEN, Upstream, cached, coppice, run, until};
use serde_json::json;
use std::{fs, net::TcpListener, path::Path, process::Command, sync::LazyLock};

/// It counts as public. Only this network namespace has it.
const PUBLIC_ADDRESS: &str = "192.175.48.7";

/// Leaves an authority in `ca.pem` and, from it, a certificate for every name under `e2b.test`.
const CERTIFICATE: &str = "
    new() { openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 2 \"$@\"; }
    new -subj /CN=authority -keyout ca.key -out ca.pem -addext keyUsage=keyCertSign
    new -subj /CN=e2b -keyout key.pem -out cert.pem -CA ca.pem -CAkey ca.key \
        -addext 'subjectAltName=DNS:*.e2b.test' -addext basicConstraints=CA:FALSE";

fn shell(server: &Server, script: &str) -> Command {
    let mut bash = Command::new("bash");
    bash.args(["-ec", script]).current_dir(&server.folder);
    bash
}

fn with_tls() -> Server {
    let server = Server::private();
    run(&mut shell(&server, CERTIFICATE), b"").ok();
    let (path, port) = (
        server.folder.path().join("config.toml"),
        TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap(),
    );
    let settings = format!(
        "[server]\ndomain = 'e2b.test'\n[tls]\nlisten = '{port}'\ncertificate = 'cert.pem'\nkey = 'key.pem'\n"
    );
    fs::write(&path, fs::read_to_string(&path).unwrap() + &settings).unwrap();
    server
}

fn server() -> &'static Server {
    static SERVER: LazyLock<Server> = LazyLock::new(|| {
        let mut server = with_tls();
        Upstream::shared().also_at(PUBLIC_ADDRESS);
        let authorities = Registry::shared().certificate() + Upstream::shared().authority();
        fs::write(server.folder.path().join("upstream.pem"), authorities).unwrap();
        Workshop::new().sh("with_bash e2b; push e2b");
        server.start();
        server
    });
    &SERVER
}

/// Runs a shell line in the environment that a user would have, but for the tests' own facts.
fn as_a_user(server: &Server, line: &str) -> String {
    let mut bash = shell(server, &format!("eval \"$(\"$COPPICE\" env)\"; {line}"));
    let (authority, here) =
        (server.folder.path().join("ca.pem"), Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/e2e/e2b"));
    bash.env("COPPICE", coppice().get_program())
        .env("COPPICE_DATA_DIR", &server.data)
        .env("HOME", server.folder.path());
    bash.envs(["SSL_CERT_FILE", "NODE_EXTRA_CA_CERTS", "CURL_CA_BUNDLE"].map(|name| (name, &authority)));
    bash.envs([
        ("HERE", here),
        ("CLIENTS", cached("test-e2b")),
        ("NODE", cached("test-tools/root/bin/node")),
    ]);
    bash.envs([
        ("REGISTRY", &*Registry::shared().basic),
        ("TOKEN", *TOKEN),
        ("PUBLIC_ADDRESS", PUBLIC_ADDRESS),
    ]);
    run(bash.env("PYTHONDONTWRITEBYTECODE", "1"), b"").ok()
}

#[track_caller]
fn pytest(server: &Server, client: &str, files: &[&str]) {
    let files: String = files.iter().map(|name| format!(" \"$HERE\"/test_{name}.py")).collect();
    let summary = as_a_user(
        server,
        &format!("\"$CLIENTS\"/{client}/bin/python -m pytest -q -p no:cacheprovider --tb=short{files}"),
    );
    assert!(summary.contains(" passed") && !summary.contains("skipped"), "{summary}");
}

const EVERY_GENERATION: [&str; 5] = ["lifecycle", "inside", "network", "templates", "addressing"];

#[test]
fn the_python_sdk_of_the_first_generation() {
    pytest(server(), "old", &EVERY_GENERATION);
}

#[test]
fn the_newest_python_sdk() {
    pytest(server(), "new", &[&EVERY_GENERATION[..], &["newest"]].concat());
}

#[test]
fn the_code_interpreter() {
    pytest(server(), "new", &["interpreter"]);
}

#[test]
fn the_javascript_sdk() {
    let summary = as_a_user(
        server(),
        r#"cp "$HERE"/sdk.mjs .; ln -s "$CLIENTS"/js/node_modules .; "$NODE" --test-reporter=tap sdk.mjs"#,
    );
    assert!(summary.contains("# fail 0") && summary.contains("# skipped 0"), "{summary}");
}

#[test]
fn inspects_self_check() {
    pytest(server(), "new", &["inspect"]);
}

#[test]
fn a_team_narrows_egress_and_a_renewed_certificate_is_served() {
    let mut server = with_tls();
    server.start();
    pytest(&server, "new", &["team"]);

    let health = || as_a_user(&server, r#"curl -s "https://api.$E2B_DOMAIN/health" || echo refused"#);
    assert_eq!(health(), "ok");
    run(&mut shell(&server, CERTIFICATE), b"").ok();
    assert_eq!(health(), "ok", "only the new authority is trusted now");

    let sandbox = server.create(json!({ "paused_ttl_seconds": 1 }));
    server.cli(&["pause", "--disk-only", &sandbox.id]).ok();
    until("its deletion", || server.get("/sandboxes")["sandboxes"] == json!([]));
}
