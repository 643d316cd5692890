//! Rows of recordings and of their steps.

use super::{Catalog, Page, SandboxRow, database};
use crate::{Result, now};
use sqlx::{FromRow, query, query_as, query_scalar};

#[derive(Clone, FromRow)]
pub struct RecordingRow {
    pub id: String,
    pub created_at: i64,
    pub snapshot: String,
    pub options: String,
    pub grant_json: String,
}

impl Catalog {
    pub async fn insert_recording(&self, of: &SandboxRow, snapshot: &str) -> Result<()> {
        let insert = query(
            "INSERT INTO recordings (id, team, created_at, snapshot, options, grant_json) VALUES ($1, $2, $3, $4, $5, $6)",
        );
        let insert = insert.bind(&of.spec.id).bind(&of.spec.team).bind(now()).bind(snapshot);
        self.run(insert.bind(&of.spec.options).bind(&of.spec.grant_json)).await.map(drop)
    }

    pub async fn recording(&self, team: &str, id: &str) -> Result<Option<RecordingRow>> {
        let find = query_as("SELECT * FROM recordings WHERE id = $2 AND team = $1").bind(team).bind(id);
        find.fetch_optional(&self.pool).await.map_err(database)
    }

    pub async fn list_recordings(&self, team: &str, page: &Page) -> Result<Vec<RecordingRow>> {
        let list = query_as(
            "SELECT * FROM recordings WHERE team = $1 AND (created_at, id) > ($2, $3) ORDER BY created_at, id LIMIT $4",
        );
        self.page_of(list, team, page).await
    }

    /// Does nothing if the recording is closed, has `most` steps, or has one of that name.
    pub async fn record_step(&self, id: &str, name: &str, time: i64, step: &str, most: i64) -> Result<()> {
        let mut transaction = self.pool.begin().await.map_err(database)?;
        let count = query(
            "UPDATE recordings SET steps = steps + 1, \
             grant_json = COALESCE((SELECT grant_json FROM sandboxes WHERE id = $1), grant_json) WHERE id = $1 AND is_open = 1 AND steps < $2",
        );
        let insert = query(
            "INSERT INTO recorded_steps (recording, name, created_at, step) VALUES ($1, $2, $3, $4) ON CONFLICT DO NOTHING",
        );
        for statement in [count.bind(id).bind(most), insert.bind(id).bind(name).bind(time).bind(step)] {
            if statement.execute(&mut *transaction).await.map_err(database)?.rows_affected() == 0 {
                return Ok(());
            }
        }
        transaction.commit().await.map_err(database)
    }

    pub async fn recorded_steps(&self, id: &str) -> Result<Vec<String>> {
        let list =
            query_scalar("SELECT step FROM recorded_steps WHERE recording = $1 ORDER BY created_at, name");
        list.bind(id).fetch_all(&self.pool).await.map_err(database)
    }

    pub async fn close_recording(&self, id: &str) -> Result<()> {
        self.run(query("UPDATE recordings SET is_open = 0 WHERE id = $1").bind(id)).await.map(drop)
    }

    pub async fn delete_recording(&self, id: &str) -> Result<()> {
        self.run(query("DELETE FROM recordings WHERE id = $1").bind(id)).await.map(drop)
    }

    pub async fn forget_recordings_before(&self, time: i64) -> Result<()> {
        self.run(query("DELETE FROM recordings WHERE created_at < $1").bind(time)).await.map(drop)
    }
}
