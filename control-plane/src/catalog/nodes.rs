//! Rows of nodes, of the tokens that they join with, and of what they have made or been lent.

use super::{Catalog, database, naming, placements};
use crate::{Result, now};
use sqlx::{FromRow, query, query_as, query_scalar};

#[derive(Clone, FromRow)]
pub struct NodeRow {
    pub id: String,
    /// Absent once it has been removed.
    pub name: Option<String>,
    pub changed_at: i64,
    pub seen_at: i64,
    pub removed: i64,
    pub down: i64,
    pub draining: i64,
    pub report_all: i64,
    pub description: String,
    pub report: String,
    pub problem: Option<String>,
}

/// Replicas take only a later `changed_at` than they have, so it rises even if changes commit out of turn.
macro_rules! change {
    ($rest:literal) => {
        concat!(
            "UPDATE nodes SET changed_at = (SELECT CASE WHEN now > changed_at THEN now ELSE changed_at + 1 END FROM clock), ",
            $rest
        )
    };
}

const INSERT: &str = "INSERT INTO nodes (id, name, changed_at, seen_at) \
                      VALUES ($1, $2, (SELECT now FROM clock), (SELECT now FROM clock)) \
                      ON CONFLICT (id) DO UPDATE SET name = $2, removed = 0";

impl Catalog {
    /// For the node of `coppice up`, which needs no token.
    pub async fn insert_local_node(&self, id: &str) -> Result<()> {
        self.run(query(INSERT).bind(id).bind(id)).await.map(drop)
    }

    pub async fn insert_join_token(&self, sha256: &str, expires_at: i64) -> Result<()> {
        self.run(query("DELETE FROM join_tokens WHERE expires_at < $1").bind(now())).await?;
        self.run(
            query("INSERT INTO join_tokens (sha256, expires_at) VALUES ($1, $2)")
                .bind(sha256)
                .bind(expires_at),
        )
        .await
        .map(drop)
    }

    /// Returns the node's id: `id`, or the earlier one if this key has joined with the token before.
    pub async fn join(&self, sha256: &str, key_sha256: &str, id: &str, name: &str) -> Result<Option<String>> {
        let mut transaction = self.pool.begin().await.map_err(database)?;
        let spend = query_scalar(
            "UPDATE join_tokens SET node = COALESCE(node, $3), key_sha256 = $2 \
             WHERE sha256 = $1 AND COALESCE(key_sha256, $2) = $2 AND expires_at > $4 RETURNING node",
        );
        let spend = spend.bind(sha256).bind(key_sha256).bind(id).bind(now());
        let node: Option<String> = spend.fetch_all(&mut *transaction).await.map_err(database)?.pop();
        if node.as_deref() == Some(id) {
            query(INSERT)
                .bind(id)
                .bind(name)
                .execute(&mut *transaction)
                .await
                .map_err(naming("node", Some(name)))?;
        }
        transaction.commit().await.map_err(database).map(|()| node)
    }

    pub async fn find_node(&self, id_or_name: &str) -> Result<Option<NodeRow>> {
        let find =
            query_as("SELECT * FROM nodes WHERE (id = $1 OR name = $1) AND removed = 0").bind(id_or_name);
        find.fetch_optional(&self.pool).await.map_err(database)
    }

    pub async fn nodes_changed_since(&self, time: i64) -> Result<Vec<NodeRow>> {
        query_as("SELECT * FROM nodes WHERE changed_at >= $1")
            .bind(time)
            .fetch_all(&self.pool)
            .await
            .map_err(database)
    }

    /// A description comes with a report of every sandbox, and only that brings back a node that is down.
    /// `terms` are the spans to `dead_at` and `mute_at`.
    pub async fn node_reported(
        &self,
        id: &str,
        description: Option<&str>,
        report: &str,
        terms: [i64; 2],
    ) -> Result<Option<NodeRow>> {
        let update = query_as(change!(
            "seen_at = (SELECT now FROM clock), report = $3, \
             dead_at = (SELECT CASE WHEN dead_at > now + $4 THEN dead_at ELSE now + $4 END FROM clock), \
             mute_at = (SELECT CASE WHEN mute_at > now + $5 THEN mute_at ELSE now + $5 END FROM clock), \
             description = COALESCE($2, description), down = CASE WHEN $2 IS NULL THEN down ELSE 0 END, \
             report_all = CASE WHEN $2 IS NULL THEN report_all ELSE 0 END WHERE id = $1 AND removed = 0 RETURNING *"
        ));
        let update = update.bind(id).bind(description).bind(report).bind(terms[0]).bind(terms[1]);
        Ok(update.fetch_all(&self.pool).await.map_err(database)?.pop())
    }

    /// For a node that could not be told something.
    pub async fn ask_for_all(&self, id: &str) -> Result<()> {
        self.run(query("UPDATE nodes SET report_all = 1 WHERE id = $1").bind(id)).await.map(drop)
    }

    pub async fn set_draining(&self, id: &str, draining: bool) -> Result<()> {
        let set = query(change!("draining = $2, problem = NULL WHERE id = $1"));
        self.run(set.bind(id).bind(i64::from(draining))).await.map(drop)
    }

    pub async fn set_drain_problem(&self, id: &str, problem: Option<&str>) -> Result<()> {
        let set = query(change!("problem = $2 WHERE id = $1 AND draining = 1"));
        self.run(set.bind(id).bind(problem)).await.map(drop)
    }

    /// Takes the nodes whose time has run out for dead, and returns how many sandboxes that loses. A node's
    /// row stays locked meanwhile, so its report sees all of this or none.
    pub async fn lose_silent_nodes(&self) -> Result<u64> {
        let silent = query_scalar(
            "SELECT id FROM nodes WHERE dead_at < (SELECT now FROM clock) AND (down = 0 \
             OR EXISTS (SELECT 1 FROM sandboxes WHERE node = nodes.id AND holds = 1 AND committed = 1))",
        );
        let (silent, mut lost): (Vec<String>, _) = (silent.fetch_all(&self.pool).await.map_err(database)?, 0);
        for id in silent {
            let mut transaction = self.pool.begin().await.map_err(database)?;
            let take = query_as(change!(
                "down = 1, report_all = 1 \
                 WHERE id = $1 AND dead_at < (SELECT now FROM clock) RETURNING dead_at, mute_at, removed"
            ));
            let taken: Option<(i64, i64, i64)> =
                take.bind(&id).fetch_all(&mut *transaction).await.map_err(database)?.pop();
            if let Some((dead_at, mute_at, removed)) = taken {
                let fences = if removed == 1 { [dead_at; 3] } else { [dead_at, mute_at, i64::MAX] };
                let lose = placements::lose(&id, fences, "its node stopped answering");
                lost += lose.execute(&mut *transaction).await.map_err(database)?.rows_affected();
            }
            transaction.commit().await.map_err(database)?;
        }
        Ok(lost)
    }

    /// Its sandboxes are lost, and can run elsewhere after `grace`.
    pub async fn remove_node(&self, id: &str, grace: i64) -> Result<()> {
        let (mut transaction, fenced_at) = (self.pool.begin().await.map_err(database)?, now() + grace);
        for statement in [
            query(change!("removed = 1, down = 1, name = NULL WHERE id = $1")).bind(id),
            query("UPDATE sandboxes SET fenced_at = $2 WHERE node = $1 AND fenced_at > $2")
                .bind(id)
                .bind(fenced_at),
            placements::lose(id, [fenced_at; 3], "its node was removed"),
            query("DELETE FROM stock WHERE node = $1").bind(id),
            query("DELETE FROM errands WHERE node = $1").bind(id),
        ] {
            statement.execute(&mut *transaction).await.map_err(database)?;
        }
        transaction.commit().await.map_err(database)
    }

    /// The name, maker and template of each.
    pub async fn stock(&self) -> Result<Vec<(String, String, String)>> {
        query_as("SELECT name, node, template FROM stock").fetch_all(&self.pool).await.map_err(database)
    }

    /// Only the node that made the one that is there can replace it, or with `None` withdraw it.
    pub async fn put_stock(&self, name: &str, node: &str, template: Option<&str>) -> Result<()> {
        let put = match template {
            None => query("DELETE FROM stock WHERE name = $1 AND node = $2").bind(name).bind(node),
            Some(template) => query(
                "INSERT INTO stock (name, node, template) VALUES ($1, $2, $3) \
                 ON CONFLICT (name) DO UPDATE SET template = $3 WHERE stock.node = $2",
            )
            .bind(name)
            .bind(node)
            .bind(template),
        };
        self.run(put).await.map(drop)
    }

    pub async fn put_errand(
        &self,
        node: &str,
        holder: &str,
        team: &str,
        grant: &str,
        expires_at: i64,
    ) -> Result<()> {
        let put = query(
            "INSERT INTO errands (node, holder, team, grant_json, expires_at) VALUES ($1, $2, $3, $4, $5) \
             ON CONFLICT (node, holder) DO UPDATE SET expires_at = $5",
        );
        self.run(put.bind(node).bind(holder).bind(team).bind(grant).bind(expires_at)).await.map(drop)
    }

    /// Those of `holder`, and all that have run out.
    pub async fn end_errands(&self, holder: &str) -> Result<()> {
        self.run(query("DELETE FROM errands WHERE holder = $1 OR expires_at < $2").bind(holder).bind(now()))
            .await
            .map(drop)
    }

    /// The team and grant of a sandbox, build or template, if the node has a right to act for it.
    pub async fn holder_on(&self, node: &str, id: &str) -> Result<Option<(String, String)>> {
        let find = query_as(
            "SELECT team, grant_json FROM sandboxes WHERE id = $2 AND node = $1 AND holds = 1 \
             UNION ALL SELECT team, grant_json FROM errands WHERE node = $1 AND holder = $2 AND expires_at > $3",
        );
        find.bind(node).bind(id).bind(now()).fetch_optional(&self.pool).await.map_err(database)
    }
}
