//! Snapshots and forks. E2B's `NAME:TAG` is our `NAME.TAG`, since its names have no dots and ours no colons.

use super::{
    sandboxes::{find, hand_over},
    templates::{self, DEFAULT_TAG, native_name},
    wire::{Answer, Call, Json, Paging, Query, page, reply},
};
use crate::{Result, service::check};
use axum::http::StatusCode;
use coppice_images::reference::split_tag;
use coppice_proto::{Code, api};
use serde::Deserialize;
use serde_json::{Value, json};

fn own_name(reference: &str) -> String {
    native_name(reference).replace(':', ".")
}

fn describe(snapshot: &api::Snapshot) -> Value {
    let tagged = |name: &String| match name.split_once('.') {
        Some((name, tag)) => format!("{name}:{tag}"),
        None => format!("{name}:{DEFAULT_TAG}"),
    };
    let names = Vec::from_iter(snapshot.name.iter().map(tagged));
    json!({ "snapshotID": names.first().cloned().unwrap_or_else(|| tagged(&snapshot.id)), "names": names })
}

pub async fn lookup(call: &Call, reference: &str) -> Result<Option<api::Snapshot>> {
    match call.caller().get_snapshot(api::SnapshotRef { snapshot: own_name(reference) }).await {
        Err(fault) if fault.code == Code::SnapshotNotFound => Ok(None),
        found => found.map(Some),
    }
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct NewSnapshot {
    name: Option<String>,
    memory: Option<bool>,
}

pub async fn create(call: Call, Json(new): Json<NewSnapshot>) -> Answer {
    let name = new.name.as_deref().map(own_name);
    check::name(name.as_deref())?;
    // A create would find the template first.
    if let Some(name) = &new.name
        && templates::find(&call, split_tag(name).0).await.is_ok()
    {
        return Err(Code::NameTaken.because(format!("there is already a template called {name}")).into());
    }
    let sandbox = find(&call, &call.id).await?.id;
    let request =
        api::CreateSnapshotRequest { sandbox, disk_only: new.memory == Some(false), ..Default::default() };
    let mut snapshot = call.caller().create_snapshot(request).await?;
    if let Some(name) = name {
        snapshot = call.caller().move_snapshot_name(&snapshot.id, &name).await?;
    }
    reply(StatusCode::CREATED, describe(&snapshot))
}

#[derive(Deserialize)]
pub struct Filter {
    #[serde(rename = "sandboxID")]
    sandbox: Option<String>,
    name: Option<String>,
}

pub async fn list(call: Call, Query(filter): Query<Filter>, Query(paging): Query<Paging>) -> Answer {
    let name = filter.name.as_deref().map(own_name);
    let is_wanted = |snapshot: &api::Snapshot| {
        let own = snapshot.name.as_deref().unwrap_or_default();
        name.as_deref()
            .is_none_or(|it| [&snapshot.id, own, own.split('.').next().unwrap_or_default()].contains(&it))
    };
    let request = api::ListSnapshotsRequest {
        sandbox: filter.sandbox,
        page_size: paging.limit,
        page_token: paging.next_token,
    };
    match call.caller().find_kept_snapshots(request, is_wanted).await {
        Err(fault) if fault.code == Code::SandboxNotFound => page(Vec::new(), None),
        found => found.map(|it| page(it.snapshots.iter().map(describe).collect(), it.next_page_token))?,
    }
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Fork {
    count: Option<u32>,
    timeout: Option<u64>,
}

pub async fn fork(call: Call, Json(Fork { count, timeout }): Json<Fork>) -> Answer {
    let (sandbox, ttl_seconds) = (find(&call, &call.id).await?.id, Some(timeout.unwrap_or(15)));
    let forks =
        call.caller().fork(api::ForkRequest { sandbox, count, ttl_seconds, ..Default::default() }).await?;
    reply(
        StatusCode::CREATED,
        forks.sandboxes.iter().map(|it| json!({ "sandbox": hand_over(&call, it) })).collect(),
    )
}
