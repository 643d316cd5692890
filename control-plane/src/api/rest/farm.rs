//! The routes for tasks and recordings.

use super::{
    routes::Routes,
    wire::{Call, Json, Lines, NoInput, Query, Raw},
};
use axum::http::Method;
use coppice_proto::api::*;

pub fn tasks(routes: &mut Routes) {
    routes.at(Method::POST, "/tasks", "CreateTask", |call, Json(request)| call.caller.create_task(request));
    routes.at(Method::GET, "/tasks", "ListTasks", |call, Query(request)| call.caller.list_tasks(request));
    routes.at(Method::GET, "/tasks/{id}", "GetTask", |call, NoInput| {
        call.caller.get_task(TaskRef { task: call.id })
    });
    routes.at(Method::POST, "/tasks/{id}/cancel", "CancelTask", |call, NoInput| {
        call.caller.cancel_task(TaskRef { task: call.id })
    });
    routes.raw(Method::GET, "/tasks/{id}/results", "ReadResults", async |call: Call, Query(request)| {
        call.caller.read_results(ReadResultsRequest { task: call.id, ..request }).await.map(Lines)
    });
    routes.raw(Method::GET, "/tasks/{id}/files", "ReadCollected", async |call: Call, Query(request)| {
        call.caller.read_collected(CollectedRef { task: call.id, ..request }).await.map(Raw)
    });
}

pub fn recordings(routes: &mut Routes) {
    routes.at(Method::GET, "/recordings", "ListRecordings", |call, Query(request)| {
        call.caller.list_recordings(request)
    });
    routes.at(Method::GET, "/recordings/{id}", "GetRecording", |call, NoInput| {
        call.caller.get_recording(RecordingRef { recording: call.id })
    });
    routes.at(Method::DELETE, "/recordings/{id}", "DeleteRecording", |call, NoInput| {
        call.caller.delete_recording(RecordingRef { recording: call.id })
    });
    routes.raw(Method::POST, "/recordings/{id}/replay", "Replay", async |call: Call, Json(request)| {
        call.caller.replay(ReplayRequest { recording: call.id, ..request }).await.map(Lines)
    });
}
