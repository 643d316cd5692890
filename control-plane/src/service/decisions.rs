//! The gate's decisions, as users list them.

use super::{Caller, Service, fleet::LOCAL, paging};
use crate::{Result, catalog::DecisionRow, rfc3339};
use coppice_proto::{Code, api, node::AuditCursor};
use futures_util::future::join_all;
use std::time::Duration;

/// A smaller batch than this was the end of the spool when it was read.
const FULL_BATCH: u64 = 512 << 10;
/// How long a listing waits for a node's latest records.
const PATIENCE: Duration = Duration::from_secs(3);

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
        self.service.catch_up(sandbox.as_deref(), page.after.1.is_empty()).await?;
        let mut rows = self.service.catalog.list_decisions(&self.team, sandbox.as_deref(), &page).await?;
        let next_page_token = paging::next_token(&mut rows, &page, |row| (row.created_at, &row.id));
        Ok(api::DecisionList { decisions: rows.into_iter().map(Into::into).collect(), next_page_token })
    }
}

impl Service {
    async fn catch_up(&self, sandbox: Option<&str>, is_first_page: bool) -> Result<()> {
        if self.fleet().is_ok() && is_first_page {
            let row = self.catalog.sandbox_of_any_team(sandbox.unwrap_or_default()).await?;
            self.copy_spools(row.map_or_else(|| self.view.up(), |row| vec![row.node])).await?;
        }
        self.copy_own_spool().await
    }

    /// Gets what those that answer have recorded. The others' records come when they are back.
    pub(super) async fn copy_spools(&self, nodes: Vec<String>) -> Result<()> {
        if self.fleet().is_err() {
            return self.copy_own_spool().await;
        }
        let copies: Vec<_> = nodes.iter().map(|node| self.copy_spool(node)).collect();
        let _ = tokio::time::timeout(PATIENCE, join_all(copies)).await;
        Ok(())
    }

    /// With one machine, that is also the node's.
    pub(super) async fn copy_own_spool(&self) -> Result<()> {
        let read = |offset| async move {
            self.gate
                .spool
                .read(offset)
                .await
                .map_err(|error| Code::StoreFailed.because(format!("the audit spool: {error}")))
        };
        self.copy_records(self.fleet().map_or(LOCAL, |fleet| &fleet.spool), read).await
    }

    /// Brings the catalog up to date with every decision that the node made before the call.
    pub(super) async fn copy_spool(&self, node: &str) -> Result<()> {
        let read = |offset| async move {
            let batch = self.node(node).await?.read_audit(AuditCursor { offset }).await?.into_inner();
            Ok((batch.lines, batch.next_offset))
        };
        self.copy_records(node, read).await
    }

    /// Replicas that copy the same records at once do no harm.
    async fn copy_records<F>(&self, spool: &str, read: impl Fn(u64) -> F) -> Result<()>
    where
        F: Future<Output = Result<(Vec<String>, u64)>>,
    {
        let _alone = self.locks.lock(format!("spool {spool}")).await;
        loop {
            let offset = self.catalog.spool_offset(spool).await?;
            let (lines, next_offset) = read(offset).await?;
            if next_offset != offset {
                let parse = |line: &String| {
                    serde_json::from_str(line)
                        .inspect_err(|error| tracing::error!("a damaged audit record: {error}"))
                        .ok()
                };
                self.catalog.copy_spool(spool, lines.iter().filter_map(parse).collect(), next_offset).await?;
            }
            if next_offset.abs_diff(offset) < FULL_BATCH {
                return Ok(());
            }
        }
    }
}
