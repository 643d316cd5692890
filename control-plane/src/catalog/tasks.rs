//! Rows of tasks and of their rollouts. A task's row is locked before any of those.

use super::{Catalog, Page, database};
use crate::{Result, now};
use coppice_proto::Code;
use sqlx::{FromRow, query, query_as, query_scalar};

#[derive(Clone, Default, FromRow)]
pub struct TaskRow {
    pub id: String,
    pub team: String,
    pub created_at: i64,
    pub made_by: String,
    pub state: String,
    pub priority: i64,
    pub deadline: i64,
    pub command: String,
    pub request: String,
    pub size: i64,
    pub ended: i64,
    pub succeeded: i64,
    pub failed_starts: i64,
    pub problem: Option<String>,
    pub started_at: Option<i64>,
    pub ended_at: Option<i64>,
}

#[derive(Clone, FromRow)]
pub struct RolloutRow {
    pub number: i64,
    pub attempts: i64,
    pub sandbox: Option<String>,
    pub position: Option<i64>,
    pub result: Option<String>,
}

impl Catalog {
    /// It is refused if `most` of the team's tasks are queued.
    pub async fn insert_task(&self, task: &TaskRow, after: &[String], most: i64) -> Result<()> {
        let mut transaction = self.pool.begin().await.map_err(database)?;
        let insert = query(
            "INSERT INTO tasks (id, team, created_at, made_by, priority, deadline, command, request, size) \
             SELECT $1, $2, $3, $4, $5, $6, $7, $8, $9 WHERE (SELECT COUNT(*) FROM tasks WHERE team = $2 AND state = 'queued') < $10",
        );
        let insert = insert
            .bind(&task.id)
            .bind(&task.team)
            .bind(task.created_at)
            .bind(&task.made_by)
            .bind(task.priority);
        let insert =
            insert.bind(task.deadline).bind(&task.command).bind(&task.request).bind(task.size).bind(most);
        if insert.execute(&mut *transaction).await.map_err(database)?.rows_affected() == 0 {
            return Err(Code::Overloaded.because(format!("{most} of this team's tasks are queued")));
        }
        let rollouts = (0..task.size)
            .map(|it| query("INSERT INTO rollouts (task, number) VALUES ($1, $2)").bind(&task.id).bind(it));
        let wait = "INSERT INTO task_waits (task, earlier) VALUES ($1, $2) ON CONFLICT DO NOTHING";
        for statement in
            Vec::from_iter(rollouts.chain(after.iter().map(|it| query(wait).bind(&task.id).bind(it))))
        {
            statement.execute(&mut *transaction).await.map_err(database)?;
        }
        transaction.commit().await.map_err(database)
    }

    pub async fn task(&self, id: &str) -> Result<Option<TaskRow>> {
        query_as("SELECT * FROM tasks WHERE id = $1")
            .bind(id)
            .fetch_optional(&self.pool)
            .await
            .map_err(database)
    }

    pub async fn list_tasks(&self, team: &str, page: &Page) -> Result<Vec<TaskRow>> {
        let list = query_as(
            "SELECT * FROM tasks WHERE team = $1 AND (created_at, id) > ($2, $3) ORDER BY created_at, id LIMIT $4",
        );
        self.page_of(list, team, page).await
    }

    /// Whether any has not ended, or has left a sandbox.
    pub async fn has_open_tasks(&self) -> Result<bool> {
        let find = query(
            "SELECT id FROM tasks WHERE ended_at IS NULL UNION ALL SELECT task FROM rollouts WHERE has_sandbox = 1 AND position IS NOT NULL LIMIT 1",
        );
        Ok(find.fetch_optional(&self.pool).await.map_err(database)?.is_some())
    }

    /// Each with the state that it is to end in, and any task that it needed.
    pub async fn hopeless_tasks(&self) -> Result<Vec<(String, String, Option<String>)>> {
        let met = query(
            "DELETE FROM task_waits WHERE EXISTS (SELECT 1 FROM tasks WHERE id = earlier AND state = 'succeeded')",
        );
        self.run(met).await?;
        let list = query_as(
            "SELECT id, 'expired', NULL FROM tasks WHERE deadline <= $1 AND ended_at IS NULL UNION ALL \
             SELECT task, 'skipped', earlier FROM task_waits JOIN tasks ON id = earlier WHERE ended_at IS NOT NULL AND state <> 'succeeded'",
        );
        list.bind(now()).fetch_all(&self.pool).await.map_err(database)
    }

    /// Takes on what dead replicas had, and each team's first in line. Returns all that this replica has.
    pub async fn claim_tasks(&self) -> Result<Vec<String>> {
        for statement in [
            "UPDATE tasks SET replica = $1 WHERE replica IS NOT NULL AND replica NOT IN (SELECT id FROM replicas)",
            "UPDATE tasks SET replica = $1 WHERE replica IS NULL AND ended_at IS NULL AND id IN (SELECT (SELECT next.id FROM tasks AS next \
             WHERE next.team = teams.id AND next.state = 'queued' AND NOT EXISTS (SELECT 1 FROM task_waits WHERE task = next.id) \
             ORDER BY next.priority DESC, next.created_at LIMIT 1) FROM teams)",
        ] {
            self.run(query(statement).bind(&self.replica)).await?;
        }
        query_scalar("SELECT id FROM tasks WHERE replica = $1")
            .bind(&self.replica)
            .fetch_all(&self.pool)
            .await
            .map_err(database)
    }

    /// Puts a task that could not start back in line.
    pub async fn release_task(&self, id: &str, problem: &str, failed_starts: i64) -> Result<()> {
        let update = query(
            "UPDATE tasks SET replica = NULL, problem = $2, failed_starts = $4 WHERE id = $1 AND replica = $3 AND state = 'queued'",
        );
        self.run(update.bind(id).bind(problem).bind(&self.replica).bind(failed_starts)).await.map(drop)
    }

    /// Those from this position on, in that order, or with none those that have not ended.
    pub async fn rollouts(&self, task: &str, from: Option<i64>, limit: i64) -> Result<Vec<RolloutRow>> {
        let list = query_as(
            "SELECT * FROM rollouts WHERE task = $1 AND (position >= $2 OR ($2 IS NULL AND position IS NULL)) ORDER BY position, number LIMIT $3",
        );
        list.bind(task).bind(from).bind(limit).fetch_all(&self.pool).await.map_err(database)
    }

    pub async fn rollout(&self, task: &str, number: i64) -> Result<Option<RolloutRow>> {
        let find = query_as("SELECT * FROM rollouts WHERE task = $1 AND number = $2").bind(task).bind(number);
        find.fetch_optional(&self.pool).await.map_err(database)
    }

    /// Names the rollouts' next sandboxes, or counts an attempt once those `have_started`. Returns false if the task
    /// has ended, or is no longer this replica's.
    pub async fn assign_rollouts(
        &self,
        task: &str,
        sandboxes: &[(i64, String)],
        have_started: bool,
    ) -> Result<bool> {
        let mut transaction = self.pool.begin().await.map_err(database)?;
        let hold = match have_started {
            true => query(
                "UPDATE tasks SET state = 'running', problem = NULL, started_at = COALESCE(started_at, (SELECT now FROM clock)) \
                 WHERE id = $1 AND replica = $2",
            ),
            false => query("UPDATE tasks SET replica = $2 WHERE id = $1 AND replica = $2"),
        };
        if hold
            .bind(task)
            .bind(&self.replica)
            .execute(&mut *transaction)
            .await
            .map_err(database)?
            .rows_affected()
            == 0
        {
            return Ok(false);
        }
        for (number, sandbox) in sandboxes {
            let assign = query(
                "UPDATE rollouts SET sandbox = $3, has_sandbox = 1, attempts = attempts + $4 WHERE task = $1 AND number = $2",
            );
            let assign = assign.bind(task).bind(number).bind(sandbox).bind(i64::from(have_started));
            assign.execute(&mut *transaction).await.map_err(database)?;
        }
        transaction.commit().await.map_err(database).map(|()| true)
    }

    /// Does nothing if it has ended, or the task is no longer this replica's. The last one ends the task.
    pub async fn end_rollout(
        &self,
        task: &str,
        number: i64,
        result: &str,
        [succeeded, lost]: [bool; 2],
    ) -> Result<()> {
        let mut transaction = self.pool.begin().await.map_err(database)?;
        let count = query(
            "UPDATE tasks SET ended = ended + 1, succeeded = succeeded + $2, lost = lost + $3 WHERE id = $1 AND replica = $4",
        );
        let end = query(
            "UPDATE rollouts SET result = $3, position = (SELECT ended FROM tasks WHERE id = $1) WHERE task = $1 AND number = $2 AND position IS NULL",
        );
        let count = count.bind(task).bind(i64::from(succeeded)).bind(i64::from(lost)).bind(&self.replica);
        for statement in [count, end.bind(task).bind(number).bind(result)] {
            if statement.execute(&mut *transaction).await.map_err(database)?.rows_affected() == 0 {
                return Ok(());
            }
        }
        let close = query(
            "UPDATE tasks SET replica = NULL, ended_at = $2, state = CASE WHEN succeeded = size THEN 'succeeded' \
             WHEN succeeded + lost = size THEN 'lost' ELSE 'failed' END WHERE id = $1 AND ended = size",
        );
        close.bind(task).bind(now()).execute(&mut *transaction).await.map_err(database)?;
        transaction.commit().await.map_err(database)
    }

    /// With the rollouts that are left. Does nothing if it has ended.
    pub async fn end_task(&self, id: &str, state: &str, problem: Option<&str>) -> Result<()> {
        let mut transaction = self.pool.begin().await.map_err(database)?;
        let end = query_scalar(
            "UPDATE tasks SET state = $2, problem = COALESCE($3, problem), ended_at = $4, replica = NULL WHERE id = $1 AND ended_at IS NULL RETURNING ended",
        );
        let ended: Vec<i64> = end
            .bind(id)
            .bind(state)
            .bind(problem)
            .bind(now())
            .fetch_all(&mut *transaction)
            .await
            .map_err(database)?;
        let Some(ended) = ended.first() else { return Ok(()) };
        let number = query(
            "UPDATE rollouts SET position = $2 + rest.place FROM (SELECT number AS which, ROW_NUMBER() OVER (ORDER BY number) AS place \
             FROM rollouts WHERE task = $1 AND position IS NULL) AS rest WHERE task = $1 AND number = rest.which",
        );
        for statement in [
            number.bind(id).bind(ended),
            query("UPDATE tasks SET ended = size WHERE id = $1").bind(id),
            query("DELETE FROM task_waits WHERE task = $1").bind(id),
        ] {
            statement.execute(&mut *transaction).await.map_err(database)?;
        }
        transaction.commit().await.map_err(database)
    }

    /// The task and sandbox of each rollout that has ended, and may still have that.
    pub async fn spent_sandboxes(&self) -> Result<Vec<(String, String)>> {
        let list =
            query_as("SELECT task, sandbox FROM rollouts WHERE has_sandbox = 1 AND position IS NOT NULL");
        list.fetch_all(&self.pool).await.map_err(database)
    }

    pub async fn cleared_sandbox(&self, task: &str, sandbox: &str) -> Result<()> {
        self.run(
            query("UPDATE rollouts SET has_sandbox = 0 WHERE task = $1 AND sandbox = $2")
                .bind(task)
                .bind(sandbox),
        )
        .await
        .map(drop)
    }

    pub async fn forget_tasks_before(&self, time: i64) -> Result<()> {
        self.run(query("DELETE FROM tasks WHERE ended_at < $1").bind(time)).await.map(drop)
    }
}
