//! `coppice mcp`: sandboxes as an agent's tools, over stdio. Whoever starts it chooses the grant, and the agent cannot.

mod holdings;
mod tools;

use super::{build, exec::Signals, sandboxes};
use crate::{
    args::McpOptions,
    client::{Answer, Client},
};
use anyhow::{Result, ensure};
use coppice_proto::api::SandboxRef;
use holdings::Holdings;
use rmcp::{
    ErrorData, RoleServer, ServerHandler, ServiceExt,
    model::{
        CallToolRequestParams, CallToolResponse, CallToolResult, Implementation, ListToolsResult,
        PaginatedRequestParams, ServerCapabilities, ServerConfig,
    },
    service::RequestContext,
};
use serde_json::json;
use std::sync::Arc;

const INSTRUCTIONS: &str = "Each sandbox is a Linux VM. Take a snapshot before a risky step and rewind if it goes \
    wrong, or fork to try several ways at once. Both keep files and running processes.";

struct Agent(Arc<Holdings>);

impl ServerHandler for Agent {
    fn get_info(&self) -> ServerConfig {
        ServerConfig::new(ServerCapabilities::builder().enable_tools().build())
            .with_server_info(Implementation::new("coppice", env!("CARGO_PKG_VERSION")))
            .with_instructions(INSTRUCTIONS)
    }

    async fn list_tools(
        &self,
        _: Option<PaginatedRequestParams>,
        _: RequestContext<RoleServer>,
    ) -> Result<ListToolsResult, ErrorData> {
        Ok(ListToolsResult::with_all_items(tools::all()))
    }

    async fn call_tool(
        &self,
        params: CallToolRequestParams,
        context: RequestContext<RoleServer>,
    ) -> Result<CallToolResponse, ErrorData> {
        let arguments = params.arguments.unwrap_or_default().into();
        let result = match Box::pin(tools::call(&self.0, &params.name, arguments, context.ct)).await {
            Ok(answer) => CallToolResult::structured(answer),
            Err(fault) => CallToolResult::structured_error(
                json!({ "error": { "code": fault.code.name(), "message": fault.message } }),
            ),
        };
        Ok(CallToolResponse::Complete(result))
    }
}

pub async fn serve(mut client: Client, options: McpOptions) -> Result<()> {
    let McpOptions { sandbox: names, max_sandboxes, keep, create } = options;
    ensure!(create.name.is_none(), "--name cannot be shared by the agent's sandboxes; use --label");
    let request = sandboxes::request(create)?;
    build::pull_if_missing(&mut client, request.image.as_ref()).await?;
    let mut lent = Vec::new();
    for sandbox in names {
        lent.push(client.get_sandbox(SandboxRef { sandbox }).await.answer()?.id);
    }
    let holdings = Arc::new(Holdings::new(client, request, lent, max_sandboxes, keep));
    let mut signals = Signals::catch()?;
    let session = async {
        Agent(holdings.clone()).serve((tokio::io::stdin(), tokio::io::stdout())).await?.waiting().await?;
        anyhow::Ok(())
    };
    let ended = tokio::select! {
        ended = session => ended,
        _ = signals.next() => Ok(()),
    };
    holdings.release().await;
    ended
}
