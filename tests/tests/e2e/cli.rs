//! The command line, as users type it.

use crate::sandbox;
use coppice_tests::{Server, coppice, processes_in, run, signal, until};
use rustix::process::Signal;
use serde_json::Value;
use std::{
    fs,
    io::{BufRead, BufReader},
    process::Stdio,
};

#[test]
fn the_main_job_by_name() {
    let server = Server::shared();
    let cli = |line: &str| server.cli(&line.split(' ').collect::<Vec<_>>()).ok();
    let id = cli(
        "create --name job --cpus 2 --memory 256MiB --disk 1g --ttl 2h --env A=b=c --label team=x --allow api.test:8443",
    );
    let shown: Value = serde_json::from_str(&cli("inspect job --json")).unwrap();
    assert_eq!(shown, server.get(&format!("/sandboxes/{id}")));
    assert_eq!(
        (&shown["ttl_seconds"], &shown["grant"]["allow"][0]["ports"][0]),
        (&7200.into(), &8443.into())
    );
    assert_eq!([cli("exec job -- nproc"), cli("exec job printenv A")], ["2", "b=c"]);
    assert_eq!(
        run(&mut server.command(&["shell", "job"]), b"shopt -q login_shell && echo $0").ok(),
        "/bin/bash"
    );

    let snapshot = cli("snapshot job --name clean");
    let forks = cli("fork job -n 2");
    assert_eq!([cli("rewind job clean"), cli("pause job")], ["", ""]);
    let tree = cli("tree job");
    assert!(
        tree.contains(&format!("└─ {snapshot} (clean)"))
            && tree.contains("(job)  paused")
            && forks.lines().all(|fork| tree.contains(fork)),
        "{tree}"
    );
    assert!(cli("ls").lines().any(|line| line.starts_with(&id) && line.contains("paused")));
    assert_eq!(cli("snapshots ls --sandbox job").lines().count(), 4);
    assert!(cli("logs job").contains("paused as snapshot"));
    server.cli(&["exec", "job", "--", "true"]).fails(125, "resume it first");
    cli("resume job");
    let own =
        format!("export COPPICE_URL='http://{}'\nexport COPPICE_API_KEY='{}'\n", server.address, server.key);
    assert!(cli("env").starts_with(&own));
    cli(&format!("rm job {}", forks.replace('\n', " ")));
    server.cli(&["rm", "job"]).fails(1, "sandbox_not_found");
}

#[test]
fn exec_exits_as_the_command_or_a_shell_would() {
    let sandbox = sandbox();
    let exec = |words: &[&str]| sandbox.server.cli(&[&["exec", &sandbox.id], words].concat());
    exec(&["--", "sh", "-c", "echo oops >&2; exit 7"]).fails(7, "oops");
    exec(&["--", "sh", "-c", "kill -TERM $$"]).fails(143, "");
    exec(&["--timeout", "1s", "--", "sleep", "1000"]).fails(124, "timed out");
    exec(&["--user", "nobody-here", "--", "true"]).fails(125, "nobody-here");
    exec(&["--timeout", "soon", "--", "true"]).fails(125, "90s or 2h");
    sandbox.server.cli(&["task", "results", "--bogus"]).fails(125, "--bogus");
    sandbox.server.cli(&["task", "ls", "--bogus"]).fails(2, "--bogus");
    exec(&["--", "/etc/passwd"]).fails(126, "not_executable");
    exec(&["--", "nonesuch"]).fails(127, "nonesuch");
    assert_eq!(exec(&["-t", "--", "tty"]).ok(), "/dev/pts/0");
    run(sandbox.server.command(&["ls"]).env("COPPICE_API_KEY", "wrong"), b"").fails(1, "key is not valid");

    let script = "trap 'exit 9' INT; echo ready; while :; do sleep 1; done";
    let mut client = sandbox
        .server
        .command(&["exec", &sandbox.id, "--", "sh", "-c", script])
        .stdout(Stdio::piped())
        .spawn()
        .unwrap();
    BufReader::new(client.stdout.as_mut().unwrap()).read_line(&mut String::new()).unwrap();
    signal(client.id(), Signal::INT);
    assert_eq!(client.wait().unwrap().code(), Some(9));

    let vmm = sandbox.vm().unwrap().1;
    signal(vmm, Signal::STOP);
    let mut client = sandbox.server.command(&["exec", &sandbox.id, "--", "true"]).spawn().unwrap();
    until("the client to catch signals", || {
        // The lowest bit is SIGHUP, which it catches last.
        u64::from_str_radix(&coppice_tests::status_field(client.id(), "SigCgt"), 16).unwrap() & 1 == 1
    });
    signal(client.id(), Signal::TERM);
    let code = client.wait().unwrap().code();
    signal(vmm, Signal::CONT);
    assert_eq!(code, Some(143));
}

#[test]
fn run_starts_a_server_for_the_length_of_the_command() {
    let server = Server::private();
    server.cli(&["ls"]).fails(1, "coppice up");
    std::thread::scope(|scope| {
        for _ in 0..2 {
            scope.spawn(|| assert_eq!(server.cli(&["run", "--", "python3", "-c", "print(6*7)"]).ok(), "42"));
        }
    });
    assert_eq!(processes_in(&server.data), []);
    assert_eq!(fs::read_dir(server.data.join("node/sandboxes")).unwrap().count(), 0);
}

#[test]
fn a_restart_replaces_the_data_directorys_key_once_it_is_revoked() {
    let mut server = Server::private();
    server.start();
    let old = server.key.clone();
    server.cli(&["key", "revoke", server.get("/me")["key"]["id"].as_str().unwrap()]).ok();
    server.cli(&["ls"]).fails(1, "revoked");
    assert!(server.stop(Signal::TERM));
    server.start();
    server.cli(&["ls"]).ok();
    run(server.command(&["ls"]).env("COPPICE_API_KEY", old), b"").fails(1, "revoked");
}

#[test]
fn malformed_files_name_their_fault_and_windows_files_work() {
    let folder = tempfile::tempdir().unwrap();
    let with_file = |text: &str, words: &[&str]| {
        fs::write(folder.path().join("file.toml"), text).unwrap();
        run(Server::shared().command(words).arg("file.toml").current_dir(&folder), b"")
    };
    with_file("[gate]\nreachable_privat = []", &["up", "--config"])
        .fails(1, "nearest known one is `gate.reachable_private`");
    with_file("[gate]\nreachable_private = ['10.0.0.1']", &["up", "--config"]).fails(1, "CIDR");
    with_file("[node]\nvmm = qemu", &["up", "--config"]).fails(1, "line 2");
    with_file("", &["up", "--config"]).fails(1, "has a server already");
    with_file("[[allow]]\nhost = 'a.test'\nmetods = ['GET']", &["create", "--grant"]).fails(1, "line 3");
    run(coppice().args(["up", "--data-dir"]).arg(folder.path()), b"").fails(1, "holds other files");

    let id =
        with_file("\u{feff}expires = '2h'\r\n[[allow]]\r\nhost = 'A.Test'\r\n", &["create", "--grant"]).ok();
    let grant = Server::shared().own(&serde_json::json!({ "id": id })).inspect()["grant"].take();
    assert!(
        grant["allow"][0]["host"] == "a.test" && grant["expires"].as_str().unwrap().ends_with('Z'),
        "{grant}"
    );
}

#[test]
fn the_self_test_passes_on_this_vmm() {
    let report = run(coppice().args(["doctor", "--self-test"]), b"").ok();
    for expected in
        ["swap", "KSM", "SMT", "booted a guest", "rewound it", "forked it", "the gate added a secret"]
    {
        assert!(report.contains(expected), "{report}");
    }
}

#[test]
fn a_terminal_gets_progress_and_a_pipe_gets_none() {
    let sandbox = crate::sandbox();
    let piped = Server::shared().cli(&["snapshot", &sandbox.id]);
    assert_eq!((piped.code, &*piped.stderr), (0, ""));
    let on_terminal = |words: &str, keys: &[u8]| {
        let line = format!("{} {words}", coppice_tests::coppice().get_program().display());
        let mut script = std::process::Command::new("script");
        script.args(["--quiet", "--return", "--command", &line, "/dev/null"]).env("TERM", "xterm");
        run(script.env("COPPICE_DATA_DIR", &Server::shared().data), keys).ok()
    };
    assert!(on_terminal("top", b"q").ends_with("\x1b[?1049l"));
    let shown = on_terminal(&format!("snapshot {}", sandbox.id), b"");
    assert!(
        shown.contains("taking the snapshot") && shown.rsplit("[2K").next().unwrap().starts_with("sn"),
        "{shown:?}"
    );
}

#[test]
fn there_are_completions_and_man_pages() {
    let folder = tempfile::tempdir().unwrap();
    let cli =
        |arguments: &[&str]| run(coppice_tests::coppice().args(arguments).current_dir(&folder), b"").ok();
    let ask =
        "COMP_WORDS=(coppice approvals ap); COMP_CWORD=2; _coppice coppice ap approvals; echo $COMPREPLY";
    let script = format!("{}\n{ask}", cli(&["completions", "bash"]));
    assert_eq!(run(&mut std::process::Command::new("bash"), script.as_bytes()).ok(), "approve");
    cli(&["man", "pages"]);
    let page = std::fs::read_to_string(folder.path().join("pages/coppice-agent-send.1")).unwrap();
    assert!(page.contains("Two nights in Oslo") && cli(&["man"]).contains(".TH coppice 1"), "{page}");
}
