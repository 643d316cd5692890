//! Sizes, durations, pairs and mounts as people type and read them.

use coppice_proto::api::Mount;
pub use coppice_proto::size::{parse as size, show as show_size};
use std::{convert::Infallible, net::SocketAddr, time::Duration};

pub fn duration(text: &str) -> Result<Duration, String> {
    humantime::parse_duration(text).map_err(|_| "write a time with its unit, such as 90s or 2h".into())
}

/// A date stands for its start in UTC. The server judges anything else.
pub fn moment(text: &str) -> Result<String, Infallible> {
    let start = format!("{text}T00:00:00Z");
    Ok(if humantime::parse_rfc3339(&start).is_ok() { start } else { text.into() })
}

pub fn pair(text: &str) -> Result<(String, String), String> {
    text.split_once('=')
        .map(|(name, value)| (name.into(), value.into()))
        .ok_or_else(|| "write it as NAME=VALUE".into())
}

pub fn mount(text: &str) -> Result<Mount, String> {
    let (volume, path, read_only) = match text.split(':').collect::<Vec<_>>()[..] {
        [volume, path] | [volume, path, "rw"] => (volume, path, false),
        [volume, path, "ro"] => (volume, path, true),
        _ => return Err("write it as NAME:PATH or NAME:PATH:ro".into()),
    };
    if volume.contains('/') || volume == "." {
        return Err("a host directory cannot be mounted; use `coppice volume create` and `coppice cp`".into());
    }
    Ok(Mount { volume: volume.into(), path: path.into(), read_only, copy: false })
}

/// `PORT`, `LOCAL:PORT` or `ADDRESS:LOCAL:PORT`.
pub fn forwarding(text: &str) -> Result<(SocketAddr, u16), String> {
    let (local, port) = text.rsplit_once(':').unwrap_or((text, text));
    let local =
        local.parse().or_else(|_| format!("127.0.0.1:{}", local.trim_start_matches("localhost:")).parse());
    let parsed = local.ok().zip(port.parse().ok().filter(|port| *port > 0));
    parsed.ok_or_else(|| "write LOCAL:PORT, such as 5433:5432, or ADDRESS:LOCAL:PORT".into())
}

#[cfg(test)]
mod tests {
    #[test]
    fn sizes_are_binary_and_need_a_unit() {
        for text in ["2g", "2G", "2GB", "2GiB", "2 gib", "2048m", "2.0g"] {
            assert_eq!(super::size(text), Ok(2 << 30), "{text}");
        }
        for text in ["512", "g", "-1g", "2x", "1,5g", ""] {
            assert!(super::size(text).is_err(), "{text}");
        }
        assert_eq!([0, 1536, 512 << 20].map(super::show_size), ["0B", "1.5KiB", "512MiB"]);
    }
}
