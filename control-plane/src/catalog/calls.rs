//! Rows of calls made with an idempotency key.

use super::{Catalog, database};
use crate::{Result, now};
use sqlx::{query, query_as};

impl Catalog {
    /// Returns whether this is the first call with the key.
    pub async fn claim_call(&self, team: &str, key: &str, request: &str) -> Result<bool> {
        let claim = query(
            "INSERT INTO idempotent_calls (team, call_key, request, created_at, replica) VALUES ($1, $2, $3, $4, $5) ON CONFLICT DO NOTHING",
        );
        Ok(claim
            .bind(team)
            .bind(key)
            .bind(request)
            .bind(now())
            .bind(&self.replica)
            .execute(&self.pool)
            .await
            .map_err(database)?
            .rows_affected()
            == 1)
    }

    /// The first call's request and, once it has one, its response.
    pub async fn find_call(&self, team: &str, key: &str) -> Result<Option<(String, Option<String>)>> {
        let find =
            query_as("SELECT request, response FROM idempotent_calls WHERE team = $1 AND call_key = $2");
        find.bind(team).bind(key).fetch_optional(&self.pool).await.map_err(database)
    }

    /// A call that has no response is forgotten, so that it can be tried again.
    pub async fn finish_call(&self, team: &str, key: &str, response: Option<&str>) -> Result<()> {
        let finish = match response {
            Some(response) => {
                query("UPDATE idempotent_calls SET response = $1 WHERE team = $2 AND call_key = $3")
                    .bind(response)
            }
            None => query("DELETE FROM idempotent_calls WHERE replica = $1 AND team = $2 AND call_key = $3 AND response IS NULL").bind(&self.replica),
        };
        finish.bind(team).bind(key).execute(&self.pool).await.map_err(database).map(drop)
    }

    pub async fn forget_unfinished_calls(&self) -> Result<()> {
        query("DELETE FROM idempotent_calls WHERE response IS NULL AND replica NOT IN (SELECT id FROM replicas)")
            .execute(&self.pool)
            .await
            .map_err(database)
            .map(drop)
    }

    pub async fn forget_calls_before(&self, time: i64) -> Result<()> {
        query("DELETE FROM idempotent_calls WHERE created_at < $1")
            .bind(time)
            .execute(&self.pool)
            .await
            .map_err(database)
            .map(drop)
    }
}
