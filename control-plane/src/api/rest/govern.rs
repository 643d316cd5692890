//! The routes for grants, policy, budgets, approvals, tools and the audit log.

use super::{
    routes::Routes,
    wire::{Call, Json, NoInput, Query, Raw},
};
use axum::http::Method;
use coppice_proto::api::*;

pub fn grants(routes: &mut Routes) {
    routes.at(Method::GET, "/sandboxes/{id}/grant", "GetGrant", |call, NoInput| {
        call.caller.get_grant(SandboxRef { sandbox: call.id })
    });
    routes.at(Method::PUT, "/sandboxes/{id}/grant", "SetGrant", |call, Json(request)| {
        call.caller.set_grant(SetGrantRequest { sandbox: call.id, ..request })
    });
    routes.at(Method::POST, "/sandboxes/{id}/grant/check", "CheckGrant", |call, Json(request)| {
        call.caller.check_grant(CheckGrantRequest { sandbox: call.id, ..request })
    });
    routes.at(Method::GET, "/sandboxes/{id}/grant/changes", "ListGrantChanges", |call, NoInput| {
        call.caller.list_grant_changes(SandboxRef { sandbox: call.id })
    });
    routes.at(Method::POST, "/sandboxes/{id}/grant/revoke", "RevokeGrant", |call, Json(request)| {
        call.caller.revoke_grant(RevokeGrantRequest { sandbox: call.id, ..request })
    });
    routes.at(Method::GET, "/sandboxes/{id}/budget", "GetSpending", |call, NoInput| {
        call.caller.get_spending(SandboxRef { sandbox: call.id })
    });
    routes.at(Method::POST, "/sandboxes/{id}/commit", "Commit", |call, NoInput| {
        call.caller.commit(SandboxRef { sandbox: call.id })
    });
    routes.at(Method::POST, "/history/clear", "ClearHistory", |call, Json(request)| {
        call.caller.clear_history(request)
    });
    routes.at(Method::GET, "/prices", "GetPrices", |call, NoInput| call.caller.get_prices(Empty {}));
    routes.at(Method::PUT, "/prices", "SetPrices", |call, Json(request)| call.caller.set_prices(request));
}

pub fn policy(routes: &mut Routes) {
    routes.at(Method::GET, "/policy", "GetPolicy", |call, Query(request)| call.caller.get_policy(request));
    routes.at(Method::PUT, "/policy", "SetPolicy", |call, Json(request)| call.caller.set_policy(request));
    routes.at(Method::GET, "/policy/versions", "ListPolicies", |call, NoInput| {
        call.caller.list_policies(Empty {})
    });
    routes.at(Method::POST, "/policy/revoke", "RevokePolicy", |call, Json(request)| {
        call.caller.revoke_policy(request)
    });
    routes.at(Method::POST, "/policy/test", "TestPolicy", |call, Json(request)| {
        call.caller.test_policy(request)
    });
}

pub fn approvals(routes: &mut Routes) {
    routes.at(Method::GET, "/approvals", "ListApprovals", |call, Query(request)| {
        call.caller.list_approvals(request)
    });
    routes.at(Method::GET, "/approvals/{id}", "GetApproval", |call, NoInput| {
        call.caller.get_approval(ApprovalRef { approval: call.id })
    });
    routes.at(Method::POST, "/approvals/{id}/approve", "Approve", |call, Json(request)| {
        call.caller.approve(ReviewRequest { approval: call.id, ..request })
    });
    routes.at(Method::POST, "/approvals/{id}/deny", "Deny", |call, Json(request)| {
        call.caller.deny(ReviewRequest { approval: call.id, ..request })
    });
    routes.at(Method::GET, "/webhook", "GetWebhook", |call, NoInput| call.caller.get_webhook(Empty {}));
    routes.at(Method::PUT, "/webhook", "SetWebhook", |call, Json(request)| call.caller.set_webhook(request));
}

pub fn tools(routes: &mut Routes) {
    routes.at(Method::GET, "/tool-servers", "ListToolServers", |call, NoInput| {
        call.caller.list_tool_servers(Empty {})
    });
    routes.at(Method::GET, "/tool-servers/{id}", "GetToolServer", |call, NoInput| {
        call.caller.get_tool_server(ToolServerRef { name: call.id })
    });
    routes.at(Method::PUT, "/tool-servers/{id}", "SetToolServer", |call, Json(request)| {
        call.caller.set_tool_server(SetToolServerRequest { name: call.id, ..request })
    });
    routes.at(Method::POST, "/tool-servers/{id}/accept", "AcceptToolServer", |call, Json(request)| {
        call.caller.accept_tool_server(AcceptToolServerRequest { name: call.id, ..request })
    });
    routes.at(Method::DELETE, "/tool-servers/{id}", "DeleteToolServer", |call, NoInput| {
        call.caller.delete_tool_server(ToolServerRef { name: call.id })
    });
    routes.at(Method::GET, "/tools", "ListTools", |call, Query(request)| call.caller.list_tools(request));
    routes.at(Method::POST, "/tools/{id}/call", "CallTool", |call, Json(request)| {
        call.caller.call_tool(CallToolRequest { tool: call.id, ..request })
    });
}

pub fn audit(routes: &mut Routes) {
    routes.at(Method::GET, "/audit", "ListDecisions", |call, Query(request)| {
        call.caller.list_decisions(request)
    });
    routes.at(Method::GET, "/audit/{id}", "ExplainDecision", |call, NoInput| {
        call.caller.explain_decision(DecisionRef { decision: call.id })
    });
    routes.at(Method::POST, "/audit/{id}/compensate", "Compensate", |call, NoInput| {
        call.caller.compensate(DecisionRef { decision: call.id })
    });
    routes.at(Method::POST, "/audit/verify", "VerifyAudit", |call, Json(request)| {
        call.caller.verify_audit(request)
    });
    routes.raw(Method::GET, "/audit/export", "ExportAudit", async |call: Call, Query(request)| {
        call.caller.export_audit(request).await.map(Raw)
    });
}
