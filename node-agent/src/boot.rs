//! Booted snapshots of templates. They are a cache: named by all that they depend on, and made on demand.

use crate::{Result, log::Log, machine::Attached, node::Runtime};
use coppice_proto::{
    Code,
    guest::{self, Identity, request::Call},
    node::{Shape, SnapshotKey},
};
use std::sync::Arc;

/// Returns the snapshot to restore for a sandbox of `shape` on `disk`.
pub async fn prepare(runtime: &Arc<Runtime>, disk: &SnapshotKey, shape: Shape) -> Result<SnapshotKey> {
    let platform = runtime.vmm.platform();
    let inputs = format!(
        "{} {shape:?} {} {} {} {}",
        disk.id, platform.vmm, platform.version, platform.cpu, runtime.kernel.digest
    );
    let booted = SnapshotKey {
        scope: disk.scope.clone(),
        id: format!("boot{}", &blake3::hash(inputs.as_bytes()).to_hex()[..32]),
    };
    let pager = runtime.pager.get().await?;
    let is_missing = async || match pager.persist(&booted).await {
        Err(fault) if matches!(fault.code, Code::SnapshotNotFound | Code::SnapshotDamaged) => Ok(true),
        stored => stored.map(|_| false),
    };
    if is_missing().await? {
        let _alone = runtime.booting.lock().await;
        if is_missing().await? {
            boot(runtime, disk, shape, &booted).await?;
        }
    }
    Ok(booted)
}

async fn boot(runtime: &Arc<Runtime>, disk: &SnapshotKey, shape: Shape, booted: &SnapshotKey) -> Result<()> {
    tracing::info!(
        "booting a template with {} CPUs and {} MiB, to snapshot it",
        shape.cpus,
        shape.memory_bytes >> 20
    );
    let authority = runtime.gate.authority.certificate().into();
    let identity =
        Identity { hostname: "template".into(), user: "root".into(), authority, ..Identity::default() };
    let attached = Attached::to(runtime, disk, shape).await?;
    let mut machine = attached.start(&Log::in_folder(&runtime.folder), None, &identity).await?;
    if let Some(link) = machine.link() {
        // Whatever the first command reads from disk, every clone would read again. The image may have no `true`.
        let start =
            guest::Start { id: "warm".into(), argv: vec!["true".into()], follow: true, ..Default::default() };
        let mut stream =
            crate::guest::open(&link, &guest::Request { call: Some(Call::Start(start)) }).await?;
        while let Ok(Some(_)) = crate::guest::next_reply(&mut stream).await {}
        crate::guest::command(&link, Call::Sync(guest::Empty {})).await?;
    }
    machine.capture(booted, true).await?;
    machine.pager().persist(booted).await?;
    machine.release().await;
    Ok(())
}
