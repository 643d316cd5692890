//! The tools that only agents have. They take the path of any other, so a grant must list them.

use super::offer::{Definition, Server};
use crate::{Result, Service, catalog::ToolServerRow, service::check};
use coppice_proto::api;
use rmcp::model::{CallToolRequestParams, CallToolResult, ContentBlock};
use serde_json::{Value, json};
use std::sync::{Arc, LazyLock};

pub const OWN_SERVER: &str = "coppice";
pub const SPAWN: &str = "coppice.spawn";

/// It is the same for every team.
pub static SERVER: LazyLock<Server> = LazyLock::new(server);

fn server() -> Server {
    let tools = [
        (
            "run",
            "Run a shell command in a Linux microVM of your own. Its files last from one call to the next.",
            "command",
            json!({
                "command": { "type": "string" },
                "stdin": { "type": "string" },
                "sandbox": { "type": "string", "pattern": "^[a-z0-9-]{1,32}$", "description": "Which of your sandboxes. Default: main" },
                "timeout_seconds": { "type": "integer", "minimum": 1, "maximum": 240, "description": "Default: 60" },
            }),
        ),
        (
            "spawn",
            "Give a task to a new sub-agent, which spends from your budget, and get its report.",
            "task",
            json!({
                "task": { "type": "string", "minLength": 1 },
                "tools": { "type": "array", "items": { "type": "string" }, "description": "Those of your tools that it gets. Default: all" },
                "grant": { "type": "object", "description": "A part of your grant, in place of `tools`" },
                "wait": { "type": "boolean", "description": "If false, you go on, and its report wakes you later" },
            }),
        ),
    ];
    let mut server = Server::from(ToolServerRow { name: OWN_SERVER.into(), ..Default::default() });
    for (name, description, required, properties) in tools {
        let input_schema = json!({ "type": "object", "properties": properties, "required": [required], "additionalProperties": false });
        server.offered.insert(name.into(), Definition { description: description.into(), input_schema });
        // What the sandbox or the sub-agent does to the world is decided by itself.
        server
            .spec
            .tools
            .insert(name.into(), api::ToolTerms { effect: Some("read".into()), ..Default::default() });
    }
    server.accept();
    server
}

/// A fault of the request's is the tool's result. After one of the platform's, the outcome is unknown.
pub async fn call(
    service: &Arc<Service>,
    agent: &str,
    params: CallToolRequestParams,
) -> Result<CallToolResult, String> {
    let arguments = Value::Object(params.arguments.unwrap_or_default());
    let done = async {
        match &*params.name {
            "run" => {
                service.run_for_agent(agent, serde_json::from_value(arguments).map_err(check::invalid)?).await
            }
            _ => {
                service
                    .spawn_for_agent(agent, serde_json::from_value(arguments).map_err(check::invalid)?)
                    .await
            }
        }
    };
    match done.await {
        Ok(result) => Ok(CallToolResult::success(vec![ContentBlock::text(result.to_string())])),
        Err(fault) if fault.code.http_status() < 500 => {
            Ok(CallToolResult::error(vec![ContentBlock::text(fault.to_string())]))
        }
        Err(fault) => Err(fault.message),
    }
}
