//! Rows of the step cache, and where each sandbox stands in it.

use super::{Catalog, database};
use crate::{Result, now};
use sqlx::{FromRow, query, query_as};

#[derive(Default, FromRow)]
pub struct CachedStep {
    pub result: Option<String>,
    pub snapshot: Option<String>,
    pub history: String,
}

impl Catalog {
    /// One whose snapshot has been removed is not found.
    pub async fn cached_step(&self, team: &str, digest: &str) -> Result<Option<CachedStep>> {
        let find = query_as(
            "SELECT * FROM cached_steps WHERE team = $1 AND digest = $2 AND expires_at > $3 AND (snapshot IS NULL OR \
             EXISTS (SELECT 1 FROM snapshots WHERE id = cached_steps.snapshot AND state IN ('captured', 'durable')))",
        );
        find.bind(team).bind(digest).bind(now()).fetch_optional(&self.pool).await.map_err(database)
    }

    pub async fn cache_step(
        &self,
        team: &str,
        digest: &str,
        step: &CachedStep,
        expires_at: i64,
    ) -> Result<()> {
        let put = query(
            "INSERT INTO cached_steps (team, digest, result, snapshot, history, expires_at) VALUES ($1, $2, $3, $4, $5, $6) \
             ON CONFLICT (team, digest) DO UPDATE SET result = $3, snapshot = $4, history = $5, expires_at = $6",
        );
        let put = put.bind(team).bind(digest).bind(&step.result).bind(&step.snapshot).bind(&step.history);
        self.run(put.bind(expires_at)).await.map(drop)
    }

    pub async fn forget_cached_steps(&self) -> Result<()> {
        self.run(query("DELETE FROM cached_steps WHERE expires_at < $1").bind(now())).await.map(drop)
    }

    /// Returns false if the sandbox's state is no longer `from`. With `is_due`, `to` is a snapshot that it is to be moved to.
    pub async fn advance_step(&self, sandbox: &str, from: &str, to: &str, is_due: bool) -> Result<bool> {
        let update = query(
            "UPDATE sandboxes SET step_state = $3, step_due = CASE WHEN $4 = 1 THEN $3 ELSE step_due END WHERE id = $1 AND step_state = $2",
        );
        Ok(self.run(update.bind(sandbox).bind(from).bind(to).bind(i64::from(is_due))).await? == 1)
    }

    pub async fn leave_steps(&self, sandbox: &str) -> Result<()> {
        let update = query("UPDATE sandboxes SET step_state = NULL WHERE id = $1 AND step_state IS NOT NULL");
        self.run(update.bind(sandbox)).await.map(drop)
    }

    pub async fn reached_step(&self, sandbox: &str, snapshot: &str) -> Result<()> {
        let update = query("UPDATE sandboxes SET step_due = NULL WHERE id = $1 AND step_due = $2");
        self.run(update.bind(sandbox).bind(snapshot)).await.map(drop)
    }

    pub async fn restart_steps(&self, sandbox: &str, state: &str) -> Result<()> {
        let update = query("UPDATE sandboxes SET step_state = $2, step_due = NULL WHERE id = $1");
        self.run(update.bind(sandbox).bind(state)).await.map(drop)
    }
}
