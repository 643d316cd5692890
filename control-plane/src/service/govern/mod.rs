//! What governs a sandbox or key beside its own grant: the team's policy, budgets, history, delegation,
//! approvals and branches. Gates decide, and this keeps what they share.

mod approvals;
mod branches;
mod budgets;
mod check;
mod delegation;
mod gates;
mod history;
mod holders;
mod ledger;
mod policy;
mod prices;
mod queue;
mod release;
mod webhook;

pub(super) use delegation::Delegation;
pub(super) use history::united;
pub(super) use holders::Holder;
pub(super) use ledger::Unanswered;
pub(super) use webhook::{secret_of, signature};
