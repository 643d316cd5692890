//! How many VMs each pool should have. There is no I/O and no clock here.

use std::{
    collections::VecDeque,
    time::{Duration, Instant},
};

pub const MAX_SIZE: usize = 4096;
/// Demand is the most creates that came within one `WINDOW`, in the last `MEMORY`.
const WINDOW: Duration = Duration::from_secs(10);
const MEMORY: Duration = Duration::from_secs(300);

/// The reasons for a pool to have VMs.
#[derive(Default)]
pub struct Want {
    pub set: Option<u32>,
    /// When each hinted create is no longer expected.
    hints: VecDeque<Instant>,
    /// When each window began, and its creates.
    windows: VecDeque<(Instant, u32)>,
}

impl Want {
    pub fn hint(&mut self, count: u32, until: Instant) {
        self.hints.extend(std::iter::repeat_n(until, (count as usize).min(MAX_SIZE - self.hints.len())));
    }

    pub fn note_create(&mut self, now: Instant) {
        self.hints.pop_front();
        match self.windows.back_mut() {
            Some((began, count)) if now - *began < WINDOW => *count += 1,
            _ => self.windows.push_back((now, 1)),
        }
    }

    /// The size that it asks for at each rank: as set, then with its hints, then by demand.
    pub fn sizes(&mut self, now: Instant) -> [u32; 3] {
        self.hints.retain(|until| *until > now);
        self.windows.retain(|(began, _)| now - *began < MEMORY);
        let counts = || self.windows.iter().map(|(_, count)| *count);
        // One create is not yet a habit.
        let demand = counts().max().filter(|_| self.set.is_none() && counts().sum::<u32>() > 1);
        let set = self.set.unwrap_or(0);
        [set, set + self.hints.len() as u32, demand.unwrap_or(0).min(MAX_SIZE as u32)]
    }

    pub fn is_forgotten(&self) -> bool {
        self.set.is_none() && self.hints.is_empty() && self.windows.is_empty()
    }
}

/// The sizes of a pool that serves all of these wants.
pub fn combined(wants: impl Iterator<Item = [u32; 3]>) -> [u32; 3] {
    wants.fold([0; 3], |sum, [set, hinted, demand]| {
        [sum[0] + set, sum[1] + hinted, sum[2] + hinted.max(demand)]
    })
}

/// What pools may take in all, when they hold `held` and the host has `available` left of `total`.
pub fn allowance(budget: u64, held: u64, available: u64, total: u64) -> u64 {
    let left_free = (total / 10).max(2 * crate::host::MEMORY_RESERVE);
    budget.min((held + available).saturating_sub(left_free))
}

/// Each pool is its sizes by rank and the cost of one VM. Within a rank, they take turns at the memory.
pub fn share(pools: &[([u32; 3], u64)], mut memory: u64) -> Vec<u32> {
    let mut targets = vec![0; pools.len()];
    for rank in 0..3 {
        let mut hungry: VecDeque<_> = (0..pools.len()).collect();
        while let Some(index) = hungry.pop_front() {
            let (sizes, cost) = pools[index];
            if targets[index] < sizes[rank] && cost <= memory {
                (targets[index], memory) = (targets[index] + 1, memory - cost);
                hungry.push_back(index);
            }
        }
    }
    targets
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_size_follows_the_recent_peak_and_hints_until_they_lapse() {
        let (mut want, start) = (Want::default(), Instant::now());
        let at = |seconds| start + Duration::from_secs(seconds);
        want.note_create(at(0));
        assert_eq!(want.sizes(at(0)), [0, 0, 0]);
        want.hint(7, at(100));
        [1, 2, 20, 21].into_iter().for_each(|second| want.note_create(at(second)));
        assert_eq!(
            [30, 101, 301, 321].map(|second| want.sizes(at(second))),
            [[0, 3, 3], [0, 0, 3], [0, 0, 2], [0; 3]]
        );
        assert!(want.is_forgotten());

        want.set = Some(1);
        [400, 401, 402].into_iter().for_each(|second| want.note_create(at(second)));
        assert_eq!(want.sizes(at(403)), [1, 1, 0]);
    }

    #[test]
    fn memory_goes_by_rank_and_evenly_and_is_given_back_under_pressure() {
        let pools = [([0, 0, 100], 1), ([0, 0, 100], 1), ([0, 2, 0], 1), ([3, 0, 0], 2)];
        assert_eq!([12, 7, 0].map(|memory| share(&pools, memory)), [[2, 2, 2, 3], [0, 0, 1, 3], [0; 4]]);
        let with_available =
            |mebibytes: u64| allowance(1000 << 20, 800 << 20, mebibytes << 20, 10_000 << 20) >> 20;
        assert_eq!([5000, 1000, 500, 100].map(with_available), [1000, 800, 300, 0]);
    }
}
