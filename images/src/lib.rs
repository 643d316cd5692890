//! What disks are made from. `stock`, `kernel` and the recipes make what a node needs before it can boot
//! anything, once, in a cache that any number of data directories share. The rest reads images and
//! Dockerfiles into plans, and never unpacks a layer.

mod apt;
mod archive;
mod cache;
mod context;
pub mod dockerfile;
mod ignore;
mod kernel;
pub mod oci;
pub mod reference;
pub mod stock;

pub use archive::{Archive, Part};
pub use cache::{Cache, find_program};
pub use context::{Context, MAX_CONTEXT, Selection, pack_context};
pub use ignore::Ignore;
pub use kernel::Kernel;
pub use oci::Config;
pub use reference::{Digest, Reference};

use std::{
    fs, io,
    os::fd::AsRawFd,
    path::{Path, PathBuf},
    process::Command,
};

/// The programs that the recipes run, each with its Debian package.
pub const TOOLS: [(&str, &str); 5] = [
    ("apt-get", "apt"),
    ("mmdebstrap", "mmdebstrap"),
    ("fakeroot", "fakeroot"),
    ("mke2fs", "e2fsprogs"),
    ("depmod", "kmod"),
];

/// The program that carries out a step inside its VM.
pub const BUILDER: &[u8] = include_bytes!(concat!(env!("GUEST_PROGRAMS"), "/builder"));
/// The largest layer or upload.
pub const MAX_BLOB: u64 = 64 << 30;

const FIRECRACKER_RECIPE: &str = include_str!("../recipes/firecracker.sh");

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("{program} failed (`coppice doctor` shows what this host lacks):\n{output}")]
    Program { program: String, output: String },
    #[error("{0}")]
    Unsupported(String),
    /// What a user gave is wrong.
    #[error("{0}")]
    Image(String),
    #[error("line {0}: {1}")]
    Line(usize, String),
    #[error(transparent)]
    Io(#[from] io::Error),
}

pub type Result<T> = std::result::Result<T, Error>;

/// A user's text, safe and short enough for a message.
pub fn quoted(text: &str) -> String {
    format!("{:?}", &text[..text.floor_char_boundary(80)])
}

/// A file whose lines end in CR alone would read as one line.
fn check_line_ends(text: &str) -> Result<()> {
    let line = text.lines().position(|line| line.trim_end().contains('\r'));
    line.map_or(Ok(()), |line| {
        Err(Error::Line(line + 1, "it has a lone CR; end lines with LF or CRLF".into()))
    })
}

/// `path` as seen from `directory`.
pub fn absolute(directory: &str, path: &str) -> String {
    format!("/{}", coppice_proto::entries::clean(&Path::new(directory).join(path)).0.display())
}

/// A filesystem image.
#[derive(Clone)]
pub struct Disk {
    pub path: PathBuf,
    /// Of the content, in hex.
    pub digest: String,
    pub bytes: u64,
}

impl Disk {
    /// Notes the image's digest beside it, so that later starts need not read it.
    fn seal(path: PathBuf) -> Result<()> {
        let digest = blake3::Hasher::new().update_reader(fs::File::open(&path)?)?.finalize();
        Ok(fs::write(path.with_extension("digest"), &digest.to_hex()[..32])?)
    }

    fn open(path: PathBuf) -> Result<Disk> {
        Ok(Disk {
            digest: fs::read_to_string(path.with_extension("digest"))?,
            bytes: path.metadata()?.len(),
            path,
        })
    }
}

/// An ext4 image with nothing in it, as an unnamed sparse file in `folder`.
pub fn empty_filesystem(folder: &Path, bytes: u64) -> Result<fs::File> {
    let file = tempfile::tempfile_in(folder)?;
    file.set_len(bytes)?;
    // The inode tables and the journal are zeros already. A small journal keeps stale data from being stored.
    let mut command = Command::new("mke2fs");
    command.args(["-qF", "-t", "ext4", "-b", "4096", "-i", "16384", "-m", "0", "-O", "^resize_inode"]);
    command.args(["-E", "lazy_itable_init=1,lazy_journal_init=1,root_owner=0:0", "-J"]);
    command.arg(format!("size={}", (bytes >> 27).clamp(4, 64)));
    cache::run("mke2fs", command.arg(format!("/proc/{}/fd/{}", std::process::id(), file.as_raw_fd())))?;
    Ok(file)
}

impl Cache {
    /// Whether a server could start with none of the [`TOOLS`].
    pub fn is_prepared(&self, kernel_package: Option<&Path>) -> Result<bool> {
        Ok(self.folder("kernel", &kernel::inputs(kernel_package)?).exists() && self.has_stock(&stock::BASE))
    }

    /// The path of `firecracker`, which has `jailer` beside it.
    pub fn firecracker(&self) -> Result<PathBuf> {
        let folder = self.get_or_make("firecracker", FIRECRACKER_RECIPE.as_bytes(), |folder| {
            tracing::info!("downloading Firecracker; this happens once");
            cache::run_recipe("the download of Firecracker", FIRECRACKER_RECIPE, folder, [""; 0])
        })?;
        Ok(folder.join("firecracker"))
    }
}
