//! Who has delegated to whom, and what each has spent of its budget.

use super::{Catalog, Statement, database};
use crate::{Result, now};
use sqlx::{FromRow, query, query_as, query_scalar};

/// Requests, tokens, millionths of a dollar, and irreversible effects.
pub type Amounts<T> = [T; 4];

#[derive(FromRow)]
pub struct AccountRow {
    pub id: String,
    pub created_at: i64,
    max_requests: Option<i64>,
    max_tokens: Option<i64>,
    max_usd: Option<i64>,
    max_irreversible: Option<i64>,
    spent_requests: i64,
    spent_tokens: i64,
    spent_usd: i64,
    spent_irreversible: i64,
}

impl AccountRow {
    pub fn limits(&self) -> Amounts<Option<u64>> {
        [self.max_requests, self.max_tokens, self.max_usd, self.max_irreversible]
            .map(|it| it.map(|it| it as u64))
    }

    pub fn spent(&self) -> Amounts<u64> {
        [self.spent_requests, self.spent_tokens, self.spent_usd, self.spent_irreversible].map(|it| it as u64)
    }

    pub fn left(&self) -> Amounts<u64> {
        std::array::from_fn(|at| {
            self.limits()[at].map_or(u64::MAX, |limit| limit.saturating_sub(self.spent()[at]))
        })
    }
}

/// A row that is there keeps its parent and what it has spent.
pub(super) fn put(id: &str, parent: Option<&str>, limits: Amounts<Option<u64>>) -> Statement {
    let put = query(
        "INSERT INTO holders (id, parent, created_at, max_requests, max_tokens, max_usd, max_irreversible) \
         VALUES ($1, $2, $3, $4, $5, $6, $7) \
         ON CONFLICT (id) DO UPDATE SET max_requests = $4, max_tokens = $5, max_usd = $6, max_irreversible = $7",
    );
    limits.into_iter().fold(put.bind(id).bind(parent).bind(now()), |put, it| put.bind(it.map(|it| it as i64)))
}

/// Only what has a limit is counted. `$6` lets it go past that.
macro_rules! charge {
    ($($name:literal $amount:literal)*) => {
        concat!(
            "UPDATE holders SET ",
            $("spent_", $name, " = CASE WHEN max_", $name, " IS NULL THEN spent_", $name, " WHEN spent_", $name, " + ", $amount,
              " < 0 THEN 0 ELSE spent_", $name, " + ", $amount, " END, ",)*
            "created_at = created_at WHERE id = $1",
            $(" AND ($6 = 1 OR ", $amount, " = 0 OR max_", $name, " IS NULL OR spent_", $name, " + ", $amount, " <= max_", $name, ")",)*
        )
    };
}

impl Catalog {
    /// Comes before their own rows, so that a cascade which finds one of those finds this.
    pub async fn insert_holders(
        &self,
        ids: &[&str],
        parent: Option<&str>,
        limits: Amounts<Option<u64>>,
    ) -> Result<()> {
        let mut transaction = self.pool.begin().await.map_err(database)?;
        let root = query("INSERT INTO holders (id, created_at) VALUES ($1, $2) ON CONFLICT DO NOTHING");
        let root = parent.map(|parent| root.bind(parent).bind(now()));
        for statement in Vec::from_iter(root.into_iter().chain(ids.iter().map(|id| put(id, parent, limits))))
        {
            statement.execute(&mut *transaction).await.map_err(database)?;
        }
        transaction.commit().await.map_err(database)
    }

    /// The holder's own first, and then each one's parent's.
    pub async fn line_of(&self, holder: &str) -> Result<Vec<AccountRow>> {
        let line = query_as(
            "WITH RECURSIVE line (id, depth) AS (SELECT id, 0 FROM holders WHERE id = $1 \
             UNION ALL SELECT parent, depth + 1 FROM holders JOIN line ON holders.id = line.id WHERE parent IS NOT NULL) \
             SELECT holders.* FROM line JOIN holders ON holders.id = line.id ORDER BY depth",
        );
        line.bind(holder).fetch_all(&self.pool).await.map_err(database)
    }

    pub async fn children_of(&self, holder: &str) -> Result<Vec<String>> {
        query_scalar("SELECT id FROM holders WHERE parent = $1")
            .bind(holder)
            .fetch_all(&self.pool)
            .await
            .map_err(database)
    }

    /// Charges all of them, in the order of a line, or none. Returns false if one cannot bear it, unless `is_owed`.
    pub async fn charge(
        &self,
        accounts: &[AccountRow],
        amounts: Amounts<i64>,
        is_owed: bool,
    ) -> Result<bool> {
        let _turn = self.burst_turn().await;
        let mut transaction = self.pool.begin().await.map_err(database)?;
        for account in accounts {
            let charge = query(charge!("requests" "$2" "tokens" "$3" "usd" "$4" "irreversible" "$5"))
                .bind(&account.id);
            let charge =
                amounts.into_iter().fold(charge, |charge, it| charge.bind(it)).bind(i64::from(is_owed));
            if charge.execute(&mut *transaction).await.map_err(database)?.rows_affected() == 0 {
                return Ok(false);
            }
        }
        transaction.commit().await.map_err(database).map(|()| true)
    }

    /// Those from before `time` that are gone and have no heirs. Returns how many that was.
    pub async fn forget_holders(&self, time: i64) -> Result<u64> {
        let forget = query(
            "DELETE FROM holders WHERE created_at < $1 AND NOT EXISTS (SELECT 1 FROM sandboxes WHERE id = holders.id) \
             AND NOT EXISTS (SELECT 1 FROM api_keys WHERE id = holders.id) \
             AND NOT EXISTS (SELECT 1 FROM holders AS heir WHERE heir.parent = holders.id)",
        );
        let forgotten = self.run(forget.bind(time)).await?;
        let changes =
            query("DELETE FROM grant_changes WHERE NOT EXISTS (SELECT 1 FROM holders WHERE id = holder)");
        self.run(changes).await.map(|_| forgotten)
    }
}
