//! The gate's decisions, as users list them.

use super::{Caller, Service, paging};
use crate::{Result, catalog::DecisionRow, rfc3339};
use coppice_proto::{api, node::AuditCursor};

/// A smaller batch than this was the end of the spool when it was read.
const FULL_BATCH: u64 = 512 << 10;

impl From<DecisionRow> for api::Decision {
    fn from(row: DecisionRow) -> Self {
        let DecisionRow {
            id,
            sandbox,
            created_at,
            kind,
            host,
            port,
            method,
            path,
            verdict,
            reason,
            effect,
            secret,
            secret_version,
            outcome,
            ..
        } = row;
        let (time, port) = (rfc3339(created_at), port.map(|port| port as u32));
        api::Decision {
            id,
            time,
            sandbox,
            kind,
            host,
            port,
            method,
            path,
            verdict,
            reason,
            effect,
            secret,
            secret_version: secret_version.map(|version| version as u64),
            outcome,
        }
    }
}

impl Caller {
    pub async fn list_decisions(self, request: api::ListDecisionsRequest) -> Result<api::DecisionList> {
        let page = paging::page(request.page_size, request.page_token.as_deref())?;
        let sandbox = self.id_of_any_sandbox(request.sandbox).await?;
        self.service.copy_spool().await?;
        let mut rows = self.service.catalog.list_decisions(&self.team, sandbox.as_deref(), &page).await?;
        let next_page_token = paging::next_token(&mut rows, &page, |row| (row.created_at, &row.id));
        Ok(api::DecisionList { decisions: rows.into_iter().map(Into::into).collect(), next_page_token })
    }
}

impl Service {
    /// Brings the catalog up to date with every decision made before the call.
    pub(super) async fn copy_spool(&self) -> Result<()> {
        let _alone = self.copying_spool.lock().await;
        loop {
            let offset = self.catalog.spool_offset().await?;
            let batch = self.node().read_audit(AuditCursor { offset }).await?.into_inner();
            if batch.next_offset != offset {
                let parse = |line: &String| {
                    serde_json::from_str(line)
                        .inspect_err(|error| tracing::error!("a damaged audit record: {error}"))
                        .ok()
                };
                self.catalog
                    .copy_spool(batch.lines.iter().filter_map(parse).collect(), batch.next_offset)
                    .await?;
            }
            if batch.next_offset.abs_diff(offset) < FULL_BATCH {
                return Ok(());
            }
        }
    }
}
