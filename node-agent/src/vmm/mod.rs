//! The two VMMs behind one trait. Both give a guest the same devices, and no network device:
//! the root disk, the modules disk, placeholders for volumes, a balloon, entropy and the link.

mod firecracker;
mod qemu;

pub use firecracker::Firecracker;
pub use qemu::Qemu;

use crate::process::Process;
use bytes::Bytes;
use coppice_proto::{
    Id,
    node::{Platform, Shape},
    socket,
};
use std::{
    fs::File,
    io,
    ops::Range,
    path::{Path, PathBuf},
    process::Command,
    time::Duration,
};
use tokio::net::UnixStream;

/// What a VMM's program can be called.
pub const PROGRAMS: [&str; 3] = ["qemu-system", "firecracker", "jailer"];
const PAGE: u64 = coppice_store::PAGE as u64;
/// A restore cannot add devices, so these drives exist before any volume does.
const VOLUME_SLOTS: usize = coppice_proto::MAX_VOLUMES;
const POLL: Duration = Duration::from_millis(1);
/// Huge pages would turn a one-byte write into 2 MiB of snapshot.
const KERNEL_ARGUMENTS: &str =
    "console=ttyS0 quiet panic=-1 transparent_hugepage=madvise init_on_alloc=0 cryptomgr.notests";

/// One run of a VMM. Its id is a whole argument of the process, and its folder is its own.
#[derive(Clone)]
pub struct Vm {
    pub id: Id,
    pub folder: PathBuf,
    pub shape: Shape,
}

/// All that a VMM must know of its guest, beside the shape, when it is spawned.
#[derive(Clone, Copy, Default)]
pub struct Outline {
    pub boots: bool,
    pub volumes: usize,
}

pub struct Launch<'a> {
    pub ram: &'a Path,
    pub disk: &'a Path,
    pub modules: &'a Path,
    /// By slot. Each has [`coppice_store::SLOT_BYTES`].
    pub volumes: Vec<&'a Path>,
    /// For the other slots: a file of that size, which takes no writes.
    pub blank: &'a Path,
    pub from: Origin<'a>,
}

impl Launch<'_> {
    pub fn outline(&self) -> Outline {
        Outline { boots: matches!(self.from, Origin::Boot { .. }), volumes: self.volumes.len() }
    }
}

pub enum Origin<'a> {
    Boot { kernel: &'a Path, initramfs: &'a Path },
    Restore { devices: &'a [u8] },
}

pub struct Capture {
    pub devices: Bytes,
    /// Laid out like RAM.
    pub ram: File,
    /// The pages of `ram` that count.
    pub written: Vec<Range<u64>>,
    /// Room in the VM's memory limit, to be dropped once `ram` is gone.
    pub room: Option<Box<dyn Send + Sync>>,
}

#[tonic::async_trait]
pub trait Vmm: Send + Sync {
    fn platform(&self) -> &Platform;

    /// The largest guest that it snapshots correctly.
    fn max_memory(&self) -> u64 {
        u64::MAX
    }

    /// Fills the VM's folder and returns the command to run, which waits for its files. The console goes to its stdout.
    fn command(&self, vm: &Vm, outline: Outline) -> io::Result<Command>;

    /// Takes charge of a process, just spawned or left by an earlier agent.
    fn control(&self, vm: &Vm, process: &Process) -> Box<dyn Control>;

    /// Opens a channel to guest-init. Only the link's greeting proves that it works.
    async fn dial(&self, vm: &Vm) -> io::Result<UnixStream>;

    /// Whether a snapshot kills channels, and a fresh one can be or become silently dead.
    fn drops_channels(&self) -> bool;

    /// Removes what the VM had outside its folder, once its process is gone.
    fn release(&self, id: &Id);
}

#[tonic::async_trait]
pub trait Control: Send + Sync {
    /// Gives a VMM that waits its files, and sets it running.
    async fn start(&mut self, launch: &Launch<'_>) -> io::Result<()>;

    /// Stops the guest and takes its device state and the pages written since the last capture, or if
    /// that one was `lost`, enough pages to make up for it. The guest stays stopped.
    async fn capture(&mut self, lost: bool, to_disk: bool) -> io::Result<Capture>;
    /// The guest inflates or deflates it in its own time.
    async fn set_balloon(&mut self, bytes: u64) -> io::Result<()>;

    /// Does no harm to a running guest.
    async fn resume(&mut self) -> io::Result<()>;
}

/// The name of a slot's file in a VM's folder.
fn volume(slot: usize) -> String {
    format!("volume{slot}")
}

/// Waits for a VMM that may be starting to listen. The caller gives up if the VMM exits.
async fn connect(path: &Path) -> io::Result<UnixStream> {
    loop {
        match socket::connect(path).await {
            Err(error)
                if matches!(error.kind(), io::ErrorKind::NotFound | io::ErrorKind::ConnectionRefused) =>
            {
                tokio::time::sleep(POLL).await;
            }
            connected => return connected,
        }
    }
}

/// What `program --version` prints after `marker`.
fn version_of(program: &Path, marker: &str) -> io::Result<[u32; 3]> {
    let named = |error| io::Error::other(format!("{}: {error}", program.display()));
    let printed =
        Command::new(program).arg("--version").output().map_err(|error| named(error.to_string()))?.stdout;
    let printed = String::from_utf8_lossy(&printed);
    let numbers = printed
        .split_once(marker)
        .into_iter()
        .flat_map(|(_, rest)| rest.split(|c: char| !c.is_ascii_digit()));
    let numbers: Vec<_> = numbers.take(3).map_while(|number| number.parse().ok()).collect();
    numbers.try_into().map_err(|_| named("it printed no version".into()))
}
