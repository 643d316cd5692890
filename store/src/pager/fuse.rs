//! The pager's filesystem: one flat directory of files, each named by its inode number.

use super::files::{Content, Files, PagedFile};
use crate::Error;
use fuser::{
    Errno, FileAttr, FileHandle, FileType, Filesystem, FopenFlags, Generation, INodeNo, KernelConfig,
    LockOwner, OpenFlags, ReplyAttr, ReplyData, ReplyEmpty, ReplyEntry, ReplyOpen, ReplyWrite, Request,
    WriteFlags,
};
use futures_util::FutureExt;
use rustix::fs::FallocateFlags;
use std::{
    ffi::OsStr,
    io::{self, ErrorKind},
    sync::Arc,
    time::{Duration, UNIX_EPOCH},
};
use tokio::runtime::Handle;

/// Inode numbers are never reused and sizes never change, so the kernel may cache both for good.
const FOREVER: Duration = Duration::from_secs(1 << 30);

pub struct Fuse {
    pub files: Arc<Files>,
    pub runtime: Handle,
}

impl Fuse {
    fn file(&self, inode: INodeNo) -> Option<Arc<PagedFile>> {
        self.files.requested(inode.0)
    }

    /// Answers on this thread if nothing has to be waited for. Otherwise the thread moves on, so that
    /// a slow or absent store holds up only the requests that need it.
    fn answer(&self, job: impl Future<Output = ()> + Send + 'static) {
        let (_context, mut job) = (self.runtime.enter(), Box::pin(job));
        if (&mut job).now_or_never().is_none() {
            self.runtime.spawn(job);
        }
    }
}

fn attributes(ino: INodeNo, size: u64) -> FileAttr {
    let (kind, perm) =
        if ino == INodeNo::ROOT { (FileType::Directory, 0o711) } else { (FileType::RegularFile, 0o666) };
    let [atime, mtime, ctime, crtime] = [UNIX_EPOCH; 4];
    let (uid, gid) = (rustix::process::geteuid().as_raw(), rustix::process::getegid().as_raw());
    FileAttr {
        ino,
        size,
        blocks: size / 512,
        atime,
        mtime,
        ctime,
        crtime,
        kind,
        perm,
        nlink: 1,
        uid,
        gid,
        rdev: 0,
        blksize: 4096,
        flags: 0,
    }
}

fn errno(error: &Error) -> Errno {
    match error {
        Error::Work(error) if error.kind() == ErrorKind::ReadOnlyFilesystem => Errno::EROFS,
        // Never ENOSPC, on which QEMU would pause the guest.
        _ => Errno::EIO,
    }
}

impl Filesystem for Fuse {
    fn init(&mut self, _: &Request, config: &mut KernelConfig) -> io::Result<()> {
        // All reads of RAM files share this limit, so a few that wait for the store would hold up the rest.
        config.set_max_background(u16::MAX).map(drop).map_err(|_| ErrorKind::InvalidInput.into())
    }

    fn lookup(&self, _: &Request, _: INodeNo, name: &OsStr, reply: ReplyEntry) {
        match name.to_str().and_then(|name| self.file(INodeNo(name.parse().ok()?))) {
            Some(file) => reply.entry(&FOREVER, &attributes(INodeNo(file.inode), file.size), Generation(0)),
            None => reply.error(Errno::ENOENT),
        }
    }

    fn getattr(&self, _: &Request, inode: INodeNo, _: Option<FileHandle>, reply: ReplyAttr) {
        match self.file(inode) {
            None if inode != INodeNo::ROOT => reply.error(Errno::ENOENT),
            file => reply.attr(&FOREVER, &attributes(inode, file.map_or(0, |file| file.size))),
        }
    }

    fn open(&self, _: &Request, inode: INodeNo, _: OpenFlags, _: bool, reply: ReplyOpen) {
        let Some(file) = self.file(inode) else { return reply.error(Errno::ENOENT) };
        let caching = match file.content {
            // Without this, each new clone would evict the pages that its siblings share.
            Content::Ram(_) => FopenFlags::FOPEN_KEEP_CACHE,
            // The host's cache would keep a refused write, and its read-ahead would make written pages wait for the store.
            Content::Disk(..) | Content::Blank => FopenFlags::FOPEN_DIRECT_IO,
        };
        reply.opened(FileHandle(0), caching | FopenFlags::FOPEN_NOFLUSH);
    }

    fn read(
        &self,
        _: &Request,
        inode: INodeNo,
        _: FileHandle,
        offset: u64,
        size: u32,
        _: OpenFlags,
        _: Option<LockOwner>,
        reply: ReplyData,
    ) {
        let Some(file) = self.file(inode) else { return reply.error(Errno::EIO) };
        self.answer(async move {
            match file.read(offset, size).await {
                Ok(bytes) => reply.data(&bytes),
                Err(error) => reply.error(errno(&error)),
            }
        });
    }

    fn write(
        &self,
        _: &Request,
        inode: INodeNo,
        _: FileHandle,
        offset: u64,
        data: &[u8],
        _: WriteFlags,
        _: OpenFlags,
        _: Option<LockOwner>,
        reply: ReplyWrite,
    ) {
        let Some(file) = self.file(inode) else { return reply.error(Errno::EIO) };
        let length = data.len() as u32;
        let write = async move |data: &[u8]| match file.write(offset, data).await {
            Ok(()) => reply.written(length),
            Err(error) => reply.error(errno(&error)),
        };
        // Only part of a page can need the store, and only then are the bytes copied.
        if (offset | u64::from(length)).is_multiple_of(crate::PAGE as u64) {
            self.runtime.block_on(write(data));
        } else {
            let data = data.to_vec();
            self.answer(async move { write(&data).await });
        }
    }

    /// A disk lasts only as long as its VM, and a snapshot is what makes it durable. After this answer
    /// the kernel reports success without asking.
    fn fsync(&self, _: &Request, inode: INodeNo, _: FileHandle, _: bool, reply: ReplyEmpty) {
        self.file(inode);
        reply.error(Errno::ENOSYS);
    }

    fn fallocate(
        &self,
        _: &Request,
        inode: INodeNo,
        _: FileHandle,
        offset: u64,
        length: u64,
        mode: i32,
        reply: ReplyEmpty,
    ) {
        let Some(file) = self.file(inode) else { return reply.error(Errno::EIO) };
        let zeroes = FallocateFlags::from_bits_retain(mode as u32)
            .intersects(FallocateFlags::PUNCH_HOLE | FallocateFlags::ZERO_RANGE);
        // QEMU's balloon punches holes in the RAM file even when it is mapped privately. Succeeding
        // while doing nothing frees its memory and spares its siblings.
        if !zeroes || matches!(file.content, Content::Ram(_)) {
            return reply.ok();
        }
        self.answer(async move {
            match async { file.writable(offset, length)?.discard(offset, length).await }.await {
                Ok(()) => reply.ok(),
                Err(error) => reply.error(errno(&error)),
            }
        });
    }
}
