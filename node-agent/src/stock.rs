//! Stock templates as the node has them: each disk is made and stored when it is first asked for.

use crate::{Result, failed, pager, runtime::Runtime};
use coppice_images::{
    Disk,
    stock::{STOCK, Stock},
};
use coppice_proto::{
    Code, PUBLIC_SCOPE,
    node::{SnapshotKey, Spec, Template, Warmup},
};
use std::sync::Arc;

pub fn template(stock: &Stock, disk: &Disk) -> Template {
    let [start, ready] =
        [stock.start, stock.ready].map(|argv| argv.iter().map(ToString::to_string).collect());
    let spec = Some(Spec { id: stock.name.into(), user: stock.user.into(), ..Spec::default() });
    let warmup = Warmup { spec, start, ready, ready_port: None, timeout_seconds: stock.ready_seconds };
    Template {
        id: stock.name.into(),
        scope: PUBLIC_SCOPE.into(),
        disk: Some(SnapshotKey { scope: PUBLIC_SCOPE.into(), id: pager::imported_id(disk) }),
        warmup: Some(warmup).filter(|it| !it.start.is_empty()),
    }
}

pub async fn get(runtime: &Arc<Runtime>, name: &str) -> Result<Template> {
    let stock = Stock::named(name)
        .ok_or_else(|| Code::TemplateNotFound.because(format!("no stock template {name}")))?;
    let known = || runtime.stock.lock().get(stock.name).cloned();
    if let Some(template) = known() {
        return Ok(template);
    }
    let _alone = runtime.booting.lock(name.into()).await;
    let cache = runtime.cache.clone();
    let disk = tokio::task::spawn_blocking(move || cache.stock(stock))
        .await
        .map_err(|panic| Code::Internal.because(panic))?;
    let disk = disk.map_err(failed(Code::StoreFailed, format!("cannot make the {name} template")))?;
    runtime.pager.get().await?.import(&disk).await?;
    runtime.stock.lock().insert(stock.name, template(stock, &disk));
    Ok(template(stock, &disk))
}

/// Those that the store may have.
pub fn made(runtime: &Runtime) -> Vec<Template> {
    let in_cache = STOCK.into_iter().filter(|stock| runtime.cache.has_stock(stock));
    let in_cache = in_cache.filter_map(|stock| Some(template(stock, &runtime.cache.stock(stock).ok()?)));
    in_cache.chain(runtime.stock.lock().values().cloned()).collect()
}
