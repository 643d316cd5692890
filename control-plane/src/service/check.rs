//! The limits on what callers send. `docs/api.md` lists them.

use crate::{Result, SECOND};
use coppice_proto::{Code, Fault, api, node::Shape};
use hyper::http::uri::Authority;
use std::{collections::BTreeMap, ops::RangeInclusive};

pub use coppice_images::quoted;

const MIB: u64 = 1 << 20;
const MAX_ENV_BYTES: usize = 256 << 10;
const MAX_LABEL_BYTES: usize = 16 << 10;
const MAX_ARGV_BYTES: usize = 2 << 20;
/// Linux's own limit, less the closing zero.
pub const MAX_ARGUMENT_BYTES: usize = (128 << 10) - 1;
const MAX_PATH_BYTES: usize = 4095;

pub fn invalid(message: impl std::fmt::Display) -> Fault {
    Code::InvalidArgument.because(message)
}

pub fn within<T: PartialOrd + std::fmt::Display>(
    what: &str,
    value: T,
    range: RangeInclusive<T>,
) -> Result<T> {
    if range.contains(&value) {
        return Ok(value);
    }
    Err(invalid(format!("{what} must be from {} to {}, not {value}", range.start(), range.end())))
}

pub fn is_name(text: &str) -> bool {
    (1..=63).contains(&text.len())
        && text.starts_with(|first: char| first.is_ascii_alphanumeric())
        && text.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"._-".contains(&byte))
}

/// Whether it has the form of an id of the API's.
pub fn is_id(text: &str) -> bool {
    text.len() == 18
        && ["sb", "sn", "vl", "tp", "bd", "nd", "ky", "ag"].iter().any(|prefix| text.starts_with(prefix))
        // No id has these four, so few words pass for one.
        && !text[2..].contains(['i', 'l', 'o', 'u'])
        && text.parse::<coppice_proto::Id>().is_ok()
}

pub fn name(name: Option<&str>) -> Result<()> {
    match name {
        Some(name) if !is_name(name) => Err(invalid(format!(
            "the name {} must be 1 to 63 letters, digits, dots, dashes and underscores",
            quoted(name)
        ))),
        Some(name) if is_id(name) => Err(invalid(format!("the name {name} could be mistaken for an id"))),
        _ => Ok(()),
    }
}

pub fn shape(shape: Shape, least_disk: u64) -> Result<Shape> {
    within("cpus", shape.cpus, 1..=32)?;
    mebibytes("memory", shape.memory_bytes, 128..=1 << 20)?;
    disk("disk", shape.disk_bytes, least_disk).map(|_| shape)
}

pub fn disk(what: &str, bytes: u64, least: u64) -> Result<u64> {
    mebibytes(what, bytes, least / MIB..=512 << 10)
}

fn mebibytes(what: &str, bytes: u64, range: RangeInclusive<u64>) -> Result<u64> {
    within(&format!("{what} in MiB"), bytes / MIB, range)?;
    if bytes.is_multiple_of(MIB) {
        Ok(bytes)
    } else {
        Err(invalid(format!("{what} must be a whole number of MiB")))
    }
}

/// In the catalog's unit.
pub fn ttl(seconds: u64) -> Result<i64> {
    Ok(within("the TTL in seconds", seconds, 1..=365 * 86_400)? as i64 * SECOND)
}

pub fn paused_ttl(seconds: u64) -> Result<i64> {
    Ok(within("the time that it may stay paused, in seconds,", seconds, 1..=100 * 366 * 86_400)? as i64
        * SECOND)
}

pub fn key_ttl(seconds: u64) -> Result<i64> {
    Ok(within("the key's TTL in seconds", seconds, 1..=100 * 366 * 86_400)? as i64 * SECOND)
}

pub fn placement(placement: &api::Placement, memory_bytes: u64) -> Result<()> {
    pairs("node_labels", &placement.node_labels, MAX_LABEL_BYTES)?;
    within("memory_request_bytes", placement.memory_request_bytes, 0..=memory_bytes)?;
    within("priority", placement.priority, -1000..=1000)?;
    within("wait_seconds", placement.wait_seconds.unwrap_or(0), 0..=3600).map(drop)
}

pub fn traffic(traffic: &api::Traffic) -> Result<()> {
    within("the number of TLS ports", traffic.tls_ports.len(), 0..=256)?;
    traffic.tls_ports.iter().try_for_each(|port| within("a TLS port", *port, 1..=65_535).map(drop))?;
    let is_host = |host: &str| host.len() <= 300 && !host.contains('@') && host.parse::<Authority>().is_ok();
    match &traffic.host {
        Some(host) if !is_host(&host.replace("${PORT}", "1")) => {
            Err(invalid(format!("{} is not HOST or HOST:PORT", quoted(host))))
        }
        _ => Ok(()),
    }
}

pub fn on_expiry(action: &str) -> Result<&str> {
    if matches!(action, "pause" | "pause_disk" | "delete") {
        Ok(action)
    } else {
        Err(invalid(format!("on_expiry is pause, pause_disk or delete, not {}", quoted(action))))
    }
}

fn size(what: &str, bytes: usize, limit: usize) -> Result<()> {
    if bytes <= limit {
        Ok(())
    } else {
        Err(Code::TooLarge.because(format!("{what} is {bytes} bytes, over the limit of {limit}")))
    }
}

fn pairs(what: &str, map: &BTreeMap<String, String>, limit: usize) -> Result<()> {
    size(what, map.iter().map(|(name, value)| name.len() + value.len() + 2).sum(), limit)?;
    match map
        .iter()
        .find(|(name, value)| name.is_empty() || name.contains(['=', '\0']) || value.contains('\0'))
    {
        Some((name, _)) => Err(invalid(format!(
            "{what} cannot hold {}: a name is not empty and has no =, and no text has a NUL",
            quoted(name)
        ))),
        None => Ok(()),
    }
}

pub fn env(env: &BTreeMap<String, String>) -> Result<()> {
    env.iter().try_for_each(|(name, value)| {
        size("one variable", name.len() + 1 + value.len(), MAX_ARGUMENT_BYTES)
    })?;
    pairs("env", env, MAX_ENV_BYTES)
}

pub fn labels(labels: &BTreeMap<String, String>) -> Result<()> {
    pairs("labels", labels, MAX_LABEL_BYTES)
}

pub fn argv(argv: &[String]) -> Result<()> {
    if argv.first().is_none_or(String::is_empty) {
        return Err(invalid("argv must name a program"));
    }
    size("argv", argv.iter().map(|argument| argument.len() + 9).sum(), MAX_ARGV_BYTES)?;
    argv.iter().try_for_each(|argument| text("one argument", argument, MAX_ARGUMENT_BYTES))
}

pub fn path(what: &str, path: &str) -> Result<()> {
    text(what, path, MAX_PATH_BYTES)
}

/// An absolute path, without needless slashes and dots.
pub fn guest_path(what: &str, path: &str) -> Result<String> {
    text(what, path, MAX_PATH_BYTES)?;
    let parts: Vec<_> = path.split('/').filter(|part| !matches!(*part, "" | ".")).collect();
    if !path.starts_with('/') || parts.contains(&"..") {
        return Err(invalid(format!(
            "{what} must start with a slash and have no `..`, unlike {}",
            quoted(path)
        )));
    }
    Ok(format!("/{}", parts.join("/")))
}

fn text(what: &str, text: &str, limit: usize) -> Result<()> {
    size(what, text.len(), limit)?;
    if text.contains('\0') { Err(invalid(format!("{what} cannot hold a NUL"))) } else { Ok(()) }
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_name_is_refused_only_if_an_id_could_be_spelt_so() {
        assert!(super::name(Some("agentforreporting1")).is_ok());
        for prefix in ["sb", "vl", "ag"] {
            assert!(super::name(Some(&coppice_proto::Id::random(prefix))).is_err());
        }
    }
}
