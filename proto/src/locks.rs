//! Locks by name, which exist only while someone holds them or waits.

use std::{
    collections::HashMap,
    sync::{Arc, Weak},
};
use tokio::sync::{Mutex, OwnedMutexGuard};

/// Each guards a `T`, which its waiters can use to tell each other something.
#[derive(Default)]
pub struct Locks<T = ()>(Mutex<HashMap<String, Weak<Mutex<T>>>>);

impl<T: Default> Locks<T> {
    /// Waiters take their turns in order.
    pub async fn lock(&self, name: String) -> OwnedMutexGuard<T> {
        let mut locks = self.0.lock().await;
        locks.retain(|_, lock| lock.strong_count() > 0);
        let known = locks.entry(name).or_default();
        let lock = known.upgrade().unwrap_or_default();
        *known = Arc::downgrade(&lock);
        drop(locks);
        lock.lock_owned().await
    }
}
