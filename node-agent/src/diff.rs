//! Compares two root disks. A helper VM mounts copies of them, so the host never parses a guest's
//! filesystem, and nothing that the helper says is trusted either.

use crate::{
    Node, Result,
    attached::{Attached, Source},
    boot,
    driver::Request as Ask,
    guest, host,
    machine::{FLUSH_WAIT, Keep, Machine},
    pager,
};
use coppice_proto::{
    Code, Id,
    api::{Change, DiffResult},
    guest::{Compare, Empty, Request, reply::Kind, request::Call},
    node::{DiffRequest, DiffSide, SnapshotKey, State},
    pager::Slot,
};
use rustix::fs::FileType;
use std::time::Duration;
use tokio::{io::BufReader, time::timeout};

const MAX_CHANGES: usize = 100_000;
const MAX_PATH_BYTES: usize = 8 << 20;
const PATIENCE: Duration = Duration::from_secs(1800);

/// A disk to compare.
struct Side {
    slot: Slot,
    /// The snapshot's id, if its RAM may hold writes that the disk lacks.
    unflushed: Option<String>,
    /// Holds the disk until the helper has it.
    _clone: Option<Machine>,
}

impl Node {
    pub(crate) async fn compare(&self, request: DiffRequest) -> Result<DiffResult> {
        let _turn = self.runtime.diffs.acquire().await;
        host::check_room()?;
        let (from, to) =
            (self.side(request.from.unwrap_or_default()), self.side(request.to.unwrap_or_default()));
        let sides: [Side; 2] = tokio::try_join!(from, to)?.into();
        let (template, shape) = &self.runtime.helper;
        let source = Source {
            snapshot: boot::prepare(&self.runtime, template, *shape).await?,
            shape: *shape,
            volumes: sides.iter().map(|side| side.slot.clone()).collect(),
            ..Source::default()
        };
        let attached = Attached::to(&self.runtime, source).await?;
        let unflushed = sides.into_iter().filter_map(|side| side.unflushed).collect();

        let helper =
            boot::start_helper(&self.runtime, attached, None, &boot::anonymous(&self.runtime)).await?;
        let late = |_| Code::GuestUnresponsive.because("the comparison took over 30 minutes; give a path");
        let compared = helper.use_link(async |link| {
            timeout(PATIENCE, read_changes(link, request.path)).await.map_err(late)?
        });
        let (helper, result) = compared.await?;
        helper.release().await;
        Ok(DiffResult { unflushed, ..result })
    }

    async fn side(&self, side: DiffSide) -> Result<Side> {
        let spec = side.spec.unwrap_or_default();
        let made = |key: &SnapshotKey, unflushed, _clone| {
            let bytes = spec.shape.unwrap_or_default().disk_bytes;
            Ok(Side {
                slot: Slot { source: Some(pager::key(key)), bytes, write_back: None },
                unflushed,
                _clone,
            })
        };
        let id = Id::random("diff");
        let flushed = SnapshotKey { scope: spec.team.clone(), id: id.to_string() };
        let snapshot = match side.snapshot {
            Some(snapshot) => snapshot,
            None => match self.driver(&spec.id)?.ask(Ask::Peek(id)).await?.status.unwrap_or_default() {
                status if status.state() == State::Paused => status.head.unwrap_or_default(),
                _ => return made(&flushed, None, None),
            },
        };
        let mut source = Source::for_sandbox(&spec, snapshot.clone(), false);
        source.volumes.iter_mut().for_each(|slot| slot.write_back = None);
        let attached = Attached::to(&self.runtime, source).await?;
        if attached.synced() {
            return made(&snapshot, None, None);
        }
        if attached.check_fit().is_err() {
            return made(&snapshot, Some(snapshot.id.clone()), None);
        }
        // Its latest writes are in its RAM, so a clone that is cut off from the world flushes them.
        let identity = self.runtime.identity(&spec, 0);
        let mut clone = boot::start_helper(&self.runtime, attached, None, &identity).await?;
        if let Some(link) = clone.link() {
            let _ = timeout(FLUSH_WAIT, guest::command(&link, Call::Quiesce(Empty {}))).await;
        }
        clone.capture_disks(&flushed, Keep::Briefly).await?;
        made(&flushed, None, Some(clone))
    }
}

async fn read_changes(link: &coppice_link::Link, path: String) -> Result<DiffResult> {
    let mut stream =
        BufReader::new(guest::open(link, &Request { call: Some(Call::Compare(Compare { path })) }).await?);
    let (mut result, mut bytes) = (DiffResult::default(), 0);
    while let Some(reply) = guest::next_reply(&mut stream).await? {
        let Some(Kind::Change(change)) = reply.kind else {
            return Err(Code::GuestProtocolError.because("the helper VM's reply does not fit the call"));
        };
        let path = String::from_utf8_lossy(&change.path).into_owned();
        bytes += path.len();
        if result.changes.len() == MAX_CHANGES || bytes > MAX_PATH_BYTES {
            return Ok(DiffResult { truncated: true, ..result });
        }
        let kind = match (change.before, change.after) {
            (None, _) => "added",
            (_, None) => "removed",
            _ => "changed",
        };
        let file_type = match FileType::from_raw_mode(change.after.or(change.before).unwrap_or(0)) {
            FileType::RegularFile => "file",
            FileType::Directory => "directory",
            FileType::Symlink => "symlink",
            _ => "special",
        };
        result.changes.push(Change { kind: kind.into(), path, file_type: file_type.into() });
    }
    Ok(result)
}
