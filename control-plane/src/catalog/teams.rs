//! Rows of teams, with their quotas and what counts against those.

use super::{Catalog, database, naming};
use crate::Result;
use coppice_proto::{Id, api::Quota};
use sqlx::{FromRow, query, query_as, query_scalar};

#[derive(Clone, FromRow)]
pub struct TeamRow {
    pub id: String,
    pub name: String,
    pub e2b_grant: Option<String>,
    pub max_sandboxes: Option<i64>,
    pub max_cpus: Option<i64>,
    pub max_memory_bytes: Option<i64>,
    pub max_stored_bytes: Option<i64>,
    pub max_rate: Option<i64>,
    pub share: Option<i64>,
    pub used_sandboxes: i64,
    pub used_cpus: i64,
    pub used_memory_bytes: i64,
    pub used_stored_bytes: i64,
    pub last_event: i64,
}

impl Catalog {
    /// Returns its id.
    pub async fn insert_team(&self, name: &str) -> Result<String> {
        let id = Id::random("team").to_string();
        let insert = query("INSERT INTO teams (id, name) VALUES ($1, $2)").bind(&id).bind(name);
        insert.execute(&self.pool).await.map_err(naming("team", Some(name))).map(|_| id)
    }

    pub async fn find_team(&self, id_or_name: &str) -> Result<Option<TeamRow>> {
        let find =
            query_as("SELECT * FROM teams WHERE (id = $1 OR name = $1) AND removed = 0").bind(id_or_name);
        find.fetch_optional(&self.pool).await.map_err(database)
    }

    pub async fn all_teams(&self) -> Result<Vec<TeamRow>> {
        query_as("SELECT * FROM teams WHERE removed = 0 ORDER BY name")
            .fetch_all(&self.pool)
            .await
            .map_err(database)
    }

    pub async fn set_e2b_grant(&self, team: &str, json: Option<&str>) -> Result<()> {
        self.run(query("UPDATE teams SET e2b_grant = $2 WHERE id = $1").bind(team).bind(json)).await.map(drop)
    }

    pub async fn set_quota(&self, team: &str, quota: &Quota) -> Result<()> {
        let set = query(
            "UPDATE teams SET max_sandboxes = $2, max_cpus = $3, max_memory_bytes = $4, max_stored_bytes = $5, \
             max_rate = $6, share = $7 WHERE id = $1",
        );
        let Quota { sandboxes, cpus, memory_bytes, stored_bytes, requests_per_second, share } = *quota;
        let limits = [sandboxes, cpus, memory_bytes, stored_bytes, requests_per_second, share];
        self.run(limits.into_iter().fold(set.bind(team), |set, it| set.bind(it.map(|it| it as i64))))
            .await
            .map(drop)
    }

    pub async fn set_stored_bytes(&self, team: &str, bytes: u64) -> Result<()> {
        let set = query("UPDATE teams SET used_stored_bytes = $2 WHERE id = $1 AND used_stored_bytes <> $2");
        self.run(set.bind(team).bind(bytes as i64)).await.map(drop)
    }

    /// Takes `span` of the team's time for requests, of which a second can be saved up. Returns whether it had that.
    pub async fn spend_rate(&self, team: &str, span: i64) -> Result<bool> {
        let spend = query(
            "INSERT INTO rates (team, spent_until) VALUES ($1, (SELECT now FROM clock) - 1000000 + $2) \
             ON CONFLICT (team) DO UPDATE SET spent_until = CASE WHEN rates.spent_until + $2 > excluded.spent_until \
             THEN rates.spent_until + $2 ELSE excluded.spent_until END \
             WHERE rates.spent_until + $2 <= excluded.spent_until + 1000000 - $2",
        );
        Ok(self.run(spend.bind(team).bind(span)).await? == 1)
    }

    /// Returns the kind of something that it still has, and then does nothing. Its row stays for its records.
    pub async fn remove_team(&self, id: &str) -> Result<Option<String>> {
        let mut transaction = self.pool.begin().await.map_err(database)?;
        for statement in [
            "UPDATE teams SET removed = 1, name = id, max_sandboxes = 0 WHERE id = $1",
            "DELETE FROM api_keys WHERE team = $1",
            "DELETE FROM secrets WHERE team = $1",
            "DELETE FROM tool_servers WHERE team = $1",
            "DELETE FROM documents WHERE team = $1",
            "DELETE FROM held WHERE team = $1",
            "DELETE FROM pools WHERE team = $1",
            "DELETE FROM tasks WHERE team = $1",
            "DELETE FROM cached_steps WHERE team = $1",
            "DELETE FROM recordings WHERE team = $1",
            "UPDATE snapshots SET kept = 0 WHERE team = $1 AND origin IN ('step', 'recording') AND name IS NULL",
            "UPDATE steps SET kept = 0 WHERE team = $1",
        ] {
            query(statement).bind(id).execute(&mut *transaction).await.map_err(database)?;
        }
        let left = query_scalar(
            "SELECT 'sandboxes' FROM sandboxes WHERE team = $1 \
             UNION ALL SELECT 'snapshots' FROM snapshots WHERE team = $1 AND state <> 'removed' AND kept = 1 \
             UNION ALL SELECT 'volumes' FROM volumes WHERE team = $1 AND state <> 'removed' \
             UNION ALL SELECT 'templates' FROM template_names WHERE team = $1 LIMIT 1",
        );
        match left.bind(id).fetch_optional(&mut *transaction).await.map_err(database)? {
            None => transaction.commit().await.map_err(database).map(|()| None),
            kind => Ok(kind),
        }
    }
}
