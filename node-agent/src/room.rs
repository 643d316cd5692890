//! The node's last word on admission: the memory that is set aside for its sandboxes, and that which is really free.

use crate::{Result, host};
use coppice_proto::{
    Code,
    node::{Load, Spec},
    reserved_bytes,
};
use parking_lot::Mutex;
use std::{
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    time::Duration,
};
use tokio::{
    sync::{Notify, watch},
    time::timeout,
};

/// What a VM that has just started is expected to take.
pub const START_BYTES: u64 = 48 << 20;
const START_PATIENCE: Duration = Duration::from_secs(30);
const WAKE_PATIENCE: Duration = Duration::from_secs(10);

pub struct Room {
    pub memory_bytes: u64,
    pub overcommit: f64,
    pub parks: bool,
    load: Mutex<Load>,
    /// What starts and wakes may still take, as last measured.
    spare: watch::Sender<u64>,
    line: tokio::sync::Mutex<()>,
    /// By those that wait for it.
    wanted: AtomicU64,
    /// While it is set, guests stand still, so that they do not outgrow those that are being parked.
    pub brake: watch::Sender<bool>,
    /// Told when room comes free that someone may be waiting for.
    freed: Arc<Notify>,
}

/// One sandbox's part, until it is dropped.
pub struct Share {
    room: Arc<Room>,
    bytes: u64,
    is_starting: bool,
}

fn no_room() -> coppice_proto::Fault {
    Code::NoRoom.because("the node is out of memory; pause or remove a sandbox")
}

impl Room {
    pub fn new(memory_bytes: u64, overcommit: f64, parks: bool, freed: Arc<Notify>) -> Arc<Room> {
        let ((load, line, wanted, brake), spare) = (Default::default(), watch::Sender::new(u64::MAX));
        Arc::new(Room { memory_bytes, overcommit, parks, load, spare, line, wanted, brake, freed })
    }

    pub fn wanted(&self) -> u64 {
        self.wanted.load(Relaxed)
    }

    pub fn measured(&self, spare: u64, parkable_bytes: u64) {
        self.spare.send_replace(spare);
        let mut load = self.load.lock();
        if std::mem::replace(&mut load.parkable_bytes, parkable_bytes) < parkable_bytes
            && load.reserved_bytes > self.memory_bytes / 2
        {
            self.freed.notify_one();
        }
    }

    /// Takes turns, and goes on after `patience` even without the memory.
    async fn claim(&self, bytes: u64, patience: Duration) {
        struct Wish<'a>(&'a AtomicU64, u64);
        impl Drop for Wish<'_> {
            fn drop(&mut self) {
                self.0.fetch_sub(self.1, Relaxed);
            }
        }
        self.wanted.fetch_add(bytes, Relaxed);
        let (_wish, mut spare) = (Wish(&self.wanted, bytes), self.spare.subscribe());
        let first = async {
            let first = self.line.lock().await;
            let _ = spare.wait_for(|spare| *spare >= bytes).await;
            first
        };
        let _first = timeout(patience, first).await;
        self.spare.send_modify(|spare| *spare = spare.saturating_sub(bytes));
    }

    pub async fn await_start(&self) -> Result<()> {
        timeout(START_PATIENCE, self.claim(START_BYTES, Duration::MAX)).await.map_err(|_| no_room())
    }

    /// It is never refused. If it goes on without the memory, another sandbox is parked for it.
    pub async fn await_wake(&self, bytes: u64) {
        self.claim(bytes, WAKE_PATIENCE).await
    }

    pub fn load(&self) -> Load {
        Load { available_bytes: host::memory("MemAvailable"), ..*self.load.lock() }
    }

    pub fn admit(self: &Arc<Self>, spec: &Spec) -> Result<Share> {
        let share = self.take(spec);
        let Load { reserved_bytes, parkable_bytes, .. } = *self.load.lock();
        if reserved_bytes > self.memory_bytes + parkable_bytes || !(self.parks || host::has_room_for(0)) {
            return Err(no_room());
        }
        Ok(share)
    }

    /// For a VM that is running already.
    pub fn take(self: &Arc<Self>, spec: &Spec) -> Share {
        let limit = spec.shape.unwrap_or_default().memory_bytes;
        let (bytes, mut load) =
            (reserved_bytes(limit, spec.memory_request_bytes, self.overcommit), self.load.lock());
        load.reserved_bytes += bytes;
        load.sandboxes += 1;
        load.starting += 1;
        Share { room: self.clone(), bytes, is_starting: true }
    }
}

impl Share {
    pub fn started(mut self) -> Share {
        self.room.load.lock().starting -= u64::from(std::mem::take(&mut self.is_starting));
        self
    }
}

impl Drop for Share {
    fn drop(&mut self) {
        let mut load = self.room.load.lock();
        if load.reserved_bytes > self.room.memory_bytes / 2 {
            self.room.freed.notify_one();
        }
        load.reserved_bytes -= self.bytes;
        load.sandboxes -= 1;
        load.starting -= u64::from(self.is_starting);
    }
}
