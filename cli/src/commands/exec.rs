//! Runs a command in a sandbox as if it were local: its input, output, signals and exit code.

use super::terminal::{self, Mode};
use crate::{
    args::{ExecOptions, StepOptions},
    client::{Answer, Client},
    output,
};
use anyhow::{Context, Result};
use base64::{Engine, prelude::BASE64_STANDARD};
use bytes::BytesMut;
use coppice_proto::{
    Code, Fault,
    api::{process_event::Event, *},
};
use std::{
    convert::Infallible,
    io::{self, IsTerminal},
    time::Duration,
};
use tokio::{
    io::{AsyncReadExt, AsyncWrite, AsyncWriteExt},
    signal::unix::{Signal, SignalKind, signal},
};

/// How long to keep trying a server that may be restarting.
const RETRIES: u32 = 480;
const RETRY_PAUSE: Duration = Duration::from_millis(250);
/// How long a signal waits for a command that has not started yet.
const START_GRACE: Duration = Duration::from_secs(2);
const INPUT_PIECE: usize = 256 << 10;
const SIGKILL: i32 = 9;
const SIGPIPE: i32 = 13;

/// The signals that ask a program to stop.
pub struct Signals([(i32, Signal); 3]);

impl Signals {
    pub fn catch() -> io::Result<Signals> {
        let catch = |kind: SignalKind| signal(kind).map(|stream| (kind.as_raw_value(), stream));
        Ok(Signals([
            catch(SignalKind::interrupt())?,
            catch(SignalKind::terminate())?,
            catch(SignalKind::hangup())?,
        ]))
    }

    pub async fn next(&mut self) -> i32 {
        std::future::poll_fn(|cx| {
            let arrived = self
                .0
                .iter_mut()
                .find_map(|(number, stream)| stream.poll_recv(cx).is_ready().then_some(*number));
            arrived.map_or(std::task::Poll::Pending, std::task::Poll::Ready)
        })
        .await
    }
}

struct Remote {
    client: Client,
    sandbox: String,
    process: String,
}

/// Returns the exit code.
pub async fn run(
    mut client: Client,
    sandbox: String,
    argv: Vec<String>,
    env: Vec<(String, String)>,
    options: ExecOptions,
) -> Result<i32> {
    let ExecOptions { interactive, tty, command } = options;
    let mut signals = Signals::catch()?;
    let request = StartProcessRequest {
        sandbox: sandbox.clone(),
        argv,
        env: env.into_iter().collect(),
        timeout_ms: command.timeout_ms(),
        user: command.user,
        workdir: command.workdir,
        stdin: interactive,
        terminal: tty.then(terminal::size),
        await_reader: true,
    };
    let mut early = None;
    let process = tokio::select! {
        started = client.start_process(request) => started.answer()?.id,
        signal = async {
            let signal = *early.insert(signals.next().await);
            tokio::time::sleep(START_GRACE).await;
            signal
        } => {
            output::hint("gave up on the sandbox's answer; the command may still start");
            return Ok(128 + signal);
        }
    };
    let remote = Remote { client, sandbox, process };
    let raw = (tty && interactive && io::stdin().is_terminal()).then(Mode::raw).transpose()?;
    let exit = tokio::select! {
        exit = remote.copy_output(0) => exit,
        Err(error) = remote.copy_input(), if interactive => Err(error),
        Err(error) = remote.copy_size(), if tty => Err(error),
        signal = remote.pass_signals(early, signals) => return Ok(128 + signal),
    };
    drop(raw);
    let Some(exit) = exit? else {
        remote.signal(SIGPIPE).await;
        return Ok(128 + SIGPIPE);
    };
    if exit.timed_out {
        output::hint("the command timed out and was killed");
    } else if exit.out_of_memory {
        output::hint("the sandbox ran out of memory and killed the command; create it with more --memory");
    }
    Ok(exit.exit_code)
}

/// It has its output only at the end, since that may come from the cache. Returns the exit code.
pub async fn step(mut client: Client, options: StepOptions) -> Result<i32> {
    let StepOptions { read_only, command, env, sandbox, argv } = options;
    let (timeout_ms, env, encoding) =
        (command.timeout_ms(), env.into_iter().collect(), Some("base64".into()));
    let request = ExecRequest {
        sandbox,
        argv,
        env,
        user: command.user,
        workdir: command.workdir,
        timeout_ms,
        stdin: None,
        encoding,
        read_only,
    };
    let result = client.exec(request).await.answer()?;
    output::is_read(BASE64_STANDARD.decode(result.stdout)?)?;
    write(tokio::io::stderr(), &BASE64_STANDARD.decode(result.stderr)?).await?;
    if result.truncated {
        output::hint("output past 10 MiB was dropped");
    }
    Ok(result.exit_code)
}

pub async fn follow(client: Client, sandbox: String, process: String, offset: u64) -> Result<()> {
    Remote { client, sandbox, process }.copy_output(offset).await.map(drop)
}

async fn write(mut to: impl AsyncWrite + Unpin, bytes: &[u8]) -> io::Result<()> {
    to.write_all(bytes).await?;
    to.flush().await
}

/// Whether to try again after `fault`, once this has waited.
pub(super) async fn passes(fault: &Fault, failures: &mut u32) -> bool {
    *failures += 1;
    let passing = fault.code == Code::Unavailable && *failures <= RETRIES;
    if passing {
        if *failures == 4 {
            output::hint("the server is away; waiting up to two minutes for it");
        }
        tokio::time::sleep(RETRY_PAUSE).await;
    }
    passing
}

impl Remote {
    /// Attaches again where it left off if the server restarts. `None` if our own reader has gone.
    async fn copy_output(&self, mut offset: u64) -> Result<Option<Exit>> {
        let (mut stdout, mut stderr, mut failures) = (tokio::io::stdout(), tokio::io::stderr(), 0);
        loop {
            let request =
                ReadOutputRequest { sandbox: self.sandbox.clone(), process: self.process.clone(), offset };
            let attached = async {
                let mut events = self.client.clone().read_output(request).await.answer()?;
                while let Some(event) = events.message().await? {
                    (offset, failures) = (event.next_offset, 0);
                    let written = match event.event {
                        Some(Event::Stdout(bytes)) => write(&mut stdout, &bytes).await,
                        Some(Event::Stderr(bytes)) => write(&mut stderr, &bytes).await,
                        Some(Event::Gap(bytes)) => {
                            write(
                                &mut stderr,
                                format!("coppice: {bytes} bytes of output are gone\n").as_bytes(),
                            )
                            .await
                        }
                        Some(Event::Exit(exit)) => return Ok(Ok(exit)),
                        None => Ok(()),
                    };
                    if let Err(error) = written {
                        return Ok(Err(error));
                    }
                }
                Err(Code::GuestProtocolError.because("the output ended with no exit code"))
            };
            match attached.await {
                Ok(Ok(exit)) => return Ok(Some(exit)),
                Ok(Err(error)) if error.kind() == io::ErrorKind::BrokenPipe => return Ok(None),
                Ok(Err(error)) => return Err(error).context("cannot write the output"),
                Err(fault) if passes(&fault, &mut failures).await => {}
                Err(fault) if fault.code == Code::SandboxPaused => {
                    let Remote { sandbox, process, .. } = self;
                    anyhow::bail!(
                        "{fault}\nThe command is still in it: `coppice logs {sandbox} --process {process} --offset {offset}` reads on."
                    );
                }
                Err(fault) => return Err(fault.into()),
            }
        }
    }

    async fn copy_input(&self) -> Result<()> {
        let (mut stdin, mut offset) = (tokio::io::stdin(), 0);
        loop {
            let mut data = BytesMut::with_capacity(INPUT_PIECE);
            let count = stdin.read_buf(&mut data).await.context("cannot read stdin")?;
            let (sandbox, process, mut failures) = (self.sandbox.clone(), self.process.clone(), 0);
            let request = WriteStdinRequest {
                sandbox,
                process,
                data: data.freeze(),
                offset: Some(offset),
                close: count == 0,
            };
            while let Err(fault) = self.client.clone().write_stdin(request.clone()).await.answer() {
                // The output's side explains a sandbox that has paused or gone.
                if matches!(fault.code.http_status(), 404 | 409) && fault.code != Code::GuestError {
                    return Ok(());
                }
                if !passes(&fault, &mut failures).await {
                    return Err(fault.into());
                }
            }
            if count == 0 {
                return Ok(());
            }
            offset += count as u64;
        }
    }

    async fn copy_size(&self) -> Result<Infallible> {
        let mut changes = signal(SignalKind::window_change())?;
        loop {
            changes.recv().await;
            let (Terminal { columns, rows }, sandbox, process) =
                (terminal::size(), self.sandbox.clone(), self.process.clone());
            let _ = self
                .client
                .clone()
                .resize_terminal(ResizeTerminalRequest { sandbox, process, columns, rows })
                .await;
        }
    }

    /// The first signal is passed on, the second kills the command, and the third gives up on it.
    async fn pass_signals(&self, early: Option<i32>, mut signals: Signals) -> i32 {
        let mut signal = match early {
            Some(signal) => signal,
            None => signals.next().await,
        };
        for sent in [signal, SIGKILL] {
            let pass = async {
                self.signal(sent).await;
                std::future::pending().await
            };
            signal = tokio::select! { next = signals.next() => next, never = pass => never };
        }
        signal
    }

    /// A failure shows in the output's stream too.
    async fn signal(&self, signal: i32) {
        let request = SignalProcessRequest {
            sandbox: self.sandbox.clone(),
            process: self.process.clone(),
            signal: signal as u32,
        };
        let _ = self.client.clone().signal_process(request).await;
    }
}
