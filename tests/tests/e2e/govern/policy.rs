//! The team's policy, and what `grant check` and `grant changes` say.

use super::{
    add_tools, assert_has, assert_mentions, call, check, cli, column, expect, items, open_stream, outcome,
    queue, team, why, write,
};
use crate::text;
use coppice_tests::{Server, Upstream};
use serde_json::{Value, json};

const PERMIT_ALL: &str = "permit (principal, action, resource);\n";
const FOR_TOOLS: &str = r#"
@id("most") permit (principal, action == Action::"tool", resource) unless { context.tool == "shop.cancel" };

@id("large") @defer
forbid (principal, action, resource == Tool::"shop.book") when { context.cents > 10000 };

@id("overflows") forbid (principal, action, resource == Tool::"shop.book")
when { context.numbers.hasTag("nights") && context.numbers.getTag("nights") * 4611686018427387904 < 0 };
"#;
const NOT_OSLO: &str = r#"
@id("not-oslo") forbid (principal, action, resource)
when { context.args.hasTag("city") && context.args.getTag("city") == "oslo" };
"#;
const FOR_HOSTS: &str = r#"
permit (principal, action, resource);
@id("no-deletes") forbid (principal, action, resource == Host::"api.test") when { context.method == "DELETE" };
@id("cut") forbid (principal, action, resource) when { context.path == "/events/policy-cut" };
@id("barred") forbid (principal, action, resource == Host::"barred.test");
@id("puts") @defer forbid (principal, action, resource) when { context.method == "PUT" };
"#;

/// Returns its version.
#[track_caller]
fn set(team: &Server, policy: &str) -> String {
    write(team, "policy.cedar", policy);
    cli(team, "policy set policy.cedar").ok()
}

#[test]
fn a_policy_is_validated_decides_is_tried_on_the_record_and_has_its_widening_revoked() {
    let team = team("policy");
    add_tools(&team, "shop", "policy", json!({ "book": { "amount": "price" } }));
    for (policy, saying) in [
        ("\npermit (principal, action resource);", "line 2"),
        ("permit (principal, action, resource) when { context.metod == \"GET\" };", "metod"),
        ("@defer permit (principal, action, resource);", "@defer"),
    ] {
        let refused = team.call("PUT /policy", json!({ "text": policy }));
        assert_eq!(refused.code(), "invalid_policy", "{policy}");
        assert_mentions(&text(&refused.json()["error"]["message"]), &[saying]);
    }
    assert_eq!(team.call("PUT /policy", json!({})).code(), "invalid_argument");
    assert_eq!(team.get("/policy")["version"], 0);

    let strict = format!("{FOR_TOOLS}{NOT_OSLO}");
    assert_eq!(set(&team, &strict), "1");
    for (tool, arguments, expected, rules) in [
        ("shop.book", json!({ "city": "bergen", "price": 100, "nights": 1 }), "ok", json!(["most"])),
        ("shop.book", json!({ "city": "bergen", "price": 100.001 }), "approval_pending", json!(["large"])),
        ("shop.book", json!({ "city": "oslo", "price": 500 }), "policy_forbids", json!(["not-oslo"])),
        (
            "shop.book",
            json!({ "city": "bergen", "price": 1, "nights": 2 }),
            "policy_error",
            json!(["overflows"]),
        ),
        ("shop.cancel", json!({ "id": "any" }), "policy_not_permitted", json!([])),
    ] {
        let called = call(&team, tool, arguments);
        assert_eq!(outcome(&called), expected, "{called}");
        let story = why(&team, &called["decision"]);
        assert_has(&story["decision"], json!({ "policy_version": 1, "rules": rules }));
        for name in items(&rules).iter().map(text) {
            assert_mentions(&text(&story["rules"][&name]), &["principal", &name]);
        }
    }
    assert_eq!(column(&queue(&team, "pending"), "reason"), json!(["policy_defers"]));
    assert_eq!(Upstream::shared().tool_calls("policy", "book").len(), 1);

    let try_out = |policy: &str| team.call("POST /policy/test", json!({ "text": policy })).ok();
    assert_has(&try_out(&strict), json!({ "examined": 5, "changed": 0 }));
    assert_eq!(try_out(PERMIT_ALL)["changed"], 4);
    let tried = try_out(FOR_TOOLS);
    assert_eq!(tried["changed"], 1, "{tried}");
    let difference = &tried["differences"][0];
    assert_has(difference, json!({ "was": { "reason": "policy_forbids" }, "now": { "verdict": "defer" } }));
    write(&team, "next.cedar", FOR_TOOLS);
    let printed = String::from_utf8(cli(&team, "policy test next.cedar").stdout).unwrap();
    assert_mentions(&printed, &[&text(&difference["decision"]["id"])]);

    let in_oslo = || call(&team, "shop.rooms", json!({ "city": "oslo" }));
    assert_eq!(outcome(&in_oslo()), "policy_forbids");
    assert_eq!(set(&team, FOR_TOOLS), "2");
    assert_eq!(outcome(&in_oslo()), "ok");
    cli(&team, "policy revoke 2").ok();
    assert_eq!(outcome(&in_oslo()), "policy_forbids");
    assert_eq!(set(&team, ""), "4");
    assert_eq!(outcome(&call(&team, "shop.cancel", json!({ "id": "any" }))), "ok");

    let versions = team.get("/policy/versions")["policies"].take();
    assert_eq!(column(&versions, "widens"), json!([false, true, false, true]));
    assert_mentions(&cli(&team, "policy ls").ok(), &[&text(&versions[0]["by"])]);
    assert_eq!(cli(&team, "policy show 1").ok(), strict.trim());
    assert_eq!(team.call("GET /policy?version=9", json!({})).code(), "policy_not_found");
}

#[test]
fn a_new_policy_cuts_what_it_forbids_and_a_check_does_nothing() {
    let (team, upstream) = (team("checks"), Upstream::shared());
    set(&team, PERMIT_ALL);
    let grant = |hosts: &[&str]| {
        let allow: Value = hosts.iter().map(|host| json!({ "host": host })).collect();
        json!({ "grant": { "allow": allow } })
    };
    let sandbox = team.create(grant(&["api.test", "barred.test"]));
    let [mut kept, mut cut] = ["policy-kept", "policy-cut"].map(|name| open_stream(&sandbox, name));
    set(&team, FOR_HOSTS);
    assert_ne!(cut.finish()["exit"]["exit_code"], 0);
    upstream.release("/events/policy-kept");
    kept.wait_for("id: 199\n");

    write(&team, "none.toml", "[[allow]]\nhost = 'other.test'");
    for (words, code, reason) in [
        ("POST https://api.test/checked", 0, "allow"),
        ("DELETE https://api.test/checked", 1, "policy_forbids"),
        ("PUT https://api.test/checked", 2, "policy_defers"),
        ("api.test:22", 1, "port_not_granted"),
        ("https://api.test/checked --grant none.toml", 1, "host_not_granted"),
    ] {
        let ran = cli(&team, &format!("grant check {} {words}", sandbox.id));
        assert!(
            ran.code == code && String::from_utf8_lossy(&ran.stdout).contains(reason),
            "{words}: {ran:?}"
        );
    }
    assert_eq!((upstream.count("POST /checked"), queue(&team, "all")), (0, json!([])));

    expect(
        &sandbox,
        [
            ("-d x https://api.test/policed", "hello"),
            ("-X DELETE https://api.test/policed", "policy_forbids"),
            ("-X PUT https://api.test/policed", "approval_pending"),
            ("--path-as-is https://api.test/events/x/../policy-cut", "ambiguous_path"),
            ("https://barred.test/", "exit 6"),
        ],
    );
    for request in ["DELETE /policed", "PUT /policed", "DNS barred.test"] {
        assert_eq!(upstream.count(request), 0, "{request}");
    }

    // Revoking a widening does not bring back what a later change took away.
    sandbox.call("PUT /grant", grant(&["api.test", "barred.test", "other.test"])).ok();
    sandbox.call("PUT /grant", grant(&["api.test", "other.test"])).ok();
    let changes = sandbox.call("GET /grant/changes", json!({})).ok()["changes"].take();
    let [.., wider, narrower] = items(&changes) else { panic!("{changes}") };
    assert!(wider["widens"] == true && narrower["widens"] == false, "{changes}");
    assert_mentions(&cli(&team, &format!("grant changes {}", sandbox.id)).ok(), &[&text(&wider["by"])]);
    assert_eq!(check(&sandbox, "GET", "https://other.test/"), "allow granted");
    cli(&team, &format!("grant revoke {} --change {}", sandbox.id, wider["change"])).ok();
    assert_eq!(column(&sandbox.inspect()["grant"]["allow"], "host"), json!(["api.test"]));
}
