//! Watchers of directories. They live here, so that one lasts through a pause and is in every fork.

use super::{
    entry::describe,
    manage::{check_directory, unless_gone},
};
use crate::calls::{failed, reply};
use coppice_guest_init::users::Names;
use coppice_link::Stream;
use coppice_proto::{
    Code, Fault,
    guest::{self, FileEvent, file_event::Kind as Change, reply::Kind},
};
use rustix::fs::inotify::{self, CreateFlags, ReadFlags, WatchFlags};
use std::{
    cell::RefCell,
    collections::HashMap,
    ffi::OsStr,
    fs, io,
    mem::MaybeUninit,
    os::{fd::OwnedFd, unix::ffi::OsStrExt},
    path::{Path, PathBuf},
    rc::Rc,
};
use tokio::{
    io::unix::AsyncFd,
    task::{spawn_local, yield_now},
};
use tokio_util::task::AbortOnDropHandle;

/// Of one watcher, between two reads.
const MAX_KEPT: usize = 16_384;
const CHANGES: [(ReadFlags, Change); 6] = [
    (ReadFlags::CREATE, Change::Create),
    (ReadFlags::MOVED_TO, Change::Create),
    (ReadFlags::MODIFY, Change::Write),
    (ReadFlags::DELETE, Change::Remove),
    (ReadFlags::MOVED_FROM, Change::Rename),
    (ReadFlags::ATTRIB, Change::Chmod),
];

/// Each with the task that keeps up with its events.
pub type Watchers = RefCell<HashMap<String, (Rc<Watcher>, AbortOnDropHandle<()>)>>;

pub struct Watcher {
    inotify: AsyncFd<OwnedFd>,
    top: PathBuf,
    asked: guest::Watch,
    state: RefCell<State>,
}

#[derive(Default)]
struct State {
    /// From the top, by the kernel's number for each.
    directories: HashMap<i32, PathBuf>,
    /// Directories that are yet to be watched.
    pending: Vec<PathBuf>,
    events: Vec<FileEvent>,
    /// Why events were missed.
    fault: Option<Fault>,
}

fn overflow() -> Fault {
    Code::Overloaded.because(format!("over {MAX_KEPT} events were waiting, and later ones were dropped"))
}

impl Watcher {
    async fn new(top: PathBuf, asked: guest::Watch) -> Result<Watcher, Fault> {
        let open = || {
            let inotify = inotify::init(CreateFlags::CLOEXEC | CreateFlags::NONBLOCK)?;
            // SAFETY: the registration owns the descriptor.
            io::Result::Ok(unsafe { AsyncFd::register(inotify) }?)
        };
        let state = RefCell::new(State { pending: vec![PathBuf::new()], ..State::default() });
        let watcher = Watcher { inotify: open().map_err(failed("adding a watcher"))?, top, asked, state };
        watcher.add_pending(None).await;
        let fault = watcher.state.borrow_mut().fault.take();
        fault.map_or(Ok(watcher), Err)
    }

    /// A tree can be large, so other calls get their turn after each directory.
    async fn add_pending(&self, names: Option<&Names>) {
        loop {
            let Some(directory) = self.state.borrow_mut().pending.pop() else { return };
            if let Err(error) = unless_gone(self.add(&directory, names)) {
                let mut state = self.state.borrow_mut();
                state.fault = Some(failed(self.top.join(directory).display())(error));
                state.pending.clear();
            }
            yield_now().await;
        }
    }

    /// What is in a new directory already came too early for an event, and is reported with `names`.
    fn add(&self, directory: &Path, names: Option<&Names>) -> io::Result<()> {
        let flags = CHANGES.iter().map(|(flag, _)| WatchFlags::from_bits_retain(flag.bits())).collect();
        let number = inotify::add_watch(&self.inotify, self.top.join(directory), flags)?;
        self.state.borrow_mut().directories.insert(number, directory.into());
        if !self.asked.recursive {
            return Ok(());
        }
        for child in fs::read_dir(self.top.join(directory))?.flatten() {
            let name = directory.join(child.file_name());
            names.into_iter().for_each(|names| self.keep(Change::Create, &name, names));
            self.state
                .borrow_mut()
                .pending
                .extend(child.file_type().is_ok_and(|it| it.is_dir()).then_some(name));
        }
        Ok(())
    }

    /// A directory that has moved would go on reporting under its old name.
    fn forget(&self, directory: &Path) {
        for (number, _) in self.state.borrow_mut().directories.extract_if(|_, it| it.starts_with(directory)) {
            let _ = inotify::remove_watch(&self.inotify, number);
        }
    }

    fn keep(&self, change: Change, name: &Path, names: &Names) {
        let mut state = self.state.borrow_mut();
        if state.events.len() >= MAX_KEPT {
            state.fault = Some(overflow());
        }
        // Until the gap has been reported, nothing may hide it.
        if state.fault.is_some() {
            return;
        }
        let has_entry = self.asked.with_entries && !matches!(change, Change::Remove | Change::Rename);
        let entry = has_entry.then(|| describe(&self.top.join(name), names).ok()).flatten();
        state.events.push(FileEvent { kind: change.into(), name: name.to_string_lossy().into(), entry });
    }

    fn names(&self) -> Names {
        if self.asked.with_entries { Names::read() } else { Names::default() }
    }

    /// Takes what the kernel has queued. Returns whether that was all, since a busy writer could keep it going.
    fn take_queued(&self, names: &Names) -> bool {
        let mut buffer = [MaybeUninit::uninit(); 8192];
        let mut reader = inotify::Reader::new(&self.inotify, &mut buffer);
        for count in 0.. {
            if count >= MAX_KEPT && reader.is_buffer_empty() {
                break;
            }
            let Ok(event) = reader.next() else { return true };
            let (flags, mut state) = (event.events(), self.state.borrow_mut());
            if flags.contains(ReadFlags::QUEUE_OVERFLOW) {
                state.fault = Some(overflow());
            } else if flags.contains(ReadFlags::IGNORED) {
                state.directories.remove(&event.wd());
            }
            let name = state.directories.get(&event.wd()).zip(event.file_name());
            let name = name.map(|(directory, name)| directory.join(OsStr::from_bytes(name.to_bytes())));
            drop(state);
            let change = CHANGES.iter().find(|(flag, _)| flags.contains(*flag));
            if let Some((name, (_, change))) = name.zip(change) {
                self.note(*change, &name, flags.contains(ReadFlags::ISDIR), names);
            }
        }
        false
    }

    fn note(&self, change: Change, name: &Path, is_directory: bool, names: &Names) {
        self.keep(change, name, names);
        match change {
            _ if !is_directory || !self.asked.recursive => {}
            Change::Rename => self.forget(name),
            Change::Create => self.state.borrow_mut().pending.push(name.into()),
            _ => {}
        }
    }

    async fn await_events(&self) {
        yield_now().await;
        let (ready, names) = (self.inotify.readable().await, self.names());
        if let Ok(mut ready) = ready
            && self.take_queued(&names)
        {
            ready.clear_ready();
        }
        self.add_pending(Some(&names)).await;
    }

    /// A gap is reported once the events before it have been read.
    async fn send(&self, stream: &mut Stream) -> Result<(), Fault> {
        let events = std::mem::take(&mut self.state.borrow_mut().events);
        if events.is_empty() {
            return self.state.borrow_mut().fault.take().map_or(Ok(()), Err);
        }
        for event in events {
            reply(stream, Kind::FileEvent(event)).await?;
        }
        Ok(())
    }
}

pub async fn begin(
    watchers: &Watchers,
    top: PathBuf,
    asked: guest::Watch,
    stream: &mut Stream,
) -> Result<(), Fault> {
    check_directory(&top)?;
    let entry = describe(&top, &Names::default()).map_err(failed(top.display()))?;
    let watcher = Rc::new(Watcher::new(top, asked).await?);
    if !watcher.asked.id.is_empty() {
        let own = watcher.clone();
        let task = spawn_local(async move {
            loop {
                own.await_events().await;
            }
        });
        watchers.borrow_mut().insert(watcher.asked.id.clone(), (watcher, AbortOnDropHandle::new(task)));
        return reply(stream, Kind::Entry(entry)).await;
    }
    reply(stream, Kind::Entry(entry)).await?;
    loop {
        tokio::select! {
            () = watcher.await_events() => watcher.send(stream).await?,
            _ = stream.closed() => return Ok(()),
        }
        watcher.send(stream).await?;
    }
}

pub async fn read(watchers: &Watchers, request: guest::Watcher, stream: &mut Stream) -> Result<(), Fault> {
    let found = watchers.borrow().get(&request.id).map(|(watcher, _)| watcher.clone());
    let watcher = found.ok_or_else(|| Code::FileNotFound.because("no such watcher"))?;
    if request.remove {
        watchers.borrow_mut().remove(&request.id);
        return Ok(());
    }
    let names = watcher.names();
    watcher.take_queued(&names);
    watcher.add_pending(Some(&names)).await;
    watcher.send(stream).await
}
