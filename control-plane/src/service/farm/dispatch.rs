//! Serving the queue of tasks. A team's tasks start in order, and the one replica that claims a task sees it to its end.
//! All that it knows is in rows, so another can take over at any point.

use super::is_platforms;
use crate::{
    Result, SECOND, Service,
    catalog::{RolloutRow, TaskRow},
    now,
    service::{
        Caller,
        access::check_current,
        fleet::{Need, need_of},
        json::to_json,
    },
};
use coppice_proto::{Code, Fault, Id, api};
use futures_util::future::join_all;
use std::{sync::Arc, time::Duration};
use tokio::time::sleep;

const DEFAULT_ATTEMPTS: u32 = 5;
const TICK: Duration = Duration::from_millis(100);
pub(super) const RETRY: Duration = Duration::from_secs(1);
/// After this long a group that has no room says so, and gives way to any that is now ahead of it.
const WAIT_SECONDS: u64 = 10;
/// The sandboxes outlast the deadline by this much, should nothing else remove them.
const MARGIN_SECONDS: u64 = 600;

pub(super) struct Job {
    pub service: Arc<Service>,
    pub task: TaskRow,
    pub request: api::CreateTaskRequest,
}

/// Whether a start has only to wait. It then uses up no attempt.
pub(super) fn must_wait(fault: &Fault) -> bool {
    matches!(fault.code, Code::NoRoom | Code::QuotaExceeded | Code::Unavailable)
        || fault.code.http_status() == 429
}

impl Service {
    pub(in crate::service) async fn tend_tasks(self: Arc<Self>) -> Result<()> {
        while self.check_open().is_ok() && self.catalog.has_open_tasks().await? {
            for (id, state, needed) in self.catalog.hopeless_tasks().await? {
                let problem = needed.map(|it| {
                    Code::TaskFailed.because(format!("it needed task {it}, which did not succeed"))
                });
                self.catalog
                    .end_task(&id, &state, problem.map(|it| to_json(&api::Error::from(it))).as_deref())
                    .await?;
            }
            for (task, sandbox) in self.catalog.spent_sandboxes().await? {
                let service = self.clone();
                self.changing_chore(format!("remove sandbox {sandbox}"), async move {
                    service.delete(&sandbox).await?;
                    service.catalog.cleared_sandbox(&task, &sandbox).await
                });
            }
            for id in self.catalog.claim_tasks().await? {
                self.chore(format!("run task {id}"), self.clone().run_task(id));
            }
            sleep(TICK).await;
        }
        Ok(())
    }

    async fn run_task(self: Arc<Self>, id: String) -> Result<()> {
        let Some(task) = self.catalog.task(&id).await?.filter(|it| it.ended_at.is_none()) else {
            return Ok(());
        };
        let mut rollouts = self.catalog.rollouts(&id, None, task.size).await?;
        let job = Arc::new(Job {
            request: self.vault.open_message(&id, &task.request)?,
            service: self.clone(),
            task,
        });
        if job.task.state == "queued" {
            rollouts = match job.start(rollouts).await {
                Ok(started) => started,
                Err(fault) => return job.cannot_start(fault).await,
            };
        }
        join_all(rollouts.into_iter().map(|rollout| job.see_through(rollout))).await.into_iter().collect()
    }
}

impl Job {
    /// Read each time, so that nothing starts under a key that has ended.
    pub async fn caller(&self) -> Result<Caller> {
        let key = self.service.catalog.key(&self.task.made_by).await?;
        let key = key.ok_or_else(|| Code::Unauthenticated.because("the task's key is gone"))?;
        check_current(&key).and_then(|()| self.service.caller_of(key))
    }

    pub fn max_attempts(&self) -> i64 {
        self.request.max_attempts.unwrap_or(DEFAULT_ATTEMPTS).into()
    }

    async fn cannot_start(&self, fault: Fault) -> Result<()> {
        let (catalog, problem) = (&self.service.catalog, to_json(&api::Error::from(fault.clone())));
        let failed_starts = self.task.failed_starts + i64::from(!must_wait(&fault));
        if must_wait(&fault) || (is_platforms(&fault) && failed_starts < self.max_attempts()) {
            sleep(RETRY).await;
            return catalog.release_task(&self.task.id, &problem, failed_starts).await;
        }
        catalog
            .end_task(&self.task.id, if is_platforms(&fault) { "lost" } else { "failed" }, Some(&problem))
            .await
    }

    /// Gives all of them new sandboxes, or none. It returns no rollout if the task is no longer this replica's to run.
    pub async fn start(self: &Arc<Self>, mut rollouts: Vec<RolloutRow>) -> Result<Vec<RolloutRow>> {
        let (service, task, mut request) =
            (&self.service, &self.task, self.request.sandbox.clone().unwrap_or_default());
        let placement = request.placement.get_or_insert_default();
        (placement.priority, placement.wait_seconds) = (self.request.priority, Some(WAIT_SECONDS));
        request.ttl_seconds = Some(((task.deadline - now()) / SECOND).max(0) as u64 + MARGIN_SECONDS);
        request.on_expiry = Some("delete".into());
        request.labels.entry("task".into()).or_insert_with(|| task.id.clone());
        let caller = self.caller().await?;
        let plan = caller.plan_sandbox(request).await?;
        service.view.check_capacity(Need { count: rollouts.len(), ..need_of(&plan.new, None, false).0 })?;
        let mut sandboxes = Vec::new();
        for rollout in &mut rollouts {
            sandboxes.push((rollout.number, Id::random("sb").to_string()));
            if let Some(old) = rollout.sandbox.replace(sandboxes[sandboxes.len() - 1].1.clone()) {
                service.delete(&old).await?;
            }
            rollout.attempts += 1;
        }
        let job = self.clone();
        let start = async move {
            let (catalog, ids) =
                (&job.service.catalog, Vec::from_iter(sandboxes.iter().map(|it| it.1.clone())));
            if catalog.assign_rollouts(&job.task.id, &sandboxes, false).await? {
                caller.start_planned(&plan, &ids).await?;
                if catalog.assign_rollouts(&job.task.id, &sandboxes, true).await? {
                    return Ok(rollouts);
                }
                for id in ids {
                    job.service.delete(&id).await?;
                }
            }
            Ok(Vec::new())
        };
        service.change(start).await
    }
}
