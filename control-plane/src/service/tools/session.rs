//! Talking to a tool server of either kind. An error is a sentence on why there is no answer.

use super::{
    local::Pipe,
    offer::{Server, offer_of},
    remote::Remote,
};
use crate::{Service, service::json::to_json};
use coppice_gate::MAX_DEFERRED;
use coppice_policy::Arguments;
use rmcp::model::CallToolRequestParams;
use serde_json::{Value, json};
use std::{sync::Arc, time::Duration};

pub const MAX_PAGES: usize = 32;
const LIST_WAIT: Duration = Duration::from_secs(60);
const CALL_WAIT: Duration = Duration::from_secs(300);

pub enum Session {
    Remote(Remote),
    Local(Pipe),
    /// For the agent of that id.
    Own(Arc<Service>, String),
}

pub async fn within<T>(
    patience: Duration,
    work: impl Future<Output = Result<T, String>>,
) -> Result<T, String> {
    tokio::time::timeout(patience, work)
        .await
        .map_err(|_| format!("no answer in {} s", patience.as_secs()))?
}

impl Service {
    /// Asks what the server offers now, and notes that in `server` and the catalog.
    pub(super) async fn open_session(self: &Arc<Self>, server: &mut Server) -> Result<Session, String> {
        let (listed, session) = if server.spec.url.is_some() {
            let remote = within(LIST_WAIT, Box::pin(Remote::open(self, server))).await?;
            (within(LIST_WAIT, remote.list()).await?, Session::Remote(remote))
        } else {
            let pipe = Box::pin(Pipe::open(self, server)).await.map_err(|fault| fault.message)?;
            (within(LIST_WAIT, pipe.list()).await?, Session::Local(pipe))
        };
        let offered = offer_of(listed);
        if offered != server.offered {
            let text = Some(to_json(&offered))
                .filter(|it| it.len() <= MAX_DEFERRED)
                .ok_or("its tools take over 4 MiB")?;
            self.catalog.note_offer(&server.row, &text).await.map_err(|fault| fault.message)?;
            server.offered = offered;
        }
        Ok(session)
    }
}

impl Session {
    /// MCP's `CallToolResult`, with only its content and whether that is an error.
    pub async fn call(&self, tool: &str, arguments: Arguments) -> Result<Value, String> {
        let params = CallToolRequestParams::new(tool.to_owned()).with_arguments(arguments);
        let called = async {
            match self {
                Session::Remote(remote) => remote.call(params).await,
                Session::Local(pipe) => pipe.request("tools/call", json!(params)).await,
                Session::Own(service, agent) => Box::pin(super::own::call(service, agent, params)).await,
            }
        };
        let called: rmcp::model::CallToolResult = within(CALL_WAIT, called).await?;
        let mut result = json!({ "content": called.content, "isError": called.is_error.unwrap_or(false) });
        if let Some(structured) = called.structured_content {
            result["structuredContent"] = structured;
        }
        Some(result)
            .filter(|it| it.to_string().len() <= MAX_DEFERRED)
            .ok_or_else(|| "its result is over 4 MiB".into())
    }
}
