//! Sandboxes: making, pausing and ending them.

use super::{
    network::{self, Network},
    templates::{self, Source},
    wire::{Answer, Call, ENVD_VERSION, Failure, Json, MIB, done, ok, reply, unsupported},
};
use crate::{
    Result,
    service::{Token, check},
};
use axum::http::StatusCode;
use coppice_images::reference::split_tag;
use coppice_proto::{Code, api};
use serde::Deserialize;
use serde_json::{Value, json};
use std::collections::BTreeMap;

const RETENTION: std::ops::RangeInclusive<u64> = 3600..=100 * 366 * 86_400;

#[derive(Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct NewSandbox {
    #[serde(rename = "templateID")]
    template: String,
    timeout: Option<u64>,
    cpu_count: Option<u32>,
    #[serde(rename = "memoryMB")]
    memory: Option<u32>,
    auto_pause: Option<bool>,
    auto_pause_memory: Option<bool>,
    auto_resume: Option<AutoResume>,
    paused_retention_seconds: Option<u64>,
    #[serde(rename = "allow_internet_access")]
    internet: Option<bool>,
    network: Option<Network>,
    metadata: Option<BTreeMap<String, String>>,
    env_vars: Option<BTreeMap<String, String>>,
    iam: Option<Iam>,
    volume_mounts: Option<Vec<VolumeMount>>,
    /// Every sandbox is.
    #[serde(rename = "secure")]
    _secure: Option<bool>,
    /// The client starts the gateway itself.
    #[serde(rename = "mcp")]
    _mcp: Option<Value>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct AutoResume {
    enabled: bool,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Iam {
    tokens: Option<BTreeMap<String, Value>>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct VolumeMount {
    name: String,
    path: String,
}

fn is_live(sandbox: &api::Sandbox) -> bool {
    ["running", "paused"].contains(&&*sandbox.state)
}

/// E2B has no other states, so a sandbox that is in one counts as gone.
pub async fn find(call: &Call, id: &str) -> Result<api::Sandbox> {
    let sandbox = call.caller().get_sandbox(api::SandboxRef { sandbox: id.into() }).await?;
    if is_live(&sandbox) {
        return Ok(sandbox);
    }
    let why = sandbox.error.map(|error| format!(": {}", error.message)).unwrap_or_default();
    Err(Code::SandboxNotFound.because(format!("sandbox {} is {}{why}", sandbox.id, sandbox.state)))
}

pub fn summarize(sandbox: &api::Sandbox) -> Value {
    let template = split_tag(&sandbox.template).0;
    json!({
        "sandboxID": sandbox.id,
        "templateID": template,
        "alias": template,
        "clientID": "coppice",
        "envdVersion": ENVD_VERSION,
        "state": sandbox.state,
        "startedAt": sandbox.created_at,
        "endAt": sandbox.expires_at.as_ref().or(sandbox.paused_at.as_ref()).unwrap_or(&sandbox.created_at),
        "pausedRetentionSeconds": sandbox.paused_ttl_seconds,
        "expiresAt": sandbox.deletes_at,
        "cpuCount": sandbox.cpus,
        "memoryMB": sandbox.memory_bytes / MIB,
        "diskSizeMB": sandbox.disk_bytes / MIB,
        "metadata": sandbox.labels,
        "volumeMounts": Vec::from_iter(sandbox.volumes.iter().map(|it| json!({ "name": it.volume, "path": it.path }))),
    })
}

/// With what a client needs to reach it.
fn describe(call: &Call, sandbox: &api::Sandbox) -> Value {
    let (mut body, traffic) = (summarize(sandbox), sandbox.traffic.clone().unwrap_or_default());
    let grant = sandbox.grant.clone().unwrap_or_default();
    body["domain"] = call.service.domain().into();
    body["envdAccessToken"] = call.caller().token(Token::Access, sandbox).into();
    body["trafficAccessToken"] =
        call.caller().token(Token::Traffic, sandbox).filter(|_| !traffic.public).into();
    body["allowInternetAccess"] = (!grant.allow.is_empty()).into();
    let on_timeout = if sandbox.on_expiry == "delete" { "kill" } else { "pause" };
    body["lifecycle"] = json!({ "autoResume": traffic.resumes, "onTimeout": on_timeout });
    body["network"] = network::describe(&grant, &traffic);
    body
}

/// For one that has just begun to run. Its guest is set to keep metrics.
pub fn hand_over(call: &Call, sandbox: &api::Sandbox) -> Value {
    let (caller, id) = (call.caller(), sandbox.id.clone());
    tokio::spawn(async move { caller.usage(&id).await.map(drop) });
    describe(call, sandbox)
}

fn check_retention(seconds: Option<u64>) -> Result<Option<u64>> {
    seconds.map(|seconds| check::within("pausedRetentionSeconds", seconds, RETENTION)).transpose()
}

pub async fn create<const DEFAULT_TIMEOUT: u64>(call: Call, Json(new): Json<NewSandbox>) -> Answer {
    if new.iam.and_then(|iam| iam.tokens).is_some_and(|tokens| !tokens.is_empty()) {
        return Err(unsupported("workload identity (iam)", "put a secret in a header rule"));
    }
    let (grant, traffic) = new.network.unwrap_or_default().read(new.internet)?;
    let on_expiry = match (new.auto_pause, new.auto_pause_memory) {
        (Some(true), Some(false)) => "pause_disk",
        (Some(true), _) => "pause",
        _ => "delete",
    };
    let (template, snapshot) = match templates::source(&call, &new.template).await? {
        Source::Template(name) => (Some(name), None),
        Source::Snapshot(id) => (None, Some(id)),
    };
    let mount = |VolumeMount { name, path }| api::Mount { volume: name, path, ..Default::default() };
    let request = api::CreateSandboxRequest {
        template,
        snapshot,
        cpus: new.cpu_count,
        memory_bytes: new.memory.map(|it| u64::from(it) * MIB),
        ttl_seconds: Some(new.timeout.unwrap_or(DEFAULT_TIMEOUT)),
        on_expiry: Some(on_expiry.into()),
        paused_ttl_seconds: check_retention(new.paused_retention_seconds)?,
        env: new.env_vars.unwrap_or_default(),
        labels: new.metadata.unwrap_or_default(),
        grant: Some(call.caller().bound_for_e2b(grant).await?),
        traffic: Some(api::Traffic { resumes: new.auto_resume.is_some_and(|it| it.enabled), ..traffic }),
        volumes: new.volume_mounts.into_iter().flatten().map(mount).collect(),
        ..Default::default()
    };
    reply(StatusCode::CREATED, hand_over(&call, &call.caller().create_sandbox(request).await?))
}

pub async fn show(call: Call) -> Answer {
    ok(describe(&call, &find(&call, &call.id).await?))
}

pub async fn kill(call: Call) -> Answer {
    done(call.caller().delete_sandbox(api::SandboxRef { sandbox: call.id }).await?)
}

async fn find_running(call: &Call) -> Result<String> {
    match find(call, &call.id).await? {
        sandbox if sandbox.state == "running" => Ok(sandbox.id),
        _ => Err(Code::SandboxNotFound.because("the sandbox is paused; connect to it first")),
    }
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Timeout {
    timeout: u64,
}

pub async fn set_timeout(call: Call, Json(Timeout { timeout }): Json<Timeout>) -> Answer {
    let request = api::UpdateSandboxRequest {
        sandbox: find_running(&call).await?,
        // E2B takes 0, and our shortest TTL is a second.
        ttl_seconds: Some(timeout.max(1)),
        ..Default::default()
    };
    done(call.caller().update_sandbox(request).await?)
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Refresh {
    duration: Option<u64>,
}

pub async fn refresh(call: Call, Json(Refresh { duration }): Json<Refresh>) -> Answer {
    let request = api::ResumeRequest { sandbox: find_running(&call).await?, cold_boot: false };
    done(call.caller().keep_running(request, duration.unwrap_or(0).max(15)).await?)
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct Retention {
    paused_retention_seconds: Option<u64>,
}

pub async fn set_retention(call: Call, Json(retention): Json<Retention>) -> Answer {
    let paused_ttl_seconds = Some(check_retention(retention.paused_retention_seconds)?.unwrap_or(0));
    let request =
        api::UpdateSandboxRequest { sandbox: call.id.clone(), paused_ttl_seconds, ..Default::default() };
    done(call.caller().update_sandbox(request).await?)
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct Pause {
    memory: Option<bool>,
    require_healthy_guest: Option<bool>,
}

pub async fn pause(call: Call, Json(pause): Json<Pause>) -> Answer {
    let sandbox = find(&call, &call.id).await?;
    if sandbox.state == "paused" {
        return Err(Code::SandboxPaused.because("the sandbox is paused already").into());
    }
    // The SDKs take any 409 for "paused already".
    let failed = |fault| match Failure::from(fault) {
        Failure { status: StatusCode::CONFLICT | StatusCode::GATEWAY_TIMEOUT, fault } => {
            Failure { status: StatusCode::SERVICE_UNAVAILABLE, fault }
        }
        failure => failure,
    };
    if pause.require_healthy_guest == Some(true) {
        call.caller().usage(&sandbox.id).await.map_err(failed)?;
    }
    let request = api::PauseRequest { sandbox: sandbox.id, disk_only: pause.memory == Some(false) };
    done(call.caller().pause(request).await.map_err(failed)?)
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct Connect {
    timeout: Option<u64>,
    memory: Option<bool>,
    cpu_count: Option<u32>,
    #[serde(rename = "memoryMB")]
    memory_mb: Option<u64>,
    auto_pause: Option<bool>,
}

pub async fn connect(call: Call, Json(asked): Json<Connect>) -> Answer {
    let before = find(&call, &call.id).await?;
    let resizes = asked.cpu_count.is_some_and(|it| it != before.cpus)
        || asked.memory_mb.is_some_and(|it| it != before.memory_bytes / MIB);
    // In E2B too, a running sandbox keeps its size.
    if resizes && before.state == "paused" {
        return Err(unsupported(
            "resizing a sandbox",
            "take a snapshot without memory, and create one of the new size from it",
        ));
    }
    if let Some(pauses) = asked.auto_pause {
        let on_expiry = Some(if pauses { "pause" } else { "delete" }.into());
        call.caller()
            .update_sandbox(api::UpdateSandboxRequest {
                sandbox: before.id.clone(),
                on_expiry,
                ..Default::default()
            })
            .await?;
    }
    let request = api::ResumeRequest { sandbox: before.id, cold_boot: asked.memory == Some(false) };
    let sandbox = call.caller().keep_running(request, asked.timeout.unwrap_or(300)).await?;
    match &*before.state {
        "paused" => reply(StatusCode::CREATED, hand_over(&call, &sandbox)),
        _ => ok(describe(&call, &sandbox)),
    }
}
