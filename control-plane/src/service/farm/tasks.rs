//! Tasks, as their users submit and read them.

use crate::{
    Result, SECOND,
    catalog::{RolloutRow, TaskRow},
    now, rfc3339,
    service::{
        ByteStream, Caller,
        access::Role,
        check,
        fleet::{Need, need_of},
        json::from_json,
        paging,
    },
};
use coppice_gate::audit::cut;
use coppice_proto::{Code, Id, api};
use futures_util::{StreamExt, TryStreamExt, stream, stream::BoxStream};
use std::time::Duration;

const MAX_COUNT: u32 = 64;
const MAX_QUEUED: i64 = 10_000;
const POLL: Duration = Duration::from_millis(200);
/// Each can hold 2 MiB of output.
const RESULTS_AT_ONCE: i64 = 8;

impl From<TaskRow> for api::Task {
    fn from(row: TaskRow) -> Self {
        api::Task {
            id: row.id,
            state: row.state,
            command: row.command,
            count: row.size as u32,
            ended: row.ended as u32,
            succeeded: row.succeeded as u32,
            priority: row.priority as i32,
            created_at: rfc3339(row.created_at),
            deadline: rfc3339(row.deadline),
            started_at: row.started_at.map(rfc3339),
            ended_at: row.ended_at.map(rfc3339),
            problem: row.problem.as_deref().map(from_json),
        }
    }
}

pub(super) fn command_of(request: &api::CreateTaskRequest) -> api::StartProcessRequest {
    let api::CreateTaskRequest { argv, env, user, workdir, timeout_ms, .. } = request.clone();
    api::StartProcessRequest {
        argv,
        env,
        user,
        workdir,
        timeout_ms,
        await_reader: true,
        ..Default::default()
    }
}

/// The name of a collected file's parcel.
pub(super) fn parcel_of(sandbox: &str, path: &str) -> String {
    format!("{sandbox} {path}")
}

fn check_sandbox(it: &api::CreateSandboxRequest) -> Result<()> {
    let placement = it.placement.clone().unwrap_or_default();
    let refused = [
        (it.name.is_some(), "have a name"),
        (it.step_cache.is_some(), "have a step cache, as their command is no step"),
        (
            it.ttl_seconds.or(it.paused_ttl_seconds).is_some() || it.on_expiry.is_some(),
            "have a TTL, as the task has a deadline",
        ),
        (placement.restore, "be restored, as a lost rollout starts again"),
        (
            placement.priority != 0 || placement.wait_seconds.is_some(),
            "have a wait, as the task is queued, or a priority but the task's",
        ),
        (
            it.volumes.iter().any(|mount| !mount.read_only),
            "write to a volume; mount it read-only, and collect their files",
        ),
    ];
    refused
        .iter()
        .find(|it| it.0)
        .map_or(Ok(()), |it| Err(check::invalid(format!("a task's sandboxes cannot {}", it.1))))
}

impl Caller {
    pub async fn create_task(self, request: api::CreateTaskRequest) -> Result<api::Task> {
        self.need(Role::Member)?;
        self.once(request, Caller::submit).await
    }

    /// All that can be checked now is, so that no task waits its turn only to be refused.
    async fn submit(self, request: api::CreateTaskRequest) -> Result<api::Task> {
        let size = check::within("count", request.count.unwrap_or(1), 1..=MAX_COUNT)?;
        let span =
            check::within("deadline_seconds", request.deadline_seconds.unwrap_or(86_400), 1..=30 * 86_400)?;
        check::within("priority", request.priority, -1000..=1000)?;
        check::within("max_attempts", request.max_attempts.unwrap_or(1), 1..=100)?;
        check::within("the number of tasks in `after`", request.after.len(), 0..=64)?;
        check::within("the number of paths in `collect`", request.collect.len(), 0..=32)?;
        request.collect.iter().try_for_each(|path| check::path("a path to collect", path))?;
        for earlier in &request.after {
            self.task(earlier).await?;
        }
        let sandbox = request.sandbox.clone().unwrap_or_default();
        check_sandbox(&sandbox)?;
        let new = self.plan_sandbox(sandbox).await?.new;
        self.start_in(&new, command_of(&request)).await?;
        self.service.view.check_capacity(Need { count: size as usize, ..need_of(&new, None, false).0 })?;
        let team = self.team_named(None).await?;
        let quotas = [
            (team.max_sandboxes, 1),
            (team.max_cpus, new.lineage.cpus),
            (team.max_memory_bytes, new.lineage.memory_bytes),
        ];
        if quotas.iter().any(|(most, each)| most.is_some_and(|most| each * i64::from(size) > most)) {
            return Err(Code::QuotaExceeded
                .because(format!("{size} such sandboxes at once are more than the team's whole quota")));
        }
        let id = Id::random("tk").to_string();
        self.call.is_about(&id);
        let row = TaskRow {
            team: self.team.clone(),
            created_at: now(),
            made_by: self.access.key.id.clone(),
            state: "queued".into(),
            priority: request.priority.into(),
            deadline: now() + span as i64 * SECOND,
            command: cut(&request.argv.join(" ")),
            request: self.service.vault.seal_message(&id, &request)?,
            size: size.into(),
            id,
            ..TaskRow::default()
        };
        self.service.catalog.insert_task(&row, &request.after, MAX_QUEUED).await.map(|()| row.into())
    }

    async fn task(&self, id: &str) -> Result<TaskRow> {
        let found = if check::is_name(id) { self.service.catalog.task(id).await? } else { None };
        found
            .filter(|row| row.team == self.team)
            .ok_or_else(|| Code::TaskNotFound.because(format!("no task {}", check::quoted(id))))
    }

    /// Its results hold what its sandboxes have read.
    async fn readable_task(&self, id: &str) -> Result<TaskRow> {
        self.need(Role::Member)?;
        let row = self.task(id).await?;
        if self.access.ceiling.is_some() && row.made_by != self.access.key.id {
            return Err(
                Code::PermissionDenied.because("a key with a ceiling can read or cancel only its own tasks")
            );
        }
        Ok(row)
    }

    pub async fn get_task(self, request: api::TaskRef) -> Result<api::Task> {
        self.task(&request.task).await.map(Into::into)
    }

    pub async fn list_tasks(self, request: api::ListTasksRequest) -> Result<api::TaskList> {
        let page = paging::page(request.page_size, request.page_token.as_deref())?;
        let mut rows = self.service.catalog.list_tasks(&self.team, &page).await?;
        let next_page_token = paging::next_token(&mut rows, &page, |row| (row.created_at, &row.id));
        Ok(api::TaskList { tasks: rows.into_iter().map(Into::into).collect(), next_page_token })
    }

    pub async fn cancel_task(self, request: api::TaskRef) -> Result<api::Task> {
        self.service
            .catalog
            .end_task(&self.readable_task(&request.task).await?.id, "cancelled", None)
            .await?;
        self.get_task(request).await
    }

    fn open_result(&self, task: &TaskRow, row: RolloutRow) -> Result<api::Rollout> {
        let result = match &row.result {
            Some(sealed) => self.service.vault.open_message(&task.id, sealed)?,
            None => api::Rollout {
                state: task.state.clone(),
                cause: task.problem.as_deref().map(from_json),
                ..Default::default()
            },
        };
        Ok(api::Rollout {
            next_offset: row.position.unwrap_or_default() as u64,
            index: row.number as u32,
            attempts: row.attempts as u32,
            sandbox: row.sandbox.filter(|_| row.attempts > 0),
            task: (row.position == Some(task.size)).then(|| task.clone().into()),
            ..result
        })
    }

    pub async fn read_results(
        self,
        request: api::ReadResultsRequest,
    ) -> Result<BoxStream<'static, Result<api::Rollout>>> {
        let TaskRow { id, size, .. } = self.readable_task(&request.task).await?;
        let offset = check::within("offset", request.offset, 0..=size as u64)? as i64;
        let batches = stream::try_unfold((self, id, offset), move |(caller, id, offset)| async move {
            if offset == size {
                return Result::<_>::Ok(None);
            }
            loop {
                let rows = caller.service.catalog.rollouts(&id, Some(offset + 1), RESULTS_AT_ONCE).await?;
                // Read second, so that it has ended if the last of those has.
                let (task, next) = (caller.task(&id).await?, offset + rows.len() as i64);
                if next > offset {
                    let results = Vec::from_iter(rows.into_iter().map(|row| caller.open_result(&task, row)));
                    return Ok(Some((stream::iter(results), (caller, id, next))));
                }
                caller.service.check_open()?;
                tokio::time::sleep(POLL).await;
            }
        });
        Ok(batches.try_flatten().boxed())
    }

    pub async fn read_collected(self, request: api::CollectedRef) -> Result<ByteStream> {
        let (task, path) = (self.readable_task(&request.task).await?, &request.path);
        let missing = || {
            Code::FileNotFound.because(format!(
                "rollout {} has collected no {}",
                request.index,
                check::quoted(path)
            ))
        };
        let rollout = self.service.catalog.rollout(&task.id, request.index.into()).await?;
        let sandbox =
            rollout.filter(|it| it.result.is_some()).and_then(|it| it.sandbox).ok_or_else(missing)?;
        let place = self.service.reachable_store().await?.parcels().place(
            &self.team,
            &task.id,
            &parcel_of(&sandbox, path),
        );
        Ok(place.get().await?.ok_or_else(missing)?.body.err_into().boxed())
    }
}
