//! Committing a speculative branch.

use crate::{
    Result, Service,
    service::{Caller, replica::Lock},
};
use coppice_proto::{Code, api};
use futures_util::future::join_all;
use std::{sync::Arc, time::Duration};
use tokio::time::{sleep, timeout};

/// For the held effects, before the branch's own gate lets new ones pass.
const EFFECTS_WAIT: Duration = Duration::from_secs(20);
const POLL: Duration = Duration::from_millis(50);

impl Caller {
    pub async fn commit(self, request: api::SandboxRef) -> Result<api::CommitResult> {
        let sandbox = self.started_sandbox(&request.sandbox).await?.spec;
        let Some(branched_from) = sandbox.branched_from else {
            return Err(Code::NotSpeculative.because(format!(
                "sandbox {} is no speculative branch; `fork --speculative` makes those",
                sandbox.id
            )));
        };
        self.service.change(self.service.clone().commit(sandbox.id, branched_from)).await
    }
}

impl Service {
    /// A commit must see every sibling.
    pub(in crate::service) async fn lock_branches(self: &Arc<Self>, parent: &str) -> Result<Lock> {
        self.lock(format!("branches of {parent}")).await
    }

    async fn commit(self: Arc<Self>, id: String, branched_from: String) -> Result<api::CommitResult> {
        let alone = self.lock_branches(&branched_from).await?;
        let released = self.catalog.open_calls_of(&id).await?;
        let mut abandoned = match self.holder(&id).await?.branch.as_deref() {
            Some("speculative") => self.catalog.commit_branch(&id, &branched_from).await?,
            Some("committed") => Vec::new(),
            _ => {
                return Err(
                    Code::BranchAbandoned.because(format!("a sibling of sandbox {id} has been committed"))
                );
            }
        };
        drop(alone);
        abandoned.retain(|other| *other != id);
        self.tend_held().await?;
        let effects = async {
            let is_under_way = |state: &str| matches!(state, "held" | "released" | "running");
            while self
                .catalog
                .open_calls_of(&id)
                .await
                .is_ok_and(|calls| calls.iter().any(|it| is_under_way(&it.state)))
            {
                sleep(POLL).await;
            }
        };
        // A branch that is not told still cannot act.
        let tell = async |id: &String| self.tell_node(&self.holder(id).await?).await;
        let _ = tokio::join!(timeout(EFFECTS_WAIT, effects), join_all(abandoned.iter().map(tell)));
        tell(&id).await?;
        let mut calls = Vec::new();
        for call in released {
            calls.extend(self.catalog.held(&call.id).await?.map(api::Approval::from));
        }
        Ok(api::CommitResult { sandbox: Some(self.row(&id).await?.into()), released: calls, abandoned })
    }
}
