//! What the triggers have recorded: lifecycle events, and the spans in which sandboxes ran.

use super::{Catalog, database};
use crate::Result;
use futures_util::TryStreamExt;
use sqlx::{FromRow, query, query_as};

#[derive(FromRow)]
pub struct EventRow {
    pub position: i64,
    pub created_at: i64,
    pub kind: String,
    pub sandbox: String,
    pub node: String,
    pub detail: Option<String>,
}

/// How long sandboxes of one shape and one set of labels ran.
#[derive(FromRow)]
pub struct RunRow {
    /// Empty unless the sum is by sandbox.
    pub sandbox: String,
    pub labels: String,
    pub cpus: i64,
    pub memory_bytes: i64,
    pub milliseconds: i64,
}

impl Catalog {
    pub async fn events_after(&self, team: &str, position: i64, limit: i64) -> Result<Vec<EventRow>> {
        let list =
            query_as("SELECT * FROM events WHERE team = $1 AND position > $2 ORDER BY position LIMIT $3");
        list.bind(team).bind(position).bind(limit).fetch_all(&self.pool).await.map_err(database)
    }

    pub async fn sum_runs(
        &self,
        team: &str,
        [from, to]: [i64; 2],
        by_sandbox: bool,
        mut take: impl FnMut(RunRow),
    ) -> Result<()> {
        let sum = query_as(
            "SELECT CASE WHEN $4 = 1 THEN sandbox ELSE '' END AS sandbox, labels, cpus, memory_bytes, CAST(SUM( \
             (CASE WHEN ended_at < $3 THEN ended_at ELSE $3 END - CASE WHEN started_at > $2 THEN started_at ELSE $2 END) / 1000 \
             ) AS BIGINT) AS milliseconds FROM ( \
             SELECT sandbox, labels, cpus, memory_bytes, started_at, ended_at FROM runs WHERE team = $1 AND ended_at > $2 \
             UNION ALL SELECT id, labels, cpus, memory_bytes, running_since, (SELECT now FROM clock) FROM sandboxes WHERE team = $1 \
             ) AS spans WHERE started_at < $3 AND ended_at > $2 AND started_at < ended_at GROUP BY 1, 2, 3, 4",
        );
        let mut rows = sum.bind(team).bind(from).bind(to).bind(i64::from(by_sandbox)).fetch(&self.pool);
        while let Some(row) = rows.try_next().await.map_err(database)? {
            take(row);
        }
        Ok(())
    }

    pub async fn forget_history_before(&self, events: i64, runs: i64) -> Result<()> {
        self.run(query("DELETE FROM events WHERE created_at < $1").bind(events)).await?;
        self.run(query("DELETE FROM runs WHERE ended_at < $1").bind(runs)).await.map(drop)
    }
}
