//! Recording, replaying, and the reproducible mode.

use super::{ASK_MODEL, lines, model_grant, small};
use crate::govern::{add_tools, team};
use coppice_tests::{Sandbox, Server, TOKEN, Upstream};
use serde_json::{Value, json};
use std::{
    io::{BufRead, BufReader, Write},
    net::TcpListener,
};

#[track_caller]
fn replay(server: &Server, recording: &str, runs: usize) -> Vec<Value> {
    lines(server, &format!("POST /recordings/{recording}/replay"), json!({ "runs": runs }))
}

#[test]
fn a_recorded_run_replays_with_its_upstreams_stopped() {
    let (team, upstream, model) = (team("replay-offline"), Upstream::shared(), "/v1/recorded/completions");
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let (port, mut grant) = (listener.local_addr().unwrap().port(), model_grant(&team));
    // It counts to two, and is gone.
    let counter = std::thread::spawn(move || {
        for (count, stream) in (1..=2).zip(listener.incoming().flatten()) {
            BufReader::new(&stream).lines().find(|line| line.as_ref().unwrap().is_empty());
            write!(&stream, "HTTP/1.1 200 OK\r\nContent-Length: 1\r\nConnection: close\r\n\r\n{count}")
                .unwrap();
        }
    });
    add_tools(&team, "shop", "recorded", json!({}));
    grant["allow"]
        .as_array_mut()
        .unwrap()
        .extend([json!({ "host": "other.test", "ports": [port] }), json!({ "tool": "shop.*" })]);
    let sandbox = team.create(small(json!({ "record": true, "grant": grant })));
    upstream.release(model);
    sandbox.put("input", "uploaded");
    assert_eq!(sandbox.sh(&format!("curl -sS other.test:{port} other.test:{port}; cat input")), "12uploaded");
    counter.join().unwrap();
    assert!(sandbox.sh(&format!("{ASK_MODEL}{model} | tee thought")).ends_with("[DONE]"));
    assert!(!sandbox.sh("curl -sS https://api.test/echo").contains(*TOKEN));
    let call = crate::govern::over_mcp(
        "tools/call",
        json!({ "name": "shop.delete", "arguments": { "path": "/a" } }),
    );
    assert!(sandbox.sh(&format!("curl -sS {call}")).contains("content"));
    assert_eq!(sandbox.exec(json!({ "argv": ["grep", "-c", "a"], "stdin": "b\n" })).ok()["exit_code"], 1);
    assert_eq!(sandbox.exec(json!({ "argv": ["nowhere"] })).code(), "program_not_found");
    assert_eq!(team.send(&sandbox.route("GET /files?path=thought"), &[], "").status, 200);
    let id = sandbox.id.clone();
    drop(sandbox);
    super::collect();

    assert_eq!(
        team.cli(&["replay", &id]).ok(),
        "run 1: as recorded\nstable: the outcome differed in 0 of 1 runs"
    );
    assert_eq!(
        (upstream.count(&format!("POST {model}")), upstream.tool_calls("recorded", "delete").len()),
        (1, 1)
    );
    assert_eq!(team.get(&format!("/recordings/{id}"))["steps"].as_array().unwrap().len(), 9);

    let parcels = Server::shared().data.join("store/parcels").join(team.get("/team")["id"].as_str().unwrap());
    assert!(parcels.read_dir().unwrap().count() > 5);
    team.cli(&["recordings", "rm", &id]).ok();
    super::collect();
    assert_eq!(parcels.read_dir().unwrap().count(), 0);
    assert_eq!(team.call(&format!("POST /recordings/{id}/replay"), json!({})).code(), "recording_not_found");
}

#[test]
fn a_replay_names_the_first_step_that_diverges() {
    let team = team("replay-diverges");
    let first_divergence = |script: &str| {
        let sandbox =
            team.create(small(json!({ "record": true, "grant": { "allow": [{ "host": "api.test" }] } })));
        ["true", script, "echo $RANDOM"].into_iter().for_each(|script| drop(sandbox.sh(script)));
        let run = replay(&team, &sandbox.id, 1).remove(0);
        assert_eq!((&run["divergence"]["step"], &run["verdict"]), (&json!(2), &json!("stable")), "{run}");
        run["divergence"].clone()
    };
    let drawn = first_divergence("cat /proc/sys/kernel/random/uuid");
    assert!(drawn["kind"] == "stdout" && drawn["recorded"] != drawn["replayed"], "{drawn}");
    let asked =
        first_divergence("curl -so /dev/null -d @/proc/sys/kernel/random/uuid https://api.test/unique");
    assert_eq!([&asked["kind"], &asked["replayed"]], ["request", "POST api.test:443/unique"]);
}

#[test]
fn a_racy_test_varies_and_a_sound_one_is_stable() {
    let team = team("replay-flaky");
    let verdict = |test: &str| {
        let sandbox = team.create(small(json!({ "record": true, "reproducible": {} })));
        sandbox.exec(json!({ "argv": ["bash", "-c", test] })).ok();
        let ran = team.cli(&["replay", &sandbox.id, "--runs", "6"]);
        (ran.code, String::from_utf8(ran.stdout).unwrap())
    };
    let (code, racy) =
        verdict("(sleep 0.2; touch ready) & until [ -e ready ]; do ((polls++)); done; exit $((polls % 16))");
    assert!(code == 1 && racy.contains("varying: the outcome differed in"), "{racy}");
    let (code, sound) =
        verdict("(sleep 0.2; touch ready) & wait; shuf -i 1-99; exit $(od -An -N1 -tu1 /dev/urandom)");
    assert!(code == 0 && sound.matches("as recorded").count() == 6, "{sound}");
}

#[test]
fn a_reproducible_sandbox_has_its_seeds_randomness_and_its_own_clock() {
    let team = team("replay-pins");
    let grant = json!({ "allow": [{ "host": "api.test", "methods": ["GET"] }] });
    let create = |seed| {
        team.create(small(
            json!({ "reproducible": { "seed": seed, "start_time": "2020-02-02" }, "grant": grant }),
        ))
    };
    let draw = |sandbox: &Sandbox<'_>| {
        sandbox.sh("mktemp -u; od -An -N8 -tx8 /dev/urandom; od -An -N8 -tx8 /dev/random")
    };
    let [first, same, other] = [1, 1, 2].map(create);
    let drawn = draw(&first);
    let differs = |more: String| drawn.lines().zip(more.lines()).all(|(a, b)| a != b);
    assert_eq!(draw(&same), drawn);
    assert!(differs(draw(&other)) && differs(draw(&first)));

    let snapshot = first.snapshot();
    assert_eq!(
        first.sh("date +%F%Z; echo $PYTHONHASHSEED; curl -sS https://api.test/pinned"),
        "2020-02-02UTC\n1\nhello"
    );
    let freed = [(); 2].map(|()| team.create(json!({ "snapshot": snapshot })));
    assert!(draw(&freed[0]).lines().zip(draw(&freed[1]).lines()).all(|(a, b)| a != b));
    assert_ne!(freed[0].sh("date +%Y"), "2020");
}

#[test]
fn nobody_can_enter_a_replay() {
    let team = team("replay-closed");
    let sandbox = team.create(small(json!({ "record": true })));
    sandbox.sh("sleep 3");
    std::thread::scope(|scope| {
        let replayed = scope.spawn(|| replay(&team, &sandbox.id, 1));
        let code = coppice_tests::eventually("the replay to begin", || {
            let listed = team.get("/sandboxes");
            let id =
                listed["sandboxes"].as_array()?.iter().find(|it| it["labels"]["replay"].is_string())?["id"]
                    .as_str()?;
            let code = team
                .call(&format!("POST /sandboxes/{id}/exec"), json!({ "argv": ["true"] }))
                .code()
                .to_owned();
            (code != "sandbox_starting").then_some(code)
        });
        assert_eq!(code, "permission_denied");
        assert_eq!(replayed.join().unwrap()[0]["verdict"], "stable");
    });
}
