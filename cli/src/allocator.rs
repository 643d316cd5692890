//! Makes the C library's allocator return what has been freed.

use std::{io, thread, time::Duration};

const TRIM_EVERY: Duration = Duration::from_secs(10);

/// Left to itself, it makes eight heaps for each CPU and raises its thresholds with each large buffer, until each
/// heap keeps up to 64 MiB.
pub fn set_limits() {
    let cpus = thread::available_parallelism().map_or(1, usize::from);
    // SAFETY: the calls only change settings, and there is no other thread.
    unsafe {
        libc::mallopt(libc::M_ARENA_MAX, 2 * cpus as i32);
        libc::mallopt(libc::M_MMAP_THRESHOLD, 2 << 20);
        libc::mallopt(libc::M_TRIM_THRESHOLD, 4 << 20);
    }
}

/// Unasked, it returns only the end of a heap, so one live block there keeps all the free pages before it.
pub fn keep_trimming() -> io::Result<()> {
    let trim = || {
        loop {
            thread::sleep(TRIM_EVERY);
            // SAFETY: it takes the allocator's locks, and touches only free blocks.
            unsafe { libc::malloc_trim(0) };
        }
    };
    thread::Builder::new().name("trim".into()).spawn(trim).map(drop)
}
