//! Getting a VM for a sandbox on some node: for a new one, or one that is paused or lost.

use super::{
    Need,
    seats::Seat,
    view::{Client, was_untouched},
};
use crate::{
    Result, Service,
    catalog::{NewSandbox, SandboxRow, SnapshotRow},
    now, rfc3339,
    service::{
        govern::{Delegation, Holder},
        json::from_json,
    },
};
use coppice_proto::{
    Code, Fault, api, guest,
    node::{
        CreateRequest, Record, ResumeRequest, RewindRequest, SandboxId, SnapshotKey, Spec, State, Status,
        create_request::Source,
    },
    refusals,
};
use futures_util::future::{join_all, try_join_all};
use std::{
    sync::Arc,
    time::{Duration, Instant},
};

const DEFAULT_WAIT_SECONDS: u64 = 30;
const LOG_WAIT: Duration = Duration::from_secs(1);
/// How many nodes in a row may refuse a sandbox after its wait has run out.
const LATE_REFUSALS: u32 = 3;

#[derive(Default)]
pub struct Restart {
    /// With it, this is a rewind.
    pub to: Option<SnapshotKey>,
    pub cold_boot: bool,
}

/// Also returns when it stops waiting for room.
pub fn need_of(sandbox: &NewSandbox, from: Option<&SnapshotRow>, cold_boot: bool) -> (Need, Instant) {
    let placement: api::Placement = from_json(&sandbox.placement);
    let need = Need {
        team: sandbox.team.clone(),
        count: 1,
        memory_bytes: sandbox.lineage.memory_bytes as u64,
        request_bytes: placement.memory_request_bytes,
        labels: placement.node_labels,
        platform: from.filter(|it| it.disk_only == 0 && !cold_boot).map(|it| it.platform.clone()),
        template: sandbox.lineage.template_id.clone(),
        family: from.map(|it| it.lineage.family.clone()),
        priority: placement.priority,
        since: now(),
        ..Need::default()
    };
    (need, Instant::now() + Duration::from_secs(placement.wait_seconds.unwrap_or(DEFAULT_WAIT_SECONDS)))
}

/// Why a sandbox that has no VM takes no call.
pub fn refusal(row: &SandboxRow) -> Fault {
    let (id, why) = (&row.spec.id, row.error_message.as_deref().unwrap_or_default());
    if row.is(State::Paused) {
        return refusals::paused(id);
    }
    let code = if row.is(State::Failed) { Code::SandboxFailed } else { Code::SandboxLost };
    refusals::stopped(code, id, why)
}

impl Service {
    /// Starts every one of the sandboxes, or leaves none. After a crash, the uncommitted rows are deleted.
    pub(in crate::service) async fn start_all(
        self: &Arc<Self>,
        sandboxes: &[NewSandbox],
        delegation: &Delegation,
        from: Source,
        cold_boot: bool,
        near: Option<&str>,
    ) -> Result<Vec<SandboxRow>> {
        // A template's booted snapshot is the node's to find.
        let (head, snapshot) = match &from {
            Source::Snapshot(key) => (key.clone(), Some(self.catalog.snapshot(&key.id).await?)),
            Source::Template(_) => Default::default(),
        };
        let (need, deadline) = need_of(&sandboxes[0], snapshot.as_ref(), cold_boot);
        let mut need = Need { count: sandboxes.len(), near: near.map(String::from), ..need };
        let seats = self.view.seats_now(&mut need)?;
        let started = async {
            let node = |at: usize| seats.as_ref().map_or("", |seats| &*seats[at].node);
            let rows: Vec<_> = sandboxes.iter().enumerate().map(|(at, new)| (new, node(at))).collect();
            self.enrol(&Vec::from_iter(sandboxes.iter().map(|new| &*new.id)), delegation).await?;
            let alone = match &sandboxes[0].branched_from {
                Some(parent) => Some(self.lock_branches(parent).await?),
                None => None,
            };
            self.catalog.insert_sandboxes(&rows, &head).await?;
            self.confirm(delegation).await?;
            drop(alone);
            let epoch = seats.is_some().then_some(1);
            let seats = match seats {
                Some(seats) => seats,
                None => self.find_seats(need.clone(), deadline).await?,
            };
            let mut creates = Vec::new();
            for (new, seat) in sandboxes.iter().zip(seats) {
                let request = CreateRequest { spec: Some(new.into()), source: Some(from.clone()), cold_boot };
                creates.push(self.create_on(seat, epoch, request, snapshot.as_ref(), (&need, deadline)));
            }
            let committed = self.catalog.commit_sandboxes(&try_join_all(creates).await?).await?;
            let rows = committed.ok_or_else(deleted_early)?;
            // Its grant has changed while its node had yet to hear of it.
            for row in Vec::from_iter(rows.iter().filter(|row| row.grant_revision > 0).cloned()) {
                self.tell_node(&row.into()).await?;
            }
            Result::<_>::Ok(rows)
        };
        let fault = match started.await {
            Ok(rows) => return Ok(rows),
            Err(fault) if fault.code == Code::QuotaExceeded => {
                return Err(self.explain_quota(&need.team).await);
            }
            Err(fault) => fault,
        };
        let mut undoing = Vec::new();
        for id in sandboxes.iter().map(|new| new.id.clone()) {
            undoing.push(self.insist_soon(move |service| {
                let id = id.clone();
                async move { service.undo_create(&id).await }
            }));
        }
        join_all(undoing).await;
        Err(fault)
    }

    /// `epoch` is there if the row names the seat's node already. If that node refuses, it tries others.
    async fn create_on(
        self: &Arc<Self>,
        mut seat: Seat,
        mut epoch: Option<i64>,
        mut request: CreateRequest,
        snapshot: Option<&SnapshotRow>,
        (need, deadline): (&Need, Instant),
    ) -> Result<Status> {
        let mut late = 0;
        loop {
            let spec = request.spec.get_or_insert_default();
            spec.epoch = match epoch.take() {
                Some(epoch) => epoch,
                None => self.catalog.reseat(&spec.id, &seat.node).await?.ok_or_else(deleted_early)?,
            } as u64;
            let (id, epoch) = (spec.id.clone(), spec.epoch);
            self.await_readable(snapshot, &seat.node).await?;
            if let Some(Source::Template(template)) = &request.source {
                self.lend_template(&seat.node, template).await?;
            }
            let fault = match self.node(&seat.node).await?.create(request.clone()).await {
                Ok(started) => {
                    self.view.note_answer(&seat.node, started.get_ref().load);
                    return Ok(Status { id, epoch, ..started.into_inner().status.unwrap_or_default() });
                }
                Err(status) if was_untouched(&status) => Code::NoRoom.because("no node that fits answers"),
                Err(status) => status.into(),
            };
            late += u32::from(Instant::now() > deadline);
            if fault.code != Code::NoRoom || late > LATE_REFUSALS {
                return Err(fault);
            }
            self.view.note_answer(&seat.node, None);
            drop(seat);
            seat = self.find_seats(Need { count: 1, ..need.clone() }, deadline).await?.remove(0);
        }
    }

    /// Until a snapshot is durable, only the node that took it has it.
    pub(in crate::service) async fn await_readable(
        &self,
        snapshot: Option<&SnapshotRow>,
        node: &str,
    ) -> Result<()> {
        match snapshot.filter(|it| it.node != node && it.state != "durable") {
            Some(snapshot) => self.settle(&snapshot.id).await,
            None => Ok(()),
        }
    }

    /// Resumes or rewinds a sandbox whose lock the caller holds. One that has no VM may get it on any node.
    pub(in crate::service) async fn restart(self: &Arc<Self>, id: &str, how: &Restart) -> Result<()> {
        self.restart_at(id, how, None).await
    }

    pub(super) async fn restart_at(
        self: &Arc<Self>,
        id: &str,
        how: &Restart,
        mut seat: Option<Seat>,
    ) -> Result<()> {
        let (mut waits_until, mut late) = (None, 0);
        loop {
            let row = self.row(id).await?;
            if row.holds == 1 && !row.is(State::Running) {
                self.settle_sandbox(&row).await?;
                continue;
            }
            let snapshot = self.catalog.any_snapshot(how.to.as_ref().map_or(&row.head, |to| &to.id)).await?;
            if row.holds == 1 {
                self.await_readable(snapshot.as_ref().filter(|_| how.to.is_some()), &row.node).await?;
                match self.ask_restart(&row, how, row.revision as u64).await {
                    // The node may know of a crash that it has yet to report.
                    Err(fault) if fault.code == Code::Unavailable && late == 0 => {
                        late += 1;
                        self.settle_sandbox(&row).await?;
                        if self.row(id).await?.holds == 1 {
                            return Err(fault);
                        }
                        continue;
                    }
                    done => return done,
                }
            }
            if how.to.is_none() && !row.is(State::Paused) {
                return Err(refusal(&row));
            }
            check_fenced(&row)?;
            let (need, deadline) = need_of(&row.spec, snapshot.as_ref(), how.cold_boot);
            let deadline = *waits_until.get_or_insert(deadline);
            // A template's booted snapshot has no row, and was made where the sandbox began.
            let platform = if snapshot.is_some() { need.platform } else { self.view.platform_of(&row.node) };
            let need = Need { platform, near: Some(row.node.clone()), may_return: row.moving == 1, ..need };
            let seat = match seat.take() {
                Some(seat) => seat,
                None => self.find_seats(need, deadline).await?.remove(0),
            };
            if !row.is(State::Paused) || how.to.is_some() {
                self.await_readable(snapshot.as_ref(), &seat.node).await?;
            }
            let fault = match self.restart_on(&row, how, &seat.node).await {
                Err(fault) if fault.code == Code::QuotaExceeded => {
                    return Err(self.explain_quota(&row.spec.team).await);
                }
                Err(fault) if fault.code == Code::NoRoom => fault,
                done => return done,
            };
            late += u32::from(Instant::now() > deadline);
            if late > LATE_REFUSALS {
                return Err(fault);
            }
            self.view.note_answer(&seat.node, None);
        }
    }

    /// `no_room` means that nothing was started, and another node can be tried.
    async fn restart_on(&self, before: &SandboxRow, how: &Restart, node: &str) -> Result<()> {
        let id = &before.spec.id;
        let log = async {
            Result::<_>::Ok(self.node(&before.node).await?.log(SandboxId { id: id.clone() }).await?)
        };
        let log = if before.node == node { None } else { tokio::time::timeout(LOG_WAIT, log).await.ok() };
        if !self.catalog.claim_start(before, node).await? {
            return Err(Code::NoRoom.because("the sandbox changed meanwhile; try again"));
        }
        let row = self.row(id).await?;
        let log = log.and_then(Result::ok).map(|it| it.into_inner().text).unwrap_or_default();
        let assigned = match self.assign(&row, log).await {
            Ok((_, status)) => status,
            Err(fault) => {
                self.catalog.give_up_start(id, row.epoch).await?;
                return Err(
                    Code::NoRoom.because(format!("node {node} did not take the sandbox: {}", fault.message))
                );
            }
        };
        let started = async {
            // Any later change of grant finds the sandbox on this node.
            let latest = self.row(id).await?;
            if latest.grant_revision > 0 {
                self.tell_node(&latest.into()).await?;
            }
            self.ask_restart(&row, how, assigned.revision).await
        };
        let started = started.await;
        if started.is_err() {
            self.settle_sandbox(&row).await?;
        }
        started
    }

    async fn ask_restart(&self, row: &SandboxRow, how: &Restart, revision: u64) -> Result<()> {
        let ask = |mut node: Client| async move {
            let (sandbox, cold_boot) = (row.spec.id.clone(), how.cold_boot);
            match how.to.clone() {
                None => node.resume(ResumeRequest { sandbox, cold_boot, revision }).await,
                to => node.rewind(RewindRequest { sandbox, to, cold_boot, revision }).await,
            }
        };
        self.mirror(row, self.ask(&row.node, ask).await?).await
    }

    /// Sees that the sandbox's node knows of it. If it did not, a sandbox that was running is lost.
    pub(in crate::service) async fn assign(
        &self,
        row: &SandboxRow,
        log: bytes::Bytes,
    ) -> Result<(Client, Status)> {
        let stored = row
            .error_code
            .clone()
            .zip(row.error_message.clone())
            .map(|(code, message)| guest::Fault { code, message });
        let (state, fault) =
            match [State::Paused, State::Lost, State::Failed].into_iter().find(|it| row.is(*it)) {
                Some(state) => (state, stored),
                None => (
                    State::Lost,
                    Some(Code::VmmDied.because("its node has no record of it, as after a power cut").into()),
                ),
            };
        let status = Status {
            id: row.spec.id.clone(),
            revision: row.revision as u64 + u64::from(!row.is(state)),
            state: state.into(),
            generation: row.generation as u64,
            head: Some(SnapshotKey { scope: row.head_scope.clone(), id: row.head.clone() }),
            fault,
            epoch: row.epoch as u64,
            ..Status::default()
        };
        let grant = Holder::from(row.clone()).message();
        let spec = Spec {
            grant_revision: grant.revision,
            standing: grant.standing,
            epoch: row.epoch as u64,
            ..(&row.spec).into()
        };
        let mut node = self.node(&row.node).await?;
        let status =
            node.assign(Record { spec: Some(spec), status: Some(status), log, ..Record::default() }).await?;
        Ok((node, status.into_inner()))
    }

    /// Learns what came of the requests that have been made of a sandbox, and stops any that is still on its way.
    pub(in crate::service) async fn settle_sandbox(&self, row: &SandboxRow) -> Result<()> {
        let (mut node, _) = self.assign(row, Default::default()).await?;
        let status = node.settle(SandboxId { id: row.spec.id.clone() }).await?.into_inner();
        if status.state() == State::Starting || status.revision <= row.revision as u64 {
            return Err(
                Code::Unavailable.because(format!("node {} has an old record of the sandbox", row.node))
            );
        }
        self.mirror(row, status).await
    }

    /// For what the row's node has answered. That is a word on this sandbox alone, in this epoch.
    pub(in crate::service) async fn mirror(&self, row: &SandboxRow, status: Status) -> Result<()> {
        super::reports::check_head(&status, &row.spec.team)?;
        self.catalog
            .mirror_status(&Status { id: row.spec.id.clone(), epoch: row.epoch as u64, ..status })
            .await
            .map(drop)
    }
}

fn deleted_early() -> Fault {
    Code::SandboxNotFound.because("the sandbox was deleted while it was starting")
}

fn check_fenced(row: &SandboxRow) -> Result<()> {
    let until = match row.fenced_at.filter(|time| *time > now()) {
        None => return Ok(()),
        Some(i64::MAX) => "that node is back, since it writes to a volume".into(),
        Some(time) => rfc3339(time),
    };
    Err(Code::Unavailable.because(format!(
        "sandbox {} may still be acting on node {}, so it cannot run elsewhere until {until}; create a new one from the snapshot, or have an operator remove the node",
        row.spec.id, row.node
    )))
}
