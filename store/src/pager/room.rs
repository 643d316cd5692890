//! Keeps the disks that fill the work folder's filesystem from taking its last space from the others.

use parking_lot::Mutex;
use std::{
    io,
    path::PathBuf,
    time::{Duration, Instant},
};

const MIB: u64 = 1 << 20;
/// How long a measurement is good for. Writes are subtracted from it meanwhile.
const FRESH: Duration = Duration::from_millis(100);

#[derive(Clone, Copy)]
struct Space {
    total: u64,
    free: u64,
    /// The unsaved bytes of the disk that has most.
    most_unsaved: u64,
}

impl Space {
    /// Whether a disk with this many unsaved bytes may have more.
    ///
    /// Outside the reserve, any may. Its first half is closed to those that hold at least half as much
    /// as the largest, and its second half to all. But a disk that is small beside what is left always
    /// may, so however many there are, they leave some for snapshots.
    fn may_grow(self, unsaved: u64) -> bool {
        let reserve = (self.total / 50).clamp(256 * MIB, 4096 * MIB).min(self.total / 4);
        self.free >= reserve
            || unsaved < self.free / 4
            || (self.free >= reserve / 2 && unsaved < self.most_unsaved / 2)
    }
}

pub struct Room {
    work: PathBuf,
    measured: Mutex<Option<(Instant, Space)>>,
}

impl Room {
    pub fn new(work: PathBuf) -> Room {
        Room { work, measured: Mutex::default() }
    }

    /// Lets a disk that has `unsaved` bytes grow by `bytes`, or says why not.
    pub fn take(&self, bytes: u64, unsaved: u64, most_unsaved: impl FnOnce() -> u64) -> io::Result<()> {
        let mut measured = self.measured.lock();
        let (_, space) = match &mut *measured {
            Some(last) if last.0.elapsed() < FRESH => last,
            stale => {
                let it = rustix::fs::statvfs(&self.work)?;
                let [total, free] =
                    [it.f_blocks, it.f_bavail].map(|blocks| blocks.saturating_mul(it.f_frsize));
                stale.insert((Instant::now(), Space { total, free, most_unsaved: most_unsaved() }))
            }
        };
        let (free, unsaved) = (space.free.saturating_sub(bytes), unsaved + bytes);
        let after = Space { free, most_unsaved: space.most_unsaved.max(unsaved), ..*space };
        if !after.may_grow(unsaved) {
            return Err(io::Error::other(format!(
                "the node's disk is nearly full, with {} MiB free, so writes fail on this disk, which has {} MiB unsaved; free some space on the node, or take a snapshot",
                free / MIB,
                unsaved / MIB
            )));
        }
        *space = after;
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_disks_that_hold_most_are_refused_first() {
        const TIB: u64 = 1 << 20;
        // In MiB: the total, what is free, the most that a disk has unsaved, and what this one has.
        for (sizes, expected) in [
            ([512, 128, 380, 380], true),
            ([512, 127, 380, 380], false),
            ([512, 127, 200, 180], false),
            ([512, 100, 380, 30], true),
            ([512, 60, 380, 68], false),
            ([512, 60, 380, 1], true),
            ([512, 0, 380, 1], false),
            ([8 * TIB, 4096, TIB, TIB], true),
            ([8 * TIB, 4095, TIB, TIB], false),
            ([8 * TIB, 3000, TIB, 50_000], true),
            ([8 * TIB, 2000, TIB, 50_000], false),
            // Something else has filled it.
            ([8 * TIB, 2000, 100, 100], true),
            // A tmpfs with no limit.
            ([0, 0, 100, 100], true),
        ] {
            let [total, free, most_unsaved, unsaved] = sizes.map(|size| size * MIB);
            assert_eq!(Space { total, free, most_unsaved }.may_grow(unsaved), expected, "{sizes:?}");
        }
    }
}
