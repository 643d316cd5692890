//! The sandboxes and snapshots of one agent. The key may reach the whole team's, and the agent reaches only these.

use crate::{
    client::{Answer, Client},
    output,
};
use coppice_proto::{
    Code, Fault,
    api::{CreateSandboxRequest, CreateSnapshotRequest, ForkRequest, Sandbox, SandboxRef, SnapshotRef},
};
use futures_util::future::join_all;
use parking_lot::Mutex;

/// What the agent made ends after this, even if this process is killed.
const LIFE_SECONDS: u64 = 24 * 3600;

pub struct Holdings {
    client: Client,
    request: CreateSandboxRequest,
    lent: Vec<String>,
    keep: bool,
    /// How many it may have. It is held while anything is made, so that the limit and the clean-up miss nothing.
    most: tokio::sync::Mutex<Option<usize>>,
    sandboxes: Mutex<Vec<String>>,
    snapshots: Mutex<Vec<String>>,
}

fn gone_is_fine<T>(result: Result<T, Fault>) -> Result<Option<T>, Fault> {
    match result {
        Err(fault) if fault.code.http_status() == 404 => Ok(None),
        result => result.map(Some),
    }
}

impl Holdings {
    pub fn new(
        client: Client,
        mut request: CreateSandboxRequest,
        lent: Vec<String>,
        most: usize,
        keep: bool,
    ) -> Self {
        request.ttl_seconds.get_or_insert(LIFE_SECONDS);
        request.on_expiry = request.on_expiry.or((!keep).then(|| "delete".into()));
        let (sandboxes, snapshots) = Default::default();
        Holdings { client, request, lent, keep, most: Some(most).into(), sandboxes, snapshots }
    }

    pub fn client(&self) -> Client {
        self.client.clone()
    }

    pub fn sandbox(&self, id: String) -> Result<String, Fault> {
        if self.lent.contains(&id) || self.sandboxes.lock().contains(&id) {
            return Ok(id);
        }
        Err(Code::SandboxNotFound
            .because(format!("you have no sandbox {id:.80}; list_sandboxes shows yours")))
    }

    pub fn snapshot(&self, id: String) -> Result<String, Fault> {
        if self.snapshots.lock().contains(&id) {
            return Ok(id);
        }
        Err(Code::SnapshotNotFound.because(format!("you have taken no snapshot {id:.80}")))
    }

    async fn room_for(&self, more: usize) -> Result<tokio::sync::MutexGuard<'_, Option<usize>>, Fault> {
        let guard = self.most.lock().await;
        let most = guard.ok_or_else(|| Code::Unavailable.because("the session is over"))?;
        if self.sandboxes.lock().len() + more > most {
            self.list().await?;
        }
        let held = self.sandboxes.lock().len();
        if held + more > most {
            let message = format!("you have {held} sandboxes and may have {most}; delete some first");
            return Err(Code::QuotaExceeded.because(message));
        }
        Ok(guard)
    }

    pub async fn create(&self) -> Result<String, Fault> {
        let _making = self.room_for(1).await?;
        let id = self.client().create_sandbox(self.request.clone()).await.answer()?.id;
        self.sandboxes.lock().push(id.clone());
        Ok(id)
    }

    pub async fn fork(&self, sandbox: String, count: u32) -> Result<Vec<String>, Fault> {
        let (sandbox, ttl_seconds) = (self.sandbox(sandbox)?, self.request.ttl_seconds);
        let _making = self.room_for(count as usize).await?;
        let request = ForkRequest { sandbox, count: Some(count), ttl_seconds, ..Default::default() };
        let forks = self.client().fork(request).await.answer()?.sandboxes;
        let ids: Vec<_> = forks.into_iter().map(|it| it.id).collect();
        self.sandboxes.lock().extend(ids.clone());
        Ok(ids)
    }

    pub async fn take_snapshot(&self, sandbox: String) -> Result<String, Fault> {
        let (sandbox, ttl_seconds) =
            (self.sandbox(sandbox)?, self.request.ttl_seconds.filter(|_| !self.keep));
        let _making = self.room_for(0).await?;
        let request = CreateSnapshotRequest { sandbox, ttl_seconds, ..Default::default() };
        let id = self.client().create_snapshot(request).await.answer()?.id;
        self.snapshots.lock().push(id.clone());
        Ok(id)
    }

    /// Forgets those that have expired or been removed by someone else.
    pub async fn list(&self) -> Result<Vec<Sandbox>, Fault> {
        let ids = [self.lent.clone(), self.sandboxes.lock().clone()].concat();
        let mut found = Vec::new();
        for id in ids {
            match gone_is_fine(self.client().get_sandbox(SandboxRef { sandbox: id.clone() }).await.answer())?
            {
                Some(sandbox) => found.push(sandbox),
                None => self.sandboxes.lock().retain(|it| *it != id),
            }
        }
        Ok(found)
    }

    pub async fn delete(&self, id: String) -> Result<(), Fault> {
        if self.lent.contains(&id) {
            return Err(
                Code::PermissionDenied.because(format!("{id} is lent to you, and is not yours to delete"))
            );
        }
        let sandbox = self.sandbox(id.clone())?;
        gone_is_fine(self.client().delete_sandbox(SandboxRef { sandbox }).await.answer())?;
        self.sandboxes.lock().retain(|it| *it != id);
        Ok(())
    }

    /// Ends the session.
    pub async fn release(&self) {
        *self.most.lock().await = None;
        if self.keep {
            return;
        }
        let (sandboxes, snapshots) = (self.sandboxes.lock().clone(), self.snapshots.lock().clone());
        let forget = async |snapshot| {
            gone_is_fine(self.client().delete_snapshot(SnapshotRef { snapshot }).await.answer()).map(drop)
        };
        // A client kills a server that is slow to end, so all are asked for at once.
        let (sandboxes, snapshots) = tokio::join!(
            join_all(sandboxes.into_iter().map(|id| self.delete(id))),
            join_all(snapshots.into_iter().map(forget))
        );
        for fault in sandboxes.into_iter().chain(snapshots).filter_map(Result::err) {
            output::complain(&fault.into());
        }
    }
}
