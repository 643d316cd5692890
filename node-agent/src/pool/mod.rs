//! Warm pools: VMs that are restored and have no identity, gate or volume yet. A claimed one never returns.

mod size;

use crate::{
    Result,
    attached::{Attached, Source},
    boot, host,
    log::Log,
    machine::Machine,
    node::Runtime,
};
use coppice_proto::{
    Code,
    node::{self, Shape, Shaped, SnapshotKey, Template},
};
use parking_lot::Mutex;
use std::{
    collections::{BTreeMap, VecDeque},
    sync::Arc,
    time::{Duration, Instant},
};
use tokio::{sync::Notify, task::JoinSet};
use tokio_util::sync::CancellationToken;

/// A claim does not cut it short, so that the refill does not compete with the first command.
const TICK: Duration = Duration::from_millis(250);
const RETRY: Duration = Duration::from_secs(30);
/// What a VM is taken to cost until one has been measured, and the least that one is.
const FIRST_COST: u64 = 64 << 20;
const LEAST_COST: u64 = 16 << 20;
/// How many ticks pass between measurements.
const MEASURE_EVERY: u32 = 8;

pub struct Warm {
    pub machine: Machine,
    pub log: Log,
}

struct Pool {
    template: Template,
    shape: Shape,
    want: size::Want,
    warm: VecDeque<Warm>,
    filling: u32,
    cost: u64,
    /// `None` until its want has been weighed.
    target: Option<u32>,
    failure: Option<(Instant, String)>,
}

pub struct Pools {
    budget: u64,
    /// By the scope and id of their booted snapshot.
    pools: Mutex<BTreeMap<[String; 2], Pool>>,
    changed: Notify,
    pub closed: CancellationToken,
}

impl Pools {
    pub fn new(budget: u64) -> Pools {
        Pools { budget, pools: Mutex::default(), changed: Notify::new(), closed: CancellationToken::new() }
    }

    fn with<T>(
        &self,
        runtime: &Runtime,
        template: &Template,
        shape: Shape,
        action: impl FnOnce(&mut Pool) -> T,
    ) -> T {
        let SnapshotKey { scope, id } = boot::key(runtime, template, shape);
        let new = || {
            let (want, warm, filling, target, failure) = Default::default();
            Pool { template: template.clone(), shape, want, warm, filling, cost: FIRST_COST, target, failure }
        };
        action(self.pools.lock().entry([scope, id]).or_insert_with(new))
    }

    /// It counts as demand whether or not there is one.
    pub fn claim(&self, runtime: &Runtime, template: &Template, shape: Shape) -> Option<Warm> {
        self.with(runtime, template, shape, |pool| {
            pool.want.note_create(Instant::now());
            pool.warm.pop_front()
        })
    }

    /// Sizes that are set for the same snapshot add up.
    pub fn set(&self, runtime: &Runtime, sizes: Vec<node::Pool>) {
        let mut wanted = BTreeMap::<_, u32>::new();
        for node::Pool { of, size, .. } in sizes {
            let Shaped { template, shape } = of.unwrap_or_default();
            let (template, shape) = (template.unwrap_or_default(), shape.unwrap_or_default());
            let SnapshotKey { scope, id } = boot::key(runtime, &template, shape);
            *wanted.entry([scope, id]).or_default() += size.unwrap_or(0);
            self.with(runtime, &template, shape, |pool| {
                (pool.want.set, pool.template.id) = (size, template.id.clone())
            });
        }
        self.pools.lock().iter_mut().for_each(|(key, pool)| pool.want.set = wanted.get(key).copied());
        self.changed.notify_one();
    }

    pub fn hint(&self, runtime: &Runtime, template: &Template, shape: Shape, count: u32, lasting: Duration) {
        self.with(runtime, template, shape, |pool| {
            pool.want.hint(count, Instant::now() + lasting);
            (pool.target, pool.failure) = (None, None);
        });
        self.changed.notify_one();
    }

    /// Returns once the pool has `count` VMs, or all that it will get.
    pub async fn await_warm(
        &self,
        runtime: &Runtime,
        template: &Template,
        shape: Shape,
        count: u32,
    ) -> Result<()> {
        let settled = |pool: &mut Pool| match (&pool.failure, pool.target) {
            (Some((_, why)), _) => Some(Err(Code::StartFailed.because(why))),
            (None, target) => {
                target.filter(|target| pool.warm.len() as u32 >= count.min(*target)).map(|_| Ok(()))
            }
        };
        while !self.closed.is_cancelled() {
            if let Some(result) = self.with(runtime, template, shape, settled) {
                return result;
            }
            tokio::time::sleep(TICK / 10).await;
        }
        Ok(())
    }

    /// Ends the pools of templates that are gone, which would keep those in the store.
    pub async fn retain(&self, is_kept: impl Fn(&Template) -> bool) {
        let gone: Vec<_> = self.pools.lock().extract_if(.., |_, pool| !is_kept(&pool.template)).collect();
        for warm in gone.into_iter().flat_map(|(_, pool)| pool.warm) {
            warm.machine.release().await;
        }
    }

    pub fn list(&self) -> Vec<node::Pool> {
        let describe = |pool: &Pool| node::Pool {
            of: Some(Shaped {
                template: Some(Template { warmup: None, ..pool.template.clone() }),
                shape: Some(pool.shape),
            }),
            size: pool.want.set,
            target: pool.target.unwrap_or(0),
            warm: pool.warm.len() as u32,
            held_bytes: pool.warm.len() as u64 * pool.cost,
            problem: pool.failure.clone().map(|(_, why)| why),
        };
        self.pools
            .lock()
            .values()
            .map(describe)
            .filter(|it| it.size.is_some() || it.target + it.warm > 0)
            .collect()
    }

    /// Trims each pool to its share, and returns those that should gain a VM, the emptiest first.
    fn weigh(&self, measure: bool) -> Vec<([String; 2], Template, Shape)> {
        let (mut pools, now) = (self.pools.lock(), Instant::now());
        pools.retain(|_, pool| !pool.want.is_forgotten() || !pool.warm.is_empty() || pool.filling > 0);
        if pools.is_empty() {
            return Vec::new();
        }
        for pool in pools.values_mut().filter(|pool| measure && !pool.warm.is_empty()) {
            let costs: Vec<_> = pool.warm.iter().map(|warm| warm.machine.own_memory()).collect();
            let mut is_alive = costs.iter().map(Option::is_some);
            pool.warm.retain(|_| is_alive.next() == Some(true));
            pool.cost = (costs.iter().flatten().sum::<u64>() / pool.warm.len().max(1) as u64).max(LEAST_COST);
            if pool.warm.len() < costs.len() {
                pool.failure = Some((now, "a warm VM ended".into()));
            }
        }
        let held = pools.values().map(|pool| pool.warm.len() as u64 * pool.cost).sum();
        let memory =
            size::allowance(self.budget, held, host::memory("MemAvailable"), host::memory("MemTotal"));
        let wants: Vec<_> = pools.values_mut().map(|pool| (pool.want.sizes(now), pool.cost)).collect();
        let mut short = Vec::new();
        for ((key, pool), target) in pools.iter_mut().zip(size::share(&wants, memory)) {
            pool.target = Some(target);
            pool.warm.truncate(target as usize);
            pool.failure.take_if(|(when, _)| now - *when > RETRY);
            let count = pool.warm.len() as u32 + pool.filling;
            // The first may have to boot the template, and others would only wait for it.
            if count < target && pool.failure.is_none() && (pool.filling == 0 || !pool.warm.is_empty()) {
                short.push((count, (key.clone(), pool.template.clone(), pool.shape)));
            }
        }
        short.sort_by_key(|(count, _)| *count);
        short.into_iter().map(|(_, pool)| pool).collect()
    }
}

/// Keeps the pools at their sizes until they are closed, and then empties them.
pub async fn tend(runtime: Arc<Runtime>) {
    let (pools, mut filling) = (&runtime.pools, JoinSet::new());
    for round in (0..MEASURE_EVERY).cycle() {
        for (key, template, shape) in
            pools.weigh(round == 0).into_iter().take(runtime.starts.at_once.div_ceil(2) - filling.len())
        {
            pools.pools.lock().entry(key.clone()).and_modify(|pool| pool.filling += 1);
            let runtime = runtime.clone();
            filling.spawn(async move { (key, warm_one(&runtime, &template, shape).await) });
        }
        tokio::select! {
            () = pools.closed.cancelled() => break,
            () = pools.changed.notified() => {}
            () = tokio::time::sleep(TICK) => {}
            Some(Ok((key, made))) = filling.join_next() => if let Some(pool) = pools.pools.lock().get_mut(&key) {
                pool.filling = pool.filling.saturating_sub(1);
                match made {
                    Ok(warm) => pool.warm.push_back(warm),
                    Err(fault) => pool.failure = Some((Instant::now(), fault.message)),
                }
            },
        }
    }
    filling.shutdown().await;
    pools.pools.lock().clear();
}

async fn warm_one(runtime: &Arc<Runtime>, template: &Template, shape: Shape) -> Result<Warm> {
    let snapshot = boot::prepare(runtime, template, shape).await?;
    // Sandboxes that are waiting to start come first.
    let _turn = loop {
        match runtime.starts.spare() {
            Some(turn) => break turn,
            None => tokio::time::sleep(TICK).await,
        }
    };
    let (attached, log) = (
        Attached::to(runtime, Source { snapshot, shape, ..Source::default() }).await?,
        Log::in_folder(&runtime.folder),
    );
    let machine = attached.start(&log, None, &boot::anonymous(runtime)).await?;
    // The first command then finds its pages mapped.
    Ok(Warm { machine: boot::try_to_run(machine, &["true"]).await?, log })
}
