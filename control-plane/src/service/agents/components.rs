//! Components: from an upload to the store, and from there to any replica's agent host.

use crate::{
    Result,
    catalog::UploadRow,
    service::{Caller, blobs::unwritable, check},
};
use coppice_images::Digest;
use coppice_proto::{Code, Id, agent};
use futures_util::{StreamExt, TryStreamExt};
use std::os::unix::ffi::OsStrExt;

const MAX_COMPONENT: u64 = 128 << 20;

impl Caller {
    /// Has this replica's host compile it, from an upload or else from the store.
    pub(super) async fn prepare_component(&self, name: &str) -> Result<()> {
        let (service, digest): (_, Digest) =
            (&self.service, name.parse().map_err(|why| check::invalid(format!("component: {why}")))?);
        // So that no team takes all of the host's compilers.
        let _alone = service.locks.lock(format!("compile {}", self.team)).await;
        self.fetch_blob(name).await?;
        if !self.blob_path(&digest).exists()
            && let Some(owner) = service.catalog.parcel_of_component(&self.team, name).await?
        {
            let parcel =
                service.reachable_store().await?.parcels().place(&self.team, &owner, name).get().await?;
            let parcel = parcel.ok_or_else(|| {
                Code::BlobNotFound.because("the store lacks the component; deploy the agent again")
            })?;
            let (file, found) = service.receive(parcel.body.err_into().boxed(), MAX_COMPONENT, drop).await?;
            self.keep_blob(file, &found).await?;
        }
        if self.open_blob(name)?.1.size() > MAX_COMPONENT {
            return Err(Code::TooLarge.because(format!("a component is at most {} MiB", MAX_COMPONENT >> 20)));
        }
        let path = self.blob_path(&digest).as_os_str().as_bytes().to_vec().into();
        service
            .agents
            .host()?
            .prepare(agent::Component { digest: name.into(), path })
            .await
            .map(drop)
            .map_err(Into::into)
    }

    /// Returns the owner of its parcel. An upload's row keeps that until a version does.
    pub(super) async fn store_component(&self, name: &str) -> Result<String> {
        let (service, catalog) = (&self.service, &self.service.catalog);
        self.prepare_component(name).await?;
        let owner = catalog
            .parcel_of_component(&self.team, name)
            .await?
            .unwrap_or_else(|| Id::random("cp").to_string());
        catalog
            .put_upload(
                &self.team,
                &owner,
                &UploadRow { digest: name.into(), folder: owner.clone(), parts: 0 },
            )
            .await?;
        let place = service.reachable_store().await?.parcels().place(&self.team, &owner, name);
        if place.get().await?.is_none() {
            self.need_storage().await?;
            let (path, mut packer) = (self.blob_path(&self.open_blob(name)?.0), place.pack());
            for piece in tokio::fs::read(path).await.map_err(unwritable)?.chunks(1 << 20) {
                packer.add(piece).await?;
            }
            packer.finish(Default::default()).await?;
        }
        Ok(owner)
    }
}
