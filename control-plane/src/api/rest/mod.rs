//! The REST face: one table of routes, from which both the router and its OpenAPI description come.

mod agents;
mod farm;
mod fleet;
mod govern;
mod routes;
mod sign_in;
mod wire;

pub use wire::{Failure, body, query};

use crate::Service;
use axum::{
    Router,
    extract::{Request, State},
    http::{HeaderMap, Method},
    response::IntoResponse,
    routing::{any, get, post},
};
use coppice_proto::{Code, api::*};
use routes::Routes;
use std::sync::Arc;
use wire::{Call, Events, Json, Lines, NoInput, Query, Raw, StdinQuery};

pub fn router(service: Arc<Service>) -> Router {
    let mut routes = Routes::default();
    sandboxes(&mut routes);
    snapshots(&mut routes);
    templates(&mut routes);
    builds(&mut routes);
    store(&mut routes);
    processes(&mut routes);
    files(&mut routes);
    gate(&mut routes);
    govern::grants(&mut routes);
    govern::policy(&mut routes);
    govern::approvals(&mut routes);
    govern::tools(&mut routes);
    govern::audit(&mut routes);
    agents::agents(&mut routes);
    farm::tasks(&mut routes);
    farm::recordings(&mut routes);
    fleet::teams(&mut routes);
    fleet::nodes(&mut routes);
    let (router, description) = routes.finish();
    router
        .route("/api/v1/openapi.json", get(async move || axum::Json(description)))
        .route("/healthz", get(async || "ok\n"))
        .route(
            "/readyz",
            get(async |service: State<Arc<Service>>| service.ready().await.map(|()| "ok\n").map_err(Failure)),
        )
        .route("/metrics", get(async |call: Call| call.caller.metrics().await.map_err(Failure)))
        .route("/api/v1/hooks/{agent}/{name}", post(agents::hook))
        .route("/api/v1/login", get(sign_in::begin))
        .route("/api/v1/login", post(sign_in::finish))
        .route(
            "/mcp",
            any(async |call: Call, request: Request| {
                let user = call.caller.tool_user().await.map_err(Failure)?;
                Ok::<_, Failure>(super::mcp::answer(user, request).await)
            }),
        )
        .fallback(async |headers: HeaderMap| {
            super::e2b::no_route(&headers).unwrap_or_else(|| {
                Failure(Code::RouteNotFound.because("no such route; /api/v1/openapi.json lists them"))
                    .into_response()
            })
        })
        .method_not_allowed_fallback(async || {
            Failure(Code::MethodNotAllowed.because("that route does not take that method"))
        })
        .with_state(service)
}

fn sandboxes(routes: &mut Routes) {
    routes.at(Method::POST, "/sandboxes", "CreateSandbox", |call, Json(request)| {
        call.caller.create_sandbox(request)
    });
    routes.at(Method::GET, "/sandboxes", "ListSandboxes", |call, Query(request)| {
        call.caller.list_sandboxes(request)
    });
    routes.at(Method::GET, "/sandboxes/{id}", "GetSandbox", |call, NoInput| {
        call.caller.get_sandbox(SandboxRef { sandbox: call.id })
    });
    routes.at(Method::PATCH, "/sandboxes/{id}", "UpdateSandbox", |call, Json(request)| {
        call.caller.update_sandbox(UpdateSandboxRequest { sandbox: call.id, ..request })
    });
    routes.at(Method::DELETE, "/sandboxes/{id}", "DeleteSandbox", |call, NoInput| {
        call.caller.delete_sandbox(SandboxRef { sandbox: call.id })
    });
    routes.at(Method::GET, "/sandboxes/{id}/logs", "GetLog", |call, NoInput| {
        call.caller.get_log(SandboxRef { sandbox: call.id })
    });
    routes.at(Method::GET, "/sandboxes/{id}/metrics", "GetMetrics", |call, NoInput| {
        call.caller.get_metrics(SandboxRef { sandbox: call.id })
    });
    routes.at(Method::POST, "/sandboxes/{id}/pause", "Pause", |call, Json(request)| {
        call.caller.pause(PauseRequest { sandbox: call.id, ..request })
    });
    routes.at(Method::POST, "/sandboxes/{id}/resume", "Resume", |call, Json(request)| {
        call.caller.resume(ResumeRequest { sandbox: call.id, ..request })
    });
}

fn snapshots(routes: &mut Routes) {
    routes.at(Method::POST, "/sandboxes/{id}/snapshots", "CreateSnapshot", |call, Json(request)| {
        call.caller.create_snapshot(CreateSnapshotRequest { sandbox: call.id, ..request })
    });
    routes.at(Method::POST, "/sandboxes/{id}/fork", "Fork", |call, Json(request)| {
        call.caller.fork(ForkRequest { sandbox: call.id, ..request })
    });
    routes.at(Method::POST, "/sandboxes/{id}/rewind", "Rewind", |call, Json(request)| {
        call.caller.rewind(RewindRequest { sandbox: call.id, ..request })
    });
    routes.at(Method::GET, "/sandboxes/{id}/tree", "GetTree", |call, NoInput| {
        call.caller.get_tree(SandboxRef { sandbox: call.id })
    });
    routes.at(Method::GET, "/sandboxes/{id}/tree/effects", "ListTreeEffects", |call, NoInput| {
        call.caller.list_tree_effects(SandboxRef { sandbox: call.id })
    });
    routes.at(Method::GET, "/snapshots", "ListSnapshots", |call, Query(request)| {
        call.caller.list_snapshots(request)
    });
    routes.at(Method::GET, "/snapshots/{id}", "GetSnapshot", |call, NoInput| {
        call.caller.get_snapshot(SnapshotRef { snapshot: call.id })
    });
    routes.at(Method::DELETE, "/snapshots/{id}", "DeleteSnapshot", |call, NoInput| {
        call.caller.delete_snapshot(SnapshotRef { snapshot: call.id })
    });
    routes.at(Method::PATCH, "/snapshots/{id}", "UpdateSnapshot", |call, Json(request)| {
        call.caller.update_snapshot(UpdateSnapshotRequest { snapshot: call.id, ..request })
    });
    routes.at(Method::POST, "/diff", "Diff", |call, Json(request)| call.caller.diff(request));
}

fn templates(routes: &mut Routes) {
    routes.at(Method::GET, "/templates", "ListTemplates", |call, Query(request)| {
        call.caller.list_templates(request)
    });
    routes.at(Method::GET, "/templates/{id}", "GetTemplate", |call, NoInput| {
        call.caller.get_template(TemplateRef { template: call.id })
    });
    routes.at(Method::DELETE, "/templates/{id}", "DeleteTemplate", |call, NoInput| {
        call.caller.delete_template(TemplateRef { template: call.id })
    });
    routes.at(Method::POST, "/templates/{id}/names", "NameTemplate", |call, Json(request)| {
        call.caller.name_template(NameTemplateRequest { template: call.id, ..request })
    });
    routes.at(Method::PUT, "/templates/{id}/pool", "SetPool", |call, Json(request)| {
        call.caller.set_pool(SetPoolRequest { template: call.id, ..request })
    });
    routes.at(Method::GET, "/pools", "ListPools", |call, NoInput| call.caller.list_pools(Empty {}));
    routes.at(Method::POST, "/hints", "Hint", |call, Json(request)| call.caller.hint(request));
}

fn builds(routes: &mut Routes) {
    routes
        .at(Method::POST, "/builds", "CreateBuild", |call, Json(request)| call.caller.create_build(request));
    routes.at(Method::GET, "/builds", "ListBuilds", |call, Query(request)| call.caller.list_builds(request));
    routes.at(Method::GET, "/builds/{id}", "GetBuild", |call, NoInput| {
        call.caller.get_build(BuildRef { build: call.id })
    });
    routes.raw(Method::GET, "/builds/{id}/logs", "ReadBuild", async |call: Call, Query(request)| {
        call.caller.read_build(ReadBuildRequest { build: call.id, ..request }).await.map(Lines)
    });
    routes.at(Method::POST, "/builds/{id}/cancel", "CancelBuild", |call, NoInput| {
        call.caller.cancel_build(BuildRef { build: call.id })
    });
    routes.at(Method::POST, "/steps/prune", "PruneSteps", |call, NoInput| call.caller.prune_steps(Empty {}));
    routes.at(Method::GET, "/blobs/{id}", "GetBlob", |call, NoInput| {
        call.caller.get_blob(BlobRef { digest: call.id })
    });
    routes.at(Method::PUT, "/blobs/{id}", "PutBlob", |call, (Query(Empty {}), Raw(body))| {
        call.caller.put_blob(BlobRef { digest: call.id }, body)
    });
}

fn store(routes: &mut Routes) {
    routes.at(Method::POST, "/volumes", "CreateVolume", |call, Json(request)| {
        call.caller.create_volume(request)
    });
    routes
        .at(Method::GET, "/volumes", "ListVolumes", |call, Query(request)| call.caller.list_volumes(request));
    routes.at(Method::GET, "/volumes/{id}", "GetVolume", |call, NoInput| {
        call.caller.get_volume(VolumeRef { volume: call.id })
    });
    routes.at(Method::DELETE, "/volumes/{id}", "DeleteVolume", |call, NoInput| {
        call.caller.delete_volume(VolumeRef { volume: call.id })
    });
    routes.at(Method::GET, "/store", "GetStoreStats", |call, NoInput| call.caller.get_store_stats(Empty {}));
    routes.at(Method::POST, "/store/gc", "CollectStore", |call, NoInput| call.caller.collect_store(Empty {}));
    routes
        .at(Method::POST, "/store/verify", "VerifyStore", |call, NoInput| call.caller.verify_store(Empty {}));
}

fn processes(routes: &mut Routes) {
    routes.at(Method::POST, "/sandboxes/{id}/exec", "Exec", |call, Json(request)| {
        call.caller.exec(ExecRequest { sandbox: call.id, ..request })
    });
    routes.at(Method::POST, "/sandboxes/{id}/processes", "StartProcess", |call, Json(request)| {
        call.caller.start_process(StartProcessRequest { sandbox: call.id, ..request })
    });
    routes.at(Method::GET, "/sandboxes/{id}/processes", "ListProcesses", |call, NoInput| {
        call.caller.list_processes(SandboxRef { sandbox: call.id })
    });
    routes.raw(
        Method::GET,
        "/sandboxes/{id}/processes/{process}/output",
        "ReadOutput",
        async |call: Call, Query(request)| {
            call.caller
                .read_output(ReadOutputRequest { sandbox: call.id, process: call.process, ..request })
                .await
                .map(Events)
        },
    );
    routes.at(
        Method::POST,
        "/sandboxes/{id}/processes/{process}/stdin",
        "WriteStdin",
        |call, (Query(query), Raw(body))| {
            let (StdinQuery { offset, close }, data) = (query, Default::default());
            call.caller.stream_stdin(
                WriteStdinRequest { sandbox: call.id, process: call.process, offset, close, data },
                body,
            )
        },
    );
    routes.at(
        Method::POST,
        "/sandboxes/{id}/processes/{process}/signal",
        "SignalProcess",
        |call, Json(request)| {
            call.caller.signal_process(SignalProcessRequest {
                sandbox: call.id,
                process: call.process,
                ..request
            })
        },
    );
    routes.at(
        Method::POST,
        "/sandboxes/{id}/processes/{process}/resize",
        "ResizeTerminal",
        |call, Json(request)| {
            call.caller.resize_terminal(ResizeTerminalRequest {
                sandbox: call.id,
                process: call.process,
                ..request
            })
        },
    );
}

fn files(routes: &mut Routes) {
    routes.raw(Method::GET, "/sandboxes/{id}/files", "ReadFile", async |call: Call, Query(file)| {
        call.caller.read_file(FileRef { sandbox: call.id, ..file }).await.map(Raw)
    });
    routes.at(Method::PUT, "/sandboxes/{id}/files", "WriteFile", |call, (Query(file), Raw(body))| {
        call.caller.write_file(FileRef { sandbox: call.id, ..file }, body)
    });
    routes.at(Method::GET, "/sandboxes/{id}/directory", "ListDirectory", |call, Query(file)| {
        call.caller.list_directory(FileRef { sandbox: call.id, ..file })
    });
    routes.raw(Method::GET, "/sandboxes/{id}/archive", "ReadArchive", async |call: Call, Query(file)| {
        call.caller.read_archive(FileRef { sandbox: call.id, ..file }).await.map(Raw)
    });
    routes.at(Method::PUT, "/sandboxes/{id}/archive", "WriteArchive", |call, (Query(file), Raw(body))| {
        call.caller.write_archive(FileRef { sandbox: call.id, ..file }, body)
    });
}

fn gate(routes: &mut Routes) {
    routes.at(Method::POST, "/sandboxes/{id}/expose", "Expose", |call, Json(request)| {
        call.caller.expose(ExposeRequest { sandbox: call.id, ..request })
    });
    routes.at(Method::GET, "/me", "GetCaller", |call, NoInput| call.caller.get_caller(Empty {}));
    routes.at(Method::GET, "/team", "GetTeam", |call, NoInput| call.caller.get_team(Empty {}));
    routes.at(Method::PUT, "/team", "UpdateTeam", |call, Json(request)| call.caller.update_team(request));
    routes.at(Method::GET, "/authority", "GetAuthority", |call, NoInput| call.caller.get_authority(Empty {}));
    routes.at(Method::POST, "/authority/rotate", "RotateAuthority", |call, Json(request)| {
        call.caller.rotate_authority(request)
    });
    routes.at(Method::POST, "/secrets/{id}/login", "BeginLogin", |call, Json(request)| {
        call.caller.begin_login(BeginLoginRequest { name: call.id, ..request })
    });
    routes.at(Method::POST, "/secrets/{id}/login/finish", "FinishLogin", |call, Json(request)| {
        call.caller.finish_login(FinishLoginRequest { name: call.id, ..request })
    });
    routes.at(Method::PUT, "/secrets/{id}", "SetSecret", |call, Json(request)| {
        call.caller.set_secret(SetSecretRequest { name: call.id, ..request })
    });
    routes
        .at(Method::GET, "/secrets", "ListSecrets", |call, Query(request)| call.caller.list_secrets(request));
    routes.at(Method::DELETE, "/secrets/{id}", "DeleteSecret", |call, NoInput| {
        call.caller.delete_secret(SecretRef { name: call.id })
    });
}
