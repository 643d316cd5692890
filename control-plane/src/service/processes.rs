//! Processes in a sandbox. A process's public id is the guest's own, behind its generation: `g3p…`.

use super::{
    Caller, check,
    guest::{Replies, Target, unexpected},
};
use crate::{Result, catalog::NewSandbox, service::access::Role};
use coppice_proto::{
    Code, Fault, Id,
    api::{self, process_event::Event},
    guest::{self, reply::Kind, request::Call},
};
use futures_util::{
    StreamExt, TryStreamExt,
    stream::{self, BoxStream},
};
use std::time::{Duration, Instant};

/// More than a guest keeps.
pub(super) const MAX_LISTED: usize = 2048;
pub(super) const MAX_LISTED_BYTES: usize = 8192;
/// How long a reader waits for a node agent that is restarting.
const REATTACH: Duration = Duration::from_secs(60);
const REATTACH_PAUSE: Duration = Duration::from_millis(250);
const TIMED_OUT: i32 = 124;

pub(super) fn exit(exit: guest::Exit) -> api::Exit {
    let guest::Exit { code, signal, timed_out, out_of_memory, .. } = exit;
    api::Exit {
        exit_code: if timed_out { TIMED_OUT } else { code },
        signal: (signal != 0).then_some(signal),
        timed_out,
        out_of_memory,
    }
}

pub(super) fn process(reply: Option<Kind>, target: &Target) -> Result<api::Process> {
    match reply {
        Some(Kind::Process(process))
            if process.id.parse::<Id>().is_ok()
                && prost::Message::encoded_len(&process) <= MAX_LISTED_BYTES =>
        {
            let id = format!("g{}{}", target.generation.unwrap_or_default(), process.id);
            Ok(api::Process { id, pid: process.pid, argv: process.argv, exit: process.exit.map(exit) })
        }
        _ => Err(unexpected()),
    }
}

pub(super) fn size(columns: u32, rows: u32) -> Result<guest::Size> {
    Ok(guest::Size {
        columns: check::within("columns", columns, 1..=10_000)?,
        rows: check::within("rows", rows, 1..=10_000)?,
    })
}

/// Also returns how many bytes of output it stands for.
fn event(reply: Kind) -> Result<(u64, Event)> {
    Ok(match reply {
        Kind::Output(output) if output.stderr => (output.data.len() as u64, Event::Stderr(output.data)),
        Kind::Output(output) => (output.data.len() as u64, Event::Stdout(output.data)),
        Kind::Gap(gap) => (gap.to.saturating_sub(gap.from), Event::Gap(gap.to.saturating_sub(gap.from))),
        Kind::Exit(ended) => (0, Event::Exit(exit(ended))),
        _ => return Err(unexpected()),
    })
}

/// With a sandbox that is moving, or whose node agent is restarting. It holds the first and the last break of a run.
#[derive(Default)]
pub(super) struct Patience(Option<[Instant; 2]>);

impl Patience {
    /// Pauses, or gives the fault back if attaching again is of no use.
    pub async fn bear(&mut self, caller: &Caller, fault: Fault) -> Result<()> {
        let first = self
            .0
            .filter(|[_, last]| last.elapsed() < REATTACH / 3)
            .map_or_else(Instant::now, |[first, _]| first);
        self.0 = Some([first, Instant::now()]);
        if fault.code != Code::Unavailable || caller.service.fleet().is_err() || first.elapsed() > REATTACH {
            return Err(fault);
        }
        tokio::time::sleep(REATTACH_PAUSE).await;
        Ok(())
    }
}

impl Caller {
    pub async fn start_process(self, request: api::StartProcessRequest) -> Result<api::Process> {
        self.need(Role::Member)?;
        self.once(request, async |caller, request| {
            let (target, start) = caller.plan(request).await?;
            process(
                caller.call_guest(target.clone(), Call::Start(start), None).await?.try_next().await?,
                &target,
            )
        })
        .await
    }

    pub(super) async fn plan(&self, request: api::StartProcessRequest) -> Result<(Target, guest::Start)> {
        let row = self.entered_sandbox(&request.sandbox).await?;
        Ok((Target::as_it_is(&row), self.start_in(&row.spec, request).await?))
    }

    pub(super) async fn start_in(
        &self,
        sandbox: &NewSandbox,
        request: api::StartProcessRequest,
    ) -> Result<guest::Start> {
        let api::StartProcessRequest {
            sandbox: _,
            argv,
            env,
            user,
            workdir,
            timeout_ms,
            stdin,
            terminal,
            await_reader,
        } = request;
        let (user, workdir) = (user.unwrap_or_default(), workdir.unwrap_or_default());
        check::argv(&argv)
            .and(check::env(&env))
            .and(check::path("user", &user))
            .and(check::path("workdir", &workdir))?;
        let timeout_ms = timeout_ms
            .map(|timeout| check::within("timeout_ms", timeout, 1..=365 * 86_400_000))
            .transpose()?
            .unwrap_or(0);
        let terminal = terminal.map(|terminal| size(terminal.columns, terminal.rows)).transpose()?;
        let env = self.placeholders(sandbox).await?.into_iter().chain(env).collect();
        // With the id taken from the key, even a retry after a crash here joins the first process.
        let id = match &self.idempotency_key {
            Some(key) => format!("p{}", &super::sha256(format!("{key}{argv:?}").as_bytes())[..24]),
            None => Id::random("p").to_string(),
        };
        Ok(guest::Start {
            id,
            argv,
            env,
            user,
            workdir,
            timeout_ms,
            stdin,
            terminal,
            await_reader,
            ..Default::default()
        })
    }

    pub async fn list_processes(self, request: api::SandboxRef) -> Result<api::ProcessList> {
        let target = self.current(&request.sandbox).await?;
        let replies = self.call_guest(target.clone(), Call::List(guest::Empty {}), None).await?;
        Ok(api::ProcessList {
            // The others are the node's own.
            processes: replies
                .take(MAX_LISTED)
                .try_filter(|reply| {
                    std::future::ready(!matches!(reply, Kind::Process(it) if !it.id.starts_with('p')))
                })
                .map(|reply| process(Some(reply?), &target))
                .try_collect()
                .await?,
        })
    }

    pub async fn read_output(
        self,
        request: api::ReadOutputRequest,
    ) -> Result<BoxStream<'static, Result<api::ProcessEvent>>> {
        let ((target, id), offset) =
            (self.process(&request.sandbox, &request.process).await?, request.offset);
        let replies = self.attach(&target, &id, offset).await?;
        let events = stream::try_unfold((replies, offset), move |(mut replies, offset)| {
            let (caller, target, id) = (self.clone(), target.clone().wherever(), id.clone());
            async move {
                let mut patience = Patience::default();
                let reply = loop {
                    match replies.try_next().await {
                        Err(fault) => patience.bear(&caller, fault).await?,
                        reply => break reply?,
                    }
                    replies = caller
                        .attach(&target, &id, offset)
                        .await
                        .unwrap_or_else(|fault| stream::iter([Err(fault)]).boxed());
                };
                let Some((length, event)) = reply.map(event).transpose()? else { return Ok(None) };
                let next_offset = offset.saturating_add(length);
                Ok(Some((api::ProcessEvent { next_offset, event: Some(event) }, (replies, next_offset))))
            }
        });
        Ok(events.boxed())
    }

    async fn attach(&self, target: &Target, id: &str, offset: u64) -> Result<Replies> {
        let read = Call::Read(guest::Read { id: id.into(), offset, from_end: false });
        let mut replies = self.call_guest(target.clone(), read, None).await?;
        process(replies.try_next().await?, target).map(|_| replies)
    }

    pub async fn write_stdin(self, request: api::WriteStdinRequest) -> Result<api::Empty> {
        let body = stream::iter([Ok(request.data.clone())]).boxed();
        self.stream_stdin(request, body).await
    }

    /// Takes the input from `body`, not from the request.
    pub async fn stream_stdin(
        self,
        request: api::WriteStdinRequest,
        body: super::ByteStream,
    ) -> Result<api::Empty> {
        let (target, id) = self.process(&request.sandbox, &request.process).await?;
        self.command(
            target,
            Call::Stdin(guest::Stdin { id, offset: request.offset, close: request.close }),
            Some(body),
        )
        .await
    }

    pub async fn signal_process(self, request: api::SignalProcessRequest) -> Result<api::Empty> {
        self.need(Role::Member)?;
        let signal = check::within("signal", request.signal, 1..=64)?;
        let (target, id) = self.process(&request.sandbox, &request.process).await?;
        self.command(target, Call::Signal(guest::Signal { id, signal, if_running: false }), None).await
    }

    pub async fn resize_terminal(self, request: api::ResizeTerminalRequest) -> Result<api::Empty> {
        self.need(Role::Member)?;
        let size = Some(size(request.columns, request.rows)?);
        let (target, id) = self.process(&request.sandbox, &request.process).await?;
        self.command(target, Call::Resize(guest::Resize { id, size }), None).await
    }

    async fn current(&self, sandbox: &str) -> Result<Target> {
        Ok(Target::as_it_is(&self.entered_sandbox(sandbox).await?))
    }

    /// The generation that a process belongs to, and the guest's id for it.
    async fn process(&self, sandbox: &str, process: &str) -> Result<(Target, String)> {
        let target = self.current(sandbox).await?;
        let parts = process
            .parse::<Id>()
            .ok()
            .and(process.strip_prefix('g'))
            .and_then(|rest| rest.split_at_checked(rest.find('p')?));
        let parsed = parts
            .and_then(|(generation, id)| Some((target.in_generation(generation.parse().ok()?), id.into())));
        parsed.ok_or_else(|| Code::ProcessNotFound.because(format!("no process {}", check::quoted(process))))
    }
}
