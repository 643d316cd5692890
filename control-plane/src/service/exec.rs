//! Running a command to its end, for a caller that wants only the result.

use super::{
    Caller, check,
    guest::{Replies, Target, unexpected},
    processes::{Patience, exit, process},
};
use crate::{Result, service::access::Role};
use base64::{Engine, prelude::BASE64_STANDARD};
use bytes::Bytes;
use coppice_proto::{
    Code, api,
    guest::{self, reply::Kind, request::Call},
};
use futures_util::{StreamExt, TryStreamExt, stream};
use std::time::Duration;

/// Of each of stdout and stderr, in an exec's answer.
const MAX_OUTPUT: usize = 10 << 20;
/// The guest enforces a timeout, and gets this long to say that it has.
const TIMEOUT_MARGIN: Duration = Duration::from_secs(30);

/// A command to run to its end.
#[derive(Clone)]
pub(super) struct Run {
    pub start: guest::Start,
    pub input: Option<Bytes>,
    pub base64: bool,
}

fn whole(bytes: Bytes) -> Option<super::ByteStream> {
    Some(stream::iter([Ok(bytes)]).boxed())
}

async fn collect(mut replies: Replies, base64: bool) -> Result<api::ExecResult> {
    let mut printed = Printed::default();
    loop {
        match replies.try_next().await? {
            Some(Kind::Output(output)) => printed.add(&output, MAX_OUTPUT),
            Some(Kind::Gap(_)) => printed.truncated = true,
            Some(Kind::Exit(ended)) => return Ok(printed.into_result(ended, base64)),
            _ => return Err(unexpected()),
        }
    }
}

/// The start of a command's stdout and stderr.
#[derive(Default)]
pub(super) struct Printed {
    outputs: [Vec<u8>; 2],
    pub truncated: bool,
}

impl Printed {
    /// Each stream keeps `most` bytes.
    pub fn add(&mut self, output: &guest::Output, most: usize) {
        let kept = &mut self.outputs[usize::from(output.stderr)];
        let taken = output.data.len().min(most - kept.len());
        kept.extend(&output.data[..taken]);
        self.truncated |= taken < output.data.len();
    }

    pub fn into_result(self, ended: guest::Exit, base64: bool) -> api::ExecResult {
        let (api::Exit { exit_code, timed_out, out_of_memory, .. }, truncated) =
            (exit(ended), self.truncated);
        let result = api::ExecResult { exit_code, truncated, timed_out, out_of_memory, ..Default::default() };
        with_outputs(result, self.outputs, base64)
    }
}

fn with_outputs(result: api::ExecResult, outputs: [Vec<u8>; 2], base64: bool) -> api::ExecResult {
    let invalid_utf8 = !base64 && outputs.iter().any(|output| std::str::from_utf8(output).is_err());
    let [stdout, stderr] = outputs.map(|output| {
        if base64 { BASE64_STANDARD.encode(output) } else { String::from_utf8_lossy(&output).into() }
    });
    api::ExecResult { stdout, stderr, invalid_utf8, ..result }
}

impl Caller {
    pub async fn exec(self, request: api::ExecRequest) -> Result<api::ExecResult> {
        self.need(Role::Member)?;
        self.once(request, Caller::run_to_end).await
    }

    async fn run_to_end(self, request: api::ExecRequest) -> Result<api::ExecResult> {
        let api::ExecRequest { sandbox, argv, env, user, workdir, timeout_ms, stdin, encoding, read_only } =
            request;
        let base64 = match encoding.as_deref() {
            None | Some("text") => false,
            Some("base64") => true,
            Some(other) => {
                return Err(check::invalid(format!(
                    "encoding is text or base64, not {}",
                    check::quoted(other)
                )));
            }
        };
        let input =
            stdin.map(|text| if base64 { BASE64_STANDARD.decode(text) } else { Ok(text.into()) }).transpose();
        let input =
            input.map_err(|error| check::invalid(format!("stdin is not base64: {error}")))?.map(Bytes::from);
        let request = api::StartProcessRequest {
            sandbox,
            argv,
            env,
            user,
            workdir,
            timeout_ms,
            stdin: input.is_some(),
            ..Default::default()
        };
        let row = self.started_sandbox(&request.sandbox).await?;
        let run = Run { start: self.start_in(&row.spec, request).await?, input, base64 };
        if row.spec.options().step_cache.is_empty() {
            return self.run(Target::as_it_is(&row), &run).await;
        }
        // The cache keeps the bytes, whichever way they were asked for.
        let result = Box::pin(self.run_as_step(row, &Run { base64: true, ..run }, read_only)).await?;
        let outputs =
            [&result.stdout, &result.stderr].map(|it| BASE64_STANDARD.decode(it).unwrap_or_default());
        Ok(with_outputs(result, outputs, base64))
    }

    pub(super) async fn run(&self, mut target: Target, run: &Run) -> Result<api::ExecResult> {
        let mut patience = Patience::default();
        // The guest knows the process by its id, so after a break this joins it and reads from the start.
        loop {
            match self.follow(target.clone(), run.clone()).await {
                Err(fault) => patience.bear(self, fault).await?,
                ended => return ended,
            }
            target = target.wherever();
        }
    }

    async fn follow(&self, target: Target, Run { start, input, base64 }: Run) -> Result<api::ExecResult> {
        let timeout_ms = Some(start.timeout_ms).filter(|timeout| *timeout > 0);
        let stdin = guest::Stdin { id: start.id.clone(), offset: Some(0), close: true };
        let start = guest::Start { follow: true, is_brief: input.is_none(), ..start };
        let mut replies = self.call_guest(target.clone(), Call::Start(start), None).await?;
        process(replies.try_next().await?, &target)?;
        let feed = async {
            let Some(input) = input else { return Ok(()) };
            match self.command(target, Call::Stdin(stdin), whole(input)).await {
                // A program need not read all of its input.
                Err(fault) if !matches!(fault.code, Code::StdinClosed | Code::ProcessNotFound) => Err(fault),
                _ => Ok(()),
            }
        };
        let patience =
            timeout_ms.map_or(Duration::MAX, |timeout| Duration::from_millis(timeout) + TIMEOUT_MARGIN);
        let ended =
            tokio::time::timeout(patience, async { tokio::try_join!(collect(replies, base64), feed) }).await;
        Ok(ended
            .map_err(|_| {
                Code::GuestUnresponsive.because("the guest did not end the command at its timeout")
            })??
            .0)
    }
}
