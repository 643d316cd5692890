//! Rows of agents' turns, and of their journals.

use super::{AgentRow, Catalog, Page, Rest, Statement, database};
use crate::{Result, now};
use sqlx::{FromRow, query, query_as};

/// What a turn's or a step's row counts as, beside its texts.
const ROW_BYTES: i64 = 256;

#[derive(Clone, Default, FromRow)]
pub struct TurnRow {
    pub id: String,
    pub agent: String,
    pub created_at: i64,
    pub kind: String,
    pub name: String,
    pub occasion: String,
    pub state: String,
    pub version: Option<i64>,
    pub crashes: i64,
    pub started_at: Option<i64>,
    pub ended_at: Option<i64>,
    /// Lists leave these two out.
    #[sqlx(default)]
    pub payload: String,
    #[sqlx(default)]
    pub ending: Option<String>,
}

#[derive(Clone, Default, FromRow)]
pub struct JournalRow {
    pub turn: String,
    pub number: i64,
    pub created_at: i64,
    pub kind: String,
    pub digest: String,
    pub summary: String,
    pub state: String,
    pub tries: i64,
    pub subject: Option<String>,
    pub decision: Option<String>,
    pub outcome: Option<String>,
    /// Lists leave it out.
    #[sqlx(default)]
    pub reply: Option<String>,
}

/// It does nothing if the agent is stopped, has had that occasion, or has `most` open turns. Ticks of a cron pattern do not pile up.
pub(super) fn insert(it: &TurnRow, most: i64) -> Statement {
    let insert = query(
        "INSERT INTO agent_turns (id, agent, created_at, kind, name, occasion, payload) SELECT $1, id, $3, $4, $5, $6, $7 FROM agents \
         WHERE id = $2 AND state <> 'stopped' AND (SELECT COUNT(*) FROM agent_turns WHERE agent = $2 AND ended_at IS NULL) < $8 \
         AND ($4 <> 'cron' OR NOT EXISTS (SELECT 1 FROM agent_turns WHERE agent = $2 AND ended_at IS NULL AND state = 'queued' \
         AND kind = 'cron' AND name = $5)) ON CONFLICT DO NOTHING",
    );
    let insert = insert.bind(&it.id).bind(&it.agent).bind(it.created_at).bind(&it.kind).bind(&it.name);
    insert.bind(&it.occasion).bind(&it.payload).bind(most)
}

fn put_step(it: &JournalRow) -> Statement {
    let put = query(
        "INSERT INTO agent_steps SELECT id, $2, $3, $4, $5, $6, $7, $8, $9, $10, $11, CASE WHEN ended_at IS NULL THEN $12 END \
         FROM agent_turns WHERE id = $1 ON CONFLICT (turn, number) DO UPDATE SET created_at = $3, state = $7, tries = $8, \
         subject = $9, decision = $10, outcome = $11, reply = excluded.reply WHERE agent_steps.state <> 'done'",
    );
    let put = put
        .bind(&it.turn)
        .bind(it.number)
        .bind(it.created_at)
        .bind(&it.kind)
        .bind(&it.digest)
        .bind(&it.summary);
    put.bind(&it.state).bind(it.tries).bind(&it.subject).bind(&it.decision).bind(&it.outcome).bind(&it.reply)
}

impl Catalog {
    /// Returns the turn that the agent has for that occasion, if it has one.
    pub async fn insert_turn(&self, turn: &TurnRow, most: i64) -> Result<Option<TurnRow>> {
        if self.run(insert(turn, most)).await? == 1 {
            return Ok(Some(turn.clone()));
        }
        let find = query_as("SELECT * FROM agent_turns WHERE agent = $1 AND occasion = $2");
        find.bind(&turn.agent).bind(&turn.occasion).fetch_optional(&self.pool).await.map_err(database)
    }

    pub async fn turn(&self, id: &str) -> Result<Option<TurnRow>> {
        let find = query_as("SELECT * FROM agent_turns WHERE id = $1 AND COALESCE(expires_at, $2) >= $2");
        find.bind(id).bind(now()).fetch_optional(&self.pool).await.map_err(database)
    }

    /// The one that has begun, or else the oldest.
    pub async fn next_turn(&self, agent: &str) -> Result<Option<TurnRow>> {
        let find = query_as(
            "SELECT * FROM agent_turns WHERE agent = $1 AND ended_at IS NULL ORDER BY state DESC, created_at, id LIMIT 1",
        );
        find.bind(agent).fetch_optional(&self.pool).await.map_err(database)
    }

    /// Newest first.
    pub async fn list_turns(&self, agent: &str, page: &Page) -> Result<Vec<TurnRow>> {
        let list = query_as(
            "SELECT id, agent, created_at, kind, name, occasion, state, version, crashes, started_at, ended_at FROM agent_turns \
             WHERE agent = $1 AND (created_at, id) < ($2, $3) AND COALESCE(expires_at, $5) >= $5 ORDER BY created_at DESC, id DESC LIMIT $4",
        );
        let list = list.bind(agent).bind(page.after.0).bind(&page.after.1).bind(page.limit);
        list.bind(now()).fetch_all(&self.pool).await.map_err(database)
    }

    /// Returns false unless this replica still has the agent. The brief is its first step.
    pub async fn begin_turn(&self, agent: &AgentRow, brief: &JournalRow) -> Result<bool> {
        let begin =
            query("UPDATE agent_turns SET state = 'running', version = $2, started_at = $3 WHERE id = $1");
        let begin = begin.bind(&brief.turn).bind(agent.version).bind(brief.created_at);
        self.run_if(self.hold_agent(&agent.id, "reasoning"), vec![begin, put_step(brief)]).await
    }

    /// The same, for a step that puts the agent in that state.
    pub async fn begin_step(&self, agent: &str, state: &str, step: &JournalRow) -> Result<bool> {
        self.run_if(self.hold_agent(agent, state), vec![put_step(step)]).await
    }

    /// What has come of a step is worth knowing whoever has the agent. One that is done stays as it is.
    pub async fn note_step(&self, step: &JournalRow) -> Result<()> {
        self.run(put_step(step)).await.map(drop)
    }

    pub async fn journalled(&self, turn: &str, number: i64) -> Result<Option<JournalRow>> {
        let find = query_as("SELECT * FROM agent_steps WHERE turn = $1 AND number = $2");
        find.bind(turn).bind(number).fetch_optional(&self.pool).await.map_err(database)
    }

    /// Without the brief.
    pub async fn journal(&self, turn: &str) -> Result<Vec<JournalRow>> {
        let list = query_as(
            "SELECT turn, number, created_at, kind, digest, summary, state, tries, subject, decision, outcome FROM agent_steps \
             WHERE turn = $1 AND number > 0 ORDER BY number",
        );
        list.bind(turn).fetch_all(&self.pool).await.map_err(database)
    }

    /// Returns false unless the agent waits for the answer to that question.
    pub async fn answer_agent(&self, agent: &str, question: &str, answer: &str) -> Result<bool> {
        let wake = query(
            "UPDATE agents SET waiting_for = NULL, subject = NULL, question = NULL WHERE id = $1 AND subject = $2 AND question IS NOT NULL",
        );
        let give = query(
            "UPDATE agent_steps SET state = 'answered', reply = $3 WHERE subject = $2 AND state = 'asked' \
             AND turn IN (SELECT id FROM agent_turns WHERE agent = $1 AND ended_at IS NULL)",
        );
        self.run_if(wake.bind(agent).bind(question), vec![give.bind(agent).bind(question).bind(answer)]).await
    }

    pub async fn count_crash(&self, turn: &str) -> Result<()> {
        self.run(query("UPDATE agent_turns SET crashes = crashes + 1 WHERE id = $1").bind(turn))
            .await
            .map(drop)
    }

    /// It also leaves the agent, and cuts its records down to `most` bytes.
    pub async fn end_turn_of(
        &self,
        agent: &AgentRow,
        turn: &TurnRow,
        expires_at: i64,
        rest: &Rest,
        most: i64,
    ) -> Result<()> {
        let end = query(
            "UPDATE agent_turns SET state = $2, ending = $3, ended_at = $4, expires_at = $5, size = $6 + length(payload) + length($3) \
             + (SELECT COALESCE(SUM($6 + length(summary)), 0) FROM agent_steps WHERE turn = $1) WHERE id = $1",
        );
        let end = end
            .bind(&turn.id)
            .bind(&turn.state)
            .bind(&turn.ending)
            .bind(now())
            .bind(expires_at)
            .bind(ROW_BYTES);
        let wipe = query("UPDATE agent_steps SET reply = NULL WHERE turn = $1").bind(&turn.id);
        let trim = query(
            "DELETE FROM agent_turns WHERE id IN (SELECT id FROM (SELECT id, SUM(size) OVER (ORDER BY created_at DESC, id) - size AS newer \
             FROM agent_turns WHERE agent = $1 AND ended_at IS NOT NULL) AS kept WHERE newer >= $2)",
        );
        self.run_if(self.leave_agent(agent, rest), vec![end, wipe, trim.bind(&agent.id).bind(most)])
            .await
            .map(drop)
    }

    /// One, or all that have ended.
    pub async fn delete_turns(&self, agent: &str, id: Option<&str>) -> Result<u64> {
        self.run(
            query(
                "DELETE FROM agent_turns WHERE agent = $1 AND id = COALESCE($2, id) AND ended_at IS NOT NULL",
            )
            .bind(agent)
            .bind(id),
        )
        .await
    }
}
