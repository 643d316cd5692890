//! Warm pools: VMs that are restored and have no identity, gate or volume yet. A claimed one never returns.

mod size;

use crate::{
    Result,
    attached::{Attached, Source},
    boot, host,
    log::Log,
    machine::Machine,
    runtime::Runtime,
};
use coppice_proto::{
    Code,
    guest::Identity,
    node::{self, Shape, Shaped, SnapshotKey, Template},
};
use parking_lot::Mutex;
use std::{
    collections::{BTreeMap, VecDeque},
    sync::Arc,
    time::{Duration, Instant},
};
use tokio::{
    sync::{Notify, Semaphore},
    task::JoinSet,
};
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

/// The scope and id of a booted snapshot.
type Key = [String; 2];

struct Pool {
    template: Template,
    shape: Shape,
    /// By team and template, since several can have one snapshot.
    wants: BTreeMap<[String; 2], size::Want>,
    warm: VecDeque<Warm>,
    filling: u32,
    cost: u64,
    /// `None` until its wants have been weighed.
    target: Option<u32>,
    failure: Option<(Instant, String)>,
}

/// A team's interest in a pool.
pub struct Wish {
    pub team: String,
    pub template: Template,
    pub shape: Shape,
}

impl From<Shaped> for Wish {
    fn from(Shaped { team, template, shape }: Shaped) -> Wish {
        Wish { team, template: template.unwrap_or_default(), shape: shape.unwrap_or_default() }
    }
}

impl Wish {
    fn key(&self, runtime: &Runtime) -> Key {
        let SnapshotKey { scope, id } = boot::key(runtime, &self.template, self.shape);
        [scope, id]
    }

    fn find<'a>(&self, runtime: &Runtime, pools: &'a mut BTreeMap<Key, Pool>) -> &'a mut Pool {
        pools.entry(self.key(runtime)).or_insert_with(|| {
            let (wants, warm, filling, target, failure) = Default::default();
            Pool {
                template: self.template.clone(),
                shape: self.shape,
                wants,
                warm,
                filling,
                cost: FIRST_COST,
                target,
                failure,
            }
        })
    }

    fn want<'a>(&self, pool: &'a mut Pool) -> &'a mut size::Want {
        pool.wants.entry([self.team.clone(), self.template.id.clone()]).or_default()
    }
}

pub struct Pools {
    budget: u64,
    pools: Mutex<BTreeMap<Key, Pool>>,
    changed: Notify,
    pub closed: CancellationToken,
}

impl Pools {
    pub fn new(budget: u64) -> Pools {
        Pools { budget, pools: Mutex::default(), changed: Notify::new(), closed: CancellationToken::new() }
    }

    /// It counts as demand whether or not there is one.
    pub fn claim(&self, runtime: &Runtime, wish: &Wish) -> Option<Warm> {
        let mut pools = self.pools.lock();
        let pool = wish.find(runtime, &mut pools);
        wish.want(pool).note_create(Instant::now());
        pool.warm.pop_front()
    }

    /// Sizes that are set for two names of one template add up.
    pub fn set(&self, runtime: &Runtime, sizes: Vec<node::Pool>) {
        let mut pools = self.pools.lock();
        pools.values_mut().flat_map(|pool| pool.wants.values_mut()).for_each(|want| want.set = None);
        for node::Pool { of, size, .. } in sizes {
            let wish = Wish::from(of.unwrap_or_default());
            *wish.want(wish.find(runtime, &mut pools)).set.get_or_insert(0) += size.unwrap_or(0);
        }
        self.changed.notify_one();
    }

    pub fn hint(&self, runtime: &Runtime, wish: &Wish, count: u32, lasting: Duration) {
        let mut pools = self.pools.lock();
        let pool = wish.find(runtime, &mut pools);
        wish.want(pool).hint(count, Instant::now() + lasting);
        (pool.target, pool.failure) = (None, None);
        self.changed.notify_one();
    }

    /// Returns once the pool has `count` VMs, or all that it will get.
    pub async fn await_warm(&self, runtime: &Runtime, wish: &Wish, count: u32) -> Result<()> {
        let settled = |pool: &Pool| match (&pool.failure, pool.target) {
            (Some((_, why)), _) => Some(Err(Code::StartFailed.because(why))),
            (None, target) => {
                target.filter(|target| pool.warm.len() as u32 >= count.min(*target)).map(|_| Ok(()))
            }
        };
        let key = wish.key(runtime);
        while !self.closed.is_cancelled() {
            if let Some(result) = self.pools.lock().get(&key).map_or(Some(Ok(())), settled) {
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

    /// The templates that have a warm VM, and whether any size is set.
    pub fn summary(&self) -> (Vec<String>, bool) {
        let pools = self.pools.lock();
        let warm = pools.values().filter(|pool| !pool.warm.is_empty()).flat_map(|pool| pool.wants.keys());
        let is_set = pools.values().flat_map(|pool| pool.wants.values()).any(|want| want.set.is_some());
        (warm.map(|[_, template]| template.clone()).collect(), is_set)
    }

    /// It shows no more of a pool than the team asks for, since the rest would tell of other teams.
    pub fn list(&self, team: &str) -> Vec<node::Pool> {
        let mut listed = Vec::new();
        for pool in self.pools.lock().values_mut() {
            for ([team, id], want) in pool.wants.iter_mut().filter(|([own, _], _)| own == team) {
                let target = want.sizes(Instant::now()).into_iter().max().min(pool.target).unwrap_or(0);
                let (warm, template) =
                    (target.min(pool.warm.len() as u32), Template { id: id.clone(), ..Template::default() });
                listed.extend((want.set.is_some() || target > 0).then(|| node::Pool {
                    of: Some(Shaped {
                        template: Some(template),
                        shape: Some(pool.shape),
                        team: team.clone(),
                    }),
                    size: want.set,
                    target,
                    warm,
                    held_bytes: u64::from(warm) * pool.cost,
                    problem: pool.failure.clone().map(|(_, why)| why),
                }));
            }
        }
        listed
    }

    /// Trims each pool to its share, and returns those that are to gain a VM.
    fn weigh(&self, measure: bool, at_once: u32) -> Vec<(Key, Template, Shape)> {
        let (mut pools, now) = (self.pools.lock(), Instant::now());
        pools.values_mut().for_each(|pool| pool.wants.retain(|_, want| !want.is_forgotten()));
        pools.retain(|_, pool| !pool.wants.is_empty() || !pool.warm.is_empty() || pool.filling > 0);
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
        let wants: Vec<_> = pools
            .values_mut()
            .map(|pool| (size::combined(pool.wants.values_mut().map(|want| want.sizes(now))), pool.cost))
            .collect();
        let mut short = Vec::new();
        for ((key, pool), target) in pools.iter_mut().zip(size::share(&wants, memory)) {
            pool.target = Some(target);
            pool.warm.truncate(target as usize);
            pool.failure.take_if(|(when, _)| now - *when > RETRY);
            let count = pool.warm.len() as u32 + pool.filling;
            // The first may have to boot the template, and others would only wait for it.
            if count < target
                && pool.failure.is_none()
                && pool.filling < if pool.warm.is_empty() { 1 } else { at_once }
            {
                pool.filling += 1;
                short.push((key.clone(), pool.template.clone(), pool.shape));
            }
        }
        short
    }
}

/// Keeps the pools at their sizes until they are closed, and then empties them.
pub async fn tend(runtime: Arc<Runtime>) {
    let (pools, mut filling, at_once) = (&runtime.pools, JoinSet::new(), runtime.starts.at_once.div_ceil(2));
    let restores = Arc::new(Semaphore::new(at_once));
    for round in (0..MEASURE_EVERY).cycle() {
        for (key, template, shape) in pools.weigh(round == 0, at_once as u32) {
            let (runtime, restores) = (runtime.clone(), restores.clone());
            filling.spawn(async move { (key, warm_one(&runtime, &template, shape, &restores).await) });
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

async fn warm_one(
    runtime: &Arc<Runtime>,
    template: &Template,
    shape: Shape,
    restores: &Semaphore,
) -> Result<Warm> {
    let snapshot = boot::prepare(runtime, template, shape).await?;
    let _place = restores.acquire().await;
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
    let identity = boot::anonymous(runtime);
    let mut machine = attached.start(&log, None, &identity).await?;
    // After a rehearsal, a claim and its first command find their pages mapped.
    for hostname in ["rehearsal".into(), identity.hostname.clone()] {
        machine = machine.identify(&Identity { hostname, ..identity.clone() }).await?;
        machine = boot::try_to_run(machine, &["true"]).await?;
    }
    Ok(Warm { machine, log })
}
