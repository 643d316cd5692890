//! Doing a recording's steps again, in a sandbox that starts at its snapshot, has no grant, and gets the recorded replies.

use super::{
    is_platforms, pins,
    recordings::{call_of, title},
    taping::Seen,
};
use crate::{
    Result, Service,
    catalog::RecordingRow,
    service::{
        Caller, check,
        fleet::{decode, encode},
        guest::Target,
    },
};
use coppice_proto::{
    Code, api,
    guest::{self, request::Call},
    node::{Options, RecordedStep},
};
use futures_util::{StreamExt, TryStreamExt, stream, stream::BoxStream};
use std::{collections::HashMap, sync::Arc, time::Duration};

/// A step gets this long, and ten times as long as a process took.
const PATIENCE: Duration = Duration::from_secs(60);
const TTL_SECONDS: u64 = 86_400;
/// The failure of a step that was given up on.
const NO_END: &str = "no end";
const ATTEMPTS: u32 = 3;

struct Replay {
    caller: Caller,
    recording: RecordingRow,
    steps: Vec<RecordedStep>,
}

/// Removes the sandbox, also if the caller hangs up.
struct Stage(Arc<Service>, String);

impl Drop for Stage {
    fn drop(&mut self) {
        let (service, id) = (self.0.clone(), self.1.clone());
        self.0.changing_chore(format!("remove sandbox {id}"), async move { service.delete(&id).await });
    }
}

fn outcome(step: &RecordedStep) -> String {
    match step.exit {
        Some(exit) if exit.timed_out => "timed out".into(),
        Some(exit) => format!("exit code {}", exit.code),
        None if step.failure.is_empty() => "done".into(),
        None => step.failure.clone(),
    }
}

/// The kind of the weightiest difference, and what each side had.
fn compare(steps: [&RecordedStep; 2]) -> Option<(&'static str, [String; 2])> {
    let ([was, is], outcomes) = (steps.map(|it| it.exit.unwrap_or_default()), steps.map(outcome));
    let tails = |of: fn(&RecordedStep) -> &[u8]| steps.map(|it| String::from_utf8_lossy(of(it)).into());
    match () {
        () if outcomes[0] != outcomes[1] => Some(("outcome", outcomes)),
        () if was.stdout_digest != is.stdout_digest => Some(("stdout", tails(|it| &it.tail))),
        () if was.stderr_digest != is.stderr_digest => Some(("stderr", tails(|it| &it.stderr_tail))),
        () => (steps[0].digest != steps[1].digest).then(|| ("file", tails(|it| &it.tail))),
    }
}

impl Caller {
    pub async fn replay(
        self,
        request: api::ReplayRequest,
    ) -> Result<BoxStream<'static, Result<api::ReplayRun>>> {
        let recording = self.recording(&request.recording).await?;
        let runs = check::within("runs", request.runs.unwrap_or(1), 1..=1000)?;
        let steps = self.steps_of(&recording.id).await?;
        if steps.is_empty() {
            return Err(check::invalid(
                "nothing has been done in that sandbox, so there is nothing to replay",
            ));
        }
        // The first comes before the stream, so that a refusal is the call's own.
        let replay = Replay { caller: Caller { idempotency_key: None, ..self }, recording, steps };
        let first = replay.stage().await?;
        let all =
            stream::try_unfold((replay, Some(first), 1, 0), move |(replay, stage, run, varied)| async move {
                if run > runs {
                    return Ok(None);
                }
                let result = replay.insist(stage).await?;
                let varied = varied + u32::from(result.variation.is_some());
                let verdict = (run == runs).then(|| if varied == 0 { "stable" } else { "varying" }.into());
                Ok(Some((api::ReplayRun { run, varied, verdict, ..result }, (replay, None, run + 1, varied))))
            });
        Ok(all.boxed())
    }
}

impl Replay {
    async fn stage(&self) -> Result<(Stage, Target)> {
        let (caller, id) = (self.caller.clone(), &self.recording.id);
        let request = api::CreateSandboxRequest {
            snapshot: Some(self.recording.snapshot.clone()),
            labels: [("replay".into(), id.clone())].into(),
            ttl_seconds: Some(TTL_SECONDS),
            on_expiry: Some("delete".into()),
            ..Default::default()
        };
        let mut plan = caller.plan_sandbox(request).await?;
        let pins = decode::<Options>(&self.recording.options).pins.map(|it| pins(it.seed, it.start_micros));
        plan.new.options = encode(&Options { replays: id.clone(), pins, ..Options::default() });
        let start = async move {
            let row = caller.start_one(&plan).await?;
            Ok((Stage(caller.service, plan.new.id), Target::as_it_is(&row)))
        };
        self.caller.service.change(start).await
    }

    /// A run that the platform has spoilt says nothing of the recording, so it does not count.
    async fn insist(&self, mut stage: Option<(Stage, Target)>) -> Result<api::ReplayRun> {
        let mut attempts = 1;
        loop {
            let (_stage, target) = match stage.take() {
                Some(stage) => stage,
                None => self.stage().await?,
            };
            match self.run(target).await {
                Err(fault) if is_platforms(&fault) && attempts < ATTEMPTS => attempts += 1,
                ended => return ended,
            }
        }
    }

    async fn run(&self, target: Target) -> Result<api::ReplayRun> {
        let (mut run, mut number, mut starts) =
            (api::ReplayRun::default(), 0, HashMap::<_, (u32, String)>::new());
        for recorded in &self.steps {
            let (place, call) = match call_of(recorded).cloned() {
                Some(mut call) => {
                    number += 1;
                    let place = (number, title(&call));
                    if let Call::Start(start) = &mut call {
                        (start.follow, start.await_reader) = (false, false);
                        starts.insert(start.id.clone(), place.clone());
                    }
                    (place, call)
                }
                None => match starts.get(&recorded.process) {
                    Some(place) => (
                        place.clone(),
                        Call::Read(guest::Read { id: recorded.process.clone(), ..Default::default() }),
                    ),
                    // It was running before the recording began.
                    None => continue,
                },
            };
            let replayed = self.take(&target, call, recorded).await?;
            let at = |(kind, [recorded, replayed]): (&str, [String; 2])| api::Divergence {
                step: place.0,
                description: place.1.clone(),
                kind: kind.into(),
                recorded,
                replayed,
            };
            let (difference, conduct) = (
                compare([recorded, &replayed]).map(at),
                self.caller.service.conduct_of(&target.sandbox).await?,
            );
            if conduct.was_failed || conduct.was_interrupted {
                return Err(Code::Unavailable
                    .because("the platform interrupted the replay, or could not read the recorded replies"));
            }
            let request = conduct.unrecorded.map(|asked| at(("request", ["no such request".into(), asked])));
            run.divergence = run.divergence.or(request).or(difference.clone());
            run.variation = difference.filter(|it| it.kind == "outcome");
            if run.variation.is_some() {
                break;
            }
        }
        Ok(run)
    }

    async fn take(&self, target: &Target, call: Call, recorded: &RecordedStep) -> Result<RecordedStep> {
        let (caller, mut seen, mut body) = (&self.caller, Seen::of(&call), None);
        if !recorded.body.is_empty() {
            let place = caller.service.reachable_store().await?.parcels().place(
                &caller.team,
                &self.recording.id,
                &recorded.body,
            );
            body = place.get().await?.map(|parcel| parcel.body.err_into().boxed());
        }
        let called = async {
            let mut replies = caller.call_guest(target.clone(), call, body).await?;
            while let Some(reply) = replies.try_next().await? {
                seen.take(&reply);
            }
            Result::<_>::Ok(())
        };
        let patience =
            PATIENCE + Duration::from_micros(recorded.exit.map_or(0, |it| it.micros.saturating_mul(10)));
        let failure = match tokio::time::timeout(patience, called).await {
            Ok(Ok(())) => "",
            Ok(Err(fault)) if is_platforms(&fault) => return Err(fault),
            Ok(Err(fault)) => fault.code.name(),
            Err(_) => NO_END,
        };
        Ok(RecordedStep { failure: failure.into(), ..seen.step() })
    }
}
