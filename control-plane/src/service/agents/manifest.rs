//! A manifest, checked and with its defaults.

use super::dialects::Model;
use crate::{DAY, Result, SECOND, Service, catalog::AgentRow, service::check};
use coppice_policy::Rate;
use coppice_proto::{api, size};
use std::ops::RangeInclusive;

const KIB: u64 = 1 << 10;
const MIB: u64 = 1 << 20;
const MAX_INSTRUCTIONS: usize = 64 << 10;
const MAX_CONNECTIONS: usize = 100;
pub const MAX_TRIGGERS: usize = 64;

#[derive(Clone, Copy, PartialEq)]
pub enum Class {
    Context,
    Notes,
    Retrieved,
    Records,
}

/// Each with its name, its default limit, its greatest limit, and its default retention in days.
const CLASSES: [(Class, &str, u64, u64, i64); 4] = [
    (Class::Context, "context", 256 * KIB, 4 * MIB, 7),
    (Class::Notes, "notes", 256 * KIB, 4 * MIB, 30),
    (Class::Retrieved, "retrieved", 16 * MIB, 256 * MIB, 7),
    (Class::Records, "records", 16 * MIB, 256 * MIB, 30),
];

impl Class {
    pub fn name(self) -> &'static str {
        CLASSES[self as usize].1
    }

    pub fn named(name: &str) -> Result<Class> {
        CLASSES.into_iter().map(|it| it.0).find(|it| it.name() == name).ok_or_else(|| {
            check::invalid(format!(
                "a class of memory is context, notes, retrieved or records, not {}",
                check::quoted(name)
            ))
        })
    }
}

pub struct Terms {
    pub manifest: api::Manifest,
    pub model: Option<Model>,
    pub steps: i64,
    pub fuel: u64,
    pub memory_bytes: u64,
    pub cpu_micros: u64,
    /// From the start of one turn to that of the next.
    pub spacing: i64,
    pub sandbox_bytes: Option<u64>,
    /// The limit and the retention of each class.
    classes: [(u64, i64); 4],
}

fn bytes(what: &str, text: Option<&String>, range: RangeInclusive<u64>) -> Result<Option<u64>> {
    let Some(text) = text else { return Ok(None) };
    let bytes = size::parse(text).map_err(|why| check::invalid(format!("{what}: {why}")))?;
    let [least, most] = [range.start(), range.end()].map(|it| size::show(*it));
    range
        .contains(&bytes)
        .then_some(Some(bytes))
        .ok_or_else(|| check::invalid(format!("{what} must be from {least} to {most}")))
}

/// In the catalog's unit.
pub fn span(what: &str, text: &str, most: &str) -> Result<i64> {
    let span = humantime::parse_duration(text)
        .ok()
        .filter(|it| !it.is_zero() && Ok(*it) <= humantime::parse_duration(most).map_err(drop));
    span.map(|it| it.as_micros() as i64).ok_or_else(|| {
        check::invalid(format!(
            "{what} is a time with its unit, such as 90s, of at most {most}; {} is not",
            check::quoted(text)
        ))
    })
}

impl Terms {
    pub fn read(manifest: api::Manifest) -> Result<Terms> {
        if manifest.goal.trim().is_empty() {
            return Err(check::invalid("give the agent a `goal`"));
        }
        if manifest.model.is_none() && manifest.component.is_none() {
            return Err(check::invalid("give the agent a `model`, or a `component` of its own"));
        }
        check::within("the length of the instructions", manifest.instructions.len(), 0..=MAX_INSTRUCTIONS)?;
        check::within("the number of connections", manifest.connections.len(), 0..=MAX_CONNECTIONS)?;
        check::within("the number of triggers", manifest.triggers.len(), 0..=MAX_TRIGGERS)?;
        check::within("priority", manifest.priority, -1000..=1000)?;
        let mut classes = CLASSES.map(|it| (it.2, it.4 * DAY));
        for (name, terms) in &manifest.memory {
            let at = Class::named(name)? as usize;
            let limit = bytes(&format!("memory.{name}.limit"), terms.limit.as_ref(), KIB..=CLASSES[at].3)?;
            let retention = terms
                .retention
                .as_ref()
                .map(|it| span(&format!("memory.{name}.retention"), it, "3650d"))
                .transpose()?;
            classes[at] = (limit.unwrap_or(classes[at].0), retention.unwrap_or(classes[at].1));
        }
        let (limits, sandbox) =
            (manifest.limits.clone().unwrap_or_default(), manifest.sandbox.clone().unwrap_or_default());
        let rate = limits
            .rate
            .map(|it| it.parse::<Rate>())
            .transpose()
            .map_err(|why| check::invalid(format!("limits.rate: {why}")))?;
        Ok(Terms {
            model: manifest.model.clone().map(Model::read).transpose()?,
            steps: check::within("limits.steps", limits.steps.unwrap_or(100), 1..=1000)?.into(),
            fuel: check::within(
                "limits.fuel",
                limits.fuel.unwrap_or(10_000_000_000),
                1..=10_000_000_000_000,
            )?,
            memory_bytes: bytes("limits.memory", limits.memory.as_ref(), 64 * KIB..=512 * MIB)?
                .unwrap_or(128 * MIB),
            cpu_micros: limits.time.map_or(Ok(10 * SECOND), |it| span("limits.time", &it, "5m"))? as u64,
            spacing: rate.map_or(0, |it| it.per.0.as_micros() as i64 / i64::from(it.calls.get())),
            sandbox_bytes: bytes("sandbox.memory", sandbox.memory.as_ref(), 128 * MIB..=MIB * MIB)?,
            classes,
            manifest,
        })
    }

    pub fn limit(&self, class: Class) -> usize {
        self.classes[class as usize].0 as usize
    }

    /// Of what is stored now.
    pub fn expiry(&self, class: Class) -> i64 {
        crate::now() + self.classes[class as usize].1
    }
}

pub fn context(agent: &str, version: i64) -> String {
    format!("manifest {agent} {version}")
}

impl Service {
    pub(super) async fn manifest_of(&self, agent: &str, version: i64) -> Result<api::Manifest> {
        let row = self.catalog.agent_version(agent, version).await?;
        let row = row.ok_or_else(|| {
            check::invalid(format!("the agent has no version {version}; the latest 20 are kept"))
        })?;
        self.vault.open_message(&context(agent, version), &row.manifest)
    }

    pub(super) async fn terms_of(&self, agent: &AgentRow) -> Result<Terms> {
        Terms::read(self.manifest_of(&agent.id, agent.version).await?)
    }
}
