//! How long a gate may go on without word from the control plane.

use std::time::Duration;
use tokio::{sync::watch, time::Instant};

/// When it ends, if it does. Clones share it, and a new one has lapsed.
#[derive(Clone)]
pub struct Lease(watch::Sender<Option<Instant>>);

impl Default for Lease {
    fn default() -> Lease {
        Lease(watch::Sender::new(Some(Instant::now())))
    }
}

impl Lease {
    pub fn endless() -> Lease {
        Lease(watch::Sender::new(None))
    }

    pub fn extend(&self, until: Option<Instant>) {
        self.0.send_replace(until);
    }

    pub(crate) fn left(&self) -> Duration {
        self.0.borrow().map_or(Duration::MAX, |end| end.saturating_duration_since(Instant::now()))
    }

    pub fn is_held(&self) -> bool {
        !self.left().is_zero()
    }

    /// Returns once [`is_held`](Self::is_held) is no longer `was_held`.
    pub async fn changed_from(&self, was_held: bool) {
        let mut ends = self.0.subscribe();
        while self.is_held() == was_held {
            if was_held {
                tokio::time::sleep(self.left()).await;
            } else {
                let _ = ends.changed().await;
            }
        }
    }
}
