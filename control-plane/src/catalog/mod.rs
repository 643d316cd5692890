//! All the SQL. Every statement runs on PostgreSQL as well as SQLite.

mod builds;
mod calls;
mod decisions;
mod drafts;
mod sandboxes;
mod secrets;
mod snapshots;
mod steps;
mod stored;
mod templates;
mod volumes;

pub use decisions::DecisionRow;
pub use drafts::DraftRow;
pub use sandboxes::{Lineage, NewSandbox, SandboxRow};
pub use secrets::SecretRow;
pub use snapshots::{NewSnapshot, Origin, SnapshotRow};
pub use steps::StepRow;
pub use templates::{NameRow, PoolRow, TemplateRow};
pub use volumes::{Slot, VolumeRow};

use crate::{Result, now};
use coppice_proto::{Code, Fault, Id};
use sqlx::{AnyPool, any::AnyPoolOptions, query, query_scalar};
use std::path::Path;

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
    /// SQLite has one writer, and a burst of creates waiting for that must not take every connection.
    bursts: tokio::sync::Mutex<()>,
}

fn database(error: sqlx::Error) -> Fault {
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
    pub async fn open_sqlite(path: &Path) -> Result<Catalog> {
        sqlx::any::install_default_drivers();
        let path = path.to_string_lossy();
        let url = format!(
            "sqlite:{}?mode=rwc",
            percent_encoding::utf8_percent_encode(&path, percent_encoding::NON_ALPHANUMERIC)
        );
        let options = AnyPoolOptions::new().max_connections(4).test_before_acquire(false).after_connect(
            |connection, _| {
                // An answered snapshot must survive a power cut, so every commit is synced.
                let pragmas =
                    "PRAGMA busy_timeout = 30000; PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL";
                Box::pin(async move { sqlx::Executor::execute(connection, pragmas).await.map(drop) })
            },
        );
        let pool = options.connect(&url).await.map_err(database)?;
        sqlx::migrate!()
            .run(&pool)
            .await
            .map_err(|error| Code::Internal.because(format!("cannot migrate {path}: {error}")))?;
        Ok(Catalog { pool, bursts: Default::default() })
    }

    /// Makes the team and the key, unless they exist.
    pub async fn ensure_key(&self, team: &str, sha256: &str) -> Result<()> {
        query("INSERT INTO teams (id, name) VALUES ($1, $2) ON CONFLICT DO NOTHING")
            .bind(&*Id::random("team"))
            .bind(team)
            .execute(&self.pool)
            .await
            .map_err(database)?;
        query("INSERT INTO api_keys (sha256, team, created_at) SELECT $1, id, $2 FROM teams WHERE name = $3 ON CONFLICT DO NOTHING")
            .bind(sha256)
            .bind(now())
            .bind(team)
            .execute(&self.pool)
            .await
            .map_err(database)
            .map(drop)
    }

    pub async fn e2b_grant(&self, team: &str) -> Result<Option<String>> {
        let find = query_scalar("SELECT e2b_grant FROM teams WHERE id = $1").bind(team);
        find.fetch_one(&self.pool).await.map_err(database)
    }

    pub async fn set_e2b_grant(&self, team: &str, json: Option<&str>) -> Result<()> {
        let set = query("UPDATE teams SET e2b_grant = $2 WHERE id = $1").bind(team).bind(json);
        set.execute(&self.pool).await.map_err(database).map(drop)
    }

    pub async fn team_of_key(&self, sha256: &str) -> Result<Option<String>> {
        query_scalar("SELECT team FROM api_keys WHERE sha256 = $1")
            .bind(sha256)
            .fetch_optional(&self.pool)
            .await
            .map_err(database)
    }
}
