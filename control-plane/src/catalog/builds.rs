//! Rows of builds. The replica that runs one has its present state, and writes that here now and then.

use super::{Catalog, Page, database};
use crate::Result;
use sqlx::{query, query_as, query_scalar};

impl Catalog {
    /// `summary` is the build as the API shows it.
    pub async fn put_build(
        &self,
        (id, team, created_at): (&str, &str, i64),
        (summary, is_running): (&str, bool),
        (log, log_offset): (&str, u64),
    ) -> Result<()> {
        let put = query(
            "INSERT INTO builds (id, team, created_at, summary, log, log_offset, replica) VALUES ($1, $2, $3, $4, $5, $6, $7) \
             ON CONFLICT (id) DO UPDATE SET summary = $4, log = $5, log_offset = $6, replica = $7 \
             WHERE builds.replica IS NOT NULL OR $7 IS NULL",
        );
        let put = put.bind(id).bind(team).bind(created_at).bind(summary).bind(log).bind(log_offset as i64);
        self.run(put.bind(is_running.then_some(self.replica.clone()))).await.map(drop)
    }

    /// Its summary, and whether a replica is running it.
    pub async fn find_build(&self, team: &str, id: &str) -> Result<Option<(String, bool)>> {
        let find = query_as("SELECT summary, replica FROM builds WHERE team = $1 AND id = $2");
        let row: Option<(String, Option<String>)> =
            find.bind(team).bind(id).fetch_optional(&self.pool).await.map_err(database)?;
        Ok(row.map(|(summary, replica)| (summary, replica.is_some())))
    }

    /// The summaries of those that other replicas are running, oldest first.
    pub async fn builds_elsewhere(&self, team: &str) -> Result<Vec<String>> {
        let list = query_scalar(
            "SELECT summary FROM builds WHERE team = $1 AND replica IS NOT NULL AND replica <> $2 ORDER BY created_at",
        );
        list.bind(team).bind(&self.replica).fetch_all(&self.pool).await.map_err(database)
    }

    pub async fn oldest_running_build(&self) -> Result<Option<i64>> {
        let find = query_scalar("SELECT created_at FROM builds WHERE replica IS NOT NULL ORDER BY 1 LIMIT 1");
        find.fetch_optional(&self.pool).await.map_err(database)
    }

    pub async fn ask_to_cancel(&self, id: &str) -> Result<()> {
        self.run(query("UPDATE builds SET cancelled = 1 WHERE id = $1").bind(id)).await.map(drop)
    }

    /// This replica's.
    pub async fn builds_to_cancel(&self) -> Result<Vec<String>> {
        let list = query_scalar(
            "SELECT id FROM builds WHERE replica IS NOT NULL AND replica = $1 AND cancelled = 1",
        );
        list.bind(&self.replica).fetch_all(&self.pool).await.map_err(database)
    }

    pub async fn end_orphaned_builds(&self) -> Result<()> {
        let end = query(
            "UPDATE builds SET replica = NULL WHERE replica IS NOT NULL AND replica NOT IN (SELECT id FROM replicas)",
        );
        self.run(end).await.map(drop)
    }

    /// The end of it, and the offset where that starts.
    pub async fn log_of_build(&self, id: &str) -> Result<(String, i64)> {
        query_as("SELECT log, log_offset FROM builds WHERE id = $1")
            .bind(id)
            .fetch_one(&self.pool)
            .await
            .map_err(database)
    }

    /// The time, id and summary of each.
    pub async fn list_builds(&self, team: &str, page: &Page) -> Result<Vec<(i64, String, String)>> {
        let list = query_as(
            "SELECT created_at, id, summary FROM builds WHERE team = $1 AND (created_at, id) > ($2, $3) ORDER BY created_at, id LIMIT $4",
        );
        self.page_of(list, team, page).await
    }

    pub async fn forget_builds_before(&self, time: i64) -> Result<()> {
        query("DELETE FROM builds WHERE created_at < $1")
            .bind(time)
            .execute(&self.pool)
            .await
            .map_err(database)
            .map(drop)
    }
}
