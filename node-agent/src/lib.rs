//! The node agent: it runs this machine's sandboxes for the control plane.
//!
//! Three things are kept apart. [`lifecycle`] decides, with no I/O, whether a request is accepted.
//! A [`driver`] task owns each sandbox and runs accepted requests one at a time. A [`claim`] is one
//! VM's resources, which can be adopted after a restart and released twice without harm.

mod admission;
mod attached;
mod boot;
mod claim;
mod diff;
mod driver;
mod grant;
mod guest;
pub mod host;
mod lifecycle;
mod log;
mod machine;
mod node;
mod pager;
mod pool;
mod prefetch;
mod pressure;
pub mod process;
mod pulse;
mod record;
mod report;
mod room;
mod runtime;
mod service;
mod session;
mod spares;
mod step;
mod stock;
mod turns;
pub mod vmm;
mod warmup;

pub use node::{Config, Limits, Node, VmmChoice, abandon};

use coppice_proto::{Code, Fault, random};
use std::fmt::Display;

type Result<T> = std::result::Result<T, Fault>;

/// Turns an error into a fault that says what was being done.
fn failed<E: Display>(code: Code, doing: impl Display) -> impl FnOnce(E) -> Fault {
    move |error| code.because(format!("{doing}: {error}"))
}
