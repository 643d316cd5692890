//! One step of a build. A helper VM gets the disks in its volume slots and runs the builder on them, so the
//! host parses no layer and no filesystem.

use crate::{
    Result,
    attached::{Attached, Source},
    boot, grant,
    guest::{self, link_fault},
    host,
    machine::not_flushed,
    pager,
    runtime::Runtime,
};
use coppice_link::Link;
use coppice_proto::{
    BUILDER_PATH, Code,
    builder::{Outcome, Step},
    framing,
    guest::{Request, Start, Stdin, Target, reply, request::Call},
    node::{Shape, SnapshotKey, StepHead, StepInput, StepOutput, step_input, step_output},
    pager::Slot,
};
use prost::Message;
use std::sync::Arc;
use tokio::{
    io::{AsyncWriteExt, BufReader},
    sync::mpsc,
};
use tonic::Streaming;

const PROCESS: &str = "builder";
const MAX_OUTCOME: usize = 16 << 10;

pub type Outputs = mpsc::Sender<std::result::Result<StepOutput, tonic::Status>>;

pub async fn run(
    runtime: &Arc<Runtime>,
    head: StepHead,
    body: Streaming<StepInput>,
    log: &Outputs,
) -> Result<Outcome> {
    let (spec, step) = (head.spec.unwrap_or_default(), head.step.unwrap_or_default());
    let (template, own) = &runtime.helper;
    let shape = spec.shape.map_or(*own, |asked| Shape {
        cpus: asked.cpus,
        memory_bytes: asked.memory_bytes.min(runtime.max_memory() >> 20 << 20),
        ..*own
    });
    let result = SnapshotKey { scope: spec.team.clone(), id: head.result };
    let slot = |(index, disk)| Slot {
        source: Some(pager::key(disk)),
        bytes: step.limit_bytes,
        write_back: (index == 0).then(|| pager::key(&result)),
    };
    let volumes = head.disks.iter().enumerate().map(slot).collect();
    let source = Source {
        snapshot: boot::prepare(runtime, template, shape).await?,
        shape,
        volumes,
        ..Source::default()
    };
    // The build's timeout ends the wait.
    while !host::has_room_for(0) {
        tokio::time::sleep(std::time::Duration::from_secs(1)).await;
    }
    let (attached, gate) = (Attached::to(runtime, source).await?, grant::gate(runtime, &spec)?);
    let helper = boot::start_helper(runtime, attached, Some(gate), &boot::anonymous(runtime)).await?;

    let (mut helper, outcome) = helper.use_link(async |link| build(link, &step, body, log).await).await?;
    let pager = helper.pager().clone();
    if outcome.failure.is_some() {
        helper.release().await;
        return Ok(outcome);
    }
    if !helper.save_volumes().await? {
        return Err(not_flushed());
    }
    tokio::join!(helper.release(), pager.persist(&result)).1.map(|_| outcome)
}

async fn build(link: &Link, step: &Step, body: Streaming<StepInput>, log: &Outputs) -> Result<Outcome> {
    let target = Target { path: BUILDER_PATH.into(), mode: Some(0o755), ..Target::default() };
    guest::upload(link, Call::WriteFile(target), coppice_images::BUILDER).await?;
    let start = Start {
        id: PROCESS.into(),
        argv: vec![BUILDER_PATH.into()],
        stdin: true,
        follow: true,
        ..Start::default()
    };
    let mut replies = BufReader::new(guest::open(link, &Request { call: Some(Call::Start(start)) }).await?);
    guest::next_reply(&mut replies).await?;

    let outcome = async {
        let mut stdout = Vec::new();
        loop {
            match guest::next_reply(&mut replies).await?.and_then(|reply| reply.kind) {
                Some(reply::Kind::Output(output)) if output.stderr => {
                    let _ =
                        log.send(Ok(StepOutput { kind: Some(step_output::Kind::Log(output.data)) })).await;
                }
                Some(reply::Kind::Output(output)) if stdout.len() < MAX_OUTCOME => stdout.extend(output.data),
                Some(reply::Kind::Exit(exit)) if exit.code == 0 => {
                    break Outcome::decode(&*stdout).map_err(|it| Code::GuestProtocolError.because(it));
                }
                Some(reply::Kind::Exit(exit)) if exit.out_of_memory => {
                    break Err(Code::BuildFailed.because("it ran out of memory"));
                }
                _ => break Err(Code::BuildFailed.because("the builder was killed, or broke")),
            }
        }
    };
    tokio::select! {
        outcome = outcome => outcome,
        Err(fault) = feed(link, step, body) => Err(fault),
    }
}

/// Fails only if the body is cut short. If the builder stops reading, its outcome says why.
async fn feed(link: &Link, step: &Step, mut body: Streaming<StepInput>) -> Result<()> {
    let stdin = Stdin { id: PROCESS.into(), offset: None, close: true };
    let mut stream = guest::open(link, &Request { call: Some(Call::Stdin(stdin)) }).await?;
    framing::send(&mut stream, step).await.map_err(link_fault)?;
    loop {
        match body.message().await?.and_then(|input| input.kind) {
            Some(step_input::Kind::Body(bytes)) if stream.write_all(&bytes).await.is_ok() => {}
            Some(step_input::Kind::Body(_)) => return Ok(()),
            Some(step_input::Kind::End(_)) => break,
            _ => return Err(Code::Internal.because("the step's input was cut short")),
        }
    }
    // The stream must stay open until the guest has passed all of it on.
    let _ = stream.shutdown().await;
    let _ = guest::next_reply(&mut stream).await;
    Ok(())
}
