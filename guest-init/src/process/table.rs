//! The processes that clients can name, and PID 1's duty to reap every child.

use super::{Process, cgroup::Cgroup};
use coppice_proto::{Code, Fault};
use rustix::process::Pid;
use std::{
    cell::{Cell, RefCell},
    collections::{HashMap, VecDeque},
    io,
    os::unix::process::ExitStatusExt,
    process::ExitStatus,
    rc::Rc,
};
use tokio::{
    signal::unix::{SignalKind, signal},
    sync::oneshot,
};

const MAX_RUNNING: usize = 1024;
/// Finished processes stay readable until there are more than this many, or they hold this much.
const MAX_FINISHED: usize = 256;
const MAX_FINISHED_BYTES: usize = 8 << 20;

pub(super) type Ending = (ExitStatus, libc::rusage);
type Waiting = Rc<RefCell<HashMap<Pid, oneshot::Sender<Ending>>>>;

fn reap() -> Option<(Pid, Ending)> {
    // SAFETY: the struct is plain numbers, and the call writes one value through each pointer.
    let (pid, status, usage) = unsafe {
        let (mut status, mut usage) = (0, std::mem::zeroed());
        (libc::wait4(-1, &mut status, libc::WNOHANG, &mut usage), status, usage)
    };
    Some((Pid::from_raw(pid.max(0))?, (ExitStatus::from_raw(status), usage)))
}

#[derive(Default)]
pub struct Table {
    processes: RefCell<HashMap<String, Rc<Process>>>,
    finished: RefCell<VecDeque<Rc<Process>>>,
    waiting: Waiting,
    started: Cell<u64>,
    /// Cgroups of finished processes whose daemons live on.
    lingering: RefCell<Vec<Rc<Cgroup>>>,
}

impl Table {
    pub fn new() -> io::Result<Table> {
        let table = Table::default();
        let (waiting, mut children) = (table.waiting.clone(), signal(SignalKind::child())?);
        tokio::task::spawn_local(async move {
            while children.recv().await.is_some() {
                while let Some((pid, status)) = reap() {
                    if let Some(waiter) = waiting.borrow_mut().remove(&pid) {
                        let _ = waiter.send(status);
                    }
                }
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
        Cgroup::create(self.started.get()).map_err(crate::calls::failed("making a cgroup"))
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

        let mut lingering = self.lingering.borrow_mut();
        lingering.push(process.cgroup.clone());
        lingering.retain(|cgroup| !cgroup.remove());
    }
}
