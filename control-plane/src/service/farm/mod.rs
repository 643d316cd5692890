//! What rollout farms need: tasks, turn snapshots, the step cache, and recordings to replay.

mod dispatch;
mod recordings;
mod replay;
mod rollout;
mod steps;
mod taping;
mod tasks;
mod turns;

pub(super) use steps::first_state;

use super::{Service, check, fleet::decode, history::instant};
use crate::{DAY, Result, catalog::NewSandbox, now};
use coppice_proto::{
    Code, Fault, api,
    node::{Conduct, Options, Pins, SandboxId},
};

const TASKS_LAST: i64 = 7 * DAY;
const RECORDINGS_LAST: i64 = 30 * DAY;

impl NewSandbox {
    pub(crate) fn options(&self) -> Options {
        decode(&self.options)
    }

    /// A replay has no grant, yet it has what the recorded sandbox's grant gave that.
    pub(in crate::service) fn check_enterable(&self) -> Result<()> {
        if self.options().replays.is_empty() {
            return Ok(());
        }
        Err(Code::PermissionDenied
            .because(format!("sandbox {} is a replay, which nobody can enter", self.id)))
    }
}

fn pins(seed: u32, start_micros: i64) -> Pins {
    Pins { seed, start_micros, ahead_micros: start_micros - now() }
}

pub(super) fn options_of(request: &api::CreateSandboxRequest) -> Result<Options> {
    let &api::CreateSandboxRequest { turn_snapshots, download_cache, record, .. } = request;
    check::name(request.step_cache.as_deref())?;
    if request.step_cache.is_some() && (record || turn_snapshots) {
        return Err(check::invalid(
            "a step cache skips commands, so it cannot go with a recording or turn snapshots",
        ));
    }
    let pin = |it: &api::Reproducible| {
        let start = it.start_time.as_deref().map_or(Ok(now()), |time| instant("start_time", time))?;
        if !(DAY..100 * 365 * DAY).contains(&start) {
            return Err(check::invalid("start_time must be between 1970 and 2069"));
        }
        Ok(pins(it.seed, start))
    };
    let (step_cache, pins) =
        (request.step_cache.clone().unwrap_or_default(), request.reproducible.as_ref().map(pin).transpose()?);
    Ok(Options { turn_snapshots, step_cache, download_cache, record, replays: String::new(), pins })
}

pub(super) fn pinned_env(pins: &Pins) -> [(String, String); 5] {
    let (seed, in_hex) = (pins.seed.to_string(), format!("{:x}", pins.seed));
    [
        ("TZ", "UTC"),
        ("LC_ALL", "C.UTF-8"),
        ("PYTHONHASHSEED", &seed),
        ("PERL_HASH_SEED", &in_hex),
        ("PERL_PERTURB_KEYS", "2"),
    ]
    .map(|(name, value)| (name.into(), value.into()))
}

/// Whether it says nothing about what was run.
fn is_platforms(fault: &Fault) -> bool {
    use Code::{GenerationChanged, SandboxLost, SandboxNotFound, SandboxPaused, SandboxStarting};
    fault.code.http_status() >= 429
        || matches!(
            fault.code,
            GenerationChanged | SandboxLost | SandboxNotFound | SandboxPaused | SandboxStarting
        )
}

impl Service {
    async fn conduct_of(&self, sandbox: &str) -> Result<Conduct> {
        let node = self.row(sandbox).await?.node;
        self.ask(&node, |mut node| async move { node.get_conduct(SandboxId { id: sandbox.into() }).await })
            .await
    }

    /// Their parcels go at the next collection.
    pub(super) async fn forget_old_rollouts(&self) -> Result<()> {
        self.catalog.forget_tasks_before(now() - TASKS_LAST).await?;
        self.catalog.forget_recordings_before(now() - RECORDINGS_LAST).await?;
        self.catalog.forget_cached_steps().await
    }
}
