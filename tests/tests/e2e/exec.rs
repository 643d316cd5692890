//! Exec that loses nothing.

use crate::{numbers, sandbox, small};
use base64::{Engine, prelude::BASE64_STANDARD};
use coppice_tests::{Server, pattern, run, until};
use serde_json::json;

#[test]
fn argv_env_user_and_workdir_arrive_as_given() {
    let sandbox = Server::shared().create(json!({ "env": { "A": "sandbox", "B": "sandbox" } }));
    let stdout = |request| sandbox.exec(request).ok()["stdout"].take();
    assert_eq!(
        stdout(json!({ "argv": ["printf", "[%s]", "$HOME", "a b", "", "*", "é\n"] })),
        "[$HOME][a b][][*][é\n]"
    );
    assert_eq!(stdout(json!({ "argv": ["printenv", "A", "B"], "env": { "B": "exec" } })), "sandbox\nexec\n");
    assert_eq!(
        sandbox.sh("echo $(whoami) $PWD $(sudo whoami) $(python -c 'print(6*7)') > /dev/stdout"),
        "user /home/user root 42"
    );
    assert_eq!(
        stdout(
            json!({ "argv": ["sh", "-c", "echo $(id -u):$(id -g) $PWD"], "user": "4242:7", "workdir": "/tmp" })
        ),
        "4242:7 /tmp\n"
    );
    sandbox.sh("for tool in ps tar git curl python3 tmux; do command -v $tool; done; test -s /etc/ssl/certs/ca-certificates.crt");

    for (request, code) in [
        (json!({ "argv": ["nonesuch"] }), "program_not_found"),
        (json!({ "argv": ["/etc/passwd"] }), "not_executable"),
        (json!({ "argv": ["true"], "user": "nobody-here" }), "unknown_user"),
        (json!({ "argv": ["true"], "workdir": "/nonesuch" }), "file_not_found"),
        (json!({ "argv": [] }), "invalid_argument"),
        (json!({ "argv": ["echo", "a\0b"] }), "invalid_argument"),
        (json!({ "argv": ["echo", "x".repeat(200_000)] }), "too_large"),
    ] {
        assert_eq!(sandbox.exec(request).code(), code);
    }
    let long = "x".repeat(100_000);
    let argv = [vec!["true"], vec![&*long; 20]].concat();
    let refused = sandbox.exec(json!({ "argv": argv, "env": { "A": long } }));
    assert!(String::from_utf8_lossy(&refused.body).contains("over the limit of 2 MiB"), "{refused:?}");
}

#[test]
fn input_and_output_are_byte_exact() {
    let (sandbox, data) = (sandbox(), pattern(12 << 20));
    let piped = run(&mut sandbox.server.command(&["exec", "-i", &sandbox.id, "--", "cat"]), &data);
    assert!(piped.code == 0 && piped.stdout == data, "{}", piped.stderr);

    let encoded = BASE64_STANDARD.encode(&data[..1 << 20]);
    let result =
        sandbox.exec(json!({ "argv": ["tee", "/dev/stderr"], "stdin": encoded, "encoding": "base64" })).ok();
    assert!(result["stdout"] == encoded && result["stderr"] == encoded);
    let result = sandbox.exec(json!({ "argv": ["bash", "-c", r"printf '\xff'; head -c 11M /dev/zero | tr '\0' x >&2; exit 70"] })).ok();
    assert_eq!(
        (&result["exit_code"], &result["invalid_utf8"], &result["truncated"]),
        (&json!(70), &json!(true), &json!(true))
    );
    assert_eq!(result["stderr"].as_str().unwrap().len(), 10 << 20);
    assert_eq!(sandbox.exec(json!({ "argv": ["true"], "stdin": "x".repeat(1 << 20) })).ok()["exit_code"], 0);
}

#[test]
fn output_can_be_read_again_from_any_offset_and_input_sent_again() {
    let sandbox = sandbox();
    let process = sandbox.start("user", "seq 20000; cat");
    for (query, input) in [("offset=0", "abc"), ("offset=0", "abc"), ("offset=2&close=true", "cde")] {
        sandbox.write_stdin(&process, query, input).ok();
    }
    let whole = numbers(20_000) + "abcde";
    for offset in [0, 1, 50_001, whole.len()] {
        until("that much output", || {
            sandbox.call("GET /processes", json!({})).ok()["processes"][0]["exit"].is_object()
        });
        let mut events = sandbox.output(&process, offset as u64);
        assert_eq!(events.finish()["next_offset"], whole.len());
        assert!(events.text() == whole[offset..]);
    }
    assert_eq!(sandbox.write_stdin(&process, "", "late").code(), "stdin_closed");
    assert_eq!(
        sandbox.call(&format!("GET /processes/{process}/output?offset=999999"), json!({})).code(),
        "invalid_argument"
    );
    assert_eq!(sandbox.call("GET /processes/g1pnone/output", json!({})).code(), "process_not_found");
}

#[test]
fn a_terminal_has_a_size_job_control_and_signals() {
    let sandbox = sandbox();
    let request = json!({ "argv": ["bash", "--norc"], "terminal": { "columns": 100, "rows": 30 } });
    let process = sandbox.call("POST /processes", request).ok()["id"].as_str().unwrap().to_owned();
    let mut screen = sandbox.output(&process, 0);
    let mut answer = |keys: &str, expected: &str| {
        sandbox.write_stdin(&process, "", keys).ok();
        screen.wait_for(expected);
    };
    answer("stty size\n", "30 100");
    sandbox.call(&format!("POST /processes/{process}/resize"), json!({ "columns": 90, "rows": 20 })).ok();
    answer("stty size\n", "20 90");
    answer("sh -c 'echo sleep$((1+1)); exec sleep 1000'\n", "sleep2");
    answer("\x03", "^C");
    answer("echo status $?\n", "status 130");
    answer("exit 3\n", "exit");
    assert_eq!(screen.finish()["exit"]["exit_code"], 3);

    let process = sandbox.start("user", "echo ready; exec sleep 1000");
    let mut events = sandbox.output(&process, 0);
    events.wait_for("ready");
    sandbox.call(&format!("POST /processes/{process}/signal"), json!({ "signal": 15 })).ok();
    assert_eq!(
        events.finish()["exit"],
        json!({ "exit_code": 143, "signal": 15, "timed_out": false, "out_of_memory": false })
    );
}

#[test]
fn a_timeout_kills_the_whole_tree_and_keeps_the_output_while_daemons_outlive_their_exec() {
    let sandbox = sandbox();
    sandbox.sh("tmux new-session -d -s kept; (while echo chatter; do sleep 0.1; touch alive; done) &");
    let script = "setsid sleep 1001 & (sleep 1002 &); echo partial; sleep 1003";
    let result = sandbox.exec(json!({ "argv": ["sh", "-c", script], "timeout_ms": 5000 })).ok();
    assert_eq!(
        (&result["exit_code"], &result["timed_out"], &result["stdout"]),
        (&json!(124), &json!(true), &json!("partial\n"))
    );
    sandbox.sh("while pgrep -f 'sleep 10[0]'; do :; done; tmux has-session -t kept; rm -f alive; until [ -e alive ]; do sleep 0.1; done");
}

#[test]
fn unread_output_leaves_guest_init_flat_and_a_late_reader_is_told_of_the_gap() {
    let sandbox = sandbox();
    let process = sandbox.start("user", "exec yes");
    // In KiB, once `yes` has written so many MiB.
    let resident_after = |mebibytes: u32| {
        let wait = format!(
            "until [ $(awk '/^wchar/ {{ print int($2 / 1048576) }}' /proc/$(pgrep -x yes)/io) -gt {mebibytes} ]; do sleep 0.2; done"
        );
        sandbox.sh_as("root", &format!("until pgrep -x yes > /dev/null; do :; done; {wait}; awk '/RssAnon/ {{ print $2 }}' /proc/1/status")).parse::<u64>().unwrap()
    };
    let (early, late) = (resident_after(16), resident_after(128));
    assert!(late < early + 2048 && late < 16_384, "{early} KiB grew to {late} KiB");

    let mut events = sandbox.output(&process, 0);
    let gap = events.next().unwrap();
    assert!(gap["gap"].as_u64().unwrap() > 120 << 20 && gap["gap"] == gap["next_offset"], "{gap}");
    assert!(events.take(300).all(|event| event["stdout"].is_string()));
}

#[test]
fn exec_and_kill_answer_beside_a_hog_and_an_oom_kill_is_named() {
    let sandbox = Server::shared().create(small());
    let hog = sandbox.start("user", "for n in $(seq 8); do while :; do :; done & done; echo hogging; wait");
    let mut events = sandbox.output(&hog, 0);
    events.wait_for("hogging");
    assert_eq!(sandbox.sh("echo answered"), "answered");
    sandbox.call(&format!("POST /processes/{hog}/signal"), json!({ "signal": 9 })).ok();
    assert_eq!(
        events.finish()["exit"],
        json!({ "exit_code": 137, "signal": 9, "timed_out": false, "out_of_memory": false })
    );

    let eater = sandbox.start("user", "exec tail /dev/zero");
    assert_eq!(sandbox.exec(json!({ "argv": ["true"] })).code(), "ok");
    assert_eq!(sandbox.output(&eater, 0).finish()["exit"]["out_of_memory"], true);
    sandbox.server.cli(&["exec", &sandbox.id, "--", "tail", "/dev/zero"]).fails(137, "ran out of memory");
    assert_eq!(sandbox.sh("echo answered"), "answered");
}

#[test]
fn programs_are_found_as_a_shell_finds_them_and_leave_no_cgroup() {
    let sandbox = sandbox();
    sandbox.sh("mkdir a b; echo 'echo a' > a/tool; echo 'echo b $1' > b/tool; chmod +x b/tool");
    let tool = |path| sandbox.exec(json!({ "argv": ["tool", "c"], "env": { "PATH": path } }));
    assert_eq!(tool("/nonesuch:a:b").ok()["stdout"], "b c\n");
    assert_eq!(tool("a:/nonesuch").code(), "not_executable");
    (0..20).for_each(|_| assert_eq!(tool("/nonesuch").code(), "program_not_found"));
    assert_eq!(sandbox.sh("grep -c 'Sig\\(Blk\\|Ign\\):.0*$' /proc/self/status; nice"), "2\n0");

    assert_eq!(sandbox.exec(json!({ "argv": ["true"], "user": "ann" })).code(), "unknown_user");
    sandbox.sh_as("root", "useradd --uid 2000 ann");
    assert_eq!(sandbox.sh_as("ann", "id -u"), "2000");
    // Its own, and the next command's.
    assert!(sandbox.sh("sleep 1; ls -d /sys/fs/cgroup/exec-*").lines().count() <= 2);
}
