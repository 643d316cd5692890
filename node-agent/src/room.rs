//! The node's last word on admission: the memory that is set aside for its sandboxes.

use crate::{Result, host};
use coppice_proto::{
    Code,
    node::{Load, Spec},
    reserved_bytes,
};
use parking_lot::Mutex;
use std::sync::Arc;
use tokio::sync::Notify;

pub struct Room {
    pub memory_bytes: u64,
    pub overcommit: f64,
    load: Mutex<Load>,
    /// Told when room comes free that someone may be waiting for.
    freed: Arc<Notify>,
}

/// One sandbox's part, until it is dropped.
pub struct Share {
    room: Arc<Room>,
    bytes: u64,
    is_starting: bool,
}

impl Room {
    pub fn new(memory_bytes: u64, overcommit: f64, freed: Arc<Notify>) -> Arc<Room> {
        Arc::new(Room { memory_bytes, overcommit, load: Mutex::default(), freed })
    }

    pub fn load(&self) -> Load {
        Load { available_bytes: host::memory("MemAvailable"), ..*self.load.lock() }
    }

    pub fn admit(self: &Arc<Self>, spec: &Spec) -> Result<Share> {
        let share = self.take(spec);
        if self.load.lock().reserved_bytes > self.memory_bytes || !host::has_room_for(0) {
            return Err(Code::NoRoom.because("the node is out of memory; pause or remove a sandbox"));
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
