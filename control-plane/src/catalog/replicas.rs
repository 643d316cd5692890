//! Rows of replicas, and of the locks and places in the queue that end with them.

use super::{Catalog, database};
use crate::Result;
use sqlx::{query, query_as, query_scalar};

impl Catalog {
    /// Says that this replica is alive.
    pub async fn beat(&self, addresses: &str) -> Result<()> {
        let beat = query(
            "INSERT INTO replicas (id, seen_at, addresses) VALUES ($1, (SELECT now FROM clock), $2) \
             ON CONFLICT (id) DO UPDATE SET seen_at = excluded.seen_at",
        );
        self.run(beat.bind(&self.replica).bind(addresses)).await.map(drop)
    }

    /// Removes the others that have been silent for this long, or all others.
    pub async fn remove_replicas(&self, silent_for: Option<i64>) -> Result<()> {
        let remove = query(
            "DELETE FROM replicas WHERE id <> $1 AND ($2 IS NULL OR seen_at < (SELECT now FROM clock) - $2)",
        );
        self.run(remove.bind(&self.replica).bind(silent_for)).await.map(drop)
    }

    pub async fn leave(&self) -> Result<()> {
        self.run(query("DELETE FROM replicas WHERE id = $1").bind(&self.replica)).await.map(drop)
    }

    pub async fn addresses_of_replicas(&self) -> Result<Vec<String>> {
        query_scalar("SELECT addresses FROM replicas").fetch_all(&self.pool).await.map_err(database)
    }

    /// Returns whether this replica has it now.
    pub async fn try_lock(&self, name: &str) -> Result<bool> {
        let lock = query(
            "INSERT INTO locks (name, replica) VALUES ($1, $2) ON CONFLICT (name) DO UPDATE SET replica = $2 WHERE locks.replica = $2",
        );
        Ok(self.run(lock.bind(name).bind(&self.replica)).await? == 1)
    }

    pub async fn unlock(&self, name: &str) -> Result<()> {
        self.run(query("DELETE FROM locks WHERE name = $1 AND replica = $2").bind(name).bind(&self.replica))
            .await
            .map(drop)
    }

    /// Returns false if `most` of the team wait already.
    pub async fn insert_waiter(&self, id: &str, team: &str, need: &str, most: i64) -> Result<bool> {
        let insert = query(
            "INSERT INTO waiters (id, team, replica, need) SELECT $1, $2, $3, $4 \
             WHERE (SELECT COUNT(*) FROM waiters WHERE team = $2) < $5",
        );
        Ok(self.run(insert.bind(id).bind(team).bind(&self.replica).bind(need).bind(most)).await? == 1)
    }

    pub async fn delete_waiter(&self, id: &str) -> Result<()> {
        self.run(query("DELETE FROM waiters WHERE id = $1").bind(id)).await.map(drop)
    }

    /// The id and need of each.
    pub async fn waiters(&self) -> Result<Vec<(String, String)>> {
        query_as("SELECT id, need FROM waiters").fetch_all(&self.pool).await.map_err(database)
    }
}
