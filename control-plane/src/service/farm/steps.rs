//! The step cache.
//!
//! A sandbox's *state* names what it is exactly like: a template, a snapshot, or one of those and some uploads. A step is
//! found by that and its command. A hit only changes the state, so the VM moves once, to the end of the longest prefix,
//! when something needs it. Whatever else could change the sandbox leaves it with no state, and so with no more hits.

use crate::{
    DAY, Result, Service,
    catalog::{CachedStep, NewSnapshot, Origin, SandboxRow},
    now,
    service::{
        ByteStream, Caller, exec::Run, fleet::Restart, govern::Holder, guest::Target, json::to_json, sha256,
    },
};
use coppice_proto::{
    Code, Id, api,
    guest::{Request, Start, request::Call},
    node::{Conduct, Options, SnapshotKey, State},
};
use coppice_telemetry::Counter;
use futures_util::{StreamExt, TryStreamExt};
use parking_lot::Mutex;
use prost::Message;
use std::{sync::Arc, time::SystemTime};

const LIFETIME: i64 = DAY;
/// Of the note that a step cannot be cached, which spares its group from running it one by one.
const NOTE_LIFETIME: i64 = 60 * crate::SECOND;
/// Starts the state of a sandbox in which a step is running.
const RUNNING: &str = "running";
const NEVER_STARTED: [Code; 3] = [Code::ProgramNotFound, Code::NotExecutable, Code::UnknownUser];

static STEPS: Counter =
    Counter::new("coppice_steps_total", "Commands in sandboxes with a step cache, by whether they ran");

pub fn first_state(options: &Options, start: &str, cold_boot: bool) -> Option<String> {
    (!options.step_cache.is_empty()).then(|| format!("{start}{}", if cold_boot { " booted" } else { "" }))
}

fn state_of(row: &SandboxRow) -> Option<&str> {
    row.spec.step_state.as_deref().filter(|state| !state.starts_with(RUNNING) && row.is(State::Running))
}

fn is_repeatable(conduct: &Conduct) -> bool {
    !(conduct.has_acted || conduct.was_failed || conduct.was_interrupted)
}

/// For the calls that are a step.
fn target_of(row: &SandboxRow) -> Target {
    let mut target = Target::as_it_is(row);
    target.follows_steps = false;
    target
}

impl Service {
    /// Moves the VM to the step that its sandbox is at. The caller holds the sandbox's lock.
    pub(in crate::service) async fn reach_step(self: &Arc<Self>, row: SandboxRow) -> Result<SandboxRow> {
        let Some(due) = row.step_due.clone().filter(|_| row.is(State::Running)) else { return Ok(row) };
        let to = Some(SnapshotKey { scope: row.spec.team.clone(), id: due.clone() });
        self.restart(&row.spec.id, &Restart { to, cold_boot: false }).await?;
        self.catalog.reached_step(&row.spec.id, &due).await?;
        self.row(&row.spec.id).await
    }

    pub(in crate::service) async fn catch_up_with_steps(
        self: &Arc<Self>,
        row: SandboxRow,
    ) -> Result<SandboxRow> {
        if row.step_due.is_none() {
            return Ok(row);
        }
        let (service, id) = (self.clone(), row.spec.id);
        let reach = async move {
            let _alone = service.lock(id.clone()).await?;
            service.reach_step(service.row(&id).await?).await
        };
        self.change(Box::pin(reach)).await
    }
}

impl Caller {
    /// A sandbox that the caller may act in, and whose VM is where its steps have taken it.
    pub(in crate::service) async fn entered_sandbox(&self, id_or_name: &str) -> Result<SandboxRow> {
        self.service.catch_up_with_steps(self.started_sandbox(id_or_name).await?).await
    }

    /// What decides the sandbox's requests, apart from its history. Nobody is to get a result that they could not have fetched.
    async fn reach_of(&self, row: &SandboxRow) -> Result<String> {
        let Holder { grant, branch, .. } = row.clone().into();
        let has_expired = grant.expires_at().is_some_and(|end| end <= SystemTime::now());
        let grant =
            api::Grant { goal: None, expires: None, ..crate::service::json::from_json(&to_json(&grant)) };
        Ok(to_json(&(grant, has_expired, self.service.current_policy(&self.team).await?.version, branch)))
    }

    fn digest_of(&self, row: &SandboxRow, state: &str, reach: &str, run: &Run, read_only: bool) -> String {
        let (it, options) = (&row.spec.lineage, row.spec.options());
        let reach =
            (reach, Holder::from(row.clone()).standing.history, self.service.view.platform_of(&row.node));
        let machine =
            (state, it.cpus, it.memory_bytes, it.disk_bytes, &it.env, options.pins.map(|it| it.seed));
        let start = Start { id: String::new(), ..run.start.clone() }.encode_to_vec();
        let command = (sha256(&start), run.input.as_deref().map(sha256), read_only);
        sha256(to_json(&(options.step_cache, reach, machine, command)).as_bytes())
    }

    pub(in crate::service) async fn run_as_step(
        &self,
        row: SandboxRow,
        run: &Run,
        read_only: bool,
    ) -> Result<api::ExecResult> {
        let (service, id) = (&self.service, row.spec.id.clone());
        if let Some(state) = state_of(&row) {
            let reach = self.reach_of(&row).await?;
            let digest = self.digest_of(&row, state, &reach, run, read_only);
            let (mut found, mut alone) = (service.catalog.cached_step(&self.team, &digest).await?, None);
            if found.is_none() {
                // The rest of its group wait here for the first.
                alone = Some(service.lock(format!("step {} {digest}", self.team)).await?);
                found = service.catalog.cached_step(&self.team, &digest).await?;
            }
            alone.take_if(|_| found.is_some());
            match found {
                Some(CachedStep { result: Some(result), snapshot, history }) => {
                    if self.take_hit(&row, state, snapshot.as_deref(), &history).await? {
                        STEPS.add(&[("result", "cached")]);
                        self.call.describe(format_args!("from the step cache: {}", run.start.argv.join(" ")));
                        return Ok(api::ExecResult {
                            cached: true,
                            ..service.vault.open_message(&digest, &result)?
                        });
                    }
                }
                Some(_) => {}
                None => {
                    let (row, running) =
                        (service.catch_up_with_steps(row.clone()).await?, Id::random(RUNNING));
                    if service.catalog.advance_step(&id, state, &running, false).await? {
                        STEPS.add(&[("result", "ran")]);
                        let result = self.run(target_of(&row), run).await;
                        if result.as_ref().is_err_and(|fault| NEVER_STARTED.contains(&fault.code)) {
                            service.catalog.advance_step(&id, &running, state, false).await?;
                        }
                        let result = result?;
                        // The command has run, so a failure from here on only leaves it uncached.
                        let kept = self
                            .keep_step(&id, &digest, &reach, &result, &running, read_only.then_some(state))
                            .await;
                        kept.unwrap_or_else(|fault| tracing::warn!("cannot cache a step of {id}: {fault}"));
                        return Ok(result);
                    }
                }
            }
        }
        STEPS.add(&[("result", "ran")]);
        self.run(Target::as_it_is(&self.entered_sandbox(&id).await?), run).await
    }

    /// Returns false if the sandbox cannot be put where the step led.
    async fn take_hit(
        &self,
        row: &SandboxRow,
        state: &str,
        snapshot: Option<&str>,
        history: &str,
    ) -> Result<bool> {
        let (service, id) = (&self.service, &row.spec.id);
        // A daemon may have acted since the last step.
        if row.step_due.is_none() && !is_repeatable(&service.conduct_of(id).await?) {
            return Ok(false);
        }
        if let Some(snapshot) = snapshot
            && service.settle(snapshot).await.is_err()
        {
            return Ok(false);
        }
        // First, so that it never has what the step read without the marks of that.
        service.mark_sandbox(id, row.grant_revision, history).await?;
        service.catalog.advance_step(id, state, snapshot.unwrap_or(state), snapshot.is_some()).await
    }

    /// A read-only step gives the state that it `stays` in.
    async fn keep_step(
        &self,
        id: &str,
        digest: &str,
        reach: &str,
        result: &api::ExecResult,
        running: &str,
        stays: Option<&str>,
    ) -> Result<()> {
        let (service, expires_at) = (&self.service, now() + LIFETIME);
        let (conduct, mut step) = (service.conduct_of(id).await?, CachedStep::default());
        let has_same_reach = self.reach_of(&service.row(id).await?).await? == reach;
        if is_repeatable(&conduct) && has_same_reach && !(result.timed_out || result.out_of_memory) {
            if stays.is_none() {
                self.need_storage().await?;
                let (taker, row) = (service.clone(), service.row(id).await?);
                let take = async move {
                    // It outlasts the row, so that a hit at the last moment still has it.
                    let new = NewSnapshot {
                        origin: Origin::Step,
                        expires_at: Some(expires_at + 60 * crate::SECOND),
                        ..Default::default()
                    };
                    taker
                        .capture(&row, new)
                        .await
                        .map(|key| key.id)
                        .inspect(|id| taker.settle_later(id.clone()))
                };
                step.snapshot = Some(service.change(take).await?);
            }
            let next = step.snapshot.as_deref().or(stays).unwrap_or_default();
            if !service.catalog.advance_step(id, running, next, false).await? {
                return Ok(());
            }
            (step.result, step.history) = (
                Some(service.vault.seal_message(digest, result)?),
                service.row(id).await?.spec.lineage.history,
            );
        }
        let expires_at = if step.result.is_some() { expires_at } else { now() + NOTE_LIFETIME };
        service.catalog.cache_step(&self.team, digest, &step, expires_at).await
    }

    /// Sandboxes that are alike and get the same upload are alike afterwards.
    pub(in crate::service) async fn upload_as_step(
        &self,
        row: &SandboxRow,
        call: Call,
        body: ByteStream,
    ) -> Result<api::Empty> {
        let (catalog, id, running) = (&self.service.catalog, &row.spec.id, Id::random(RUNNING));
        let state = match state_of(row) {
            Some(state) if catalog.advance_step(id, state, &running, false).await? => state,
            _ => return self.command(Target::of(row), call, Some(body)).await,
        };
        let mut hasher = blake3::Hasher::new();
        hasher
            .update(state.as_bytes())
            .update(&Request { call: Some(call.clone()) }.encode_length_delimited_to_vec());
        let hasher = Arc::new(Mutex::new(hasher));
        let fed = hasher.clone();
        self.command(
            target_of(row),
            call,
            Some(body.inspect_ok(move |bytes| _ = fed.lock().update(bytes)).boxed()),
        )
        .await?;
        let next = hasher.lock().finalize().to_string();
        catalog.advance_step(id, &running, &next, false).await.map(|_| api::Empty {})
    }
}
