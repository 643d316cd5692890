//! Hosted agents, with a model that follows scripts.

mod examples;
mod helpers;
mod isolation;
mod memory;
mod recovery;
mod triggers;

use crate::{govern::set_token, text};
use coppice_tests::{Server, Upstream, eventually, script};
use serde_json::{Value, json};

pub fn model_path(place: &str) -> String {
    format!("/scripted/{place}/chat/completions")
}

/// What the model at `/scripted/PLACE` has been sent.
pub fn prompts(place: &str) -> Vec<Value> {
    Upstream::shared()
        .received(&model_path(place))
        .iter()
        .map(|it| serde_json::from_slice(&it.1).unwrap())
        .collect()
}

pub fn manifest(place: &str, mut fields: Value) -> Value {
    let model = json!({ "url": format!("https://api.test/scripted/{place}"), "name": "scripted", "secret": "token", "max_tokens": 100 });
    for (name, value) in [("goal", json!("Do as you are told")), ("model", model)] {
        fields.as_object_mut().unwrap().entry(name).or_insert(value);
    }
    json!({ "manifest": fields })
}

/// Its model is at the place of its own name.
#[track_caller]
pub fn deploy(team: &Server, name: &str, fields: Value) -> Value {
    set_token(team);
    team.call(&format!("PUT /agents/{name}"), manifest(name, fields)).ok()
}

fn allowing(tools: &[&str]) -> Value {
    json!({ "allow": Value::from_iter(tools.iter().map(|tool| json!({ "tool": tool }))) })
}

/// Returns the turn's id.
#[track_caller]
fn say(team: &Server, agent: &str, message: &str) -> String {
    text(&team.call(&format!("POST /agents/{agent}/messages"), json!({ "text": message })).ok()["id"])
}

#[track_caller]
pub fn order(team: &Server, agent: &str, calls: Value) -> String {
    say(team, agent, &script(calls))
}

#[track_caller]
fn ended(team: &Server, turn: &str) -> Value {
    eventually(&format!("turn {turn} to end"), || {
        Some(team.get(&format!("/turns/{turn}"))).filter(|it| it["ended_at"].is_string())
    })
}

/// What its calls gave it.
#[track_caller]
pub fn results(team: &Server, turn: &str) -> Vec<String> {
    let turn = ended(team, turn);
    serde_json::from_str(turn["report"].as_str().unwrap_or_else(|| panic!("{turn:#}"))).unwrap()
}

/// The reason code of each refusal, or else `ok`.
fn codes(results: &[String]) -> Vec<String> {
    results.iter().map(|it| parsed(it)["error"]["code"].as_str().unwrap_or("ok").into()).collect()
}

fn parsed(result: &str) -> Value {
    serde_json::from_str(result).unwrap_or_default()
}

/// It fails at once if the agent has nothing left to wait for.
#[track_caller]
pub fn waiting_for(team: &Server, agent: &str, what: &str) -> Value {
    eventually(&format!("{agent} to wait for {what}"), || {
        let found = team.get(&format!("/agents/{agent}"));
        let is_there = found["waiting_for"] == what;
        assert!(is_there || found["open_turns"] != 0, "{}", team.cli(&["agent", "logs", agent]).ok());
        is_there.then_some(found)
    })
}

/// Oldest first.
fn turns(team: &Server, agent: &str) -> Vec<Value> {
    team.get(&format!("/agents/{agent}/turns"))["turns"].as_array().unwrap().iter().rev().cloned().collect()
}

/// The one that a trigger of that name has started, once it has ended.
#[track_caller]
fn turn_of(team: &Server, agent: &str, trigger: &str) -> Value {
    let found = eventually(&format!("{trigger} to fire"), || {
        turns(team, agent).into_iter().find(|it| it["trigger_name"] == trigger)
    });
    ended(team, &text(&found["id"]))
}

#[track_caller]
fn sign(hook: &Value, id: &str, age_seconds: u64, body: &str) -> [(&'static str, String); 3] {
    use aws_lc_rs::hmac;
    use base64::{Engine, prelude::BASE64_STANDARD};
    let key = BASE64_STANDARD.decode(text(&hook["secret"]).strip_prefix("whsec_").unwrap()).unwrap();
    let time = std::time::UNIX_EPOCH.elapsed().unwrap().as_secs() - age_seconds;
    let tag = hmac::sign(&hmac::Key::new(hmac::HMAC_SHA256, &key), format!("{id}.{time}.{body}").as_bytes());
    [
        ("webhook-id", id.into()),
        ("webhook-timestamp", time.to_string()),
        ("webhook-signature", format!("v1,old v1,{}", BASE64_STANDARD.encode(tag))),
    ]
}

/// With no key.
fn deliver(team: &Server, hook: &Value, signed: &[(&str, String); 3], body: &str) -> coppice_tests::Reply {
    let headers = Vec::from_iter(signed.iter().map(|it| (it.0, &*it.1)).chain([("authorization", "")]));
    team.send(&format!("POST /{}", text(&hook["path"])), &headers, body.to_owned())
}
