//! Booted snapshots of templates. They are a cache: named by all that they depend on, and made on demand.

use crate::{
    Result,
    attached::{Attached, Source},
    grant, guest,
    log::Log,
    machine::{FLUSH_WAIT, Keep, Machine},
    pager,
    runtime::Runtime,
    warmup,
};
use coppice_gate::Gate;
use coppice_proto::{
    BOOTED_PREFIX, Code, Id,
    guest::{Identity, Start},
    node::{Shape, SnapshotKey, Spec, Template},
    pager::SaveRecordingRequest,
};
use prost::Message;
use std::{sync::Arc, time::Duration};

const TRIAL_TIMEOUT: Duration = Duration::from_secs(10);
const FIRST_COMMANDS: [&[&str]; 3] = [&["true"], &["/bin/sh", "-c", ":"], &["bash", "-c", ":"]];
/// For the work that the guest's kernel has put off, which every clone would do again.
const SETTLE: Duration = Duration::from_millis(300);

fn digest(inputs: &str, length: usize) -> String {
    blake3::hash(inputs.as_bytes()).to_hex()[..length].into()
}

/// How the ids of this node's booted snapshots of `template` start, whatever their shape.
pub fn prefix(runtime: &Runtime, template: &Template) -> String {
    let (platform, disk) = (runtime.vmm.platform(), template.disk.clone().unwrap_or_default());
    let inputs = [&disk.id, &platform.vmm, &platform.version, &platform.cpu, &runtime.kernel.digest];
    let warmup = template.warmup.as_ref().map(|it| blake3::hash(&it.encode_to_vec()).to_string());
    format!("{BOOTED_PREFIX}{}", digest(&format!("{inputs:?}{warmup:?}"), 24))
}

pub fn key(runtime: &Runtime, template: &Template, shape: Shape) -> SnapshotKey {
    SnapshotKey {
        scope: template.scope.clone(),
        id: prefix(runtime, template) + &digest(&format!("{shape:?}"), 16),
    }
}

/// Returns the snapshot to restore for a sandbox of `template` in `shape`.
pub async fn prepare(runtime: &Arc<Runtime>, template: &Template, shape: Shape) -> Result<SnapshotKey> {
    let (booted, pager) = (key(runtime, template, shape), runtime.pager.get().await?);
    let is_missing = async || match pager.persist(&booted).await {
        Err(fault) if matches!(fault.code, Code::SnapshotNotFound | Code::SnapshotDamaged) => Ok(true),
        stored => stored.map(|_| false),
    };
    if is_missing().await? {
        // Those who waited for a boot that failed do not each try again.
        let mut failure = runtime.booting.lock(format!("{}/{}", booted.scope, booted.id)).await;
        if failure.is_none() && is_missing().await? {
            *failure = Box::pin(boot(runtime, template, shape, &booted)).await.err();
        }
        failure.clone().map_or(Ok(()), Err)?;
    }
    Ok(booted)
}

/// That of a VM that is no sandbox.
pub fn anonymous(runtime: &Runtime) -> Identity {
    runtime.identity(&Spec { id: "template".into(), user: "root".into(), ..Spec::default() }, 0)
}

/// Starts a VM of the node's own.
pub async fn start_helper(
    runtime: &Arc<Runtime>,
    attached: Attached,
    gate: Option<Arc<Gate>>,
    identity: &Identity,
) -> Result<Machine> {
    let _turn = runtime.starts.wait(gate.as_ref().map_or("", |gate| gate.team()), "").await;
    attached.start(&Log::in_folder(&runtime.folder), gate, identity).await
}

async fn boot(runtime: &Arc<Runtime>, template: &Template, shape: Shape, booted: &SnapshotKey) -> Result<()> {
    tracing::info!(
        "booting template {} with {} CPUs and {} MiB, to snapshot it",
        template.id,
        shape.cpus,
        shape.memory_bytes >> 20
    );
    let source = Source { snapshot: template.disk.clone().unwrap_or_default(), shape, ..Source::default() };
    let spec = template.warmup.as_ref().and_then(|it| it.spec.as_ref());
    let identity = spec.map_or_else(|| anonymous(runtime), |spec| runtime.identity(spec, 0));
    let gate =
        spec.filter(|spec| !spec.grant.is_empty()).map(|spec| grant::gate(runtime, spec)).transpose()?;
    let mut machine = start_helper(runtime, Attached::to(runtime, source).await?, gate, &identity).await?;
    if let Some(warmup) = &template.warmup {
        (machine, ()) = machine.use_link(async |link| warmup::run(link, warmup).await).await?;
    }
    // Whatever the first command reads from disk, every clone would read again.
    for argv in FIRST_COMMANDS {
        machine = try_to_run(machine, argv).await?;
    }
    let synced = machine.sync(FLUSH_WAIT).await;
    tokio::time::sleep(SETTLE).await;
    let trial = SnapshotKey { scope: booted.scope.clone(), id: Id::random("trial").to_string() };
    machine.capture(&trial, synced, Keep::Briefly).await?;

    // One restore shows which pages the later ones will want first.
    let attached =
        Attached::to(runtime, Source { snapshot: trial, shape, record: true, ..Source::default() }).await?;
    machine.release().await;
    let mut machine = start_helper(runtime, attached, None, &identity).await?;
    for argv in FIRST_COMMANDS {
        machine = try_to_run(machine, argv).await?;
    }
    let request =
        SaveRecordingRequest { machine: machine.id().to_string(), snapshot: Some(pager::key(booted)) };
    machine.pager().client().save_recording(request).await?;
    machine.release().await;
    Ok(())
}

/// The image may not have the program. It fails only if the VM does.
pub async fn try_to_run(machine: Machine, argv: &[&str]) -> Result<Machine> {
    let (id, argv) = (Id::random("warm").to_string(), argv.iter().map(ToString::to_string).collect());
    let start = Start {
        id,
        argv,
        timeout_ms: TRIAL_TIMEOUT.as_millis() as u64,
        is_brief: true,
        ..Default::default()
    };
    let tried = machine.use_link(async |link| {
        let _ = tokio::time::timeout(TRIAL_TIMEOUT * 2, guest::run(link, start, &mut Vec::new())).await;
        Ok(())
    });
    Ok(tried.await?.0)
}
