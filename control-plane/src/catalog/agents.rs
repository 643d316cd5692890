//! Rows of agents and of their versions. An agent's row is locked before those of its turns.

use super::{Catalog, KeyRow, Page, Statement, TriggerRow, agent_triggers, database, keys};
use crate::{Result, now};
use sqlx::{FromRow, query, query_as, query_scalar};

const KEPT_VERSIONS: i64 = 20;

#[derive(Clone, Default, FromRow)]
pub struct AgentRow {
    pub id: String,
    pub team: String,
    pub name: String,
    pub parent: Option<String>,
    pub created_at: i64,
    pub version: i64,
    pub priority: i64,
    pub state: String,
    pub waiting_for: Option<String>,
    pub subject: Option<String>,
    pub question: Option<String>,
    pub problem: Option<String>,
    pub wakes_at: i64,
    pub failures: i64,
    pub replica: Option<String>,
    pub cleared_at: Option<i64>,
    pub open_turns: i64,
}

impl AgentRow {
    pub fn is_stopped(&self) -> bool {
        self.state == "stopped"
    }
}

#[derive(FromRow)]
pub struct VersionRow {
    pub manifest: String,
    pub component: Option<String>,
    pub parcel: Option<String>,
}

pub struct Deployment<'a> {
    /// With the version that it is to have.
    pub agent: &'a AgentRow,
    pub version: VersionRow,
    /// Only for a new one.
    pub key: Option<KeyRow>,
    pub triggers: Vec<TriggerRow>,
    pub dropped_triggers: Vec<&'a str>,
}

/// An agent that has a turn, and waits for nothing but a slot.
#[derive(Clone, Default, FromRow)]
pub struct Ready {
    pub id: String,
    pub team: String,
    pub priority: i64,
    pub needs_tools: i64,
    /// Of its oldest turn.
    pub since: i64,
    /// These two are its team's.
    pub share: i64,
    pub running: i64,
}

/// How a replica leaves an agent.
#[derive(Default)]
pub struct Rest {
    pub is_suspended: bool,
    pub waiting_for: Option<&'static str>,
    pub subject: Option<String>,
    pub question: Option<String>,
    pub problem: Option<String>,
    pub wakes_at: i64,
    pub needs_tools: bool,
    pub failures: Option<i64>,
}

macro_rules! select {
    ($rest:literal) => {
        concat!(
            "SELECT agents.*, (SELECT COUNT(*) FROM agent_turns WHERE agent = agents.id AND ended_at IS NULL) AS open_turns \
             FROM agents WHERE ",
            $rest
        )
    };
}

/// For the replica `$1` at the time `$2`. It goes by the facts, so no change of those has to wake anyone.
macro_rules! is_ready {
    () => {
        "agents.state <> 'stopped' AND wakes_at <= $2 \
         AND (agents.replica IS NULL OR agents.replica = $1 OR agents.replica NOT IN (SELECT id FROM replicas)) \
         AND question IS NULL \
         AND NOT EXISTS (SELECT 1 FROM held WHERE held.id = subject AND held.state IN ('pending', 'held', 'released', 'running')) \
         AND NOT EXISTS (SELECT 1 FROM agent_turns AS awaited WHERE awaited.id = subject AND awaited.ended_at IS NULL)"
    };
}

/// The agent `$1` and all below it.
macro_rules! family {
    () => {
        "(WITH RECURSIVE line (id) AS (SELECT id FROM agents WHERE id = $1 \
         UNION SELECT heir.id FROM agents AS heir JOIN line ON heir.parent = line.id) SELECT id FROM line)"
    };
}

impl Catalog {
    /// Returns false if another version has come between.
    pub async fn deploy_agent(&self, it: Deployment<'_>) -> Result<bool> {
        let AgentRow { id, team, name, parent, created_at, version, priority, .. } = it.agent;
        let (first, new) = match &it.key {
            Some(key) => {
                let insert = query(
                    "INSERT INTO agents (id, team, name, parent, created_at, version, priority) VALUES ($1, $2, $3, $4, $5, 1, $6)",
                );
                (
                    keys::insert(key, None, None),
                    Some(insert.bind(id).bind(team).bind(name).bind(parent).bind(created_at).bind(priority)),
                )
            }
            None => {
                let update = query(
                    "UPDATE agents SET version = $2, priority = $3, wakes_at = 0, failures = 0, problem = NULL, cleared_at = NULL, \
                     waiting_for = CASE WHEN subject IS NOT NULL THEN waiting_for END, \
                     state = CASE WHEN state IN ('stopped', 'suspended') THEN 'waiting' ELSE state END \
                     WHERE id = $1 AND version = $2 - 1 AND (state <> 'stopped' OR cleared_at IS NOT NULL)",
                );
                (update.bind(id).bind(version).bind(priority), None)
            }
        };
        let keep = query("INSERT INTO agent_versions VALUES ($1, $2, $3, $4, $5)").bind(id).bind(version);
        let keep = keep.bind(it.version.manifest).bind(it.version.component).bind(it.version.parcel);
        let forget = query(
            "DELETE FROM agent_versions WHERE agent = $1 AND version <= $2 \
             AND version NOT IN (SELECT version FROM agent_turns WHERE agent = $1 AND ended_at IS NULL AND version IS NOT NULL)",
        );
        let rest = new.into_iter().chain([keep, forget.bind(id).bind(version - KEPT_VERSIONS)]);
        let dropped = it.dropped_triggers.iter().map(|name| agent_triggers::remove(id, 0, name));
        self.run_if(first, rest.chain(dropped).chain(it.triggers.iter().map(agent_triggers::put)).collect())
            .await
    }

    pub async fn agent(&self, id: &str) -> Result<Option<AgentRow>> {
        query_as(select!("id = $1")).bind(id).fetch_optional(&self.pool).await.map_err(database)
    }

    pub async fn find_agent(&self, team: &str, id_or_name: &str) -> Result<Option<AgentRow>> {
        let find = query_as(select!(
            "id IN (SELECT id FROM agents WHERE team = $1 AND name = $2 UNION ALL SELECT id FROM agents WHERE id = $2 AND team || '' = $1)"
        ));
        find.bind(team).bind(id_or_name).fetch_optional(&self.pool).await.map_err(database)
    }

    pub async fn list_agents(&self, team: &str, page: &Page) -> Result<Vec<AgentRow>> {
        let list =
            query_as(select!("team = $1 AND (created_at, id) > ($2, $3) ORDER BY created_at, id LIMIT $4"));
        self.page_of(list, team, page).await
    }

    pub async fn agent_version(&self, agent: &str, version: i64) -> Result<Option<VersionRow>> {
        let find = query_as("SELECT * FROM agent_versions WHERE agent = $1 AND version = $2");
        find.bind(agent).bind(version).fetch_optional(&self.pool).await.map_err(database)
    }

    pub async fn parcel_of_component(&self, team: &str, digest: &str) -> Result<Option<String>> {
        let find = query_scalar(
            "SELECT parcel FROM agent_versions JOIN agents ON id = agent WHERE component = $2 AND team || '' = $1 LIMIT 1",
        );
        find.bind(team).bind(digest).fetch_optional(&self.pool).await.map_err(database)
    }

    pub async fn count_subagents(&self, agent: &str) -> Result<i64> {
        let count = query_scalar("SELECT COUNT(*) FROM agents WHERE parent = $1 AND state <> 'stopped'");
        count.bind(agent).fetch_one(&self.pool).await.map_err(database)
    }

    pub async fn sandboxes_of_agent(&self, agent: &str) -> Result<Vec<String>> {
        let list = query_scalar(
            "SELECT s.id FROM holders AS h JOIN sandboxes AS s ON s.id = h.id WHERE h.parent = $1",
        );
        list.bind(agent).fetch_all(&self.pool).await.map_err(database)
    }

    /// The first `most` in line of each team, for each kind of slot. Those that this replica is running are among them.
    pub async fn ready_agents(&self, most: i64) -> Result<Vec<Ready>> {
        let list = query_as(concat!(
            "SELECT line.*, COALESCE(share, 1) AS share, COALESCE(running, 0) AS running FROM (\
             SELECT id, team, priority, needs_tools, since, \
             ROW_NUMBER() OVER (PARTITION BY team, needs_tools ORDER BY priority DESC, since) AS place \
             FROM (SELECT agent, MIN(created_at) AS since FROM agent_turns WHERE ended_at IS NULL GROUP BY agent) AS inbox \
             JOIN agents ON id = agent WHERE ",
            is_ready!(),
            ") AS line JOIN teams ON teams.id = line.team \
             LEFT JOIN (SELECT team, COUNT(*) AS running FROM agents WHERE replica IS NOT NULL GROUP BY team) AS busy \
             ON busy.team = line.team WHERE place <= $3"
        ));
        list.bind(&self.replica).bind(now()).bind(most).fetch_all(&self.pool).await.map_err(database)
    }

    /// Returns false if it is no longer ready.
    pub async fn claim_agent(&self, id: &str) -> Result<bool> {
        let claim = query(concat!(
            "UPDATE agents SET replica = $1, state = 'reasoning', waiting_for = NULL, subject = NULL, problem = NULL WHERE id = $3 AND ",
            is_ready!()
        ));
        Ok(self.run(claim.bind(&self.replica).bind(now()).bind(id)).await? == 1)
    }

    /// It changes no row unless this replica still has the agent.
    pub(super) fn hold_agent(&self, id: &str, state: &str) -> Statement {
        query("UPDATE agents SET state = $3 WHERE id = $1 AND replica = $2")
            .bind(id)
            .bind(&self.replica)
            .bind(state)
    }

    /// The same. A version that has come since may have mended what it would sleep for.
    pub(super) fn leave_agent(&self, agent: &AgentRow, rest: &Rest) -> Statement {
        let leave = query(
            "UPDATE agents SET replica = NULL, state = $3, waiting_for = $4, subject = $5, question = $6, problem = $7, \
             wakes_at = CASE WHEN version = $8 THEN $9 ELSE 0 END, needs_tools = $10, failures = COALESCE($11, failures) \
             WHERE id = $1 AND replica = $2",
        );
        let state = if rest.is_suspended { "suspended" } else { "waiting" };
        let leave =
            leave.bind(&agent.id).bind(&self.replica).bind(state).bind(rest.waiting_for).bind(&rest.subject);
        let leave = leave.bind(&rest.question).bind(&rest.problem).bind(agent.version).bind(rest.wakes_at);
        leave.bind(i64::from(rest.needs_tools)).bind(rest.failures)
    }

    pub async fn release_agent(&self, agent: &AgentRow, rest: &Rest) -> Result<()> {
        self.run(self.leave_agent(agent, rest)).await.map(drop)
    }

    /// With its sub-agents. No replica has them from then on. Returns those that are yet to be cleared, oldest first.
    pub async fn stop_agent(&self, id: &str) -> Result<Vec<String>> {
        let stop = query(concat!(
            "UPDATE agents SET state = 'stopped', replica = NULL, waiting_for = NULL, subject = NULL, question = NULL, problem = NULL, \
             needs_tools = 0 WHERE state <> 'stopped' AND id IN ",
            family!()
        ));
        self.run(stop.bind(id)).await?;
        let left = query_scalar(concat!(
            "SELECT id FROM agents WHERE cleared_at IS NULL AND id IN ",
            family!(),
            " ORDER BY created_at"
        ));
        left.bind(id).fetch_all(&self.pool).await.map_err(database)
    }

    /// Those that are stopped and not cleared, and sub-agents that nothing can wake. A new one has until `young` for its turn.
    pub async fn agents_to_stop(&self, young: i64) -> Result<Vec<String>> {
        let list = query_scalar(
            "SELECT id FROM agents WHERE state = 'stopped' AND cleared_at IS NULL UNION ALL \
             SELECT id FROM agents WHERE parent IS NOT NULL AND state <> 'stopped' \
             AND (created_at < $1 OR EXISTS (SELECT 1 FROM agent_turns WHERE agent = agents.id)) \
             AND NOT EXISTS (SELECT 1 FROM agent_turns WHERE agent = agents.id AND ended_at IS NULL) \
             AND NOT EXISTS (SELECT 1 FROM agent_triggers WHERE agent = agents.id)",
        );
        list.bind(young).fetch_all(&self.pool).await.map_err(database)
    }

    /// The manifest's triggers that have no time stay for a later deploy: a webhook keeps its secret, and the others fire once.
    pub async fn clear_agent(&self, id: &str, records_expire_at: i64) -> Result<()> {
        let cancel = query(
            "UPDATE agent_turns SET state = 'cancelled', ended_at = $2, expires_at = $3, size = length(payload) \
             WHERE agent = $1 AND ended_at IS NULL",
        );
        let rest = vec![
            query("UPDATE agent_steps SET reply = NULL WHERE turn IN (SELECT id FROM agent_turns WHERE agent = $1 AND ended_at IS NULL)").bind(id),
            cancel.bind(id).bind(now()).bind(records_expire_at),
            super::held::drop_calls(id, 0),
            query("DELETE FROM agent_triggers WHERE agent = $1 AND (is_own = 1 OR due_at IS NOT NULL)").bind(id),
        ];
        let clear = query("UPDATE agents SET cleared_at = $2 WHERE id = $1 AND state = 'stopped'")
            .bind(id)
            .bind(now());
        self.run_if(clear, rest).await.map(drop)
    }

    /// With its sub-agents, but for any that is not cleared.
    pub async fn delete_agent(&self, id: &str) -> Result<()> {
        let delete = query(concat!(
            "DELETE FROM api_keys WHERE id IN (SELECT id FROM agents WHERE cleared_at IS NOT NULL AND id IN ",
            family!(),
            ")"
        ));
        self.run(delete.bind(id)).await.map(drop)
    }

    pub async fn forget_subagents_before(&self, time: i64) -> Result<()> {
        let forget = query(
            "DELETE FROM api_keys WHERE id IN (SELECT id FROM agents WHERE parent IS NOT NULL AND cleared_at < $1)",
        );
        self.run(forget.bind(time)).await.map(drop)
    }
}
