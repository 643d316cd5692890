//! The step cache.

use super::small;
use crate::{govern::team, text};
use coppice_tests::{Sandbox, Upstream};
use serde_json::json;
use std::thread;

/// Its output, and whether it ran.
#[track_caller]
fn step(sandbox: &Sandbox<'_>, script: &str, read_only: bool) -> (String, bool) {
    let result = sandbox.exec(json!({ "argv": ["sh", "-c", script], "read_only": read_only })).ok();
    (format!("{} {}", result["exit_code"], text(&result["stdout"]).trim()), result["cached"] == false)
}

#[test]
fn eight_rollouts_that_share_eight_of_ten_steps_run_24() {
    let team = team("steps-group");
    let rollout = |index: usize, fields| {
        let sandbox = team.create(small(fields));
        let word = |number| if number < 8 { format!("shared{number}") } else { format!("own{index}") };
        let script = |number| format!("echo {} >> log; cksum < log; exit {}", word(number), number % 2);
        let steps = Vec::from_iter((0..10).map(|number| step(&sandbox, &script(number), false)));
        (steps, team.send(&sandbox.route("GET /files?path=log"), &[], "").body)
    };
    let group = |fields: serde_json::Value| {
        thread::scope(|scope| {
            let (rollout, fields) = (&rollout, &fields);
            [0, 1, 2, 3, 4, 5, 6, 7]
                .map(|index| scope.spawn(move || rollout(index, fields.clone())))
                .map(|it| it.join().unwrap())
        })
    };
    let execs = || team.records("kind=api").iter().filter(|it| it["method"] == "exec").count();
    let cached = group(json!({ "step_cache": "group" }));
    assert_eq!((cached.iter().flat_map(|it| &it.0).filter(|it| it.1).count(), execs()), (24, 24));
    for ((steps, log), (plain, plain_log)) in cached.iter().zip(group(json!({}))) {
        assert!(steps.iter().map(|it| &it.0).eq(plain.iter().map(|it| &it.0)), "{steps:?} {plain:?}");
        assert_eq!(*log, plain_log);
    }
    assert_eq!(execs(), 24 + 80);
}

#[test]
fn reads_and_equal_uploads_keep_a_prefix_and_all_else_ends_it() {
    let team = team("steps-prefix");
    let create = |fields| team.create(small(fields));
    let (first, second) = (create(json!({ "step_cache": "a" })), create(json!({ "step_cache": "a" })));
    let draw = "head -c 8 /dev/urandom | od -An -tx8 | tee -a log";
    let (drawn, _) = step(&first, draw, false);
    assert!(step(&first, "cat log", true).1);
    first.put("edit", "same");
    let (again, _) = step(&first, draw, false);

    assert_eq!(step(&second, draw, false), (drawn.clone(), false));
    assert_eq!(second.inspect()["generation"], 1);
    assert_eq!(step(&second, "cat log", true), (drawn.clone(), false));
    assert_eq!(step(&second, "head -1 log", true), (drawn, true));
    second.put("edit", "same");
    assert_eq!(format!("0 {}", team.cli(&["step", &second.id, "sh", "-c", draw]).ok()), again);
    second.post("/pause");
    second.post("/resume");
    assert_eq!(second.sh("wc -l < log"), "2");

    let snapshot = first.snapshot();
    let [changed, other] = first.fork(2).try_into().ok().unwrap();
    assert!(step(&other, "ls", false).1);
    changed.start("user", "true");
    assert!(step(&changed, "ls", false).1);
    for (sandbox, runs) in [(&other, true), (&changed, false)] {
        sandbox.rewind(&snapshot);
        assert_eq!(step(sandbox, draw, false).1, runs);
    }
    assert!(step(&create(json!({ "step_cache": "b" })), draw, false).1);
}

#[test]
fn a_step_with_an_effect_is_never_cached_and_a_read_only_under_the_same_grant() {
    let team = team("steps-effects");
    let create = |allow| team.create(small(json!({ "step_cache": "a", "grant": { "allow": allow } })));
    let [read, write] = ["", "-d x"].map(|how| format!("curl -sf {how} https://api.test/steps"));
    for is_first in [true, false] {
        let sandbox = create(json!([{ "host": "api.test" }]));
        assert_eq!(sandbox.exec(json!({ "argv": ["nowhere"] })).code(), "program_not_found");
        assert_eq!(step(&sandbox, &read, false), ("0 hello".into(), is_first));
        assert!(step(&sandbox, &write, false).1 && step(&sandbox, "true", false).1);
    }
    assert_eq!(["GET", "POST"].map(|method| Upstream::shared().count(&format!("{method} /steps"))), [1, 2]);
    assert_eq!(step(&create(json!([])), &read, false), ("6 ".into(), true));
}

#[test]
fn a_step_that_an_upstream_has_failed_runs_again() {
    let team = team("steps-failures");
    let port = std::net::TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port();
    let grant = json!({ "allow": [{ "host": "other.test", "ports": [port], "methods": ["GET"] }] });
    for _ in 0..2 {
        let sandbox = team.create(small(json!({ "step_cache": "a", "grant": grant })));
        assert_eq!(step(&sandbox, &format!("curl -sf other.test:{port}"), false), ("22 ".into(), true));
    }
}
