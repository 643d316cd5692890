//! Finding, changing and deleting sandboxes.

use super::{Caller, Service, check, json::from_json, paging};
use crate::{
    Result, SECOND,
    catalog::{NewSandbox, SandboxRow, Slot},
    rfc3339,
    service::access::Role,
    words,
};
use coppice_proto::{
    Code, Fault, api,
    node::{SandboxId, Shape, SnapshotKey, Spec, Standing, State},
    refusals,
};

pub const DEFAULT_SHAPE: Shape = Shape { cpus: 1, memory_bytes: 512 << 20, disk_bytes: 8 << 30 };

impl From<SandboxRow> for api::Sandbox {
    fn from(row: SandboxRow) -> Self {
        let (public_ports, options) = (row.public_ports(), row.spec.options());
        let activity = row.is(State::Running).then(|| match (row.parked, row.waiting) {
            (1, _) => "parked".into(),
            (_, 1) => "waiting".into(),
            _ => "active".into(),
        });
        // To its user, a sandbox that a drain is moving runs on.
        let state = match (row.committed, row.moving) {
            (0, _) => "starting".into(),
            (_, 1) if row.is(State::Paused) => "running".into(),
            _ => row.state,
        };
        let NewSandbox {
            id,
            name,
            lineage,
            copied_slots,
            labels,
            grant_json,
            ttl,
            on_expiry,
            traffic,
            paused_ttl,
            placement,
            parent,
            branch,
            ..
        } = row.spec;
        let Shape { cpus, memory_bytes, disk_bytes } = lineage.shape();
        let fault = row
            .error_code
            .zip(row.error_message)
            .map(|(code, message)| coppice_proto::guest::Fault { code, message });
        let mount = |(index, Slot { name, path, read_only, .. })| api::Mount {
            volume: name,
            path,
            read_only,
            copy: index < copied_slots,
        };
        api::Sandbox {
            activity,
            turn_snapshots: options.turn_snapshots,
            turns: row.turns as u64,
            step_cache: Some(options.step_cache).filter(|it| !it.is_empty()),
            download_cache: options.download_cache,
            record: options.record,
            reproducible: options
                .pins
                .map(|it| api::Reproducible { seed: it.seed, start_time: Some(rfc3339(it.start_micros)) }),
            history: words(&lineage.history),
            parent,
            branch,
            volumes: (0..).zip(lineage.slots()).map(mount).collect(),
            id,
            name,
            state,
            node: row.node,
            placement: Some(from_json(&placement)),
            error: fault.map(|fault| Fault::from(fault).into()),
            template: lineage.template,
            template_id: lineage.template_id,
            cpus,
            memory_bytes,
            disk_bytes,
            env: from_json(&lineage.env),
            labels: from_json(&labels),
            grant: Some(from_json(&grant_json)),
            generation: row.generation as u64,
            snapshot: row.snapshot,
            ttl_seconds: (ttl / SECOND) as u64,
            on_expiry,
            expires_at: row.expires_at.map(rfc3339),
            created_at: rfc3339(row.created_at),
            public_ports,
            traffic: Some(from_json(&traffic)),
            paused_ttl_seconds: paused_ttl.map(|ttl| (ttl / SECOND) as u64),
            deletes_at: row.deletes_at.map(rfc3339),
            paused_at: row.paused_at.map(rfc3339),
        }
    }
}

impl From<&NewSandbox> for Spec {
    fn from(sandbox: &NewSandbox) -> Spec {
        let NewSandbox { id, team, lineage, copied_slots, grant_json: grant, leased, .. } = sandbox.clone();
        let memory_request_bytes = from_json::<api::Placement>(&sandbox.placement).memory_request_bytes;
        Spec {
            id,
            team,
            grant,
            memory_request_bytes,
            leased: leased == 1,
            options: Some(sandbox.options()),
            standing: Some(Standing {
                history: words(&lineage.history),
                branch: sandbox.branch.clone().unwrap_or_default(),
                awaited: Vec::new(),
            }),
            ..lineage.spec(copied_slots as usize)
        }
    }
}

impl Caller {
    pub(super) async fn sandbox(&self, id_or_name: &str) -> Result<SandboxRow> {
        let found = if check::is_name(id_or_name) {
            self.service.catalog.find_sandbox(&self.team, id_or_name).await?
        } else {
            None
        };
        found
            .inspect(|row| self.call.is_about(&row.spec.id))
            .ok_or_else(|| Code::SandboxNotFound.because(format!("no sandbox {}", check::quoted(id_or_name))))
    }

    /// A sandbox that the caller may act in.
    pub(super) async fn started_sandbox(&self, id_or_name: &str) -> Result<SandboxRow> {
        self.need(Role::Member)?;
        let row = self.committed_sandbox(id_or_name).await?;
        row.spec.check_enterable()?;
        self.need_control(row.spec.name.as_deref(), &row.spec.grant_json).map(|()| row)
    }

    pub(super) async fn committed_sandbox(&self, id_or_name: &str) -> Result<SandboxRow> {
        let row = self.sandbox(id_or_name).await?;
        if row.committed == 1 { Ok(row) } else { Err(refusals::starting(&row.spec.id)) }
    }

    /// For filtering records that outlive their sandbox. A name that no sandbox has can be an agent's.
    pub(super) async fn id_of_any_sandbox(&self, id_or_name: Option<String>) -> Result<Option<String>> {
        match id_or_name {
            Some(name) if !check::is_id(&name) => self.sandbox_or_agent(&name).await.map(Some),
            id => Ok(id),
        }
    }

    pub(super) async fn sandbox_or_agent(&self, id_or_name: &str) -> Result<String> {
        match self.sandbox(id_or_name).await {
            Err(fault) if fault.code == Code::SandboxNotFound => {
                self.agent(id_or_name).await.map(|it| it.id).or(Err(fault))
            }
            found => found.map(|it| it.spec.id),
        }
    }

    pub async fn get_sandbox(self, request: api::SandboxRef) -> Result<api::Sandbox> {
        Ok(self.sandbox(&request.sandbox).await?.into())
    }

    pub async fn list_sandboxes(self, request: api::ListSandboxesRequest) -> Result<api::SandboxList> {
        self.find_sandboxes(request, false, |_| true).await
    }

    pub(crate) async fn find_sandboxes(
        &self,
        request: api::ListSandboxesRequest,
        newest_first: bool,
        is_wanted: impl Fn(&api::Sandbox) -> bool,
    ) -> Result<api::SandboxList> {
        let mut page = paging::page(request.page_size, request.page_token.as_deref())?;
        if newest_first && page.after.1.is_empty() {
            page.after.0 = i64::MAX;
        }
        let read =
            |page| async move { self.service.catalog.list_sandboxes(&self.team, &page, newest_first).await };
        let (rows, next_page_token) = paging::search(
            page,
            read,
            |row| (row.created_at, &row.spec.id),
            |row| is_wanted(&row.clone().into()),
        )
        .await?;
        Ok(api::SandboxList { sandboxes: rows.into_iter().map(Into::into).collect(), next_page_token })
    }

    pub async fn delete_sandbox(self, request: api::SandboxRef) -> Result<api::Empty> {
        self.need(Role::Member)?;
        let (NewSandbox { id, name, .. }, service) =
            (self.sandbox(&request.sandbox).await?.spec, self.service.clone());
        self.need_right_to(name.as_deref())?;
        self.service.change(async move { service.delete(&id).await }).await.map(|()| api::Empty {})
    }

    pub async fn get_log(self, request: api::SandboxRef) -> Result<api::Log> {
        let row = self.committed_sandbox(&request.sandbox).await?;
        let log = async {
            Result::<_>::Ok(self.service.node(&row.node).await?.log(SandboxId { id: row.spec.id }).await?)
        };
        // The log is on the node, and does not outlast that.
        match log.await {
            Ok(log) => Ok(api::Log { text: String::from_utf8_lossy(&log.get_ref().text).into() }),
            Err(fault) if matches!(fault.code, Code::SandboxNotFound | Code::NodeLost) => {
                Ok(api::Log::default())
            }
            Err(fault) => Err(fault),
        }
    }
}

impl Service {
    pub(super) async fn row(&self, id: &str) -> Result<SandboxRow> {
        let row = self.catalog.sandbox_of_any_team(id).await?;
        row.ok_or_else(|| refusals::deleted(id))
    }

    /// Its node learns of it when it next reports the sandbox.
    pub(super) async fn delete_row(&self, id: &str) -> Result<()> {
        match self.catalog.delete_sandbox(id).await? {
            Some((node, ..)) => self.catalog.ask_for_all(&node).await,
            None => Ok(()),
        }
    }

    /// The row goes first. If the node cannot be told now, it is when it next reports the sandbox.
    pub(super) async fn delete(&self, id: &str) -> Result<()> {
        let Some((node, is_committed, has_volumes)) = self.catalog.delete_sandbox(id).await? else {
            return Ok(());
        };
        let told = match self.view.down().contains(&node) {
            true => Err(Code::Unavailable.because("it is down")),
            false => self.delete_on(id, &node).await,
        };
        let unsaved = match told {
            Ok(unsaved) => unsaved,
            Err(fault) => {
                tracing::warn!("cannot tell node {node} to delete {id}: {fault}");
                return self.catalog.ask_for_all(&node).await;
            }
        };
        // Its create may not have reached the node yet, so that is left to give up its volumes.
        if is_committed && has_volumes {
            self.catalog.unmount_all(id).await?;
        }
        unsaved.map_or(Ok(()), |why| {
            Err(Code::VolumeNotSaved
                .because(format!("sandbox {id} is removed, but its volumes may lack its last writes: {why}")))
        })
    }

    /// Returns why its volumes may lack its last writes.
    async fn delete_on(&self, id: &str, node: &str) -> Result<Option<String>> {
        match self.node(node).await {
            Ok(mut node) => Ok(node.delete(SandboxId { id: id.into() }).await?.into_inner().unsaved),
            Err(fault) if fault.code == Code::NodeLost => Ok(None),
            Err(fault) => Err(fault),
        }
    }

    /// For a sandbox whose row is gone.
    pub(super) async fn free_volumes(&self, id: &str, node: &str) -> Result<()> {
        self.delete_on(id, node).await?;
        // An agent that has restarted has forgotten the sandbox, while its pager may still be storing them.
        for (scope, id) in self.catalog.volumes_written_by(id).await? {
            let key = &SnapshotKey { scope, id };
            match self.ask(node, |mut node| async move { node.persist(key.clone()).await }).await {
                Err(fault) if fault.code.retryable() => return Err(fault),
                _ => {}
            }
        }
        self.catalog.unmount_all(id).await
    }

    pub(super) async fn undo_create(&self, id: &str) -> Result<()> {
        let row = self.catalog.sandbox_of_any_team(id).await?;
        // Nothing that it wrote to a volume was asked for.
        self.delete(id)
            .await
            .or_else(|fault| if fault.code == Code::VolumeNotSaved { Ok(()) } else { Err(fault) })?;
        self.catalog.disown_mounts(id).await?;
        match row {
            Some(row) if !row.spec.lineage.slots().is_empty() => self.free_volumes(id, &row.node).await,
            _ => Ok(()),
        }
    }
}
