//! Rows of agents' contexts, notes and retrieved content.

use super::{Catalog, Statement, database};
use crate::{Result, now};
use sqlx::{FromRow, query, query_as, query_scalar};

#[derive(Clone, Default, FromRow)]
pub struct MemoryRow {
    pub agent: String,
    pub class: String,
    pub name: String,
    pub version: i64,
    pub created_at: i64,
    pub expires_at: Option<i64>,
    pub size: i64,
    pub digest: String,
    pub source: String,
    pub labels: String,
    /// Empty in a listing.
    pub text: String,
}

/// Drops the oldest of those that expire.
fn trim(agent: &str, class: &str, most: i64) -> Statement {
    let trim = query(
        "DELETE FROM agent_memory WHERE agent = $1 AND class = $2 AND (name, version) IN (SELECT name, version FROM (\
         SELECT name, version, SUM(size) OVER (ORDER BY created_at DESC, name, version) AS total FROM agent_memory \
         WHERE agent = $1 AND class = $2 AND expires_at IS NOT NULL) AS kept WHERE total > $3)",
    );
    trim.bind(agent).bind(class).bind(most)
}

impl Catalog {
    /// Any earlier version of it expires at `old_expires_at`, and its class is cut down to `most` bytes.
    pub async fn put_memory(&self, it: &MemoryRow, old_expires_at: i64, most: i64) -> Result<()> {
        let put = query(
            "INSERT INTO agent_memory VALUES ($1, $2, $3, $4, $5, $6, $7, $8, $9, $10, $11) ON CONFLICT (agent, class, name, version) \
             DO UPDATE SET created_at = $5, expires_at = $6, size = $7, digest = $8, source = $9, labels = $10, text = $11",
        );
        let put = put
            .bind(&it.agent)
            .bind(&it.class)
            .bind(&it.name)
            .bind(it.version)
            .bind(it.created_at)
            .bind(it.expires_at);
        let put = put.bind(it.size).bind(&it.digest).bind(&it.source).bind(&it.labels).bind(&it.text);
        let age = query(
            "UPDATE agent_memory SET expires_at = $5 WHERE agent = $1 AND class = $2 AND name = $3 AND version < $4 AND expires_at IS NULL",
        );
        let age = age.bind(&it.agent).bind(&it.class).bind(&it.name).bind(it.version).bind(old_expires_at);
        self.run_if(put, vec![age, trim(&it.agent, &it.class, most)]).await.map(drop)
    }

    /// The latest `limit` of one name, up to that version.
    pub async fn memories(
        &self,
        agent: &str,
        class: &str,
        name: &str,
        version: i64,
        limit: i64,
    ) -> Result<Vec<MemoryRow>> {
        let list = query_as(
            "SELECT * FROM agent_memory WHERE agent = $1 AND class = $2 AND name = $3 AND version <= $4 AND COALESCE(expires_at, $5) >= $5 \
             ORDER BY version DESC LIMIT $6",
        );
        list.bind(agent)
            .bind(class)
            .bind(name)
            .bind(version)
            .bind(now())
            .bind(limit)
            .fetch_all(&self.pool)
            .await
            .map_err(database)
    }

    /// Newest first.
    pub async fn list_memory(&self, agent: &str, class: &str, limit: i64) -> Result<Vec<MemoryRow>> {
        let list = query_as(
            "SELECT agent, class, name, version, created_at, expires_at, size, digest, source, labels, '' AS text FROM agent_memory \
             WHERE agent = $1 AND class = $2 AND COALESCE(expires_at, $3) >= $3 ORDER BY created_at DESC LIMIT $4",
        );
        list.bind(agent).bind(class).bind(now()).bind(limit).fetch_all(&self.pool).await.map_err(database)
    }

    pub async fn current_notes(&self, agent: &str) -> Result<Vec<MemoryRow>> {
        let list = query_as(
            "SELECT * FROM agent_memory WHERE agent = $1 AND class = 'notes' AND expires_at + 0 IS NULL ORDER BY name",
        );
        list.bind(agent).fetch_all(&self.pool).await.map_err(database)
    }

    /// What its current notes take, but for the one of that name.
    pub async fn size_of_other_notes(&self, agent: &str, name: &str) -> Result<i64> {
        let sum = query_scalar(
            "SELECT CAST(COALESCE(SUM(size), 0) AS BIGINT) FROM agent_memory WHERE agent = $1 AND class = 'notes' AND expires_at + 0 IS NULL AND name <> $2",
        );
        sum.bind(agent).bind(name).fetch_one(&self.pool).await.map_err(database)
    }

    /// All versions of one, or the whole class.
    pub async fn delete_memory(&self, agent: &str, class: &str, name: Option<&str>) -> Result<u64> {
        let delete =
            query("DELETE FROM agent_memory WHERE agent = $1 AND class = $2 AND name = COALESCE($3, name)");
        self.run(delete.bind(agent).bind(class).bind(name)).await
    }

    pub async fn forget_expired_memory(&self) -> Result<()> {
        self.run(query("DELETE FROM agent_memory WHERE expires_at < $1").bind(now())).await?;
        self.run(query("DELETE FROM agent_turns WHERE expires_at < $1").bind(now())).await.map(drop)
    }
}
