//! Copies a store while snapshots are being written to it. No collection may run meanwhile.
//!
//! A manifest names only what was durable before it. So the manifests are read before the rest is
//! listed, and written after it.

use super::{Listed, Objects, UPLOADS};
use crate::{
    Error, Result,
    format::name::{self, CATALOG, Name, OWNER, Part},
};
use futures_util::{StreamExt, TryStreamExt, stream};
use std::{collections::HashMap, io::Write, os::unix::fs::FileExt};

/// Each holds an object in memory.
const AT_ONCE: usize = 8;

fn is_manifest(name: &str) -> bool {
    matches!(name::parse(name), Some(Name::Manifest(_)))
}

pub async fn check_unused(objects: &dyn Objects) -> Result<()> {
    match objects.get(CATALOG, None).await? {
        None => Ok(()),
        Some(_) => Err(Error::Objects("the destination is a cluster's store; choose an empty prefix".into())),
    }
}

/// Returns the bytes that it copied. It deletes nothing, and a second run skips the layers of the first.
pub async fn copy(from: &dyn Objects, to: &dyn Objects) -> Result<u64> {
    check_unused(to).await?;
    let owner = from.get(OWNER, None).await?;
    if to.get(OWNER, None).await?.is_some_and(|theirs| owner.as_ref() != Some(&theirs)) {
        return Err(Error::Objects(
            "the destination holds another installation's store; choose an empty one".into(),
        ));
    }

    // They hold device state, and can be too many to keep in memory.
    let (mut spool, mut manifests, mut copied) = (tempfile::tempfile()?, Vec::new(), 0);
    let mut listed = from.list("").await?;
    listed.retain(|object| is_manifest(&object.name));
    let read = |Listed { name, .. }| async move { Result::Ok((from.get(&name, None).await?, name)) };
    let mut reads = stream::iter(listed).map(read).buffer_unordered(AT_ONCE);
    while let Some((bytes, name)) = reads.try_next().await? {
        let bytes = bytes.ok_or_else(|| vanished(&name))?;
        spool.write_all(&bytes)?;
        manifests.push((name, copied, bytes.len()));
        copied += bytes.len() as u64;
    }

    let there: HashMap<_, _> = to.list("").await?.into_iter().map(|it| (it.name, it.size)).collect();
    let mut rest = from.list("").await?;
    rest.retain(|Listed { name, .. }| {
        ![OWNER, CATALOG].contains(&&**name)
            && !name.starts_with(UPLOADS)
            && !crate::parcels::is_download(name)
            && !is_manifest(name)
    });
    let (mut layers, others): (Vec<_>, Vec<_>) = rest
        .into_iter()
        .partition(|it| matches!(name::parse(&it.name), Some(Name::OfLayer(_, Part::Layer, _))));
    layers.retain(|layer| there.get(&layer.name) != Some(&layer.size));
    // Forwards name layers too.
    for objects in [layers, others] {
        let transfer = |Listed { name, .. }| async move {
            let bytes = from.get(&name, None).await?.ok_or_else(|| vanished(&name))?;
            to.put(&name, bytes.clone()).await.map(|()| bytes.len() as u64)
        };
        let sizes: Vec<_> =
            stream::iter(objects).map(transfer).buffer_unordered(AT_ONCE).try_collect().await?;
        copied += sizes.iter().sum::<u64>();
    }

    let spool = &spool;
    let write = |(name, offset, length): (String, u64, usize)| async move {
        let mut bytes = vec![0; length];
        spool.read_exact_at(&mut bytes, offset)?;
        to.put(&name, bytes.into()).await
    };
    stream::iter(manifests).map(write).buffer_unordered(AT_ONCE).try_collect::<()>().await?;
    // Last, so that no server takes half a copy for its store.
    if let Some(owner) = owner {
        copied += owner.len() as u64;
        to.put(OWNER, owner).await?;
    }
    Ok(copied)
}

fn vanished(name: &str) -> Error {
    Error::Objects(format!("{name} was deleted during the copy; copy again while no collection runs"))
}
