//! How an upload gets from the replica that took it to the one that builds: in sealed parts, through the store.

use super::{
    Caller, Service,
    blobs::{LIFETIME, unwritable},
    check,
};
use crate::{Result, SECOND, catalog::UploadRow, now};
use bytes::Bytes;
use coppice_images::{Digest, MAX_BLOB};
use coppice_proto::{Code, Id};
use coppice_store::objects::UPLOADS;
use futures_util::{StreamExt, stream};
use std::{collections::HashSet, sync::Arc};
use tokio::io::AsyncReadExt;

const PART: u64 = 8 << 20;
/// Parts are written before their row, and no upload takes this long.
const GRACE: i64 = 6 * 3600 * SECOND;

impl Caller {
    pub(super) async fn share_blob(&self, digest: &Digest) -> Result<()> {
        let (service, name) = (&self.service, digest.to_string());
        if service.fleet().is_err() || service.catalog.use_upload(&self.team, &name).await?.is_some() {
            return Ok(());
        }
        let mut row =
            UploadRow { digest: name.clone(), folder: format!("{UPLOADS}{}/", Id::random("up")), parts: 0 };
        let mut file = tokio::fs::File::open(self.blob_path(digest)).await.map_err(unwritable)?;
        let objects = service.reachable_store().await?.objects();
        loop {
            let (mut part, object) = (Vec::new(), format!("{}{}", row.folder, row.parts));
            if (&mut file).take(PART).read_to_end(&mut part).await.map_err(unwritable)? == 0 {
                return service.catalog.put_upload(&self.team, &name, &row).await;
            }
            objects.put(&object, service.vault.seal_bytes(&object, part)?.into()).await?;
            row.parts += 1;
        }
    }

    /// Brings it here if another replica took it. This counts as a use.
    pub(super) async fn fetch_blob(&self, digest: &str) -> Result<()> {
        let (service, digest): (_, Digest) = (&self.service, digest.parse().map_err(check::invalid)?);
        if service.fleet().is_err() {
            return Ok(());
        }
        let row = service.catalog.use_upload(&self.team, &digest.to_string()).await?;
        let Some(UploadRow { folder, parts, .. }) = row.filter(|_| !self.blob_path(&digest).exists()) else {
            return Ok(());
        };
        let reader = service.clone();
        let parts =
            stream::iter(0..parts).then(move |part| reader.clone().read_part(format!("{folder}{part}")));
        let (file, found) = service.receive(parts.boxed(), MAX_BLOB, drop).await?;
        self.keep_blob(file, &found).await
    }
}

impl Service {
    async fn read_part(self: Arc<Self>, object: String) -> Result<Bytes> {
        let sealed = self.reachable_store().await?.objects().get(&object, None).await?;
        let part = sealed.and_then(|sealed| self.vault.open_bytes(&object, sealed.into()));
        part.map(Bytes::from).ok_or_else(|| {
            Code::StoreFailed.because(format!("the store's object {object} is missing or damaged"))
        })
    }

    pub(super) async fn sweep_shared_blobs(self: Arc<Self>) -> Result<()> {
        let kept: HashSet<_> = self
            .catalog
            .forget_uploads_before(now() - LIFETIME.as_micros() as i64)
            .await?
            .into_iter()
            .collect();
        if self.fleet().is_err() {
            return Ok(());
        }
        let objects = self.reachable_store().await?.objects();
        for object in objects.list(UPLOADS).await? {
            let folder = object.name.trim_end_matches(|last: char| last.is_ascii_digit());
            if !kept.contains(folder) && object.modified * SECOND < now() - GRACE {
                objects.delete(&object.name).await?;
            }
        }
        Ok(())
    }
}
