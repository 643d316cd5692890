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
    Caller, check, paging,
    sandboxes::{from_json, to_json},
    sha256, templates,
};
use crate::{Result, now};
use coppice_proto::{Code, api};
use futures_util::{StreamExt, stream, stream::BoxStream};
use job::Job;
use prost::Message;
use running::{Log, Running};
use std::sync::Arc;

const MAX_NAMES: usize = 64;

/// For a build that is not running.
fn from_summary(summary: &str) -> api::Build {
    let build: api::Build = from_json(summary);
    if build.finished_at.is_some() {
        return build;
    }
    let cause =
        Code::BuildCancelled.because("the server stopped during the build; its finished steps are cached");
    api::Build { state: "failed".into(), error: Some(cause.into()), ..build }
}

impl Caller {
    pub async fn create_build(self, request: api::CreateBuildRequest) -> Result<api::Build> {
        Ok(self.begin_build(request).await?.summary())
    }

    pub(super) async fn begin_build(&self, mut request: api::CreateBuildRequest) -> Result<Arc<Running>> {
        check::within("the number of names", request.names.len(), 0..=MAX_NAMES)?;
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
            self.service.changes.spawn(job.run(build.clone()));
        }
        Ok(build)
    }

    async fn ended_build(&self, id: &str) -> Result<api::Build> {
        let found =
            if check::is_id(id) { self.service.catalog.find_build(&self.team, id).await? } else { None };
        found.as_deref().map(from_summary).ok_or_else(|| {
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
            None => self.ended_build(&request.build).await,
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
        if let Some(build) = self.running_build(&request.build) {
            build.cancelled.cancel();
            let _ = build.ended().await;
        }
        self.get_build(request).await
    }

    pub async fn read_build(
        self,
        request: api::ReadBuildRequest,
    ) -> Result<BoxStream<'static, Result<api::BuildEvent>>> {
        if let Some(build) = self.running_build(&request.build) {
            return Ok(build.events(request.offset).map(Ok).boxed());
        }
        let build = self.ended_build(&request.build).await?;
        let (text, start) = self.service.catalog.log_of_build(&build.id).await?;
        let event = Log { text, start: start as u64 }.since(request.offset);
        Ok(stream::iter([Ok(api::BuildEvent { build: Some(build), ..event })]).boxed())
    }

    pub async fn prune_steps(self, _: api::Empty) -> Result<api::Collection> {
        self.service.catalog.stop_keeping_steps(&self.team).await?;
        self.collect_store(api::Empty {}).await
    }
}

impl super::Service {
    /// Marks what no name and no running build needs for the store to let go.
    pub(super) async fn remove_unneeded_builds(&self) -> Result<()> {
        const DAY: i64 = 86_400 * crate::SECOND;
        let idle = self.builds.busy_since();
        self.catalog.remove_nameless_templates(idle).await?;
        self.catalog.remove_unneeded_steps(idle, now() - 7 * DAY).await?;
        // A day sooner, so that none outlasts its build.
        self.catalog.forget_drafts_before(now() - 29 * DAY).await?;
        self.catalog.forget_builds_before(now() - 30 * DAY).await
    }
}
