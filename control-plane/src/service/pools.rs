//! Warm pools and hints. The catalog holds the sizes that were set, and the node does the rest.

use super::{Caller, Service, check, templates::Template};
use crate::{Result, catalog::PoolRow};
use coppice_proto::{
    api,
    node::{self, Pools, SandboxId, Shaped, TemplateHint},
};
use futures_util::{FutureExt, TryFutureExt, future::BoxFuture};

const MAX_SIZE: u32 = 4096;
const DEFAULT_HINT_SECONDS: u64 = 120;
/// Hints that nobody waits for are dropped past this many.
pub(super) const MAX_HINTS: usize = 1024;

fn shape_of(row: &PoolRow, template: &Template) -> Result<node::Shape> {
    let given = |number: i64| Some(number as u64).filter(|it| *it > 0);
    template.shape(given(row.cpus).map(|it| it as u32), given(row.memory_bytes), given(row.disk_bytes))
}

impl Service {
    /// Tells the node every size that is set, for the versions that the names now have.
    pub(super) async fn send_pools(&self) -> Result<()> {
        let (_in_order, mut pools) = (self.sending_pools.lock().await, Vec::new());
        for row in self.catalog.all_pools().await? {
            let Some(template) = self.find_template(&row.team, &row.name).await? else { continue };
            match async { self.shaped(&row.team, &template, shape_of(&row, &template)?).await }.await {
                Ok(of) => {
                    pools.push(node::Pool { of: Some(of), size: Some(row.size as u32), ..Default::default() })
                }
                Err(fault) => tracing::warn!("cannot keep a pool of {}: {fault}", row.name),
            }
        }
        Ok(self.node().set_pools(Pools { pools }).await.map(drop)?)
    }

    pub(super) async fn shaped(&self, team: &str, template: &Template, shape: node::Shape) -> Result<Shaped> {
        Ok(Shaped { template: Some(self.locate(template).await?), shape: Some(shape), team: team.into() })
    }
}

impl Caller {
    pub async fn set_pool(self, request: api::SetPoolRequest) -> Result<api::Empty> {
        let api::SetPoolRequest { template, size, cpus, memory_bytes, disk_bytes } = request;
        let size = size.map(|size| check::within("size", size, 0..=MAX_SIZE)).transpose()?;
        let template = self.await_template(Some(&template), None).await?;
        if check::is_id(&template.name) {
            return Err(check::invalid("a pool follows a template's name; give that instead of its id"));
        }
        let (shape, own) = (template.shape(cpus, memory_bytes, disk_bytes)?, &template.settings);
        // Here its caller learns of a shape or a start command that does not work.
        if size > Some(0) {
            self.service.node().prepare(self.service.shaped(&self.team, &template, shape).await?).await?;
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
        let mut pools = Vec::new();
        for pool in
            self.service.node().list_pools(node::Team { id: self.team.clone() }).await?.into_inner().pools
        {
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
            let id = self.started_sandbox(sandbox).await?.spec.id;
            return Ok(
                async move { Ok(self.service.node().warm_sandbox(SandboxId { id }).await.map(drop)?) }
                    .boxed(),
            );
        }
        let api::HintRequest { template, image, cpus, memory_bytes, disk_bytes, wait, .. } = request;
        let count = check::within("count", request.count.unwrap_or(1), 1..=MAX_SIZE)?;
        let ttl_seconds =
            check::within("ttl_seconds", request.ttl_seconds.unwrap_or(DEFAULT_HINT_SECONDS), 1..=3600)?;
        match (&template, &image) {
            (Some(name), None) if self.service.builds.of_name(&self.team, name).is_some() => {}
            (Some(name), None) => drop(self.template(name).await?.shape(cpus, memory_bytes, disk_bytes)?),
            (None, Some(image)) => drop(image.parse::<coppice_images::Reference>().map_err(check::invalid)?),
            _ => return Err(check::invalid("a hint is for one template, image or sandbox")),
        }
        Ok(async move {
            let template = self.await_template(template.as_deref(), image.as_deref()).await?;
            let of = Some(
                self.service
                    .shaped(&self.team, &template, template.shape(cpus, memory_bytes, disk_bytes)?)
                    .await?,
            );
            Ok(self
                .service
                .node()
                .warm_template(TemplateHint { of, count, ttl_seconds, wait })
                .await
                .map(drop)?)
        }
        .boxed())
    }
}
