//! Rows of builds. One that is running has its present state in the service.

use super::{Catalog, Page, database};
use crate::Result;
use sqlx::{query, query_as, query_scalar};

impl Catalog {
    /// `summary` is the build as the API shows it.
    pub async fn put_build(
        &self,
        (id, team, created_at): (&str, &str, i64),
        summary: &str,
        (log, log_offset): (&str, u64),
    ) -> Result<()> {
        let put = query(
            "INSERT INTO builds (id, team, created_at, summary, log, log_offset) VALUES ($1, $2, $3, $4, $5, $6) \
             ON CONFLICT (id) DO UPDATE SET summary = $4, log = $5, log_offset = $6",
        );
        let put = put.bind(id).bind(team).bind(created_at).bind(summary).bind(log).bind(log_offset as i64);
        put.execute(&self.pool).await.map_err(database).map(drop)
    }

    pub async fn find_build(&self, team: &str, id: &str) -> Result<Option<String>> {
        let find = query_scalar("SELECT summary FROM builds WHERE team = $1 AND id = $2");
        find.bind(team).bind(id).fetch_optional(&self.pool).await.map_err(database)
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
        list.bind(team)
            .bind(page.after.0)
            .bind(&page.after.1)
            .bind(page.limit)
            .fetch_all(&self.pool)
            .await
            .map_err(database)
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
