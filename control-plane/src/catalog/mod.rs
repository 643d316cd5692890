//! All the SQL. Every statement runs on PostgreSQL as well as SQLite.

mod agent_memory;
mod agent_triggers;
mod agent_turns;
mod agents;
mod audit;
mod builds;
mod cached_steps;
mod calls;
mod copy;
mod decisions;
mod dialect;
mod documents;
mod drafts;
mod grants;
mod held;
mod history;
mod holders;
mod keys;
mod nodes;
mod placements;
mod policies;
mod recordings;
mod replicas;
mod sandboxes;
mod secrets;
mod snapshots;
mod steps;
mod stored;
mod tasks;
mod teams;
mod templates;
#[cfg(test)]
mod tests;
mod tools;
mod uploads;
mod volumes;

pub use agent_memory::MemoryRow;
pub use agent_triggers::TriggerRow;
pub use agent_turns::{JournalRow, TurnRow};
pub use agents::{AgentRow, Deployment, Ready, Rest, VersionRow};
pub use audit::{ChainRow, Copying, Indexed};
pub use cached_steps::CachedStep;
pub use decisions::{DecisionRow, Filter, Latest};
pub use dialect::Database;
pub use drafts::DraftRow;
pub use grants::{CascadeRow, ChangeRow, Standing};
pub use held::HeldRow;
pub use history::EventRow;
pub use holders::{AccountRow, Amounts};
pub use keys::KeyRow;
pub use nodes::NodeRow;
pub use placements::Placed;
pub use policies::PolicyRow;
pub use recordings::RecordingRow;
pub use sandboxes::{Lineage, NewSandbox, SandboxRow};
pub use secrets::SecretRow;
pub use snapshots::{NewSnapshot, Origin, SnapshotRow};
pub use steps::StepRow;
pub use tasks::{RolloutRow, TaskRow};
pub use teams::TeamRow;
pub use templates::{NameRow, PoolRow, TemplateRow};
pub use tools::ToolServerRow;
pub use uploads::UploadRow;
pub use volumes::{Slot, VolumeRow};

use crate::Result;
use coppice_proto::{Code, Fault};
use sqlx::{
    Any, AnyPool, FromRow,
    any::{AnyArguments, AnyRow},
    query,
    query::QueryAs,
    query_scalar,
};

/// How many rows one transaction of upkeep changes, so that calls are not kept waiting.
const BATCH: usize = 500;

/// A page of rows in order of creation.
pub struct Page {
    /// The time and id of the last row of the page before.
    pub after: (i64, String),
    pub limit: i64,
}

pub struct Catalog {
    pool: AnyPool,
    /// For writes that a power cut may take back, as it does the VMs that they are about, and that make no event. The next write through
    /// `pool` makes them durable. With PostgreSQL it is `pool`.
    unsynced: AnyPool,
    is_postgres: bool,
    /// This process's id, with which it marks the rows that it is at work on.
    pub replica: String,
    bursts: tokio::sync::Mutex<()>,
}

type Statement = sqlx::query::Query<'static, Any, AnyArguments>;

fn database(error: sqlx::Error) -> Fault {
    if error.as_database_error().is_some_and(|error| error.is_check_violation()) {
        return Code::QuotaExceeded.because("the team is at its quota");
    }
    tracing::error!("the database: {error}");
    Code::Unavailable.because(format!("the database failed: {error}"))
}

/// For a write that can clash with another row's name.
fn naming<'a>(kind: &'a str, name: Option<&'a str>) -> impl Fn(sqlx::Error) -> Fault + 'a {
    move |error| match name {
        Some(name) if error.as_database_error().is_some_and(|error| error.is_unique_violation()) => {
            Code::NameTaken.because(format!("there is already a {kind} called {name}"))
        }
        _ => database(error),
    }
}

impl Catalog {
    /// Returns how many rows it changed.
    async fn run(&self, statement: Statement) -> Result<u64> {
        Ok(statement.execute(&self.pool).await.map_err(database)?.rows_affected())
    }

    /// In one transaction. Returns false, with nothing done, unless the first changes a row.
    async fn run_if(&self, first: Statement, rest: Vec<Statement>) -> Result<bool> {
        let mut transaction = self.pool.begin().await.map_err(database)?;
        if first.execute(&mut *transaction).await.map_err(database)?.rows_affected() == 0 {
            return Ok(false);
        }
        for statement in rest {
            statement.execute(&mut *transaction).await.map_err(database)?;
        }
        transaction.commit().await.map_err(database).map(|()| true)
    }

    /// Its parameters are the team, the time and id that the page comes after, and the limit.
    async fn page_of<T>(
        &self,
        list: QueryAs<'static, Any, T, AnyArguments>,
        team: &str,
        page: &Page,
    ) -> Result<Vec<T>>
    where
        T: for<'row> FromRow<'row, AnyRow> + Send + Unpin,
    {
        let list = list.bind(team).bind(page.after.0).bind(&page.after.1).bind(page.limit);
        list.fetch_all(&self.pool).await.map_err(database)
    }

    pub async fn setting(&self, name: &str) -> Result<Option<String>> {
        let find = query_scalar("SELECT value FROM settings WHERE name = $1").bind(name);
        find.fetch_optional(&self.pool).await.map_err(database)
    }

    /// Returns the value that was given first.
    pub async fn put_setting_once(&self, name: &str, value: &str) -> Result<String> {
        let put = query("INSERT INTO settings (name, value) VALUES ($1, $2) ON CONFLICT (name) DO NOTHING");
        self.run(put.bind(name).bind(value)).await?;
        Ok(self.setting(name).await?.unwrap_or_default())
    }

    pub async fn put_setting(&self, name: &str, value: &str) -> Result<()> {
        let put = query(
            "INSERT INTO settings (name, value) VALUES ($1, $2) ON CONFLICT (name) DO UPDATE SET value = $2",
        );
        self.run(put.bind(name).bind(value)).await.map(drop)
    }
}
