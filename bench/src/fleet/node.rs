//! What a simulated node knows and answers. Its sandboxes are only statuses, and start at once.

use coppice_proto::{
    BOOTED_PREFIX, Code, Fault, PUBLIC_SCOPE,
    node::{
        CreateRequest, Deleted, Description, Load, NodeReport, Platform, Record, SandboxId, SnapshotKey,
        Spec, Started, State, Status, Template,
    },
    reserved_bytes,
};
use parking_lot::Mutex;
use std::{
    collections::{BTreeMap, HashMap, HashSet, VecDeque},
    sync::atomic::AtomicUsize,
};

const MEMORY: u64 = 256 << 30;
const OVERCOMMIT: f64 = 4.0;
const TEMPLATE: &str = "base";
/// As many templates and families as the agent reports.
const RECENT: usize = 64;

pub struct Node {
    description: Description,
    held: Mutex<Held>,
    pub failed_reports: AtomicUsize,
}

#[derive(Default)]
struct Held {
    /// Each with the memory that is set aside for it.
    sandboxes: HashMap<String, (Status, u64)>,
    reserved_bytes: u64,
    changed: HashSet<String>,
    recent: VecDeque<String>,
}

impl Held {
    fn insert(&mut self, status: Status, bytes: u64) {
        self.remove(&status.id);
        self.reserved_bytes += bytes;
        self.changed.insert(status.id.clone());
        self.sandboxes.insert(status.id.clone(), (status, bytes));
    }

    fn remove(&mut self, id: &str) {
        self.reserved_bytes -= self.sandboxes.remove(id).map_or(0, |it| it.1);
    }

    fn load(&self) -> Load {
        Load {
            reserved_bytes: self.reserved_bytes,
            available_bytes: MEMORY.saturating_sub(self.reserved_bytes),
            sandboxes: self.sandboxes.len() as u64,
            ..Load::default()
        }
    }
}

fn public(id: String) -> Option<SnapshotKey> {
    Some(SnapshotKey { scope: PUBLIC_SCOPE.into(), id })
}

pub fn stock() -> Template {
    Template {
        id: TEMPLATE.into(),
        scope: PUBLIC_SCOPE.into(),
        disk: public("simulated".into()),
        warmup: None,
    }
}

impl Node {
    pub fn new(address: String) -> Node {
        let description = Description {
            address,
            platform: Some(Platform { vmm: "simulated".into(), ..Platform::default() }),
            version: env!("CARGO_PKG_VERSION").into(),
            cpus: 64,
            memory_bytes: MEMORY,
            overcommit: OVERCOMMIT,
            largest_bytes: MEMORY,
            ..Description::default()
        };
        // Every node has run the template before, so the scheduler uses them all.
        let held = Held { recent: VecDeque::from([TEMPLATE.to_owned()]), ..Held::default() };
        Node { description, held: Mutex::new(held), failed_reports: AtomicUsize::new(0) }
    }

    pub fn count(&self) -> usize {
        self.held.lock().sandboxes.len()
    }

    pub fn create(&self, request: CreateRequest) -> Result<Started, Fault> {
        let Spec { id, epoch, shape, memory_request_bytes, kin, .. } = request.spec.unwrap_or_default();
        let bytes = reserved_bytes(shape.unwrap_or_default().memory_bytes, memory_request_bytes, OVERCOMMIT);
        let (state, head) = (State::Running as i32, public(format!("{BOOTED_PREFIX}simulated")));
        let status = Status { id, revision: 2, state, generation: 1, head, epoch, ..Status::default() };
        let mut held = self.held.lock();
        held.insert(status.clone(), bytes);
        held.recent.retain(|known| !kin.contains(known));
        kin.into_iter().for_each(|it| held.recent.push_front(it));
        held.recent.truncate(RECENT);
        Ok(Started { status: Some(status), load: Some(held.load()) })
    }

    /// It comes when a create overtakes a report of every sandbox.
    pub fn assign(&self, record: Record) -> Result<Status, Fault> {
        let (given, mut held) = (record.status.unwrap_or_default(), self.held.lock());
        if let Some((own, _)) = held.sandboxes.get(&given.id).filter(|it| it.0.epoch >= given.epoch) {
            return Ok(own.clone());
        }
        held.insert(given.clone(), 0);
        Ok(given)
    }

    pub fn settle(&self, sandbox: SandboxId) -> Result<Status, Fault> {
        let mut held = self.held.lock();
        let found = held.sandboxes.get(&sandbox.id).cloned();
        let (mut status, bytes) = found.ok_or_else(|| Code::SandboxNotFound.because(&sandbox.id))?;
        status.revision += 1;
        held.insert(status.clone(), bytes);
        Ok(status)
    }

    pub fn delete(&self, sandbox: SandboxId) -> Result<Deleted, Fault> {
        self.held.lock().remove(&sandbox.id);
        Ok(Deleted::default())
    }

    /// `gone` is as in `Orders`.
    pub fn give_up(&self, gone: BTreeMap<String, u64>) {
        let mut held = self.held.lock();
        for (id, epoch) in gone {
            if held.sandboxes.get(&id).is_some_and(|it| it.0.epoch <= epoch) {
                held.remove(&id);
            }
        }
    }

    /// Of every sandbox, or of those that have changed since the last one.
    pub fn report(&self, all: bool) -> NodeReport {
        let mut held = self.held.lock();
        let changed = std::mem::take(&mut held.changed);
        let statuses = if all {
            held.sandboxes.values().map(|it| it.0.clone()).collect()
        } else {
            changed.iter().filter_map(|id| held.sandboxes.get(id)).map(|it| it.0.clone()).collect()
        };
        NodeReport {
            description: all.then(|| self.description.clone()),
            statuses,
            load: Some(held.load()),
            recent: held.recent.iter().cloned().collect(),
            stock: if all { vec![stock()] } else { Vec::new() },
            ..NodeReport::default()
        }
    }
}
