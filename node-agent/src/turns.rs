//! Finding where a sandbox's turns end, and whether each has changed anything. The control plane takes the snapshots.
//!
//! An agent inside the guest ends a turn by calling a model. One outside does so by making no call for a moment.

use crate::{Result, driver::Handle, guest, runtime::Runtime};
use coppice_proto::{
    Code,
    guest::{Empty, request::Call},
    node::{Question, State, question::Kind},
};
use futures_util::FutureExt;
use std::{sync::Arc, time::Duration};
use tokio::{
    sync::mpsc,
    time::{sleep, timeout},
};

const PAUSE: Duration = Duration::from_millis(500);
/// The most that the next call or the model's reply is held back.
const PATIENCE: Duration = Duration::from_secs(30);

/// The generation, the guest's digest and its daemons' CPU time, at the last snapshot.
type Known = Option<(u64, u64, u64)>;

pub async fn follow(runtime: Arc<Runtime>, sandbox: Handle) {
    let ((sender, mut model_calls), mut known) = (mpsc::channel(1), None);
    let _ = sandbox.keeper.gate.conduct.turns.set(sender);
    let pause = async || {
        sandbox.pulse.acted.notified().await;
        loop {
            sleep(PAUSE).await;
            let (turn, beat) = (sandbox.pulse.turn.lock().await, *sandbox.pulse.beat());
            if beat.calls == 0 && beat.called_at.elapsed() >= PAUSE {
                // A later call of this turn has left word too, which must not start another.
                sandbox.pulse.acted.notified().now_or_never();
                return turn;
            }
        }
    };
    loop {
        let (reply, _turn) = tokio::select! {
            () = sandbox.deleted() => return,
            reply = model_calls.recv() => (reply, None),
            turn = pause() => (None, Some(turn)),
        };
        let ended = timeout(PATIENCE, end_turn(&runtime, &sandbox, known, reply.is_some())).await;
        match ended.unwrap_or_else(|_| Err(Code::Unavailable.because("it took too long"))) {
            Ok(now) => known = now,
            Err(fault) => sandbox.log.event(format!("a turn has no snapshot: {fault}")),
        }
    }
}

async fn end_turn(runtime: &Runtime, sandbox: &Handle, known: Known, is_inside: bool) -> Result<Known> {
    if sandbox.status().state() != State::Running {
        return Ok(known);
    }
    let (link, generation) = sandbox.link(None).await?;
    guest::command(&link, Call::Sync(Empty {})).await?;
    let vitals = guest::vitals(&link).await?;
    // An agent inside always uses some CPU. Otherwise that may be a server changing what it has in memory.
    let is_same = known.is_some_and(|(before, digest, cpu_micros)| {
        (before, digest) == (generation, vitals.digest) && (is_inside || cpu_micros == vitals.cpu_micros)
    });
    let question =
        Question { sandbox: sandbox.status().id, kind: Some(Kind::Turn(!is_same)), ..Question::default() };
    runtime.control.clone().consult(question).await?;
    Ok(Some((generation, vitals.digest, vitals.cpu_micros)))
}
