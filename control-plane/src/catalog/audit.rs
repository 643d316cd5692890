//! Each team's audit log: its lines, its signed ends, and how much of each spool is in it.

use super::{Catalog, database};
use crate::Result;
use coppice_gate::audit::{Decision, Outcome};
use sqlx::{Any, AssertSqlSafe, FromRow, Transaction, query, query_as};

const ROWS_AT_ONCE: usize = 64;

#[derive(Clone, FromRow)]
pub struct ChainRow {
    pub team: String,
    pub start_position: i64,
    pub start_hash: String,
    pub start_signature: String,
    pub end_position: i64,
    pub end_hash: String,
    pub end_signature: String,
}

/// A decision, and what has come of it so far.
pub struct Indexed {
    pub id: String,
    pub position: i64,
    pub created_at: i64,
    pub decision: Decision,
    pub outcome: Outcome,
}

/// One batch of a spool on its way into the log. Teams must be taken in the order of their ids.
pub struct Copying {
    transaction: Transaction<'static, Any>,
    spool: String,
}

enum Cell {
    Text(Option<String>),
    Number(Option<i64>),
}

fn text(text: &str) -> Cell {
    Cell::Text(Some(text.into()))
}

fn number(number: i64) -> Cell {
    Cell::Number(Some(number))
}

fn cells_of(outcome: Outcome) -> [Cell; 5] {
    let count = |count: Option<u64>| Cell::Number(count.map(|it| it as i64));
    let compensation = Cell::Text(outcome.compensation.map(|it| it.to_string()));
    [
        Cell::Text(outcome.text),
        Cell::Text(outcome.input_digest),
        count(outcome.input_bytes),
        count(outcome.tokens),
        compensation,
    ]
}

impl Copying {
    async fn execute(&mut self, sql: String, cells: impl IntoIterator<Item = Cell>) -> Result<()> {
        let statement = cells.into_iter().fold(query(AssertSqlSafe(sql)), |statement, cell| match cell {
            Cell::Text(text) => statement.bind(text),
            Cell::Number(number) => statement.bind(number),
        });
        statement.execute(&mut *self.transaction).await.map_err(database).map(drop)
    }

    /// In statements of a few sizes, so that each is planned once.
    async fn insert(&mut self, into: &str, ending: &str, mut rows: Vec<Vec<Cell>>) -> Result<()> {
        while let Some(width) = rows.first().map(Vec::len) {
            let count = 1 << rows.len().min(ROWS_AT_ONCE).ilog2();
            let tuple =
                |row| Vec::from_iter((1..=width).map(|at| format!("${}", row * width + at))).join(", ");
            let sql = format!(
                "INSERT INTO {into} VALUES ({}) {ending}",
                Vec::from_iter((0..count).map(tuple)).join("), (")
            );
            let cells = Vec::from_iter(rows.split_off(rows.len() - count).into_iter().flatten());
            self.execute(sql, cells).await?;
        }
        Ok(())
    }

    /// Locks the team's chain. `first` is that of a team which has none.
    pub async fn chain(&mut self, first: &ChainRow) -> Result<ChainRow> {
        let lock = query_as(
            "INSERT INTO chains VALUES ($1, 0, $2, $3, 0, $2, $4) ON CONFLICT (team) DO UPDATE SET team = $1 RETURNING *",
        );
        let lock = lock
            .bind(&first.team)
            .bind(&first.start_hash)
            .bind(&first.start_signature)
            .bind(&first.end_signature);
        Ok(lock.fetch_all(&mut *self.transaction).await.map_err(database)?.remove(0))
    }

    /// The last of the lines is at the chain's end.
    pub async fn append(&mut self, chain: &ChainRow, lines: Vec<String>) -> Result<()> {
        let positions = chain.end_position + 1 - lines.len() as i64..;
        let rows = positions
            .zip(lines)
            .map(|(position, line)| vec![text(&chain.team), number(position), Cell::Text(Some(line))]);
        self.insert(
            "audit",
            "ON CONFLICT (team, position) DO UPDATE SET line = excluded.line",
            rows.collect(),
        )
        .await?;
        let sql =
            "UPDATE chains SET end_position = $2, end_hash = $3, end_signature = $4 WHERE team = $1".into();
        self.execute(
            sql,
            [
                text(&chain.team),
                number(chain.end_position),
                text(&chain.end_hash),
                text(&chain.end_signature),
            ],
        )
        .await
    }

    pub async fn index_decisions(&mut self, team: &str, decisions: Vec<Indexed>) -> Result<()> {
        let row = |Indexed { id, position, created_at, decision: it, outcome }| {
            let own = [
                text(&id),
                text(team),
                number(position),
                text(&self.spool),
                text(&it.sandbox),
                number(created_at),
                text(&it.kind),
                text(&it.verdict),
                Cell::Text(it.effect.map(|it| it.name().into())),
                Cell::Text(it.approval),
                number((!it.marks.is_empty()).into()),
            ];
            own.into_iter().chain(cells_of(outcome)).collect()
        };
        let into = "decisions (id, team, position, spool, sandbox, created_at, kind, verdict, effect, approval, leaves_marks, \
                    outcome, input_digest, input_bytes, tokens, compensation)";
        let rows = decisions.into_iter().map(row).collect();
        self.insert(into, "ON CONFLICT DO NOTHING", rows).await
    }

    pub async fn index_outcome(&mut self, decision: &str, outcome: Outcome) -> Result<()> {
        let sql = "UPDATE decisions SET outcome = COALESCE($3, outcome), input_digest = COALESCE($4, input_digest), \
                   input_bytes = COALESCE($5, input_bytes), tokens = COALESCE($6, tokens), \
                   compensation = COALESCE($7, compensation) WHERE id = $1 AND spool = $2";
        let cells = [text(decision), text(&self.spool)].into_iter().chain(cells_of(outcome));
        self.execute(sql.into(), cells).await
    }

    pub async fn index_grant(&mut self, team: &str, digest: &str, position: i64) -> Result<()> {
        self.insert(
            "grant_records",
            "ON CONFLICT DO NOTHING",
            vec![vec![text(team), text(digest), number(position)]],
        )
        .await
    }

    pub async fn commit(self) -> Result<()> {
        self.transaction.commit().await.map_err(database)
    }
}

impl Catalog {
    /// How much has been copied, and the hash of the last line.
    pub async fn spool_end(&self, spool: &str) -> Result<Option<(i64, String)>> {
        let find = query_as("SELECT read_upto, hash FROM spools WHERE node = $1");
        find.bind(spool).fetch_optional(&self.pool).await.map_err(database)
    }

    /// `None` if another replica has copied from there meanwhile.
    pub async fn begin_copy(
        &self,
        spool: &str,
        from: i64,
        (to, hash): (i64, &str),
    ) -> Result<Option<Copying>> {
        let mut transaction = self.pool.begin().await.map_err(database)?;
        let advance = query(
            "INSERT INTO spools VALUES ($1, $3, $4) ON CONFLICT (node) DO UPDATE SET read_upto = $3, hash = $4 WHERE spools.read_upto = $2",
        );
        let advanced = advance
            .bind(spool)
            .bind(from)
            .bind(to)
            .bind(hash)
            .execute(&mut *transaction)
            .await
            .map_err(database)?;
        Ok((advanced.rows_affected() == 1).then(|| Copying { transaction, spool: spool.into() }))
    }

    pub async fn chain(&self, team: &str) -> Result<Option<ChainRow>> {
        query_as("SELECT * FROM chains WHERE team = $1")
            .bind(team)
            .fetch_optional(&self.pool)
            .await
            .map_err(database)
    }

    pub async fn chains(&self) -> Result<Vec<ChainRow>> {
        query_as("SELECT * FROM chains WHERE start_position < end_position")
            .fetch_all(&self.pool)
            .await
            .map_err(database)
    }

    /// Each with its position, from after one up to the other.
    pub async fn audit_lines(
        &self,
        team: &str,
        [after, upto]: [i64; 2],
        limit: i64,
    ) -> Result<Vec<(i64, String)>> {
        let list = query_as(
            "SELECT position, line FROM audit WHERE team = $1 AND position > $2 AND position <= $3 ORDER BY position LIMIT $4",
        );
        list.bind(team).bind(after).bind(upto).bind(limit).fetch_all(&self.pool).await.map_err(database)
    }

    /// Drops the lines up to the chain's new start, and what indexes them. `time` is that of the last one.
    pub async fn move_start(&self, chain: &ChainRow, time: i64) -> Result<()> {
        let mut transaction = self.pool.begin().await.map_err(database)?;
        let on = |sql| query(sql).bind(&chain.team).bind(chain.start_position);
        for statement in [
            on("UPDATE chains SET start_position = $2, start_hash = $3, start_signature = $4 WHERE team = $1 AND start_position < $2")
                .bind(&chain.start_hash)
                .bind(&chain.start_signature),
            on("DELETE FROM audit WHERE team = $1 AND position <= $2"),
            on("DELETE FROM grant_records WHERE team = $1 AND position <= $2"),
            on("DELETE FROM decisions WHERE team = $1 AND position <= $2 AND created_at <= $3").bind(time),
        ] {
            statement.execute(&mut *transaction).await.map_err(database)?;
        }
        transaction.commit().await.map_err(database)
    }
}
