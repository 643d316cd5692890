//! A turn's line to the replica, which is all that a component or the built-in loop can reach.

use coppice_proto::agent::{Act, Failure, Outcome, act::Kind};
use prost::Message;
use tokio::sync::mpsc::{Receiver, Sender};

pub const MAX_ACT: usize = 8 << 20;

pub struct Line {
    pub acts: Sender<Result<Act, tonic::Status>>,
    pub outcomes: Receiver<Outcome>,
}

fn hung_up() -> Failure {
    Failure::new("cancelled", "the replica has hung up")
}

impl Line {
    fn send(&self, kind: Kind) -> Result<(), Failure> {
        let act = Act { kind: Some(kind) };
        if act.encoded_len() > MAX_ACT {
            return Err(Failure::new("too_large", format!("it sent over {} MiB at once", MAX_ACT >> 20)));
        }
        self.acts.blocking_send(Ok(act)).map_err(|_| hung_up())
    }

    /// The outer failure ends the turn, and the inner one is the agent's to handle.
    pub fn ask(&mut self, kind: Kind) -> Result<Result<Outcome, Failure>, Failure> {
        self.send(kind)?;
        let mut outcome = self.outcomes.blocking_recv().ok_or_else(hung_up)?;
        Ok(outcome.failure.take().map_or(Ok(outcome), Err))
    }

    pub fn check(&self) -> Result<(), Failure> {
        if self.outcomes.is_closed() { Err(hung_up()) } else { Ok(()) }
    }

    pub fn end(&self, ending: Result<String, Failure>) {
        let sent = self.check().and_then(|()| self.send(ending.map_or_else(Kind::Failure, Kind::Report)));
        if let (Err(failure), Ok(())) = (sent, self.check()) {
            let _ = self.send(Kind::Failure(failure));
        }
    }
}
