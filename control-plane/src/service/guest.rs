//! Calls into a sandbox, which the node passes to its guest.

use super::Service;
use crate::Result;
use bytes::Bytes;
use coppice_proto::{
    Code, Fault,
    guest::{Request, reply, request::Call},
    node::{self, CallHead, CallInput, call_input::Kind},
};
use futures_util::{FutureExt, StreamExt, TryStreamExt, stream, stream::BoxStream};
use std::future::ready;

/// An error marks bytes that were cut short.
pub type ByteStream = BoxStream<'static, Result<Bytes>>;
pub type Replies = BoxStream<'static, Result<reply::Kind>>;

const PIECE: usize = 256 << 10;

pub fn unexpected() -> Fault {
    Code::GuestProtocolError.because("the guest's reply does not fit the call")
}

/// One generation of a sandbox, or whichever is current.
#[derive(Clone)]
pub(super) struct Target {
    pub sandbox: String,
    pub generation: Option<u64>,
}

impl Service {
    pub(super) async fn call(&self, target: Target, call: Call, body: Option<ByteStream>) -> Result<Replies> {
        let mut node = if matches!(call, Call::Dial(_)) { self.ingress.clone() } else { self.node() };
        let head = CallHead {
            sandbox: target.sandbox,
            generation: target.generation,
            request: Some(Request { call: Some(call) }),
        };
        let pieces = |bytes: Bytes| {
            let starts = (0..bytes.len()).step_by(PIECE);
            stream::iter(
                starts.map(move |start| Ok(Kind::Body(bytes.slice(start..bytes.len().min(start + PIECE))))),
            )
        };
        let body = body.unwrap_or_else(|| stream::empty().boxed()).map_ok(pieces).try_flatten();
        // A body that fails ends the input without its `end`.
        let input = stream::iter([Ok(Kind::Head(head))])
            .chain(body)
            .chain(stream::iter([Ok(Kind::End(node::Empty {}))]));
        let input = input
            .take_while(|kind: &Result<Kind>| ready(kind.is_ok()))
            .map(|kind| CallInput { kind: kind.ok() })
            .boxed();
        // Boxed, because the compiler cannot show that a future generic over a boxed stream is `Send`.
        let replies = node.call(input).boxed().await?.into_inner();
        Ok(replies.map(|reply| reply?.kind.ok_or_else(unexpected)).boxed())
    }

    /// A call that has no reply but that it is done.
    pub(super) async fn command(
        &self,
        target: Target,
        call: Call,
        body: Option<ByteStream>,
    ) -> Result<coppice_proto::api::Empty> {
        match self.call(target, call, body).await?.try_next().await? {
            None => Ok(coppice_proto::api::Empty {}),
            Some(_) => Err(unexpected()),
        }
    }
}
