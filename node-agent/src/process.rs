//! A process that outlives the agent, held by a pidfd so that a reused pid is never signalled.

use rustix::{
    event::{PollFd, PollFlags, Timespec},
    process::{Pid, PidfdFlags, Signal, WaitId, WaitIdOptions},
};
use std::{
    fs, io,
    os::{
        fd::{AsFd, OwnedFd},
        unix::process::CommandExt,
    },
    process::Command,
    sync::Arc,
};
use tokio::io::{Interest, unix::AsyncFd};

#[derive(Clone)]
pub struct Process {
    pub pid: u32,
    fd: Arc<AsyncFd<OwnedFd>>,
}

impl Process {
    /// In a session of its own, out of reach of the terminal's Ctrl-C.
    pub fn spawn(mut command: Command) -> io::Result<Process> {
        // SAFETY: `setsid` is a bare system call.
        unsafe { command.pre_exec(|| Ok(rustix::process::setsid().map(drop)?)) };
        Process::open(command.spawn()?.id())
    }

    pub fn open(pid: u32) -> io::Result<Process> {
        let fd = rustix::process::pidfd_open(
            Pid::from_raw(pid as i32).ok_or(io::ErrorKind::NotFound)?,
            PidfdFlags::NONBLOCK,
        )?;
        // SAFETY: the registration owns the descriptor.
        Ok(Process { pid, fd: unsafe { AsyncFd::register_with_interest(fd, Interest::READABLE) }?.into() })
    }

    /// Finds a process by its program's name and one whole argument. Unlike a pid file, this leaves no
    /// moment at which a crash could lose track of it.
    pub fn find(programs: &[&str], argument: &str) -> Option<Process> {
        let is_it = |pid: u32| {
            let line = fs::read(format!("/proc/{pid}/cmdline")).unwrap_or_default();
            let line = String::from_utf8_lossy(&line);
            let mut words = line.split('\0');
            let program = words.next().and_then(|path| path.rsplit('/').next()).unwrap_or_default();
            programs.iter().any(|name| program.contains(name)) && words.any(|word| word == argument)
        };
        let pids = fs::read_dir("/proc")
            .ok()?
            .flatten()
            .filter_map(|entry| entry.file_name().to_str()?.parse().ok());
        pids.filter(|pid| is_it(*pid)).find_map(|pid| Process::open(pid).ok().filter(|_| is_it(pid)))
    }

    pub fn signal(&self, signal: Signal) {
        // It may have exited.
        let _ = rustix::process::pidfd_send_signal(&self.fd, signal);
    }

    pub async fn exited(&self) {
        let _ = self.fd.readable().await;
        // Fails if it is an earlier agent's child, or has been reaped.
        let _ = rustix::process::waitid(
            WaitId::PidFd(self.fd.as_fd()),
            WaitIdOptions::EXITED | WaitIdOptions::NOHANG,
        );
    }

    /// `None` if the process exits first.
    pub async fn unless_it_exits<T>(&self, work: impl Future<Output = T>) -> Option<T> {
        tokio::select! { biased; () = self.exited() => None, done = work => Some(done) }
    }

    pub fn has_exited(&self) -> bool {
        let mut fds = [PollFd::new(&self.fd, PollFlags::IN)];
        rustix::event::poll(&mut fds, Some(&Timespec::default())) == Ok(1)
    }
}
