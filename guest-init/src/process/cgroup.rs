//! One cgroup for each command, so that its whole tree can be killed, `setsid` or not.

use std::{fs, io};

pub struct Cgroup {
    pub number: u64,
    path: String,
}

impl Cgroup {
    pub fn create(number: u64) -> io::Result<Cgroup> {
        let path = format!("/sys/fs/cgroup/exec-{number}");
        fs::create_dir(&path)?;
        Ok(Cgroup { number, path })
    }

    /// A process joins by writing `0` to this.
    pub fn entrance(&self) -> io::Result<fs::File> {
        fs::File::options().write(true).open(format!("{}/cgroup.procs", self.path))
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

/// How many processes the kernel has killed for memory since boot.
pub fn oom_kills() -> u64 {
    let counters = fs::read_to_string("/proc/vmstat").unwrap_or_default();
    counters.lines().find_map(|line| line.strip_prefix("oom_kill ")?.parse().ok()).unwrap_or(0)
}
