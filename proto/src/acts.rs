//! What an agent host and a replica must agree on, beside their messages.

use crate::agent::{CallModel, Failure, Message, Outcome};

impl Message {
    pub fn size(&self) -> usize {
        self.text.len() + self.calls.iter().map(|it| it.name.len() + it.arguments.len()).sum::<usize>()
    }
}

impl CallModel {
    /// What counts against the limit of a context.
    pub fn size(&self) -> usize {
        let tools = self.tools.iter().map(|it| it.name.len() + it.description.len() + it.input_schema.len());
        self.messages.iter().map(Message::size).chain(tools).sum()
    }
}

impl Failure {
    pub fn new(code: &str, message: impl std::fmt::Display) -> Failure {
        Failure { code: code.into(), message: message.to_string() }
    }
}

impl From<Failure> for Outcome {
    fn from(failure: Failure) -> Outcome {
        Outcome { failure: Some(failure), ..Outcome::default() }
    }
}
