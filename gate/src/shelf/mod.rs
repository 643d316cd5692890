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
    sync::{Arc, atomic::AtomicU64},
    time::Duration,
};

/// For one request to the store. After that the gate does without.
const PATIENCE: Duration = Duration::from_secs(20);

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
    stored_bytes: AtomicU64,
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
        let (counts, stored_bytes) = Default::default();
        let keeping = Keeping { shelf, team, has_downloads, tape, is_replay, counts, stored_bytes };
        Gate { keeping: (has_downloads || keeping.tape.is_some()).then(|| keeping.into()), ..self }
    }

    /// It then resolves and dials nothing, whatever its grant.
    pub(crate) fn is_replay(&self) -> bool {
        self.keeping.as_ref().is_some_and(|it| it.is_replay)
    }
}
