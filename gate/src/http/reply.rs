//! What came of a request: its status, the digest of its reply, and what a model used for it.

use super::Body;
use crate::{Gate, audit::Outcome, ledger::Charge, model::Usage};
use bytes::Bytes;
use coppice_proto::{Id, node::Tokens};
use http_body_util::BodyExt;
use hyper::{
    Response,
    body::{Body as _, Frame, SizeHint},
};
use std::{
    io,
    pin::Pin,
    sync::Arc,
    task::{Context, Poll, ready},
};

/// The status of a reply that could be longer is recorded at once, and the rest at its end.
const SHORT: u64 = 64 << 10;

/// It is recorded when this is dropped, so also if the guest leaves first.
pub(super) struct Ending {
    gate: Arc<Gate>,
    decision: Id,
    outcome: Outcome,
    charge: Option<Charge>,
    /// For a model call, with the length of its request.
    usage: Option<(Usage, u64)>,
    given: Option<Box<blake3::Hasher>>,
}

impl Ending {
    pub fn new(gate: Arc<Gate>, decision: Id, charge: Charge, model_input: Option<u64>) -> Ending {
        let usage = model_input.map(|bytes| (Usage::default(), bytes));
        Ending { gate, decision, outcome: "abandoned".into(), charge: Some(charge), usage, given: None }
    }

    pub fn fail(mut self, error: &io::Error) {
        self.outcome = error.to_string().as_str().into();
        self.gate.conduct.acted();
        // Only the errors of dialling and of the handshake have a kind.
        if let Some(charge) = self.charge.take().filter(|_| error.kind() != io::ErrorKind::Other) {
            charge.refund();
        }
    }

    pub fn watch(
        mut self,
        mut response: Response<Body>,
        kept: impl Send + Unpin + 'static,
    ) -> Response<Body> {
        (self.outcome, self.given) = (response.status().as_str().into(), Some(Box::default()));
        if response.body().size_hint().exact().is_none_or(|length| length > SHORT) {
            self.gate.conclude(&self.decision, std::mem::take(&mut self.outcome));
        }
        if matches!(response.status().as_u16(), 408 | 429 | 500..) {
            self.gate.conduct.acted();
        }
        if response.status().as_u16() >= 400 && self.usage.take().is_some() {
            self.settle(Tokens::default());
        }
        response.extensions_mut().insert(self.decision.clone());
        response.map(|body| Watched { body, ending: self, _kept: kept }.boxed_unsync())
    }

    fn settle(&mut self, tokens: Tokens) {
        self.charge.take().into_iter().for_each(|charge| charge.settle(tokens));
    }

    /// The whole reply has passed.
    fn finish(&mut self) {
        let Some((usage, input)) = self.usage.take() else { return };
        let output = self.given.as_ref().map_or(0, |it| it.count());
        self.outcome.tokens = usage.tokens().map(|it| {
            [it.input, it.output, it.cache_read, it.cache_write].into_iter().fold(0, u64::saturating_add)
        });
        self.settle(usage.tokens().unwrap_or(Tokens { input, output, estimated: true, ..Tokens::default() }));
    }
}

impl Drop for Ending {
    fn drop(&mut self) {
        let outcome = std::mem::take(&mut self.outcome);
        match self.given.as_ref().filter(|it| it.count() > 0) {
            Some(given) => self.gate.conclude(&self.decision, outcome.giving(given)),
            None if outcome.text.is_some() => self.gate.conclude(&self.decision, outcome),
            None => {}
        }
    }
}

struct Watched<K> {
    body: Body,
    ending: Ending,
    _kept: K,
}

impl<K: Unpin> hyper::body::Body for Watched<K> {
    type Data = Bytes;
    type Error = hyper::Error;

    fn poll_frame(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<hyper::Result<Frame<Bytes>>>> {
        let Watched { body, ending, .. } = self.get_mut();
        let frame = ready!(Pin::new(&mut *body).poll_frame(cx));
        match frame.as_ref().map(|it| it.as_ref().map(Frame::data_ref)) {
            Some(Ok(Some(data))) => {
                ending.given.iter_mut().for_each(|it| _ = it.update(data));
                ending.usage.iter_mut().for_each(|it| it.0.read(data));
            }
            Some(Err(_)) => {
                ending.gate.conduct.acted();
                ending.usage = None
            }
            _ => {}
        }
        if frame.is_none() || body.is_end_stream() {
            ending.finish();
        }
        Poll::Ready(frame)
    }

    fn is_end_stream(&self) -> bool {
        self.body.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        self.body.size_hint()
    }
}
