//! Idle agents: what each takes, and how soon one wakes beside a sandbox's restore.

use crate::{
    judge,
    meter::{median, pss_mib},
    operations::MEMORY,
    time,
};
use coppice_tests::{
    Server, TOKEN, Upstream, cached,
    components::{reporting, upload},
    until,
};
use serde_json::{Value, json};
use std::{thread, time::Duration};

const AGENTS: usize = 10_000;
const WARM: usize = 100;
const LANES: usize = 4;
const ROUNDS: usize = 21;
const SETTLE: Duration = Duration::from_millis(100);
const MODEL: &str = "/scripted/bench/chat/completions";

fn deploy(server: &Server, name: &str, component: Option<&str>, limits: Value) {
    let manifest = json!({
        "goal": "Wait", "instructions": "Be brief. ".repeat(100), "component": component, "limits": limits,
        "model": { "url": "https://api.test/scripted/bench", "name": "scripted", "secret": "token" },
        "triggers": [{ "name": "yearly", "cron": "0 0 29 2 *" }, { "name": "hook", "webhook": true }],
    });
    server.call(&format!("PUT /agents/{name}"), json!({ "manifest": manifest })).ok();
}

fn send(server: &Server, agent: &str) -> String {
    let turn = server.call(&format!("POST /agents/{agent}/messages"), json!({ "text": "hello" })).ok();
    format!("/turns/{}", turn["id"].as_str().unwrap())
}

fn spin(mut holds: impl FnMut() -> bool) {
    while !holds() {
        thread::sleep(Duration::from_micros(500));
    }
}

fn finish(server: &Server, turn: &str) {
    spin(|| server.get(turn)["ended_at"].is_string());
    assert_eq!(server.get(turn)["state"], "done");
}

/// Each has had a turn, so that it holds whatever that leaves.
fn populate(server: &Server, range: std::ops::Range<usize>) -> f64 {
    thread::scope(|scope| {
        for lane in 0..LANES {
            let names = range.clone().skip(lane).step_by(LANES).map(|at| format!("idle{at}"));
            scope.spawn(|| {
                for name in names {
                    deploy(server, &name, None, json!({}));
                    finish(server, &send(server, &name));
                }
            });
        }
    });
    thread::sleep(Duration::from_secs(12));
    pss_mib(server.pid()) + pss_mib(server.agent_host())
}

fn sample(mut once: impl FnMut(usize) -> f64) -> f64 {
    median((0..ROUNDS).map(|round| (thread::sleep(SETTLE), once(round)).1))
}

pub fn measure() {
    let mut server = Server::private();
    server.start();
    let (server, upstream) = (&server, Upstream::shared());
    server
        .call("PUT /secrets/token", json!({ "hosts": ["api.test"], "scheme": "bearer", "value": *TOKEN }))
        .ok();
    let (before, after) = (populate(server, 0..WARM), populate(server, WARM..WARM + AGENTS));
    let each_kib = (after - before) * 1024.0 / AGENTS as f64;
    println!(
        "\n{AGENTS} idle agents took the server and the agent host from {before:.1} to {after:.1} MiB, or {each_kib:.2} KiB each"
    );

    let create = || server.create(json!({ "memory_bytes": MEMORY }));
    drop(create());
    let restore = sample(|_| time(create));
    let (asked, mut turn) = (|| upstream.count(&format!("POST {MODEL}")), String::new());
    let built_in = sample(|round| {
        let before = asked();
        let woken = time(|| {
            turn = send(server, &format!("idle{}", round * 400));
            spin(|| asked() > before)
        });
        finish(server, &turn);
        woken
    });
    deploy(server, "echo", Some(&upload(server, reporting("", ""))), json!({}));
    let echo = || sample(|_| time(|| finish(server, &send(server, "echo"))));
    let alone = echo();
    let python = upload(server, std::fs::read(cached("test-agents/watcher.wasm")).unwrap());
    let compiled = time(|| deploy(server, "python", Some(&python), json!({})));
    let python = sample(|round| {
        deploy(server, &format!("python{round}"), Some(&python), json!({}));
        time(|| {
            let turn = send(server, &format!("python{round}"));
            spin(|| server.get(&turn)["steps"][0].is_object())
        })
    });
    let endless = upload(server, reporting("", "(loop $again (br $again))"));
    for name in ["spin1", "spin2", "spin3", "spin4"] {
        deploy(server, name, Some(&endless), json!({ "fuel": 10_000_000_000_000u64, "time": "5m" }));
        let turn = send(server, name);
        until("it to spin", || server.get(&turn)["state"] == "running");
    }
    thread::sleep(Duration::from_secs(1));
    let crowded = echo();
    println!(
        "A sandbox's restore: {restore:.1} ms. The built-in loop, to its model's request: {built_in:.1} ms"
    );
    println!(
        "The Python component, to its first call: {python:.1} ms, after {:.0} s of compiling",
        compiled / 1e3
    );
    println!(
        "A small component, to its report: {alone:.1} ms, and {crowded:.1} ms beside four endless loops"
    );
    judge("an idle agent's memory over 10 KiB", each_kib / 10.0, 1.0);
    for (name, woken) in
        [("the built-in loop", built_in), ("a small component", alone), ("the Python component", python)]
    {
        judge(&format!("waking {name}, beside a restore"), woken / restore, 0.1);
    }
}
