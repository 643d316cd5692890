//! Policy, history, delegation, budgets, approvals, tools and the audit log. Each case has a team of its own, and
//! those that need no guest call tools with a key.

mod approvals;
mod audit;
mod budgets;
mod delegation;
mod effects;
mod hijack;
mod history;
mod policy;
mod tools;

pub use budgets::price_models;

use crate::text;
use coppice_tests::{Events, Ran, Sandbox, Server, TOKEN, eventually, run};
use serde_json::{Value, json};
use std::fs;

pub const MCP_HEADERS: [(&str, &str); 3] = [
    ("content-type", "application/json"),
    ("accept", "application/json, text/event-stream"),
    ("mcp-protocol-version", "2025-06-18"),
];

/// A client of the admin of a new team.
#[track_caller]
pub fn team(name: &str) -> Server {
    Server::shared().call("POST /teams", json!({ "name": name })).ok();
    new_key(Server::shared(), json!({ "name": "admin", "role": "admin", "team": name })).1
}

/// Its id and its client.
#[track_caller]
pub fn new_key(server: &Server, request: Value) -> (String, Server) {
    let key = server.call("POST /keys", request).ok();
    (text(&key["id"]), server.with_key(&text(&key["secret"])))
}

#[track_caller]
pub fn with_role(team: &Server, role: &str) -> Server {
    new_key(team, json!({ "name": role, "role": role })).1
}

#[track_caller]
pub fn agent(team: &Server, ceiling: Value) -> Server {
    new_key(team, json!({ "name": "agent", "role": "agent", "ceiling": ceiling })).1
}

/// Runs in the folder that [`write`] writes to.
pub fn cli(server: &Server, line: &str) -> Ran {
    run(server.command(&[]).args(line.split(' ')).current_dir(&server.folder), b"")
}

pub fn write(server: &Server, name: &str, content: &str) {
    fs::write(server.folder.path().join(name), content).unwrap();
}

#[track_caller]
pub fn items(list: &Value) -> &[Value] {
    list.as_array().unwrap_or_else(|| panic!("{list} is not a list"))
}

/// One field of each item.
#[track_caller]
pub fn column(list: &Value, field: &str) -> Value {
    items(list).iter().map(|item| item[field].clone()).collect()
}

/// `found` can have more fields than `wanted`, at any depth of objects.
#[track_caller]
pub fn assert_has(found: &Value, wanted: Value) {
    fn has(found: &Value, wanted: &Value) -> bool {
        match wanted.as_object() {
            Some(fields) => fields.iter().all(|(name, value)| has(&found[name], value)),
            None => found == wanted,
        }
    }
    assert!(has(found, &wanted), "wanted {wanted}\nin {found:#}");
}

#[track_caller]
pub fn assert_mentions(shown: &str, words: &[&str]) {
    for word in words {
        assert!(shown.contains(word), "{word} is not in\n{shown}");
    }
}

#[track_caller]
pub fn set_token(team: &Server) {
    team.call("PUT /secrets/token", json!({ "hosts": ["api.test"], "scheme": "bearer", "value": *TOKEN }))
        .ok();
}

/// Registers the upstream's MCP server at `/mcp/PLACE`, which answers only if the gate adds the secret.
#[track_caller]
pub fn add_tools(team: &Server, name: &str, place: &str, terms: Value) {
    set_token(team);
    let spec = json!({ "url": format!("https://api.test/mcp/{place}"), "secret": "token", "tools": terms });
    let added = team.call(&format!("PUT /tool-servers/{name}"), json!({ "spec": spec })).ok();
    assert_has(&added, json!({ "state": "ready", "problem": null }));
}

/// It does not wait for an approval.
#[track_caller]
pub fn call(caller: &Server, tool: &str, arguments: Value) -> Value {
    call_waiting(caller, tool, arguments, 0)
}

#[track_caller]
fn call_waiting(caller: &Server, tool: &str, arguments: Value, seconds: u64) -> Value {
    caller
        .call(&format!("POST /tools/{tool}/call"), json!({ "arguments": arguments, "wait_seconds": seconds }))
        .ok()
}

/// The reason code of a tool call, or `ok`.
#[track_caller]
pub fn outcome(called: &Value) -> &str {
    called["refusal"].as_str().unwrap_or_else(|| {
        assert!(called["result"]["content"].is_array() && called["result"]["isError"] != true, "{called}");
        "ok"
    })
}

pub fn rpc(method: &str, params: Value) -> Value {
    json!({ "jsonrpc": "2.0", "id": 1, "method": method, "params": params })
}

/// The arguments with which a guest's curl sends this to its gate's MCP endpoint.
pub fn over_mcp(method: &str, params: Value) -> String {
    let headers = MCP_HEADERS.map(|(name, value)| format!("-H '{name}: {value}' ")).concat();
    format!("{headers}-d '{}' http://coppice.internal/mcp", rpc(method, params))
}

/// From a reply that is JSON, or one event of it.
#[track_caller]
fn mcp_result(reply: &str) -> Value {
    let start = reply.find('{').unwrap_or_else(|| panic!("no message in {reply:?}"));
    let mut message: Value = serde_json::from_str(reply[start..].trim()).expect(reply);
    assert!(message["result"].is_object(), "{reply}");
    message["result"].take()
}

/// The `error` of a refusal, or null.
fn refusal(reply: &str) -> Value {
    serde_json::from_str::<Value>(reply).unwrap_or_default()["error"].clone()
}

#[track_caller]
fn mcp_refusal(reply: &str) -> Value {
    let result = mcp_result(reply);
    assert_eq!(result["isError"], true, "{result}");
    refusal(&text(&result["content"][0]["text"]))
}

/// The body that each of these gets, or `exit N`. One curl makes them all in order, since starting one is slow.
#[track_caller]
fn replies<const N: usize>(sandbox: &Sandbox<'_>, requests: [&str; N]) -> [String; N] {
    let requests = requests.map(|it| format!("-s -w '~%{{exitcode}}~' -H 'Coppice-Wait: 0' {it}"));
    let output = sandbox.sh(&format!("curl {} || :", requests.join(" --next ")));
    let parts: Vec<_> = output.split('~').collect();
    assert_eq!(parts.len(), 2 * N + 1, "{output}");
    std::array::from_fn(|at| match parts[2 * at + 1] {
        "0" => parts[2 * at].to_owned(),
        code => format!("exit {code}"),
    })
}

/// Each request must get that reason code, or else that body. Returns the refusals.
#[track_caller]
pub fn expect<const N: usize>(sandbox: &Sandbox<'_>, cases: [(&str, &str); N]) -> [Value; N] {
    let replies = replies(sandbox, cases.map(|case| case.0));
    let refusals = replies.each_ref().map(|reply| refusal(reply));
    for (at, (request, expected)) in cases.into_iter().enumerate() {
        assert_eq!(
            refusals[at]["code"].as_str().unwrap_or(&replies[at]),
            expected,
            "{request}: {replies:#?}"
        );
    }
    refusals
}

/// What `grant check` says of it, as `VERDICT REASON`.
#[track_caller]
fn check(sandbox: &Sandbox<'_>, method: &str, url: &str) -> String {
    let verdict = sandbox.call("POST /grant/check", json!({ "method": method, "url": url })).ok();
    format!("{} {}", text(&verdict["verdict"]), text(&verdict["reason"]))
}

/// A request that is in flight until `/events/NAME` is released.
fn open_stream(sandbox: &Sandbox<'_>, name: &str) -> Events {
    let mut output =
        sandbox.output(&sandbox.start("user", &format!("curl -sSN https://api.test/events/{name}")), 0);
    output.wait_for("id: 99\n");
    output
}

/// Waits, since a record takes a moment to get from its spool to the log.
pub fn why(team: &Server, decision: &Value) -> Value {
    let route = format!("GET /audit/{}", text(decision));
    eventually(&route, || Some(team.call(&route, json!({}))).filter(|it| it.code() != "decision_not_found"))
        .ok()
}

#[track_caller]
pub fn queue(team: &Server, state: &str) -> Value {
    team.get(&format!("/approvals?state={state}"))["approvals"].take()
}

pub fn await_state(team: &Server, approval: &Value, state: &str) -> Value {
    let path = format!("/approvals/{}", text(approval));
    eventually(&format!("{path} to be {state}"), || Some(team.get(&path)).filter(|it| it["state"] == state))
}

/// The reason code, or `ok`.
pub fn review(reviewer: &Server, verb: &str, approval: &Value) -> String {
    reviewer.call(&format!("POST /approvals/{}/{verb}", text(approval)), json!({})).code()
}
