//! What a sandbox's driver and its callers tell those who watch it.

use parking_lot::{Mutex, MutexGuard};
use std::{
    sync::Arc,
    time::{Duration, Instant},
};
use tokio::sync::Notify;

#[derive(Clone, Copy)]
pub struct Beat {
    /// Its VMM's, while it has one.
    pub pid: Option<u32>,
    /// The API calls that are open in it, and when one last began or ended.
    pub calls: usize,
    pub called_at: Instant,
    /// What it last took to park it and wake it.
    pub cost: Duration,
}

pub struct Pulse {
    beat: Mutex<Beat>,
    /// Told when a call that could have changed the guest ends.
    pub acted: Notify,
    /// Calls wait for it, so that a turn's snapshot has nothing of the next turn.
    pub turn: tokio::sync::Mutex<()>,
}

/// A call is open until this is dropped.
pub struct OpenCall {
    pulse: Arc<Pulse>,
    acts: bool,
}

impl Pulse {
    pub fn new() -> Arc<Pulse> {
        let beat = Beat { pid: None, calls: 0, called_at: Instant::now(), cost: Duration::ZERO };
        Arc::new(Pulse { beat: beat.into(), acted: Notify::new(), turn: Default::default() })
    }

    pub fn beat(&self) -> MutexGuard<'_, Beat> {
        self.beat.lock()
    }

    pub async fn call(self: &Arc<Self>, acts: bool) -> OpenCall {
        let (_turn, mut beat) = (self.turn.lock().await, self.beat());
        (beat.calls, beat.called_at) = (beat.calls + 1, Instant::now());
        OpenCall { pulse: self.clone(), acts }
    }
}

impl Drop for OpenCall {
    fn drop(&mut self) {
        let mut beat = self.pulse.beat();
        (beat.calls, beat.called_at) = (beat.calls - 1, Instant::now());
        if self.acts {
            self.pulse.acted.notify_one();
        }
    }
}
