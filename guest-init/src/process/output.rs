//! Moves a process's output into its ring, at the pace of its slowest reader if it has one.

use super::{
    Pipe,
    ring::{PIECE, Ring},
};
use coppice_proto::guest::{Exit, reply::Kind};
use std::{
    cell::{Cell, RefCell},
    hash::{DefaultHasher, Hasher},
    rc::{Rc, Weak},
    time::Duration,
};
use tokio::{
    io::Interest,
    sync::Notify,
    task::{JoinHandle, spawn_local},
    time::{Instant, sleep, timeout_at},
};

/// How far a process may run ahead of a reader. The rest of the ring keeps what is still on its way
/// to the client, so that a client that is cut off can read it again.
const LEAD: u64 = 256 << 10;
/// How long a process waits for a reader that is expected.
const HOLD: Duration = Duration::from_secs(30);
/// Daemons keep pipes open for ever, so after the exit, output counts for only this long, or this much.
const GRACE: Duration = Duration::from_millis(200);
const GRACE_BYTES: usize = 1 << 20;

#[derive(Default)]
pub struct Output {
    ring: RefCell<Ring>,
    exit: Cell<Option<Exit>>,
    cursors: RefCell<Vec<Weak<Cell<u64>>>>,
    hold: RefCell<Option<JoinHandle<()>>>,
    /// Of stdout and stderr, if they are wanted.
    digests: RefCell<Option<[DefaultHasher; 2]>>,
    grown: Notify,
    read: Notify,
}

impl Output {
    pub fn end(&self) -> u64 {
        self.ring.borrow().end
    }

    pub fn retained(&self) -> usize {
        self.ring.borrow().cost
    }

    pub fn exit(&self) -> Option<Exit> {
        self.exit.get()
    }

    pub fn keep_digests(&self) {
        self.digests.replace(Some(Default::default()));
    }

    pub fn digests(&self) -> [u64; 2] {
        self.digests.take().map_or([0; 2], |both| both.map(|it| it.finish()))
    }

    pub fn finish(&self, exit: Exit) {
        self.exit.set(Some(exit));
        self.grown.notify_waiters();
    }

    pub fn cursor(self: &Rc<Self>, offset: u64) -> Cursor {
        let offset = Rc::new(Cell::new(offset));
        let mut cursors = self.cursors.borrow_mut();
        cursors.retain(|cursor| cursor.strong_count() > 0);
        cursors.push(Rc::downgrade(&offset));
        Cursor { output: self.clone(), offset }
    }

    /// Keeps a place for a reader that has yet to come.
    pub fn hold(&self, cursor: Cursor) {
        self.release_hold();
        self.hold.replace(Some(spawn_local(async move {
            sleep(HOLD).await;
            drop(cursor);
        })));
    }

    pub fn release_hold(&self) {
        self.hold.take().iter().for_each(JoinHandle::abort);
    }

    pub fn is_held(&self) -> bool {
        self.hold.borrow().as_ref().is_some_and(|hold| !hold.is_finished())
    }

    fn slowest(&self) -> u64 {
        self.cursors
            .borrow()
            .iter()
            .filter_map(|cursor| Some(cursor.upgrade()?.get()))
            .min()
            .unwrap_or(u64::MAX)
    }

    /// Reads once without waiting, and keeps the bytes if it is told which stream they are.
    fn take(&self, pipe: &Pipe, stderr: Option<bool>) -> std::io::Result<usize> {
        let mut buffer = [std::mem::MaybeUninit::uninit(); PIECE];
        let (data, _) = rustix::io::read(pipe, &mut buffer)?;
        if let Some(stderr) = stderr.filter(|_| !data.is_empty()) {
            self.digests.borrow_mut().iter_mut().for_each(|both| both[usize::from(stderr)].write(data));
            self.ring.borrow_mut().push(stderr, data, self.slowest());
            self.grown.notify_waiters();
        }
        Ok(data.len())
    }

    /// Returns 0 at the end, which a terminal reports as an error.
    async fn take_next(&self, pipe: &Pipe, stderr: Option<bool>) -> usize {
        tokio::task::coop::consume_budget().await;
        pipe.async_io(Interest::READABLE, |_| self.take(pipe, stderr)).await.unwrap_or(0)
    }

    /// Returns once all that the process wrote to `pipe` before it `ended` is in the ring.
    pub async fn pump(self: &Rc<Self>, pipe: Pipe, stderr: bool, ended: impl Future<Output = ()>) {
        let paced = async {
            loop {
                while self.end().saturating_sub(self.slowest()) >= LEAD {
                    self.read.notified().await;
                }
                if self.take_next(&pipe, Some(stderr)).await == 0 {
                    break;
                }
            }
        };
        tokio::select! { biased; () = ended => {}, () = paced => return }

        let (deadline, mut taken) = (Instant::now() + GRACE, 0);
        while taken < GRACE_BYTES {
            taken += match timeout_at(deadline, self.take_next(&pipe, Some(stderr))).await {
                Ok(0) => return,
                Ok(count) => count,
                Err(_) => match self.take(&pipe, Some(stderr)) {
                    Ok(count @ 1..) => count,
                    _ => break,
                },
            };
        }
        // Closing the pipe would kill a daemon that writes to it.
        let output = Output::default();
        spawn_local(async move { while output.take_next(&pipe, None).await > 0 {} });
    }
}

/// A reader's place. While it exists, the process cannot run far past it.
pub struct Cursor {
    output: Rc<Output>,
    offset: Rc<Cell<u64>>,
}

impl Cursor {
    /// Returns once [`next`](Self::next) would.
    pub async fn stirred(&self) {
        while self.offset.get() == self.output.end() && self.output.exit().is_none() {
            self.output.grown.notified().await;
        }
    }

    /// Output or a gap, and finally the exit.
    pub async fn next(&self) -> Kind {
        loop {
            if let Some((event, next)) = self.output.ring.borrow().read(self.offset.get()) {
                self.offset.set(next);
                self.output.read.notify_waiters();
                return event;
            }
            if let Some(exit) = self.output.exit() {
                return Kind::Exit(exit);
            }
            self.output.grown.notified().await;
        }
    }
}

impl Drop for Cursor {
    fn drop(&mut self) {
        self.output.read.notify_waiters();
    }
}
