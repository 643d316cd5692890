//! Deaths at the worst moments, and updates in the middle of a turn.

use super::{allowing, codes, deploy, model_path, order, parsed, prompts, results, turns, waiting_for};
use crate::{
    govern::{add_tools, assert_has, cli, column, review, team},
    restart::started,
    text,
};
use coppice_tests::{Server, Upstream, signal, until};
use rustix::process::Signal;
use serde_json::json;

fn crash(server: &mut Server) {
    server.stop(Signal::KILL);
    server.start();
}

#[test]
fn kill_9_while_an_approval_is_pending_and_just_after_the_booking_yields_one_booking() {
    let (mut server, upstream) = (started(), Upstream::shared());
    let booked =
        |city: &str| upstream.tool_calls("crash", "book").iter().filter(|it| it["city"] == city).count();
    add_tools(&server, "shop", "crash", json!({}));
    let rules = [
        json!({ "tool": "shop.book" }),
        json!({ "tool": "shop.book", "args": { "nights": { "min": 1 } }, "approval": true }),
    ];
    deploy(&server, "crash", json!({ "grant": { "allow": rules } }));

    // The booking has its result, and the model has not yet answered that.
    let turn =
        order(&server, "crash", json!([["shop__book", { "city": "oslo", "nights": 1 }], ["hold", {}]]));
    let approval = waiting_for(&server, "crash", "approval")["subject"].take();
    crash(&mut server);
    assert_eq!(
        (waiting_for(&server, "crash", "approval")["subject"].take(), booked("oslo")),
        (approval.clone(), 0)
    );
    assert_eq!(review(&server, "approve", &approval), "ok");
    until("the model to have the booking", || prompts("crash").len() == 2);
    crash(&mut server);
    until("it to be asked again", || prompts("crash").len() == 3);
    signal(server.agent_host(), Signal::KILL);
    upstream.release(&model_path("crash"));
    assert_eq!((parsed(&results(&server, &turn)[0])["id"].take(), booked("oslo")), (json!("in-oslo"), 1));

    // The shop has the booking, and has not answered. With nights it went through the queue.
    for (count, nights) in [(1, 1), (2, 0)] {
        let turn = order(&server, "crash", json!([["shop__book", { "city": "nowhere", "nights": nights }]]));
        if nights > 0 {
            review(&server, "approve", &waiting_for(&server, "crash", "approval")["subject"]);
        }
        until("the booking", || booked("nowhere") == count);
        crash(&mut server);
        assert!(text(&waiting_for(&server, "crash", "owner")["question"]).contains("shop.book"));
        assert_eq!(booked("nowhere"), count);
        if nights == 0 {
            cli(&server, "agent answer crash Retry").ok();
            until("it to be sent again", || booked("nowhere") == 3);
            crash(&mut server);
            waiting_for(&server, "crash", "owner");
        }
        server.cli(&["agent", "answer", "crash", "it is booked"]).ok();
        let given = results(&server, &turn);
        assert!(codes(&given) == ["outcome_unknown"] && given[0].contains("it is booked"), "{given:?}");
    }
    assert_eq!((booked("oslo"), booked("nowhere")), (1, 3));
}

#[test]
fn turns_go_one_at_a_time_and_one_that_has_begun_ends_under_its_own_version() {
    let team = team("agents-versions");
    let first = deploy(&team, "versions", json!({ "instructions": "Be brief." }));
    assert_eq!(deploy(&team, "versions", json!({ "instructions": "Be brief." }))["version"], 1);
    let asking = order(
        &team,
        "versions",
        json!([["save_note", { "name": "seat", "text": "aisle" }], ["ask_owner", { "question": "Window?" }]]),
    );
    let next = order(&team, "versions", json!([]));
    let question = waiting_for(&team, "versions", "owner")["subject"].take();
    assert_has(
        &deploy(&team, "versions", json!({ "instructions": "Be kind." })),
        json!({ "id": first["id"], "version": 2, "waiting_for": "owner" }),
    );
    assert_eq!(column(&json!(turns(&team, "versions")), "state"), json!(["running", "queued"]));

    let answer = |question| {
        team.call("POST /agents/versions/answer", json!({ "text": "No.", "question": question })).code()
    };
    assert_eq!(
        [answer(json!("qs0")), answer(question.clone()), answer(question)],
        ["no_question", "ok", "no_question"]
    );
    assert_eq!(results(&team, &asking), ["Done.", "No."]);
    results(&team, &next);
    assert_eq!(column(&json!(turns(&team, "versions")), "version"), json!([1, 2]));
    let systems = Vec::from_iter(prompts("versions").iter().map(|it| text(&it["messages"][0]["content"])));
    assert!(
        systems[2].contains("Be brief.") && systems[3].contains("Be kind.") && systems[3].contains("aisle"),
        "{systems:?}"
    );
    assert_eq!(team.get("/agents/versions?version=1")["manifest"]["instructions"], "Be brief.");
}

#[test]
fn a_busy_model_is_waited_for_and_an_empty_budget_suspends_until_it_is_raised() {
    let team = team("agents-budget");
    add_tools(&team, "shop", "agents-budget", json!({ "rooms": { "effect": "read", "rate": "1/2s" } }));
    let model = json!({ "api": "anthropic", "url": "https://api.test/scripted/busy", "name": "scripted", "secret": "token" });
    let with = |requests| {
        let mut grant = allowing(&["shop.rooms"]);
        grant["budget"] = json!({ "requests": requests });
        deploy(&team, "thrifty", json!({ "model": model, "grant": grant, "limits": { "steps": 5 } }))
    };
    with(3);
    let rooms = json!(["shop__rooms", { "city": "oslo" }]);
    let turn = order(&team, "thrifty", json!([rooms, rooms]));
    assert_eq!(waiting_for(&team, "thrifty", "budget")["state"], "suspended");
    with(100);
    assert_eq!(results(&team, &turn), [r#"{"free":3}"#; 2]);
    assert_eq!(
        Upstream::shared().received("/scripted/busy/messages")[0].0["anthropic-version"],
        "2023-06-01"
    );
    let endless =
        super::ended(&team, &order(&team, "thrifty", json!(vec![json!(["recall", { "name": "a" }]); 9])));
    assert_eq!(endless["error"]["code"], "too_many_steps");
}

#[test]
fn a_deploy_changes_the_model_of_a_running_turn_and_refuses_a_misspelt_tool() {
    let team = team("agents-switch");
    deploy(&team, "switch", json!({}));
    let turn = order(&team, "switch", json!([["hold", {}], ["save_note", { "name": "a", "text": "b" }]]));
    until("the first model to be asked", || prompts("switch").len() == 1);
    team.call("PUT /agents/switch", super::manifest("switched", json!({}))).ok();
    Upstream::shared().release(&model_path("switch"));
    assert_eq!(results(&team, &turn), ["Done."]);
    assert_eq!([prompts("switch").len(), prompts("switched").len()], [1, 1]);

    for tool in ["copice.run", "coppice.runn"] {
        let manifest = super::manifest("switch", json!({ "grant": allowing(&[tool]) }));
        assert_eq!(team.call("PUT /agents/switch", manifest).code(), "invalid_grant");
    }
}
