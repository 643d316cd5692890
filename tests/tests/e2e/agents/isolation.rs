//! Components that reach for what they may not have, or never stop.

use super::{deploy, ended, manifest, order, results, say, waiting_for};
use crate::{
    govern::{add_tools, assert_has, cli, team},
    text,
};
use coppice_tests::{
    Server, Upstream,
    components::{reporting, upload},
    until,
};
use rustix::process::Signal;
use serde_json::{Value, json};

const LOOP: &str = "(loop $again (br $again))";
const HOARD: &str = "(loop $more (drop (memory.grow (i32.const 16))) (br $more))";

fn deploy_code(team: &Server, name: &str, body: &str, limits: Value) {
    deploy(
        team,
        name,
        json!({ "component": upload(team, reporting("", body)), "model": null, "limits": limits }),
    );
}

#[test]
fn a_component_that_imports_sockets_or_files_is_refused_at_deploy() {
    let team = team("agents-imports");
    let importing =
        |name: &str| reporting(&format!(r#"(import "{name}" (instance (export "open" (func))))"#), "");
    for (component, saying) in [
        (importing("wasi:sockets/tcp@0.2.0"), "imports wasi:sockets/tcp"),
        (importing("wasi:filesystem/preopens@0.2.0"), "imports wasi:filesystem"),
        (importing("coppice:agent/host@0.1.0"), "`open`"),
        (b"\0asm\x0d\0\x01\0".into(), "handle"),
        (b"\0asm\x01\0\0\0".into(), "core module"),
        (b"print('hello')".into(), "not WebAssembly"),
    ] {
        let refused = team.call(
            "PUT /agents/greedy",
            manifest("", json!({ "component": upload(&team, component), "model": null })),
        );
        assert!(
            refused.code() == "invalid_component"
                && text(&refused.json()["error"]["message"]).contains(saying),
            "{refused:?}"
        );
    }
    assert_eq!(team.get("/agents")["agents"], json!([]));
}

#[test]
fn a_trap_a_loop_or_a_hoard_stops_that_agent_alone_with_backoff() {
    let team = team("agents-limits");
    let most = json!({ "fuel": 10_000_000_000_000u64, "time": "5m" });
    ["spin1", "spin2", "spin3"].iter().for_each(|name| deploy_code(&team, name, LOOP, most.clone()));
    let spinning = ["spin1", "spin2", "spin3"].map(|name| (name, say(&team, name, "go")));
    until("them to spin", || {
        spinning.iter().all(|it| team.get(&format!("/turns/{}", it.1))["state"] == "running")
    });
    deploy_code(&team, "neighbour", "", json!({}));
    assert_eq!(cli(&team, "agent send neighbour hello --wait").ok(), "hello");
    for (name, turn) in &spinning {
        assert_eq!(team.get(&format!("/agents/{name}"))["state"], "reasoning");
        cli(&team, &format!("agent stop {name}")).ok();
        assert_eq!(ended(&team, turn)["state"], "cancelled");
    }
    let threads =
        || std::fs::read_dir(format!("/proc/{}/task", Server::shared().agent_host())).unwrap().flatten();
    until("their threads to end", || {
        !threads()
            .any(|it| std::fs::read_to_string(it.path().join("comm")).is_ok_and(|name| name == "turn\n"))
    });

    for (code, body, limits) in [
        ("trapped", "unreachable", json!({})),
        ("out_of_fuel", LOOP, json!({ "fuel": 1_000_000 })),
        ("out_of_time", LOOP, json!({ "time": "20ms" })),
        ("out_of_memory", HOARD, json!({ "memory": "8MiB" })),
    ] {
        deploy_code(&team, code, body, limits);
        cli(&team, &format!("agent send {code} go --wait")).fails(1, code);
        assert_eq!(ended(&team, &say(&team, "neighbour", code))["report"], code);
    }
    let [first, second] = ["a", "b"].map(|text| say(&team, "trapped", text)).map(|turn| ended(&team, &turn));
    let time = |it: &Value| humantime::parse_rfc3339(&text(it)).unwrap();
    assert!(time(&second["started_at"]).duration_since(time(&first["started_at"])).unwrap().as_secs() >= 2);
    assert_has(
        &team.get("/agents/trapped"),
        json!({ "problem": format!("turn {} failed with trapped", text(&second["id"])) }),
    );
}

#[test]
fn the_pools_are_apart_and_a_component_comes_back_from_the_store() {
    let (mut server, upstream) = (Server::private(), Upstream::shared());
    let mut up = server.up();
    up.env("COPPICE_AGENTS_EXECUTING", "1").env("COPPICE_AGENTS_REASONING", "1");
    server.start_as(up);
    add_tools(&server, "shop", "pools", json!({}));
    let deploy = |name, priority| {
        deploy(&server, name, json!({ "grant": super::allowing(&["shop.*"]), "priority": priority }))
    };
    [("stuck", 0), ("low", 0), ("high", 1)]
        .into_iter()
        .for_each(|(name, priority)| drop(deploy(name, priority)));
    order(&server, "stuck", json!([["shop__stall", { "why": "slow" }]]));
    until("the slot to be taken", || upstream.tool_calls("pools", "stall").len() == 1);
    let queued = ["low", "high"].map(|name| {
        let turn = order(&server, name, json!([["shop__rooms", { "city": name }]]));
        until("its model's reply", || server.get(&format!("/turns/{turn}"))["steps"][0]["outcome"] == "ok");
        waiting_for(&server, name, "slot");
        turn
    });
    deploy_code(&server, "echo", "", json!({}));
    assert_eq!(cli(&server, "agent send echo one --wait").ok(), "one");
    assert_eq!(server.get("/agents/stuck")["state"], "executing");
    cli(&server, "agent stop stuck").ok();
    queued.iter().for_each(|turn| drop(results(&server, turn)));
    assert_eq!(upstream.tool_calls("pools", "rooms"), [json!({ "city": "high" }), json!({ "city": "low" })]);
    until("the call to be cut off", || {
        server.records("sandbox=stuck&kind=tool")[0]["outcome"]
            .as_str()
            .is_some_and(|it| it.starts_with("cut off"))
    });

    server.call("POST /store/gc", json!({})).ok();
    assert!(server.stop(Signal::INT));
    ["agents", "uploads"]
        .iter()
        .for_each(|folder| std::fs::remove_dir_all(server.data.join(folder)).unwrap());
    server.start();
    assert_eq!(cli(&server, "agent send echo two --wait").ok(), "two");
}
