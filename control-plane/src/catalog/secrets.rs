//! Rows of secrets. Their values arrive here already sealed.

use super::{Catalog, database};
use crate::Result;
use sqlx::{FromRow, query, query_as};

#[derive(FromRow)]
pub struct SecretRow {
    pub team: String,
    pub name: String,
    /// Separated by spaces.
    pub hosts: String,
    pub scheme: String,
    pub sealed: String,
    pub updated_at: i64,
}

impl Catalog {
    pub async fn put_secret(&self, secret: &SecretRow) -> Result<()> {
        query(
            "INSERT INTO secrets (team, name, hosts, scheme, sealed, updated_at) VALUES ($1, $2, $3, $4, $5, $6) \
             ON CONFLICT (team, name) DO UPDATE SET hosts = $3, scheme = $4, sealed = $5, updated_at = $6",
        )
        .bind(&secret.team)
        .bind(&secret.name)
        .bind(&secret.hosts)
        .bind(&secret.scheme)
        .bind(&secret.sealed)
        .bind(secret.updated_at)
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
