//! The routes for hosted agents.

use super::{
    routes::Routes,
    wire::{Failure, Json, NoInput, Query},
};
use crate::{Service, service::Delivery};
use axum::{
    extract::{Path, Request, State},
    http::Method,
};
use coppice_proto::{Code, api::*};
use std::sync::Arc;

pub fn agents(routes: &mut Routes) {
    routes.at(Method::GET, "/agents", "ListAgents", |call, Query(request)| call.caller.list_agents(request));
    routes.at(Method::PUT, "/agents/{id}", "DeployAgent", |call, Json(request)| {
        call.caller.deploy_agent(DeployAgentRequest { name: call.id, ..request })
    });
    routes.at(Method::GET, "/agents/{id}", "GetAgent", |call, Query(request)| {
        call.caller.get_agent(GetAgentRequest { agent: call.id, ..request })
    });
    routes.at(Method::DELETE, "/agents/{id}", "DeleteAgent", |call, NoInput| {
        call.caller.delete_agent(AgentRef { agent: call.id })
    });
    routes.at(Method::POST, "/agents/{id}/stop", "StopAgent", |call, NoInput| {
        call.caller.stop_agent(AgentRef { agent: call.id })
    });
    routes.at(Method::POST, "/agents/{id}/messages", "SendToAgent", |call, Json(request)| {
        call.caller.send_to_agent(SendRequest { agent: call.id, ..request })
    });
    routes.at(Method::POST, "/agents/{id}/answer", "AnswerAgent", |call, Json(request)| {
        call.caller.answer_agent(AnswerRequest { agent: call.id, ..request })
    });
    routes.at(Method::GET, "/agents/{id}/turns", "ListTurns", |call, Query(request)| {
        call.caller.list_turns(ListTurnsRequest { agent: call.id, ..request })
    });
    routes.at(Method::GET, "/turns/{id}", "GetTurn", |call, NoInput| {
        call.caller.get_turn(TurnRef { turn: call.id })
    });
    routes.at(Method::GET, "/agents/{id}/memory", "ListMemory", |call, Query(request)| {
        call.caller.list_memory(MemoryRef { agent: call.id, ..request })
    });
    routes.at(Method::DELETE, "/agents/{id}/memory", "DeleteMemory", |call, Query(request)| {
        call.caller.delete_memory(MemoryRef { agent: call.id, ..request })
    });
}

/// It takes a signature in place of a key.
pub async fn hook(
    State(service): State<Arc<Service>>,
    Path((agent, name)): Path<(String, String)>,
    request: Request,
) -> Result<axum::Json<TurnRef>, Failure> {
    let (head, body) = request.into_parts();
    let too_large = |_| {
        Failure(Code::TooLarge.because(format!("a delivery is at most {} KiB", Delivery::MAX_BODY >> 10)))
    };
    let body = axum::body::to_bytes(body, Delivery::MAX_BODY).await.map_err(too_large)?;
    let [id, timestamp, signatures] = ["webhook-id", "webhook-timestamp", "webhook-signature"]
        .map(|name| head.headers.get(name).and_then(|it| it.to_str().ok()).unwrap_or_default());
    let taken =
        service.take_delivery(&agent, &name, Delivery { id, timestamp, signatures, body: &body }).await;
    taken.map(|turn| axum::Json(TurnRef { turn })).map_err(Failure)
}
