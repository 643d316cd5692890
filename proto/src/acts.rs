//! What an agent host and a replica must agree on, beside their messages.

use crate::agent::{Brief, CallModel, Failure, Message, Outcome, SetTrigger};

/// What a message, a call or a tool counts as, beside its texts.
const ITEM_BYTES: usize = 16;

impl Brief {
    /// What the notes, the payload and one reply's results can each take of the built-in loop's context.
    pub fn share(&self) -> usize {
        self.context_bytes as usize / 4
    }
}

impl Message {
    pub fn size(&self) -> usize {
        let calls = self.calls.iter().map(|it| ITEM_BYTES + it.id.len() + it.name.len() + it.arguments.len());
        ITEM_BYTES + self.text.len() + self.call_id.as_ref().map_or(0, String::len) + calls.sum::<usize>()
    }
}

impl CallModel {
    /// What counts against the limit of a context.
    pub fn size(&self) -> usize {
        let tools = self
            .tools
            .iter()
            .map(|it| ITEM_BYTES + it.name.len() + it.description.len() + it.input_schema.len());
        self.messages.iter().map(Message::size).chain(tools).sum()
    }
}

impl SetTrigger {
    pub fn is_cancelling(&self) -> bool {
        [&self.after, &self.at, &self.cron, &self.approval, &self.sandbox, &self.task]
            .iter()
            .all(|it| it.is_none())
    }
}

impl Failure {
    /// The turn is to be run again later.
    pub const HOST_FULL: &str = "host_full";

    pub fn new(code: &str, message: impl std::fmt::Display) -> Failure {
        Failure { code: code.into(), message: message.to_string() }
    }
}

impl From<Failure> for Outcome {
    fn from(failure: Failure) -> Outcome {
        Outcome { failure: Some(failure), ..Outcome::default() }
    }
}
