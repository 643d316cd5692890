//! Being one replica of several: its heartbeat, the locks that they share, and work that must not be left undone.

use super::Service;
use crate::Result;
use coppice_proto::Code;
use coppice_telemetry::Gauge;
use std::{sync::Arc, time::Duration};
use tokio::{
    sync::OwnedMutexGuard,
    time::{Instant, sleep, timeout},
};

const LOCK_POLL: Duration = Duration::from_millis(50);
const RETRY: Duration = Duration::from_secs(1);
const CHORE_RETRY: Duration = Duration::from_secs(5);
const SOON: Duration = Duration::from_secs(2);

static DATABASE_UP: Gauge = Gauge::new("coppice_database_up", "1 while the database answers this replica");

/// A lock across all replicas, until it is dropped or this one is taken for dead.
pub(super) struct Lock {
    shared: Option<(Arc<Service>, String)>,
    own: Option<OwnedMutexGuard<()>>,
}

impl Drop for Lock {
    fn drop(&mut self) {
        if let Some((service, name)) = self.shared.take() {
            // Others here wait until the row is gone, or this would take it from them.
            let own = self.own.take();
            tokio::spawn(async move { (service.insist(|| service.catalog.unlock(&name)).await, own).0 });
        }
    }
}

impl Service {
    /// The half that keeps this replica's own tasks apart.
    async fn own_lock(self: &Arc<Self>, name: &str) -> Lock {
        let own = Some(self.locks.lock(name.to_owned()).await);
        Lock { shared: self.fleet().is_ok().then(|| (self.clone(), name.into())), own }
    }

    pub(super) async fn lock(self: &Arc<Self>, name: String) -> Result<Lock> {
        let (lock, mut pause) = (self.own_lock(&name).await, LOCK_POLL);
        while lock.shared.is_some() && !self.catalog.try_lock(&name).await? {
            self.check_open()?;
            sleep(pause).await;
            pause = RETRY.min(pause * 3 / 2);
        }
        Ok(lock)
    }

    /// `None` if another replica has it.
    pub(super) async fn lock_if_free(self: &Arc<Self>, name: String) -> Result<Option<Lock>> {
        let mut lock = self.own_lock(&name).await;
        if lock.shared.is_some() && !self.catalog.try_lock(&name).await? {
            lock.shared = None;
            return Ok(None);
        }
        Ok(Some(lock))
    }

    /// A query to a database that has vanished would wait for ever.
    pub(super) async fn unless_cut_off<T>(&self, work: impl Future<Output = Result<T>>) -> Result<T> {
        tokio::select! {
            done = work => done,
            () = self.await_contact(false) => Err(Code::Unavailable.because("the database stopped answering")),
        }
    }

    /// Waits out an outage. What is left when the replica stops falls to the others.
    pub(super) async fn insist<F: Future<Output = Result<()>>>(&self, attempt: impl Fn() -> F) -> Result<()> {
        loop {
            match attempt().await {
                Err(fault) if fault.code == Code::Unavailable && self.check_open().is_ok() => {
                    sleep(RETRY).await
                }
                done => return done,
            }
        }
    }

    /// The same, but after a moment it goes on without its caller.
    pub(super) async fn insist_soon<F>(
        self: &Arc<Self>,
        attempt: impl Fn(Arc<Service>) -> F + Send + Sync + 'static,
    ) where
        F: Future<Output = Result<()>> + Send,
    {
        let service = self.clone();
        let _ = timeout(SOON, tokio::spawn(async move { service.insist(|| attempt(service.clone())).await }))
            .await;
    }

    /// Starts it unless it is in hand, or has just failed. `what` reads after "cannot".
    pub(super) fn chore(
        self: &Arc<Self>,
        what: String,
        work: impl Future<Output = Result<()>> + Send + 'static,
    ) {
        if self.check_open().is_err() || !self.chores.lock().insert(what.clone()) {
            return;
        }
        let (service, work) = (self.clone(), tokio::spawn(work));
        tokio::spawn(async move {
            if let Err(fault) = work.await.unwrap_or_else(|panic| Err(Code::Internal.because(panic))) {
                tracing::warn!("cannot {what}: {fault}");
                sleep(CHORE_RETRY).await;
            }
            service.chores.lock().remove(&what);
        });
    }

    /// A chore that a stopping service waits for.
    pub(super) fn changing_chore(
        self: &Arc<Self>,
        what: String,
        work: impl Future<Output = Result<()>> + Send + 'static,
    ) {
        let service = self.clone();
        self.chore(what, async move { service.change(work).await });
    }

    pub(super) async fn beat(&self) -> Result<()> {
        let closed = self.fleet().map(|fleet| Vec::from_iter(fleet.closed.iter().map(ToString::to_string)));
        let beaten = self.catalog.beat(&closed.unwrap_or_default().join(" ")).await;
        beaten.inspect(|()| self.note_contact(true))
    }

    fn note_contact(&self, is_up: bool) {
        DATABASE_UP.set(is_up.into());
        self.in_touch_since.send_if_modified(|since| {
            let was_up = since.is_some();
            *since = is_up.then(|| since.unwrap_or_else(Instant::now));
            was_up != is_up
        });
    }

    pub(super) async fn keep_beating(self: Arc<Self>, patience: Duration) {
        while !self.stopped.is_cancelled() {
            if timeout(patience / 3, self.beat()).await != Ok(Ok(())) {
                self.note_contact(false);
            }
            sleep(RETRY.min(patience / 6)).await;
        }
    }

    /// Returns once the database does, or does not, answer this replica.
    pub(crate) async fn await_contact(&self, is_up: bool) {
        let _ = self.in_touch_since.subscribe().wait_for(|since| since.is_some() == is_up).await;
    }

    /// Silence proves nothing unless the database has been there to hear.
    pub(super) async fn find_the_dead(&self) -> Result<()> {
        let Ok(fleet) = self.fleet() else { return Ok(()) };
        if self.in_touch_since.borrow().is_none_or(|since| since.elapsed() < fleet.node_timeout) {
            return Ok(());
        }
        self.catalog.remove_replicas(Some(fleet.node_timeout.as_micros() as i64)).await?;
        match self.catalog.lose_silent_nodes().await? {
            0 => {}
            lost => tracing::warn!("{lost} sandboxes are lost, since their nodes do not answer"),
        }
        Ok(())
    }
}
