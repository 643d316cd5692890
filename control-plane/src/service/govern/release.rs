//! Running deferred calls once they are released: each once, and a holder's in order.

use super::queue::context;
use crate::{Result, Service, catalog::HeldRow};
use coppice_gate::Refusal;
use coppice_policy::Denial;
use coppice_proto::node::HttpMessage;
use std::{sync::Arc, time::Duration};

/// For the reply to a request. A tool has its own limits.
const PATIENCE: Duration = Duration::from_secs(300);

impl Service {
    pub(in crate::service) async fn tend_held(self: &Arc<Self>) -> Result<()> {
        self.catalog.advance_held().await?.into_iter().for_each(|holder| self.run_released_soon(holder));
        Ok(())
    }

    pub(super) fn run_released_soon(self: &Arc<Self>, holder: String) {
        self.changing_chore(format!("run the released calls of {holder}"), self.clone().run_released(holder));
    }

    async fn run_released(self: Arc<Self>, holder: String) -> Result<()> {
        while self.check_open().is_ok()
            && let Some(row) = self.catalog.claim_released(&holder).await?
        {
            let ran = self
                .run(&row)
                .await
                .inspect_err(|fault| tracing::warn!("cannot run call {}: {fault}", row.id));
            let sealed = ran
                .iter()
                .flatten()
                .next()
                .map(|(_, reply)| self.vault.seal_message(&context("reply", &row), reply).ok());
            let (state, reason, outcome) = match &ran {
                Ok(Ok((outcome, _))) => ("done", None, Some(&**outcome)),
                Ok(Err(Refusal { objection, .. })) => match objection.denial {
                    Denial::ApprovalPending => ("pending", objection.detail.as_deref(), None),
                    Denial::EffectHeld => ("held", None, None),
                    Denial::OutcomeUnknown => ("unknown", None, None),
                    denial => ("done", None, Some(denial.code())),
                },
                Err(_) => ("unknown", None, None),
            };
            // Whoever sees that it is done finds its record, on whichever replica.
            let _ = self.copy_own_spool().await;
            let reply = sealed.flatten();
            self.insist(|| self.catalog.end_run(&row.id, state, reason, outcome, reply.as_deref())).await?;
        }
        Ok(())
    }

    /// The outcome and the reply.
    async fn run(self: &Arc<Self>, row: &HeldRow) -> Result<Result<(String, HttpMessage), Refusal>> {
        let (call, holder) = (self.held_call(row).await?, self.holder(&row.holder).await?);
        let gate = self.gate_of(&holder, row.asked_by.clone(), row.approver.is_some()).await?;
        gate.note(|it| {
            (it.approval, it.approver) = (Some(row.id.clone()), row.approver.clone());
            (it.intent, it.process, it.context) =
                (call.intent.clone(), call.process.clone(), call.context.clone());
        });
        if call.request.is_none() {
            return self.release_tool_call(&gate, call).await;
        }
        let sent = self.watching(&gate, tokio::time::timeout(PATIENCE, gate.release(call))).await;
        let sent =
            sent.map_err(|_| coppice_proto::Code::Unavailable.because("its upstream does not answer"))?;
        Ok(sent.map(|reply| (reply.status.to_string(), reply)))
    }
}
