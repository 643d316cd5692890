//! Teams, their settings and their quotas.

use super::{
    Caller, Service,
    access::{OPERATORS, Role},
    check,
    grants::read_grant,
    json::{from_json, to_json},
};
use crate::{Result, catalog::TeamRow};
use coppice_policy::Grant;
use coppice_proto::{Code, Fault, api};

impl From<TeamRow> for api::Team {
    fn from(row: TeamRow) -> Self {
        let [sandboxes, cpus, memory_bytes, stored_bytes, requests_per_second, share] = [
            row.max_sandboxes,
            row.max_cpus,
            row.max_memory_bytes,
            row.max_stored_bytes,
            row.max_rate,
            row.share,
        ]
        .map(|limit| limit.map(|it| it as u64));
        let quota =
            Some(api::Quota { sandboxes, cpus, memory_bytes, stored_bytes, requests_per_second, share });
        let [sandboxes, cpus, memory_bytes, stored_bytes] =
            [row.used_sandboxes, row.used_cpus, row.used_memory_bytes, row.used_stored_bytes]
                .map(|it| it as u64);
        let used = Some(api::Consumption { sandboxes, cpus, memory_bytes, stored_bytes });
        api::Team {
            e2b_grant: row.e2b_grant.as_deref().map(from_json),
            id: row.id,
            name: row.name,
            quota,
            used,
        }
    }
}

/// The name of each quota, how much of it is used, and its limit.
pub(super) fn quotas(row: &TeamRow) -> impl Iterator<Item = (&'static str, i64, i64)> + use<> {
    let all = [
        ("sandboxes", row.used_sandboxes, row.max_sandboxes),
        ("cpus", row.used_cpus, row.max_cpus),
        ("memory_bytes", row.used_memory_bytes, row.max_memory_bytes),
        ("stored_bytes", row.used_stored_bytes, row.max_stored_bytes),
    ];
    all.into_iter().filter_map(|(name, used, limit)| Some((name, used, limit?)))
}

fn over_quota(row: &TeamRow) -> Fault {
    let describe = |(name, used, limit): (&str, i64, i64)| match name.strip_suffix("_bytes") {
        Some(name) => format!("{} of {} MiB {name}", used >> 20, limit >> 20),
        None => format!("{used} of {limit} {name}"),
    };
    let usage = Vec::from_iter(quotas(row).map(describe)).join(", ");
    Code::QuotaExceeded.because(format!("that would take team {} over its quota; it has {usage}", row.name))
}

fn check_quota(quota: &api::Quota) -> Result<()> {
    for limit in [quota.sandboxes, quota.cpus, quota.memory_bytes, quota.stored_bytes].into_iter().flatten() {
        check::within("a quota", limit, 0..=1 << 62)?;
    }
    check::within("requests_per_second", quota.requests_per_second.unwrap_or(1), 1..=1_000_000)?;
    check::within("share", quota.share.unwrap_or(1), 1..=1000).map(drop)
}

impl Service {
    pub(super) async fn explain_quota(&self, team: &str) -> Fault {
        match self.catalog.find_team(team).await {
            Ok(Some(row)) => over_quota(&row),
            _ => Code::QuotaExceeded.because("the team is at its quota"),
        }
    }
}

impl Caller {
    /// The caller's own, or for an operator any.
    pub(super) async fn team_named(&self, id_or_name: Option<&str>) -> Result<TeamRow> {
        let name = id_or_name.unwrap_or(&self.team);
        if name != self.team && name != self.access.key.team_name {
            self.need_operator()?;
        }
        let found = if check::is_name(name) { self.service.catalog.find_team(name).await? } else { None };
        found.ok_or_else(|| {
            Code::TeamNotFound
                .because(format!("no team {}; `coppice team ls` lists them", check::quoted(name)))
        })
    }

    /// For a call that adds to the store. How much it adds is known only afterwards.
    pub(super) async fn need_storage(&self) -> Result<()> {
        let row = self.team_named(None).await?;
        if row.max_stored_bytes.is_some_and(|limit| row.used_stored_bytes > limit) {
            Err(over_quota(&row))
        } else {
            Ok(())
        }
    }

    pub async fn get_team(self, _: api::Empty) -> Result<api::Team> {
        Ok(self.team_named(None).await?.into())
    }

    pub async fn update_team(self, request: api::TeamSettings) -> Result<api::Team> {
        self.need(Role::Admin)?;
        let json = match request.e2b_grant {
            Some(grant) if grant.expires.is_some() => {
                return Err(check::invalid("a team's grant cannot expire"));
            }
            Some(grant) => Some(to_json(&self.issue_grant(grant).await?)),
            None if self.access.ceiling.is_some() => {
                return Err(
                    Code::GrantTooWide.because("a key with a ceiling cannot give the team every address")
                );
            }
            None => None,
        };
        self.service.catalog.set_e2b_grant(&self.team, json.as_deref()).await?;
        self.get_team(api::Empty {}).await
    }

    pub async fn create_team(self, request: api::CreateTeamRequest) -> Result<api::Team> {
        self.need_operator()?;
        let quota = request.quota.unwrap_or_default();
        check::name(Some(&request.name)).and(check_quota(&quota))?;
        let team = self.service.catalog.insert_team(&request.name).await?;
        self.set_quota(api::SetQuotaRequest { team, quota: Some(quota) }).await
    }

    pub async fn list_teams(self, _: api::Empty) -> Result<api::TeamList> {
        self.need_operator()?;
        Ok(api::TeamList {
            teams: self.service.catalog.all_teams().await?.into_iter().map(Into::into).collect(),
        })
    }

    pub async fn set_quota(self, request: api::SetQuotaRequest) -> Result<api::Team> {
        self.need_operator()?;
        let quota =
            request.quota.ok_or_else(|| check::invalid("give a `quota`; an empty one sets no limit"))?;
        check_quota(&quota)?;
        let id = self.team_named(Some(&request.team)).await?.id;
        self.service.catalog.set_quota(&id, &quota).await?;
        Ok(self.team_named(Some(&id)).await?.into())
    }

    pub async fn delete_team(self, request: api::TeamRef) -> Result<api::Empty> {
        self.need_operator()?;
        let TeamRow { id, name, .. } = self.team_named(Some(&request.team)).await?;
        if name == OPERATORS {
            return Err(Code::TeamInUse.because(format!("{OPERATORS} is the operators' team")));
        }
        match self.service.catalog.remove_team(&id).await? {
            None => Ok(api::Empty {}),
            Some(kind) => {
                Err(Code::TeamInUse.because(format!("team {name} still has {kind}; remove those first")))
            }
        }
    }

    /// What the team and the key's ceiling let an E2B client have of what it asks for.
    pub(crate) async fn bound_for_e2b(&self, asked: api::Grant) -> Result<api::Grant> {
        let of_team = self.team_named(None).await?.e2b_grant.as_deref().map(from_json::<Grant>);
        let bounds = [
            (of_team.as_ref(), "the team's grant for E2B clients"),
            (self.access.ceiling.as_ref(), "this key's ceiling"),
        ];
        bounds.into_iter().try_fold(asked, |asked, (bound, what)| {
            let Some(bound) = bound else { return Ok(asked) };
            let cut = bound.cut_to(read_grant(asked)?);
            let cut = cut.map_err(|why| {
                Code::GrantTooWide.because(format!("{what} is narrower: {why}; see `coppice team show`"))
            })?;
            Ok(from_json(&to_json(&cut)))
        })
    }
}
