//! Random bytes: fresh ones for the kernel, and under a seed, a fixed stream for each command.
//!
//! The kernel's generator cannot be pinned, since it mixes in the timing of interrupts. So guest-init answers
//! `getrandom` and serves the two devices itself. That cannot be undone, and without a seed it passes on the kernel's bytes.

mod device;
mod syscall;

use std::{
    collections::BTreeMap,
    fs::{self, File},
    hash::{DefaultHasher, Hash, Hasher},
    io::{self, Read},
    os::fd::AsRawFd,
    path::Path,
    sync::{LazyLock, Mutex, MutexGuard, PoisonError},
};

const RNDADDENTROPY: libc::Ioctl = 0x4008_5203;
const RNDRESEEDCRNG: libc::Ioctl = 0x5207;
const RANDOM_ADDRESSES: &str = "/proc/sys/kernel/randomize_va_space";
const MAX_STREAMS: usize = 4096;

/// It is opened before any seed covers its name.
static KERNEL: LazyLock<io::Result<File>> = LazyLock::new(|| File::open("/dev/urandom"));
static STREAMS: Mutex<Streams> = Mutex::new(Streams { seed: None, drawn: BTreeMap::new(), addresses: None });

struct Streams {
    seed: Option<u64>,
    /// How many words each cgroup has had.
    drawn: BTreeMap<String, u64>,
    /// The kernel's own setting, from the first seed on.
    addresses: Option<Vec<u8>>,
}

fn streams() -> MutexGuard<'static, Streams> {
    STREAMS.lock().unwrap_or_else(PoisonError::into_inner)
}

fn kernel() -> io::Result<&'static File> {
    KERNEL.as_ref().map_err(|error| error.kind().into())
}

pub fn reseed(entropy: &[u8]) -> io::Result<()> {
    #[repr(C)]
    struct PoolInfo {
        bits: i32,
        length: i32,
        bytes: [u8; 32],
    }
    let bytes = *entropy.first_chunk().ok_or(io::ErrorKind::InvalidInput)?;
    let (info, random) = (PoolInfo { bits: 256, length: 32, bytes }, kernel()?.as_raw_fd());
    // SAFETY: the first ioctl reads `info`, which holds the `length` bytes that it claims, and the
    // second takes no argument.
    let failed =
        unsafe { libc::ioctl(random, RNDADDENTROPY, &info) != 0 || libc::ioctl(random, RNDRESEEDCRNG) != 0 };
    if failed { Err(io::Error::last_os_error()) } else { Ok(()) }
}

/// Must be called on the thread that starts commands.
pub fn pin(seed: Option<u64>) -> io::Result<()> {
    if streams().seed == seed {
        return Ok(());
    }
    let known = streams().addresses.clone();
    let addresses = match known {
        Some(addresses) => addresses,
        None => {
            device::cover().and_then(|()| syscall::intercept()).and_then(|()| fs::read(RANDOM_ADDRESSES))?
        }
    };
    let written = fs::write(RANDOM_ADDRESSES, if seed.is_some() { b"0" } else { &addresses[..] });
    *streams() = Streams { seed, drawn: BTreeMap::new(), addresses: Some(addresses) };
    written
}

/// The next bytes for this thread's command. guest-init itself has the root cgroup, and gets the kernel's.
fn draw(thread: u32, length: usize) -> io::Result<Vec<u8>> {
    let cgroup = fs::read_to_string(format!("/proc/{thread}/cgroup"))?;
    let (cgroup, mut streams) = (cgroup.trim_end().rsplit("::/").next().unwrap_or_default(), streams());
    let Some(seed) = streams.seed.filter(|_| !cgroup.is_empty()) else {
        let mut bytes = vec![0; length];
        return kernel()?.read_exact(&mut bytes).map(|()| bytes);
    };
    if streams.drawn.len() > MAX_STREAMS {
        streams.drawn.retain(|name, _| Path::new("/sys/fs/cgroup").join(name).exists());
    }
    let (drawn, mut stream) = (streams.drawn.entry(cgroup.into()).or_default(), DefaultHasher::new());
    (seed, cgroup).hash(&mut stream);
    let words = std::iter::repeat_with(|| {
        let mut word = stream.clone();
        *drawn += 1;
        word.write_u64(*drawn);
        word.finish().to_le_bytes()
    });
    Ok(words.flatten().take(length).collect())
}
