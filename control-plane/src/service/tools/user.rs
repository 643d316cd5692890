//! Those who list and call tools: a sandbox by its gate, or a key by the API.

use super::{call::Manner, offer::Server};
use crate::{
    Result, Service,
    service::{Caller, access::Role, check, govern::Holder, json::from_json},
};
use coppice_gate::{MAX_DEFERRED, audit::cut, wait_of};
use coppice_policy::{Arguments, Denial};
use coppice_proto::{Code, api, node};
use std::{sync::Arc, time::SystemTime};

/// After these, the call may have run or may yet.
const MAY_RUN: [Denial; 5] = [
    Denial::ToolFailed,
    Denial::PostconditionFailed,
    Denial::OutcomeUnknown,
    Denial::ApprovalPending,
    Denial::StillRunning,
];

#[derive(Clone)]
pub struct ToolUser {
    service: Arc<Service>,
    holder: Holder,
    /// The caller, unless it is the sandbox itself.
    caller: Option<Caller>,
    process: Option<String>,
}

#[derive(Default)]
pub struct ToolRequest {
    pub tool: String,
    pub arguments: Arguments,
    pub intent: Option<String>,
    pub wait_seconds: Option<u64>,
}

pub fn read_arguments(json: Option<&str>) -> Result<Arguments> {
    let json = json.unwrap_or("{}");
    check::within("the size of the arguments", json.len(), 0..=MAX_DEFERRED)?;
    serde_json::from_str(json)
        .map_err(|why| check::invalid(format!("the arguments must be a JSON object: {why}")))
}

impl Service {
    /// Those that its grant could allow.
    pub(in crate::service) async fn tools_of(&self, holder: &Holder) -> Result<Vec<api::Tool>> {
        let servers = self.catalog.tool_servers(&holder.team).await?.into_iter().map(Server::from);
        let servers = servers.chain([super::own::SERVER.clone()]).filter(|it| it.serves(&holder.id));
        let tools = servers.flat_map(|server| Vec::from_iter(server.tools()));
        Ok(tools.filter(|tool| holder.grant.reaches_tool(&tool.name, SystemTime::now()).is_ok()).collect())
    }

    pub(crate) async fn tool_user_on(
        self: &Arc<Self>,
        node: &str,
        sandbox: &str,
        process: &str,
    ) -> Result<ToolUser> {
        let (holder, process) =
            (self.holder_on(node, sandbox).await?, Some(cut(process)).filter(|it| !it.is_empty()));
        Ok(ToolUser { service: self.clone(), holder, caller: None, process })
    }
}

impl ToolUser {
    pub async fn list(&self) -> Result<Vec<api::Tool>> {
        self.service.tools_of(&self.holder).await
    }

    pub async fn call(&self, request: ToolRequest) -> Result<api::ToolResult> {
        if let Some(caller) = self.caller.as_ref().filter(|it| it.access.role != Role::Agent) {
            caller.need(Role::Member)?;
        }
        let gate =
            self.service.gate_of(&self.holder, self.caller.as_ref().and_then(Caller::key_id), false).await?;
        gate.note(|it| (it.intent, it.process) = (request.intent.as_deref().map(cut), self.process.clone()));
        let manner = Manner::Asked(wait_of(request.wait_seconds));
        Ok(match self.service.call_through(&gate, &request.tool, request.arguments, manner).await? {
            Ok((decision, result)) => api::ToolResult {
                decision: decision.to_string(),
                result: Some(result.to_string()),
                ..Default::default()
            },
            Err(refusal) => api::ToolResult {
                decision: refusal.decision.to_string(),
                refusal: Some(refusal.objection.denial.code().into()),
                message: Some(refusal.objection.to_string()),
                approval: refusal.approval,
                result: None,
            },
        })
    }

    /// Its grant and standing as they are now, with any label that a call has left.
    pub async fn latest_grant(&self) -> Result<node::Grant> {
        Ok(self.service.holder(&self.holder.id).await?.message())
    }
}

impl Caller {
    /// Under the key's own ceiling.
    pub(crate) async fn tool_user(&self) -> Result<ToolUser> {
        let holder = self.service.holder(&self.access.key.id).await?;
        Ok(ToolUser { service: self.service.clone(), holder, caller: Some(self.clone()), process: None })
    }

    pub async fn list_tools(self, request: api::ListToolsRequest) -> Result<api::ToolList> {
        let mut user = self.tool_user().await?;
        if let Some(sandbox) = &request.sandbox {
            self.need(Role::Viewer)?;
            user.holder = self.sandbox(sandbox).await?.into();
        }
        Ok(api::ToolList { tools: user.list().await? })
    }

    pub async fn call_tool(self, request: api::CallToolRequest) -> Result<api::ToolResult> {
        let (mut user, api::CallToolRequest { tool, arguments, sandbox, intent, wait_seconds }) =
            (self.tool_user().await?, request);
        if let Some(sandbox) = &sandbox {
            user.holder = self.started_sandbox(sandbox).await?.into();
        }
        user.call(ToolRequest {
            tool,
            arguments: read_arguments(arguments.as_deref())?,
            intent,
            wait_seconds,
        })
        .await
    }

    pub async fn compensate(self, request: api::DecisionRef) -> Result<api::ToolResult> {
        self.need(Role::Member)?;
        self.service.clone().change(self.undo(request.decision)).await
    }

    async fn undo(self, decision: String) -> Result<api::ToolResult> {
        let (mut it, catalog) = (self.recorded(&decision).await?, &self.service.catalog);
        // A call that was deferred ran under a later decision.
        if let Some(approval) = it.decision.approval.as_ref().filter(|_| it.row.compensation.is_none()) {
            let later = catalog.decisions_about(&self.team, approval, 20).await?;
            it = later.into_iter().find(|row| row.compensation.is_some()).map_or(it, Into::into);
        }
        let decision = it.row.id.clone();
        self.call.is_about(&it.decision.sandbox);
        let step: api::ToolStep = from_json(it.row.compensation.as_deref().ok_or_else(|| {
            Code::NotCompensatable
                .because(format!("no call is registered that would undo decision {decision}"))
        })?);
        let (user, arguments) = (self.tool_user().await?, read_arguments(step.args.as_deref())?);
        if !catalog.set_compensated(&decision, true).await? {
            return Err(
                Code::NotCompensatable.because(format!("decision {decision} has been compensated already"))
            );
        }
        let intent = Some(format!("to undo decision {decision}"));
        let called =
            user.call(ToolRequest { tool: step.tool, arguments, intent, wait_seconds: None }).await?;
        if called.refusal.as_deref().and_then(Denial::named).is_some_and(|it| !MAY_RUN.contains(&it)) {
            catalog.set_compensated(&decision, false).await?;
        }
        Ok(called)
    }
}
