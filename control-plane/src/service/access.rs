//! Who a caller is, and what that one may do: its role, its ceiling and its team's request rate.

use super::{ApiCall, Caller, Service, check, json::from_json, sha256, tools::MACHINE_PREFIX};
use crate::{Result, SECOND, catalog::KeyRow, now};
use coppice_policy::Grant;
use coppice_proto::{Code, Fault};
use hyper::{HeaderMap, header::HeaderValue};
use std::{str::FromStr, sync::Arc};

/// Its admins are the cluster's operators.
pub(super) const OPERATORS: &str = "default";
/// A replica takes this fraction of a second's requests from the catalog at once.
const RATE_BATCHES: i64 = 20;

/// Each may do all that those before it may, but that only an agent, a member or an admin calls tools.
#[derive(Clone, Copy, PartialEq, PartialOrd)]
pub enum Role {
    Agent,
    Viewer,
    Approver,
    Member,
    Admin,
}

const ROLES: [(Role, &str); 5] = [
    (Role::Agent, "agent"),
    (Role::Viewer, "viewer"),
    (Role::Approver, "approver"),
    (Role::Member, "member"),
    (Role::Admin, "admin"),
];

impl FromStr for Role {
    type Err = Fault;

    fn from_str(text: &str) -> Result<Role> {
        let found = ROLES.into_iter().find(|it| it.1 == text).map(|it| it.0);
        found.ok_or_else(|| {
            check::invalid(format!(
                "a role is admin, member, approver, viewer or agent, not {}",
                check::quoted(text)
            ))
        })
    }
}

pub(super) struct Access {
    pub key: KeyRow,
    pub role: Role,
    pub ceiling: Option<Grant>,
}

pub(super) fn check_current(key: &KeyRow) -> Result<()> {
    match (key.revoked_at, key.expires_at) {
        (Some(_), _) => Err(Code::Unauthenticated.because("the API key has been revoked")),
        (_, Some(end)) if end <= now() => Err(Code::Unauthenticated.because("the API key has expired")),
        _ => Ok(()),
    }
}

impl Service {
    /// Takes the value of `Authorization`, and the other headers.
    pub(crate) async fn authenticate(
        self: &Arc<Self>,
        authorization: Option<&[u8]>,
        headers: &HeaderMap,
    ) -> Result<Caller> {
        self.authenticate_for_tools(authorization, headers).await?.unless_agent()
    }

    /// The same, and an agent's key will do.
    pub(crate) async fn authenticate_for_tools(
        self: &Arc<Self>,
        authorization: Option<&[u8]>,
        headers: &HeaderMap,
    ) -> Result<Caller> {
        let header = |name| headers.get(name).map(HeaderValue::as_bytes);
        let secret = authorization
            .and_then(|value| value.split_at_checked(7))
            .filter(|(scheme, _)| scheme.eq_ignore_ascii_case(b"bearer "));
        let secret = secret
            .ok_or_else(|| Code::Unauthenticated.because("send the API key as `Authorization: Bearer KEY`"))?
            .1
            .trim_ascii();
        let key = match &self.oidc {
            Some(issuer) if secret.contains(&b'.') => {
                self.key_of_token(issuer, secret, header("coppice-team")).await?
            }
            _ => self.catalog.key_of_hash(&sha256(secret)).await?.ok_or_else(|| {
                Code::Unauthenticated.because(
                    "the API key is not valid; on a single machine, `coppice env` prints the server's own",
                )
            })?,
        };
        check_current(&key)?;
        if header("coppice-team").is_some_and(|team| !key.is_of(team)) {
            return Err(Code::PermissionDenied.because(format!(
                "this key is of team {}, and `Coppice-Team` or COPPICE_TEAM names another",
                key.team_name
            )));
        }
        self.spend_request(&key).await?;
        let (call, idempotency_key) =
            (ApiCall::made_by(self, &key.team, &key.id), header("idempotency-key").map(sha256));
        Ok(Caller { call, idempotency_key, ..self.caller_of(key)? })
    }

    pub(super) fn caller_of(self: &Arc<Self>, key: KeyRow) -> Result<Caller> {
        let (team, role, ceiling) =
            (key.team.clone(), key.role.parse()?, key.ceiling.as_deref().map(from_json));
        let access = Arc::new(Access { key, role, ceiling });
        Ok(Caller { service: self.clone(), team, access, idempotency_key: None, call: ApiCall::default() })
    }

    /// For the holder of a token that the service has signed, once that has been checked.
    pub(super) fn acting_for(self: &Arc<Self>, team: &str) -> Caller {
        self.acting_as(team, Role::Member)
    }

    /// For the machines of tool servers.
    pub(super) fn acting_as_admin(self: &Arc<Self>, team: &str) -> Caller {
        self.acting_as(team, Role::Admin)
    }

    fn acting_as(self: &Arc<Self>, team: &str, role: Role) -> Caller {
        let access = Arc::new(Access { key: KeyRow::default(), role, ceiling: None });
        Caller {
            service: self.clone(),
            team: team.into(),
            access,
            idempotency_key: None,
            call: ApiCall::default(),
        }
    }

    async fn spend_request(&self, key: &KeyRow) -> Result<()> {
        let Some(rate) = key.max_rate else { return Ok(()) };
        if let Some(left) =
            self.requests_left.lock().get_mut(&key.team).filter(|left| (1..=rate).contains(*left))
        {
            *left -= 1;
            return Ok(());
        }
        let batch = (rate / RATE_BATCHES).max(1);
        if !self.catalog.spend_rate(&key.team, batch * SECOND / rate).await? {
            return Err(Code::RateLimited.because(format!("the team may make {rate} requests a second")));
        }
        let mut left = self.requests_left.lock();
        let left = left.entry(key.team.clone()).or_default();
        *left = (*left + batch - 1).min(rate);
        Ok(())
    }
}

impl Caller {
    pub(super) fn need(&self, role: Role) -> Result<()> {
        if self.access.role >= role {
            return Ok(());
        }
        let (needed, own) = (ROLES[role as usize].1, ROLES[self.access.role as usize].1);
        Err(Code::PermissionDenied.because(format!("that takes the role {needed}, and this key's is {own}")))
    }

    pub(crate) fn unless_agent(self) -> Result<Caller> {
        match self.access.role {
            Role::Agent => Err(Code::PermissionDenied.because("an agent's key can only list and call tools")),
            _ => Ok(self),
        }
    }

    /// For what widens the whole team's reach.
    pub(super) fn need_no_ceiling(&self) -> Result<()> {
        match self.access.ceiling {
            Some(_) => Err(Code::PermissionDenied.because("that takes a key with no ceiling")),
            None => Ok(()),
        }
    }

    /// Whoever acts in a tool server's machine decides what its tools do for everyone.
    pub(super) fn need_right_to(&self, name: Option<&str>) -> Result<()> {
        if name.is_some_and(|name| name.starts_with(MACHINE_PREFIX))
            && (self.access.role != Role::Admin || self.access.ceiling.is_some())
        {
            return Err(Code::PermissionDenied.because(format!(
                "sandboxes called {MACHINE_PREFIX}NAME run tool servers, and are only for admins"
            )));
        }
        Ok(())
    }

    pub(super) fn is_operator(&self) -> bool {
        self.access.role == Role::Admin
            && self.access.key.team_name == OPERATORS
            && self.access.ceiling.is_none()
    }

    pub(super) fn need_operator(&self) -> Result<()> {
        if self.is_operator() {
            return Ok(());
        }
        Err(Code::PermissionDenied
            .because(format!("that takes an operator: an admin of the team {OPERATORS}, with no ceiling")))
    }

    /// `grant`, with the denials and limits of the key's ceiling.
    pub(super) fn under_ceiling(&self, grant: Grant) -> Result<Grant> {
        let Some(ceiling) = &self.access.ceiling else { return Ok(grant) };
        ceiling
            .delegate(grant)
            .map_err(|why| Code::GrantTooWide.because(format!("this key's ceiling is narrower: {why}")))
    }

    /// Whoever can run a command in a sandbox has its grant.
    pub(super) fn need_control(&self, name: Option<&str>, grant_json: &str) -> Result<()> {
        self.need(Role::Member).and(self.need_right_to(name))?;
        match &self.access.ceiling {
            Some(ceiling) if ceiling.is_widened_by(&from_json(grant_json)) => {
                Err(Code::GrantTooWide.because("the sandbox's grant allows more than this key's ceiling"))
            }
            _ => Ok(()),
        }
    }
}
