//! Finds the process that made an outbound connection, for the audit log.
//!
//! It asks likely processes' sockets for their addresses, which works in nested network namespaces too.
//! That takes locks which a process can hold for long, so it has a thread, and no connection waits it out.

use rustix::{
    net::{SocketAddrAny, getpeername, getsockname},
    process::{Pid, PidfdFlags, PidfdGetfdFlags, pidfd_getfd, pidfd_open},
};
use std::{
    fs, io,
    net::{IpAddr, SocketAddr},
    os::{fd::OwnedFd, unix::ffi::OsStrExt},
    sync::mpsc,
    thread,
    time::Duration,
};
use tokio::sync::oneshot;

const MAX_BYTES: usize = 200;
/// A search takes far less, except under emulation.
const PATIENCE: Duration = Duration::from_millis(100);
const MAX_WAITING: usize = 256;
/// Of the entries that are read from one directory.
const MAX_LISTED: usize = 4096;
/// Of the processes and descriptors that one search looks at.
const MAX_STEPS: usize = 2048;
/// So that one process cannot use up all the steps.
const MAX_DESCRIPTORS: usize = 1024;

type End = (IpAddr, u16);

/// An IPv6 socket can make an IPv4 connection.
fn end(address: SocketAddr) -> End {
    (address.ip().to_canonical(), address.port())
}

pub struct Owners(mpsc::SyncSender<Search>);

impl Owners {
    pub fn start() -> io::Result<Owners> {
        let (sender, searches) = mpsc::sync_channel::<Search>(MAX_WAITING);
        thread::Builder::new().spawn(move || {
            let mut last = None;
            for mut search in searches {
                if let Some(place) = search.run(last) {
                    last = Some(place);
                    let _ = search.answer.send(describe(place.pid));
                }
            }
        })?;
        Ok(Owners(sender))
    }

    /// `None` if the socket has been closed already, or is not found soon.
    pub async fn of(&self, source: SocketAddr, destination: SocketAddr) -> Option<String> {
        let (answer, answered) = oneshot::channel();
        let search = Search { source: end(source), destination: end(destination), steps: 0, answer };
        self.0.try_send(search).ok()?;
        tokio::time::timeout(PATIENCE, answered).await.ok()?.ok()?
    }
}

#[derive(Clone, Copy)]
struct Place {
    pid: i32,
    descriptor: i32,
}

struct Search {
    source: End,
    destination: End,
    steps: usize,
    answer: oneshot::Sender<Option<String>>,
}

impl Search {
    /// The process that made the last connection comes first, then the others from the newest.
    fn run(&mut self, last: Option<Place>) -> Option<Place> {
        if let Some(Place { pid, descriptor }) = last {
            // A client mostly gets the descriptor that it has just closed, or the next one.
            let found = self.among(pid, [descriptor, descriptor + 1]).or_else(|| self.in_process(pid));
            if found.is_some() {
                return found;
            }
        }
        self.step()?;
        let others = numbers_in("/proc").into_iter();
        others
            .filter(|pid| *pid != 1 && last.is_none_or(|last| last.pid != *pid))
            .find_map(|pid| self.in_process(pid))
    }

    /// `None` once the search should be given up.
    fn step(&mut self) -> Option<()> {
        self.steps += 1;
        (self.steps <= MAX_STEPS && !self.answer.is_closed()).then_some(())
    }

    fn in_process(&mut self, pid: i32) -> Option<Place> {
        self.step()?;
        self.among(pid, numbers_in(&format!("/proc/{pid}/fd")).into_iter().take(MAX_DESCRIPTORS))
    }

    fn among(&mut self, pid: i32, descriptors: impl IntoIterator<Item = i32>) -> Option<Place> {
        let process = pidfd_open(Pid::from_raw(pid)?, PidfdFlags::empty()).ok()?;
        for descriptor in descriptors {
            self.step()?;
            // To close a copy of a file would flush it.
            let is_socket = fs::read_link(format!("/proc/{pid}/fd/{descriptor}"))
                .is_ok_and(|target| target.as_os_str().as_bytes().starts_with(b"socket:"));
            if is_socket
                && pidfd_getfd(&process, descriptor, PidfdGetfdFlags::empty())
                    .is_ok_and(|it| self.is_for(&it))
            {
                return Some(Place { pid, descriptor });
            }
        }
        None
    }

    fn is_for(&self, socket: &OwnedFd) -> bool {
        let read = |address: Option<SocketAddrAny>| SocketAddr::try_from(address?).ok().map(end);
        read(getsockname(socket).ok()) == Some(self.source)
            && read(getpeername(socket).ok().flatten()) == Some(self.destination)
    }
}

/// The entries that are numbers, from the highest.
fn numbers_in(directory: &str) -> Vec<i32> {
    let entries = fs::read_dir(directory).into_iter().flatten().map_while(Result::ok).take(MAX_LISTED);
    let mut numbers: Vec<i32> =
        entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok()).collect();
    numbers.sort_unstable_by(|a, b| b.cmp(a));
    numbers
}

/// By its executable, since some programs put their arguments in their own name, and those may hold secrets.
fn describe(pid: i32) -> Option<String> {
    let status = fs::read(format!("/proc/{pid}/status")).ok()?;
    let program = fs::read_link(format!("/proc/{pid}/exe")).ok()?;
    line(pid, &String::from_utf8_lossy(&status), &program.to_string_lossy())
}

fn line(pid: i32, status: &str, program: &str) -> Option<String> {
    let effective = status.lines().find_map(|line| line.strip_prefix("Uid:"))?.split_whitespace().nth(1)?;
    let start = format!("pid {pid}, uid {effective}: ");
    let program = program.replace(char::is_control, "?");
    // The end of a long path says the most.
    let excess = (start.len() + program.len()).saturating_sub(MAX_BYTES);
    Some(start + &program[program.ceil_char_boundary(excess)..])
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_process_is_one_short_line() {
        let status = "Name:\tnpm --token=abc\nUid:\t1000\t0\t0\t0\n";
        assert_eq!(line(123, status, "/usr/bin/cu\nrl").unwrap(), "pid 123, uid 0: /usr/bin/cu?rl");
        let long = line(123, status, &format!("/{}/curl", "é".repeat(200))).unwrap();
        assert!(long.len() <= MAX_BYTES && long.ends_with("é/curl"), "{long}");
        assert_eq!(line(123, "", "/usr/bin/curl"), None);
    }
}
