//! Hosted agents. An agent is rows: a holder of a grant, a manifest, triggers, a queue of turns and its memory. The agent
//! host only computes, and each call that a turn makes is made here, through a gate and on a journal.

mod components;
mod deploy;
mod dialects;
mod dispatch;
mod helpers;
mod inbox;
mod journal;
mod manifest;
mod memory;
mod reasoning;
mod schedule;
mod slots;
mod stop;
mod tool_calls;
mod triggers;
mod turn;
mod views;

pub use inbox::Delivery;

use super::{Caller, Service, access::Role, check};
use crate::{Result, catalog::AgentRow};
use coppice_proto::{
    Code, Fault, MAX_MESSAGE,
    agent::{Failure, host_client::HostClient},
    socket,
};
use parking_lot::Mutex;
use slots::Pools;
use std::{collections::HashSet, path::PathBuf, sync::Arc};
use tonic::transport::Channel;

/// Of a message, a delivery, an answer or a report.
const MAX_TEXT: usize = 256 << 10;
const MAX_OPEN_TURNS: i64 = 1000;

pub struct AgentHost {
    pub socket: PathBuf,
    /// How many turns can be with their model or computing at once, and how many in a tool call.
    pub reasoning: usize,
    pub executing: usize,
}

pub(super) struct Agents {
    host: Option<HostClient<Channel>>,
    pools: Arc<Pools>,
    /// Those whose turns this replica is running.
    running: Mutex<HashSet<String>>,
}

impl Agents {
    pub fn new(host: Option<AgentHost>) -> Agents {
        Agents {
            pools: Pools::new(host.as_ref().map_or([0; 2], |it| [it.reasoning, it.executing])),
            host: host
                .map(|it| HostClient::new(socket::channel(it.socket)).max_decoding_message_size(MAX_MESSAGE)),
            running: Default::default(),
        }
    }

    /// A turn may be able to start.
    fn stir(&self) {
        self.pools.stirred.notify_one();
    }

    fn host(&self) -> Result<HostClient<Channel>> {
        let missing =
            "this server has no agent host; install coppice-agent-host beside coppice, and start it again";
        self.host.clone().ok_or_else(|| Code::Unsupported.because(missing))
    }
}

fn failure_of(fault: Fault) -> Failure {
    Failure::new(fault.code.name(), fault.message)
}

fn digest(bytes: impl AsRef<[u8]>) -> String {
    blake3::hash(bytes.as_ref()).to_string()
}

/// At most `most` bytes of it, and then how much is left out.
fn clip(mut text: String, most: usize) -> String {
    if text.len() > most {
        let end = text.floor_char_boundary(most);
        text.replace_range(end.., &format!("\n[{} more bytes]", text.len() - end));
    }
    text
}

impl Service {
    async fn agent(&self, id: &str) -> Result<AgentRow> {
        self.catalog
            .agent(id)
            .await?
            .ok_or_else(|| Code::AgentNotFound.because(format!("agent {id} has been removed")))
    }
}

impl Caller {
    pub(super) async fn agent(&self, id_or_name: &str) -> Result<AgentRow> {
        let found = if check::is_name(id_or_name) {
            self.service.catalog.find_agent(&self.team, id_or_name).await?
        } else {
            None
        };
        let missing = || {
            Code::AgentNotFound
                .because(format!("no agent {}; `coppice agent ls` lists them", check::quoted(id_or_name)))
        };
        found.inspect(|row| self.call.is_about(&row.id)).ok_or_else(missing)
    }

    /// Whoever can instruct an agent has its grant, and whoever can read its turns has what it has read.
    async fn may_act_for(&self, agent: &str) -> Result<bool> {
        let is_member = self.access.role >= Role::Member;
        let Some(ceiling) = self.access.ceiling.as_ref().filter(|_| is_member) else { return Ok(is_member) };
        let is_heir = self.service.catalog.line_of(agent).await?.iter().any(|it| it.id == self.access.key.id);
        Ok(is_heir && !ceiling.is_widened_by(&self.service.holder(agent).await?.grant))
    }

    async fn own_agent(&self, id_or_name: &str) -> Result<AgentRow> {
        self.need(Role::Member)?;
        let row = self.agent(id_or_name).await?;
        match self.may_act_for(&row.id).await? {
            true => Ok(row),
            false => Err(Code::PermissionDenied.because(
                "a key with a ceiling can act only for the agents that descend from it and are within that",
            )),
        }
    }
}
