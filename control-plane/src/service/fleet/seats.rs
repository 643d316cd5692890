//! Finding room on nodes, at once or in the queue. The queue is rows, and each replica serves its own waiters
//! by the same rule from all of them.

use super::{
    schedule::{self, Candidate, Need, Standing},
    view::{Member, View},
};
use crate::{
    Result, Service, now,
    service::json::{from_json, to_json},
};
use coppice_proto::{Code, Id, node::Load};
use coppice_telemetry::Gauge;
use parking_lot::Mutex;
use std::{
    collections::HashMap,
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicU64, Ordering::Relaxed},
    },
    time::{Duration, Instant},
};
use tokio::sync::{Notify, oneshot};

/// For each team.
const MAX_WAITING: i64 = 1024;
const SHUN: Duration = Duration::from_secs(1);
const QUIET_TICK: Duration = Duration::from_secs(1);
const BUSY_TICK: Duration = Duration::from_millis(200);

static WAITING: Gauge = Gauge::new("coppice_waiting_sandboxes", "Those that wait for room on a node");

/// What this replica has placed on a node and has had no answer about.
#[derive(Default)]
pub struct Pending {
    bytes: AtomicU64,
    starts: AtomicU64,
}

/// Room for one sandbox, which this replica counts until it is dropped.
pub struct Seat {
    pub node: String,
    bytes: u64,
    pending: Arc<Pending>,
}

impl Drop for Seat {
    fn drop(&mut self) {
        self.pending.bytes.fetch_sub(self.bytes, Relaxed);
        self.pending.starts.fetch_sub(1, Relaxed);
    }
}

#[derive(Default)]
pub struct Queue {
    own: Mutex<HashMap<String, oneshot::Sender<Vec<Seat>>>>,
    /// Someone waits, on whichever replica.
    is_busy: AtomicBool,
    pub changed: Notify,
}

impl Member {
    fn expected_load(&self, now: Instant) -> Load {
        Load {
            reserved_bytes: self.load.reserved_bytes.saturating_sub(self.load.parkable_bytes)
                + self.pending.bytes.load(Relaxed),
            starting: self.load.starting.max(self.pending.starts.load(Relaxed)),
            available_bytes: if self.shunned_until > Some(now) {
                0
            } else {
                self.load.available_bytes.max(1)
            },
            ..self.load
        }
    }

    fn seat(&self, need: &Need) -> Seat {
        let bytes = need.bytes_on(&self.candidate);
        self.pending.bytes.fetch_add(bytes, Relaxed);
        self.pending.starts.fetch_add(1, Relaxed);
        Seat { node: self.candidate.id.clone(), bytes, pending: self.pending.clone() }
    }
}

impl View {
    fn with_nodes<T>(&self, decide: impl FnOnce(&[&Member], &[&Candidate], &mut [Load]) -> T) -> T {
        let (members, now) = (self.members.lock(), Instant::now());
        let members = Vec::from_iter(members.values());
        let (nodes, mut loads): (Vec<_>, Vec<_>) =
            members.iter().map(|it| (&it.candidate, it.expected_load(now))).unzip();
        decide(&members, &nodes, &mut loads)
    }

    /// `None` if there is no room, or others are waiting for it.
    pub(super) fn seats_now(&self, need: &mut Need) -> Result<Option<Vec<Seat>>> {
        self.with_nodes(|members, nodes, loads| {
            need.check(nodes)?;
            let seats = if self.queue.is_busy.load(Relaxed) { None } else { need.place(nodes, loads) };
            Ok(seats.map(|seats| seats.into_iter().map(|at| members[at].seat(need)).collect()))
        })
    }

    /// How many of the sandboxes would go to each node.
    pub fn forecast(&self, mut need: Need) -> Result<HashMap<String, u32>> {
        self.with_nodes(|_, nodes, loads| {
            need.check(nodes)?;
            let (count, mut counts) = (std::mem::replace(&mut need.count, 1), HashMap::new());
            for at in (0..count).map_while(|_| need.place(nodes, loads)).flatten() {
                *counts.entry(nodes[at].id.clone()).or_default() += 1;
            }
            Ok(counts)
        })
    }

    /// Fails if the sandboxes would not fit together even on empty nodes.
    pub(in crate::service) fn check_capacity(&self, mut need: Need) -> Result<()> {
        self.with_nodes(|_, nodes, _| need.check(nodes).and_then(|()| need.check_count(nodes)))
    }

    /// With no load, the node has refused or is out of reach.
    pub(super) fn note_answer(&self, node: &str, load: Option<Load>) {
        match (self.members.lock().get_mut(node), load) {
            (Some(member), Some(load)) => (member.load, member.load_at) = (load, now()),
            (Some(member), None) => member.shunned_until = Some(Instant::now() + SHUN),
            (None, _) => {}
        }
    }
}

impl Service {
    pub(super) async fn find_seats(self: &Arc<Self>, mut need: Need, deadline: Instant) -> Result<Vec<Seat>> {
        if let Some(seats) = self.view.seats_now(&mut need)? {
            return Ok(seats);
        }
        let (id, queue, (sender, seats)) =
            (Id::random("wt").to_string(), &self.view.queue, oneshot::channel());
        queue.own.lock().insert(id.clone(), sender);
        let waited = async {
            if !self.catalog.insert_waiter(&id, &need.team, &to_json(&need), MAX_WAITING).await? {
                return Err(Code::Overloaded
                    .because(format!("{MAX_WAITING} of this team's starts are waiting for room")));
            }
            queue.is_busy.store(true, Relaxed);
            queue.changed.notify_one();
            // Even one that will not wait gets a turn.
            let waiting = tokio::time::timeout_at(deadline.max(Instant::now() + QUIET_TICK).into(), seats);
            let seats = self.stopping.run_until_cancelled(waiting).await;
            self.check_open()?;
            seats.and_then(|it| it.ok()?.ok()).ok_or_else(|| {
                Code::NoRoom
                    .because("no node that fits has room; pause or remove a sandbox, or wait longer (--wait)")
            })
        };
        let waited = waited.await;
        queue.own.lock().remove(&id);
        self.insist_soon(move |service| {
            let id = id.clone();
            async move { service.catalog.delete_waiter(&id).await }
        })
        .await;
        waited
    }

    /// Keeps the view fresh and serves the queue.
    pub(in crate::service) async fn watch_nodes(self: Arc<Self>) {
        let queue = &self.view.queue;
        loop {
            self.await_contact(true).await;
            let _ =
                self.unless_cut_off(async { self.refresh_view().await.and(self.serve_queue().await) }).await;
            let tick = if queue.is_busy.load(Relaxed) { BUSY_TICK } else { QUIET_TICK };
            let _ = tokio::time::timeout(tick, queue.changed.notified()).await;
        }
    }

    async fn serve_queue(&self) -> Result<()> {
        let (queue, waiters) = (&self.view.queue, self.catalog.waiters().await?);
        let needs: Vec<Need> = waiters.iter().map(|it| from_json(&it.1)).collect();
        WAITING.set(needs.iter().map(|it| it.count).sum::<usize>() as f64);
        queue.is_busy.store(!needs.is_empty(), Relaxed);
        if queue.own.lock().is_empty() {
            return Ok(());
        }
        let standing = |team: crate::catalog::TeamRow| {
            (
                team.id,
                Standing {
                    memory_bytes: team.used_memory_bytes as u64,
                    share: team.share.unwrap_or(1) as u64,
                },
            )
        };
        let teams = self.catalog.all_teams().await?.into_iter().map(standing).collect();
        self.view.with_nodes(|members, nodes, loads| {
            for (index, seats) in schedule::serve(&needs, &teams, nodes, loads) {
                if let Some(waiter) = queue.own.lock().remove(&waiters[index].0) {
                    let _ =
                        waiter.send(seats.into_iter().map(|at| members[at].seat(&needs[index])).collect());
                }
            }
        });
        Ok(())
    }
}
