//! The audit log. Gates and replicas write to spools, and each record is copied from there to its team's chain.

mod calls;
mod chain;
mod decisions;
mod log;
mod spools;

pub(super) use calls::act;
pub use calls::{ApiCall, describe};
pub use chain::verify_export;
pub(super) use decisions::{Recorded, before_all};
