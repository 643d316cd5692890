//! Rows of snapshots. Users see those that are captured or durable.

use super::{Catalog, Lineage, Page, SandboxRow, database, naming};
use crate::{Result, now};
use coppice_proto::Code;
use sqlx::{AnyConnection, FromRow, query, query_as, query_scalar};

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
    pub disk_only: i64,
    pub kept: i64,
    pub node: String,
    pub platform: String,
    pub turn: Option<i64>,
    pub expires_at: Option<i64>,
}

#[derive(Clone, Copy, Default, PartialEq)]
pub enum Origin {
    #[default]
    Snapshot,
    Fork,
    Pause,
    Turn(i64),
    Step,
    Recording,
}

/// What is chosen when a snapshot is taken.
#[derive(Clone, Copy, Default)]
pub struct NewSnapshot<'a> {
    pub origin: Origin,
    pub name: Option<&'a str>,
    pub disk_only: bool,
    pub expires_at: Option<i64>,
}

/// The statements that find and that remove the snapshots which meet a condition. `$1` is the time.
macro_rules! removal {
    ($condition:literal) => {
        [
            concat!("SELECT id FROM snapshots WHERE ", $condition),
            concat!(
                "UPDATE snapshots SET state = 'removed', name = NULL, env = '{}', expires_at = NULL WHERE id = $2 AND ",
                $condition
            ),
        ]
    };
}

/// Its children pass to its parent.
async fn remove(transaction: &mut AnyConnection, statement: &'static str, id: &str) -> Result<bool> {
    // Snapshots are locked before their team, as everywhere.
    query("UPDATE snapshots SET parent = $1 WHERE parent = $1")
        .bind(id)
        .execute(&mut *transaction)
        .await
        .map_err(database)?;
    if query(statement)
        .bind(now())
        .bind(id)
        .execute(&mut *transaction)
        .await
        .map_err(database)?
        .rows_affected()
        == 0
    {
        return Ok(false);
    }
    let adopt = query(
        "UPDATE snapshots SET parent = (SELECT p.parent FROM snapshots AS p WHERE p.id = $1) WHERE parent = $1",
    );
    adopt.bind(id).execute(transaction).await.map_err(database).map(|_| true)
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
        new: NewSnapshot<'_>,
        platform: &str,
    ) -> Result<()> {
        let origin = match new.origin {
            Origin::Snapshot => "snapshot",
            Origin::Fork => "fork",
            Origin::Pause => "pause",
            Origin::Turn(_) => "turn",
            Origin::Step => "step",
            Origin::Recording => "recording",
        };
        let lineage = &of.spec.lineage;
        query(
            "INSERT INTO snapshots (id, team, name, created_at, family, template, default_user, cpus, memory_bytes, disk_bytes, \
             env, parent, sandbox, origin, volumes, disk_only, kept, expires_at, template_id, workdir, node, platform, replica, history, turn, last_turn) \
             VALUES ($1, $2, $3, $4, $5, $6, $7, $8, $9, $10, $11, $12, $13, $14, $15, $16, $17, $18, $19, $20, $21, $22, $23, $24, $25, $25)",
        )
        .bind(id)
        .bind(&of.spec.team)
        .bind(new.name)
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
        .bind(&lineage.volumes)
        .bind(i64::from(new.disk_only))
        .bind(i64::from(matches!(new.origin, Origin::Snapshot | Origin::Step | Origin::Recording)))
        .bind(new.expires_at)
        .bind(&lineage.template_id)
        .bind(&lineage.workdir)
        .bind(&of.node)
        .bind(platform)
        .bind(&self.replica)
        .bind(&lineage.history).bind(if let Origin::Turn(turn) = new.origin { Some(turn) } else { None })
        .execute(&self.pool)
        .await
        .map_err(naming("snapshot", new.name))
        .map(drop)
    }

    /// `parent` is the node's word, and may be a template's snapshot or one that has been removed. The history is
    /// read again, since the sandbox may have got a label while it waited.
    pub async fn snapshot_captured(&self, id: &str, parent: &str) -> Result<()> {
        let update = query(
            "UPDATE snapshots SET state = 'captured', \
             history = COALESCE((SELECT history FROM sandboxes WHERE id = snapshots.sandbox), history), parent = COALESCE((SELECT CASE WHEN p.state = 'removed' THEN p.parent ELSE p.id END \
             FROM snapshots AS p WHERE p.id = $2), parent) WHERE id = $1 AND state = 'requested'",
        );
        update.bind(id).bind(parent).execute(&self.unsynced).await.map_err(database).map(drop)
    }

    pub async fn snapshot_durable(&self, id: &str, stored_bytes: u64) -> Result<()> {
        let update = query(
            "UPDATE snapshots SET state = 'durable', stored_bytes = $2, history = COALESCE((SELECT history FROM sandboxes \
             WHERE id = snapshots.sandbox AND snapshots.state = 'requested'), history) WHERE id = $1 AND state IN ('requested', 'captured')",
        );
        update.bind(id).bind(stored_bytes as i64).execute(&self.pool).await.map_err(database).map(drop)
    }

    /// Also keeps it when no sandbox is at it. `expires_at` is left as it is if that is `None`.
    pub async fn update_snapshot(
        &self,
        id: &str,
        name: Option<&str>,
        expires_at: Option<Option<i64>>,
    ) -> Result<()> {
        query(
            "UPDATE snapshots SET kept = 1, name = COALESCE($2, name), expires_at = CASE WHEN $3 = 1 THEN $4 ELSE expires_at END \
             WHERE id = $1 AND state <> 'removed'",
        )
        .bind(id)
        .bind(name)
        .bind(i64::from(expires_at.is_some()))
        .bind(expires_at.flatten())
        .execute(&self.pool)
        .await
        .map_err(naming("snapshot", name))
        .map(drop)
    }

    /// Takes the name from any snapshot that has it.
    pub async fn move_snapshot_name(&self, team: &str, id: &str, name: &str) -> Result<()> {
        let mut transaction = self.pool.begin().await.map_err(database)?;
        for statement in [
            "UPDATE snapshots SET name = NULL WHERE team = $1 AND id <> $2 AND name = $3",
            "UPDATE snapshots SET name = $3 WHERE team = $1 AND id = $2 AND state <> 'removed'",
        ] {
            let change = query(statement).bind(team).bind(id).bind(name);
            change.execute(&mut *transaction).await.map_err(naming("snapshot", Some(name)))?;
        }
        transaction.commit().await.map_err(database)
    }

    /// Returns false, and does nothing, if a sandbox is paused as it or has yet to be moved to it.
    pub async fn remove_snapshot(&self, id: &str) -> Result<bool> {
        let [_, statement] = removal!(
            "$1 > 0 AND NOT EXISTS (SELECT 1 FROM sandboxes WHERE head = snapshots.id AND sandboxes.state = 'paused') \
             AND NOT EXISTS (SELECT 1 FROM sandboxes WHERE step_due = snapshots.id)"
        );
        let mut transaction = self.pool.begin().await.map_err(database)?;
        let removed = remove(&mut transaction, statement, id).await?;
        transaction.commit().await.map_err(database).map(|()| removed)
    }

    pub async fn remove_expired_snapshots(&self) -> Result<()> {
        self.remove_all(removal!(
            "expires_at <= $1 AND state <> 'requested' AND NOT EXISTS (SELECT 1 FROM sandboxes WHERE step_due = snapshots.id) \
             AND NOT EXISTS (SELECT 1 FROM sandboxes WHERE head = snapshots.id AND sandboxes.state = 'paused')"
        ))
        .await
    }

    /// Those of forks and pauses that no sandbox is at, and that no restore may yet fall back on.
    pub async fn remove_unneeded_snapshots(&self) -> Result<()> {
        self.remove_all(removal!(
            "state = 'durable' AND kept = 0 AND created_at <= $1 AND NOT EXISTS (SELECT 1 FROM sandboxes WHERE head = snapshots.id) \
             AND (turn IS NULL OR NOT EXISTS (SELECT 1 FROM sandboxes WHERE id = snapshots.sandbox)) \
             AND NOT EXISTS (SELECT 1 FROM snapshots AS child WHERE child.parent = snapshots.id AND child.state = 'captured')"
        ))
        .await
    }

    async fn remove_all(&self, [find, statement]: [&'static str; 2]) -> Result<()> {
        let ids: Vec<String> =
            query_scalar(find).bind(now()).fetch_all(&self.pool).await.map_err(database)?;
        for batch in ids.chunks(if self.is_postgres { 1 } else { super::BATCH }) {
            let mut transaction = self.pool.begin().await.map_err(database)?;
            for id in batch {
                remove(&mut transaction, statement, id).await?;
            }
            transaction.commit().await.map_err(database)?;
        }
        Ok(())
    }

    /// In whatever state.
    pub async fn any_snapshot(&self, id: &str) -> Result<Option<SnapshotRow>> {
        query_as("SELECT * FROM snapshots WHERE id = $1")
            .bind(id)
            .fetch_optional(&self.pool)
            .await
            .map_err(database)
    }

    pub async fn snapshot(&self, id: &str) -> Result<SnapshotRow> {
        self.any_snapshot(id)
            .await?
            .ok_or_else(|| Code::SnapshotNotFound.because(format!("snapshot {id} is gone")))
    }

    pub async fn find_snapshot(&self, team: &str, id_or_name: &str) -> Result<Option<SnapshotRow>> {
        let find = query_as(select_visible!("((id = $2 AND team = $1) OR (team = $1 AND name = $2))"))
            .bind(team)
            .bind(id_or_name);
        find.fetch_optional(&self.pool).await.map_err(database)
    }

    /// Has the snapshot of the turn before this one stand for this one too.
    pub async fn repeat_turn(&self, sandbox: &str, turn: i64) -> Result<()> {
        let update = query(
            "UPDATE snapshots SET last_turn = $2 WHERE sandbox = $1 AND turn IS NOT NULL AND last_turn = $2 - 1",
        );
        self.run(update.bind(sandbox).bind(turn)).await.map(drop)
    }

    pub async fn snapshot_of_turn(&self, sandbox: &str, turn: i64) -> Result<Option<SnapshotRow>> {
        let find = query_as(select_visible!("sandbox = $1 AND turn <= $2 AND last_turn >= $2 LIMIT 1"));
        find.bind(sandbox).bind(turn).fetch_optional(&self.pool).await.map_err(database)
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

    /// Takes over those that a dead replica left before they were durable, and returns their ids.
    pub async fn adopt_snapshots(&self) -> Result<Vec<String>> {
        let adopt = query_scalar(
            "UPDATE snapshots SET replica = $1 WHERE state IN ('requested', 'captured') \
             AND replica NOT IN (SELECT id FROM replicas) RETURNING id",
        );
        adopt.bind(&self.replica).fetch_all(&self.pool).await.map_err(database)
    }

    pub async fn unsettled_snapshots_on(&self, node: &str) -> Result<i64> {
        let count = query_scalar(
            "SELECT COUNT(*) FROM snapshots WHERE state IN ('requested', 'captured') AND node = $1",
        );
        count.bind(node).fetch_one(&self.pool).await.map_err(database)
    }
}
