//! Beginning, finding and removing recordings.

use super::RECORDINGS_LAST;
use crate::{
    Result,
    catalog::{NewSnapshot, Origin, RecordingRow, SandboxRow},
    now, rfc3339,
    service::{Caller, access::Role, audit::describe, check, paging},
};
use coppice_proto::{Code, api, guest::request::Call, node::RecordedStep};
use futures_util::future::{join_all, try_join_all};

impl From<RecordingRow> for api::Recording {
    fn from(RecordingRow { id, snapshot, created_at, .. }: RecordingRow) -> Self {
        api::Recording {
            id,
            snapshot,
            steps: Vec::new(),
            created_at: rfc3339(created_at),
            expires_at: rfc3339(created_at + RECORDINGS_LAST),
        }
    }
}

pub(super) fn call_of(step: &RecordedStep) -> Option<&Call> {
    step.request.as_ref()?.call.as_ref()
}

pub(super) fn title(call: &Call) -> String {
    let words = describe(call).map(|it| [it.method, it.path, it.detail]).into_iter().flatten().flatten();
    Some(Vec::from_iter(words).join(" ")).filter(|it| !it.is_empty()).unwrap_or_else(|| "resize".into())
}

impl Caller {
    /// If that fails for one, all the sandboxes are removed.
    pub(in crate::service) async fn begin_recordings(
        &self,
        rows: Vec<SandboxRow>,
    ) -> Result<Vec<SandboxRow>> {
        let service = &self.service;
        let begin = |row: SandboxRow| async move {
            let new = NewSnapshot {
                origin: Origin::Recording,
                expires_at: Some(now() + RECORDINGS_LAST),
                ..Default::default()
            };
            let snapshot = service.capture(&row, new).await?.id;
            service.settle_later(snapshot.clone());
            service.catalog.insert_recording(&row, &snapshot).await?;
            service.row(&row.spec.id).await
        };
        let begun = try_join_all(Vec::from_iter(rows.iter().cloned().map(begin))).await;
        if begun.is_err() {
            join_all(Vec::from_iter(rows.iter().map(|row| service.delete(&row.spec.id)))).await;
        }
        begun
    }

    /// It holds what its sandbox has read, so it takes the rights that the sandbox did.
    pub(super) async fn recording(&self, id_or_name: &str) -> Result<RecordingRow> {
        self.need(Role::Member)?;
        let id = self.id_of_any_sandbox(Some(id_or_name.into())).await.or_else(|fault| match fault.code {
            Code::SandboxNotFound => Ok(None),
            _ => Err(fault),
        })?;
        let row =
            self.service.catalog.recording(&self.team, &id.unwrap_or_default()).await?.ok_or_else(|| {
                Code::RecordingNotFound.because(format!(
                    "no recording {}; `coppice recordings ls` lists them by id, and `create --record` makes one",
                    check::quoted(id_or_name)
                ))
            })?;
        self.need_control(None, &row.grant_json).map(|()| row)
    }

    pub(super) async fn steps_of(&self, recording: &str) -> Result<Vec<RecordedStep>> {
        let sealed = self.service.catalog.recorded_steps(recording).await?;
        sealed.iter().map(|step| self.service.vault.open_message(recording, step)).collect()
    }

    pub async fn get_recording(self, request: api::RecordingRef) -> Result<api::Recording> {
        let row = self.recording(&request.recording).await?;
        let steps = self.steps_of(&row.id).await?.iter().filter_map(call_of).map(title).collect();
        Ok(api::Recording { steps, ..row.into() })
    }

    pub async fn list_recordings(self, request: api::ListRecordingsRequest) -> Result<api::RecordingList> {
        let page = paging::page(request.page_size, request.page_token.as_deref())?;
        let mut rows = self.service.catalog.list_recordings(&self.team, &page).await?;
        let next_page_token = paging::next_token(&mut rows, &page, |row| (row.created_at, &row.id));
        Ok(api::RecordingList { recordings: rows.into_iter().map(Into::into).collect(), next_page_token })
    }

    pub async fn delete_recording(self, request: api::RecordingRef) -> Result<api::Empty> {
        let (row, catalog) = (self.recording(&request.recording).await?, &self.service.catalog);
        catalog.delete_recording(&row.id).await?;
        catalog.remove_snapshot(&row.snapshot).await.map(|_| api::Empty {})
    }
}
