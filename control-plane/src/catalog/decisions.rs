//! Rows of the gate's decisions, copied from the node's audit spool so that they can be searched.

use super::{Catalog, Page, database};
use crate::Result;
use serde::Deserialize;
use sqlx::{FromRow, query, query_as, query_scalar};

#[derive(Default, Deserialize, FromRow)]
#[serde(default)]
pub struct DecisionRow {
    pub id: String,
    pub team: String,
    pub sandbox: String,
    pub created_at: i64,
    pub kind: String,
    pub host: String,
    pub port: Option<i64>,
    pub method: Option<String>,
    pub path: Option<String>,
    pub verdict: String,
    pub reason: String,
    pub effect: Option<String>,
    pub secret: Option<String>,
    pub secret_version: Option<i64>,
    pub outcome: Option<String>,
}

/// One line of a spool: a decision, or what came of an earlier one.
#[derive(Deserialize)]
pub struct SpoolEntry {
    id: String,
    time: String,
    decision: Option<DecisionRow>,
    outcome: Option<String>,
}

impl Catalog {
    pub async fn spool_offset(&self, spool: &str) -> Result<u64> {
        let offset = query_scalar("SELECT read_upto FROM spools WHERE node = $1").bind(spool);
        Ok(offset.fetch_optional(&self.pool).await.map_err(database)?.unwrap_or(0i64) as u64)
    }

    pub async fn copy_spool(&self, spool: &str, entries: Vec<SpoolEntry>, read_upto: u64) -> Result<()> {
        let mut transaction = self.pool.begin().await.map_err(database)?;
        for entry in entries {
            let statement = match entry.decision {
                None => query("UPDATE decisions SET outcome = $2 WHERE id = $1 AND spool = $3").bind(entry.id).bind(entry.outcome),
                Some(row) => query(
                    "INSERT INTO decisions (id, created_at, team, sandbox, kind, host, port, method, path, verdict, reason, effect, secret, \
                     secret_version, spool) \
                     VALUES ($1, $2, $3, $4, $5, $6, $7, $8, $9, $10, $11, $12, $13, $14, $15) ON CONFLICT DO NOTHING",
                )
                .bind(entry.id)
                .bind(humantime::parse_rfc3339(&entry.time).map_or(0, crate::micros))
                .bind(row.team)
                .bind(row.sandbox)
                .bind(row.kind)
                .bind(row.host)
                .bind(row.port)
                .bind(row.method)
                .bind(row.path)
                .bind(row.verdict)
                .bind(row.reason)
                .bind(row.effect)
                .bind(row.secret)
.bind(row.secret_version),
            };
            statement.bind(spool).execute(&mut *transaction).await.map_err(database)?;
        }
        let advance = query(
            "INSERT INTO spools (node, read_upto) VALUES ($1, $2) ON CONFLICT (node) DO UPDATE SET read_upto = $2",
        );
        advance.bind(spool).bind(read_upto as i64).execute(&mut *transaction).await.map_err(database)?;
        transaction.commit().await.map_err(database)
    }

    pub async fn list_decisions(
        &self,
        team: &str,
        sandbox: Option<&str>,
        page: &Page,
    ) -> Result<Vec<DecisionRow>> {
        let list = match sandbox {
            Some(sandbox) => query_as(
                "SELECT * FROM decisions WHERE sandbox = $1 AND team = $2 AND (created_at, id) > ($3, $4) ORDER BY created_at, id LIMIT $5",
            )
            .bind(sandbox),
            None => query_as("SELECT * FROM decisions WHERE team = $1 AND (created_at, id) > ($2, $3) ORDER BY created_at, id LIMIT $4"),
        };
        list.bind(team)
            .bind(page.after.0)
            .bind(&page.after.1)
            .bind(page.limit)
            .fetch_all(&self.pool)
            .await
            .map_err(database)
    }

    /// Newest first.
    pub async fn effects_since(&self, sandbox: &str, since: i64, limit: i64) -> Result<Vec<DecisionRow>> {
        let effects = query_as(
            "SELECT * FROM decisions WHERE sandbox = $1 AND created_at >= $2 AND verdict = 'allow' AND effect <> 'read' \
             ORDER BY created_at DESC, id DESC LIMIT $3",
        );
        effects.bind(sandbox).bind(since).bind(limit).fetch_all(&self.pool).await.map_err(database)
    }
}
