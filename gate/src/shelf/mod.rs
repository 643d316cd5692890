//! The replies that a gate keeps in the store: package files for the team, and all of them for a recording.

mod copy;
mod downloads;
mod tape;

pub(crate) use downloads::Found;

use crate::Gate;
use coppice_proto::{Locks, node::Options};
use coppice_store::parcels::Parcels;
use parking_lot::Mutex;
use std::{
    collections::HashMap,
    sync::{
        Arc,
        atomic::{AtomicU64, AtomicUsize},
    },
    time::Duration,
};
use tokio::sync::Semaphore;

/// For one request to the store. After that the gate does without.
const PATIENCE: Duration = Duration::from_secs(20);
/// How many long replies one gate may have on their way to or from the store. Each takes a few MiB of memory.
const LONG_AT_ONCE: usize = 16;

/// What all the gates of one node share.
pub struct Shelf {
    parcels: Parcels,
    /// By object. The downloads that are on their way.
    filling: Locks,
}

/// One gate's use of it.
pub(crate) struct Keeping {
    shelf: Arc<Shelf>,
    team: String,
    has_downloads: bool,
    /// The recording that it adds to, or answers from.
    tape: Option<String>,
    is_replay: bool,
    /// How often each request has been made.
    counts: Mutex<HashMap<String, u32>>,
    requests: AtomicUsize,
    stored_bytes: AtomicU64,
    long: Arc<Semaphore>,
}

impl Shelf {
    pub fn new(parcels: Parcels) -> Arc<Shelf> {
        Arc::new(Shelf { parcels, filling: Locks::default() })
    }
}

impl Gate {
    pub fn keeping(self, shelf: &Arc<Shelf>, options: &Options) -> Gate {
        let is_replay = !options.replays.is_empty();
        let tape = match is_replay {
            true => Some(options.replays.clone()),
            false => options.record.then(|| self.charter().mandate.holder.clone()),
        };
        let (shelf, team, has_downloads) = (shelf.clone(), self.team.clone(), options.download_cache);
        let ((counts, requests, stored_bytes), long) =
            (Default::default(), Semaphore::new(LONG_AT_ONCE).into());
        let keeping =
            Keeping { shelf, team, has_downloads, tape, is_replay, counts, requests, stored_bytes, long };
        Gate { keeping: (has_downloads || keeping.tape.is_some()).then(|| keeping.into()), ..self }
    }

    /// It then resolves and dials nothing, whatever its grant.
    pub(crate) fn is_replay(&self) -> bool {
        self.keeping.as_ref().is_some_and(|it| it.is_replay)
    }
}
