//! Snapshots as content-addressed layers, and the pager that presents them as files.
//!
//! A disk and a RAM image are the same thing here: a flat map from pages to chunks. Nothing in this
//! crate knows of sandboxes. `docs/storage.md` gives the formats.

mod chunks;
mod directory;
mod disk;
mod image;
mod layer;
mod map;
pub mod pager;
mod snapshot;

pub use chunks::Chunks;
pub use disk::Disk;
pub use image::{Image, Overlay};
pub use snapshot::{Key, Snapshot};

use coppice_proto::{Code, Fault};
use std::{io, path::PathBuf};

pub const PAGE: usize = 4096;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("snapshot {0} is not in the store")]
    NoSnapshot(String),
    #[error("the store is damaged: {0}")]
    Damaged(String),
    #[error("{}: {source}", path.display())]
    Object { path: PathBuf, source: io::Error },
    #[error("the pager's work files: {0}")]
    Work(#[from] io::Error),
}

pub type Result<T> = std::result::Result<T, Error>;

impl From<Error> for Fault {
    fn from(error: Error) -> Fault {
        let code = match error {
            Error::NoSnapshot(_) => Code::SnapshotNotFound,
            Error::Damaged(_) => Code::SnapshotDamaged,
            Error::Object { .. } | Error::Work(_) => Code::StoreFailed,
        };
        code.because(error)
    }
}
