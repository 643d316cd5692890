//! One rollout: its command, its files, and starting it again when the platform has failed it.

use super::{
    dispatch::{Job, RETRY, must_wait},
    is_platforms,
    tasks::{command_of, parcel_of},
};
use crate::{
    Result,
    catalog::RolloutRow,
    service::{
        Caller,
        exec::Printed,
        govern::Holder,
        guest::{Target, unexpected},
    },
};
use coppice_proto::{
    Code, api,
    guest::{self, reply::Kind, request::Call},
    node::State,
};
use futures_util::TryStreamExt;
use std::{path::Path, sync::Arc, time::Duration};
use tokio::time::sleep;

/// The guest knows the command by this, so starting it again joins it.
const PROCESS: &str = "ptask";
const MAX_OUTPUT: usize = 1 << 20;
/// For all the files of one rollout.
const MAX_COLLECTED: u64 = 1 << 30;
const REATTACH: Duration = Duration::from_millis(250);

/// What has been read of the command.
#[derive(Default)]
struct Progress {
    has_started: bool,
    offset: u64,
    printed: Printed,
    exit: Option<guest::Exit>,
}

impl Job {
    pub(super) async fn see_through(self: &Arc<Self>, mut rollout: RolloutRow) -> Result<()> {
        let mut outcome = self.attempt(&rollout).await;
        while let Err(fault) = &outcome
            && (is_platforms(fault) && rollout.attempts < self.max_attempts())
        {
            self.service.check_open()?;
            if self
                .service
                .catalog
                .rollout(&self.task.id, rollout.number)
                .await?
                .is_none_or(|it| it.position.is_some())
            {
                return Ok(());
            }
            tracing::info!("rollout {} of task {} starts again: {fault}", rollout.number, self.task.id);
            match self.start(vec![rollout.clone()]).await.map(|mut started| started.pop()) {
                Ok(Some(started)) => (outcome, rollout) = (self.attempt(&started).await, started),
                Ok(None) => return Ok(()),
                Err(fault) if must_wait(&fault) || is_platforms(&fault) => {
                    rollout.attempts += i64::from(!must_wait(&fault));
                    sleep(RETRY).await
                }
                Err(_) => break,
            }
        }
        let result = outcome.unwrap_or_else(|fault| api::Rollout {
            state: if is_platforms(&fault) { "lost" } else { "failed" }.into(),
            cause: Some(fault.into()),
            ..Default::default()
        });
        self.service.check_open()?;
        let counts = [result.result.as_ref().is_some_and(|it| it.exit_code == 0), result.state == "lost"];
        let sealed = self.service.vault.seal_message(&self.task.id, &result)?;
        self.service
            .insist(|| self.service.catalog.end_rollout(&self.task.id, rollout.number, &sealed, counts))
            .await
    }

    /// It waits out whatever leaves the sandbox in place, such as a restart of its node agent.
    async fn attempt(&self, rollout: &RolloutRow) -> Result<api::Rollout> {
        let (sandbox, mut progress) = (rollout.sandbox.as_deref().unwrap_or_default(), Progress::default());
        loop {
            match self.go_on(sandbox, rollout.number, &mut progress).await {
                Err(fault) if must_wait(&fault) || fault.code == Code::SandboxPaused => {
                    self.service.check_open()?;
                    sleep(REATTACH).await
                }
                ended => return ended,
            }
        }
    }

    async fn go_on(&self, sandbox: &str, number: i64, progress: &mut Progress) -> Result<api::Rollout> {
        let (service, caller) = (&self.service, self.caller().await?);
        let row = service.row(sandbox).await?;
        if row.committed == 0 {
            return Err(Code::SandboxLost.because("its start was cut short"));
        }
        // A single machine pauses its sandboxes when it stops.
        if row.is(State::Paused) && row.moving == 0 {
            let resumed =
                caller.clone().resume(api::ResumeRequest { sandbox: sandbox.into(), cold_boot: false }).await;
            resumed.map_err(|fault| {
                if must_wait(&fault) {
                    fault
                } else {
                    Code::SandboxLost.because(format!("it could not be resumed: {fault}"))
                }
            })?;
        }
        let target = Target::of(&row).in_generation(1);
        if !progress.has_started {
            let mut start = guest::Start {
                id: PROCESS.into(),
                ..caller.start_in(&row.spec, command_of(&self.request)).await?
            };
            start.env.extend([
                ("COPPICE_TASK".into(), self.task.id.clone()),
                ("COPPICE_ROLLOUT".into(), number.to_string()),
            ]);
            caller.call_guest(target.clone(), Call::Start(start), None).await?.try_next().await?;
            progress.has_started = true;
        }
        let exit = progress.follow(&caller, &target).await?;
        if exit.code != 0
            && !Holder::from(row).grant.allows_nothing()
            && let conduct = service.conduct_of(sandbox).await?
            && (conduct.was_failed || (conduct.was_interrupted && exit.met_reset))
        {
            return Err(Code::NodeLost.because(format!(
                "it exited with {} after the platform had cut its connections",
                exit.code
            )));
        }
        let (mut files, mut room) = (Vec::new(), MAX_COLLECTED);
        for path in &self.request.collect {
            let kept = match self.collect(&caller, &target, path, false, room).await {
                Err(fault) if fault.code == Code::IsADirectory => {
                    self.collect(&caller, &target, path, true, room).await
                }
                kept => kept,
            };
            let kept = kept.or_else(|fault| match is_platforms(&fault) {
                true => Err(fault),
                false => {
                    Ok(api::Collected { path: path.clone(), error: Some(fault.into()), ..Default::default() })
                }
            })?;
            room -= kept.size_bytes;
            files.push(kept);
        }
        let [seconds, cpu_seconds] = [exit.micros, exit.cpu_micros].map(|micros| micros as f64 / 1e6);
        Ok(api::Rollout {
            state: "exited".into(),
            result: Some(std::mem::take(&mut progress.printed).into_result(exit, false)),
            resources: Some(api::Resources {
                seconds,
                cpu_seconds,
                peak_memory_bytes: exit.peak_memory_bytes,
            }),
            files,
            ..Default::default()
        })
    }

    async fn collect(
        &self,
        caller: &Caller,
        target: &Target,
        path: &str,
        is_archive: bool,
        room: u64,
    ) -> Result<api::Collected> {
        caller.need_storage().await?;
        let file = guest::Target {
            path: Path::new(self.request.workdir.as_deref().unwrap_or_default())
                .join(path)
                .display()
                .to_string(),
            user: self.request.user.clone().unwrap_or_default(),
            mode: None,
        };
        let call = if is_archive { Call::ReadArchive(file) } else { Call::ReadFile(file) };
        let parcels = self.service.open_store().await?.parcels();
        let mut packer =
            parcels.place(&self.task.team, &self.task.id, &parcel_of(&target.sandbox, path)).pack();
        let mut replies = caller.call_guest(target.clone(), call, None).await?;
        while let Some(reply) = replies.try_next().await? {
            let Kind::Data(bytes) = reply else { return Err(unexpected()) };
            if packer.length() + bytes.len() as u64 > room {
                return Err(Code::TooLarge.because("a rollout's files can take 1 GiB in all"));
            }
            packer.add(&bytes).await?;
        }
        let size_bytes = packer.length();
        packer.finish(Default::default()).await?;
        Ok(api::Collected { path: path.into(), size_bytes, is_archive, error: None })
    }
}

impl Progress {
    async fn follow(&mut self, caller: &Caller, target: &Target) -> Result<guest::Exit> {
        if let Some(exit) = self.exit {
            return Ok(exit);
        }
        let read = Call::Read(guest::Read { id: PROCESS.into(), offset: self.offset, from_end: false });
        let mut replies = caller.call_guest(target.clone(), read, None).await?;
        loop {
            match replies.try_next().await?.ok_or_else(unexpected)? {
                Kind::Process(_) => {}
                Kind::Output(output) => {
                    self.printed.add(&output, MAX_OUTPUT);
                    self.offset += output.data.len() as u64;
                }
                Kind::Gap(gap) if self.printed.truncated => self.offset = gap.to,
                Kind::Gap(_) => {
                    return Err(
                        Code::NodeLost.because("some of its output was lost while the platform was away")
                    );
                }
                Kind::Exit(exit) => return Ok(*self.exit.insert(exit)),
                _ => return Err(unexpected()),
            }
        }
    }
}
