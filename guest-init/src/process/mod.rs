//! Processes, which live here and not in any call, so that a client can attach again.

mod cgroup;
mod exec;
mod oom;
mod output;
mod ring;
mod spawn;
mod table;

pub use table::{Table, child_signals};

use crate::{
    Machine,
    calls::{failed, reply},
    net,
};
use cgroup::Cgroup;
use coppice_link::Stream;
use coppice_proto::{
    Code, Fault,
    guest::{self, reply::Kind},
};
use output::{Cursor, Output};
use rustix::{process::Pid, termios::Winsize};
use std::{
    cell::Cell,
    io,
    os::{fd::OwnedFd, unix::process::ExitStatusExt},
    rc::Rc,
    time::{Duration, Instant},
};
use tokio::{
    io::{AsyncReadExt, Interest, unix::AsyncFd},
    sync::{Mutex, oneshot, watch},
};

/// How long a kill waits to see the process gone.
const DEATH_WAIT: Duration = Duration::from_secs(2);
/// How long the description of a brief command waits for more to go with it.
const BRIEF: Duration = Duration::from_secs(1);

type Pipe = Rc<AsyncFd<OwnedFd>>;

pub struct Process {
    listed: guest::Process,
    pid: Pid,
    cgroup: Rc<Cgroup>,
    /// The pipe, or the terminal's master.
    stdin: Cell<Option<Pipe>>,
    /// How much input it has been given. Held for a whole write, so that writes do not interleave.
    stdin_offset: Mutex<u64>,
    output: Rc<Output>,
    reaped: watch::Sender<bool>,
    killed_by_us: Cell<bool>,
}

impl Process {
    fn signal(&self, signal: u32) -> Result<(), Fault> {
        if signal == libc::SIGKILL as u32 {
            self.kill_tree();
        } else if !*self.reaped.borrow() {
            // SAFETY: `kill` takes only numbers. The process is not yet reaped, so the group is its own.
            if unsafe { libc::kill(-self.pid.as_raw_pid(), signal as i32) } != 0 {
                return Err(failed(format!("signal {signal}"))(io::Error::last_os_error()));
            }
        }
        Ok(())
    }

    pub fn resize(&self, size: guest::Size) -> Result<(), Fault> {
        match self.stdin().filter(|_| self.listed.has_terminal) {
            Some(master) => {
                rustix::termios::tcsetwinsize(&master, winsize(size)).map_err(failed("the terminal"))
            }
            None => Err(Code::InvalidArgument.because("the process has no terminal")),
        }
    }

    fn stdin(&self) -> Option<Pipe> {
        let stdin = self.stdin.take();
        self.stdin.set(stdin.clone());
        stdin
    }

    fn kill_tree(&self) {
        self.killed_by_us.set(true);
        self.cgroup.kill();
    }

    fn describe(&self) -> Kind {
        Kind::Process(guest::Process { exit: self.output.exit(), ..self.listed.clone() })
    }

    /// Waits for the end of the process and of its output, and records how it ended.
    async fn supervise(
        &self,
        status: oneshot::Receiver<table::Ending>,
        pipes: Vec<Pipe>,
        timeout_ms: u64,
        oom_kills: &oom::Kills,
    ) {
        let (oom_kills_before, resets_before) = (oom_kills.logged(), net::resets());
        let (timed_out, began) = (Cell::new(false), Instant::now());
        let deadline = async {
            if timeout_ms > 0 {
                tokio::time::sleep(Duration::from_millis(timeout_ms)).await;
                timed_out.set(true);
                self.kill_tree();
            }
            std::future::pending().await
        };
        let ended = async {
            let status = tokio::select! { biased; status = status => status.ok(), never = deadline => never };
            self.reaped.send_replace(true);
            (status.unzip(), began.elapsed())
        };
        let pumps = pipes
            .into_iter()
            .enumerate()
            .map(|(index, pipe)| self.output.pump(pipe, index == 1, self.ended()));
        let (((status, usage), lasted), _) = tokio::join!(ended, futures_util::future::join_all(pumps));

        let signal = status.and_then(|it| it.signal()).unwrap_or(0);
        let code = status.and_then(|it| it.code()).unwrap_or(128 + signal);
        // A shell reports its child's death by the same code.
        let out_of_memory =
            code == 128 + libc::SIGKILL && !self.killed_by_us.get() && oom_kills.now() > oom_kills_before;
        self.stdin.set(None);
        let micros = |time: libc::timeval| time.tv_sec as u64 * 1_000_000 + time.tv_usec as u64;
        let [stdout_digest, stderr_digest] = self.output.digests();
        self.output.finish(guest::Exit {
            code,
            signal: signal as u32,
            timed_out: timed_out.get(),
            out_of_memory,
            micros: lasted.as_micros() as u64,
            cpu_micros: usage.map_or(0, |it| micros(it.ru_utime) + micros(it.ru_stime)),
            peak_memory_bytes: usage.map_or(0, |it| (it.ru_maxrss as u64) << 10),
            stdout_digest,
            stderr_digest,
            met_reset: net::resets() > resets_before,
        });
    }

    async fn ended(&self) {
        let _ = self.reaped.subscribe().wait_for(|reaped| *reaped).await;
    }
}

fn winsize(size: guest::Size) -> Winsize {
    Winsize { ws_row: size.rows as u16, ws_col: size.columns as u16, ws_xpixel: 0, ws_ypixel: 0 }
}

pub async fn start(machine: &Rc<Machine>, request: guest::Start, stream: &mut Stream) -> Result<(), Fault> {
    let process = match machine.processes.get(&request.id) {
        Ok(process) => process,
        Err(_) => {
            let (process, pipes) =
                spawn::spawn(&request, &machine.identity.borrow(), machine.processes.admit()?)?;
            let (process, status) = machine.processes.insert(process);
            if request.digests {
                process.output.keep_digests();
            }
            if request.await_reader && !request.follow {
                process.output.hold(process.output.cursor(0));
            }
            let (supervised, machine) = (process.clone(), machine.clone());
            tokio::task::spawn_local(async move {
                supervised.supervise(status, pipes, request.timeout_ms, &machine.processes.oom_kills).await;
                machine.processes.retire(&supervised);
            });
            process
        }
    };
    if !request.follow {
        return reply(stream, process.describe()).await;
    }
    let patience = if request.is_brief { BRIEF } else { Duration::ZERO };
    follow(machine, &process, process.output.cursor(0), stream, patience).await
}

pub async fn read(machine: &Machine, request: guest::Read, stream: &mut Stream) -> Result<(), Fault> {
    let process = machine.processes.get(&request.id)?;
    if request.offset > process.output.end() {
        let end = process.output.end();
        return Err(Code::InvalidArgument
            .because(format!("offset {} is past the output's {end} bytes", request.offset)));
    }
    let offset = if request.from_end { process.output.end() } else { request.offset };
    follow(machine, &process, process.output.cursor(offset), stream, Duration::ZERO).await
}

pub async fn signal(table: &Table, request: guest::Signal) -> Result<(), Fault> {
    let process = table.get(&request.id)?;
    if request.if_running && *process.reaped.borrow() {
        return Err(Code::ProcessNotFound.because("the process has ended"));
    }
    process.signal(request.signal)?;
    if request.signal == libc::SIGKILL as u32 {
        let _ = tokio::time::timeout(DEATH_WAIT, process.ended()).await;
    }
    Ok(())
}

/// Describes the process, and then sends what it prints and how it ends.
async fn follow(
    machine: &Machine,
    process: &Process,
    cursor: Cursor,
    stream: &mut Stream,
    patience: Duration,
) -> Result<(), Fault> {
    let timeline = machine.identity.borrow().timeline.clone();
    process.output.release_hold();
    let result = async {
        if !patience.is_zero() {
            let _ = tokio::time::timeout(patience, cursor.stirred()).await;
        }
        reply(stream, process.describe()).await?;
        loop {
            let event = tokio::select! {
                biased;
                event = cursor.next() => event,
                _ = stream.closed() => return Err(Code::Unavailable.because("the reader left")),
            };
            let last = matches!(event, Kind::Exit(_));
            reply(stream, event).await?;
            if last {
                return Ok(());
            }
        }
    }
    .await;
    // A reader that a pause or a restart of the node cut off is likely to return.
    if stream.link().is_ended() && machine.identity.borrow().timeline == timeline {
        process.output.hold(cursor);
    }
    result
}

pub async fn write_stdin(table: &Table, request: guest::Stdin, stream: &mut Stream) -> Result<(), Fault> {
    let process = table.get(&request.id)?;
    let closed = || Code::StdinClosed.because("the process's input is closed");
    let mut written = tokio::select! {
        biased;
        written = process.stdin_offset.lock() => written,
        _ = stream.closed() => return Err(closed()),
    };
    let mut position = request.offset.unwrap_or(*written);
    if position > *written {
        return Err(
            Code::InvalidArgument.because(format!("offset {position} is past the {written} bytes written"))
        );
    }
    let mut buffer = Vec::with_capacity(32 << 10);
    while stream.read_buf(&mut buffer).await.map_err(failed("the link"))? > 0 {
        let end = position + buffer.len() as u64;
        while *written < end {
            let (stdin, rest) =
                (process.stdin().ok_or_else(closed)?, &buffer[(*written - position) as usize..]);
            let write = stdin.async_io(Interest::WRITABLE, |fd| Ok(rustix::io::write(fd, rest)?));
            *written += tokio::select! {
                biased;
                () = process.ended() => return Err(closed()),
                _ = stream.closed() => return Err(closed()),
                count = write => count.map_err(|_| closed())? as u64,
            };
        }
        position = end;
        buffer.clear();
    }
    if request.close {
        match process.stdin() {
            // Closing the master would hang up the terminal. End of input there is Ctrl-D.
            Some(master) if process.listed.has_terminal => drop(rustix::io::write(&master, b"\x04")),
            _ => process.stdin.set(None),
        }
    }
    Ok(())
}

pub async fn list(table: &Table, stream: &mut Stream) -> Result<(), Fault> {
    for process in table.all() {
        reply(stream, process.describe()).await?;
    }
    Ok(())
}
