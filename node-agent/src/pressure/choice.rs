//! Which sandboxes to park. There is no I/O here.

use std::{cmp::Reverse, time::Duration};

// In hundredths of the budget.
/// Past this, parking brings the memory back to the next, but only by those for which it pays.
const HIGH: u64 = 80;
const LOW: u64 = 70;
/// No VM starts past this.
const FULL: u64 = 85;
/// Past this any is parked, and the others stand still meanwhile.
const CRITICAL: u64 = 90;

/// A wait is expected to go on for as long as it has lasted, and must be worth this many times its cost.
pub const PAYOFF: u32 = 10;
const LEAST_COST: Duration = Duration::from_millis(200);
const BYTES_PER_MICROSECOND: u64 = 200;

/// A sandbox that could be parked.
#[derive(Clone, Copy, Default)]
pub struct Tenant {
    pub bytes: u64,
    pub reserved_bytes: u64,
    /// If it is waiting: for how long nothing has stirred in it.
    pub quiet: Option<Duration>,
    /// Since its VM started.
    pub age: Duration,
    /// What its last parking and wake took.
    pub cost: Duration,
}

impl Tenant {
    pub fn pays(&self) -> bool {
        let cost = self.cost.max(LEAST_COST + Duration::from_micros(self.bytes / BYTES_PER_MICROSECOND));
        self.quiet.is_some_and(|quiet| quiet >= cost * PAYOFF)
    }
}

#[derive(Clone, Copy, Default)]
pub struct Pressure {
    pub budget: u64,
    pub used: u64,
    /// By the VMs that wait to start.
    pub wanted: u64,
    /// How much more is set aside than the node has.
    pub excess: u64,
}

impl Pressure {
    fn mark(&self, hundredths: u64) -> u64 {
        self.budget / 100 * hundredths
    }

    pub fn spare(&self) -> u64 {
        self.mark(FULL).saturating_sub(self.used)
    }

    pub fn is_high(&self) -> bool {
        self.used + self.wanted > self.mark(HIGH)
    }

    pub fn is_critical(&self) -> bool {
        self.used > self.mark(CRITICAL)
    }

    pub fn without(&mut self, tenant: &Tenant) {
        self.used = self.used.saturating_sub(tenant.bytes);
        self.excess = self.excess.saturating_sub(tenant.reserved_bytes);
    }

    /// The longest waiter goes first. Last come those that are at work, and of them the one that has had the longest turn.
    pub fn choose(mut self, tenants: &[Tenant]) -> Vec<usize> {
        let (before, mut order) = (self, Vec::from_iter(0..tenants.len()));
        order.sort_by_key(|at| Reverse((tenants[*at].pays(), tenants[*at].quiet, tenants[*at].age)));
        order.retain(|at| {
            let (tenant, demand) = (&tenants[*at], self.used + self.wanted);
            let goes = (before.is_critical() && self.used > self.mark(HIGH))
                || (tenant.quiet.is_some() && self.wanted > 0 && demand > self.mark(FULL))
                || (tenant.pays() && (self.excess > 0 || (before.is_high() && demand > self.mark(LOW))));
            if goes {
                self.without(tenant);
            }
            goes
        });
        order
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Each holds a tenth of the budget, and has waited for so many seconds or is at work.
    fn chosen(pressure: Pressure, waits: &[Option<u64>]) -> Vec<usize> {
        let tenant = |(age, wait): (u64, &Option<u64>)| Tenant {
            bytes: 100,
            reserved_bytes: 100,
            quiet: wait.map(Duration::from_secs),
            age: Duration::from_secs(age),
            cost: Duration::from_secs(1),
        };
        Pressure { budget: 1000, ..pressure }.choose(&Vec::from_iter((0..).zip(waits).map(tenant)))
    }

    #[test]
    fn parking_needs_pressure_and_a_wait_that_pays_until_memory_is_short() {
        let (using, waits) =
            (|used| Pressure { used, ..Pressure::default() }, [Some(20), None, Some(60), Some(2), None]);
        assert_eq!(chosen(using(800), &waits), [0usize; 0]);
        assert_eq!(chosen(using(810), &waits), [2, 0]);
        assert_eq!(chosen(Pressure { excess: 1, ..using(100) }, &waits), [2]);
        assert_eq!(chosen(using(890), &[Some(2), None]), [0usize; 0]);
        assert_eq!(chosen(Pressure { wanted: 500, ..using(890) }, &[Some(2), None]), [0]);
        assert_eq!(chosen(using(1150), &waits), [2, 0, 3, 4]);
    }
}
