//! Builds as callers see them. `job` carries one out.

mod dockerfile;
mod download;
mod image;
mod job;
mod recipe;
mod registry;
mod running;
mod step;

pub(super) use job::check_settings;
pub(super) use running::Builds;

use super::{
    Caller, check,
    json::{from_json, to_json},
    paging, sha256, templates,
};
use crate::service::access::Role;
use crate::{DAY, Result, now};
use coppice_proto::{Code, api};
use futures_util::{StreamExt, stream, stream::BoxStream};
use job::Job;
use prost::Message;
use running::{Log, Running};
use std::{sync::Arc, time::Duration};
use tracing::Instrument;

const MAX_NAMES: usize = 64;

/// How often a replica looks at a build that another is running.
const POLL: Duration = Duration::from_millis(500);

fn from_row((summary, is_running): (String, bool)) -> api::Build {
    let build: api::Build = from_json(&summary);
    if build.finished_at.is_some() || is_running {
        return build;
    }
    let cause =
        Code::BuildCancelled.because("the server stopped during the build; its finished steps are cached");
    api::Build { state: "failed".into(), error: Some(cause.into()), ..build }
}

fn is_going(build: &api::Build) -> bool {
    build.state == "building"
}

impl Caller {
    pub async fn create_build(self, request: api::CreateBuildRequest) -> Result<api::Build> {
        Ok(self.begin_build(request).await?.summary())
    }

    pub(super) async fn begin_build(&self, mut request: api::CreateBuildRequest) -> Result<Arc<Running>> {
        self.need(Role::Member)?;
        check::within("the number of names", request.names.len(), 0..=MAX_NAMES)?;
        self.need_storage().await?;
        let copies =
            request.recipe.iter().flat_map(|it| &it.steps).flat_map(|step| &step.copy).map(|copy| &copy.blob);
        for digest in Vec::from_iter(
            request.context.iter().chain(&request.config).chain(&request.layers).chain(copies).cloned(),
        ) {
            // One that is missing or malformed is refused with its place in the request.
            let _ = self.fetch_blob(&digest).await;
        }
        let given = std::mem::take(&mut request.names);
        let mut names =
            given.iter().map(|name| templates::check_new_name(name)).collect::<Result<Vec<_>>>()?;
        // An image that is only being pulled is booted by its first create, in that one's shape.
        let boots = !names.is_empty();
        let mut described = request.encode_to_vec();
        let mut job = Job::check(self.clone(), request, boots).await?;
        described.extend(format!("{boots} {:?}", job.find_bases(&names).await?).bytes());
        names.extend(job.image().filter(|_| !boots).map(templates::name_of_image));
        if names.is_empty() {
            return Err(check::invalid("give the template a name"));
        }
        self.service.check_open()?;
        let (build, is_new) =
            self.service.builds.join(&self.team, sha256(&described), names, to_json(&job.grant))?;
        if is_new {
            self.service.changes.spawn(job.run(build.clone()).in_current_span());
        }
        // Other replicas must know of it before its id is given out.
        if self.service.fleet().is_ok() {
            self.service.record_build(&build).await?;
        }
        Ok(build)
    }

    /// The latest that will have this name.
    pub(super) async fn build_of_name(&self, name: &str) -> Result<Option<String>> {
        let Some(name) = templates::plain_name(name) else { return Ok(None) };
        if let Some(build) = self.service.builds.of_name(&self.team, name) {
            return Ok(Some(build.id.clone()));
        }
        let others = self.service.catalog.builds_elsewhere(&self.team).await?;
        let mut others = others.iter().map(|summary| from_json::<api::Build>(summary));
        Ok(others.rfind(|build| build.names.iter().any(|it| it == name)).map(|build| build.id))
    }

    pub(super) async fn await_build(&self, id: &str) -> Result<()> {
        if let Some(build) = self.running_build(id) {
            return build.ended().await;
        }
        loop {
            match self.stored_build(id).await? {
                build if is_going(&build) => tokio::time::sleep(POLL).await,
                api::Build { error: Some(api::Error { code, message, .. }), .. } => {
                    return Err(coppice_proto::guest::Fault { code, message }.into());
                }
                _ => return Ok(()),
            }
        }
    }

    async fn stored_build(&self, id: &str) -> Result<api::Build> {
        let found =
            if check::is_id(id) { self.service.catalog.find_build(&self.team, id).await? } else { None };
        found.map(from_row).ok_or_else(|| {
            Code::BuildNotFound
                .because(format!("no build {}; `coppice template builds` lists their ids", check::quoted(id)))
        })
    }

    fn running_build(&self, id: &str) -> Option<Arc<Running>> {
        self.service.builds.find(id).filter(|build| build.team == self.team)
    }

    pub async fn get_build(self, request: api::BuildRef) -> Result<api::Build> {
        match self.running_build(&request.build) {
            Some(build) => Ok(build.summary()),
            None => self.stored_build(&request.build).await,
        }
    }

    pub async fn list_builds(self, request: api::ListBuildsRequest) -> Result<api::BuildList> {
        let page = paging::page(request.page_size, request.page_token.as_deref())?;
        let mut rows = self.service.catalog.list_builds(&self.team, &page).await?;
        let (next_page_token, mut builds) =
            (paging::next_token(&mut rows, &page, |row| (row.0, &row.1)), Vec::new());
        for (_, build, summary) in rows {
            let stored: api::Build = from_json(&summary);
            builds.push(if stored.finished_at.is_some() {
                stored
            } else {
                self.clone().get_build(api::BuildRef { build }).await?
            });
        }
        Ok(api::BuildList { builds, next_page_token })
    }

    pub async fn cancel_build(self, request: api::BuildRef) -> Result<api::Build> {
        self.need(Role::Member)?;
        match self.running_build(&request.build) {
            Some(build) => build.cancelled.cancel(),
            None => self.service.catalog.ask_to_cancel(&self.stored_build(&request.build).await?.id).await?,
        }
        let _ = self.await_build(&request.build).await;
        self.get_build(request).await
    }

    pub async fn read_build(
        self,
        request: api::ReadBuildRequest,
    ) -> Result<BoxStream<'static, Result<api::BuildEvent>>> {
        if let Some(build) = self.running_build(&request.build) {
            return Ok(build.events(request.offset).map(Ok).boxed());
        }
        self.stored_build(&request.build).await?;
        let events = stream::try_unfold(Some((self, request)), |place| async move {
            let Some((caller, request)) = place else { return Ok(None) };
            loop {
                let build = Some(caller.stored_build(&request.build).await?).filter(|it| !is_going(it));
                let (text, start) = caller.service.catalog.log_of_build(&request.build).await?;
                let event =
                    api::BuildEvent { build, ..Log { text, start: start as u64 }.since(request.offset) };
                if event.build.is_some() || event.next_offset > request.offset {
                    let next = event
                        .build
                        .is_none()
                        .then_some((caller, api::ReadBuildRequest { offset: event.next_offset, ..request }));
                    return Ok(Some((event, next)));
                }
                tokio::time::sleep(POLL).await;
            }
        });
        Ok(events.boxed())
    }

    pub async fn prune_steps(self, _: api::Empty) -> Result<api::Collection> {
        self.need(Role::Member)?;
        self.service.catalog.stop_keeping_steps(&self.team).await?;
        // For other teams, they go at the next collection.
        if self.is_operator() {
            self.collect_store(api::Empty {}).await
        } else {
            Ok(api::Collection::default())
        }
    }
}

impl super::Service {
    async fn record_build(&self, build: &Running) -> Result<()> {
        let (summary, (log, start)) = (build.summary(), {
            let live = build.live.borrow();
            (live.log.text.clone(), live.log.start)
        });
        let row = (&*build.id, &*build.team, build.created_at);
        self.catalog.put_build(row, (&to_json(&summary), is_going(&summary)), (&log, start)).await
    }

    /// Shows other replicas the progress of this one's builds, and takes their requests to cancel.
    pub(super) async fn share_builds(self: Arc<Self>) -> Result<()> {
        let running = self.builds.all();
        let cancelled = if running.is_empty() { Vec::new() } else { self.catalog.builds_to_cancel().await? };
        for build in running {
            if cancelled.contains(&build.id) {
                build.cancelled.cancel();
            }
            if build.has_news() {
                self.record_build(&build).await?;
            }
        }
        Ok(())
    }

    /// Marks what no name and no running build needs for the store to let go.
    pub(super) async fn remove_unneeded_builds(&self) -> Result<()> {
        let own = self.builds.busy_since();
        let idle = self.catalog.oldest_running_build().await?.map_or(own, |oldest| oldest.min(own));
        self.catalog.remove_nameless_templates(idle).await?;
        self.catalog.remove_unneeded_steps(idle, now() - 7 * DAY).await?;
        // A day sooner, so that none outlasts its build.
        self.catalog.forget_drafts_before(now() - 29 * DAY).await?;
        self.catalog.forget_builds_before(now() - 30 * DAY).await
    }
}
