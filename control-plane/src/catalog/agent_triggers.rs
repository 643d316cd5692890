//! Rows of what can wake an agent.

use super::{BATCH, Catalog, Statement, TurnRow, agent_turns, database};
use crate::{Result, now};
use sqlx::{FromRow, query, query_as};

#[derive(Clone, Default, FromRow)]
pub struct TriggerRow {
    pub agent: String,
    pub is_own: i64,
    pub name: String,
    pub kind: String,
    pub spec: String,
    pub due_at: Option<i64>,
    pub subject: Option<String>,
    pub salt: String,
}

/// One that is there keeps its salt.
pub(super) fn put(it: &TriggerRow) -> Statement {
    let put = query(
        "INSERT INTO agent_triggers VALUES ($1, $2, $3, $4, $5, $6, $7, $8) \
         ON CONFLICT (agent, is_own, name) DO UPDATE SET kind = $4, spec = $5, due_at = $6, subject = $7",
    );
    put.bind(&it.agent)
        .bind(it.is_own)
        .bind(&it.name)
        .bind(&it.kind)
        .bind(&it.spec)
        .bind(it.due_at)
        .bind(&it.subject)
        .bind(&it.salt)
}

pub(super) fn remove(agent: &str, is_own: i64, name: &str) -> Statement {
    query("DELETE FROM agent_triggers WHERE agent = $1 AND is_own = $2 AND name = $3")
        .bind(agent)
        .bind(is_own)
        .bind(name)
}

impl Catalog {
    pub async fn put_trigger(&self, trigger: &TriggerRow) -> Result<()> {
        self.run(put(trigger)).await.map(drop)
    }

    pub async fn remove_own_trigger(&self, agent: &str, name: &str) -> Result<()> {
        self.run(remove(agent, 1, name)).await.map(drop)
    }

    pub async fn triggers_of(&self, agent: &str) -> Result<Vec<TriggerRow>> {
        let list = query_as("SELECT * FROM agent_triggers WHERE agent = $1 ORDER BY is_own, name");
        list.bind(agent).fetch_all(&self.pool).await.map_err(database)
    }

    /// A batch of them. Those of an agent that has `most` open turns stay due.
    pub async fn due_triggers(&self, most: i64) -> Result<Vec<TriggerRow>> {
        let list = query_as(
            "SELECT * FROM (SELECT * FROM agent_triggers WHERE due_at <= $1 UNION ALL SELECT * FROM agent_triggers WHERE subject IS NOT NULL \
             AND NOT EXISTS (SELECT 1 FROM held WHERE id = subject AND state IN ('pending', 'held', 'released', 'running')) \
             AND NOT EXISTS (SELECT 1 FROM sandboxes WHERE id = subject AND (state NOT IN ('lost', 'failed') OR moving = 1)) \
             AND NOT EXISTS (SELECT 1 FROM tasks WHERE id = subject AND ended_at IS NULL) \
             AND NOT EXISTS (SELECT 1 FROM agent_turns WHERE id = subject AND ended_at IS NULL)) AS due \
             WHERE (SELECT COUNT(*) FROM agent_turns WHERE agent = due.agent AND ended_at IS NULL) < $2 \
             ORDER BY agent, is_own, name LIMIT $3",
        );
        list.bind(now()).bind(most).bind(BATCH as i64).fetch_all(&self.pool).await.map_err(database)
    }

    /// Each comes with its turn and its next time. One that has been fired or set since is left alone.
    pub async fn fire_triggers(&self, due: &[(TriggerRow, TurnRow, Option<i64>)]) -> Result<()> {
        let mut transaction = self.pool.begin().await.map_err(database)?;
        for (trigger, turn, next) in due {
            let advance = query(
                "UPDATE agent_triggers SET due_at = $6 WHERE agent = $1 AND is_own = $2 AND name = $3 AND spec = $4 AND COALESCE(due_at, 0) = $5",
            );
            let advance =
                advance.bind(&trigger.agent).bind(trigger.is_own).bind(&trigger.name).bind(&trigger.spec);
            let advance = advance.bind(trigger.due_at.unwrap_or(0)).bind(next);
            if advance.execute(&mut *transaction).await.map_err(database)?.rows_affected() == 1 {
                agent_turns::insert(turn, i64::MAX).execute(&mut *transaction).await.map_err(database)?;
                if next.is_none() {
                    remove(&trigger.agent, trigger.is_own, &trigger.name)
                        .execute(&mut *transaction)
                        .await
                        .map_err(database)?;
                }
            }
        }
        transaction.commit().await.map_err(database)
    }
}
