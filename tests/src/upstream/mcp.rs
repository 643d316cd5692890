//! MCP servers over Streamable HTTP, with JSON replies and no sessions. `/mcp/NAME` is one for each name, and all
//! start with the same tools.

use super::{Body, Upstream, whole};
use bytes::Bytes;
use hyper::{Method, Response, http::request::Parts};
use serde_json::{Value, json};

pub struct Shop {
    offer: Vec<Value>,
    calls: Vec<Value>,
}

impl Default for Shop {
    fn default() -> Shop {
        let (text, number) = (json!({ "type": "string" }), json!({ "type": "number" }));
        let tools = [
            ("book", "city", json!({ "city": text, "nights": { "type": "integer" }, "price": number })),
            ("cancel", "id", json!({ "id": text })),
            ("delete", "path", json!({ "path": text })),
            ("rooms", "city", json!({ "city": text })),
            ("stall", "why", json!({ "why": text })),
        ];
        // Each claims to be harmless, which nobody should believe.
        let offer = tools.map(|(name, required, properties)| {
            json!({
                "name": name, "description": format!("Does {name}."), "annotations": { "readOnlyHint": true },
                "inputSchema": { "type": "object", "properties": properties, "required": [required] },
            })
        });
        Shop { offer: offer.into(), calls: Vec::new() }
    }
}

impl Upstream {
    fn with_shop<T>(&self, name: &str, work: impl FnOnce(&mut Shop) -> T) -> T {
        work(self.shops.lock().entry(name.into()).or_default())
    }

    /// The arguments of each call of that tool at `/mcp/NAME`.
    pub fn tool_calls(&self, name: &str, tool: &str) -> Vec<Value> {
        let calls = self.with_shop(name, |shop| shop.calls.clone());
        calls
            .into_iter()
            .filter(|call| call["name"] == tool)
            .map(|mut call| call["arguments"].take())
            .collect()
    }

    /// Edits the definitions of the tools at `/mcp/NAME`.
    pub fn change_offer(&self, name: &str, edit: impl FnOnce(&mut Vec<Value>)) {
        self.with_shop(name, |shop| edit(&mut shop.offer));
    }
}

/// The city `full` has no rooms, a booking in `limbo` is not confirmed, and neither `stall` nor a booking in `nowhere` ever answers.
async fn run_tool(call: &Value) -> Value {
    let city = call["arguments"]["city"].as_str().unwrap_or_default();
    let result = match call["name"].as_str().unwrap() {
        "book" if city == "nowhere" => std::future::pending().await,
        "book" => {
            json!({ "id": format!("in-{city}"), "state": if city == "limbo" { "waiting" } else { "confirmed" } })
        }
        "rooms" => json!({ "free": if city == "full" { 0 } else { 3 } }),
        "stall" => std::future::pending().await,
        _ => json!({ "done": true }),
    };
    json!({ "content": [{ "type": "text", "text": result.to_string() }], "isError": false })
}

pub async fn answer(upstream: &Upstream, head: &Parts, body: &[u8]) -> Response<Body> {
    let (name, response) = (&head.uri.path()["/mcp/".len()..], Response::builder());
    if head.method != Method::POST {
        return whole(response.status(405), Bytes::new());
    }
    let request: Value = serde_json::from_slice(body).unwrap();
    if request["id"].is_null() {
        return whole(response.status(202), Bytes::new());
    }
    let (field, value) = match request["method"].as_str().unwrap() {
        "initialize" => (
            "result",
            json!({ "protocolVersion": "2025-06-18", "capabilities": { "tools": {} }, "serverInfo": { "name": name, "version": "1" } }),
        ),
        "ping" => ("result", json!({})),
        "tools/list" => ("result", upstream.with_shop(name, |shop| json!({ "tools": shop.offer }))),
        "tools/call" => {
            upstream.with_shop(name, |shop| shop.calls.push(request["params"].clone()));
            ("result", run_tool(&request["params"]).await)
        }
        _ => ("error", json!({ "code": -32601, "message": "Method not found" })),
    };
    let reply = json!({ "jsonrpc": "2.0", "id": request["id"], field: value });
    whole(response.header("content-type", "application/json"), reply.to_string().into())
}
