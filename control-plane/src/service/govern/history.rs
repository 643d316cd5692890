//! History labels: adding them, and clearing them on record.

use super::Holder;
use crate::{
    Result, Service,
    catalog::Standing,
    service::{Caller, access::Role, check},
    spaced, words,
};
use coppice_policy::Labels;
use coppice_proto::{Code, api};

const MAX_LABELS: usize = 64;

pub fn united(history: &str, more: &str) -> String {
    spaced(&words::<Labels>(history) | &words(more))
}

impl Service {
    /// `more` is separated by spaces. Its node has yet to be told.
    pub(in crate::service) async fn mark(&self, holder: &str, more: &str) -> Result<Holder> {
        let mark = |standing: Standing| async move {
            let history = united(&standing.history, more);
            if history.split(' ').count() > MAX_LABELS {
                return Err(
                    Code::TooLarge.because(format!("a history has at most {MAX_LABELS} labels; clear some"))
                );
            }
            Ok((history != standing.history).then_some(Standing { history, ..standing }))
        };
        self.amend(holder, mark).await
    }

    /// Its node is told, unless the sandbox's grant is still at the `known` revision.
    pub(in crate::service) async fn mark_sandbox(&self, id: &str, known: i64, more: &str) -> Result<Holder> {
        let marked = self.mark(id, more).await?;
        if marked.revision != known {
            self.tell_node(&marked).await?;
        }
        Ok(marked)
    }
}

impl Caller {
    pub async fn clear_history(self, request: api::ClearHistoryRequest) -> Result<api::Empty> {
        self.need(Role::Admin)?;
        let id = match (&request.sandbox, &request.key) {
            (Some(sandbox), None) => self.started_sandbox(sandbox).await?.spec.id,
            (None, Some(key)) => self.key(key).await?.id,
            _ => return Err(check::invalid("give a `sandbox` or a `key`")),
        };
        self.need_no_ceiling()?;
        check::within("the number of labels", request.labels.len(), 1..=MAX_LABELS)?;
        check::within("the length of the reason", request.reason.trim().len(), 1..=500)?;
        let history = self.service.holder(&id).await?.standing.history;
        if let Some(label) = request.labels.iter().find(|label| history.split(' ').all(|it| it != *label)) {
            let label = check::quoted(label);
            return Err(check::invalid(format!("its history has no label {label}; it has [{history}]")));
        }
        self.record_first(&id, "clear", &format!("{}: {}", request.reason, request.labels.join(" "))).await?;
        let service = self.service.clone();
        let clear = async move {
            let labels = &request.labels;
            let clear = |standing: Standing| async move {
                let history = spaced(
                    standing.history.split_whitespace().filter(|it| !labels.iter().any(|label| label == it)),
                );
                Ok((history != standing.history).then_some(Standing { history, ..standing }))
            };
            service.tell_node(&service.amend(&id, clear).await?).await
        };
        self.service.change(clear).await.map(|()| api::Empty {})
    }
}
