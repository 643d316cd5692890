//! A model that does as it is told, under `/scripted/`, in either dialect.
//!
//! Its plan is every script in what it has been shown, be that its owner's message or a tool's result. It makes the plan's
//! calls one at a time, and then reports their results as a JSON list.

use super::{Body, Upstream, whole};
use hyper::Response;
use serde_json::{Value, json};

const MARK: &str = "SCRIPT ";

/// Each call is a tool's name as the model knows it, and its arguments. One named `hold` is no call: the reply that would
/// follow it waits until the model's path is released.
pub fn script(calls: Value) -> String {
    format!("{MARK}{calls}")
}

/// The owner's text and the tools' results, each with whether it is a result.
fn shown(request: &Value) -> Vec<(bool, &str)> {
    let mut texts = Vec::new();
    for message in request["messages"]
        .as_array()
        .unwrap()
        .iter()
        .filter(|it| it["role"] == "user" || it["role"] == "tool")
    {
        match &message["content"] {
            Value::Array(blocks) => texts.extend(blocks.iter().map(|it| {
                (it["type"] == "tool_result", it["text"].as_str().or(it["content"].as_str()).unwrap())
            })),
            text => texts.push((message["role"] == "tool", text.as_str().unwrap())),
        }
    }
    texts
}

pub async fn answer(upstream: &Upstream, path: &str, body: &[u8]) -> Response<Body> {
    let (request, response) = (serde_json::from_slice::<Value>(body).unwrap(), Response::builder());
    if path.contains("/busy") && upstream.received(path).len() == 1 {
        return whole(response.status(429).header("retry-after", "1"), "slow down".into());
    }
    let shown = shown(&request);
    let results = Vec::from_iter(shown.iter().filter(|it| it.0).map(|it| it.1));
    let scripts = shown.iter().filter_map(|it| {
        serde_json::Deserializer::from_str(it.1.split_once(MARK)?.1)
            .into_iter::<Vec<(String, Value)>>()
            .next()?
            .ok()
    });
    let (mut made, mut next) = (0, None);
    for (name, arguments) in Vec::from_iter(scripts.flatten()) {
        match (name == "hold", made == results.len()) {
            (true, true) => upstream.await_stage(path, 1).await,
            (true, false) => {}
            (false, false) => made += 1,
            (false, true) => {
                next = Some((name, arguments));
                break;
            }
        }
    }
    let (id, text) =
        (format!("call{made}"), if next.is_some() { "Next.".into() } else { json!(results).to_string() });
    let reply = if path.ends_with("/messages") {
        let call =
            next.map(|(name, input)| json!({ "type": "tool_use", "id": id, "name": name, "input": input }));
        let content = Vec::from_iter([json!({ "type": "text", "text": text })].into_iter().chain(call));
        json!({ "role": "assistant", "content": content, "usage": { "input_tokens": 10, "output_tokens": 5 } })
    } else {
        let calls = next.map(|(name, arguments)| [json!({ "id": id, "type": "function", "function": { "name": name, "arguments": arguments.to_string() } })]);
        let message = json!({ "role": "assistant", "content": text, "tool_calls": calls });
        json!({ "choices": [{ "message": message }], "usage": { "prompt_tokens": 10, "completion_tokens": 5 } })
    };
    whole(response.header("content-type", "application/json"), reply.to_string().into())
}
