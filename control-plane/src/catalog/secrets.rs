//! Rows of secrets, and of the certificate authorities. What they hide arrives here already sealed.

use super::{Catalog, database};
use crate::{Result, now};
use sqlx::{FromRow, query, query_as};

#[derive(Clone, Default, FromRow, serde::Serialize, serde::Deserialize)]
pub struct SecretRow {
    pub team: String,
    pub name: String,
    pub version: i64,
    /// These two are separated by spaces.
    pub hosts: String,
    pub env: String,
    pub scheme: String,
    pub allow_plaintext: i64,
    pub sealed: String,
    pub problem: Option<String>,
    pub labels: String,
    pub created_at: i64,
    pub updated_at: i64,
}

impl Catalog {
    /// Gives it the next version, and returns what was stored.
    pub async fn put_secret(&self, secret: &SecretRow) -> Result<SecretRow> {
        let put = query_as(
            "INSERT INTO secrets (team, name, hosts, env, scheme, allow_plaintext, sealed, updated_at, created_at, labels, version) \
             VALUES ($1, $2, $3, $4, $5, $6, $7, $8, $8, $9, 1) ON CONFLICT (team, name) DO UPDATE SET hosts = $3, env = $4, \
             scheme = $5, allow_plaintext = $6, sealed = $7, updated_at = $8, version = secrets.version + 1, \
             labels = $9, problem = NULL RETURNING *",
        );
        let put = put
            .bind(&secret.team)
            .bind(&secret.name)
            .bind(&secret.hosts)
            .bind(&secret.env)
            .bind(&secret.scheme);
        let put = put.bind(secret.allow_plaintext).bind(&secret.sealed).bind(now()).bind(&secret.labels);
        Ok(put.fetch_all(&self.pool).await.map_err(database)?.pop().unwrap_or_default())
    }

    /// Stores what came of a refresh, unless the secret has been set since `old` was read.
    pub async fn refresh_secret(&self, old: &SecretRow, sealed: &str, problem: Option<&str>) -> Result<()> {
        let update = query(
            "UPDATE secrets SET sealed = $4, problem = $5 WHERE team = $1 AND name = $2 AND sealed = $3",
        );
        let update = update.bind(&old.team).bind(&old.name).bind(&old.sealed).bind(sealed).bind(problem);
        update.execute(&self.pool).await.map_err(database).map(drop)
    }

    /// The sealed authority, and when it was made.
    pub async fn authority(&self, name: &str) -> Result<Option<(String, i64)>> {
        let find = query_as("SELECT sealed, created_at FROM authorities WHERE name = $1").bind(name);
        find.fetch_optional(&self.pool).await.map_err(database)
    }

    /// Does nothing unless the authority is still `old`, which is empty for the first.
    pub async fn replace_authority(&self, name: &str, old: &str, sealed: &str) -> Result<()> {
        let put = query(
            "INSERT INTO authorities (name, sealed, created_at) VALUES ($1, $2, $3) \
             ON CONFLICT (name) DO UPDATE SET sealed = $2, created_at = $3 WHERE authorities.sealed = $4",
        );
        put.bind(name)
            .bind(sealed)
            .bind(now())
            .bind(old)
            .execute(&self.pool)
            .await
            .map_err(database)
            .map(drop)
    }

    pub async fn find_secret(&self, team: &str, name: &str) -> Result<Option<SecretRow>> {
        let find = query_as("SELECT * FROM secrets WHERE team = $1 AND name = $2").bind(team).bind(name);
        find.fetch_optional(&self.pool).await.map_err(database)
    }

    pub async fn list_secrets(&self, team: &str, after: &str, limit: i64) -> Result<Vec<SecretRow>> {
        let list = query_as("SELECT * FROM secrets WHERE team = $1 AND name > $2 ORDER BY name LIMIT $3");
        list.bind(team).bind(after).bind(limit).fetch_all(&self.pool).await.map_err(database)
    }

    pub async fn delete_secret(&self, team: &str, name: &str) -> Result<()> {
        let delete = query("DELETE FROM secrets WHERE team = $1 AND name = $2").bind(team).bind(name);
        delete.execute(&self.pool).await.map_err(database).map(drop)
    }
}
