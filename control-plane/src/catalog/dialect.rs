//! Opening either database, and the little that is spelt differently in each.

use super::{Catalog, database};
use crate::Result;
use coppice_proto::{Code, Id};
use regex_lite::Regex;
use sqlx::{
    AssertSqlSafe, SqlSafeStr,
    any::AnyPoolOptions,
    migrate::{Migration, Migrator},
};
use std::{path::PathBuf, time::Duration};

const DEFAULT_CONNECTIONS: u32 = 16;
/// An answered snapshot must survive a power cut, so a commit is synced.
const FOR_SQLITE: &str = "PRAGMA busy_timeout = 30000; PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL";
const UNSYNCED: &str = "PRAGMA busy_timeout = 30000; PRAGMA synchronous = NORMAL";
/// A plan that was made while a table was small would go on scanning it as it fills. A replica that is cut
/// off must not keep rows locked.
const FOR_POSTGRES: &str =
    "SET enable_seqscan = off; SET jit = off; SET idle_in_transaction_session_timeout = '10s'";

#[derive(Clone)]
pub enum Database {
    File(PathBuf),
    Postgres { url: String, connections: Option<u32> },
}

/// Text sorts by its bytes, as in SQLite, and a trigger's body becomes a function.
fn for_postgres(sql: &str) -> String {
    let trigger = Regex::new(r"(?s)CREATE TRIGGER (\w+) (.*?)\nBEGIN\n(.*?)\nEND;").expect("a pattern");
    let function = "CREATE FUNCTION $1() RETURNS trigger LANGUAGE plpgsql AS $$$$ BEGIN\n$3\nRETURN NULL; END $$$$;\n\
                    CREATE TRIGGER $1 $2 EXECUTE FUNCTION $1();";
    trigger
        .replace_all(sql, function)
        .replace(" TEXT", r#" TEXT COLLATE "C""#)
        .replace("unixepoch('subsec')", "extract(epoch FROM clock_timestamp())")
}

impl Catalog {
    pub async fn open(location: &Database) -> Result<Catalog> {
        sqlx::any::install_default_drivers();
        let (url, connections, patience, setup) = match location {
            Database::File(path) => {
                let path = path.to_string_lossy();
                let path = percent_encoding::utf8_percent_encode(&path, percent_encoding::NON_ALPHANUMERIC);
                (format!("sqlite:{path}?mode=rwc"), 4, 30, FOR_SQLITE)
            }
            Database::Postgres { url, connections } => {
                (url.clone(), connections.unwrap_or(DEFAULT_CONNECTIONS), 5, FOR_POSTGRES)
            }
        };
        let options = |connections, setup: &'static str| {
            AnyPoolOptions::new()
                .max_connections(connections)
                .acquire_timeout(Duration::from_secs(patience))
                .test_before_acquire(false)
                // One that has been idle may be from before the database restarted.
                .before_acquire(|connection, it| {
                    Box::pin(async move {
                        Ok(it.idle_for < Duration::from_secs(1)
                            || sqlx::Connection::ping(connection).await.is_ok())
                    })
                })
                .after_connect(move |connection, _| {
                    Box::pin(async move { sqlx::Executor::execute(connection, setup).await.map(drop) })
                })
        };
        let pool = options(connections, setup).connect(&url).await.map_err(|error| match error {
            sqlx::Error::PoolTimedOut => Code::Unavailable.because("nothing answers at database.url"),
            error => database(error),
        })?;
        let is_postgres = matches!(location, Database::Postgres { .. });
        let reword = |it: &Migration| {
            let sql = if is_postgres { for_postgres(it.sql.as_str()) } else { it.sql.as_str().into() };
            Migration::new(
                it.version,
                it.description.clone(),
                it.migration_type,
                AssertSqlSafe(sql).into_sql_str(),
                false,
            )
        };
        let mut migrator = Migrator::with_migrations(sqlx::migrate!().iter().map(reword).collect());
        // During an upgrade, a replica can start again after a newer one has added to the schema.
        migrator.set_ignore_missing(is_postgres);
        let migrated = migrator.run(&pool).await;
        migrated.map_err(|error| Code::Internal.because(format!("cannot migrate the catalog: {error}")))?;
        let unsynced = match is_postgres {
            true => pool.clone(),
            false => options(1, UNSYNCED).connect(&url).await.map_err(database)?,
        };
        Ok(Catalog {
            pool,
            unsynced,
            is_postgres,
            replica: Id::random("rp").to_string(),
            bursts: Default::default(),
        })
    }

    /// SQLite has one writer, and a burst of creates waiting for that must not take every connection.
    pub(super) async fn burst_turn(&self) -> Option<tokio::sync::MutexGuard<'_, ()>> {
        if self.is_postgres { None } else { Some(self.bursts.lock().await) }
    }
}
