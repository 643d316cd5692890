//! Snapshots, and what is built on them: pause, fork and rewind.

use super::{
    Caller, check, farm,
    fleet::{Restart, encode},
    json::to_json,
    paging,
};
use crate::{
    Result,
    catalog::{Lineage, NewSandbox, NewSnapshot, Origin, SandboxRow, SnapshotRow},
    now, rfc3339,
    service::access::Role,
    words,
};
use coppice_proto::{
    Code, Id, api,
    node::{Options, Shape, SnapshotKey, State, create_request::Source},
};

const MAX_FORKS: u32 = 64;

impl From<SnapshotRow> for api::Snapshot {
    fn from(row: SnapshotRow) -> Self {
        let Shape { cpus, memory_bytes, disk_bytes } = row.lineage.shape();
        api::Snapshot {
            id: row.id,
            name: row.name,
            parent: row.parent,
            sandbox: row.sandbox,
            origin: row.origin,
            durable: row.state == "durable",
            stored_bytes: row.stored_bytes as u64,
            history: words(&row.lineage.history),
            template: row.lineage.template,
            cpus,
            memory_bytes,
            disk_bytes,
            created_at: rfc3339(row.created_at),
            disk_only: row.disk_only == 1,
            expires_at: row.expires_at.map(rfc3339),
            turn: row.turn.map(|it| it as u64),
        }
    }
}

impl Caller {
    pub async fn create_snapshot(self, request: api::CreateSnapshotRequest) -> Result<api::Snapshot> {
        self.need(Role::Member)?;
        self.once(request, async |caller, request| {
            caller.service.clone().change(caller.take_snapshot(request)).await
        })
        .await
    }

    async fn take_snapshot(self, request: api::CreateSnapshotRequest) -> Result<api::Snapshot> {
        check::name(request.name.as_deref())?;
        let sandbox = self.entered_sandbox(&request.sandbox).await?;
        self.need_storage().await?;
        let expires_at = request.ttl_seconds.map(check::ttl).transpose()?.map(|ttl| now() + ttl);
        let new = NewSnapshot {
            origin: Origin::Snapshot,
            name: request.name.as_deref(),
            disk_only: request.disk_only,
            expires_at,
        };
        let key = self.service.capture(&sandbox, new).await?;
        if request.no_wait {
            self.service.settle_later(key.id.clone());
        } else {
            self.service.settle(&key.id).await.inspect_err(|_| self.service.settle_later(key.id.clone()))?;
        }
        Ok(self.service.catalog.snapshot(&key.id).await?.into())
    }

    pub async fn pause(self, request: api::PauseRequest) -> Result<api::Sandbox> {
        let (id, service) = (self.started_sandbox(&request.sandbox).await?.spec.id, self.service.clone());
        let pause = async move {
            let (_alone, row) = (service.lock(id.clone()).await?, service.row(&id).await?);
            if row.moving == 1 && !row.is(State::Lost) {
                service.catalog.set_moving(&id, false).await?;
            }
            service.pause(&row, request.disk_only).await?;
            Ok(service.row(&id).await?.into())
        };
        self.service.change(pause).await
    }

    pub async fn fork(self, request: api::ForkRequest) -> Result<api::ForkResult> {
        self.need(Role::Member)?;
        self.once(request, async |caller, request| {
            caller.service.clone().change(caller.make_forks(request)).await
        })
        .await
    }

    async fn make_forks(self, request: api::ForkRequest) -> Result<api::ForkResult> {
        let count = check::within("count", request.count.unwrap_or(1), 1..=MAX_FORKS)?;
        let (ttl, parent) =
            (request.ttl_seconds.map(check::ttl).transpose()?, self.entered_sandbox(&request.sandbox).await?);
        let delegation = self.delegate_from(parent.clone().into(), request.grant).await?;
        self.need_storage().await?;
        let key =
            self.service.capture(&parent, NewSnapshot { origin: Origin::Fork, ..Default::default() }).await?;

        // Read again, since it may have got a label while it waited for the snapshot.
        let history = self.service.row(&parent.spec.id).await.map(|row| row.spec.lineage.history);
        let history = history.inspect_err(|_| self.service.settle_later(key.id.clone()))?;
        let (branch, branched_from) = delegation.branch(request.speculative);
        let options = Options { record: false, ..parent.spec.options() };
        let child = |_| NewSandbox {
            options: encode(&options),
            step_state: farm::first_state(&options, &key.id, false),
            lineage: Lineage { history: history.clone(), ..parent.spec.lineage.clone() },
            parent: Some(parent.spec.id.clone()),
            branch: branch.clone(),
            branched_from: branched_from.clone(),
            id: Id::random("sb").to_string(),
            name: None,
            ttl: ttl.unwrap_or(parent.spec.ttl),
            grant_json: to_json(&delegation.grant),
            copied_slots: parent.spec.lineage.slots().len() as i64,
            ..parent.spec.clone()
        };
        let children: Vec<_> = (0..count).map(child).collect();
        let started = self
            .service
            .start_all(&children, &delegation, Source::Snapshot(key.clone()), false, Some(&parent.node))
            .await;
        // Only now, since a durable snapshot that no sandbox is at can be collected.
        self.service.settle_later(key.id.clone());
        Ok(api::ForkResult { sandboxes: started?.into_iter().map(Into::into).collect(), snapshot: key.id })
    }

    pub async fn rewind(self, request: api::RewindRequest) -> Result<api::RewindResult> {
        let row = self.started_sandbox(&request.sandbox).await?;
        let snapshot = match request.turn {
            None => self.snapshot(&request.snapshot).await?,
            Some(turn) if request.snapshot.is_empty() => self.snapshot_of_turn(&row, turn).await?,
            Some(_) => return Err(check::invalid("give a snapshot or a turn, and not both")),
        };
        let SandboxRow { spec: sandbox, node: last_node, grant_revision, .. } = row;
        if snapshot.lineage.family != sandbox.lineage.family {
            return Err(check::invalid(format!(
                "snapshot {} is not in this sandbox's tree; create a sandbox from it instead",
                snapshot.id
            )));
        }
        let step_state = farm::first_state(&sandbox.options(), &snapshot.id, request.cold_boot);
        let how = Restart {
            to: Some(SnapshotKey { scope: snapshot.team, id: snapshot.id }),
            cold_boot: request.cold_boot,
        };
        let (service, id, options) = (self.service.clone(), sandbox.id.clone(), sandbox.options());
        let rewind = async move {
            let _alone = service.lock(id.clone()).await?;
            let marked = service.mark_sandbox(&id, grant_revision, &snapshot.lineage.history).await?;
            let drop_calls = async || match marked.is_uncommitted() {
                true => service.catalog.drop_calls_since(&id, snapshot.created_at).await,
                false => Ok(()),
            };
            // First too, so that neither a crash nor a commit in between lets them run.
            drop_calls().await?;
            if options.record {
                service.catalog.close_recording(&id).await?;
            }
            if step_state.is_some() {
                service.catalog.leave_steps(&id).await?;
            }
            service.restart(&id, &how).await?;
            if let Some(state) = step_state {
                service.catalog.restart_steps(&id, &state).await?;
            }
            drop_calls().await?;
            service.row(&id).await
        };
        let row = self.service.change(rewind).await?;
        self.service.copy_spools(vec![last_node, row.node.clone()]).await?;
        let effects_not_undone = self.effects_since(&sandbox.id, snapshot.created_at).await?;
        Ok(api::RewindResult { sandbox: Some(row.into()), effects_not_undone })
    }

    pub async fn get_tree(self, request: api::SandboxRef) -> Result<api::Tree> {
        let (family, catalog) =
            (self.sandbox(&request.sandbox).await?.spec.lineage.family, &self.service.catalog);
        Ok(api::Tree {
            sandboxes: catalog.sandboxes_of_family(&family).await?.into_iter().map(Into::into).collect(),
            snapshots: catalog.snapshots_of_family(&family).await?.into_iter().map(Into::into).collect(),
        })
    }

    pub(super) async fn snapshot(&self, id_or_name: &str) -> Result<SnapshotRow> {
        let found = if check::is_name(id_or_name) {
            self.service.catalog.find_snapshot(&self.team, id_or_name).await?
        } else {
            None
        };
        found.inspect(|row| self.call.describe(format_args!("snapshot {}", row.id))).ok_or_else(|| {
            Code::SnapshotNotFound.because(format!("no snapshot {}", check::quoted(id_or_name)))
        })
    }

    pub async fn get_snapshot(self, request: api::SnapshotRef) -> Result<api::Snapshot> {
        Ok(self.snapshot(&request.snapshot).await?.into())
    }

    pub async fn update_snapshot(self, request: api::UpdateSnapshotRequest) -> Result<api::Snapshot> {
        self.need(Role::Member)?;
        check::name(request.name.as_deref())?;
        let expiry =
            |seconds| if seconds == 0 { Ok(None) } else { check::ttl(seconds).map(|ttl| Some(now() + ttl)) };
        let (expires_at, id) =
            (request.ttl_seconds.map(expiry).transpose()?, self.snapshot(&request.snapshot).await?.id);
        self.service.catalog.update_snapshot(&id, request.name.as_deref(), expires_at).await?;
        Ok(self.snapshot(&id).await?.into())
    }

    /// The snapshot that had the name keeps its id.
    pub(crate) async fn move_snapshot_name(&self, id: &str, name: &str) -> Result<api::Snapshot> {
        self.need(Role::Member)?;
        check::name(Some(name))?;
        // All that are asked of one pause are one snapshot.
        if let Some(other) = self.snapshot(id).await?.name.filter(|other| other != name) {
            return Err(
                Code::NameTaken.because(format!("the paused sandbox's snapshot is called {other} already"))
            );
        }
        self.service.catalog.move_snapshot_name(&self.team, id, name).await?;
        Ok(self.snapshot(id).await?.into())
    }

    pub async fn list_snapshots(self, request: api::ListSnapshotsRequest) -> Result<api::SnapshotList> {
        self.find_snapshots(request, |_| true).await
    }

    /// Leaves out those that only a fork or pause made.
    pub(crate) async fn find_kept_snapshots(
        &self,
        request: api::ListSnapshotsRequest,
        is_wanted: impl Fn(&api::Snapshot) -> bool,
    ) -> Result<api::SnapshotList> {
        self.find_snapshots(request, |row| row.kept == 1 && is_wanted(&row.clone().into())).await
    }

    async fn find_snapshots(
        &self,
        request: api::ListSnapshotsRequest,
        is_wanted: impl Fn(&SnapshotRow) -> bool,
    ) -> Result<api::SnapshotList> {
        let page = paging::page(request.page_size, request.page_token.as_deref())?;
        let sandbox = &self.id_of_any_sandbox(request.sandbox).await?;
        let read = |page| async move {
            self.service.catalog.list_snapshots(&self.team, sandbox.as_deref(), &page).await
        };
        let (rows, next_page_token) =
            paging::search(page, read, |row| (row.created_at, &row.id), is_wanted).await?;
        Ok(api::SnapshotList { snapshots: rows.into_iter().map(Into::into).collect(), next_page_token })
    }

    pub async fn delete_snapshot(self, request: api::SnapshotRef) -> Result<api::Empty> {
        self.need(Role::Member)?;
        let id = self.snapshot(&request.snapshot).await?.id;
        if !self.service.catalog.remove_snapshot(&id).await? {
            return Err(Code::SnapshotInUse
                .because(format!("snapshot {id} is a paused sandbox, or the cached step that one is at; resume or remove that first")));
        }
        Ok(api::Empty {})
    }
}
