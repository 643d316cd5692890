//! Counts the processes that the kernel has killed for memory.

use std::{
    cell::Cell,
    fs::{self, File},
    io,
    os::unix::fs::OpenOptionsExt,
};

pub struct Kills {
    kernel_log: File,
    count: Cell<u64>,
}

impl Kills {
    pub fn open() -> io::Result<Kills> {
        let kernel_log = File::options().read(true).custom_flags(libc::O_NONBLOCK).open("/dev/kmsg")?;
        Ok(Kills { kernel_log, count: 0.into() })
    }

    pub fn now(&self) -> u64 {
        let counters = fs::read_to_string("/proc/vmstat").unwrap_or_default();
        self.count
            .set(counters.lines().find_map(|line| line.strip_prefix("oom_kill ")?.parse().ok()).unwrap_or(0));
        self.count.get()
    }

    /// The counters are slow to read, and the kernel logs every kill. So this reads them only if it has logged
    /// something, and may miss a kill that is under way.
    pub fn logged(&self) -> u64 {
        if rustix::io::read(&self.kernel_log, &mut [0; 1]) == Err(rustix::io::Errno::AGAIN) {
            return self.count.get();
        }
        let _ = rustix::fs::seek(&self.kernel_log, rustix::fs::SeekFrom::End(0));
        self.now()
    }
}
