//! Finding decisions in the audit log. What each says comes from its line, and only its outcome from the index.

use super::{Catalog, Page, database};
use crate::Result;
use sqlx::{FromRow, query, query_as, query_scalar};

#[derive(FromRow)]
pub struct DecisionRow {
    pub id: String,
    pub created_at: i64,
    pub line: String,
    pub outcome: Option<String>,
    pub input_digest: Option<String>,
    pub input_bytes: Option<i64>,
    pub tokens: Option<i64>,
    pub compensation: Option<String>,
    pub compensated: i64,
}

#[derive(Clone, Copy, Default)]
pub struct Filter<'a> {
    pub sandbox: Option<&'a str>,
    pub kind: Option<&'a str>,
    pub verdict: Option<&'a str>,
    pub newest_first: bool,
}

/// Which of a caller's decisions are wanted.
#[derive(Clone, Copy)]
pub enum Latest {
    Any,
    /// Those that changed the world.
    Effects,
    /// Those that gave it something.
    Inputs,
    Marking,
}

macro_rules! select {
    ($($rest:literal),*) => {
        concat!(
            "SELECT id, created_at, line, outcome, input_digest, input_bytes, tokens, compensation, compensated \
             FROM decisions AS d JOIN audit AS a ON a.team = d.team AND a.position = d.position WHERE d.team = $1 AND ",
            $($rest),*
        )
    };
}

/// An empty `$2` stands for the whole team, which has an index of its own.
macro_rules! of {
    ($sandbox:expr, $rest:literal) => {
        query_as(if $sandbox.is_some() {
            select!("sandbox = $2 AND ", $rest)
        } else {
            select!("$2 = '' AND ", $rest)
        })
    };
}

impl Catalog {
    pub async fn list_decisions(
        &self,
        team: &str,
        filter: Filter<'_>,
        page: &Page,
    ) -> Result<Vec<DecisionRow>> {
        let list = match filter.newest_first {
            false => of!(
                filter.sandbox,
                "(created_at, id) > ($3, $4) AND kind = COALESCE($5, kind) AND verdict = COALESCE($6, verdict) ORDER BY created_at, id LIMIT $7"
            ),
            true => of!(
                filter.sandbox,
                "(created_at, id) < ($3, $4) AND kind = COALESCE($5, kind) AND verdict = COALESCE($6, verdict) ORDER BY created_at DESC, id DESC LIMIT $7"
            ),
        };
        let list =
            list.bind(team).bind(filter.sandbox.unwrap_or_default()).bind(page.after.0).bind(&page.after.1);
        list.bind(filter.kind)
            .bind(filter.verdict)
            .bind(page.limit)
            .fetch_all(&self.pool)
            .await
            .map_err(database)
    }

    /// Newest first, of those from `since` on that come before the page's place.
    pub async fn latest_decisions(
        &self,
        team: &str,
        sandbox: Option<&str>,
        which: Latest,
        since: i64,
        page: &Page,
    ) -> Result<Vec<DecisionRow>> {
        let list = of!(
            sandbox,
            "created_at >= $3 AND (created_at, id) < ($4, $5) AND ($6 = 0 OR ($6 = 1 AND verdict = 'allow' AND effect <> 'read') \
             OR ($6 = 2 AND input_digest IS NOT NULL) OR ($6 = 3 AND leaves_marks = 1)) ORDER BY created_at DESC, id DESC LIMIT $7"
        );
        let list = list
            .bind(team)
            .bind(sandbox.unwrap_or_default())
            .bind(since)
            .bind(page.after.0)
            .bind(&page.after.1);
        list.bind(which as i64).bind(page.limit).fetch_all(&self.pool).await.map_err(database)
    }

    pub async fn decision(&self, team: &str, id: &str) -> Result<Option<DecisionRow>> {
        query_as(select!("id = $2")).bind(team).bind(id).fetch_optional(&self.pool).await.map_err(database)
    }

    pub async fn decisions_about(&self, team: &str, approval: &str, limit: i64) -> Result<Vec<DecisionRow>> {
        let list = query_as(select!("approval = $2 ORDER BY created_at + 0 DESC LIMIT $3"));
        list.bind(team).bind(approval).bind(limit).fetch_all(&self.pool).await.map_err(database)
    }

    /// Newest first: those of an agent, and of all that descends from it, that can still be undone.
    pub async fn compensatable(&self, team: &str, agent: &str, limit: i64) -> Result<Vec<DecisionRow>> {
        let list = query_as(select!(
            "sandbox IN (WITH RECURSIVE line (id) AS (SELECT id FROM agents WHERE id = $2 ",
            "UNION SELECT h.id FROM holders AS h JOIN line ON h.parent = line.id) SELECT id FROM line) ",
            "AND compensation IS NOT NULL AND compensated = 0 ORDER BY created_at + 0 DESC LIMIT $3"
        ));
        list.bind(team).bind(agent).bind(limit).fetch_all(&self.pool).await.map_err(database)
    }

    /// Newest first: those of a tree's sandboxes, and of any that is gone and has left a snapshot in it or descends from one of those.
    pub async fn effects_of_family(&self, team: &str, family: &str, limit: i64) -> Result<Vec<DecisionRow>> {
        let list = query_as(select!(
            "sandbox IN (WITH RECURSIVE line (id) AS (SELECT id FROM ",
            "(SELECT id FROM sandboxes WHERE family = $2 UNION SELECT sandbox FROM snapshots WHERE family = $2) AS known ",
            "UNION SELECT h.id FROM holders AS h JOIN line ON h.parent = line.id WHERE h.id LIKE 'sb%' ",
            "AND NOT EXISTS (SELECT 1 FROM sandboxes WHERE id = h.id)) SELECT id FROM line) ",
            "AND verdict = 'allow' AND effect <> 'read' ORDER BY created_at + 0 DESC LIMIT $3"
        ));
        list.bind(team).bind(family).bind(limit).fetch_all(&self.pool).await.map_err(database)
    }

    /// The line that holds the grant.
    pub async fn grant_record(&self, team: &str, digest: &str) -> Result<Option<String>> {
        let find = query_scalar(
            "SELECT line FROM grant_records AS g JOIN audit AS a ON a.team = g.team AND a.position = g.position \
             WHERE g.team = $1 AND digest = $2 ORDER BY g.position LIMIT 1",
        );
        find.bind(team).bind(digest).fetch_optional(&self.pool).await.map_err(database)
    }

    /// Returns false if it was so already.
    pub async fn set_compensated(&self, id: &str, is_compensated: bool) -> Result<bool> {
        let set = query("UPDATE decisions SET compensated = $2 WHERE id = $1 AND compensated <> $2");
        Ok(self.run(set.bind(id).bind(i64::from(is_compensated))).await? == 1)
    }
}
