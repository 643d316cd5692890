//! The control plane: API faces over one service layer, and the catalog beneath it.
//!
//! The catalog says what should exist and whose it is. A node says what state each sandbox is in,
//! and the catalog mirrors that. Nothing here knows a VMM or the contents of a snapshot.

mod api;
mod catalog;
mod service;

pub use api::{serve_api, serve_fleet, serve_node};
pub use catalog::Database;
pub use service::{
    AgentHost, Config, DEFAULT_SHAPE, Fleet, LOCAL, Nodes, Oidc, OidcClient, Records, Service, new_secret,
    store_key, verify_export,
};

use coppice_proto::Fault;
use std::time::{Duration, SystemTime};

type Result<T, E = Fault> = std::result::Result<T, E>;

/// The catalog's unit of time: microseconds since 1970.
fn micros(time: SystemTime) -> i64 {
    time.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default().as_micros() as i64
}

fn now() -> i64 {
    micros(SystemTime::now())
}

fn rfc3339(micros: i64) -> String {
    humantime::format_rfc3339_millis(SystemTime::UNIX_EPOCH + Duration::from_micros(micros as u64))
        .to_string()
}

const SECOND: i64 = 1_000_000;
const DAY: i64 = 86_400 * SECOND;

/// The catalog's lists are separated by spaces.
fn words<T: FromIterator<String>>(text: &str) -> T {
    text.split_whitespace().map(String::from).collect()
}

fn spaced<T: AsRef<str>>(words: impl IntoIterator<Item = T>) -> String {
    Vec::from_iter(words.into_iter().map(|it| it.as_ref().to_owned())).join(" ")
}

/// Whether a holder of a grant is a key, or an agent, which has a key's row.
fn is_key(id: &str) -> bool {
    id.starts_with("ky") || is_agent(id)
}

fn is_agent(id: &str) -> bool {
    id.starts_with("ag")
}
