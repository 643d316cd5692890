//! Rows of cached steps: the disks that builds have made, found by the digest of what made them.

use super::{Catalog, database};
use crate::{Result, now};
use sqlx::{FromRow, query, query_as};

#[derive(FromRow)]
pub struct StepRow {
    pub id: String,
    pub disk_bytes: i64,
    pub used_bytes: i64,
}

impl Catalog {
    /// Comes before the step runs, so that a crash cannot leave a disk that the catalog has never heard of.
    pub async fn request_step(&self, id: &str, team: &str) -> Result<()> {
        let insert = query("INSERT INTO steps (id, team, used_at) VALUES ($1, $2, $3)");
        insert.bind(id).bind(team).bind(now()).execute(&self.pool).await.map_err(database).map(drop)
    }

    /// It takes the digest from any earlier step.
    pub async fn step_made(&self, team: &str, digest: &str, step: &StepRow) -> Result<()> {
        let mut transaction = self.pool.begin().await.map_err(database)?;
        let displace = query("UPDATE steps SET digest = NULL, kept = 0 WHERE team = $1 AND digest = $2");
        displace.bind(team).bind(digest).execute(&mut *transaction).await.map_err(database)?;
        let made = query(
            "UPDATE steps SET state = 'ready', digest = $2, disk_bytes = $3, used_bytes = $4 WHERE id = $1",
        );
        made.bind(&step.id)
            .bind(digest)
            .bind(step.disk_bytes)
            .bind(step.used_bytes)
            .execute(&mut *transaction)
            .await
            .map_err(database)?;
        transaction.commit().await.map_err(database)
    }

    /// Finding a step uses it, which keeps it from collection while the build runs.
    pub async fn use_step(&self, team: &str, digest: &str) -> Result<Option<StepRow>> {
        let used = query_as(
            "UPDATE steps SET used_at = $3 WHERE team = $1 AND digest = $2 RETURNING id, disk_bytes, used_bytes",
        );
        used.bind(team)
            .bind(digest)
            .bind(now())
            .fetch_all(&self.pool)
            .await
            .map_err(database)
            .map(|mut rows| rows.pop())
    }

    /// The same for the disk of a template that a build starts from.
    pub async fn use_disk(&self, id: &str) -> Result<()> {
        query("UPDATE steps SET used_at = $2 WHERE id = $1")
            .bind(id)
            .bind(now())
            .execute(&self.pool)
            .await
            .map_err(database)
            .map(drop)
    }

    /// They outlast their build.
    pub async fn keep_steps(&self, team: &str, digests: &[String]) -> Result<()> {
        let mut transaction = self.pool.begin().await.map_err(database)?;
        for digest in digests {
            let keep = query("UPDATE steps SET kept = 1, used_at = $3 WHERE team = $1 AND digest = $2");
            keep.bind(team).bind(digest).bind(now()).execute(&mut *transaction).await.map_err(database)?;
        }
        transaction.commit().await.map_err(database)
    }

    /// Has the team's steps go at the next collection.
    pub async fn stop_keeping_steps(&self, team: &str) -> Result<()> {
        query("UPDATE steps SET kept = 0 WHERE team = $1")
            .bind(team)
            .execute(&self.pool)
            .await
            .map_err(database)
            .map(drop)
    }

    /// Removes those last used before `idle`, and if they are kept also before `stale`. Templates' disks stay.
    pub async fn remove_unneeded_steps(&self, idle: i64, stale: i64) -> Result<()> {
        let remove = query(
            "UPDATE steps SET state = 'removed', digest = NULL WHERE used_at < $1 AND (kept = 0 OR used_at < $2) \
             AND NOT EXISTS (SELECT 1 FROM templates WHERE disk = steps.id)",
        );
        remove.bind(idle).bind(stale).execute(&self.pool).await.map_err(database).map(drop)
    }
}
