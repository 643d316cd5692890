//! Keeps the node inside its memory. It watches every VM, marks those that wait, takes back what their guests have
//! freed, and parks some when memory is short.

mod choice;
mod sample;

pub use choice::PAYOFF;

use crate::{
    Node,
    driver::{Chore, Handle, Request},
    host,
};
use choice::{Pressure, Tenant};
use coppice_proto::node::Activity;
use coppice_telemetry::Gauge;
use sample::Sample;
use std::{
    collections::HashMap,
    time::{Duration, Instant},
};
use tokio::task::JoinHandle;

const CALM_TICK: Duration = Duration::from_millis(500);
const TIGHT_TICK: Duration = Duration::from_millis(100);
const SQUEEZE_AFTER: Duration = Duration::from_secs(2);
/// After a parking has failed.
const RETRY: Duration = Duration::from_secs(5);

static USED: Gauge =
    Gauge::new("coppice_node_used_bytes", "What its sandboxes, its agent and its pager take");
static PARKED: Gauge =
    Gauge::new("coppice_node_parked_sandboxes", "Those that are in the store until they are needed");

struct Watched {
    sample: Sample,
    /// One at a time. The task returns whether it went well.
    chore: Option<(Chore, JoinHandle<bool>)>,
    failed_at: Option<Instant>,
}

impl Watched {
    fn begin(&mut self, sandbox: &Handle, chore: Chore) {
        let sandbox = sandbox.clone();
        self.chore =
            Some((chore, tokio::spawn(async move { sandbox.ask(Request::Chore(chore)).await.is_ok() })));
    }

    fn is_parking(&self) -> bool {
        matches!(self.chore, Some((Chore::Park { .. }, _)))
    }
}

struct Tender {
    node: Node,
    watched: HashMap<String, Watched>,
    pager: Option<u32>,
    is_short: bool,
}

pub async fn tend(node: Node) {
    let (closed, mut tender) = (
        node.runtime.pools.closed.clone(),
        Tender { node, watched: HashMap::new(), pager: None, is_short: false },
    );
    while closed
        .run_until_cancelled(tokio::time::sleep(if tender.is_short { TIGHT_TICK } else { CALM_TICK }))
        .await
        .is_some()
    {
        // It reads several files of /proc for each VM.
        tokio::task::block_in_place(|| tender.tick());
    }
    tender.node.runtime.room.brake.send_replace(false);
}

impl Tender {
    /// Each running VM that may be parked, and the memory of them all.
    fn survey(&mut self) -> (Vec<(String, Handle, Tenant)>, u64) {
        let (sandboxes, idle_time) = (self.node.drivers.lock().clone(), self.node.runtime.idle_time);
        PARKED.set(sandboxes.values().filter(|it| it.activity() == Activity::Parked).count() as f64);
        self.watched.retain(|id, it| {
            sandboxes.get(id).is_some_and(|sandbox| sandbox.pulse.beat().pid == Some(it.sample.pid))
        });
        let (mut tenants, mut used) = (Vec::new(), 0);
        for (id, sandbox) in sandboxes {
            let Some(pid) = sandbox.pulse.beat().pid else { continue };
            let it = self.watched.entry(id.clone()).or_insert_with(|| Watched {
                sample: Sample::new(pid),
                chore: None,
                failed_at: None,
            });
            let for_the_node = matches!(it.chore, Some((Chore::Squeeze { .. } | Chore::Park { .. }, _)));
            if let Some((_, done)) = it.chore.take_if(|it| it.1.is_finished()) {
                let went_well =
                    futures_util::FutureExt::now_or_never(done).is_some_and(|it| it.unwrap_or(false));
                it.failed_at = (!went_well).then(Instant::now);
            }
            let tenant = it.sample.take(&sandbox, idle_time, for_the_node, self.is_short);
            used += tenant.bytes;
            let activity = if tenant.quiet.is_some() { Activity::Waiting } else { Activity::Active };
            if it.failed_at.is_some_and(|at| at.elapsed() < RETRY) {
                continue;
            }
            if it.chore.is_none() && activity != sandbox.activity() {
                it.begin(&sandbox, Chore::Note(activity));
            } else if it.chore.is_none()
                && tenant.quiet >= Some(SQUEEZE_AFTER)
                && !std::mem::replace(&mut it.sample.is_squeezed, true)
            {
                it.begin(&sandbox, Chore::Squeeze { own_bytes: it.sample.own_bytes });
            }
            if sandbox.may_park {
                tenants.push((id, sandbox, tenant));
            }
        }
        (tenants, used)
    }

    fn tick(&mut self) {
        let ((tenants, of_vms), runtime) = (self.survey(), self.node.runtime.clone());
        self.pager = runtime.pager.running().map(|it| it.process.pid).or(self.pager);
        let own =
            self.pager.into_iter().chain([std::process::id()]).filter_map(host::resident).map(|it| it[0]);
        let (room, load, used) = (&runtime.room, runtime.room.load(), of_vms + own.sum::<u64>());
        USED.set(used as f64);
        if !room.parks {
            return;
        }
        // Other programs may have taken what the node counted on.
        let budget =
            room.memory_bytes.min((used + load.available_bytes).saturating_sub(host::MEMORY_RESERVE));
        let excess = load.reserved_bytes.saturating_sub(room.memory_bytes);
        let now = Pressure { budget, used, wanted: room.wanted(), excess };
        self.is_short = used > budget / 2 || now.is_high();
        let parkable = tenants.iter().filter(|it| it.2.pays()).map(|it| it.2.reserved_bytes).sum();
        // However small the node is, one VM can run.
        room.measured(
            if of_vms == 0 && load.starting <= 1 {
                now.spare().max(crate::room::START_BYTES)
            } else {
                now.spare()
            },
            parkable,
        );

        let (leaving, staying): (Vec<_>, Vec<_>) =
            tenants.into_iter().partition(|it| self.watched[&it.0].is_parking());
        let mut soon = now;
        leaving.iter().for_each(|it| soon.without(&it.2));
        let chosen = soon.choose(&Vec::from_iter(staying.iter().map(|it| it.2)));
        for (id, sandbox, tenant) in chosen.iter().map(|at| &staying[*at]) {
            if let Some(it) = self.watched.get_mut(id) {
                let unless_stirred = tenant.quiet.map(|_| it.sample.traffic);
                it.begin(sandbox, Chore::Park { unless_stirred, bytes: tenant.bytes });
            }
        }
        let brakes = now.is_critical() && leaving.len() + chosen.len() > 0;
        room.brake.send_if_modified(|is_on| std::mem::replace(is_on, brakes) != brakes);
    }
}
