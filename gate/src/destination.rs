//! Where one connection leads, and what it is in use for. Each use is judged again when the grant changes.

use crate::{Gate, audit::Action, names::Addresses};
use coppice_policy::{Denial, Grant, HeaderRule, Host, Http, Permit, Request};
use hyper::{Method, Uri};
use parking_lot::Mutex;
use std::{
    sync::Arc,
    time::{Duration, SystemTime},
};

pub(crate) struct Destination {
    pub gate: Arc<Gate>,
    pub host: Host,
    pub port: u16,
    addresses: Addresses,
    uses: Mutex<Vec<Option<Allowed>>>,
}

/// A use, and the secret and headers that it was allowed.
type Allowed = (Use, Added);
type Added = (Option<String>, Option<HeaderRule>);

fn added(permit: Option<&Permit>) -> Added {
    permit.map(|permit| (permit.secret.clone(), permit.headers.clone())).unwrap_or_default()
}

pub(crate) enum Use {
    /// The connection is open, and nothing need have been asked on it.
    Idle,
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
    pub fn new(gate: Arc<Gate>, host: Host, port: u16, addresses: Addresses) -> Arc<Destination> {
        Arc::new(Destination { gate, host, port, addresses, uses: Mutex::default() })
    }

    pub fn action(&self) -> Action {
        Action::connect(&self.host.to_string(), self.port)
    }

    /// A client that dialled an address may call it by any name.
    pub fn goes_by(&self, name: &Host) -> bool {
        *name == self.host || matches!((&self.host, name), (Host::Address(_), Host::Name(_)))
    }

    pub fn needs_inspection(&self, alias: Option<&Host>) -> bool {
        self.gate.grant().needs_inspection(&self.request(alias, None))
    }

    /// Fails if nothing here could be allowed.
    pub fn hold_open(self: &Arc<Self>) -> Result<Held, Denial> {
        self.admit(Use::Idle).map(|(_, held)| held)
    }

    pub fn hold(self: &Arc<Self>, asked: Use) -> Result<(Permit, Held), Denial> {
        let (permit, held) = self.admit(asked)?;
        Ok((permit.ok_or(Denial::Malformed)?, held))
    }

    /// The grant is read under the lock, so that a use is either decided by a new grant or checked by
    /// [`revoked`](Self::revoked).
    fn admit(self: &Arc<Self>, asked: Use) -> Result<(Option<Permit>, Held), Denial> {
        let mut uses = self.uses.lock();
        let permit = self.judge(&self.gate.grant(), &asked, SystemTime::now())?;
        let index = uses.iter().position(Option::is_none).unwrap_or_else(|| {
            uses.push(None);
            uses.len() - 1
        });
        uses[index] = Some((asked, added(permit.as_ref())));
        Ok((permit, Held(self.clone(), index)))
    }

    /// Returns once the grant has changed or expired, so that a use is no longer allowed.
    pub async fn revoked(&self) -> Denial {
        let mut grants = self.gate.grant.subscribe();
        loop {
            let (grant, now) = (grants.borrow_and_update().clone(), SystemTime::now());
            let objection = |(used, had): &Allowed| match self.judge(&grant, used, now) {
                Ok(permit) if [Added::default(), added(permit.as_ref())].contains(had) => None,
                Ok(_) => Some(Denial::RequestNotGranted),
                Err(denial) => Some(denial),
            };
            if let Some(denial) = self.uses.lock().iter().flatten().find_map(objection) {
                return denial;
            }
            let left = grant.expires_at().and_then(|expiry| expiry.duration_since(now).ok());
            let _ = tokio::time::timeout(
                left.unwrap_or(Duration::MAX).min(self.gate.lease.left()),
                grants.changed(),
            )
            .await;
        }
    }

    fn judge(&self, grant: &Grant, asked: &Use, now: SystemTime) -> Result<Option<Permit>, Denial> {
        if !self.gate.lease.is_held() {
            return Err(Denial::NodeCutOff);
        }
        let network = &self.gate.node.network.read();
        let request = match asked {
            Use::Idle => return grant.reaches(network, &self.request(None, None), now).map(|()| None),
            Use::Bare(alias) => self.request(alias.as_ref(), None),
            &Use::Request { ref named, ref method, ref uri, upgrade, overridden } => self.request(
                Some(named),
                Some(Http { method: method.as_str(), path: uri.path(), upgrade, overridden }),
            ),
        };
        grant.decide(network, &request, now).map(Some)
    }

    fn request<'a>(&'a self, alias: Option<&'a Host>, http: Option<Http<'a>>) -> Request<'a> {
        Request { host: &self.host, alias, port: self.port, addresses: self.addresses.as_deref(), http }
    }
}
