//! Rows of the versions of teams' policies. None is ever changed.

use super::{Catalog, database};
use crate::Result;
use sqlx::{FromRow, query, query_as, query_scalar};

#[derive(Clone, Default, FromRow)]
pub struct PolicyRow {
    pub team: String,
    pub version: i64,
    pub serial: i64,
    pub created_at: i64,
    pub made_by: String,
    pub widens: i64,
    pub text: String,
}

impl Catalog {
    /// Returns false if another was added meanwhile, by whichever team. Its serial is the next.
    pub async fn insert_policy(&self, row: &PolicyRow) -> Result<bool> {
        let insert = query(
            "INSERT INTO policies VALUES ($1, $2, (SELECT COALESCE(MAX(serial), 0) + 1 FROM policies), $3, $4, $5, $6) \
             ON CONFLICT DO NOTHING",
        );
        let insert = insert.bind(&row.team).bind(row.version).bind(row.created_at).bind(&row.made_by);
        Ok(self.run(insert.bind(row.widens).bind(&row.text)).await? == 1)
    }

    /// 0 for a team that has had none.
    pub async fn policy_version(&self, team: &str) -> Result<i64> {
        let latest = query_scalar("SELECT COALESCE(MAX(version), 0) FROM policies WHERE team = $1");
        latest.bind(team).fetch_one(&self.pool).await.map_err(database)
    }

    pub async fn policy(&self, team: &str, version: i64) -> Result<Option<PolicyRow>> {
        let find = query_as("SELECT * FROM policies WHERE team = $1 AND version = $2");
        find.bind(team).bind(version).fetch_optional(&self.pool).await.map_err(database)
    }

    /// Newest first, and without their texts.
    pub async fn list_policies(&self, team: &str, limit: i64) -> Result<Vec<PolicyRow>> {
        let list = query_as(
            "SELECT team, version, serial, created_at, made_by, widens, '' AS text FROM policies \
             WHERE team = $1 ORDER BY version DESC LIMIT $2",
        );
        list.bind(team).bind(limit).fetch_all(&self.pool).await.map_err(database)
    }

    /// Only each team's latest.
    pub async fn policies_after(&self, serial: i64, limit: i64) -> Result<Vec<PolicyRow>> {
        let list = query_as(
            "SELECT * FROM policies WHERE serial > $1 AND NOT EXISTS (SELECT 1 FROM policies AS later \
             WHERE later.team = policies.team AND later.version > policies.version) ORDER BY serial LIMIT $2",
        );
        list.bind(serial).bind(limit).fetch_all(&self.pool).await.map_err(database)
    }
}
