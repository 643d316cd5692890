//! File and directory transfers, each on a thread that has become the calling user.

mod entry;
pub mod manage;
pub mod watch;

use crate::{
    Machine,
    calls::{self, failed},
};
use coppice_guest_init::users::User;
use coppice_link::Stream;
use coppice_proto::{
    Fault, archive, framing,
    guest::{Reply, Target, reply::Kind},
};
use std::{
    fs::{self, File, OpenOptions, Permissions},
    io::{self, BufReader, BufWriter, Write},
    os::unix::fs::{MetadataExt, OpenOptionsExt, PermissionsExt, fchown},
    path::Path,
};
use tokio::runtime::Handle;
use tokio_util::io::SyncIoBridge;

/// With its head, a reply of this size fills three frames of the link.
const PIECE: usize = (96 << 10) - 16;

type Transfer = fn(&Path, &Target, &mut Stream) -> io::Result<()>;

pub fn transfer(machine: &Machine, mut target: Target, stream: Stream, transfer: Transfer) -> io::Result<()> {
    let identity = machine.identity.borrow();
    let (user, mut workdir) = (identity.user_or_default(&target.user).to_owned(), identity.workdir.clone());
    if let Some(in_home) = target.path.strip_prefix("~/") {
        (target.path, workdir) = (in_home.into(), String::new());
    }
    on_a_thread(stream, move |stream| {
        let user = User::find(&user)?;
        let path = user.home.join(workdir).join(&target.path);
        user.become_on_this_thread()
            .and_then(|()| transfer(&path, &target, stream))
            .map_err(failed(path.display()))
    })
}

pub fn sync(stream: Stream) -> io::Result<()> {
    on_a_thread(stream, |_| {
        rustix::fs::sync();
        Ok(())
    })
}

pub fn on_a_thread(
    mut stream: Stream,
    job: impl FnOnce(&mut Stream) -> Result<(), Fault> + Send + 'static,
) -> io::Result<()> {
    let runtime = Handle::current();
    std::thread::Builder::new().spawn(move || {
        let _context = runtime.enter();
        let result = job(&mut stream);
        runtime.block_on(calls::conclude(&mut stream, result))
    })?;
    Ok(())
}

pub fn read_file(path: &Path, _: &Target, stream: &mut Stream) -> io::Result<()> {
    let file = open_regular(path, File::options().read(true))?;
    loop {
        let mut data = Vec::with_capacity(PIECE);
        if rustix::io::read(&file, rustix::buffer::spare_capacity(&mut data))? == 0 {
            return Ok(());
        }
        Replies(stream).send(data)?;
    }
}

/// A failed upload leaves the old file, except where no new one can be made beside it, as in `/proc`.
pub fn write_file(path: &Path, target: &Target, stream: &mut Stream) -> io::Result<()> {
    path.parent().map_or(Ok(()), fs::create_dir_all)?;
    let path = &path.canonicalize().unwrap_or_else(|_| path.into());
    let old = path.exists().then(|| open_regular(path, File::options().write(true))).transpose()?;
    let fill = |mut file: &File, mode: Option<u32>| {
        while let Some(data) = Handle::current().block_on(stream.next_bytes())? {
            file.write_all(&data)?;
        }
        mode.map_or(Ok(()), |mode| file.set_permissions(Permissions::from_mode(mode)))
    };
    let new = match (
        tempfile::Builder::new().prefix(".coppice").tempfile_in(path.parent().unwrap_or(path)),
        &old,
    ) {
        (Err(error), Some(old)) if error.kind() != io::ErrorKind::StorageFull => {
            let _ = old.set_len(0);
            return fill(old, target.mode);
        }
        (new, _) => new.map_err(|error| error.kind())?,
    };
    let old = old.map(|old| old.metadata()).transpose()?;
    if let Some(old) = &old {
        // Only root can give a file away.
        let _ = fchown(new.as_file(), Some(old.uid()), Some(old.gid()));
    }
    fill(new.as_file(), Some(target.mode.or(old.map(|old| old.mode())).unwrap_or(0o644)))?;
    Ok(new.persist(path).map(drop)?)
}

pub fn read_archive(path: &Path, target: &Target, stream: &mut Stream) -> io::Result<()> {
    path.symlink_metadata()?;
    let name = archive::top_name(Path::new(&target.path));
    archive::pack(path, name, BufWriter::with_capacity(PIECE, Replies(stream)))
}

pub fn write_archive(path: &Path, target: &Target, stream: &mut Stream) -> io::Result<()> {
    // Behind the working directory, a lone dot would read as a request to merge.
    let path = &if target.path == "." { path.join("") } else { path.into() };
    archive::unpack(body(stream), path, archive::Origin::Owner)
}

/// A pipe or device could block the transfer for ever.
fn open_regular(path: &Path, options: &mut OpenOptions) -> io::Result<File> {
    let file = options.custom_flags(libc::O_NONBLOCK | libc::O_NOCTTY).open(path)?;
    match file.metadata()?.file_type() {
        kind if kind.is_file() => Ok(file),
        kind if kind.is_dir() => Err(io::ErrorKind::IsADirectory.into()),
        _ => Err(io::Error::new(io::ErrorKind::InvalidInput, "not a regular file")),
    }
}

fn body(stream: &mut Stream) -> impl io::Read {
    BufReader::with_capacity(PIECE, SyncIoBridge::new(stream))
}

/// Sends what is written as `data` replies.
struct Replies<'a>(&'a mut Stream);

impl Replies<'_> {
    fn send(&self, data: Vec<u8>) -> io::Result<()> {
        let reply = framing::encode(&Reply { kind: Some(Kind::Data(data.into())) })?;
        Handle::current().block_on(self.0.send_bytes(reply.into()))
    }
}

impl Write for Replies<'_> {
    fn write(&mut self, data: &[u8]) -> io::Result<usize> {
        let data = &data[..data.len().min(PIECE)];
        self.send(data.to_vec()).map(|()| data.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
