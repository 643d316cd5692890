//! Builds that are announced first and given their steps later, and the uploads that go between.

use super::{
    ByteStream, Caller, Service, check,
    json::{from_json, to_json},
    templates::check_new_name,
};
use crate::service::access::Role;
use crate::{Result, SECOND, catalog::DraftRow, now, rfc3339};
use coppice_proto::{Code, api};
use std::sync::Arc;

const UPLOAD_SECONDS: i64 = 3600;

pub struct Draft {
    pub id: String,
    pub created_at: String,
    pub request: api::CreateBuildRequest,
    /// Once it has been started.
    pub build: Option<api::Build>,
}

fn check_key(key: &str) -> Result<()> {
    if (1..=128).contains(&key.len()) && key.bytes().all(|byte| byte.is_ascii_alphanumeric()) {
        return Ok(());
    }
    Err(check::invalid("the hash of an upload is 1 to 128 letters and digits"))
}

impl Caller {
    /// `name` is what its names are without their tags.
    pub(crate) async fn announce_build(
        &self,
        id: &str,
        name: &str,
        request: &api::CreateBuildRequest,
    ) -> Result<()> {
        self.need(Role::Member)?;
        request.names.iter().try_for_each(|name| check_new_name(name).map(drop))?;
        super::build::check_settings(request)?;
        let row = DraftRow {
            id: id.into(),
            created_at: now(),
            name: name.into(),
            request: to_json(request),
            build: None,
        };
        self.service.catalog.put_draft(&self.team, &row).await
    }

    async fn describe_draft(&self, row: DraftRow) -> Result<Draft> {
        let build = match row.build {
            Some(build) => Some(self.clone().get_build(api::BuildRef { build }).await?),
            None => None,
        };
        Ok(Draft { id: row.id, created_at: rfc3339(row.created_at), request: from_json(&row.request), build })
    }

    pub(crate) async fn draft(&self, id: &str) -> Result<Draft> {
        check::path("the build's id", id)?;
        let row = self.service.catalog.find_draft(&self.team, id).await?;
        self.describe_draft(
            row.ok_or_else(|| Code::BuildNotFound.because(format!("build {} not found", check::quoted(id))))?,
        )
        .await
    }

    /// The newest 1,000, newest first.
    pub(crate) async fn drafts(&self, name: &str) -> Result<Vec<Draft>> {
        check::path("the template's name", name)?;
        let mut drafts = Vec::new();
        for row in self.service.catalog.drafts_of_name(&self.team, name).await? {
            drafts.push(self.describe_draft(row).await?);
        }
        Ok(drafts)
    }

    pub(crate) async fn start_draft(&self, id: &str, request: api::CreateBuildRequest) -> Result<()> {
        self.need(Role::Member)?;
        let build = self.begin_build(request).await?;
        self.service.catalog.draft_started(id, &build.id).await
    }

    /// Removes `name` with every tag, and cancels the builds that are only for it. Returns whether it had any.
    pub(crate) async fn delete_all_tags(&self, name: &str) -> Result<bool> {
        self.need(Role::Member)?;
        let (drafts, catalog) = (self.drafts(name).await?, &self.service.catalog);
        for build in drafts.iter().flat_map(|draft| &draft.build).filter(|build| build.finished_at.is_none())
        {
            if build.names.iter().all(|it| it.split(':').next() == Some(name)) {
                self.clone().cancel_build(api::BuildRef { build: build.id.clone() }).await?;
            }
        }
        let tags = self.tags(Some(name)).await?;
        for tag in &tags {
            self.clone()
                .delete_template(api::TemplateRef { template: format!("{name}:{}", tag.tag) })
                .await?;
        }
        catalog.remove_drafts(&self.team, name).await.map(|()| !tags.is_empty() || !drafts.is_empty())
    }

    /// The digest of what was uploaded under a key of the client's own, if it is still kept.
    pub(crate) async fn keyed_blob(&self, key: &str) -> Result<Option<String>> {
        check_key(key)?;
        self.recall_blob(key).await
    }

    /// With it, anyone can upload under the key for an hour.
    pub(crate) fn upload_ticket(&self, key: &str) -> Result<String> {
        self.need(Role::Member)?;
        let text = format!("{}.{key}.{}", self.team, now() / SECOND + UPLOAD_SECONDS);
        check_key(key).map(|()| format!("{text}.{}", self.service.vault.sign(&format!("upload {text}"))))
    }
}

impl Service {
    pub(crate) async fn upload(self: &Arc<Self>, ticket: &str, bytes: ByteStream) -> Result<()> {
        let signed =
            ticket.rsplit_once('.').filter(|(text, it)| self.vault.has_signed(&format!("upload {text}"), it));
        match signed.map(|(text, _)| text.split('.').collect::<Vec<_>>()).as_deref() {
            Some(&[team, key, until]) if until.parse().is_ok_and(|until: i64| now() / SECOND < until) => {
                self.acting_for(team).put_keyed_blob(key, bytes).await
            }
            _ => {
                Err(Code::Unauthenticated
                    .because("the upload's URL has expired, or is not one of this server's"))
            }
        }
    }
}
