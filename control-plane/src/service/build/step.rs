//! One step: finding its result in the cache, or having the node make it.

use super::job::Work;
use crate::{
    Result,
    catalog::StepRow,
    service::{DEFAULT_SHAPE, guest::unexpected, replica::Lock},
};
use coppice_images::{MAX_BLOB, Part, stock::SCRATCH};
use coppice_proto::{
    Code, Id,
    builder::{Outcome, Step, step::Action},
    node::{self, Shape, SnapshotKey, Spec, StepHead, StepInput, step_input, step_output},
};
use futures_util::{FutureExt, StreamExt, stream};
use std::io::Read;

const PIECE: u64 = 256 << 10;
/// A default disk has at least this much free.
const HEADROOM: u64 = 4 << 30;
const LONGEST_BUILD: i64 = 86_400 * crate::SECOND;
const LEAST_MEMORY: u64 = 2 << 30;

#[derive(Clone)]
pub(super) struct Disk {
    pub key: SnapshotKey,
    /// The size of its filesystem, and how much of that is in use.
    pub bytes: u64,
    pub used: u64,
}

pub(super) struct Order<'a> {
    pub digest: &'a str,
    pub from: &'a Disk,
    pub sources: Vec<SnapshotKey>,
    pub action: Action,
    pub body: Vec<Part>,
    /// Whether it has the build's grant.
    pub is_online: bool,
    /// The code for a failure that is the step's own.
    pub blame: Code,
}

/// A part that cannot be read becomes an empty message, which the node takes for a body cut short.
fn input(head: StepHead, body: Vec<Part>) -> stream::BoxStream<'static, StepInput> {
    let pieces = body.into_iter().flat_map(|part| {
        let starts = part.range.clone().step_by(PIECE as usize);
        starts.map(move |start| Part { range: start..part.range.end.min(start + PIECE), ..part.clone() })
    });
    let read = |mut piece: Part| {
        let mut bytes = vec![0; piece.size() as usize];
        piece.read_exact(&mut bytes).map(|()| step_input::Kind::Body(bytes.into()))
    };
    let body = stream::iter(pieces)
        .then(move |piece| tokio::task::spawn_blocking(move || read(piece)))
        .map(|read| read.ok()?.ok());
    let [head, end] = [step_input::Kind::Head(head), step_input::Kind::End(node::Empty {})]
        .map(|kind| stream::iter([Some(kind)]));
    head.chain(body).chain(end).map(|kind| StepInput { kind }).boxed()
}

impl Work<'_> {
    /// The disk that commands get, in the build and in sandboxes.
    pub fn disk_for(&self, disk: &Disk) -> u64 {
        let free = self.request.free_disk_bytes.unwrap_or(0).max(HEADROOM);
        let roomy = (disk.used + free).next_multiple_of(HEADROOM).clamp(DEFAULT_SHAPE.disk_bytes, 512 << 30);
        self.request.disk_bytes.unwrap_or(roomy).max(disk.bytes)
    }

    fn disk(&self, row: StepRow) -> Disk {
        Disk {
            key: SnapshotKey { scope: self.build.team.clone(), id: row.id },
            bytes: row.disk_bytes as u64,
            used: row.used_bytes as u64,
        }
    }

    /// Whoever holds it may make the step, so that builds which share one run it once.
    pub async fn lock(&self, digest: &str) -> Result<Lock> {
        self.caller.service.lock(format!("step {} {digest}", self.build.team)).await
    }

    pub async fn cached(&self, digest: &str) -> Result<Option<Disk>> {
        Ok(self.caller.service.catalog.use_step(&self.build.team, digest).await?.map(|row| self.disk(row)))
    }

    pub fn count_cached(&self, steps: usize) {
        self.build.live.send_modify(|live| live.steps_cached += steps as u32);
    }

    pub async fn make(&self, order: Order<'_>) -> Result<Disk> {
        let (catalog, team, id) =
            (&self.caller.service.catalog, &self.build.team, Id::random("st").to_string());
        catalog.request_step(&id, team).await?;
        self.build.live.send_modify(|live| live.steps_run += 1);
        let (limit_bytes, shape) = match &order.action {
            Action::Run(run) => {
                let (cpus, memory_bytes) = (
                    self.request.cpus.unwrap_or(1),
                    self.request.memory_bytes.unwrap_or(0).max(LEAST_MEMORY),
                );
                (run.disk_bytes, Some(Shape { cpus, memory_bytes, disk_bytes: 0 }))
            }
            _ => (self.request.disk_bytes.unwrap_or(MAX_BLOB).max(order.from.bytes), None),
        };
        let grant = if order.is_online { self.build.grant.clone() } else { "{}".into() };
        let head = StepHead {
            spec: Some(Spec {
                id: self.build.id.clone(),
                team: team.clone(),
                shape,
                grant,
                ..Spec::default()
            }),
            disks: [order.from.key.clone()].into_iter().chain(order.sources).collect(),
            result: id.clone(),
            step: Some(Step { limit_bytes, action: Some(order.action) }),
        };
        match self.run(head, order.body).await? {
            Outcome { failure: Some(why), is_full: true, .. } => Err(Code::TooLarge.because(format!(
                "it does not fit on a disk of {} MiB, which --disk sets ({why})",
                limit_bytes >> 20
            ))),
            Outcome { failure: Some(why), .. } => Err(order.blame.because(why)),
            Outcome { disk_bytes, used_bytes, .. } => {
                let disk_bytes = disk_bytes.clamp(SCRATCH.disk_bytes, limit_bytes).next_multiple_of(1 << 20);
                let row = StepRow {
                    id,
                    disk_bytes: disk_bytes as i64,
                    used_bytes: used_bytes.min(disk_bytes) as i64,
                };
                catalog.step_made(team, order.digest, &row).await.map(|()| self.disk(row))
            }
        }
    }

    async fn run(&self, head: StepHead, body: Vec<Part>) -> Result<Outcome> {
        let ((id, mut node), mut unread) = (self.caller.service.any_node(&self.build.id).await?, Vec::new());
        self.caller.service.lend(&id, &head.spec.clone().unwrap_or_default(), LONGEST_BUILD).await?;
        let mut outputs = node.run_step(input(head, body)).boxed().await?.into_inner();
        loop {
            match outputs.message().await?.and_then(|output| output.kind).ok_or_else(unexpected)? {
                step_output::Kind::Outcome(outcome) => return Ok(outcome),
                step_output::Kind::Log(bytes) => unread.extend(bytes),
            }
            // A character can be split between two pieces.
            let whole = unread.len() - unread.utf8_chunks().last().map_or(0, |chunk| chunk.invalid().len());
            self.build.print(&String::from_utf8_lossy(unread.drain(..whole).as_slice()));
        }
    }
}
