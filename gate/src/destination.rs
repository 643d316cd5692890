//! Where one connection leads, and what it is in use for. Each use is judged again when the grant, the history
//! or the policy changes.

use crate::{Action, Gate, charter::Basis, names::Addresses};
use coppice_policy::{
    Deferral, Denial, HeaderRule, Host, Http, Labels, Mandate, Permit, Policy, Request, Ruling, Verdict,
};
use hyper::{Method, Uri};
use parking_lot::Mutex;
use std::{sync::Arc, time::SystemTime};

pub(crate) struct Destination {
    pub gate: Arc<Gate>,
    pub host: Host,
    pub port: u16,
    /// The guest's word for who connected.
    pub process: Option<String>,
    addresses: Addresses,
    uses: Mutex<Vec<Option<Allowed>>>,
}

/// A use, and what it was allowed.
struct Allowed {
    used: Use,
    added: Added,
    /// The labels that it leaves, and those of them that were new.
    marks: Labels,
    brought: Labels,
}

type Added = (Option<String>, Option<HeaderRule>);

fn added(permit: &Permit) -> Added {
    (permit.secret.clone(), permit.headers.clone())
}

pub(crate) enum Use {
    /// Bytes that the gate does not read, under this TLS server name.
    Bare(Option<Host>),
    Request {
        named: Host,
        method: Method,
        uri: Uri,
        upgrade: bool,
        overridden: bool,
    },
}

/// A use that lasts until this is dropped.
pub(crate) struct Held(Arc<Destination>, usize);

impl Drop for Held {
    fn drop(&mut self) {
        self.0.uses.lock()[self.1] = None;
    }
}

impl Destination {
    pub fn new(
        gate: Arc<Gate>,
        host: Host,
        port: u16,
        process: Option<String>,
        addresses: Addresses,
    ) -> Arc<Destination> {
        Arc::new(Destination { gate, host, port, process, addresses, uses: Mutex::default() })
    }

    pub fn action(&self, kind: &str) -> Action {
        self.gate.action_at(kind, &self.host.to_string(), self.port, &self.process)
    }

    /// A client that dialled an address may call it by any name.
    pub fn goes_by(&self, name: &Host) -> bool {
        *name == self.host || matches!((&self.host, name), (Host::Address(_), Host::Name(_)))
    }

    pub fn needs_inspection(&self, alias: Option<&Host>) -> bool {
        let Basis { charter, policy } = self.gate.basis();
        charter.mandate.needs_inspection(&policy, &self.request(alias, None))
    }

    pub fn prefers_inspection(&self) -> bool {
        let Basis { charter, policy } = self.gate.basis();
        charter.mandate.prefers_inspection(&policy)
    }

    /// Fails if nothing here could be allowed.
    pub fn check_open(&self, basis: &Basis, now: SystemTime) -> Result<(), Denial> {
        if !self.gate.lease.is_held() {
            return Err(Denial::NodeCutOff);
        }
        basis.charter.mandate.grant.reaches(&self.gate.node.network.read(), &self.request(None, None), now)
    }

    /// Only a use that is allowed is held. The charter is read under the lock, so that a use is either decided
    /// by a new one or checked by [`revoked`](Self::revoked).
    pub fn decide(
        self: &Arc<Self>,
        used: Use,
        action: &mut Action,
    ) -> Result<(Permit, Result<Held, Deferral>), Denial> {
        let mut uses = self.uses.lock();
        action.basis = self.gate.basis();
        let ruling =
            self.judge(&action.basis.charter.mandate, &action.basis.policy, &used, SystemTime::now());
        action.rest_on(ruling.grounds);
        let permit = match ruling.verdict {
            Verdict::Allow(permit) => permit,
            Verdict::Defer(permit, why) => return Ok((permit, Err(why))),
            Verdict::Deny(objection) => return Err(objection.denial),
        };
        let index = uses.iter().position(Option::is_none).unwrap_or_else(|| {
            uses.push(None);
            uses.len() - 1
        });
        let (marks, brought) = (permit.demands.marks.clone(), action.basis.new_among(&permit.demands.marks));
        uses[index] = Some(Allowed { used, added: added(&permit), marks, brought });
        Ok((permit, Ok(Held(self.clone(), index))))
    }

    pub fn hold_bare(
        self: &Arc<Self>,
        name: Option<Host>,
        action: &mut Action,
    ) -> Result<(Permit, Held), Denial> {
        let (permit, held) = self.decide(Use::Bare(name), action)?;
        Ok((permit, held.map_err(|_| Denial::CannotDefer)?))
    }

    /// Returns once the connection, or a use of it, is no longer allowed.
    pub async fn revoked(&self) -> Denial {
        let objection = |basis: &Basis, it: &Allowed, now| match self
            .judge(&basis.mandate_before(&it.brought), &basis.policy, &it.used, now)
            .verdict
        {
            Verdict::Allow(permit) => {
                let is_same = [Added::default(), added(&permit)].contains(&it.added)
                    && basis.new_among(&permit.demands.marks).is_subset(&it.marks);
                (!is_same).then_some(Denial::RequestNotGranted)
            }
            Verdict::Defer(..) => Some(Denial::CannotDefer),
            Verdict::Deny(objection) => Some(objection.denial),
        };
        let ruled_out = self.gate.until_ruled_out(|basis, now| {
            let closed = self.check_open(basis, now).err();
            closed.or_else(|| self.uses.lock().iter().flatten().find_map(|it| objection(basis, it, now)))
        });
        ruled_out.await
    }

    fn judge(&self, mandate: &Mandate, policy: &Policy, used: &Use, now: SystemTime) -> Ruling<Permit> {
        if !self.gate.lease.is_held() {
            return Denial::NodeCutOff.into();
        }
        let request = match used {
            Use::Bare(alias) => self.request(alias.as_ref(), None),
            &Use::Request { ref named, ref method, ref uri, upgrade, overridden } => self.request(
                Some(named),
                Some(Http { method: method.as_str(), path: uri.path(), upgrade, overridden }),
            ),
        };
        mandate.decide(policy, &self.gate.node.network.read(), &request, now)
    }

    fn request<'a>(&'a self, alias: Option<&'a Host>, http: Option<Http<'a>>) -> Request<'a> {
        Request { host: &self.host, alias, port: self.port, addresses: self.addresses.as_deref(), http }
    }
}

impl Gate {
    pub(crate) fn action_at(&self, kind: &str, host: &str, port: u16, process: &Option<String>) -> Action {
        let mut action = self.action(kind, host);
        (action.record.port, action.record.process) = (Some(port), process.clone().or(action.record.process));
        action
    }
}
