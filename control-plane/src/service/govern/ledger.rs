//! Answering what a gate cannot settle alone.

use super::Holder;
use crate::{Result, Service, spaced};
use coppice_policy::{Denial, Objection};
use coppice_proto::{
    Code, Fault,
    node::{Answer, Question, question::Kind},
};
use std::sync::Arc;

pub enum Unanswered {
    Denied(Objection),
    Failed(Fault),
}

impl From<Fault> for Unanswered {
    fn from(fault: Fault) -> Unanswered {
        Unanswered::Failed(fault)
    }
}

impl From<Objection> for Unanswered {
    fn from(objection: Objection) -> Unanswered {
        Unanswered::Denied(objection)
    }
}

impl From<Denial> for Unanswered {
    fn from(denial: Denial) -> Unanswered {
        Unanswered::Denied(denial.into())
    }
}

impl From<Unanswered> for Objection {
    fn from(unanswered: Unanswered) -> Objection {
        match unanswered {
            Unanswered::Denied(objection) => objection,
            Unanswered::Failed(_) => Denial::LedgerUnavailable.into(),
        }
    }
}

pub(super) fn denying(Objection { denial, detail }: Objection) -> Answer {
    Answer { denial: Some(denial.code().into()), comment: detail, ..Answer::default() }
}

impl Service {
    pub(in crate::service) async fn holder_on(&self, node: &str, sandbox: &str) -> Result<Holder> {
        let row = self.catalog.sandbox_of_any_team(sandbox).await?.filter(|row| row.node == node);
        row.map(Into::into).ok_or_else(|| Code::PermissionDenied.because("that sandbox is not on that node"))
    }

    /// The question is from that node's gate, or else from this replica's own for that key.
    pub(crate) async fn answer(
        self: &Arc<Self>,
        node: Option<&str>,
        key: Option<String>,
        question: Question,
    ) -> Result<Answer> {
        let kind = match question.kind {
            // Its sandbox may have gone, and the ticket is proof enough.
            Some(Kind::Settle(settlement)) => {
                return self.settle_ticket(settlement).await.map(|()| Answer::default());
            }
            kind => kind,
        };
        let holder = match node {
            Some(node) => self.holder_on(node, &question.sandbox).await?,
            None => self.holder(&question.sandbox).await?,
        };
        let answer = match kind {
            Some(Kind::Reserve(cost)) => self.reserve(&holder.id, cost).await,
            Some(Kind::Mark(marks)) => {
                self.answer_marks(&holder, &spaced(marks.labels), node.is_none()).await
            }
            Some(Kind::Defer(deferral)) => self.defer(&holder, key, deferral).await,
            Some(Kind::Turn(has_changed)) => {
                self.end_turn(&holder.id, has_changed).await.map(|()| Answer::default()).map_err(Into::into)
            }
            Some(Kind::Collect(awaiting)) => self.collect_reply(&holder, awaiting).await,
            _ => Err(Code::Unsupported.because("this replica does not know that question").into()),
        };
        match answer {
            Ok(answer) => Ok(answer),
            Err(Unanswered::Denied(objection)) => Ok(denying(objection)),
            Err(Unanswered::Failed(fault)) => Err(fault),
        }
    }

    async fn answer_marks(
        &self,
        holder: &Holder,
        labels: &str,
        is_own_gate: bool,
    ) -> Result<Answer, Unanswered> {
        let marked = match self.mark(&holder.id, labels).await {
            Err(fault) if fault.code == Code::TooLarge => {
                return Err(Objection::new(Denial::HistoryForbids, fault.message).into());
            }
            marked => marked?,
        };
        if is_own_gate {
            self.tell_node(&marked).await?;
        }
        Ok(Answer { grant: Some(marked.message()), ..Answer::default() })
    }
}
