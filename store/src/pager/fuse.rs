//! The pager's filesystem: one flat directory of files, each named by its inode number.

use crate::{Disk, Error, Image};
use fuser::{
    Errno, FileAttr, FileHandle, FileType, Filesystem, FopenFlags, Generation, INodeNo, LockOwner, OpenFlags,
    ReplyAttr, ReplyData, ReplyEmpty, ReplyEntry, ReplyOpen, ReplyWrite, Request, WriteFlags,
};
use parking_lot::{Mutex, RwLock};
use std::{
    collections::HashMap,
    ffi::OsStr,
    sync::{
        Arc, Weak,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    time::{Duration, UNIX_EPOCH},
};

/// Inode numbers are never reused and sizes never change, so the kernel may cache both for good.
const FOREVER: Duration = Duration::from_secs(1 << 30);

pub enum Content {
    Ram(Image),
    Disk(Arc<Disk>),
}

/// It is in the directory for as long as someone holds it.
pub struct PagedFile {
    pub inode: u64,
    pub size: u64,
    pub read_error: Mutex<Option<String>>,
    content: Content,
    files: Arc<Files>,
}

impl Drop for PagedFile {
    fn drop(&mut self) {
        self.files.by_inode.write().remove(&self.inode);
    }
}

#[derive(Default)]
pub struct Files {
    by_inode: RwLock<HashMap<u64, Weak<PagedFile>>>,
    created: AtomicU64,
    pub requests: AtomicU64,
}

impl Files {
    pub fn create(self: &Arc<Self>, content: Content, size: u64) -> Arc<PagedFile> {
        let inode = INodeNo::ROOT.0 + 1 + self.created.fetch_add(1, Relaxed);
        let file =
            Arc::new(PagedFile { inode, size, read_error: Mutex::default(), content, files: self.clone() });
        self.by_inode.write().insert(inode, Arc::downgrade(&file));
        file
    }
}

pub struct Fuse(pub Arc<Files>);

impl Fuse {
    /// Every request starts here, and is counted.
    fn file(&self, inode: INodeNo) -> Option<Arc<PagedFile>> {
        self.0.requests.fetch_add(1, Relaxed);
        self.0.by_inode.read().get(&inode.0)?.upgrade()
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
    tracing::error!("{error}");
    match error {
        Error::Work(error) if error.kind() == std::io::ErrorKind::StorageFull => Errno::ENOSPC,
        _ => Errno::EIO,
    }
}

impl Filesystem for Fuse {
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
            // The guest has a page cache of its own, and a seal must see every write.
            Content::Disk(_) => FopenFlags::FOPEN_DIRECT_IO,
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
        let length = file.size.saturating_sub(offset).min(size.into()) as usize;
        let read = match &file.content {
            Content::Ram(image) => image.read_at(offset, length),
            Content::Disk(disk) => disk.read_at(offset, length),
        };
        match read {
            Ok(bytes) => reply.data(&bytes),
            Err(error) => {
                *file.read_error.lock() = Some(error.to_string());
                reply.error(errno(&error));
            }
        }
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
        match &file.content {
            Content::Ram(_) => reply.error(Errno::EROFS),
            Content::Disk(_) if data.len() as u64 > file.size.saturating_sub(offset) => {
                reply.error(Errno::ENOSPC)
            }
            Content::Disk(disk) => match disk.write_at(offset, data) {
                Ok(()) => reply.written(data.len() as u32),
                Err(error) => reply.error(errno(&error)),
            },
        }
    }

    /// A disk lasts only as long as its VM, and a snapshot is what makes it durable. After this answer
    /// the kernel reports success without asking.
    fn fsync(&self, _: &Request, inode: INodeNo, _: FileHandle, _: bool, reply: ReplyEmpty) {
        self.file(inode);
        reply.error(Errno::ENOSYS);
    }

    /// QEMU's balloon punches holes in the RAM file even when it is mapped privately. Succeeding
    /// while doing nothing frees its memory and spares its siblings.
    fn fallocate(
        &self,
        _: &Request,
        inode: INodeNo,
        _: FileHandle,
        _: u64,
        _: u64,
        _: i32,
        reply: ReplyEmpty,
    ) {
        match self.file(inode).as_deref() {
            Some(PagedFile { content: Content::Ram(_), .. }) => reply.ok(),
            // ENOSYS would stop the kernel from asking about RAM files too.
            _ => reply.error(Errno::EOPNOTSUPP),
        }
    }
}
