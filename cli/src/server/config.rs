//! The server's configuration: defaults, then a TOML file, then the environment, then flags.

use super::master_key;
use crate::{args::ServerOptions, units};
use anyhow::{Context, Result, anyhow, bail, ensure};
use coppice_node_agent::{Limits, VmmChoice};
use coppice_policy::{Host, HostPattern, Opening};
use serde::Deserialize;
use std::{
    collections::{BTreeMap, HashMap},
    env,
    net::IpAddr,
    num::{NonZeroU16, NonZeroU32, NonZeroU64},
    path::{Path, PathBuf},
};
use toml::{Table, Value};

const KEYS: &[&str] = &[
    "server.listen",
    "server.domain",
    "server.master_key",
    "database.url",
    "database.connections",
    "fleet.listen",
    "fleet.node_timeout",
    "fleet.offline_time",
    "fleet.certificate_lifetime",
    "tls.listen",
    "tls.certificate",
    "tls.key",
    "node.vmm",
    "node.firecracker",
    "node.kernel",
    "node.starts",
    "node.queue",
    "node.pool_memory",
    "node.labels",
    "node.memory",
    "node.overcommit",
    "node.idle_time",
    "node.park",
    "node.server",
    "node.listen",
    "node.address",
    "node.name",
    "node.token",
    "node.token_file",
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
    "agents.enabled",
    "agents.reasoning",
    "agents.executing",
    "audit.retention",
    "oidc.issuer",
    "oidc.audience",
    "oidc.ca",
    "telemetry.listen",
    "telemetry.otlp_endpoint",
    "telemetry.log_format",
    "telemetry.sample_ratio",
];
/// In the environment, these can be separated by commas.
const LISTS: [&str; 3] = ["node.server", "gate.reachable_private", "gate.no_proxy"];
/// In a file, these are relative to it.
const PATHS: [&str; 9] = [
    "server.master_key",
    "tls.certificate",
    "tls.key",
    "node.firecracker",
    "node.kernel",
    "node.token_file",
    "store.url",
    "gate.extra_ca",
    "oidc.ca",
];

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Config {
    pub server: Server,
    pub database: Database,
    pub fleet: Fleet,
    pub tls: Tls,
    pub node: Node,
    pub store: Store,
    pub gate: Gate,
    pub agents: Agents,
    pub audit: Audit,
    pub oidc: Oidc,
    pub telemetry: Telemetry,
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
pub struct Database {
    pub url: Option<String>,
    pub connections: Option<NonZeroU32>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Fleet {
    pub listen: Option<String>,
    pub node_timeout: Option<Value>,
    pub offline_time: Option<Value>,
    pub certificate_lifetime: Option<Value>,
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
    pub labels: BTreeMap<String, String>,
    pub memory: Option<Value>,
    pub overcommit: Option<f64>,
    pub idle_time: Option<Value>,
    pub park: Option<bool>,
    pub server: Vec<String>,
    pub listen: Option<String>,
    pub address: Option<String>,
    pub name: Option<String>,
    pub token: Option<String>,
    pub token_file: Option<PathBuf>,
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

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Agents {
    pub enabled: Option<bool>,
    pub reasoning: Option<NonZeroU16>,
    pub executing: Option<NonZeroU16>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Oidc {
    pub issuer: Option<String>,
    pub audience: Option<String>,
    pub ca: Option<PathBuf>,
}

#[derive(Clone, Default, Deserialize)]
#[serde(default)]
pub struct Telemetry {
    pub listen: Option<String>,
    pub otlp_endpoint: Option<String>,
    pub log_format: LogFormat,
    pub sample_ratio: Option<f64>,
}

#[derive(Clone, Copy, Default, Deserialize, PartialEq)]
#[serde(rename_all = "snake_case")]
pub enum LogFormat {
    #[default]
    Text,
    Json,
}

/// A size or time. One that is not text has no unit, and is refused for that.
pub fn text(value: &Option<Value>) -> Option<&str> {
    value.as_ref().map(|value| value.as_str().unwrap_or_default())
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Audit {
    retention: Option<Value>,
}

impl Audit {
    pub fn retention(&self) -> Result<std::time::Duration> {
        let time = units::duration(text(&self.retention).unwrap_or("90d"))
            .map_err(|why| anyhow!("audit.retention: {why}"))?;
        ensure!((1..=36_500 * 86_400).contains(&time.as_secs()), "audit.retention must be from 1s to 36500d");
        Ok(time)
    }
}

impl Node {
    pub fn limits(&self) -> Result<Limits> {
        let pool_bytes = text(&self.pool_memory).map(units::size).transpose();
        let pool_bytes = pool_bytes.map_err(|why| anyhow!("node.pool_memory: {why}, or 0B"))?;
        let memory_bytes = text(&self.memory).map(units::size).transpose();
        let memory_bytes = memory_bytes.map_err(|why| anyhow!("node.memory: {why}"))?;
        ensure!(memory_bytes != Some(0), "node.memory must be more than 0B");
        let idle_time = text(&self.idle_time).map(units::duration).transpose();
        let idle_time = idle_time.map_err(|why| anyhow!("node.idle_time: {why}"))?;
        let Node { starts, queue, overcommit, park, .. } = *self;
        ensure!(
            overcommit.is_none_or(|it| it.is_finite() && it >= 1.0),
            "node.overcommit must be at least 1"
        );
        Ok(Limits { starts, queue, pool_bytes, memory_bytes, overcommit, idle_time, park })
    }
}

impl Config {
    pub fn load(options: &ServerOptions) -> Result<Config> {
        let mut settings = match &options.config {
            Some(path) => read(path).with_context(|| format!("the configuration in {}", path.display()))?,
            None => Vec::new(),
        };
        for &key in KEYS {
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
            let is_lone = key == "node.server" && value.is_str();
            let value = if is_lone { vec![value.clone()].into() } else { value.clone() };
            sections.entry(section).or_default().insert(name.into(), value);
        }
        Table::try_from(sections)?.try_into().context("the configuration")
    }
}

fn read(path: &Path) -> Result<Vec<(String, Value)>> {
    let mut settings = Vec::new();
    for (section, value) in crate::text::read(path)?.parse::<Table>()? {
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
                KEYS.iter().copied().min_by_key(distance).unwrap_or_default()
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
