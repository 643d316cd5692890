//! A model call as OpenAI's Chat Completions and Anthropic's Messages spell it. There is no I/O here.

use super::digest;
use crate::{
    Result,
    service::{check, json::to_json},
};
use bytes::Bytes;
use coppice_gate::{Route, route_of};
use coppice_proto::{
    agent::{CallModel, Failure, Message, Outcome, Role, ToolCall},
    api,
};
use hyper::{Request, Uri, header::CONTENT_TYPE};
use prost::Message as _;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};
use std::{collections::HashMap, sync::Arc};

const MAX_TOOL_NAME: usize = 64;
/// In one reply.
const MAX_CALLS: usize = 128;
const MAX_ECHO: usize = 256 << 10;
const REASONING_FIELDS: [&str; 2] = ["reasoning_content", "reasoning_details"];

/// The reasoning in a reply that makes calls, and its signatures. Some models refuse that reply if it comes back without them.
#[derive(Default, Serialize, Deserialize)]
pub struct Echo {
    /// The digest of the model and the message.
    of: String,
    /// Anthropic's thinking blocks.
    blocks: Vec<Value>,
    fields: Map<String, Value>,
    /// The `extra_content` of each call.
    extras: Vec<Value>,
}

pub struct Model {
    pub route: Route,
    pub name: String,
    uri: Uri,
    is_anthropic: bool,
    secret: Option<String>,
    max_tokens: u64,
}

/// Both take only letters, digits, dashes and underscores. No two tools get the same one.
pub fn spelt(name: &str) -> String {
    let is_kept = |c: char| c.is_ascii_alphanumeric() || "-_".contains(c);
    let plain = name.replacen('.', "__", 1);
    if plain.len() <= MAX_TOOL_NAME && plain.chars().all(is_kept) && plain.replacen("__", ".", 1) == name {
        return plain;
    }
    format!("{:.55}_{:.8}", plain.replace(|c| !is_kept(c), "_"), digest(name))
}

fn object(json: &str) -> Value {
    serde_json::from_str(json).ok().filter(Value::is_object).unwrap_or_else(|| json!({}))
}

fn text_of(value: &Value) -> String {
    value.as_str().unwrap_or_default().into()
}

fn items(value: &Value) -> &[Value] {
    value.as_array().map_or(&[], Vec::as_slice)
}

/// It is a text, or a list of parts.
fn content_of(content: &Value) -> String {
    items(content).iter().filter_map(|it| it["text"].as_str()).chain(content.as_str()).collect()
}

pub fn name_of(role: Role) -> &'static str {
    ["system", "user", "assistant", "tool"][role as usize]
}

fn for_openai((it, echo): (&Message, Option<&Echo>)) -> Value {
    let mut message = json!({ "role": name_of(it.role()), "content": it.text });
    if !it.calls.is_empty() {
        let call = |it: &ToolCall| json!({ "id": it.id, "type": "function", "function": { "name": spelt(&it.name), "arguments": object(&it.arguments).to_string() } });
        message["tool_calls"] = it.calls.iter().map(call).collect();
    }
    if it.role() == Role::Tool {
        message["tool_call_id"] = json!(it.call_id);
    }
    if let Some(echo) = echo {
        echo.fields.iter().for_each(|(name, value)| message[name] = value.clone());
        for (call, extra) in message["tool_calls"]
            .as_array_mut()
            .into_iter()
            .flatten()
            .zip(&echo.extras)
            .filter(|it| !it.1.is_null())
        {
            call["extra_content"] = extra.clone();
        }
    }
    message
}

/// The results of one message's calls must come in one message, and no text may be empty.
fn for_anthropic<'a>(messages: impl Iterator<Item = (&'a Message, Option<&'a Echo>)>) -> Vec<Value> {
    let mut turns = Vec::<(&str, Vec<Value>)>::new();
    for (it, echo) in messages.filter(|it| it.0.role() != Role::System) {
        let text = match it.role() {
            Role::Tool => {
                Some(json!({ "type": "tool_result", "tool_use_id": it.call_id, "content": it.text }))
            }
            _ => (!it.text.trim().is_empty()).then(|| json!({ "type": "text", "text": it.text })),
        };
        let call = |it: &ToolCall| json!({ "type": "tool_use", "id": it.id, "name": spelt(&it.name), "input": object(&it.arguments) });
        let (role, blocks) = (
            if it.role() == Role::Assistant { "assistant" } else { "user" },
            echo.into_iter().flat_map(|it| it.blocks.clone()).chain(text).chain(it.calls.iter().map(call)),
        );
        match turns.last_mut().filter(|last| last.0 == role) {
            Some(last) => last.1.extend(blocks),
            None => turns.push((role, blocks.collect())),
        }
    }
    turns.into_iter().map(|(role, content)| json!({ "role": role, "content": content })).collect()
}

impl Model {
    pub fn read(api::AgentModel { api, url, name, secret, max_tokens }: api::AgentModel) -> Result<Model> {
        let (is_anthropic, end) = match api.as_deref() {
            None | Some("openai") => (false, "/chat/completions"),
            Some("anthropic") => (true, "/messages"),
            Some(other) => {
                return Err(check::invalid(format!(
                    "model.api is openai or anthropic, not {}",
                    check::quoted(other)
                )));
            }
        };
        let uri =
            format!("{}{end}", url.trim().trim_end_matches('/').trim_end_matches(end)).parse::<Uri>().ok();
        let found = uri
            .filter(|it| it.query().is_none() && it.path().ends_with(end))
            .and_then(|uri| Some((route_of(&uri)?, uri)));
        let (route, uri) = found.ok_or_else(|| {
            check::invalid("model.url is an http:// or https:// URL with no login or query, such as https://api.openai.com/v1")
        })?;
        if secret.as_ref().is_some_and(|it| !check::is_name(it) || (it.starts_with("sk-") && it.len() > 32)) {
            return Err(check::invalid(
                "model.secret is the name that `coppice secret set` gave to the key, and not the key",
            ));
        }
        check::within("the length of model.name", name.len(), 1..=256)?;
        let max_tokens = check::within("model.max_tokens", max_tokens.unwrap_or(4096), 1..=1_000_000)?;
        Ok(Model { route, name, uri, is_anthropic, secret, max_tokens })
    }

    /// What a grant needs for it.
    pub fn entry(&self) -> api::Rule {
        api::Rule {
            host: self.route.host.to_string(),
            ports: vec![self.route.port.into()],
            methods: vec!["POST".into()],
            paths: vec![self.uri.path().into()],
            secret: self.secret.clone(),
            meter: Some(true),
            ..Default::default()
        }
    }

    fn digest_of(&self, message: &Message) -> String {
        digest([format!("{} {} ", self.uri, self.name).into_bytes(), message.encode_to_vec()].concat())
    }

    fn body(&self, CallModel { messages, tools }: &CallModel, echoes: &[Arc<Echo>]) -> Value {
        // Each goes back once, so an agent cannot multiply them.
        let mut echoes = HashMap::<_, _>::from_iter(echoes.iter().map(|it| (&it.of, &**it)));
        let echoed = messages
            .iter()
            .map(|it| (it, (!it.calls.is_empty()).then(|| echoes.remove(&self.digest_of(it))).flatten()));
        let host = self.uri.host().unwrap_or_default();
        // OpenAI's newer models refuse the older name, and other servers ignore the newer.
        let is_openais =
            !self.is_anthropic && (host == "api.openai.com" || host.ends_with(".openai.azure.com"));
        let limit = if is_openais { "max_completion_tokens" } else { "max_tokens" };
        let mut body = json!({ "model": self.name, limit: self.max_tokens });
        let tools = tools.iter().map(|it| (spelt(&it.name), &it.description, object(&it.input_schema)));
        if self.is_anthropic {
            let system = messages.iter().filter(|it| it.role() == Role::System).map(|it| &*it.text);
            (body["system"], body["messages"]) =
                (Vec::from_iter(system).join("\n\n").into(), for_anthropic(echoed).into());
            body["tools"] =
                tools.map(|it| json!({ "name": it.0, "description": it.1, "input_schema": it.2 })).collect();
        } else {
            body["messages"] = echoed.map(for_openai).collect();
            body["tools"] = tools.map(|it| json!({ "type": "function", "function": { "name": it.0, "description": it.1, "parameters": it.2 } })).collect();
        }
        body.as_object_mut()
            .into_iter()
            .for_each(|it| it.retain(|_, value| *value != json!([]) && *value != ""));
        body
    }

    pub fn request(&self, call: &CallModel, echoes: &[Arc<Echo>]) -> Result<Request<Bytes>> {
        let mut request = Request::post(&self.uri).header(CONTENT_TYPE, "application/json");
        if self.is_anthropic {
            request = request.header("anthropic-version", "2023-06-01");
        }
        request.body(self.body(call, echoes).to_string().into()).map_err(check::invalid)
    }

    pub fn reply(&self, call: &CallModel, body: &[u8]) -> Result<Outcome, Failure> {
        let reply: Value = serde_json::from_slice(body).unwrap_or_default();
        let names = HashMap::<_, _>::from_iter(call.tools.iter().map(|it| (spelt(&it.name), &it.name)));
        let asked = |id: &Value, name: &Value, arguments: &Value| ToolCall {
            id: text_of(id),
            name: names.get(&text_of(name)).map_or_else(|| text_of(name), ToString::to_string),
            arguments: match arguments {
                Value::String(text) if !text.trim().is_empty() => text.clone(),
                other => object(&other.to_string()).to_string(),
            },
        };
        let (choice, blocks) = (&reply["choices"][0], items(&reply["content"]));
        if blocks.len().max(items(&choice["message"]["tool_calls"]).len()) > MAX_CALLS {
            return Err(Failure::new("model_failed", format!("the reply has over {MAX_CALLS} calls")));
        }
        let (text, calls) = match self.is_anthropic {
            true if reply["content"].is_array() => (
                content_of(&reply["content"]),
                blocks
                    .iter()
                    .filter(|it| it["type"] == "tool_use")
                    .map(|it| asked(&it["id"], &it["name"], &it["input"]))
                    .collect(),
            ),
            false if choice["message"].is_object() => (
                content_of(&choice["message"]["content"]) + &text_of(&choice["message"]["refusal"]),
                items(&choice["message"]["tool_calls"])
                    .iter()
                    .map(|it| asked(&it["id"], &it["function"]["name"], &it["function"]["arguments"]))
                    .collect(),
            ),
            _ => {
                let why =
                    format!("the reply is not one of that model.api: {:.300}", String::from_utf8_lossy(body));
                return Err(Failure::new("model_failed", why));
            }
        };
        if reply["stop_reason"] == "max_tokens" || choice["finish_reason"] == "length" {
            return Err(Failure::new(
                "model_cut_off",
                format!("the reply reached model.max_tokens, which is {}", self.max_tokens),
            ));
        }
        if reply["stop_reason"] == "refusal" || choice["finish_reason"] == "content_filter" {
            return Err(Failure::new(
                "model_refused",
                format!("its provider's filter stopped the reply: {text:.300}"),
            ));
        }
        let message = Message { role: Role::Assistant.into(), text, calls, ..Message::default() };
        Ok(Outcome {
            echo: self.echo_of(&message, &reply).unwrap_or_default(),
            message: Some(message),
            ..Outcome::default()
        })
    }

    fn echo_of(&self, message: &Message, reply: &Value) -> Option<String> {
        let said = &reply["choices"][0]["message"];
        let is_thought = |it: &&Value| it["type"] == "thinking" || it["type"] == "redacted_thinking";
        let echo = Echo {
            of: self.digest_of(message),
            blocks: items(&reply["content"]).iter().filter(is_thought).cloned().collect(),
            fields: REASONING_FIELDS
                .iter()
                .map(|name| (name.to_string(), said[name].clone()))
                .filter(|it| !it.1.is_null())
                .collect(),
            extras: items(&said["tool_calls"]).iter().map(|it| it["extra_content"].clone()).collect(),
        };
        let is_empty =
            echo.blocks.is_empty() && echo.fields.is_empty() && echo.extras.iter().all(Value::is_null);
        (!is_empty && !message.calls.is_empty()).then(|| to_json(&echo)).filter(|it| it.len() <= MAX_ECHO)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use coppice_proto::agent::Tool;

    #[test]
    fn names_are_spelt_as_both_apis_allow_and_stay_apart() {
        let long = "x".repeat(70);
        let names =
            ["a.b", "a__b", "a_.b", "a._b", "a.b.c", "a.b/c", "a.b_c", "own", &long, &long[1..]].map(spelt);
        assert_eq!([&names[0], &names[6], &names[7]], ["a__b", "a__b_c", "own"]);
        assert_eq!(std::collections::HashSet::<_>::from_iter(&names).len(), names.len());
        let is_allowed = |name: &String| {
            name.len() <= 64 && name.bytes().all(|it| it.is_ascii_alphanumeric() || b"-_".contains(&it))
        };
        assert!(names.iter().all(is_allowed), "{names:?}");
    }

    fn model(api: &str, name: &str) -> Model {
        let (api, url) = (Some(api.into()), "https://a.test".into());
        Model::read(api::AgentModel { api, url, name: name.into(), ..Default::default() }).unwrap()
    }

    #[test]
    fn a_replys_reasoning_goes_back_with_it_and_only_to_its_own_model() {
        let call = json!({ "id": "1", "type": "function", "function": { "name": "a", "arguments": "{}" }, "extra_content": { "signature": "SEAL" } });
        let openai =
            json!({ "role": "assistant", "content": "", "reasoning_content": "SEAL", "tool_calls": [call] });
        let blocks = json!([{ "type": "thinking", "signature": "SEAL" }, { "type": "tool_use", "id": "1", "name": "a", "input": {} }]);
        let anthropic = json!({ "role": "assistant", "content": blocks });
        for (api, reply, said) in [
            ("openai", json!({ "choices": [{ "message": openai }] }), &openai),
            ("anthropic", anthropic.clone(), &anthropic),
        ] {
            let outcome = model(api, "m").reply(&CallModel::default(), reply.to_string().as_bytes()).unwrap();
            let call = CallModel { messages: Vec::from_iter(outcome.message), tools: Vec::new() };
            let echoes = [Arc::new(serde_json::from_str(&outcome.echo).unwrap())];
            assert_eq!(model(api, "m").body(&call, &echoes)["messages"][0], *said);
            assert!(!model(api, "other").body(&call, &echoes).to_string().contains("SEAL"));
        }
    }

    #[test]
    fn a_reply_can_come_in_parts_and_one_that_was_filtered_fails() {
        let read = |reason: &str| {
            let choice = json!({ "message": { "content": [{ "text": "a" }, { "text": "b" }] }, "finish_reason": reason });
            model("openai", "m")
                .reply(&CallModel::default(), json!({ "choices": [choice] }).to_string().as_bytes())
        };
        assert_eq!(read("stop").unwrap().message.unwrap().text, "ab");
        assert_eq!(read("content_filter").unwrap_err().code, "model_refused");
    }

    #[test]
    fn anthropic_gets_the_results_of_parallel_calls_in_one_message() {
        let settings = api::AgentModel {
            api: Some("anthropic".into()),
            url: "https://a.test/v1/messages/".into(),
            name: "m".into(),
            ..Default::default()
        };
        let (model, tools) =
            (Model::read(settings).unwrap(), vec![Tool { name: "a.b".into(), ..Tool::default() }]);
        let mut call = CallModel { messages: Vec::new(), tools };
        let uses =
            ["1", "2"].map(|id| json!({ "type": "tool_use", "id": id, "name": "a__b", "input": { "n": 1 } }));
        let reply =
            model.reply(&call, json!({ "content": uses }).to_string().as_bytes()).unwrap().message.unwrap();
        assert_eq!(
            reply.calls[1],
            ToolCall { id: "2".into(), name: "a.b".into(), arguments: r#"{"n":1}"#.into() }
        );
        let result = |id: &str| Message {
            role: Role::Tool.into(),
            text: "r".into(),
            call_id: Some(id.into()),
            ..Message::default()
        };
        call.messages = vec![reply, result("1"), result("2")];
        let results =
            ["1", "2"].map(|id| json!({ "type": "tool_result", "tool_use_id": id, "content": "r" }));
        assert_eq!(
            model.body(&call, &[])["messages"],
            json!([{ "role": "assistant", "content": uses }, { "role": "user", "content": results }])
        );
        let flood = json!({ "content": vec![json!({ "type": "tool_use" }); MAX_CALLS + 1] }).to_string();
        assert_eq!(model.reply(&call, flood.as_bytes()).unwrap_err().code, "model_failed");
        assert_eq!(model.entry().paths, ["/v1/messages"]);
        assert_eq!(
            model.reply(&call, br#"{"content":[],"stop_reason":"max_tokens"}"#).unwrap_err().code,
            "model_cut_off"
        );
    }
}
