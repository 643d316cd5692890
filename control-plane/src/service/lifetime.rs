//! How long a sandbox runs and stays paused, and what resumes it.

use super::{Caller, Service, check, fleet::Restart, json::from_json};
use crate::service::access::Role;
use crate::{Result, SECOND, catalog::SandboxRow, now};
use coppice_proto::{api, node::State};
use std::sync::Arc;

const LEAST_WAKING: i64 = 300 * SECOND;

impl Caller {
    pub async fn update_sandbox(self, request: api::UpdateSandboxRequest) -> Result<api::Sandbox> {
        self.need(Role::Member)?;
        let ttl = request.ttl_seconds.map(check::ttl).transpose()?;
        let on_expiry = request.on_expiry.as_deref().map(check::on_expiry).transpose()?;
        let paused_ttl =
            request.paused_ttl_seconds.filter(|it| *it > 0).map(check::paused_ttl).transpose()?;
        let (sandbox, catalog) = (self.sandbox(&request.sandbox).await?.spec, &self.service.catalog);
        let id = self.need_control(sandbox.name.as_deref(), &sandbox.grant_json).map(|()| sandbox.id)?;
        if request.paused_ttl_seconds.is_some() {
            catalog.set_paused_ttl(&id, paused_ttl).await?;
        }
        catalog.set_expiry(&id, ttl, on_expiry).await?;
        Ok(self.sandbox(&id).await?.into())
    }

    pub async fn resume(self, request: api::ResumeRequest) -> Result<api::Sandbox> {
        let id = self.started_sandbox(&request.sandbox).await?.spec.id;
        self.service.resume(&id, None, request.cold_boot).await?;
        Ok(self.sandbox(&id).await?.into())
    }

    /// Resumes the sandbox if need be, and has it run for at least this long.
    pub(crate) async fn keep_running(
        self,
        request: api::ResumeRequest,
        seconds: u64,
    ) -> Result<api::Sandbox> {
        let id = self.started_sandbox(&request.sandbox).await?.spec.id;
        self.service.resume(&id, Some(check::ttl(seconds.max(1))?), request.cold_boot).await?;
        Ok(self.sandbox(&id).await?.into())
    }
}

impl Service {
    /// With a `span`, it runs for at least that long. The lock keeps an expiry from coming between.
    async fn resume(self: &Arc<Self>, id: &str, span: Option<i64>, cold_boot: bool) -> Result<()> {
        let (service, id) = (self.clone(), id.to_owned());
        let resume = async move {
            let _alone = service.lock(id.clone()).await?;
            if let Some(span) = span {
                service.catalog.keep_for(&id, span).await?;
            }
            service.restart(&id, &Restart { to: None, cold_boot }).await
        };
        self.change(resume).await
    }

    /// Resumes a sandbox for a request from outside, if it is set to.
    pub(super) async fn wake(self: &Arc<Self>, row: &SandboxRow) -> Result<()> {
        let is_pausing =
            row.spec.on_expiry == "pause" && row.expires_at.is_some_and(|end| end <= now() + SECOND);
        let is_paused = row.is(State::Paused) && row.moving == 0;
        if !(is_paused || is_pausing) || !from_json::<api::Traffic>(&row.spec.traffic).resumes {
            return Ok(());
        }
        if is_paused && self.catalog.snapshot(&row.head).await?.disk_only == 1 {
            return Ok(());
        }
        self.resume(&row.spec.id, Some(row.spec.ttl.max(LEAST_WAKING)), false).await
    }

    /// Does nothing if the sandbox has been given more time meanwhile.
    pub(super) async fn end_expired(self: Arc<Self>, id: String) -> Result<()> {
        let Some(_alone) = self.lock_if_free(id.clone()).await? else { return Ok(()) };
        let id = &id;
        let Some(row) = self.catalog.sandbox_of_any_team(id).await? else { return Ok(()) };
        match (row.expires_at.or(row.deletes_at), &*row.spec.on_expiry) {
            (end, _) if end.is_none_or(|end| end > now()) => Ok(()),
            (_, action) if row.moving == 1 && (action != "delete" || row.is(State::Paused)) => Ok(()),
            (_, action) if action == "delete" || row.is(State::Paused) => self.delete(id).await,
            // A guest that will not flush its files must not escape its TTL.
            (_, "pause_disk") if self.pause(&row, true).await.is_ok() => Ok(()),
            _ => self.pause(&row, false).await,
        }
    }
}
