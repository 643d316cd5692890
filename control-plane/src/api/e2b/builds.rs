//! Template builds: announced, given their files, started, and then polled.

use super::{
    network::open_internet,
    snapshots,
    templates::{DEFAULT_TAG, Tags, own_reference, tagged, uuid},
    wire::{Answer, Call, Json, MIB, Query, bytes_of, gunzip, ok, reply, unsupported},
};
use crate::{
    Result, Service,
    api::{ingress::authority, listener::Peer},
    now, rfc3339,
    service::{Draft, check},
};
use axum::{
    extract::{ConnectInfo, Path, Request, State},
    http::StatusCode,
    response::IntoResponse,
};
use coppice_images::reference::split_tag;
use coppice_proto::{Code, Id, api, wildcard};
use futures_util::{StreamExt, TryStreamExt, stream};
use serde::{Deserialize, de::IgnoredAny};
use serde_json::json;
use std::{sync::Arc, time::Duration};

const DEFAULT_CPUS: u32 = 2;
const DEFAULT_MEMORY_MB: u32 = 1024;
const READY_SECONDS: u64 = 600;
const LOG_END: usize = 4096;
const LOG_WAIT: Duration = Duration::from_millis(200);

#[derive(Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct Announcement {
    #[serde(alias = "alias")]
    name: String,
    tags: Option<Vec<String>>,
    cpu_count: Option<u32>,
    #[serde(rename = "memoryMB")]
    memory: Option<u32>,
    min_free_disk_mb: Option<u32>,
    /// These two make room for larger sandboxes, which every template has.
    #[serde(rename = "maxCpuCount")]
    _most_cpus: Option<u32>,
    #[serde(rename = "maxMemoryMB")]
    _most_memory: Option<u32>,
}

pub async fn announce(call: Call, Json(new): Json<Announcement>) -> Answer {
    let ((name, tag), id) = (split_tag(&new.name), uuid(&Id::random("")));
    let mut tags = Vec::from_iter(
        (name != new.name).then(|| tag.into()).into_iter().chain(new.tags.into_iter().flatten()),
    );
    if tags.is_empty() {
        tags.push(DEFAULT_TAG.to_owned());
    }
    for tag in &tags {
        if snapshots::lookup(&call, &format!("{name}:{tag}")).await?.is_some() {
            return Err(Code::NameTaken
                .because(format!("there is already a snapshot called {name}:{tag}"))
                .into());
        }
    }
    let names = tags.iter().map(|tag| tagged(name, tag)).chain([Ok(format!("{name}:{id}"))]);
    let request = api::CreateBuildRequest {
        names: names.collect::<Result<_>>()?,
        cpus: Some(new.cpu_count.unwrap_or(DEFAULT_CPUS)),
        memory_bytes: Some(u64::from(new.memory.unwrap_or(DEFAULT_MEMORY_MB)) * MIB),
        free_disk_bytes: new.min_free_disk_mb.map(|it| u64::from(it) * MIB),
        ..Default::default()
    };
    call.caller().announce_build(&id, name, &request).await?;
    let body = json!({ "templateID": name, "buildID": id, "public": false, "names": [name], "aliases": [name], "tags": tags });
    reply(StatusCode::ACCEPTED, body)
}

pub async fn locate_upload(call: Call, ConnectInfo(peer): ConnectInfo<Peer>, request: Request) -> Answer {
    let has_tls = peer.has_tls || request.headers().get("x-forwarded-proto").is_some_and(|it| it == "https");
    let (scheme, ticket) = (if has_tls { "https" } else { "http" }, call.caller().upload_ticket(&call.part)?);
    let host = authority(&request).ok_or_else(|| check::invalid("the request has no `Host`"))?;
    let present = call.caller().keyed_blob(&call.part).await?.is_some();
    reply(
        StatusCode::CREATED,
        json!({ "present": present, "url": format!("{scheme}://{host}/uploads/{ticket}") }),
    )
}

/// Nothing but its first bytes says whether the tar is compressed.
pub async fn upload(
    State(service): State<Arc<Service>>,
    Path(ticket): Path<String>,
    request: Request,
) -> Answer {
    let (mut rest, mut start) = (bytes_of(request), Vec::new());
    while start.len() < 2
        && let Some(piece) = rest.try_next().await?
    {
        start.extend(piece);
    }
    let (is_gzip, bytes) =
        (start.starts_with(b"\x1f\x8b"), stream::iter([Ok(start.into())]).chain(rest).boxed());
    service.upload(&ticket, if is_gzip { gunzip(bytes) } else { bytes }).await?;
    Ok(StatusCode::OK.into_response())
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct Start {
    from_image: Option<String>,
    from_template: Option<String>,
    from_image_registry: Option<Registry>,
    force: Option<bool>,
    steps: Option<Vec<Step>>,
    start_cmd: Option<String>,
    ready_cmd: Option<String>,
}

#[derive(Deserialize)]
#[serde(tag = "type", rename_all = "lowercase", rename_all_fields = "camelCase", deny_unknown_fields)]
enum Registry {
    #[serde(rename = "registry")]
    General {
        username: String,
        password: String,
    },
    Gcp {
        service_account_json: String,
    },
    Aws(IgnoredAny),
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
struct Step {
    #[serde(rename = "type")]
    kind: String,
    #[serde(default)]
    args: Vec<String>,
    files_hash: Option<String>,
    force: Option<bool>,
}

fn in_shell(script: Option<String>) -> Vec<String> {
    script
        .into_iter()
        .filter(|it| !it.is_empty())
        .flat_map(|it| ["/bin/bash".into(), "-l".into(), "-c".into(), it])
        .collect()
}

impl Step {
    fn argument(&self, index: usize) -> Option<String> {
        self.args.get(index).filter(|it| !it.is_empty()).cloned()
    }

    async fn copy(&self, call: &Call) -> Result<api::RecipeCopy> {
        let blob = call.caller().keyed_blob(self.files_hash.as_deref().unwrap_or_default()).await?;
        let mode = self.argument(3).map(|mode| u32::from_str_radix(&mode, 8)).transpose();
        // The tar holds only what a pattern matched, so the directory before the pattern stands for that.
        let parts = Vec::from_iter(self.args[0].split('/'));
        let plain = parts.iter().position(|part| wildcard::is_pattern(part) || part.contains('{'));
        Ok(api::RecipeCopy {
            blob: blob.ok_or_else(|| Code::BlobNotFound.because("its files have not been uploaded"))?,
            source: format!("./{}", parts[..plain.unwrap_or(parts.len())].join("/")),
            destination: self.args[1].clone(),
            is_match: plain.is_some(),
            owner: self.argument(2),
            mode: mode.map_err(|_| check::invalid("its mode is not octal"))?,
        })
    }

    async fn translate(&self, call: &Call, number: usize) -> Result<api::RecipeStep> {
        let title = format!(
            "step {number}: {} {:.120}",
            self.kind,
            self.argument(0).unwrap_or_default().replace('\n', " ")
        );
        let named =
            |fault: coppice_proto::Fault| fault.code.because(format!("{title:.200}: {}", fault.message));
        let mut step = api::RecipeStep {
            title: title.clone(),
            no_cache: self.force == Some(true),
            ..Default::default()
        };
        match (&*self.kind.to_uppercase(), &self.args[..]) {
            ("RUN", [script, ..]) => {
                (step.run, step.run_as) = (in_shell(Some(script.clone())), self.argument(1))
            }
            ("COPY", [_, _, ..]) => step.copy = Some(self.copy(call).await.map_err(named)?),
            ("ENV", pairs) if pairs.len() % 2 == 0 => {
                step.env = pairs.chunks(2).map(|it| (it[0].clone(), it[1].clone())).collect()
            }
            ("WORKDIR", [path]) => step.workdir = Some(path.clone()),
            ("USER", [user]) => step.user = Some(user.clone()),
            _ => return Err(named(Code::Unsupported.because("Coppice does not support such a step"))),
        }
        Ok(step)
    }
}

/// What E2B does to every image.
fn preparation() -> Vec<api::RecipeStep> {
    let as_root = |title: &str, script: &str| api::RecipeStep {
        title: title.into(),
        run: ["/bin/sh", "-c", script].map(String::from).into(),
        run_as: Some("root".into()),
        ..Default::default()
    };
    let install = as_root("installing what E2B's clients use", include_str!("install.sh"));
    let prepare = as_root("adding the user", include_str!("prepare.sh"));
    vec![
        api::RecipeStep { may_fail: true, workdir: Some(String::new()), ..install },
        api::RecipeStep { user: Some("user".into()), workdir: Some(String::new()), ..prepare },
    ]
}

pub async fn start(call: Call, Json(start): Json<Start>) -> Answer {
    let draft = call.caller().draft(&call.part).await?;
    if draft.build.is_some() {
        return Err(check::invalid("that build has been started already").into());
    }
    let (base, mut steps) = match (start.from_image, start.from_template) {
        (Some(image), None) => (image, preparation()),
        (None, Some(template)) => {
            let name = own_reference(&call, &template).await?;
            // A name that is no template's would be taken for an image's.
            if !call.caller().knows_template(&name).await? {
                call.caller().get_template(api::TemplateRef { template: name.clone() }).await?;
            }
            (name, Vec::new())
        }
        _ => return Err(check::invalid("give one of fromImage and fromTemplate").into()),
    };
    for (number, step) in (1..).zip(start.steps.iter().flatten()) {
        steps.push(step.translate(&call, number).await?);
    }
    let login = match start.from_image_registry {
        None => None,
        Some(Registry::General { username, password }) => {
            Some(api::RegistryLogin { user: username, password })
        }
        Some(Registry::Gcp { service_account_json }) => {
            Some(api::RegistryLogin { user: "_json_key".into(), password: service_account_json })
        }
        Some(Registry::Aws(_)) => {
            return Err(unsupported(
                "AWS keys for a registry",
                "log in as AWS, with what `aws ecr get-login-password` prints",
            ));
        }
    };
    let grant = api::Grant { allow: vec![open_internet()], ..Default::default() };
    let request = api::CreateBuildRequest {
        recipe: Some(api::Recipe { base, login, steps }),
        no_cache: start.force == Some(true),
        grant: Some(call.caller().bound_for_e2b(grant).await?),
        start: in_shell(start.start_cmd),
        ready: in_shell(start.ready_cmd),
        ready_timeout_seconds: Some(READY_SECONDS),
        ..draft.request
    };
    call.caller().start_draft(&draft.id, request).await?;
    Ok(StatusCode::ACCEPTED.into_response())
}

pub fn status_of(draft: &Draft) -> &'static str {
    match draft.build.as_ref().map(|build| &*build.state) {
        None => "waiting",
        Some("building") => "building",
        Some("ready") => "ready",
        Some(_) => "error",
    }
}

/// The SDKs use it to point at the line of the user's program.
fn failed_step(error: &api::Error) -> &str {
    let step = error.message.split(": ").nth(1).and_then(|part| part.strip_prefix("step "));
    step.unwrap_or(if error.code == Code::StartFailed.name() { "finalize" } else { "base" })
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Lines {
    logs_offset: Option<usize>,
    limit: Option<usize>,
}

pub async fn status(call: Call, Query(asked): Query<Lines>) -> Answer {
    let mut body = json!({ "templateID": call.id, "buildID": call.part, "status": "ready", "logs": [], "logEntries": [] });
    let draft = match call.caller().draft(&call.part).await {
        Err(_) if Tags::of(&call, &call.id).await?.version_of(&call.part).is_some() => return ok(body),
        draft => draft?,
    };
    body["status"] = status_of(&draft).into();
    let Some(build) = draft.build else { return ok(body) };
    let mut events = call.caller().read_build(api::ReadBuildRequest { build: build.id, offset: 0 }).await?;
    let event =
        tokio::time::timeout(LOG_WAIT, events.try_next()).await.unwrap_or(Ok(None))?.unwrap_or_default();
    let (is_cut, log) = (event.next_offset != event.text.len() as u64, event.text);
    let lines = log.split_inclusive('\n').filter_map(|line| line.strip_suffix('\n'));
    let lines = Vec::from_iter(lines.skip(asked.logs_offset.unwrap_or(0)).take(asked.limit.unwrap_or(1000)));
    let time = build.finished_at.unwrap_or_else(|| rfc3339(now()));
    body["logEntries"] =
        lines.iter().map(|line| json!({ "timestamp": time, "level": "info", "message": line })).collect();
    body["logs"] = lines.into();
    if let Some(error) = build.error {
        // Once the log has lost its start, the client's count of lines leads past its end.
        let end = if is_cut { &log[log.ceil_char_boundary(log.len().saturating_sub(LOG_END))..] } else { "" };
        let message = [&error.message, end].join("\n").trim_end().to_owned();
        body["reason"] = json!({ "message": message, "step": failed_step(&error) });
    }
    ok(body)
}
