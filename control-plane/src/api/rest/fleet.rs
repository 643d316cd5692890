//! The routes for teams, keys, usage, events and nodes.

use super::{
    routes::Routes,
    wire::{Call, Json, Lines, NoInput, Query},
};
use axum::http::Method;
use coppice_proto::api::*;

pub fn teams(routes: &mut Routes) {
    routes.at(Method::POST, "/teams", "CreateTeam", |call, Json(request)| call.caller.create_team(request));
    routes.at(Method::GET, "/teams", "ListTeams", |call, NoInput| call.caller.list_teams(Empty {}));
    routes.at(Method::PUT, "/teams/{id}/quota", "SetQuota", |call, Json(request)| {
        call.caller.set_quota(SetQuotaRequest { team: call.id, ..request })
    });
    routes.at(Method::DELETE, "/teams/{id}", "DeleteTeam", |call, NoInput| {
        call.caller.delete_team(TeamRef { team: call.id })
    });
    routes.at(Method::POST, "/keys", "CreateKey", |call, Json(request)| call.caller.create_key(request));
    routes.at(Method::GET, "/keys", "ListKeys", |call, Query(request)| call.caller.list_keys(request));
    routes.at(Method::DELETE, "/keys/{id}", "RevokeKey", |call, NoInput| {
        call.caller.revoke_key(KeyRef { key: call.id })
    });
    routes.at(Method::GET, "/usage", "GetUsage", |call, Query(request)| call.caller.get_usage(request));
    routes.raw(Method::GET, "/events", "ReadEvents", async |call: Call, Query(request)| {
        call.caller.read_events(request).await.map(Lines)
    });
}

pub fn nodes(routes: &mut Routes) {
    routes.at(Method::GET, "/nodes", "ListNodes", |call, NoInput| call.caller.list_nodes(Empty {}));
    routes.at(Method::POST, "/nodes/tokens", "CreateJoinToken", |call, Json(request)| {
        call.caller.create_join_token(request)
    });
    routes.at(Method::POST, "/nodes/{id}/drain", "DrainNode", |call, Json(request)| {
        call.caller.drain_node(DrainNodeRequest { node: call.id, ..request })
    });
    routes.at(Method::DELETE, "/nodes/{id}", "RemoveNode", |call, Query(request)| {
        call.caller.remove_node(RemoveNodeRequest { node: call.id, ..request })
    });
}
