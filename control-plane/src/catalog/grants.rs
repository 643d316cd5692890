//! Changes to the grant and standing of a sandbox or key. Each names the revision that it was decided on.

use super::{Amounts, Catalog, Statement, database, holders};
use crate::{Result, is_key, now};
use sqlx::{FromRow, query, query_as};

const KEPT_CHANGES: i64 = 100;

/// Both are separated by spaces.
#[derive(Clone, PartialEq)]
pub struct Standing {
    pub history: String,
    pub awaited: String,
}

#[derive(FromRow)]
pub struct ChangeRow {
    pub holder: String,
    /// The one that it makes.
    pub revision: i64,
    pub created_at: i64,
    pub made_by: String,
    pub widens: i64,
    pub before_json: String,
    pub after_json: String,
}

/// All that descends from the holder is to be cut down to the grant.
#[derive(Clone, FromRow)]
pub struct CascadeRow {
    pub holder: String,
    pub revision: i64,
    pub grant_json: String,
}

macro_rules! amend {
    ($holder:expr, $of_key:literal, $of_sandbox:literal) => {{
        let sql = if is_key($holder) {
            concat!(
                "UPDATE api_keys SET grant_revision = $2, ",
                $of_key,
                " WHERE id = $1 AND grant_revision = $2 - 1"
            )
        } else {
            concat!(
                "UPDATE sandboxes SET grant_revision = $2, ",
                $of_sandbox,
                " WHERE id = $1 AND grant_revision = $2 - 1"
            )
        };
        query(sql).bind($holder)
    }};
}

impl Catalog {
    /// Returns false unless `revision` is the next.
    pub async fn set_standing(&self, holder: &str, revision: i64, standing: &Standing) -> Result<bool> {
        let set = amend!(holder, "history = $3, awaited = $4", "history = $3, awaited = $4");
        Ok(self.run(set.bind(revision).bind(&standing.history).bind(&standing.awaited)).await? == 1)
    }

    /// The same. The limits are its budget's.
    pub async fn set_grant(
        &self,
        change: &ChangeRow,
        limits: Amounts<Option<u64>>,
        cascade: Option<&CascadeRow>,
    ) -> Result<bool> {
        let holder = &*change.holder;
        let set =
            amend!(holder, "ceiling = $3", "grant_json = $3").bind(change.revision).bind(&change.after_json);
        let keep = query("INSERT INTO grant_changes VALUES ($1, $2, $3, $4, $5, $6, $7)")
            .bind(holder)
            .bind(change.revision);
        let keep = keep.bind(change.created_at).bind(&change.made_by).bind(change.widens);
        let forget = query(
            "DELETE FROM grant_changes WHERE holder = $1 AND revision <= \
             (SELECT revision FROM grant_changes WHERE holder = $1 ORDER BY revision DESC LIMIT 1 OFFSET $2)",
        );
        let statements = [
            keep.bind(&change.before_json).bind(&change.after_json),
            forget.bind(holder).bind(KEPT_CHANGES),
            holders::put(holder, None, limits),
        ];
        self.run_if(set, statements.into_iter().chain(cascade.map(|it| self.insert_cascade(it))).collect())
            .await
    }

    /// Oldest first.
    pub async fn grant_changes(&self, holder: &str) -> Result<Vec<ChangeRow>> {
        let list = query_as("SELECT * FROM grant_changes WHERE holder = $1 ORDER BY revision");
        list.bind(holder).fetch_all(&self.pool).await.map_err(database)
    }

    pub(super) fn insert_cascade(&self, cascade: &CascadeRow) -> Statement {
        let insert = query("INSERT INTO cascades VALUES ($1, $2, $3, $4, $5)")
            .bind(&cascade.holder)
            .bind(cascade.revision);
        insert.bind(&cascade.grant_json).bind(&self.replica).bind(now())
    }

    /// Those of dead replicas, and those that were begun before `stale`.
    pub async fn stalled_cascades(&self, stale: i64) -> Result<Vec<CascadeRow>> {
        let list = query_as(
            "SELECT * FROM cascades WHERE created_at < $1 OR replica NOT IN (SELECT id FROM replicas)",
        );
        list.bind(stale).fetch_all(&self.pool).await.map_err(database)
    }

    pub async fn end_cascade(&self, cascade: &CascadeRow) -> Result<()> {
        let end = query("DELETE FROM cascades WHERE holder = $1 AND revision = $2");
        self.run(end.bind(&cascade.holder).bind(cascade.revision)).await.map(drop)
    }
}
