//! Booted snapshots of templates. They are a cache: named by all that they depend on, and made on demand.

use crate::{
    Result,
    attached::{Attached, Source},
    log::Log,
    machine::{FLUSH_WAIT, Keep, Machine},
    node::Runtime,
    pager,
};
use coppice_proto::{
    Code, Id,
    guest::{self, Identity, request::Call},
    node::{Shape, SnapshotKey},
    pager::SaveRecordingRequest,
};
use std::sync::Arc;

fn digest(inputs: &str, length: usize) -> String {
    blake3::hash(inputs.as_bytes()).to_hex()[..length].into()
}

/// How the ids of this node's booted snapshots of `disk` start, whatever their shape.
pub fn prefix(runtime: &Runtime, disk: &SnapshotKey) -> String {
    let platform = runtime.vmm.platform();
    let inputs = [&disk.id, &platform.vmm, &platform.version, &platform.cpu, &runtime.kernel.digest];
    format!("boot{}", digest(&format!("{inputs:?}"), 24))
}

/// Returns the snapshot to restore for a sandbox of `shape` on `disk`.
pub async fn prepare(runtime: &Arc<Runtime>, disk: &SnapshotKey, shape: Shape) -> Result<SnapshotKey> {
    let id = prefix(runtime, disk) + &digest(&format!("{shape:?}"), 16);
    let (booted, pager) = (SnapshotKey { scope: disk.scope.clone(), id }, runtime.pager.get().await?);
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

/// Starts a VM of the node's own, which has no gate.
pub async fn start_helper(
    runtime: &Arc<Runtime>,
    attached: Attached,
    identity: Option<Identity>,
) -> Result<Machine> {
    let identity = identity.unwrap_or_else(|| Identity {
        hostname: "template".into(),
        user: "root".into(),
        authority: runtime.gate.authority.borrow().certificate().into(),
        ..Identity::default()
    });
    attached.start(&Log::in_folder(&runtime.folder), None, &identity).await
}

async fn boot(runtime: &Arc<Runtime>, disk: &SnapshotKey, shape: Shape, booted: &SnapshotKey) -> Result<()> {
    tracing::info!(
        "booting a template with {} CPUs and {} MiB, to snapshot it",
        shape.cpus,
        shape.memory_bytes >> 20
    );
    let source = Source { snapshot: disk.clone(), shape, ..Source::default() };
    let mut machine = start_helper(runtime, Attached::to(runtime, source).await?, None).await?;
    // Whatever the first command reads from disk, every clone would read again.
    try_to_run(&machine, &["true"]).await?;
    let synced = machine.sync(FLUSH_WAIT).await;
    let trial = SnapshotKey { scope: booted.scope.clone(), id: Id::random("trial").to_string() };
    machine.capture(&trial, synced, Keep::Briefly).await?;

    // One restore shows which pages the later ones will want first.
    let attached =
        Attached::to(runtime, Source { snapshot: trial, shape, record: true, ..Source::default() }).await?;
    machine.release().await;
    let machine = start_helper(runtime, attached, None).await?;
    for argv in [&["true"][..], &["sh", "-c", ":"], &["bash", "-c", ":"]] {
        try_to_run(&machine, argv).await?;
    }
    let request =
        SaveRecordingRequest { machine: machine.id().to_string(), snapshot: Some(pager::key(booted)) };
    machine.pager().client().save_recording(request).await?;
    machine.release().await;
    Ok(())
}

/// The image may not have the program.
async fn try_to_run(machine: &Machine, argv: &[&str]) -> Result<()> {
    let Some(link) = machine.link() else { return Ok(()) };
    let (id, argv) = (Id::random("warm").to_string(), argv.iter().map(ToString::to_string).collect());
    let start = guest::Start { id, argv, follow: true, ..Default::default() };
    let mut stream = crate::guest::open(&link, &guest::Request { call: Some(Call::Start(start)) }).await?;
    while let Ok(Some(_)) = crate::guest::next_reply(&mut stream).await {}
    Ok(())
}
