//! Real, unmodified tools in a guest that holds no secret.

use coppice_tests::{Child, Sandbox, Search, Server, TOKEN, Upstream, cached, run, sha256, until};
use serde_json::json;
use std::{env, fs, net::TcpStream, path::Path, process::Command};

const CANARY: &str = "planted-canary-4711";

fn equip(sandbox: &Sandbox<'_>) {
    sandbox.put("/tmp/tools.squashfs", fs::read(cached("test-tools/tools.squashfs")).unwrap());
    sandbox.sh_as(
        "root",
        "mount -o loop,ro /tmp/tools.squashfs /opt; ln -s /opt/bin/{node,npm,psql} /usr/local/bin",
    );
}

/// PostgreSQL will not run as root, so it gets a user namespace in which it is someone else.
fn postgres(folder: &Path) -> Child {
    let program = |name: &str| {
        let mut command = Command::new("unshare");
        command.args(["--map-user=1000", "--map-group=1000"]).arg(cached("test-tools/root/bin").join(name));
        command.arg("-D").arg(folder.join("database"));
        command
    };
    run(program("initdb").args(["--no-sync", "--auth=trust", "--username=postgres", "--no-locale"]), b"")
        .ok();
    let server =
        Child::spawn(program("postgres").args(["-h", "127.0.0.1", "-k", "", "-c", "log_min_messages=fatal"]));
    until("PostgreSQL", || TcpStream::connect("127.0.0.1:5432").is_ok());
    server
}

#[test]
fn real_tools_work_unmodified_and_leave_no_secret_anywhere() {
    let (mut server, upstream, folder) =
        (Server::private(), Upstream::shared(), tempfile::tempdir().unwrap());
    server.start();
    run(Command::new("bash").args(["-c", include_str!("packages.sh")]).current_dir(&folder), b"").ok();
    upstream.serve_repository("tools.git", &folder.path().join("repository"));
    upstream.serve_files(folder.path());
    let _database = postgres(folder.path());

    let aws_secret = env::var("AWS_SECRET_ACCESS_KEY").unwrap();
    server.set_secret(
        "aws --host s3.test --as sigv4",
        &format!("[default]\r\naws_access_key_id = coppice\r\naws_secret_access_key = {aws_secret}"),
    );
    let mut allow =
        vec![json!({ "host": "db.test", "ports": [5432] }), json!({ "host": "s3.test", "secret": "aws" })];
    for (name, host, scheme) in [
        ("git", "git.test", "basic:git"),
        ("pip", "pip.test", "basic:git"),
        ("npm", "npm.test", "bearer"),
        ("apt", "apt.test", "basic:git"),
        ("api", "api.test", "bearer"),
        ("openai-api-key", "openai.test", "bearer"),
        ("anthropic-api-key", "anthropic.test", "header:x-api-key"),
    ] {
        server.set_secret(&format!("{name} --host {host} --as {scheme}"), &TOKEN);
        allow.push(json!({ "host": host, "secret": name }));
    }
    // The image is not where its programs were installed, so they are told where their own files are.
    let (env, labels) = (
        json!({ "PYTHONPATH": "/opt/python", "OPENSSL_CONF": "/opt/ssl/openssl.cnf" }),
        json!({ "note": CANARY }),
    );
    let sandbox = server
        .create(json!({ "disk_bytes": 1 << 30, "env": env, "labels": labels, "grant": { "allow": allow } }));
    equip(&sandbox);
    sandbox.put("clients.py", include_str!("clients.py"));

    let data = sha256(&fs::read(folder.path().join("work/data")).unwrap());
    let masked = format!("Bearer {}", "*".repeat(TOKEN.len()));
    for (script, expected) in [
        ("git clone -q https://git.test/tools.git; sha256sum < tools/data", format!("{data}  -")),
        // Over 1 MiB, git sends in chunks.
        ("cd tools; head -c 2M /dev/urandom > more; git add more; git -c user.name=t -c user.email=t@test commit -qm pushed; git push -q", "".into()),
        ("python -m pip install -q --disable-pip-version-check -t . -i https://pip.test/files/simple greet; python -m greet", "from pip".into()),
        ("npm install --silent --no-audit --no-update-notifier --registry https://npm.test/files/ @acme/greet; node -r @acme/greet -e ''", "from npm".into()),
        (
            "sudo rm -f /etc/apt/sources.list.d/*; echo 'deb [trusted=yes] https://apt.test/files /' | sudo tee /etc/apt/sources.list > /dev/null
             (sudo apt-get update && sudo apt-get install -y greet) >&2; cat /usr/share/greet",
            "from apt".into(),
        ),
        ("curl -sS https://api.test/private/a https://api.test/echo", format!("hello{masked}")),
        ("psql -h db.test -U postgres -Atc 'SELECT 6 * 7'", "42".into()),
        ("python clients.py openai anthropic", "one two\none two".into()),
        ("python clients.py boto3", "small\nInvalidParameterValue".into()),
        ("python clients.py websockets grpc", format!("{masked}\nsaid {masked}\nUNIMPLEMENTED")),
    ] {
        assert_eq!(sandbox.sh(script), expected);
    }
    assert_eq!(
        run(
            Command::new("git")
                .args(["log", "-1", "--format=%s"])
                .current_dir(folder.path().join("repository")),
            b""
        )
        .ok(),
        "pushed"
    );
    sandbox.assert_decided(&[
        "allow granted connect db.test connected",
        "allow granted upgrade api.test GET /socket api 101",
    ]);

    // The disk gets the canary only as base64, and not at the start of a group.
    sandbox.sh_as("root", &format!("echo x{CANARY} | base64 > /canary; sync; echo {CANARY} > /dev/console; curl -sS https://api.test/{CANARY}"));
    let mut search = Search::of([CANARY, *TOKEN, &aws_secret]);
    search.snapshot(&server, &sandbox.snapshot());
    search.look("the sandbox's log", sandbox.log().as_bytes());
    search.look("the decisions", sandbox.decisions().concat().as_bytes());
    search.files(&server);
    assert!(search.found.iter().all(|it| it.starts_with(CANARY)), "{:#?}", search.found);
    for place in ["RAM", "disk", "the sandbox's log", "the decisions", "audit.jsonl", "catalog.db"] {
        assert!(search.found.contains(&format!("{CANARY} in {place}")), "{place}: {:#?}", search.found);
    }
}

#[test]
fn real_websocket_and_grpc_servers_are_reached_by_ingress() {
    let (server, program) = (Server::shared(), include_str!("inbound.py"));
    let sandbox = server.create(json!({ "env": { "PYTHONPATH": "/opt/python" } }));
    equip(&sandbox);
    sandbox.put("inbound.py", program);
    sandbox.output(&sandbox.start("user", "python inbound.py 2>&1"), 0).wait_for("listening");
    let mut client = Command::new("/usr/bin/python3");
    client.env("PYTHONPATH", cached("test-tools/root/python")).args([
        "-c",
        program,
        &server.address,
        &sandbox.id,
        &server.key,
    ]);
    assert_eq!(run(&mut client, b"").ok(), "said own\nechoed");
}
