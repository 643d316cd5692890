//! Snapshots as content-addressed layers, and the pager that presents them as files.
//!
//! A disk and a RAM image are the same thing here: a flat map from pages to chunks. Nothing in this
//! crate knows of sandboxes. `docs/formats.md` gives the formats.

mod cache;
mod disk;
mod format;
mod image;
mod index;
mod map;
pub mod objects;
mod overlay;
pub mod pager;
pub mod parcels;
mod reader;
mod snapshot;
mod store;
mod upkeep;
mod writer;

pub use disk::Disk;
pub use image::Image;
pub use overlay::{Overlay, data_pages};
pub use snapshot::{Contents, Key, Snapshot};
pub use store::{Options, Store};
pub use upkeep::Peers;

use coppice_proto::{Code, Fault, random};
use std::{io, sync::Arc};

pub const PAGE: usize = 4096;
/// The size of every volume's file. A restored guest does not notice a drive's size change, so each
/// slot is this large from boot, and the filesystem in it is smaller.
pub const SLOT_BYTES: u64 = 512 << 30;

#[derive(Clone, Debug, thiserror::Error)]
pub enum Error {
    #[error("the store has no object {0}")]
    NoSnapshot(String),
    #[error("the store's object {object} {how}")]
    Damaged { object: String, how: String },
    #[error("the store's object {object} is in format {format}, which this release of Coppice cannot read")]
    Format { object: String, format: String },
    #[error("{0}")]
    Objects(String),
    #[error("the pager's work files: {0}")]
    Work(Arc<io::Error>),
}

pub type Result<T> = std::result::Result<T, Error>;

impl Error {
    fn damaged(object: impl ToString, how: impl ToString) -> Error {
        Error::Damaged { object: object.to_string(), how: how.to_string() }
    }
}

impl From<io::Error> for Error {
    fn from(error: io::Error) -> Error {
        Error::Work(error.into())
    }
}

impl From<tokio::task::JoinError> for Error {
    fn from(error: tokio::task::JoinError) -> Error {
        io::Error::from(error).into()
    }
}

impl From<Error> for Fault {
    fn from(error: Error) -> Fault {
        let code = match error {
            Error::NoSnapshot(_) => Code::SnapshotNotFound,
            Error::Damaged { .. } => Code::SnapshotDamaged,
            Error::Format { .. } => Code::SnapshotIncompatible,
            Error::Objects(_) | Error::Work(_) => Code::StoreFailed,
        };
        code.because(error)
    }
}
