//! The server's configuration: defaults, then a TOML file, then the environment, then flags.

use super::master_key;
use crate::args::ServerOptions;
use anyhow::{Context, Result, bail, ensure};
use coppice_node_agent::{Limits, VmmChoice};
use coppice_policy::{Host, HostPattern, Opening};
use serde::Deserialize;
use std::{
    collections::HashMap,
    env, fs,
    net::IpAddr,
    num::{NonZeroU16, NonZeroU64},
    path::{Path, PathBuf},
};
use toml::{Table, Value};

const KEYS: [&str; 26] = [
    "server.listen",
    "server.domain",
    "server.master_key",
    "tls.listen",
    "tls.certificate",
    "tls.key",
    "node.vmm",
    "node.firecracker",
    "node.kernel",
    "node.starts",
    "node.queue",
    "node.pool_memory",
    "store.url",
    "store.endpoint",
    "store.cache_size",
    "store.encrypt",
    "store.gc_interval",
    "gate.reachable_private",
    "gate.extra_ca",
    "gate.hosts",
    "gate.proxy",
    "gate.no_proxy",
    "gate.proxy_resolves",
    "gate.connections",
    "gate.requests_per_second",
    "gate.bytes_per_second",
];
/// In the environment, these can be separated by commas.
const LISTS: [&str; 2] = ["gate.reachable_private", "gate.no_proxy"];
/// In a file, these are relative to it.
const PATHS: [&str; 7] = [
    "server.master_key",
    "tls.certificate",
    "tls.key",
    "node.firecracker",
    "node.kernel",
    "store.url",
    "gate.extra_ca",
];

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Config {
    pub server: Server,
    pub tls: Tls,
    pub node: Node,
    pub store: Store,
    pub gate: Gate,
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Server {
    pub listen: Option<String>,
    pub domain: Option<String>,
    pub master_key: Option<String>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Tls {
    pub listen: Option<String>,
    pub certificate: Option<PathBuf>,
    pub key: Option<PathBuf>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Node {
    pub vmm: VmmChoice,
    pub firecracker: Option<PathBuf>,
    pub kernel: Option<PathBuf>,
    pub starts: Option<NonZeroU16>,
    pub queue: Option<NonZeroU16>,
    pub pool_memory: Option<Value>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Store {
    pub url: Option<String>,
    pub endpoint: Option<String>,
    /// These two are taken as any value, so that a bare number gets a message that asks for its unit.
    pub cache_size: Option<Value>,
    pub gc_interval: Option<Value>,
    pub encrypt: bool,
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Gate {
    pub reachable_private: Vec<Opening>,
    pub extra_ca: Option<PathBuf>,
    pub hosts: HashMap<Host, IpAddr>,
    pub proxy: Option<String>,
    pub no_proxy: Vec<HostPattern>,
    pub proxy_resolves: bool,
    pub connections: Option<NonZeroU64>,
    pub requests_per_second: Option<NonZeroU64>,
    pub bytes_per_second: Option<NonZeroU64>,
}

/// A size or time. One that is not text has no unit, and is refused for that.
pub fn text(value: &Option<Value>) -> Option<&str> {
    value.as_ref().map(|value| value.as_str().unwrap_or_default())
}

impl Node {
    pub fn limits(&self) -> Result<Limits> {
        let pool_bytes = text(&self.pool_memory).map(crate::units::size).transpose();
        let pool_bytes = pool_bytes.map_err(|why| anyhow::anyhow!("node.pool_memory: {why}, or 0B"))?;
        Ok(Limits { starts: self.starts, queue: self.queue, pool_bytes })
    }
}

impl Config {
    pub fn load(options: &ServerOptions) -> Result<Config> {
        let mut settings = match &options.config {
            Some(path) => read(path).with_context(|| format!("the configuration in {}", path.display()))?,
            None => Vec::new(),
        };
        for key in KEYS {
            if let Ok(text) = env::var(format!("COPPICE_{}", key.replace('.', "_").to_uppercase())) {
                let value = match text.parse() {
                    Ok(value) => value,
                    Err(_) if LISTS.contains(&key) => {
                        text.split(',').map(str::trim).filter(|it| !it.is_empty()).collect::<Vec<_>>().into()
                    }
                    Err(_) => Value::String(text),
                };
                settings.push((key.into(), value));
            }
        }
        settings.extend(options.vmm.clone().map(|vmm| ("node.vmm".into(), Value::String(vmm))));

        let mut sections = HashMap::<_, Table>::new();
        for (key, value) in &settings {
            let (section, name) = key.split_once('.').unwrap_or_default();
            sections.entry(section).or_default().insert(name.into(), value.clone());
        }
        Table::try_from(sections)?.try_into().context("the configuration")
    }
}

fn read(path: &Path) -> Result<Vec<(String, Value)>> {
    let mut settings = Vec::new();
    for (section, value) in fs::read_to_string(path)?.parse::<Table>()? {
        match value {
            Value::Table(table) => {
                settings.extend(table.into_iter().map(|(name, value)| (format!("{section}.{name}"), value)))
            }
            value => settings.push((section, value)),
        }
    }
    for (key, value) in &mut settings {
        if !KEYS.contains(&key.as_str()) {
            let distance = |known: &&str| {
                [*known, known.split_once('.').unwrap_or_default().1]
                    .map(|form| strsim::levenshtein(key, form))
                    .into_iter()
                    .min()
            };
            bail!(
                "unknown key `{key}`; the nearest known one is `{}`",
                KEYS.into_iter().min_by_key(distance).unwrap_or_default()
            );
        }
        if value.as_table().is_some_and(|hosts| hosts.values().any(Value::is_table)) {
            bail!("in `{key}`, put names that have dots in quotes");
        }
        if let (true, Value::String(text)) = (PATHS.contains(&key.as_str()), value)
            && !text.contains("://")
            && !(key == "server.master_key" && master_key::names_a_service(text))
        {
            ensure!(!text.starts_with('~'), "in `{key}`, write the home directory out instead of `~`");
            *text = path.with_file_name("").join(&*text).to_string_lossy().into();
        }
    }
    Ok(settings)
}
