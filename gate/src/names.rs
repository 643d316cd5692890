//! Looking names up. The guest's word for where one leads is never taken.

use crate::{Gate, Refusal};
use coppice_policy::{Denial, Host, Verdict};
use lru::LruCache;
use parking_lot::Mutex;
use std::{
    net::IpAddr,
    num::NonZeroUsize,
    time::{Duration, SystemTime},
};
use tokio::{sync::Semaphore, time::Instant};

const REMEMBERED: NonZeroUsize = NonZeroUsize::new(256).unwrap();
const LIFETIME: Duration = Duration::from_secs(30);
/// Each holds a thread of the pool that the whole node shares.
const AT_ONCE: usize = 4;
const WAITING: usize = 256;

/// `None` where a proxy resolves the name.
pub(crate) type Addresses = Option<Vec<IpAddr>>;

pub(crate) struct Names {
    known: Mutex<LruCache<String, (Instant, Addresses)>>,
    resolving: Semaphore,
    asking: Semaphore,
}

impl Default for Names {
    fn default() -> Names {
        let known = LruCache::sparse(REMEMBERED).into();
        Names { known, resolving: Semaphore::new(AT_ONCE), asking: Semaphore::new(WAITING) }
    }
}

impl Names {
    fn remembered(&self, name: &str) -> Option<Addresses> {
        let mut known = self.known.lock();
        known.get(name).filter(|(at, _)| at.elapsed() < LIFETIME).map(|(_, addresses)| addresses.clone())
    }
}

impl Gate {
    /// Whether the guest may be told that `name` exists. `None` if it is asking too much at once.
    pub async fn admits_name(&self, name: &str) -> Option<bool> {
        let _place = self.names.asking.try_acquire().ok()?;
        let Ok(Host::Name(name)) = name.parse() else {
            self.refuse(self.action("resolve", name), Denial::Malformed).await;
            return Some(false);
        };
        if self.serves_tools_at(&name) {
            return Some(true);
        }
        if self.is_replay() {
            return Some(self.has_taped_name(&name).await);
        }
        let exists = self.look_up(&name).await.is_ok_and(|found| found.is_none_or(|found| !found.is_empty()));
        if exists {
            self.tape_name(&name).await;
        }
        Some(exists)
    }

    pub(crate) async fn addresses_of(&self, host: &Host) -> Result<Addresses, Refusal> {
        match host {
            Host::Address(address) => Ok(Some(vec![*address])),
            Host::Name(name) => match self.names.remembered(name) {
                Some(addresses) => Ok(addresses),
                None => self.look_up(name).await,
            },
        }
    }

    async fn look_up(&self, name: &str) -> Result<Addresses, Refusal> {
        let mut action = self.action("resolve", name);
        let ruling =
            action.basis.charter.mandate.decide_lookup(&action.basis.policy, name, SystemTime::now());
        action.rest_on(ruling.grounds);
        let cleared = match ruling.verdict {
            Verdict::Allow(lookup) | Verdict::Defer(lookup, _) => self.clear(action, lookup).await?,
            Verdict::Deny(objection) => return Err(self.refuse(action, objection).await),
        };
        let _turn = self.names.resolving.acquire().await;
        if let Some(addresses) = self.names.remembered(name) {
            return Ok(addresses);
        }
        let addresses = self.node.upstream.resolve(&cleared).await;
        if addresses.as_ref().is_some_and(Vec::is_empty) {
            self.conduct.acted();
            self.conclude(&cleared.decision, Denial::NameNotFound.code());
        } else {
            self.names.known.lock().put(name.into(), (Instant::now(), addresses.clone()));
        }
        Ok(addresses)
    }
}
