//! What a gate decides by: its sandbox's grant and standing, and its team's policy. Either can change at any time.

use crate::{Gate, audit::Record};
use coppice_policy::{Branch, Grant, Labels, Mandate, Policy};
use coppice_proto::node::{self, TeamPolicy};
use parking_lot::Mutex;
use std::{
    borrow::Cow,
    collections::HashMap,
    sync::Arc,
    time::{Duration, SystemTime},
};
use tokio::sync::watch;

/// One revision of a sandbox's or key's grant and standing.
pub struct Charter {
    pub team: String,
    pub mandate: Mandate,
    pub revision: u64,
    /// Decisions name the grant by this.
    pub digest: String,
    pub(crate) awaited: Vec<String>,
}

impl Charter {
    pub fn new(team: &str, holder: &str, grant: Grant) -> Charter {
        let digest =
            blake3::hash(&serde_json::to_vec(&(team, &grant)).unwrap_or_default()).to_hex()[..32].into();
        let mandate = Mandate { holder: holder.into(), grant, ..Mandate::default() };
        Charter { team: team.into(), mandate, revision: 0, digest, awaited: Vec::new() }
    }

    pub fn read(team: &str, grant: &node::Grant) -> serde_json::Result<Charter> {
        let mut charter = Charter::new(team, &grant.sandbox, serde_json::from_str(&grant.json)?);
        let node::Standing { history, branch, awaited } = grant.standing.clone().unwrap_or_default();
        (charter.mandate.history, charter.mandate.branch) =
            (history.into_iter().collect(), Branch::named(&branch));
        Ok(Charter { revision: grant.revision, awaited, ..charter })
    }

    pub(crate) fn record(&self) -> Record {
        let grant = serde_json::to_value(&self.mandate.grant).ok();
        Record { id: self.digest.clone(), team: self.team.clone(), grant, ..Record::default() }
    }
}

/// Each team's latest.
#[derive(Default)]
pub struct Policies(Mutex<HashMap<String, watch::Sender<Arc<Policy>>>>);

impl Policies {
    pub(crate) fn of(&self, team: &str) -> watch::Sender<Arc<Policy>> {
        self.0.lock().entry(team.into()).or_default().clone()
    }

    pub fn current(&self, team: &str) -> Arc<Policy> {
        self.of(team).borrow().clone()
    }

    /// Unless that version or a later one is here.
    pub async fn take(&self, TeamPolicy { team, text, version, .. }: TeamPolicy) {
        if self.current(&team).version >= version {
            return;
        }
        let parsed = tokio::task::spawn_blocking(move || Policy::parse(&text, version).ok()).await;
        let policy = parsed.ok().flatten().unwrap_or_else(|| {
            tracing::error!(
                "version {version} of the policy of team {team} cannot be read, so it denies all"
            );
            Policy::broken(version)
        });
        self.of(&team).send_if_modified(|known| {
            let is_later = known.version < version;
            if is_later {
                *known = policy.into();
            }
            is_later
        });
    }
}

/// Both, as of one moment.
#[derive(Clone)]
pub(crate) struct Basis {
    pub charter: Arc<Charter>,
    pub policy: Arc<Policy>,
}

impl Basis {
    /// Those of `marks` that the history lacks.
    pub fn new_among(&self, marks: &Labels) -> Labels {
        marks - &self.charter.mandate.history
    }

    /// For judging a call again. The labels that it has brought itself do not count against it.
    pub fn mandate_before(&self, brought: &Labels) -> Cow<'_, Mandate> {
        let mut mandate = Cow::Borrowed(&self.charter.mandate);
        if !brought.is_disjoint(&mandate.history) {
            mandate.to_mut().history.retain(|label| !brought.contains(label));
        }
        mandate
    }
}

impl Gate {
    pub fn charter(&self) -> Arc<Charter> {
        self.charter.borrow().clone()
    }

    pub(crate) fn basis(&self) -> Basis {
        Basis { charter: self.charter(), policy: self.policy.borrow().clone() }
    }

    /// From now on every decision is `next`'s, and what it does not allow is cut off. An old one is ignored.
    pub fn take(&self, mut next: Charter) {
        self.charter.send_if_modified(|known| {
            if next.revision <= known.revision {
                return false;
            }
            if next.digest != known.digest {
                self.meters.set(next.mandate.grant.limits.within(self.node.limits));
                self.pool.clear();
                self.forget_secrets();
            }
            next.mandate.is_approved = known.mandate.is_approved;
            next.mandate.is_watched = known.mandate.is_watched;
            *known = next.into();
            true
        });
    }

    /// For a sandbox that must not act again.
    pub fn close(&self) {
        let nothing = Charter::new(&self.team, &self.charter().mandate.holder, Grant::default());
        self.take(Charter { revision: u64::MAX, ..nothing });
    }

    /// Asks now, at each change, and when the grant or the lease ends, until there is an objection.
    pub(crate) async fn until_ruled_out<T>(&self, objection: impl Fn(&Basis, SystemTime) -> Option<T>) -> T {
        let (mut charters, mut policies) = (self.charter.subscribe(), self.policy.subscribe());
        loop {
            let (basis, now) = (self.basis(), SystemTime::now());
            if let Some(objection) = objection(&basis, now) {
                return objection;
            }
            let left = basis.charter.mandate.grant.expires_at().and_then(|end| end.duration_since(now).ok());
            let changed = async {
                tokio::select! { _ = charters.changed() => {}, _ = policies.changed() => {} }
            };
            let _ = tokio::time::timeout(left.unwrap_or(Duration::MAX).min(self.lease.left()), changed).await;
        }
    }
}
