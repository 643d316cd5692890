//! Calls into a sandbox, which its node passes to its guest.

use super::{Service, fleet::refusal};
use crate::{Result, catalog::SandboxRow};
use bytes::Bytes;
use coppice_proto::{
    Code, Fault,
    guest::{Request, reply, request::Call},
    node::{self, CallHead, CallInput, State, call_input::Kind},
    refusals,
};
use futures_util::{
    FutureExt, StreamExt, TryStreamExt,
    stream::{self, BoxStream},
};
use std::{future::ready, sync::Arc, time::Instant};
use tokio::sync::oneshot;

pub use refusals::unexpected;

/// An error marks bytes that were cut short.
pub type ByteStream = BoxStream<'static, Result<Bytes>>;
pub type Replies = BoxStream<'static, Result<reply::Kind>>;

const PIECE: usize = 256 << 10;
const MAX_ATTEMPTS: u32 = 3;

/// In the catalog's unit. The guest gives it, so it can be any, and must still be a date.
pub fn guest_time(unix_micros: u64) -> i64 {
    unix_micros.min(200_000_000_000 * crate::SECOND as u64) as i64
}

/// One generation of a sandbox, or whichever is current.
#[derive(Clone)]
pub(super) struct Target {
    pub sandbox: String,
    pub generation: Option<u64>,
    /// Where its VM is thought to be, and in which epoch.
    place: Option<(String, i64)>,
    /// A call that could change it ends its use of the step cache.
    pub follows_steps: bool,
    pub is_recorded: bool,
}

impl Target {
    pub fn of(row: &SandboxRow) -> Target {
        let options = row.spec.options();
        let has_vm = row.holds == 1 && (row.moving == 0 || row.is(State::Running));
        Target {
            sandbox: row.spec.id.clone(),
            generation: None,
            place: has_vm.then(|| (row.node.clone(), row.epoch)),
            follows_steps: !options.step_cache.is_empty(),
            is_recorded: options.record,
        }
    }

    pub fn as_it_is(row: &SandboxRow) -> Target {
        Target { generation: Some(row.generation as u64), ..Target::of(row) }
    }

    pub fn in_generation(self, generation: u64) -> Target {
        Target { generation: Some(generation), ..self }
    }

    /// Its node is looked up anew.
    pub fn wherever(self) -> Target {
        Target { place: None, ..self }
    }
}

fn may_have_moved(fault: &Fault) -> bool {
    matches!(fault.code, Code::SandboxPaused | Code::SandboxNotFound | Code::NodeLost)
}

/// A body that fails ends the input without its `end`.
fn input(head: CallHead, body: ByteStream) -> BoxStream<'static, CallInput> {
    let pieces = |bytes: Bytes| {
        let starts = (0..bytes.len()).step_by(PIECE);
        stream::iter(
            starts.map(move |start| Ok(Kind::Body(bytes.slice(start..bytes.len().min(start + PIECE))))),
        )
    };
    let [head, end] = [Kind::Head(head), Kind::End(node::Empty {})].map(|kind| stream::iter([Ok(kind)]));
    let input = head.chain(body.map_ok(pieces).try_flatten()).chain(end);
    input
        .take_while(|kind: &Result<Kind>| ready(kind.is_ok()))
        .map(|kind| CallInput { kind: kind.ok() })
        .boxed()
}

impl Service {
    /// It follows a sandbox that is moving. Once the guest has the call, a move ends it with `unavailable`.
    pub(super) async fn call(
        self: &Arc<Self>,
        target: Target,
        call: Call,
        mut body: Option<ByteStream>,
    ) -> Result<Replies> {
        let (Target { sandbox, generation, mut place, follows_steps, .. }, mut attempts) = (target, 0);
        if follows_steps && call.could_change() {
            self.catalog.leave_steps(&sandbox).await?;
        }
        let (replies, epoch) = loop {
            if let Some((node, epoch)) = place {
                let head = CallHead {
                    sandbox: sandbox.clone(),
                    generation,
                    request: Some(Request { call: Some(call.clone()) }),
                };
                attempts += 1;
                match self.call_on(&node, head, &mut body).await {
                    Err(fault) if may_have_moved(&fault) && attempts < MAX_ATTEMPTS => {}
                    replies => break (replies?, epoch),
                }
            }
            let row = self.arrived(&sandbox).await?;
            if generation.is_some_and(|it| it != row.generation as u64) {
                return Err(refusals::rewound());
            }
            place = Some(Target::of(&row).place.ok_or_else(|| refusal(&row))?);
        };
        let service = self.clone();
        let explain = move |fault: Fault| {
            let (service, sandbox) = (service.clone(), sandbox.clone());
            async move {
                let has_moved = may_have_moved(&fault)
                    && service.row(&sandbox).await.is_ok_and(|it| it.moving == 1 || it.epoch != epoch);
                Err(if has_moved {
                    Code::Unavailable.because("the sandbox has moved to another node; attach again")
                } else {
                    fault
                })
            }
        };
        Ok(replies.or_else(explain).boxed())
    }

    /// The body is taken only once the node has accepted the call, so that another can be tried.
    async fn call_on(&self, node: &str, head: CallHead, body: &mut Option<ByteStream>) -> Result<Replies> {
        let is_visit = matches!(head.request, Some(Request { call: Some(Call::Dial(_)) }));
        let began = Instant::now();
        let (replies, accepted) = loop {
            let mut client =
                if is_visit { self.node_for_visitors(node).await? } else { self.node(node).await? };
            let (accepted, later) = oneshot::channel::<ByteStream>();
            let held_back = match body {
                Some(_) => stream::once(later).map_err(|_| unexpected()).try_flatten().boxed(),
                None => stream::empty().boxed(),
            };
            // Boxed, because the compiler cannot show that a future generic over a boxed stream is `Send`.
            match client.call(input(head.clone(), held_back)).boxed().await {
                Err(status) if self.waits_again(node, &status, began).await => {}
                replies => break (replies?.into_inner(), accepted),
            }
        };
        let _ = body.take().map(|body| accepted.send(body));
        Ok(replies.map(|reply| reply?.kind.ok_or_else(unexpected)).boxed())
    }
}
