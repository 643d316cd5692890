//! The MCP face, for guests and for agents outside. It keeps no sessions, so any replica can answer.

use crate::service::{ToolRequest, ToolUser};
use axum::{body::Body, response::Response};
use bytes::Bytes;
use coppice_gate::{MAX_TOOL_MESSAGE, message};
use coppice_proto::{Code, Fault, api, node::HttpMessage};
use http_body_util::BodyExt;
use hyper::Request;
use rmcp::{
    ErrorData, RoleServer, ServerHandler,
    model::{
        CallToolRequestParams, CallToolResponse, CallToolResult, ContentBlock, Implementation,
        ListToolsResult, PaginatedRequestParams, ServerCapabilities, ServerConfig, Tool,
    },
    service::RequestContext,
    transport::streamable_http_server::{
        StreamableHttpServerConfig, StreamableHttpService, session::never::NeverSessionManager,
    },
};
use serde_json::{Value, json};
use tokio_util::sync::CancellationToken;

#[derive(Clone)]
struct Tools {
    user: ToolUser,
    /// Its caller has hung up, and must not take the reply to a deferred call along.
    gone: CancellationToken,
}

fn error(fault: Fault) -> ErrorData {
    let data = Some(json!({ "code": fault.code.name() }));
    if fault.code.http_status() < 500 {
        ErrorData::invalid_request(fault.message, data)
    } else {
        ErrorData::internal_error(fault.message, data)
    }
}

fn result_of(called: api::ToolResult) -> CallToolResult {
    let api::ToolResult { decision, refusal, message, approval, result } = called;
    if let Some(stored) = result.and_then(|it| serde_json::from_str::<CallToolResult>(&it).ok()) {
        let mut result = CallToolResult::success(stored.content);
        (result.structured_content, result.is_error) = (stored.structured_content, stored.is_error);
        return result;
    }
    let mut error = json!({ "code": refusal, "message": message, "decision": decision });
    approval.into_iter().for_each(|it| error["approval"] = it.into());
    CallToolResult::error(vec![ContentBlock::text(json!({ "error": error }).to_string())])
}

impl ServerHandler for Tools {
    fn get_info(&self) -> ServerConfig {
        ServerConfig::new(ServerCapabilities::builder().enable_tools().build())
            .with_server_info(Implementation::new("coppice", env!("CARGO_PKG_VERSION")))
    }

    async fn list_tools(
        &self,
        _: Option<PaginatedRequestParams>,
        _: RequestContext<RoleServer>,
    ) -> Result<ListToolsResult, ErrorData> {
        let tool = |it: api::Tool| {
            let schema: serde_json::Map<_, _> =
                serde_json::from_str(&it.input_schema.unwrap_or_default()).unwrap_or_default();
            Tool::new(it.name, it.description, schema)
        };
        Ok(ListToolsResult::with_all_items(
            self.user.list().await.map_err(error)?.into_iter().map(tool).collect(),
        ))
    }

    async fn call_tool(
        &self,
        params: CallToolRequestParams,
        context: RequestContext<RoleServer>,
    ) -> Result<CallToolResponse, ErrorData> {
        let meta = |name| context.meta.0.0.get(name);
        let request = ToolRequest {
            tool: params.name.into(),
            arguments: params.arguments.unwrap_or_default(),
            intent: meta("coppice/intent").and_then(Value::as_str).map(String::from),
            wait_seconds: meta("coppice/wait").and_then(Value::as_u64),
        };
        let called = self.gone.run_until_cancelled(Box::pin(self.user.call(request))).await;
        let called = called.unwrap_or_else(|| Err(Code::Unavailable.because("the caller has hung up")));
        called.map(|it| CallToolResponse::Complete(result_of(it))).map_err(error)
    }
}

pub async fn answer(user: ToolUser, request: Request<Body>) -> Response {
    let tools = Tools { user, gone: CancellationToken::new() };
    let _asking = tools.gone.clone().drop_guard();
    // A page that has no key gets nothing, whatever name it came by.
    let config =
        StreamableHttpServerConfig::default().disable_allowed_hosts().with_legacy_session_mode(false);
    let config = config.with_json_response(true).with_max_request_body_bytes(MAX_TOOL_MESSAGE);
    let service =
        StreamableHttpService::new(move || Ok(tools.clone()), NeverSessionManager::default().into(), config);
    let (head, body) = service.handle(request).await.into_parts();
    let Ok(body) = body.collect().await;
    Response::from_parts(head, body.to_bytes().into())
}

/// For a request that a gate has carried here.
pub async fn answer_message(user: ToolUser, asked: HttpMessage) -> Result<HttpMessage, Fault> {
    let request = message::to_request(asked).map_err(|error| Code::InvalidArgument.because(error))?;
    if request.uri().path().trim_end_matches('/') != "/mcp" {
        return Ok(HttpMessage {
            status: 404,
            body: Bytes::from_static(b"The tools are at /mcp.\n"),
            ..HttpMessage::default()
        });
    }
    let (head, body) = answer(user, request.map(Body::from)).await.into_parts();
    Ok(message::of_reply(
        &head,
        body.collect().await.map_err(|error| Code::Internal.because(error))?.to_bytes(),
    ))
}
