//! Rows of snapshots. Users see those that are captured or durable.

use super::{Catalog, Lineage, Page, SandboxRow, database, naming};
use crate::{Result, now};
use sqlx::{FromRow, query, query_as};

#[derive(Clone, FromRow)]
pub struct SnapshotRow {
    pub id: String,
    pub team: String,
    pub name: Option<String>,
    pub created_at: i64,
    #[sqlx(flatten)]
    pub lineage: Lineage,
    pub parent: Option<String>,
    pub sandbox: String,
    pub origin: String,
    pub state: String,
    pub stored_bytes: i64,
}

macro_rules! select_visible {
    ($rest:literal) => {
        concat!("SELECT * FROM snapshots WHERE state IN ('captured', 'durable') AND ", $rest)
    };
}

impl Catalog {
    /// Comes before the capture, so that a crash cannot leave a snapshot that the catalog has never heard of.
    pub async fn request_snapshot(
        &self,
        id: &str,
        of: &SandboxRow,
        name: Option<&str>,
        origin: &str,
    ) -> Result<()> {
        let lineage = &of.spec.lineage;
        query(
            "INSERT INTO snapshots (id, team, name, created_at, family, template, default_user, cpus, memory_bytes, disk_bytes, \
             env, parent, sandbox, origin) VALUES ($1, $2, $3, $4, $5, $6, $7, $8, $9, $10, $11, $12, $13, $14)",
        )
        .bind(id)
        .bind(&of.spec.team)
        .bind(name)
        .bind(now())
        .bind(&lineage.family)
        .bind(&lineage.template)
        .bind(&lineage.default_user)
        .bind(lineage.cpus)
        .bind(lineage.memory_bytes)
        .bind(lineage.disk_bytes)
        .bind(&lineage.env)
        .bind(&of.snapshot)
        .bind(&of.spec.id)
        .bind(origin)
        .execute(&self.pool)
        .await
        .map_err(naming("snapshot", name))
        .map(drop)
    }

    /// `parent` is the node's word, and may be a template's snapshot or one that has been removed.
    pub async fn snapshot_captured(&self, id: &str, parent: &str) -> Result<()> {
        let update = query(
            "UPDATE snapshots SET state = 'captured', parent = (SELECT CASE WHEN p.state = 'removed' THEN p.parent ELSE p.id END \
             FROM snapshots AS p WHERE p.id = $2) WHERE id = $1 AND state = 'requested'",
        );
        update.bind(id).bind(parent).execute(&self.pool).await.map_err(database).map(drop)
    }

    pub async fn snapshot_durable(&self, id: &str, stored_bytes: u64) -> Result<()> {
        let update = query(
            "UPDATE snapshots SET state = 'durable', stored_bytes = $2 WHERE id = $1 AND state IN ('requested', 'captured')",
        );
        update.bind(id).bind(stored_bytes as i64).execute(&self.pool).await.map_err(database).map(drop)
    }

    pub async fn name_snapshot(&self, id: &str, name: &str) -> Result<()> {
        let update =
            query("UPDATE snapshots SET name = $2 WHERE id = $1 AND state <> 'removed'").bind(id).bind(name);
        update.execute(&self.pool).await.map_err(naming("snapshot", Some(name))).map(drop)
    }

    /// Its children pass to its parent. Returns false, and does nothing, if a paused sandbox needs it.
    pub async fn remove_snapshot(&self, id: &str) -> Result<bool> {
        let mut transaction = self.pool.begin().await.map_err(database)?;
        let remove = query(
            "UPDATE snapshots SET state = 'removed', name = NULL, env = '{}' \
             WHERE id = $1 AND NOT EXISTS (SELECT 1 FROM sandboxes WHERE head = $1 AND sandboxes.state = 'paused')",
        );
        if remove.bind(id).execute(&mut *transaction).await.map_err(database)?.rows_affected() == 0 {
            return Ok(false);
        }
        let adopt = query(
            "UPDATE snapshots SET parent = (SELECT p.parent FROM snapshots AS p WHERE p.id = $1) WHERE parent = $1",
        );
        adopt.bind(id).execute(&mut *transaction).await.map_err(database)?;
        transaction.commit().await.map_err(database).map(|()| true)
    }

    /// In whatever state.
    pub async fn snapshot(&self, id: &str) -> Result<SnapshotRow> {
        query_as("SELECT * FROM snapshots WHERE id = $1")
            .bind(id)
            .fetch_one(&self.pool)
            .await
            .map_err(database)
    }

    pub async fn find_snapshot(&self, team: &str, id_or_name: &str) -> Result<Option<SnapshotRow>> {
        let find = query_as(select_visible!("((id = $2 AND team = $1) OR (team = $1 AND name = $2))"))
            .bind(team)
            .bind(id_or_name);
        find.fetch_optional(&self.pool).await.map_err(database)
    }

    pub async fn list_snapshots(
        &self,
        team: &str,
        sandbox: Option<&str>,
        page: &Page,
    ) -> Result<Vec<SnapshotRow>> {
        let list = query_as(select_visible!(
            "team = $1 AND sandbox = COALESCE($2, sandbox) AND (created_at, id) > ($3, $4) ORDER BY created_at, id LIMIT $5"
        ));
        list.bind(team)
            .bind(sandbox)
            .bind(page.after.0)
            .bind(&page.after.1)
            .bind(page.limit)
            .fetch_all(&self.pool)
            .await
            .map_err(database)
    }

    pub async fn snapshots_of_family(&self, family: &str) -> Result<Vec<SnapshotRow>> {
        query_as(select_visible!("family = $1 ORDER BY created_at, id"))
            .bind(family)
            .fetch_all(&self.pool)
            .await
            .map_err(database)
    }

    pub async fn unsettled_snapshots(&self) -> Result<Vec<SnapshotRow>> {
        let unsettled =
            query_as("SELECT * FROM snapshots WHERE state IN ('requested', 'captured') ORDER BY created_at");
        unsettled.fetch_all(&self.pool).await.map_err(database)
    }
}
