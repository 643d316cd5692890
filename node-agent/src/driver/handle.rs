//! How the rest of the node reaches a sandbox's driver.

use crate::{Result, grant::Keeper, log::Log, pool::Warm, pulse::Pulse, room::Share};
use coppice_link::Link;
use coppice_proto::{
    Code, Id,
    node::{Activity, Captured, Deleted, Shape, SnapshotKey, Status},
    refusals,
};
use std::sync::{Arc, OnceLock};
use tokio::sync::{Semaphore, mpsc, oneshot, watch};
use tokio_util::sync::CancellationToken;
use tracing::Span;

pub enum Request {
    Start {
        from: SnapshotKey,
        cold_boot: bool,
        /// A VM that has been restored from it already.
        warm: Option<Box<Warm>>,
        share: Share,
    },
    Snapshot {
        id: Id,
        disk_only: bool,
    },
    Pause {
        id: Id,
        disk_only: bool,
    },
    Resume {
        cold_boot: bool,
        revision: u64,
    },
    Rewind {
        to: SnapshotKey,
        cold_boot: bool,
        revision: u64,
    },
    /// Gives the status a new revision, in any state.
    Settle,
    /// Captures a running sandbox's disks for the node's own use, and leaves its head as it is.
    Peek(Id),
    /// Wakes a parked sandbox, and tells whether a call would be taken once all before it is done.
    Call,
    /// It does nothing to a sandbox that has no VM.
    Chore(Chore),
}

/// What the node does to a sandbox for its own memory's sake.
#[derive(Clone, Copy)]
pub enum Chore {
    Note(Activity),
    /// Takes back what the guest has freed.
    Squeeze {
        own_bytes: u64,
    },
    /// With the link's traffic, it is a waiting sandbox. Any other goes on by itself when there is room.
    Park {
        unless_stirred: Option<u32>,
        bytes: u64,
    },
}

pub type Job = (Request, Span, oneshot::Sender<Result<Captured>>);

#[derive(Default)]
pub struct Deletion {
    pub asked: CancellationToken,
    /// Why the volumes may lack the sandbox's last writes.
    pub unsaved: OnceLock<String>,
}

/// What others see of a driver.
#[derive(Clone)]
pub struct Handle {
    pub(super) jobs: mpsc::Sender<Job>,
    pub(super) published: watch::Receiver<(Status, Option<Link>)>,
    pub(super) deletion: Arc<Deletion>,
    pub shape: Shape,
    pub log: Log,
    pub keeper: Arc<Keeper>,
    /// For connections into the guest.
    pub dials: Arc<Semaphore>,
    pub pulse: Arc<Pulse>,
    pub reserved_bytes: u64,
    pub may_park: bool,
}

impl Handle {
    pub fn status(&self) -> Status {
        self.published.borrow().0.clone()
    }

    pub fn activity(&self) -> Activity {
        self.published.borrow().0.activity()
    }

    pub fn traffic(&self) -> u32 {
        self.published.borrow().1.as_ref().map_or(0, Link::traffic)
    }

    pub async fn deleted(&self) {
        self.deletion.asked.cancelled().await
    }

    pub async fn ask(&self, request: Request) -> Result<Captured> {
        let deleted = || refusals::deleted(&self.status().id);
        let (answer, answered) = oneshot::channel();
        self.jobs.try_send((request, Span::current(), answer)).map_err(|error| match error {
            mpsc::error::TrySendError::Full(_) => {
                Code::Overloaded.because("too many requests are waiting for this sandbox")
            }
            mpsc::error::TrySendError::Closed(_) => deleted(),
        })?;
        answered.await.map_err(|_| deleted())?
    }

    /// The link and its generation. If there is none, this waits for any change in progress and says why.
    pub async fn link(&self, generation: Option<u64>) -> Result<(Link, u64)> {
        loop {
            let (status, link) = self.published.borrow().clone();
            if generation.is_some_and(|generation| generation != status.generation) {
                return Err(refusals::rewound());
            }
            match link.filter(|link| !link.is_ended()) {
                Some(link) => return Ok((link, status.generation)),
                None => self.ask(Request::Call).await?,
            };
        }
    }

    pub fn begin_delete(&self) {
        self.deletion.asked.cancel();
    }

    pub fn is_deleted(&self) -> bool {
        self.deletion.asked.is_cancelled()
    }

    /// Abandons whatever the driver is doing, and returns once the VM is gone and its volumes are saved.
    pub async fn delete(&self) -> Deleted {
        self.begin_delete();
        self.jobs.closed().await;
        Deleted { unsaved: self.deletion.unsaved.get().cloned() }
    }
}
