//! How much of the gate one sandbox may use.

use serde::{Deserialize, Serialize};
use std::num::NonZeroU64;

/// In a grant, what is left out is the node's limit.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Limits {
    pub connections: Option<NonZeroU64>,
    pub requests_per_second: Option<NonZeroU64>,
    /// In each direction.
    pub bytes_per_second: Option<NonZeroU64>,
}

type Limit = Option<NonZeroU64>;

impl Limits {
    /// These, and `other`'s where these have none.
    pub fn or(self, other: Limits) -> Limits {
        self.merge(other, Option::or)
    }

    /// The lower of each.
    pub fn within(self, other: Limits) -> Limits {
        self.merge(other, |a, b| a.into_iter().chain(b).min())
    }

    fn merge(self, other: Limits, pick: fn(Limit, Limit) -> Limit) -> Limits {
        Limits {
            connections: pick(self.connections, other.connections),
            requests_per_second: pick(self.requests_per_second, other.requests_per_second),
            bytes_per_second: pick(self.bytes_per_second, other.bytes_per_second),
        }
    }
}
