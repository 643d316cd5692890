//! Warm pools, hints and the queue of starts.

use crate::{ask, images::finish, restart::holdings};
use coppice_tests::{Sandbox, Server, await_exit, eventually, kill_if_alive, processes_in, until};
use rustix::process::Signal;
use serde_json::{Value, json};
use std::{fs, thread};

fn server_with(settings: &str) -> Server {
    let mut server = Server::private();
    server.configure_node(settings);
    server.start();
    server
}

fn await_warm(server: &Server, template: &str, count: u64) {
    let is_it = |pool: &&Value| pool["template"] == template;
    let counts = |pools: Value| {
        pools["pools"]
            .as_array()
            .unwrap()
            .iter()
            .filter(is_it)
            .map(|it| [&it["warm"], &it["target"]].map(Value::as_u64))
            .collect::<Vec<_>>()
    };
    until(&format!("{count} warm of {template}"), || counts(server.get("/pools")) == [[Some(count); 2]]);
}

fn was_warm(sandbox: &Sandbox<'_>) -> bool {
    sandbox.log().contains("out of the warm pool")
}

#[test]
fn a_warm_sandbox_gets_its_own_identity_and_the_pool_outlasts_crashes() {
    let mut server = server_with("");
    server.cli(&["pool", "set", "base", "2"]).ok();
    await_warm(&server, "base", 2);
    let granted =
        server.create(json!({ "env": { "OWN": "1" }, "grant": { "allow": [{ "host": "api.test" }] } }));
    let plain = server.create(json!({}));
    assert!(was_warm(&granted) && was_warm(&plain));
    let [ours, theirs] = [&granted, &plain]
        .map(|it| it.sh("echo $OWN $(hostname) $(whoami); head -c 16 /dev/urandom | md5sum"));
    assert!(
        ours.starts_with(&format!("1 {} user\n", granted.id))
            && theirs.starts_with(&format!("{} user\n", plain.id))
    );
    assert_ne!(ours.lines().last(), theirs.lines().last());
    assert_eq!([&granted, &plain].map(|it| ask(it, "http://api.test/")), ["hello", "exit 6"]);
    granted.sh("echo kept > note");
    assert_eq!(granted.fork(1)[0].sh("cat note"), "kept");
    drop((granted, plain));

    await_warm(&server, "base", 2);
    server.stop(Signal::KILL);
    server.start();
    await_warm(&server, "base", 2);
    let vms = || {
        processes_in(&server.data)
            .into_iter()
            .filter(|(_, line)| !line.contains(" pager "))
            .collect::<Vec<_>>()
    };
    until("the last server's warm VMs to go", || vms().len() == 2);
    vms().iter().for_each(|(pid, _)| kill_if_alive(*pid));
    assert_eq!(server.create(json!({})).sh("echo started"), "started");

    server.cli(&["pool", "set", "base", "0"]).ok();
    let await_spare = || {
        // A VM that the pool was still making has a state, and a spare has none.
        let has_state = |folder: fs::DirEntry| folder.path().join("state").exists();
        eventually("the pager, its mount, one spare and its folder", || {
            let (spare, held) = (vms().first()?.0, holdings(&server).len());
            let is_only_spare = !fs::read_dir(server.data.join("node/vms")).unwrap().flatten().any(has_state);
            (held == 4 && is_only_spare && vms().first()?.0 == spare).then_some(spare)
        })
    };
    let spare = await_spare();
    assert_eq!(server.create(json!({})).vm().unwrap().1, spare);
    let spare = await_spare();
    kill_if_alive(spare);
    await_exit(spare);
    assert_eq!(server.create(json!({})).sh("echo started"), "started");
    server.cli(&["hint", "--template", "base", "--wait"]).ok();
    assert!(server.stop(Signal::INT));
    assert_eq!(holdings(&server), [""; 0]);
}

#[test]
fn pools_follow_demand_hints_and_names_inside_their_budget() {
    let server = server_with("pool_memory = '300MiB'");
    assert_eq!([(); 2].map(|()| was_warm(&server.create(json!({})))), [false; 2]);
    until("demand to warm one", || server.get("/pools")["pools"][0]["warm"].as_u64() > Some(0));
    assert!(was_warm(&server.create(json!({}))));

    let build = |text: &str| {
        server
            .call(
                "POST /builds",
                json!({ "names": ["hinted"], "dockerfile": format!("FROM base\nENV V={text}") }),
            )
            .ok()
    };
    build("old");
    server.call("POST /hints", json!({ "template": "hinted", "count": 100, "wait": true })).ok();
    let pools = server.get("/pools");
    let held: u64 = pools["pools"].as_array().unwrap().iter().find(|it| it["names"][0] == "hinted").unwrap()
        ["held_bytes"]
        .as_u64()
        .unwrap();
    assert!((150 << 20..=300 << 20).contains(&held), "{pools}");

    // A size that is set comes before the hint, and moves with the name.
    server.cli(&["pool", "set", "hinted", "1", "--memory", "256m"]).ok();
    finish(&server, &build("new"));
    let is_warm = |it: &Value| it["size"] == 1 && it["warm"] == 1 && it["names"][0] == "hinted";
    until("the new version's pool", || server.get("/pools")["pools"].as_array().unwrap().iter().any(is_warm));
    let sandbox = server.create(json!({ "template": "hinted", "memory_bytes": 256 << 20 }));
    assert_eq!((was_warm(&sandbox), &*sandbox.sh("echo $V")), (true, "new"));
    server.cli(&["pool", "set", "hinted", "auto", "--memory", "256m"]).ok();
    assert!(server.get("/pools")["pools"].as_array().unwrap().iter().all(|it| it["size"].is_null()));
    for (hint, code) in [
        (json!({ "template": "none" }), "template_not_found"),
        (json!({ "sandbox": sandbox.id, "count": 2 }), "invalid_argument"),
    ] {
        assert_eq!(server.call("POST /hints", hint).code(), code);
    }
}

#[test]
fn a_hint_fetches_a_paused_sandbox_and_does_not_run_it() {
    let (mut server, _bucket) = Server::on_s3("");
    server.start();
    let sandbox = server.create(json!({}));
    sandbox.sh("echo kept > /dev/shm/note");
    sandbox.post("/pause");
    let sandbox = sandbox.keep();
    server.lose_node();
    server.start();
    let (sandbox, fetched) =
        (server.own(&sandbox), || server.get("/store")["fetched_bytes"].as_u64().unwrap());
    let before = fetched();
    server.cli(&["hint", "--sandbox", &sandbox.id, "--wait"]).ok();
    let ahead = fetched() - before;
    assert_eq!((sandbox.state(), sandbox.vm()), ("paused".into(), None));
    sandbox.post("/resume");
    assert_eq!(sandbox.sh("cat /dev/shm/note"), "kept");
    assert!(fetched() - before - ahead < ahead, "{ahead} of {} bytes came ahead", fetched() - before);
}

#[test]
fn a_burst_past_the_queue_is_told_to_come_back_and_leaks_nothing() {
    let server = server_with("starts = 1\nqueue = 4\npool_memory = '0B'");
    let (running, baseline) = (server.create(json!({})), holdings(&server).len());
    let curl = || {
        let mut curl = std::process::Command::new("curl");
        curl.args([
            "-s",
            "-d{}",
            "-w",
            "\n%{http_code} %header{retry-after}",
            "--oauth2-bearer",
            &server.key,
        ]);
        coppice_tests::run(curl.arg(format!("http://{}/api/v1/sandboxes", server.address)), b"").ok()
    };
    let replies: Vec<_> = thread::scope(|scope| {
        let creates: Vec<_> = (0..24).map(|_| scope.spawn(curl)).collect();
        assert_eq!(running.sh("echo answers"), "answers");
        creates.into_iter().map(|create| create.join().unwrap()).collect()
    });
    let (made, refused): (Vec<_>, Vec<_>) = replies.iter().partition(|reply| reply.ends_with("\n200"));
    assert!(made.len() >= 5 && !refused.is_empty(), "{replies:?}");
    assert!(
        refused.iter().all(|reply| reply.ends_with("\n429 1") && reply.contains("overloaded")),
        "{refused:?}"
    );
    assert_eq!(server.get("/sandboxes")["sandboxes"].as_array().unwrap().len(), 1 + made.len());
    made.iter()
        .for_each(|reply| drop(server.own(&serde_json::from_str(reply.lines().next().unwrap()).unwrap())));
    until("the baseline", || holdings(&server).len() == baseline);
}
