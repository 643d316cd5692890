//! Rows of deferred calls. Each change names the state that it leaves, so of two that race one does nothing.

use super::{Catalog, Page, Statement, database};
use crate::{Result, now};
use sqlx::{FromRow, query, query_as, query_scalar};

/// Without its request and reply, which can be large.
#[derive(Clone, Default, FromRow)]
pub struct HeldRow {
    pub id: String,
    pub team: String,
    pub holder: String,
    pub asked_by: Option<String>,
    pub state: String,
    pub created_at: i64,
    pub deadline: i64,
    pub place: i64,
    pub decision: String,
    pub reason: String,
    pub effect: String,
    pub target: String,
    pub digest: String,
    pub summary: String,
    pub goal: Option<String>,
    pub intent: Option<String>,
    pub approver: Option<String>,
    pub comment: Option<String>,
    pub outcome: Option<String>,
    pub tries: i64,
}

macro_rules! columns {
    () => {
        "id, team, holder, asked_by, state, created_at, deadline, place, decision, reason, effect, target, digest, summary, \
         goal, intent, approver, comment, outcome, tries"
    };
}

macro_rules! select {
    ($rest:literal) => {
        concat!("SELECT ", columns!(), " FROM held WHERE ", $rest)
    };
}

/// Those that have not begun to run. The same call is a new one from then on.
pub(super) fn drop_calls(holder: &str, since: i64) -> Statement {
    let drop = query(
        "UPDATE held SET state = 'dropped', collected = 1 \
         WHERE holder = $1 AND created_at >= $2 AND state IN ('pending', 'held', 'released')",
    );
    drop.bind(holder).bind(since)
}

impl Catalog {
    /// Does nothing if the holder has that call waiting, or `most` others.
    pub async fn insert_held(&self, row: &HeldRow, request: &str, most: i64) -> Result<()> {
        let insert = query(
            "INSERT INTO held (id, team, holder, state, decision, reason, effect, target, digest, summary, asked_by, goal, \
             intent, created_at, tell_at, deadline, place, request) \
             SELECT $1, $2, $3, $4, $5, $6, $7, $8, $9, $10, $11, $12, $13, $14, $14, $15, $16, $17 \
             WHERE (SELECT COUNT(*) FROM held WHERE holder = $3 AND state IN ('pending', 'held')) < $18 ON CONFLICT DO NOTHING",
        );
        let HeldRow { id, team, holder, state, decision, reason, effect, target, digest, summary, .. } = row;
        let texts = [id, team, holder, state, decision, reason, effect, target, digest, summary];
        let insert = texts.into_iter().fold(insert, |insert, it| insert.bind(it));
        let insert = insert.bind(&row.asked_by).bind(&row.goal).bind(&row.intent).bind(row.created_at);
        self.run(insert.bind(row.deadline).bind(row.place).bind(request).bind(most)).await.map(drop)
    }

    pub async fn held(&self, id: &str) -> Result<Option<HeldRow>> {
        query_as(select!("id = $1")).bind(id).fetch_optional(&self.pool).await.map_err(database)
    }

    pub async fn uncollected(&self, holder: &str, digest: &str) -> Result<Option<String>> {
        let find = query_scalar("SELECT id FROM held WHERE holder = $1 AND digest = $2 AND collected = 0");
        find.bind(holder).bind(digest).fetch_optional(&self.pool).await.map_err(database)
    }

    /// The id of the holder's first call from that time on, whose reply it has not had.
    pub async fn held_since(&self, holder: &str, time: i64) -> Result<Option<String>> {
        let find = query_scalar(
            "SELECT id FROM held WHERE holder = $1 AND created_at >= $2 AND collected = 0 ORDER BY created_at LIMIT 1",
        );
        find.bind(holder).bind(time).fetch_optional(&self.pool).await.map_err(database)
    }

    /// The latest first.
    pub async fn awaited_targets(&self, holder: &str, limit: i64) -> Result<Vec<String>> {
        let list = query_scalar(
            "SELECT target FROM held WHERE holder = $1 AND collected = 0 ORDER BY created_at DESC LIMIT $2",
        );
        list.bind(holder).bind(limit).fetch_all(&self.pool).await.map_err(database)
    }

    pub async fn held_request(&self, id: &str) -> Result<String> {
        query_scalar("SELECT request FROM held WHERE id = $1")
            .bind(id)
            .fetch_one(&self.pool)
            .await
            .map_err(database)
    }

    /// Returns its reply, if it has one.
    pub async fn collect_held(&self, id: &str) -> Result<Option<String>> {
        let collect = query_scalar("UPDATE held SET collected = 1 WHERE id = $1 RETURNING reply");
        Ok(collect.bind(id).fetch_all(&self.pool).await.map_err(database)?.pop().flatten())
    }

    pub async fn list_held(
        &self,
        team: &str,
        state: Option<&str>,
        holder: Option<&str>,
        page: &Page,
    ) -> Result<Vec<HeldRow>> {
        let list = query_as(select!(
            "team = $1 AND state = COALESCE($2, state) AND holder = COALESCE($3, holder) AND (place, id) > ($4, $5) \
             ORDER BY place, id LIMIT $6"
        ));
        let list = list.bind(team).bind(state).bind(holder).bind(page.after.0).bind(&page.after.1);
        list.bind(page.limit).fetch_all(&self.pool).await.map_err(database)
    }

    /// Those that have not ended, oldest first.
    pub async fn open_calls_of(&self, holder: &str) -> Result<Vec<HeldRow>> {
        let list = query_as(select!(
            "holder = $1 AND state IN ('pending', 'held', 'released', 'running') ORDER BY created_at"
        ));
        list.bind(holder).fetch_all(&self.pool).await.map_err(database)
    }

    /// Returns false unless it was pending, and in time.
    pub async fn review_held(
        &self,
        id: &str,
        state: &str,
        approver: &str,
        comment: Option<&str>,
    ) -> Result<bool> {
        let review = query(
            "UPDATE held SET state = $2, approver = $3, comment = $4 WHERE id = $1 AND state = 'pending' AND deadline > $5",
        );
        Ok(self.run(review.bind(id).bind(state).bind(approver).bind(comment).bind(now())).await? == 1)
    }

    pub async fn drop_calls_since(&self, holder: &str, since: i64) -> Result<()> {
        self.run(drop_calls(holder, since)).await.map(drop)
    }

    /// Takes the holder's oldest released call, unless one of its calls is running.
    pub async fn claim_released(&self, holder: &str) -> Result<Option<HeldRow>> {
        let claim = query_as(concat!(
            "UPDATE held SET state = 'running', replica = $2 WHERE state = 'released' AND id = (SELECT id FROM held \
             WHERE holder = $1 AND state IN ('released', 'running') ORDER BY state DESC, created_at LIMIT 1) RETURNING ",
            columns!()
        ));
        Ok(claim.bind(holder).bind(&self.replica).fetch_all(&self.pool).await.map_err(database)?.pop())
    }

    /// For one that was running. A `reason` is that for which it waits again.
    pub async fn end_run(
        &self,
        id: &str,
        state: &str,
        reason: Option<&str>,
        outcome: Option<&str>,
        reply: Option<&str>,
    ) -> Result<()> {
        let end = query(
            "UPDATE held SET state = $2, reason = COALESCE($3, reason), outcome = $4, reply = $5, replica = NULL \
             WHERE id = $1 AND state IN ('running', 'unknown')",
        );
        self.run(end.bind(id).bind(state).bind(reason).bind(outcome).bind(reply)).await.map(drop)
    }

    /// Moves calls on as time, branches and dead replicas require. Returns the holders that have one released.
    pub async fn advance_held(&self) -> Result<Vec<String>> {
        let any = query_scalar(
            "SELECT id FROM held WHERE state IN ('pending', 'held', 'released', 'running') LIMIT 1",
        );
        if any.fetch_optional(&self.pool).await.map_err(database)?.is_none_or(|_: String| false) {
            return Ok(Vec::new());
        }
        for statement in [
            query("UPDATE held SET state = 'expired' WHERE state IN ('pending', 'held') AND deadline <= $1")
                .bind(now()),
            query(
                "UPDATE held SET state = 'unknown' WHERE state = 'running' AND replica NOT IN (SELECT id FROM replicas)",
            ),
            query(
                "UPDATE held SET state = 'dropped', collected = 1 WHERE state IN ('pending', 'held') AND effect <> 'read' \
                 AND EXISTS (SELECT 1 FROM sandboxes WHERE id = holder AND branch = 'abandoned')",
            ),
            query(
                "UPDATE held SET state = 'released' WHERE state = 'held' \
                 AND EXISTS (SELECT 1 FROM sandboxes WHERE id = holder AND branch = 'committed')",
            ),
        ] {
            self.run(statement).await?;
        }
        query_scalar("SELECT DISTINCT holder FROM held WHERE state = 'released'")
            .fetch_all(&self.pool)
            .await
            .map_err(database)
    }

    pub async fn calls_to_tell_of(&self, limit: i64) -> Result<Vec<HeldRow>> {
        let list = query_as(select!("state = 'pending' AND tell_at <= $1 ORDER BY tell_at LIMIT $2"));
        list.bind(now()).bind(limit).fetch_all(&self.pool).await.map_err(database)
    }

    /// Counts a try, and says when the next is due. Returns false if another replica has counted it.
    pub async fn note_telling(&self, id: &str, tries: i64, next: Option<i64>) -> Result<bool> {
        let note = query("UPDATE held SET tries = tries + 1, tell_at = $3 WHERE id = $1 AND tries = $2");
        Ok(self.run(note.bind(id).bind(tries).bind(next)).await? == 1)
    }

    pub async fn note_told(&self, id: &str) -> Result<()> {
        self.run(query("UPDATE held SET tell_at = NULL WHERE id = $1").bind(id)).await.map(drop)
    }

    pub async fn forget_held_before(&self, deadline: i64) -> Result<()> {
        let forget = query(
            "DELETE FROM held WHERE state IN ('done', 'denied', 'expired', 'dropped', 'unknown') AND deadline < $1",
        );
        self.run(forget.bind(deadline)).await.map(drop)
    }
}
