//! One turn of a component, in an instance of its own and within its limits.

use crate::{
    line::{Line, MAX_ACT},
    world::AgentPre,
};
use coppice_proto::{
    agent::{Brief, Failure, Start},
    size,
};
use rustix::time::{ClockId, clock_gettime};
use std::{
    sync::atomic::{AtomicUsize, Ordering::Relaxed},
    time::Duration,
};
use wasmtime::{ResourceLimiter, Store, Trap, UpdateDeadline};

/// After this much CPU, a turn gives way to every other.
const FAIR_TIME: Duration = Duration::from_millis(50);
const LOWEST_PRIORITY: i32 = 19;
const MAX_MEMORIES: usize = 8;
/// Of core instances, and of tables.
const MAX_PARTS: usize = 256;

/// Each instance can have this much memory whatever the others do. For more, they all share the second.
const ASSURED_BYTES: usize = 64 << 20;
const SHARED_BYTES: usize = 4 << 30;

static SHARED_IN_USE: AtomicUsize = AtomicUsize::new(0);

pub struct Isolate {
    pub line: Line,
    memory_bytes: usize,
    /// By all its memories and tables together.
    used_bytes: usize,
    /// Why the host has trapped it.
    verdict: Option<Failure>,
}

impl Isolate {
    pub fn stop(&mut self, failure: Failure) -> wasmtime::Error {
        wasmtime::Error::msg(self.verdict.insert(failure).code.clone())
    }

    fn take(&mut self, bytes: usize) -> wasmtime::Result<bool> {
        let wanted = self.used_bytes.saturating_add(bytes);
        if wanted <= self.memory_bytes {
            let more = wanted.max(ASSURED_BYTES) - self.used_bytes.max(ASSURED_BYTES);
            if SHARED_IN_USE
                .try_update(Relaxed, Relaxed, |used| Some(used + more).filter(|it| *it <= SHARED_BYTES))
                .is_err()
            {
                return Err(
                    self.stop(Failure::new(Failure::HOST_FULL, "the agent host has no memory to spare"))
                );
            }
            self.used_bytes = wanted;
            return Ok(true);
        }
        let why = format!(
            "it asked for more than limits.memory, which is {}",
            size::show(self.memory_bytes as u64)
        );
        Err(self.stop(Failure::new("out_of_memory", why)))
    }
}

impl ResourceLimiter for Isolate {
    fn memory_growing(&mut self, current: usize, desired: usize, _: Option<usize>) -> wasmtime::Result<bool> {
        self.take(desired - current)
    }

    fn table_growing(&mut self, current: usize, desired: usize, _: Option<usize>) -> wasmtime::Result<bool> {
        self.take((desired - current).saturating_mul(size_of::<usize>()))
    }

    fn instances(&self) -> usize {
        MAX_PARTS
    }

    fn tables(&self) -> usize {
        MAX_PARTS
    }

    fn memories(&self) -> usize {
        MAX_MEMORIES
    }
}

/// It takes the whole of a new thread.
pub fn run(component: &AgentPre<Isolate>, limits: &Start, brief: Brief, line: Line) {
    let isolate = Isolate { line, memory_bytes: limits.memory_bytes as usize, used_bytes: 0, verdict: None };
    let (mut store, most_time) =
        (Store::new(component.engine(), isolate), Duration::from_micros(limits.cpu_micros));
    store.limiter(|it| it);
    store.set_hostcall_fuel(2 * MAX_ACT);
    store.set_epoch_deadline(1);
    store.epoch_deadline_callback(move |mut store| {
        let (it, used) = (store.data_mut(), Duration::try_from(clock_gettime(ClockId::ThreadCPUTime))?);
        if used > most_time {
            let why = format!("it computed for longer than limits.time, which is {most_time:?}");
            return Err(it.stop(Failure::new("out_of_time", why)));
        }
        if used > FAIR_TIME {
            rustix::process::setpriority_process(Some(rustix::thread::gettid()), LOWEST_PRIORITY)?;
        }
        it.line.check().map(|()| UpdateDeadline::Continue(1)).map_err(|failure| it.stop(failure))
    });
    let ended = store
        .set_fuel(limits.fuel)
        .and_then(|()| component.instantiate(&mut store))
        .and_then(|agent| agent.call_handle(&mut store, &brief.into()));
    // Its memory goes before the replica hears that the turn is over.
    let Isolate { line, verdict, used_bytes, .. } = store.into_data();
    SHARED_IN_USE.fetch_sub(used_bytes.saturating_sub(ASSURED_BYTES), Relaxed);
    line.end(match ended {
        Ok(ending) => ending.map_err(|why| Failure::new("agent_failed", why)),
        Err(error) => Err(verdict.unwrap_or_else(|| match error.downcast_ref() {
            Some(Trap::OutOfFuel) => {
                Failure::new("out_of_fuel", format!("it used up limits.fuel, which is {}", limits.fuel))
            }
            _ => Failure::new("trapped", format!("{:.2000}", error.root_cause().to_string())),
        })),
    })
}
