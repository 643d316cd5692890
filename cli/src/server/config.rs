//! The server's configuration: defaults, then a TOML file, then the environment, then flags.

use super::{master_key, settings::keys};
use crate::{args::ServerOptions, files, units};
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
use toml::{Table, Value, de::DeTable};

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
    pub client_id: Option<String>,
    pub client_secret: Option<String>,
    pub scopes: Option<String>,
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
            Some(path) => files::read("the configuration", path, |text| read(&text, path))?,
            None => Vec::new(),
        };
        for key in keys() {
            if let Ok(text) = env::var(format!("COPPICE_{}", key.replace('.', "_").to_uppercase())) {
                let value = match text.parse() {
                    // These can be all digits, or look like any other value.
                    _ if key.starts_with("oidc.") && !text.starts_with(['"', '\'']) => Value::String(text),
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

        assemble(&settings).context("the configuration")
    }
}

/// Each setting is tried alone, so that a fault can be given with its line.
fn read(text: &str, path: &Path) -> Result<Vec<(String, Value)>> {
    let (mut settings, spans) = (Vec::new(), DeTable::parse(text)?);
    for (section, value) in text.parse::<Table>()? {
        let outer = spans.get_ref().get(&*section);
        let entries = match value {
            Value::Table(table) => Vec::from_iter(table.into_iter().map(|(name, value)| {
                (format!("{section}.{name}"), value, outer.and_then(|it| it.get_ref().get(&*name)))
            })),
            value => vec![(section, value, outer)],
        };
        for (key, value, place) in entries {
            let line =
                || format!("line {}", text[..place.map_or(0, |it| it.span().start)].split('\n').count());
            let setting = check(key, value, path).with_context(line)?;
            assemble(std::slice::from_ref(&setting)).with_context(line)?;
            settings.push(setting);
        }
    }
    Ok(settings)
}

fn check(key: String, mut value: Value, path: &Path) -> Result<(String, Value)> {
    if !keys().any(|known| known == key) {
        let distance = |known: &&str| {
            [*known, known.split_once('.').unwrap_or_default().1]
                .map(|form| strsim::levenshtein(&key, form))
                .into_iter()
                .min()
        };
        bail!(
            "unknown key `{key}`; the nearest known one is `{}`",
            keys().min_by_key(distance).unwrap_or_default()
        );
    }
    if value.as_table().is_some_and(|hosts| hosts.values().any(Value::is_table)) {
        bail!("in `{key}`, put names that have dots in quotes");
    }
    if let (true, Value::String(text)) = (PATHS.contains(&key.as_str()), &mut value)
        && !text.contains("://")
        && !(key == "server.master_key" && master_key::names_a_service(text))
    {
        ensure!(!text.starts_with('~'), "in `{key}`, write the home directory out instead of `~`");
        *text = path.with_file_name("").join(&*text).to_string_lossy().into();
    }
    Ok((key, value))
}

/// Of two settings of one key, the later holds.
fn assemble(settings: &[(String, Value)]) -> Result<Config> {
    let mut sections = HashMap::<_, Table>::new();
    for (key, value) in settings {
        let (section, name) = key.split_once('.').unwrap_or_default();
        let is_lone = key == "node.server" && value.is_str();
        let value = if is_lone { vec![value.clone()].into() } else { value.clone() };
        sections.entry(section).or_default().insert(name.into(), value);
    }
    Ok(Table::try_from(sections)?.try_into()?)
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_fault_in_the_file_comes_with_its_line() {
        for (text, saying) in [
            ("[node]\n\nvmn = 'qemu'", "line 3: unknown key `node.vmn`; the nearest known one is `node.vmm`"),
            ("[store]\nencrypt = false\n[node]\nstarts = 'many'", "line 4: invalid type"),
            ("listen = 'a'", "line 1: unknown key `listen`"),
        ] {
            let error = format!("{:#}", super::read(text, "a.toml".as_ref()).unwrap_err());
            assert!(error.starts_with(saying), "{error}");
        }
    }
}
