//! OpenAI- and Anthropic-style APIs under `/metered/`. Each call uses 10 tokens of input, 4 more from a cache, and
//! 5 of output. A model whose name ends in `broken` fails.

use super::{Body, whole};
use bytes::Bytes;
use futures_util::stream;
use http_body_util::{BodyExt, StreamBody};
use hyper::{Response, body::Frame};
use serde_json::{Value, json};

/// The whole reply, and the events of a streamed one.
fn openai(request: &Value) -> (Value, Vec<String>) {
    let usage = json!({
        "prompt_tokens": 14, "completion_tokens": 5, "total_tokens": 19, "prompt_tokens_details": { "cached_tokens": 4 },
    });
    let chunk = |choices: Value, usage: &Value| {
        let chunk = json!({ "object": "chat.completion.chunk", "model": request["model"], "choices": choices, "usage": usage });
        format!("data: {chunk}\n\n")
    };
    let mut events = vec![chunk(json!([{ "index": 0, "delta": { "content": "an answer" } }]), &Value::Null)];
    if request["stream_options"]["include_usage"] == true {
        events.push(chunk(json!([]), &usage));
    }
    events.push("data: [DONE]\n\n".into());
    let choices = json!([{ "index": 0, "message": { "role": "assistant", "content": "an answer" } }]);
    (
        json!({ "object": "chat.completion", "model": request["model"], "choices": choices, "usage": usage }),
        events,
    )
}

fn anthropic(request: &Value) -> (Value, Vec<String>) {
    let message = |content: Value, output: u64| {
        let usage = json!({ "input_tokens": 10, "cache_read_input_tokens": 4, "output_tokens": output });
        json!({ "type": "message", "role": "assistant", "model": request["model"], "content": content, "usage": usage })
    };
    let events = [
        json!({ "type": "message_start", "message": message(json!([]), 1) }),
        json!({ "type": "content_block_delta", "index": 0, "delta": { "type": "text_delta", "text": "an answer" } }),
        json!({ "type": "message_delta", "delta": { "stop_reason": "end_turn" }, "usage": { "output_tokens": 5 } }),
        json!({ "type": "message_stop" }),
    ];
    let events = events.map(|event| format!("event: {}\ndata: {event}\n\n", event["type"].as_str().unwrap()));
    (message(json!([{ "type": "text", "text": "an answer" }]), 5), events.into())
}

pub fn answer(path: &str, body: &[u8]) -> Response<Body> {
    let (request, response) =
        (serde_json::from_slice::<Value>(body).unwrap_or_default(), Response::builder());
    if request["model"].as_str().is_none_or(|model| model.ends_with("broken")) {
        return whole(response.status(500), "the model failed".into());
    }
    let (reply, events) = if path.ends_with("/messages") { anthropic(&request) } else { openai(&request) };
    if request["stream"] != true {
        return whole(response.header("content-type", "application/json"), reply.to_string().into());
    }
    // Pieces end in the middle of lines, as they can on a network.
    let pieces: Vec<_> = events.concat().as_bytes().chunks(23).map(Bytes::copy_from_slice).collect();
    let frames = stream::iter(pieces.into_iter().map(Frame::data).map(Ok));
    response.header("content-type", "text/event-stream").body(StreamBody::new(frames).boxed_unsync()).unwrap()
}
