//! Tools: the MCP servers that a team has registered, and calls to them along the gate's path.

mod call;
mod local;
mod offer;
mod own;
mod registry;
mod remote;
mod session;
mod user;

pub(super) use call::{Called, Manner};
pub(super) use local::MACHINE_PREFIX;
pub(super) use own::{OWN_SERVER, SPAWN};
pub(super) use user::read_arguments;
pub use user::{ToolRequest, ToolUser};
