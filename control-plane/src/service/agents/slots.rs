//! A replica's two pools of slots. A call in flight keeps its slot, so the last of each pool are for teams that have none.

use parking_lot::Mutex;
use std::{collections::HashMap, sync::Arc};
use tokio::sync::Notify;

/// One slot in this many is kept back.
const KEPT_BACK: usize = 8;

#[derive(Clone, Copy, PartialEq)]
pub enum Pool {
    Reasoning,
    Executing,
}

/// How many each team has.
type Holdings = HashMap<String, usize>;

#[derive(Default)]
pub struct Pools {
    /// These two are by [`Pool`].
    sizes: [usize; 2],
    held: Mutex<[Holdings; 2]>,
    /// Told when a turn may be able to start.
    pub stirred: Notify,
}

pub struct Slot {
    pub pool: Pool,
    team: String,
    pools: Arc<Pools>,
}

fn has_room(size: usize, held: &Holdings, team: &str) -> bool {
    let kept_back = if held.contains_key(team) { size / KEPT_BACK } else { 0 };
    held.values().sum::<usize>() + kept_back < size
}

impl Pools {
    pub fn new(sizes: [usize; 2]) -> Arc<Pools> {
        Arc::new(Pools { sizes, ..Pools::default() })
    }

    pub fn size(&self) -> usize {
        self.sizes.iter().sum()
    }

    pub fn free(&self) -> [usize; 2] {
        let held = self.held.lock();
        [0, 1].map(|at| self.sizes[at] - held[at].values().sum::<usize>())
    }

    pub fn has_room(&self, pool: Pool, team: &str) -> bool {
        has_room(self.sizes[pool as usize], &self.held.lock()[pool as usize], team)
    }

    pub fn take(self: &Arc<Self>, pool: Pool, team: &str) -> Option<Slot> {
        let held = &mut self.held.lock()[pool as usize];
        has_room(self.sizes[pool as usize], held, team).then(|| {
            *held.entry(team.into()).or_default() += 1;
            Slot { pool, team: team.into(), pools: self.clone() }
        })
    }
}

impl Drop for Slot {
    fn drop(&mut self) {
        self.pools.held.lock()[self.pool as usize].retain(|team, count| {
            *count -= usize::from(*team == self.team);
            *count > 0
        });
        self.pools.stirred.notify_one();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn one_team_cannot_fill_a_pool() {
        let pools = Pools::new([1, 16]);
        let take_all = |team| Vec::from_iter(std::iter::from_fn(|| pools.take(Pool::Executing, team)));
        let taken = ["a", "b", "c", "d"].map(take_all);
        assert_eq!((taken.each_ref().map(Vec::len), pools.free()), ([14, 1, 1, 0], [1, 0]));
        drop(taken);
        assert_eq!(pools.free(), [1, 16]);
        assert!(pools.take(Pool::Reasoning, "a").is_some());
    }
}
