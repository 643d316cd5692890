//! Files that builds read: uploads, which are kept by digest for a while, and downloads.

use super::{ByteStream, Caller, Service, check};
use crate::service::access::Role;
use crate::{Result, catalog::UploadRow};
use coppice_images::{Digest, MAX_BLOB, MAX_CONTEXT, Part};
use coppice_proto::{Code, Fault, api};
use futures_util::TryStreamExt;
use std::{
    fs::{self, File},
    io,
    path::{Path, PathBuf},
    time::{Duration, SystemTime},
};
use tempfile::NamedTempFile;
use tokio::io::AsyncWriteExt;

pub(super) const LIFETIME: Duration = Duration::from_secs(3600);

pub(super) fn unwritable(error: io::Error) -> Fault {
    Code::StoreFailed.because(format!("the server's folder for uploads: {error}"))
}

/// Removes the files that have not been written or used for a while. Builds that have one open keep it.
pub(super) fn sweep(folder: &Path) {
    for file in fs::read_dir(folder).into_iter().flatten().flatten() {
        if file.metadata().and_then(|it| it.modified()).is_ok_and(|time| time + LIFETIME < SystemTime::now())
        {
            let _ = fs::remove_file(file.path());
        }
    }
}

impl Service {
    /// `progress` is told how much has come.
    pub(super) async fn receive(
        &self,
        mut bytes: ByteStream,
        limit: u64,
        mut progress: impl FnMut(u64),
    ) -> Result<(NamedTempFile, Digest)> {
        let named = fs::create_dir_all(&self.blobs)
            .and_then(|()| NamedTempFile::new_in(&self.blobs))
            .map_err(unwritable)?;
        let mut file = tokio::io::BufWriter::with_capacity(
            1 << 20,
            tokio::fs::File::from(named.reopen().map_err(unwritable)?),
        );
        let (mut hash, mut size) = (aws_lc_rs::digest::Context::new(&aws_lc_rs::digest::SHA256), 0);
        while let Some(piece) = bytes.try_next().await? {
            size += piece.len() as u64;
            if size > limit {
                return Err(Code::TooLarge.because(format!("it is over the limit of {limit} bytes")));
            }
            hash.update(&piece);
            file.write_all(&piece).await.map_err(unwritable)?;
            progress(size);
        }
        file.flush().await.map_err(unwritable)?;
        Ok((named, format!("sha256:{}", hex::encode(hash.finish())).parse().map_err(check::invalid)?))
    }
}

impl Caller {
    pub(super) fn blob_path(&self, digest: &Digest) -> PathBuf {
        self.service.blobs.join(format!("{}-{}", self.team, digest.hex()))
    }

    /// Opening it counts as a use.
    pub(super) fn open_blob(&self, digest: &str) -> Result<(Digest, Part)> {
        let digest = digest.parse().map_err(check::invalid)?;
        let opened = File::open(self.blob_path(&digest))
            .and_then(|file| file.set_modified(SystemTime::now()).and(Part::whole(file)));
        match opened {
            Ok(part) => Ok((digest, part)),
            Err(error) if error.kind() == io::ErrorKind::NotFound => {
                Err(Code::BlobNotFound.because(format!("no blob {digest}; upload it first")))
            }
            Err(error) => Err(unwritable(error)),
        }
    }

    pub(super) fn remove_blob(&self, digest: &Digest) {
        let _ = fs::remove_file(self.blob_path(digest));
    }

    pub async fn get_blob(self, request: api::BlobRef) -> Result<api::Blob> {
        self.need(Role::Member)?;
        self.fetch_blob(&request.digest).await?;
        Ok(api::Blob { size_bytes: self.open_blob(&request.digest)?.1.size(), digest: request.digest })
    }

    pub async fn put_blob(self, request: api::BlobRef, bytes: ByteStream) -> Result<api::Blob> {
        self.need(Role::Member)?;
        self.need_storage().await?;
        let claimed: Digest = request.digest.parse().map_err(check::invalid)?;
        let (file, found) = self.service.receive(bytes, MAX_BLOB, drop).await?;
        if found != claimed {
            return Err(check::invalid(format!("the upload has the digest {found}, not {claimed}")));
        }
        self.keep_blob(file, &found).await?;
        self.share_blob(&found).await?;
        self.get_blob(request).await
    }

    pub(super) async fn put_keyed_blob(&self, key: &str, bytes: ByteStream) -> Result<()> {
        self.need_storage().await?;
        let (file, digest) = self.service.receive(bytes, MAX_CONTEXT, drop).await?;
        self.keep_blob(file, &digest).await?;
        self.share_blob(&digest).await?;
        self.service
            .catalog
            .put_upload(&self.team, key, &UploadRow { digest: digest.to_string(), ..Default::default() })
            .await
    }

    /// This counts as a use of the key and of the blob.
    pub(super) async fn recall_blob(&self, key: &str) -> Result<Option<String>> {
        let Some(UploadRow { digest, .. }) = self.service.catalog.use_upload(&self.team, key).await? else {
            return Ok(None);
        };
        self.fetch_blob(&digest).await?;
        Ok(Some(digest).filter(|digest| self.open_blob(digest).is_ok()))
    }

    pub(super) async fn keep_blob(&self, file: NamedTempFile, digest: &Digest) -> Result<()> {
        // Steps are cached by its name, so a power cut must not leave other bytes under it.
        let path = self.blob_path(digest);
        let kept = tokio::task::spawn_blocking(move || {
            file.as_file().sync_all().and_then(|()| Ok(file.persist(path).map(drop)?))
        });
        kept.await.unwrap_or_else(|panic| Err(panic.into())).map_err(unwritable)
    }
}
