//! Warm pools and hints. The catalog holds the sizes that were set, and the nodes do the rest.

use super::{Caller, Service, check, fleet::Need, templates::Template};
use crate::service::access::Role;
use crate::{Result, catalog::PoolRow};
use coppice_proto::{
    api,
    node::{self, Pools, SandboxId, Shaped, TemplateHint},
};
use futures_util::{
    FutureExt, TryFutureExt,
    future::{BoxFuture, join_all, try_join_all},
};

const MAX_SIZE: u32 = 4096;
const DEFAULT_HINT_SECONDS: u64 = 120;
/// Hints that nobody waits for are dropped past this many.
pub(super) const MAX_HINTS: usize = 1024;

fn shape_of(row: &PoolRow, template: &Template) -> Result<node::Shape> {
    let given = |number: i64| Some(number as u64).filter(|it| *it > 0);
    template.shape(given(row.cpus).map(|it| it as u32), given(row.memory_bytes), given(row.disk_bytes))
}

impl Service {
    /// Tells the nodes every size that is set, for the versions that the names now have.
    pub(super) async fn send_pools(&self) -> Result<()> {
        self.send_pools_to(&self.view.up(), true).await
    }

    /// A size is spread over the nodes that take sandboxes. One that misses this gets it within a minute.
    pub(super) async fn send_pools_to(&self, nodes: &[String], even_none: bool) -> Result<()> {
        let rows = self.catalog.all_pools().await?;
        if rows.is_empty() && !even_none {
            return Ok(());
        }
        let (_in_order, mut sizes) = (self.locks.lock("pools".into()).await, Vec::new());
        for row in self.catalog.all_pools().await? {
            let Some(template) = self.find_template(&row.team, &row.name).await? else { continue };
            match async { self.shaped(&row.team, &template, shape_of(&row, &template)?).await }.await {
                Ok(of) => sizes.push((of, row.size as usize)),
                Err(fault) => tracing::warn!("cannot keep a pool of {}: {fault}", row.name),
            }
        }
        let (open, sizes, mut sending) = (&self.view.open(), &sizes, Vec::new());
        for node in nodes {
            sending.push(async move {
                let (mut pools, mut first) = (Vec::new(), 0);
                for (of, size) in sizes {
                    // Each pool starts at the node after the last one's end.
                    let rank = open
                        .iter()
                        .position(|it| it == node)
                        .map(|at| (at + open.len() - first % open.len()) % open.len());
                    let own = rank.map_or(0, |rank| size.saturating_sub(rank).div_ceil(open.len()));
                    if let Some(template) = of.template.as_ref().filter(|_| own > 0) {
                        self.lend_template(node, template).await?;
                    }
                    pools.push(node::Pool {
                        of: Some(of.clone()),
                        size: Some(own as u32),
                        ..Default::default()
                    });
                    first += size;
                }
                Result::<_>::Ok(self.node(node).await?.set_pools(Pools { pools }).await?)
            });
        }
        join_all(sending)
            .await
            .into_iter()
            .filter_map(Result::err)
            .for_each(|it| tracing::warn!("cannot set a node's pools: {it}"));
        Ok(())
    }

    /// Boots it on some node, which shows whether its shape and its start command work.
    pub(super) async fn prepare(&self, shaped: Shaped, work: &str) -> Result<()> {
        let (id, mut node) = self.any_node(work).await?;
        self.lend_template(&id, &shaped.template.clone().unwrap_or_default()).await?;
        Ok(node.prepare(shaped).await.map(drop)?)
    }

    pub(super) async fn shaped(&self, team: &str, template: &Template, shape: node::Shape) -> Result<Shaped> {
        Ok(Shaped { template: Some(self.locate(template).await?), shape: Some(shape), team: team.into() })
    }
}

impl Caller {
    pub async fn set_pool(self, request: api::SetPoolRequest) -> Result<api::Empty> {
        self.need(Role::Member)?;
        let api::SetPoolRequest { template, size, cpus, memory_bytes, disk_bytes } = request;
        let size = size.map(|size| check::within("size", size, 0..=MAX_SIZE)).transpose()?;
        let template = self.await_template(Some(&template), None).await?;
        if check::is_id(&template.name) {
            return Err(check::invalid("a pool follows a template's name; give that instead of its id"));
        }
        let (shape, own) = (template.shape(cpus, memory_bytes, disk_bytes)?, &template.settings);
        if size > Some(0) {
            self.service
                .prepare(self.service.shaped(&self.team, &template, shape).await?, template.id())
                .await?;
        }
        let unless_own = |asked: u64, own: u64| if asked == own { 0 } else { asked as i64 };
        let new = size.map(|size| PoolRow {
            team: self.team.clone(),
            name: template.name.clone(),
            cpus: unless_own(shape.cpus.into(), own.cpus.into()),
            memory_bytes: unless_own(shape.memory_bytes, own.memory_bytes),
            disk_bytes: unless_own(shape.disk_bytes, own.disk_bytes),
            size: size.into(),
        });
        // A rebuild can have given two rows one shape, or left one with a shape that no longer works.
        let mut old = self.service.catalog.all_pools().await?;
        old.retain(|row| {
            row.team == self.team
                && row.name == template.name
                && shape_of(row, &template).ok().is_none_or(|it| it == shape)
        });
        let service = self.service.clone();
        let set = async move {
            service.catalog.replace_pools(&old, new.as_ref()).await.and(service.send_pools().await)
        };
        self.service.change(set).await.map(|()| api::Empty {})
    }

    pub async fn list_pools(self, _: api::Empty) -> Result<api::PoolList> {
        let (team, nodes) = (&node::Team { id: self.team.clone() }, self.service.view.up());
        let listed = self
            .service
            .ask_each(&nodes, |mut node| async move { node.list_pools(team.clone()).await })
            .await;
        let (mut merged, mut pools) = (Vec::<node::Pool>::new(), Vec::new());
        for part in listed.into_iter().flatten().flat_map(|it| it.pools) {
            let Some(sum) = merged.iter_mut().find(|it| it.of == part.of) else {
                merged.push(part);
                continue;
            };
            sum.size = sum.size.into_iter().chain(part.size).reduce(|a, b| a + b);
            (sum.target, sum.warm, sum.held_bytes) =
                (sum.target + part.target, sum.warm + part.warm, sum.held_bytes + part.held_bytes);
            sum.problem = sum.problem.take().or(part.problem);
        }
        for pool in merged {
            let node::Pool { of, size, target, warm, held_bytes, problem } = pool;
            let Shaped { template, shape, .. } = of.unwrap_or_default();
            let (id, node::Shape { cpus, memory_bytes, disk_bytes }) =
                (template.unwrap_or_default().id, shape.unwrap_or_default());
            let (names, template) = (self.service.catalog.names_of_template(&id).await?, id);
            pools.push(api::Pool {
                template,
                names,
                cpus,
                memory_bytes,
                disk_bytes,
                size,
                target,
                warm,
                held_bytes,
                problem,
            });
        }
        Ok(api::PoolList { pools })
    }

    pub async fn hint(self, request: api::HintRequest) -> Result<api::Empty> {
        self.need(Role::Member)?;
        let (wait, hints) = (request.wait, self.service.hints.clone());
        let warming = self.check_hint(request).await?;
        if wait {
            warming.await?;
        } else if let Ok(place) = hints.try_acquire_owned() {
            tokio::spawn(
                warming
                    .inspect_err(|fault| tracing::warn!("cannot follow a hint: {fault}"))
                    .inspect(|_| drop(place)),
            );
        }
        Ok(api::Empty {})
    }

    /// Returns the work, once all that can be checked at once has been.
    async fn check_hint(self, request: api::HintRequest) -> Result<BoxFuture<'static, Result<()>>> {
        if let Some(sandbox) = &request.sandbox {
            if request
                != (api::HintRequest {
                    sandbox: Some(sandbox.clone()),
                    wait: request.wait,
                    ..Default::default()
                })
            {
                return Err(check::invalid("a hint for a sandbox takes only `wait`"));
            }
            let row = self.started_sandbox(sandbox).await?;
            let warm = async move {
                if row.holds == 0 && row.fenced_at.is_none() && self.service.view.open().contains(&row.node) {
                    let (mut node, _) = self.service.assign(&row, Default::default()).await?;
                    node.warm_sandbox(SandboxId { id: row.spec.id }).await?;
                }
                Ok(())
            };
            return Ok(warm.boxed());
        }
        let api::HintRequest { template, image, cpus, memory_bytes, disk_bytes, wait, .. } = request;
        let count = check::within("count", request.count.unwrap_or(1), 1..=MAX_SIZE)?;
        let ttl_seconds =
            check::within("ttl_seconds", request.ttl_seconds.unwrap_or(DEFAULT_HINT_SECONDS), 1..=3600)?;
        match (&template, &image) {
            (Some(name), None) if self.build_of_name(name).await?.is_some() => {}
            (Some(name), None) => drop(self.template(name).await?.shape(cpus, memory_bytes, disk_bytes)?),
            (None, Some(image)) => drop(image.parse::<coppice_images::Reference>().map_err(check::invalid)?),
            _ => return Err(check::invalid("a hint is for one template, image or sandbox")),
        }
        Ok(async move {
            let template = self.await_template(template.as_deref(), image.as_deref()).await?;
            let (service, shape) = (&self.service, template.shape(cpus, memory_bytes, disk_bytes)?);
            let (of, mut warming) = (&service.shaped(&self.team, &template, shape).await?, Vec::new());
            let need = Need {
                count: count as usize,
                memory_bytes: shape.memory_bytes,
                template: template.id().into(),
                ..Need::default()
            };
            for (node, count) in service.view.forecast(need)? {
                warming.push(async move {
                    service.lend_template(&node, &of.template.clone().unwrap_or_default()).await?;
                    let hint = TemplateHint { of: Some(of.clone()), count, ttl_seconds, wait };
                    Result::<_>::Ok(service.node(&node).await?.warm_template(hint).await?)
                });
            }
            try_join_all(warming).await.map(drop)
        }
        .boxed())
    }
}
