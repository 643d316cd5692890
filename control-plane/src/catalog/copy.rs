//! Copying a whole catalog, as of one instant, from either database to either.

use super::{Catalog, database};
use crate::Result;
use coppice_proto::Code;
use futures_util::TryStreamExt;
use sqlx::{
    AnyConnection, AssertSqlSafe, Column, Executor, Row,
    any::{AnyRow, AnyTypeInfoKind},
    query, query_scalar,
};

/// Each comes after those that it refers to.
pub(super) const COPIED: [&str; 40] = [
    "teams",
    "api_keys",
    "sandboxes",
    "public_ports",
    "snapshots",
    "volumes",
    "mounts",
    "steps",
    "templates",
    "template_names",
    "builds",
    "drafts",
    "pools",
    "secrets",
    "authorities",
    "holders",
    "cascades",
    "grant_changes",
    "policies",
    "documents",
    "held",
    "tool_servers",
    "audit",
    "chains",
    "decisions",
    "grant_records",
    "events",
    "runs",
    "tasks",
    "task_waits",
    "rollouts",
    "cached_steps",
    "recordings",
    "recorded_steps",
    "agents",
    "agent_versions",
    "agent_triggers",
    "agent_turns",
    "agent_steps",
    "agent_memory",
];
/// With fewer parameters than either database allows.
const ROWS_AT_ONCE: usize = 200;

async fn insert(connection: &mut AnyConnection, table: &str, rows: &[AnyRow]) -> sqlx::Result<()> {
    let Some(columns) = rows.first().map(Row::columns) else { return Ok(()) };
    let (mut tuples, mut values) = (Vec::new(), Vec::new());
    for row in rows {
        let mut tuple = Vec::new();
        for index in 0..columns.len() {
            let value = row.try_get_raw(index)?;
            tuple.push(match sqlx::ValueRef::type_info(&value).kind() {
                _ if sqlx::ValueRef::is_null(&value) => "NULL".into(),
                AnyTypeInfoKind::Text => {
                    values.push(row.try_get::<String, _>(index)?);
                    format!("${}", values.len())
                }
                _ => row.try_get::<i64, _>(index)?.to_string(),
            });
        }
        tuples.push(format!("({})", tuple.join(", ")));
    }
    let names: Vec<_> = columns.iter().map(Column::name).collect();
    let sql = format!("INSERT INTO {table} ({}) VALUES {}", names.join(", "), tuples.join(", "));
    let statement = values.into_iter().fold(query(AssertSqlSafe(sql)), |it, value| it.bind(value));
    statement.persistent(false).execute(connection).await.map(drop)
}

impl Catalog {
    pub async fn check_empty(&self) -> Result<()> {
        let used = query_scalar("SELECT (SELECT COUNT(*) FROM teams) + (SELECT COUNT(*) FROM authorities)");
        match used.fetch_one(&self.pool).await.map_err(database)? {
            0i64 => Ok(()),
            _ => Err(Code::InvalidArgument
                .because("the database to copy to has been used already; give an empty one")),
        }
    }

    /// The copy has no nodes, so what was running is lost there, and what was not yet durable is gone.
    pub async fn copy_to(&self, target: &Catalog) -> Result<()> {
        target.check_empty().await?;
        self.copy_rows(target).await.map_err(database)
    }

    async fn copy_rows(&self, target: &Catalog) -> sqlx::Result<()> {
        let (mut from, mut to) = (self.pool.begin().await?, target.pool.begin().await?);
        if self.is_postgres {
            from.execute("SET TRANSACTION ISOLATION LEVEL REPEATABLE READ").await?;
        }
        for (transaction, catalog) in [(&mut from, self), (&mut to, target)] {
            if catalog.is_postgres {
                transaction.execute("SET LOCAL idle_in_transaction_session_timeout = 0").await?;
            }
        }
        // The teams' rows count their sandboxes already, and may be over their quotas.
        let mut trigger = String::from("ALTER TABLE sandboxes ENABLE TRIGGER quota_at_create");
        if target.is_postgres {
            to.execute("ALTER TABLE sandboxes DISABLE TRIGGER quota_at_create").await?;
        } else {
            trigger = query_scalar("SELECT sql FROM sqlite_schema WHERE name = 'quota_at_create'")
                .fetch_one(&mut *to)
                .await?;
            to.execute("DROP TRIGGER quota_at_create").await?;
        }
        for table in COPIED {
            let mut rows = query(AssertSqlSafe(format!("SELECT * FROM {table}")))
                .fetch(&mut *from)
                .try_chunks(ROWS_AT_ONCE);
            while let Some(rows) = rows.try_next().await.map_err(|error| error.1)? {
                insert(&mut to, table, &rows).await?;
            }
        }
        to.execute(AssertSqlSafe(trigger)).await?;
        let nodes: Vec<String> =
            query_scalar("SELECT DISTINCT node FROM sandboxes").fetch_all(&mut *to).await?;
        for node in nodes {
            super::placements::lose(&node, [0; 3], "it was running when the catalog was copied")
                .execute(&mut *to)
                .await?;
        }
        // The original may have run them since.
        to.execute("UPDATE held SET state = 'unknown' WHERE state IN ('released', 'running')").await?;
        to.execute("UPDATE tasks SET deadline = 0 WHERE ended_at IS NULL").await?;
        to.execute("UPDATE agent_steps SET reply = NULL WHERE reply IS NOT NULL").await?;
        to.execute("UPDATE agent_turns SET state = 'cancelled', ended_at = (SELECT now FROM clock), expires_at = (SELECT now FROM clock) + 86400000000 \
             WHERE ended_at IS NULL").await?;
        to.execute("UPDATE agents SET state = 'waiting', waiting_for = NULL, subject = NULL, question = NULL, replica = NULL WHERE state <> 'stopped'").await?;
        to.execute("UPDATE sandboxes SET fenced_at = 0 WHERE fenced_at > 0").await?;
        to.commit().await
    }
}
