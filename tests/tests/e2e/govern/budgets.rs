//! Budgets, and the metering of model calls.

use super::{
    add_tools, assert_has, assert_mentions, call, cli, expect, new_key, outcome, replies, team, write,
};
use coppice_tests::{Sandbox, Server, Upstream, until};
use serde_json::{Value, json};

/// The longer pattern holds. A call of the upstream's then costs 72 millionths of a dollar.
const PRICES: &str = "
[[prices]]
model = 'test-*'
input = '900.00'
output = '900.00'

[[prices]]
model = 'test-small*'
input = '2.00'
output = '10.00'
cache_read = '0.50'
";
const OPENAI: &str = "chat/completions";
const ANTHROPIC: &str = "messages";

pub fn price_models() {
    let operator = Server::shared().with_key(&Server::shared().key);
    write(&operator, "prices.toml", PRICES);
    cli(&operator, "prices set prices.toml").ok();
}

fn account(sandbox: &Sandbox<'_>) -> Value {
    sandbox.call("GET /budget", json!({})).ok()["accounts"][0].take()
}

/// A call is settled after its reply has gone, and holds its larger reservation until then.
#[track_caller]
fn assert_settles_at(sandbox: &Sandbox<'_>, tokens: usize) {
    until(&format!("{tokens} tokens to be spent"), || {
        account(sandbox)["spent"]["tokens"].as_u64().unwrap() <= tokens as u64
    });
    assert_eq!(account(sandbox)["spent"]["tokens"], tokens);
}

fn post(path: &str, body: &Value) -> String {
    format!("-H 'Content-Type: application/json' -d '{body}' https://api.test/metered/{path}")
}

#[test]
fn model_calls_are_reserved_for_and_settled_by_their_usage_streamed_or_not() {
    let team = team("models");
    price_models();
    assert_mentions(&cli(&team, "prices show").ok(), &["test-small*", "0.50"]);
    let budget = json!({ "tokens": 10_000, "usd": "0.05" });
    let sandbox = team
        .create(json!({ "grant": { "allow": [{ "host": "api.test", "meter": true }], "budget": budget } }));

    let asking = |model: &str, limit: u64| json!({ "model": model, "max_tokens": limit, "messages": [] });
    let (whole, mut streamed) = (asking("test-small-1", 8), asking("test-small-1", 8));
    streamed["stream"] = true.into();
    let mut with_usage = streamed.clone();
    with_usage["stream_options"] = json!({ "include_usage": true });
    let calls = [
        post(OPENAI, &whole),
        post(OPENAI, &with_usage),
        post(ANTHROPIC, &whole),
        post(ANTHROPIC, &streamed),
    ];
    for reply in replies(&sandbox, calls.each_ref().map(String::as_str)) {
        assert_mentions(&reply, &["an answer"]);
    }
    expect(
        &sandbox,
        [
            (&post(OPENAI, &asking("test-small-broken", 8)), "the model failed"),
            (&post(OPENAI, &asking("unpriced", 8)), "model_not_priced"),
            // Too much money, and then too many tokens by the default limit.
            (&post(OPENAI, &asking("test-small-1", 6000)), "budget_exhausted"),
            (&post(OPENAI, &json!({ "model": "test-small-1" })), "budget_exhausted"),
            (&post("batches", &whole), "cannot_meter"),
        ],
    );
    assert_eq!(Upstream::shared().requests("POST /metered/").len(), 5);
    assert_settles_at(&sandbox, 4 * 19);
    assert_has(
        &account(&sandbox),
        json!({ "holder": sandbox.id, "limit": budget, "spent": { "usd": "0.000288" } }),
    );
    until("each call's tokens to be on record", || {
        team.records("kind=http").iter().filter(|it| it["tokens"] == 19 && it["effect"] == "read").count()
            == 4
    });

    // With no usage to go by, its bytes count, up to the reservation.
    let [reply] = replies(&sandbox, [&post(OPENAI, &streamed)]);
    assert_mentions(&reply, &["an answer", "[DONE]"]);
    assert_settles_at(&sandbox, 4 * 19 + streamed.to_string().len() + 8);
}

#[test]
fn a_budget_is_shared_with_what_is_delegated_and_nothing_resets_it() {
    let (team, upstream) = (team("budgets"), Upstream::shared());
    add_tools(&team, "shop", "budgets", json!({ "rooms": { "effect": "read" } }));
    let budget = json!({ "requests": 4, "irreversible": 1 });
    let grant =
        json!({ "grant": { "allow": [{ "host": "api.test" }, { "tool": "shop.*" }], "budget": budget } });
    let sandbox = team.create(grant.clone());
    let snapshot = sandbox.snapshot();
    let (get, post) = ("https://api.test/budgeted", "-d x https://api.test/budgeted");
    expect(&sandbox, [(post, "hello"), (post, "budget_exhausted"), (get, "hello")]);

    sandbox.rewind(&snapshot);
    sandbox.call("PUT /grant", grant).ok();
    let richer = json!({ "grant": { "budget": { "requests": 5 } } });
    assert_eq!(sandbox.call("POST /fork", richer).code(), "grant_too_wide");
    let (_, agent) = new_key(&team, json!({ "name": "outside", "sandbox": sandbox.id }));
    assert_eq!(outcome(&call(&agent, "shop.cancel", json!({ "id": "a" }))), "budget_exhausted");
    assert_eq!(outcome(&call(&agent, "shop.rooms", json!({ "city": "oslo" }))), "ok");
    expect(&sandbox, [(post, "budget_exhausted"), (get, "hello"), (get, "budget_exhausted")]);

    assert_eq!((upstream.count("POST /budgeted"), upstream.count("GET /budgeted")), (1, 2));
    assert_has(&account(&sandbox), json!({ "limit": budget, "spent": budget }));
    assert_mentions(&cli(&team, &format!("budget {}", sandbox.id)).ok(), &[&sandbox.id, "4"]);
}
