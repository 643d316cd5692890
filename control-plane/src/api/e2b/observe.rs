//! A sandbox's metrics and logs.

use super::{
    sandboxes::find,
    wire::{Answer, Call, Query, guest_time, ok},
};
use crate::{Result, SECOND, micros, rfc3339, service::check};
use coppice_proto::{api, guest::Sample};
use futures_util::future::join_all;
use serde::Deserialize;
use serde_json::{Value, json};

/// Each with its time in seconds. A paused sandbox has none.
async fn samples(call: &Call, id: &str) -> Result<Vec<(i64, Value)>> {
    let sandbox = find(call, id).await?;
    let describe = |sample: Sample| {
        let time = guest_time(sample.unix_micros);
        let body = json!({
            "timestamp": rfc3339(time),
            "timestampUnix": time / SECOND,
            "cpuCount": sandbox.cpus,
            "cpuUsedPct": sample.cpu_percent,
            "memTotal": sample.memory_bytes,
            "memUsed": sample.memory_used_bytes,
            "memCache": sample.memory_cache_bytes,
            "diskTotal": sample.disk_bytes,
            "diskUsed": sample.disk_used_bytes,
        });
        (time / SECOND, body)
    };
    let samples = if sandbox.state == "running" { call.caller().usage(id).await? } else { Vec::new() };
    Ok(samples.into_iter().map(describe).collect())
}

#[derive(Deserialize)]
pub struct Span {
    start: Option<i64>,
    end: Option<i64>,
}

pub async fn metrics(call: Call, Query(span): Query<Span>) -> Answer {
    let span = span.start.unwrap_or(0)..=span.end.unwrap_or(i64::MAX);
    ok(samples(&call, &call.id).await?.into_iter().filter(|it| span.contains(&it.0)).map(|it| it.1).collect())
}

#[derive(Deserialize)]
pub struct Several {
    sandbox_ids: String,
}

pub async fn latest_metrics(call: Call, Query(several): Query<Several>) -> Answer {
    let ids = Vec::from_iter(several.sandbox_ids.split(','));
    check::within("the number of sandboxes", ids.len(), 1..=100)?;
    let all = join_all(ids.iter().map(|id| samples(&call, id))).await;
    let latest =
        ids.iter().zip(all).filter_map(|(id, samples)| Some((id.to_string(), samples.ok()?.pop()?.1)));
    ok(json!({ "sandboxes": Value::Object(latest.collect()) }))
}

#[derive(Deserialize)]
pub struct Lines {
    /// In milliseconds.
    #[serde(alias = "start")]
    cursor: Option<i64>,
    limit: Option<usize>,
    direction: Option<String>,
    level: Option<String>,
    search: Option<String>,
}

/// A line of the console has the time of the last event before it.
async fn entries(call: &Call, asked: Lines) -> Result<Vec<Value>> {
    let request = api::SandboxRef { sandbox: call.id.clone() };
    let read_time = |text: &str| humantime::parse_rfc3339(text).ok().map(micros);
    let mut time = read_time(&call.caller().get_sandbox(request.clone()).await?.created_at).unwrap_or(0);
    let (log, mut entries) = (call.caller().get_log(request).await?.text, Vec::new());
    let is_backward = asked.direction.as_deref() == Some("backward");
    for line in log.lines().filter(|_| !matches!(asked.level.as_deref(), Some("warn" | "error"))) {
        let event = line.split_once(" coppice: ").and_then(|(time, text)| Some((read_time(time)?, text)));
        let message;
        (time, message) = event.unwrap_or((time, line));
        let is_past = asked
            .cursor
            .is_none_or(|cursor| if is_backward { time / 1000 <= cursor } else { time / 1000 >= cursor });
        if is_past && message.contains(asked.search.as_deref().unwrap_or_default()) {
            entries.push(
                json!({ "timestamp": rfc3339(time), "level": "info", "message": message, "fields": {} }),
            );
        }
    }
    if is_backward {
        entries.reverse();
    }
    entries.truncate(asked.limit.unwrap_or(1000));
    Ok(entries)
}

pub async fn log_entries(call: Call, Query(asked): Query<Lines>) -> Answer {
    ok(json!({ "logs": entries(&call, asked).await? }))
}

pub async fn logs(call: Call, Query(asked): Query<Lines>) -> Answer {
    let entries = entries(&call, asked).await?;
    let lines = Vec::from_iter(
        entries.iter().map(|it| json!({ "timestamp": it["timestamp"], "line": it["message"] })),
    );
    ok(json!({ "logs": lines, "logEntries": entries }))
}
