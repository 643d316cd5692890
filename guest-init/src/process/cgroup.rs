//! One cgroup for each command, so that its whole tree can be killed, `setsid` or not.

use std::{
    cell::Cell,
    fs::{self, File},
    io,
    os::fd::OwnedFd,
};

pub struct Cgroup {
    pub number: u64,
    path: String,
    /// Until its first process is started.
    folder: Cell<Option<OwnedFd>>,
}

impl Cgroup {
    pub fn create(number: u64) -> io::Result<Cgroup> {
        let path = format!("/sys/fs/cgroup/exec-{number}");
        fs::create_dir(&path)?;
        let folder = File::open(&path).inspect_err(|_| _ = fs::remove_dir(&path))?;
        Ok(Cgroup { number, path, folder: Some(folder.into()).into() })
    }

    /// What a process is started in.
    pub fn take_folder(&self) -> io::Result<OwnedFd> {
        self.folder.take().ok_or(io::ErrorKind::NotFound.into())
    }

    /// Root in the guest can remove one that is empty.
    pub fn exists(&self) -> bool {
        rustix::fs::access(&self.path, rustix::fs::Access::EXISTS).is_ok()
    }

    pub fn kill(&self) {
        // It is gone only if it was empty.
        let _ = fs::write(format!("{}/cgroup.kill", self.path), "1");
    }

    /// Whether it is gone. It stays while it has members.
    pub fn remove(&self) -> bool {
        fs::remove_dir(&self.path).map_or_else(|error| error.kind() == io::ErrorKind::NotFound, |()| true)
    }
}
