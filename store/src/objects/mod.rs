//! Where objects are kept: a directory or S3, behind one trait.

mod copy;
mod directory;
mod s3;

pub use copy::{check_unused, copy};
pub use directory::Directory;
pub use s3::S3;

use crate::Result;
use bytes::Bytes;
use std::{ops::Range, sync::Arc};

/// Names that start with this are the control plane's. Nothing here counts, collects or copies them.
pub const UPLOADS: &str = "uploads/";

#[derive(Clone, Debug, PartialEq)]
pub struct Listed {
    pub name: String,
    pub size: u64,
    /// In seconds since 1970.
    pub modified: i64,
}

/// A call waits out an outage, so an error is one that waiting would not cure.
#[tonic::async_trait]
pub trait Objects: Send + Sync {
    /// Durable on return, and whole or absent after a crash.
    async fn put(&self, name: &str, bytes: Bytes) -> Result<()>;

    /// `None` if there is no such object. A range is cut at the object's end.
    async fn get(&self, name: &str, range: Option<Range<u64>>) -> Result<Option<Bytes>>;

    /// Every object below `folder`, which is empty or ends in a slash.
    async fn list(&self, folder: &str) -> Result<Vec<Listed>>;

    /// Succeeds if there is no such object.
    async fn delete(&self, name: &str) -> Result<()>;

    /// Whether reads are worth keeping on the local disk.
    fn is_remote(&self) -> bool;

    /// Why calls are waiting, while they are.
    fn outage(&self) -> Option<String> {
        None
    }
}

/// `url` is `s3://BUCKET/PREFIX`, or a directory's path.
pub async fn open(url: &str, endpoint: Option<&str>) -> Result<Arc<dyn Objects>> {
    Ok(match url.strip_prefix("s3://") {
        Some(location) => Arc::new(S3::connect(location, endpoint).await?),
        None => Arc::new(Directory::open(url.into())?),
    })
}
