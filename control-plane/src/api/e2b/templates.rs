//! Templates and their tags. A template's id is its name, E2B's tag `default` is our `latest`, and a
//! build's id is one more tag of its result.

use super::{
    builds::status_of,
    snapshots,
    wire::{Answer, Call, ENVD_VERSION, Json, MIB, Paging, Query, done, ok, page, reply},
};
use crate::{
    Result,
    service::{Draft, Tag, check, sha256},
};
use axum::http::StatusCode;
use coppice_images::reference::split_tag;
use coppice_proto::{Code, Fault, api};
use serde::Deserialize;
use serde_json::{Value, json};
use std::collections::BTreeSet;

pub const DEFAULT_TAG: &str = "default";
const LATEST: &str = "latest";

pub enum Source {
    Template(String),
    Snapshot(String),
}

pub fn native_name(reference: &str) -> String {
    match split_tag(reference) {
        (name, DEFAULT_TAG | LATEST) => name.into(),
        _ => reference.into(),
    }
}

/// The same seed gives the same one.
pub fn uuid(seed: &str) -> String {
    let hex = sha256(seed.as_bytes());
    format!("{}-{}-4{}-8{}-{}", &hex[..8], &hex[8..12], &hex[12..15], &hex[15..18], &hex[18..30])
}

pub fn is_uuid(text: &str) -> bool {
    text.split('-').map(str::len).eq([8, 4, 4, 4, 12])
        && text.bytes().all(|it| it == b'-' || it.is_ascii_hexdigit())
}

/// All of one name's tags.
pub struct Tags(Vec<Tag>);

impl Tags {
    pub async fn of(call: &Call, name: &str) -> Result<Tags> {
        call.caller().tags(Some(name)).await.map(Tags)
    }

    /// A version that was not built through this face gets an id from its own.
    fn build_of(&self, version: &str) -> String {
        let own = self.0.iter().rfind(|it| it.template == version && is_uuid(&it.tag));
        own.map_or_else(|| uuid(version), |it| it.tag.clone())
    }

    pub fn version_of(&self, build: &str) -> Option<&str> {
        self.0.iter().find(|it| it.tag == build || uuid(&it.template) == build).map(|it| &*it.template)
    }

    /// As E2B calls them, without the builds' ids.
    fn visible(&self) -> impl Iterator<Item = (&str, &Tag)> {
        self.0
            .iter()
            .filter(|it| !is_uuid(&it.tag))
            .map(|it| (if it.tag == LATEST { DEFAULT_TAG } else { &it.tag }, it))
    }
}

fn not_found(name: &str) -> Fault {
    Code::TemplateNotFound.because(format!("template {} not found", check::quoted(name)))
}

/// Our name or id for a template's `NAME`, `NAME:TAG` or `NAME:BUILD`.
pub async fn own_reference(call: &Call, reference: &str) -> Result<String> {
    let (name, tag) = split_tag(reference);
    if is_uuid(tag)
        && let Some(version) = Tags::of(call, name).await?.0.iter().find(|it| uuid(&it.template) == tag)
    {
        return Ok(native_name(&format!("{name}:{}", version.tag)));
    }
    Ok(native_name(reference))
}

/// To E2B a snapshot is a template too.
pub async fn source(call: &Call, reference: &str) -> Result<Source> {
    let name = own_reference(call, reference).await?;
    if call.caller().knows_template(&name).await? {
        return Ok(Source::Template(name));
    }
    Ok(snapshots::lookup(call, reference).await?.map_or(Source::Template(name), |it| Source::Snapshot(it.id)))
}

/// One that is only being built has no tags yet.
pub async fn find(call: &Call, name: &str) -> Result<(Tags, Vec<Draft>)> {
    let (tags, drafts) = (Tags::of(call, name).await?, call.caller().drafts(name).await?);
    if tags.0.is_empty() && drafts.is_empty() { Err(not_found(name)) } else { Ok((tags, drafts)) }
}

/// Clients skip the build if this succeeds, so a template that has never been built does not count.
pub async fn alias(call: Call) -> Answer {
    let exists = match split_tag(&call.id) {
        (name, _) if name == call.id && !Tags::of(&call, name).await?.0.is_empty() => true,
        _ => {
            call.caller().knows_template(&native_name(&call.id)).await?
                || snapshots::lookup(&call, &call.id).await?.is_some()
        }
    };
    if exists {
        ok(json!({ "templateID": split_tag(&call.id).0, "public": false }))
    } else {
        Err(not_found(&call.id).into())
    }
}

pub async fn delete(call: Call) -> Answer {
    let name = split_tag(&call.id).0;
    if name == call.id && call.caller().delete_all_tags(name).await? {
        return done(());
    }
    // A snapshot's id has a tag, and a template's has none.
    match snapshots::lookup(&call, &call.id).await? {
        Some(found) => done(call.caller().delete_snapshot(api::SnapshotRef { snapshot: found.id }).await?),
        None if name == call.id => Err(not_found(name).into()),
        None => Err(Code::SnapshotNotFound
            .because(format!("snapshot {} not found", check::quoted(&call.id)))
            .into()),
    }
}

pub async fn tags(call: Call) -> Answer {
    let (tags, _) = find(&call, &call.id).await?;
    let describe = |(name, tag): (_, &Tag)| json!({ "tag": name, "buildID": tags.build_of(&tag.template), "createdAt": tag.given_at });
    ok(tags.visible().map(describe).collect())
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Tagging {
    #[serde(alias = "name")]
    target: String,
    tags: Vec<String>,
}

/// Our name for one of a template's tags.
pub fn tagged(name: &str, tag: &str) -> Result<String> {
    if is_uuid(tag) || !coppice_images::reference::is_tag(tag) {
        return Err(check::invalid(format!("{} cannot be a tag", check::quoted(tag))));
    }
    Ok(native_name(&format!("{name}:{tag}")))
}

impl Tagging {
    fn names(&self) -> Result<Vec<String>> {
        check::within("the number of tags", self.tags.len(), 1..=64)?;
        self.tags.iter().map(|tag| tagged(split_tag(&self.target).0, tag)).collect()
    }
}

pub async fn assign_tags(call: Call, Json(asked): Json<Tagging>) -> Answer {
    let template = own_reference(&call, &asked.target).await?;
    let version = call.caller().get_template(api::TemplateRef { template }).await?.id;
    for name in asked.names()? {
        call.caller().name_template(api::NameTemplateRequest { template: version.clone(), name }).await?;
    }
    let build = Tags::of(&call, split_tag(&asked.target).0).await?.build_of(&version);
    reply(StatusCode::CREATED, json!({ "tags": asked.tags, "buildID": build }))
}

pub async fn remove_tags(call: Call, Json(asked): Json<Tagging>) -> Answer {
    find(&call, split_tag(&asked.target).0).await?;
    for template in asked.names()? {
        match call.caller().delete_template(api::TemplateRef { template }).await {
            Err(fault) if fault.code != Code::TemplateNotFound => return Err(fault.into()),
            _ => {}
        }
    }
    done(())
}

/// Newest first: those that were asked for lately, then the others that have a result.
async fn describe_builds(call: &Call, tags: &Tags, drafts: &[Draft]) -> Result<Vec<Value>> {
    let mut builds = Vec::from_iter(
        drafts.iter().map(|it| (it.id.clone(), status_of(it), it.created_at.clone(), Some(it))),
    );
    for tag in tags.0.iter().rev() {
        let id = if is_uuid(&tag.tag) { tag.tag.clone() } else { tags.build_of(&tag.template) };
        if builds.iter().all(|build| build.0 != id) {
            builds.push((id, "ready", tag.given_at.clone(), None));
        }
    }
    let mut described = Vec::new();
    for (id, status, created_at, draft) in builds {
        let version = match tags.version_of(&id) {
            Some(version) => {
                Some(call.caller().get_template(api::TemplateRef { template: version.into() }).await?)
            }
            None => None,
        };
        let asked = draft.map(|it| it.request.clone()).unwrap_or_default();
        let shape = version.map(|it| (it.cpus, it.memory_bytes, it.disk_bytes));
        let (cpus, memory, disk) =
            shape.unwrap_or((asked.cpus.unwrap_or(0), asked.memory_bytes.unwrap_or(0), 0));
        let finished_at = draft.and_then(|it| it.build.as_ref()?.finished_at.as_ref());
        let own_tags = tags.visible().filter(|(_, tag)| tags.build_of(&tag.template) == id).map(|it| it.0);
        let mut build = json!({
            "tags": Vec::from_iter(own_tags),
            "buildID": id,
            "status": status,
            "updatedAt": finished_at.unwrap_or(&created_at),
            "createdAt": created_at,
            "cpuCount": cpus,
            "memoryMB": memory / MIB,
            "diskSizeMB": disk / MIB,
            "envdVersion": ENVD_VERSION,
        });
        if let Some(time) = finished_at {
            build["finishedAt"] = time.as_str().into();
        }
        described.push(build);
    }
    Ok(described)
}

fn has_tag(build: &Value, tag: &str) -> bool {
    build["tags"].as_array().is_some_and(|tags| tags.iter().any(|it| it == tag))
}

/// In a form that has the fields of both generations.
async fn describe(call: &Call, name: &str) -> Result<Value> {
    let (tags, drafts) = find(call, name).await?;
    let builds = describe_builds(call, &tags, &drafts).await?;
    let (Some(newest), Some(oldest)) = (builds.first(), builds.last()) else { return Err(not_found(name)) };
    let default = builds.iter().find(|build| has_tag(build, DEFAULT_TAG));
    let mut template = json!({
        "templateID": name,
        "names": [name],
        "aliases": [name],
        "public": false,
        "isDefault": tags.0.iter().any(|tag| tag.template == name),
        "createdAt": oldest["createdAt"],
        "updatedAt": newest["updatedAt"],
        "createdBy": null,
        "lastSpawnedAt": null,
        "spawnCount": 0,
        "buildCount": builds.len(),
        "buildStatus": newest["status"],
        "builds": builds,
    });
    for field in ["buildID", "cpuCount", "memoryMB", "diskSizeMB", "envdVersion"] {
        template[field] = default.unwrap_or(newest)[field].clone();
    }
    if let Some(default) = default {
        template["defaultBuild"] = default.clone();
    }
    Ok(template)
}

pub async fn show(call: Call) -> Answer {
    ok(describe(&call, &call.id).await?)
}

pub async fn list(call: Call, Query(paging): Query<Paging>) -> Answer {
    let names: BTreeSet<_> = call.caller().tags(None).await?.into_iter().map(|tag| tag.name).collect();
    let (names, next) = paging.cut(names.into_iter().collect())?;
    let mut templates = Vec::new();
    for name in names {
        templates.push(describe(&call, &name).await?);
    }
    page(templates, next)
}

#[derive(Deserialize)]
pub struct Filter {
    statuses: Option<String>,
    tags: Option<String>,
}

pub async fn builds(call: Call, Query(filter): Query<Filter>, Query(paging): Query<Paging>) -> Answer {
    let (tags, drafts) = find(&call, &call.id).await?;
    let mut builds = describe_builds(&call, &tags, &drafts).await?;
    builds.retain(|build| {
        filter.statuses.as_ref().is_none_or(|wanted| wanted.split(',').any(|it| build["status"] == it))
            && filter.tags.as_ref().is_none_or(|wanted| wanted.split(',').any(|it| has_tag(build, it)))
    });
    let (builds, next) = paging.cut(builds)?;
    page(builds, next)
}
