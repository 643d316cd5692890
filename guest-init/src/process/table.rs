//! The processes that clients can name, and PID 1's duty to reap every child.

use super::{Process, cgroup::Cgroup, oom, spawn::watch};
use coppice_proto::{Code, Fault};
use rustix::process::Pid;
use std::{
    cell::{Cell, RefCell},
    collections::{HashMap, VecDeque},
    io,
    os::{
        fd::{FromRawFd, OwnedFd},
        unix::process::ExitStatusExt,
    },
    process::ExitStatus,
    rc::Rc,
    time::Duration,
};
use tokio::{
    io::Interest,
    sync::{Notify, oneshot},
};

const MAX_RUNNING: usize = 1024;
/// Finished processes stay readable until there are more than this many, or they hold this much.
const MAX_FINISHED: usize = 256;
const MAX_FINISHED_BYTES: usize = 8 << 20;
/// By then a command's answer has left the guest.
const TIDY_AFTER: Duration = Duration::from_millis(50);

pub(super) type Ending = (ExitStatus, libc::rusage);

fn reap() -> Option<(Pid, Ending)> {
    // SAFETY: the struct is plain numbers, and the call writes one value through each pointer.
    let (pid, status, usage) = unsafe {
        let (mut status, mut usage) = (0, std::mem::zeroed());
        (libc::wait4(-1, &mut status, libc::WNOHANG, &mut usage), status, usage)
    };
    Some((Pid::from_raw(pid.max(0))?, (ExitStatus::from_raw(status), usage)))
}

/// Readable when a child has ended. It must be made before any thread, since those inherit the blocked signal.
pub fn child_signals() -> io::Result<OwnedFd> {
    // SAFETY: the set is plain numbers, and the new descriptor gets one owner.
    unsafe {
        let mut set = std::mem::zeroed();
        libc::sigaddset(&mut set, libc::SIGCHLD);
        libc::sigprocmask(libc::SIG_BLOCK, &set, std::ptr::null_mut());
        match libc::signalfd(-1, &set, libc::SFD_CLOEXEC) {
            -1 => Err(io::Error::last_os_error()),
            descriptor => Ok(OwnedFd::from_raw_fd(descriptor)),
        }
    }
}

pub struct Table {
    processes: RefCell<HashMap<String, Rc<Process>>>,
    finished: RefCell<VecDeque<Rc<Process>>>,
    waiting: RefCell<HashMap<Pid, oneshot::Sender<Ending>>>,
    started: Cell<u64>,
    /// For the next command.
    spare: Cell<Option<Cgroup>>,
    /// Those of finished processes. One stays for as long as its daemons do.
    lingering: RefCell<Vec<Rc<Cgroup>>>,
    untidy: Notify,
    pub(super) oom_kills: oom::Kills,
}

impl Table {
    pub fn new(child_signals: OwnedFd) -> io::Result<Rc<Table>> {
        let (processes, finished, waiting, started, spare, lingering, untidy) = Default::default();
        let oom_kills = oom::Kills::open()?;
        let table =
            Rc::new(Table { processes, finished, waiting, started, spare, lingering, untidy, oom_kills });
        let (reaper, tidier, signals) = (table.clone(), table.clone(), watch(child_signals)?);
        tokio::task::spawn_local(async move {
            let take = |signals: &OwnedFd| Ok(rustix::io::read(signals, &mut [0; 128])?);
            while signals.async_io(Interest::READABLE, take).await.is_ok() {
                while let Some((pid, status)) = reap() {
                    if let Some(waiter) = reaper.waiting.borrow_mut().remove(&pid) {
                        let _ = waiter.send(status);
                    }
                }
            }
        });
        tokio::task::spawn_local(async move {
            loop {
                tidier.untidy.notified().await;
                tokio::time::sleep(TIDY_AFTER).await;
                tidier.tidy();
            }
        });
        Ok(table)
    }

    pub fn get(&self, id: &str) -> Result<Rc<Process>, Fault> {
        let (processes, pid) = (self.processes.borrow(), id.strip_prefix('#').and_then(|it| it.parse().ok()));
        let tag = id.strip_prefix('@').filter(|tag| !tag.is_empty());
        let found = processes.get(id).or_else(|| {
            let matching =
                processes.values().filter(|it| pid == Some(it.listed.pid) || tag == Some(&it.listed.tag));
            matching.max_by_key(|it| (!*it.reaped.borrow(), it.cgroup.number))
        });
        found.cloned().ok_or_else(|| {
            Code::ProcessNotFound.because("no such process; only the latest finished ones are kept")
        })
    }

    pub fn release_holds(&self) {
        self.processes.borrow().values().for_each(|process| process.output.release_hold());
    }

    pub(super) fn all(&self) -> Vec<Rc<Process>> {
        let mut all: Vec<_> = self.processes.borrow().values().cloned().collect();
        all.sort_by_key(|process| process.cgroup.number);
        all
    }

    /// Makes room for one more process, as the cgroup to start it in.
    pub(super) fn admit(&self) -> Result<Cgroup, Fault> {
        if self.waiting.borrow().len() >= MAX_RUNNING {
            return Err(Code::Overloaded
                .because(format!("{MAX_RUNNING} commands are running; wait for one or kill it")));
        }
        self.started.update(|count| count + 1);
        let spare = self.spare.take().filter(Cgroup::exists);
        spare
            .map_or_else(|| Cgroup::create(self.started.get()), Ok)
            .map_err(crate::calls::failed("making a cgroup"))
    }

    /// Making and removing a cgroup take as long as a short command, so both are done between commands.
    pub fn tidy(&self) {
        // A command's peak memory starts at guest-init's, whose pages it shares until it has its own.
        let _ = std::fs::write("/proc/self/clear_refs", "5");
        self.lingering.borrow_mut().retain(|cgroup| !cgroup.remove());
        self.spare.set(self.spare.take().or_else(|| Cgroup::create(self.started.get() + 1).ok()));
    }

    /// Must follow the spawn with no await between, or the reaper could miss the exit.
    pub(super) fn insert(&self, process: Process) -> (Rc<Process>, oneshot::Receiver<Ending>) {
        let (process, (waiter, status)) = (Rc::new(process), oneshot::channel());
        self.waiting.borrow_mut().insert(process.pid, waiter);
        self.processes.borrow_mut().insert(process.listed.id.clone(), process.clone());
        (process, status)
    }

    pub(super) fn retire(&self, process: &Rc<Process>) {
        let mut finished = self.finished.borrow_mut();
        let mut bytes =
            finished.iter().chain([process]).map(|process| process.output.retained()).sum::<usize>();
        while finished.len() >= MAX_FINISHED || bytes > MAX_FINISHED_BYTES {
            let oldest = finished.iter().position(|process| !process.output.is_held());
            let Some(oldest) = oldest.and_then(|index| finished.remove(index)) else { break };
            bytes -= oldest.output.retained();
            self.processes.borrow_mut().remove(&oldest.listed.id);
        }
        finished.push_back(process.clone());

        self.lingering.borrow_mut().push(process.cgroup.clone());
        self.untidy.notify_one();
    }
}
