//! The file calls that act as root on a user's behalf.

use super::{PIECE, Replies, body, entry, on_a_thread, open_regular, watch};
use crate::{
    Machine,
    calls::{self, failed},
};
use coppice_guest_init::users::{Names, User};
use coppice_link::Stream;
use coppice_proto::{
    Code, Fault, framing,
    guest::{Attributes, Files, Range, Reply, files::Action, reply::Kind},
};
use rustix::fs::XattrFlags;
use std::{
    fs::{self, File},
    io::{self, BufReader, ErrorKind, Read, Seek, SeekFrom},
    os::unix::fs::{chown, fchown},
    path::{Component, Path, PathBuf},
};
use tokio::runtime::Handle;

pub async fn answer(machine: &Machine, request: Files, mut stream: Stream) -> io::Result<()> {
    let user = machine.identity.borrow().user_or_default(&request.user).to_owned();
    if let Some(Action::Watch(asked)) = request.action {
        let watched = async {
            let top = resolve(&User::find(&user)?, &request.path);
            watch::begin(&machine.watchers, top, asked, &mut stream).await
        };
        let result = watched.await;
        return calls::conclude(&mut stream, result).await;
    }
    on_a_thread(stream, move |stream| {
        let user = User::find(&user)?;
        let path = resolve(&user, &request.path);
        Job { user, names: Names::read(), stream }.run(&path, request.action)
    })
}

/// As E2B's daemon reads a path: `..` undoes the name before it, even a link's.
fn resolve(user: &User, path: &str) -> PathBuf {
    let mut resolved = PathBuf::new();
    for part in user.expand(path).components() {
        match part {
            Component::ParentDir => drop(resolved.pop()),
            part => resolved.push(part),
        }
    }
    resolved
}

pub fn check_directory(path: &Path) -> Result<(), Fault> {
    if path.metadata().map_err(failed(path.display()))?.is_dir() {
        return Ok(());
    }
    Err(Code::InvalidArgument.because(format!("{:.900} is not a directory", path.to_string_lossy())))
}

struct Job<'a> {
    user: User,
    names: Names,
    stream: &'a mut Stream,
}

impl Job<'_> {
    fn run(&mut self, path: &Path, action: Option<Action>) -> Result<(), Fault> {
        let done = match action {
            Some(Action::Stat(_)) => self.describe(path),
            Some(Action::List(depth)) => check_directory(path).map(|()| self.list(path, depth))?,
            Some(Action::MakeDirectory(_)) if path.exists() => {
                check_directory(path)?;
                return Err(Code::FileExists.because(format!("{:.900} exists", path.to_string_lossy())));
            }
            Some(Action::MakeDirectory(_)) => self.make_directories(path).and_then(|()| self.describe(path)),
            Some(Action::MoveTo(to)) => self.rename(path, &resolve(&self.user, &to)),
            Some(Action::Remove(_)) => remove(path),
            Some(Action::Read(range)) => self.read(path, range),
            Some(Action::Write(attributes)) => self.write(path, attributes),
            Some(Action::Watch(_)) | None => Err(ErrorKind::Unsupported.into()),
        };
        done.map_err(failed(path.display()))
    }

    fn describe(&mut self, path: &Path) -> io::Result<()> {
        let reply = Reply { kind: Some(Kind::Entry(entry::describe(path, &self.names)?)) };
        Handle::current().block_on(framing::send(self.stream, &reply))
    }

    /// Depth first, in the order of the names. It follows no link below the top.
    fn list(&mut self, directory: &Path, depth: u32) -> io::Result<()> {
        let mut children = fs::read_dir(directory)?.collect::<io::Result<Vec<_>>>()?;
        children.sort_by_cached_key(fs::DirEntry::file_name);
        for child in children {
            let mut visit = || {
                self.describe(&child.path())?;
                if depth > 1 && child.file_type()?.is_dir() {
                    self.list(&child.path(), depth - 1)
                } else {
                    Ok(())
                }
            };
            unless_gone(visit())?;
        }
        Ok(())
    }

    fn make_directories(&self, path: &Path) -> io::Result<()> {
        let missing: Vec<_> = path.ancestors().take_while(|it| !it.exists()).collect();
        for directory in missing.into_iter().rev() {
            match fs::create_dir(directory) {
                // Another call may be making the same ones.
                Err(error) if error.kind() == ErrorKind::AlreadyExists => {}
                made => made.and_then(|()| chown(directory, Some(self.user.uid), Some(self.user.gid)))?,
            }
        }
        Ok(())
    }

    fn rename(&mut self, from: &Path, to: &Path) -> io::Result<()> {
        from.symlink_metadata()?;
        self.make_directories(to.parent().unwrap_or(to))?;
        fs::rename(from, to).and_then(|()| self.describe(to))
    }

    fn read(&mut self, path: &Path, range: Range) -> io::Result<()> {
        let mut file = open_regular(path, File::options().read(true))?;
        if range.offset > 0 {
            file.seek(SeekFrom::Start(range.offset))?;
        }
        self.describe(&path.canonicalize().unwrap_or_else(|_| path.into()))?;
        let mut part = BufReader::with_capacity(PIECE, file.take(range.length.unwrap_or(u64::MAX)));
        io::copy(&mut part, &mut Replies(self.stream)).map(drop)
    }

    fn write(&mut self, path: &Path, attributes: Attributes) -> io::Result<()> {
        self.make_directories(path.parent().unwrap_or(path))?;
        let mut file = open_regular(path, File::options().write(true).create(true).truncate(true))?;
        // The kernel's own files keep their owner.
        let _ = fchown(&file, Some(self.user.uid), Some(self.user.gid));
        io::copy(&mut body(self.stream), &mut file)?;
        for name in entry::attributes(path).keys().filter(|name| name.starts_with(&attributes.prefix)) {
            rustix::fs::fremovexattr(&file, name)?;
        }
        for (name, value) in attributes.values {
            rustix::fs::fsetxattr(
                &file,
                attributes.prefix.clone() + &name,
                value.as_bytes(),
                XattrFlags::empty(),
            )?;
        }
        self.describe(path)
    }
}

fn remove(path: &Path) -> io::Result<()> {
    let removed = path
        .symlink_metadata()
        .and_then(|it| if it.is_dir() { fs::remove_dir_all(path) } else { fs::remove_file(path) });
    unless_gone(removed)
}

pub fn unless_gone(result: io::Result<()>) -> io::Result<()> {
    result.or_else(|error| if error.kind() == ErrorKind::NotFound { Ok(()) } else { Err(error) })
}
