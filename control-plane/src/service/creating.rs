//! Making sandboxes from a template or a snapshot.

use super::{
    Caller,
    access::Role,
    check, farm,
    fleet::encode,
    govern::{Delegation, united},
    json::{from_json, to_json},
};
use crate::{
    Result,
    catalog::{Lineage, NewSandbox, SandboxRow},
};
use coppice_proto::{
    Id, api,
    node::{Shape, SnapshotKey, create_request::Source},
};
use std::collections::BTreeMap;

const DEFAULT_TTL_SECONDS: u64 = 3600;

/// A request that has been checked.
pub(super) struct Plan {
    pub new: NewSandbox,
    delegation: Delegation,
    from: Source,
    cold_boot: bool,
}

impl Caller {
    pub async fn create_sandbox(self, request: api::CreateSandboxRequest) -> Result<api::Sandbox> {
        self.need(Role::Member)?;
        self.once(request, async |caller, request| {
            caller.service.clone().change(caller.create(request)).await
        })
        .await
    }

    async fn create(self, request: api::CreateSandboxRequest) -> Result<api::Sandbox> {
        Ok(self.start_one(&self.plan_sandbox(request).await?).await?.into())
    }

    pub(super) async fn start_one(&self, plan: &Plan) -> Result<SandboxRow> {
        Ok(self.start_planned(plan, std::slice::from_ref(&plan.new.id)).await?.remove(0))
    }

    /// All of them, or none.
    pub(super) async fn start_planned(&self, plan: &Plan, ids: &[String]) -> Result<Vec<SandboxRow>> {
        let all = Vec::from_iter(ids.iter().map(|id| NewSandbox { id: id.clone(), ..plan.new.clone() }));
        let rows =
            self.service.start_all(&all, &plan.delegation, plan.from.clone(), plan.cold_boot, None).await?;
        if plan.new.options().record { self.begin_recordings(rows).await } else { Ok(rows) }
    }

    pub(super) async fn plan_sandbox(&self, request: api::CreateSandboxRequest) -> Result<Plan> {
        self.plan_under(request, None).await
    }

    /// With a delegation, the request's grant and parent are not looked at.
    pub(super) async fn plan_under(
        &self,
        request: api::CreateSandboxRequest,
        delegation: Option<Delegation>,
    ) -> Result<Plan> {
        let options = farm::options_of(&request)?;
        check::name(request.name.as_deref()).and(self.need_right_to(request.name.as_deref()))?;
        check::labels(&request.labels)?;
        check::env(&request.env)?;
        let ttl = check::ttl(request.ttl_seconds.unwrap_or(DEFAULT_TTL_SECONDS))?;
        let on_expiry = check::on_expiry(request.on_expiry.as_deref().unwrap_or("pause"))?.to_owned();
        let (traffic, paused_ttl) = (
            request.traffic.clone().unwrap_or_default(),
            request.paused_ttl_seconds.map(check::paused_ttl).transpose()?,
        );
        check::traffic(&traffic)?;
        if traffic.resumes && on_expiry == "pause_disk" {
            return Err(check::invalid("traffic resumes only a sandbox that is paused with its RAM"));
        }
        let delegation = match (delegation, &request.parent) {
            (Some(given), _) => given,
            (None, Some(parent)) => {
                self.delegate_from(self.started_sandbox(parent).await?.into(), request.grant.clone()).await?
            }
            (None, None) => {
                self.delegate_own(self.issue_grant(request.grant.clone().unwrap_or_default()).await?).await?
            }
        };
        let (id, (branch, branched_from)) = (Id::random("sb").to_string(), delegation.branch(false));
        self.call.is_about(&id);
        let (mut lineage, from) = match &request.snapshot {
            Some(snapshot) => self.source_snapshot(&id, snapshot, &request).await?,
            None if request.cold_boot => {
                return Err(check::invalid("cold_boot needs a snapshot to boot from"));
            }
            None => self.source_template(&id, &request).await?,
        };
        lineage.history = united(&lineage.history, delegation.history());
        let copied_slots = lineage.slots().len() as i64;
        lineage.volumes = to_json(&self.add_slots(lineage.slots(), &request.volumes).await?);
        let mut env: BTreeMap<_, _> = from_json(&lineage.env);
        env.extend(options.pins.iter().flat_map(farm::pinned_env));
        env.extend(request.env);
        check::env(&env)?;
        lineage.env = to_json(&env);

        let (labels, placement) = (to_json(&request.labels), request.placement.unwrap_or_default());
        check::placement(&placement, lineage.memory_bytes as u64)?;
        if placement.restore && request.volumes.iter().any(|mount| !mount.read_only) {
            return Err(check::invalid(
                "a sandbox that writes to a volume cannot be restored unasked, since the old copy could still write",
            ));
        }
        let start = if let Source::Snapshot(key) = &from { &key.id } else { &lineage.template_id };
        let step_state = farm::first_state(&options, start, request.cold_boot);
        if step_state.is_some() && !lineage.slots().is_empty() {
            return Err(check::invalid(
                "a sandbox with a step cache can have no volumes, whose content is not the cache's to know",
            ));
        }
        let new = NewSandbox {
            id,
            team: self.team.clone(),
            name: request.name,
            lineage,
            copied_slots,
            labels,
            grant_json: to_json(&delegation.grant),
            parent: delegation.parent.as_ref().map(|it| it.id.clone()),
            branch,
            branched_from,
            ttl,
            on_expiry,
            traffic: to_json(&traffic),
            paused_ttl,
            leased: placement.restore.into(),
            placement: to_json(&placement),
            options: encode(&options),
            step_state,
        };
        Ok(Plan { new, delegation, from, cold_boot: request.cold_boot })
    }

    async fn source_snapshot(
        &self,
        id: &str,
        snapshot: &str,
        request: &api::CreateSandboxRequest,
    ) -> Result<(Lineage, Source)> {
        let row = self.snapshot(snapshot).await?;
        let (had, mut lineage) = (row.lineage.shape(), row.lineage);
        let shape = check::shape(shape_of(request, had), had.disk_bytes)?;
        if request.template.is_some() || request.image.is_some() {
            return Err(check::invalid("a snapshot fixes the template; leave it out"));
        }
        if shape != had && !request.cold_boot && row.disk_only == 0 {
            return Err(check::invalid(
                "a snapshot fixes the CPUs, memory and disk; leave them out, or ask for a cold boot (--cold-boot), which drops its processes",
            ));
        }
        // A sandbox can be rewound to any snapshot of its family, so all of those have the same devices.
        if shape != had || !request.volumes.is_empty() {
            lineage.family = id.into();
            (lineage.cpus, lineage.memory_bytes, lineage.disk_bytes) =
                (shape.cpus.into(), shape.memory_bytes as i64, shape.disk_bytes as i64);
        }
        Ok((lineage, Source::Snapshot(SnapshotKey { scope: row.team, id: row.id })))
    }

    async fn source_template(
        &self,
        family: &str,
        request: &api::CreateSandboxRequest,
    ) -> Result<(Lineage, Source)> {
        let template = self.await_template(request.template.as_deref(), request.image.as_deref()).await?;
        let (shape, config) = (
            template.shape(request.cpus, request.memory_bytes, request.disk_bytes)?,
            &template.settings.config,
        );
        let lineage = Lineage {
            family: family.into(),
            template: template.name.clone(),
            template_id: template.id().into(),
            default_user: config.user().into(),
            workdir: config.workdir.clone(),
            cpus: shape.cpus.into(),
            memory_bytes: shape.memory_bytes as i64,
            disk_bytes: shape.disk_bytes as i64,
            env: to_json(&config.env),
            volumes: "[]".into(),
            history: String::new(),
        };
        Ok((lineage, Source::Template(self.service.locate(&template).await?)))
    }
}

fn shape_of(request: &api::CreateSandboxRequest, default: Shape) -> Shape {
    Shape {
        cpus: request.cpus.unwrap_or(default.cpus),
        memory_bytes: request.memory_bytes.unwrap_or(default.memory_bytes),
        disk_bytes: request.disk_bytes.unwrap_or(default.disk_bytes),
    }
}
