//! What a gate can tell its node about the sandbox: whether it is waiting, and whether it has done more than read.

use coppice_proto::node;
use parking_lot::Mutex;
use std::sync::{
    Arc, OnceLock,
    atomic::{AtomicUsize, Ordering::Relaxed},
};
use tokio::sync::{mpsc, oneshot};

#[derive(Default)]
pub struct Conduct {
    pub seen: Mutex<node::Conduct>,
    /// Gets one for each model call, whose reply is held back until that is dropped.
    pub turns: OnceLock<mpsc::Sender<oneshot::Sender<()>>>,
    waits: AtomicUsize,
}

/// A call that waits for a model, an approver or a tool, until this is dropped.
pub(crate) struct Wait(Arc<Conduct>);

impl Drop for Wait {
    fn drop(&mut self) {
        self.0.waits.fetch_sub(1, Relaxed);
    }
}

impl Conduct {
    pub fn is_waiting(&self) -> bool {
        self.waits.load(Relaxed) > 0
    }

    pub(crate) fn acted(&self) {
        self.seen.lock().has_acted = true;
    }

    pub(crate) fn failed(&self) {
        self.seen.lock().was_failed = true;
    }

    pub(crate) fn wait(self: &Arc<Self>) -> Wait {
        self.acted();
        self.waits.fetch_add(1, Relaxed);
        Wait(self.clone())
    }

    pub(crate) async fn end_turn(&self) {
        let (done, ended) = oneshot::channel();
        if self.turns.get().is_some_and(|turns| turns.try_send(done).is_ok()) {
            let _ = ended.await;
        }
    }
}
