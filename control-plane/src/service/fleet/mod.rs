//! The nodes: who they are, what they report, and which sandbox goes where.
//!
//! A sandbox's row names its node and an epoch, and changes before any node is asked to start a VM. A node
//! that reports another epoch gives that copy up. Whoever starts or stops an existing sandbox holds its lock.

mod identity;
mod moving;
mod nodes;
mod reports;
mod schedule;
mod seats;
mod starting;
mod view;

pub(super) use schedule::Need;
pub(super) use starting::{Restart, need_of, refusal};
pub(super) use view::{Client, View};

use base64::{Engine, prelude::BASE64_STANDARD};
use prost::Message;
use std::{net::SocketAddr, path::PathBuf, time::Duration};

/// The id of the node of `coppice up`.
pub const LOCAL: &str = "local";

pub enum Nodes {
    /// The one node, which lives and dies with this process.
    Local {
        socket: PathBuf,
    },
    Fleet(Fleet),
}

pub struct Fleet {
    /// Names this replica's own audit spool.
    pub spool: String,
    /// What no guest may reach.
    pub closed: Vec<SocketAddr>,
    /// How long a node or replica can be silent before it is taken for dead.
    pub node_timeout: Duration,
    /// How long the gates of a node that is cut off stay open.
    pub offline_time: Duration,
    pub certificate_lifetime: Duration,
}

pub(super) fn encode(message: &impl Message) -> String {
    BASE64_STANDARD.encode(message.encode_to_vec())
}

pub(super) fn decode<T: Message + Default>(text: &str) -> T {
    BASE64_STANDARD.decode(text).ok().and_then(|bytes| T::decode(&*bytes).ok()).unwrap_or_default()
}
