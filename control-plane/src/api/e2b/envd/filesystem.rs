//! The filesystem service: everything about files but their content.

use super::{
    super::wire::guest_time,
    connect::{Call, Messages, no_method, respond},
};
use crate::{
    Result, rfc3339,
    service::{Inside, Replies, unexpected},
};
use axum::response::Response;
use coppice_proto::{
    Code, Id,
    guest::{self, Empty, Entry, files::Action, reply::Kind},
};
use futures_util::{StreamExt, TryStreamExt};
use prost::Message;
use serde::Deserialize;
use serde_json::{Value, json};
use std::collections::BTreeMap;

/// Of the extended attributes that hold a file's metadata.
pub const METADATA: &str = "user.e2b.";
const MAX_LISTED_BYTES: usize = 32 << 20;
/// What an entry costs here beyond its text.
const ENTRY_BYTES: usize = 200;
const KIND: u32 = 0o170_000;
const DIRECTORY: u32 = 0o040_000;
const LINK: u32 = 0o120_000;

/// Every request has this form, with the fields that it needs.
#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Asked {
    #[serde(alias = "source")]
    path: String,
    destination: String,
    depth: u32,
    recursive: bool,
    include_entry: bool,
    watcher_id: String,
}

impl Asked {
    fn watch(&self, id: String) -> Action {
        Action::Watch(guest::Watch { id, recursive: self.recursive, with_entries: self.include_entry })
    }
}

pub fn name_of(entry: &Entry) -> &str {
    entry.path.rsplit('/').next().filter(|name| !name.is_empty()).unwrap_or("/")
}

pub fn metadata_of(entry: &Entry) -> BTreeMap<&str, &String> {
    entry.attributes.iter().filter_map(|(name, value)| Some((name.strip_prefix(METADATA)?, value))).collect()
}

fn describe(entry: &Entry) -> Value {
    let (is_link, mode) = (entry.mode & KIND == LINK, entry.target_mode.unwrap_or(entry.mode));
    let kind = match entry.mode & KIND {
        DIRECTORY => 'd',
        LINK => 'L',
        _ => '-',
    };
    let bits = "rwxrwxrwx"
        .chars()
        .zip((0..9).rev())
        .map(|(letter, bit)| if entry.mode >> bit & 1 == 1 { letter } else { '-' });
    json!({
        "name": name_of(entry),
        "path": entry.path,
        // The SDKs drop what is neither from a listing.
        "type": if mode & KIND == DIRECTORY { "FILE_TYPE_DIRECTORY" } else { "FILE_TYPE_FILE" },
        "size": entry.size.min(i64::MAX as u64).to_string(),
        "mode": mode & 0o777,
        "permissions": String::from_iter([kind].into_iter().chain(bits)),
        "owner": entry.owner,
        "group": entry.group,
        "modifiedTime": rfc3339(guest_time(entry.modified_unix_micros)),
        "isSymlink": is_link,
        "symlinkTarget": is_link.then_some(&entry.target),
        "metadata": metadata_of(entry),
    })
}

fn describe_event(event: &guest::FileEvent) -> Value {
    json!({ "name": event.name, "type": format!("EVENT_TYPE_{}", event.kind().as_str_name()), "entry": event.entry.as_ref().map(describe) })
}

async fn collect(mut replies: Replies) -> Result<Vec<Value>> {
    let (mut found, mut bytes) = (Vec::new(), 0);
    while let Some(reply) = replies.try_next().await? {
        let (length, value) = match &reply {
            Kind::Entry(entry) => (entry.encoded_len(), describe(entry)),
            Kind::FileEvent(event) => (event.encoded_len(), describe_event(event)),
            _ => return Err(unexpected()),
        };
        bytes += length + ENTRY_BYTES;
        if bytes > MAX_LISTED_BYTES {
            return Err(Code::TooLarge
                .because(format!("the listing is over {} MiB; ask for less depth", MAX_LISTED_BYTES >> 20)));
        }
        found.push(value);
    }
    Ok(found)
}

pub async fn answer(inside: Inside, method: &str, call: Call) -> Response {
    let user = call.user.clone();
    if method != "WatchDir" {
        return respond(async { unary(&inside, method, user, call.message().await?).await }.await);
    }
    let (frames, responder) = call.open();
    let messages = async { watch(&inside, user, frames.only().await?).await };
    responder.respond(messages.await, json!({ "keepalive": {} }))
}

async fn unary(inside: &Inside, method: &str, user: String, asked: Asked) -> Result<Value> {
    let watcher = Id::random("w").to_string();
    let action = match method {
        "Stat" => Action::Stat(Empty {}),
        "ListDir" => Action::List(asked.depth),
        "MakeDir" => Action::MakeDirectory(Empty {}),
        "Move" => Action::MoveTo(asked.destination.clone()),
        "Remove" => Action::Remove(Empty {}),
        "CreateWatcher" => asked.watch(watcher.clone()),
        "GetWatcherEvents" | "RemoveWatcher" => {
            let remove = method == "RemoveWatcher";
            let events =
                collect(inside.watcher(guest::Watcher { id: asked.watcher_id, remove }).await?).await?;
            return Ok(if remove { json!({}) } else { json!({ "events": events }) });
        }
        _ => return Err(no_method()),
    };
    // An empty path is the user's home.
    if method == "Remove" && asked.path.is_empty() {
        return Err(Code::InvalidArgument.because("the path is empty"));
    }
    let found =
        collect(inside.files(guest::Files { path: asked.path, user, action: Some(action) }, None).await?)
            .await?;
    Ok(match method {
        "ListDir" => json!({ "entries": found }),
        "Remove" => json!({}),
        "CreateWatcher" => json!({ "watcherId": watcher }),
        _ => json!({ "entry": found.first().ok_or_else(unexpected)? }),
    })
}

async fn watch(inside: &Inside, user: String, asked: Asked) -> Result<Messages> {
    let request = guest::Files { action: Some(asked.watch(String::new())), path: asked.path, user };
    let messages = inside.files(request, None).await?.map(|reply| match reply? {
        Kind::Entry(_) => Ok(json!({ "start": {} })),
        Kind::FileEvent(event) => Ok(json!({ "filesystem": describe_event(&event) })),
        _ => Err(unexpected()),
    });
    Ok(messages.boxed())
}
