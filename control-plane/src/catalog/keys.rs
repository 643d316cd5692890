//! Rows of keys.

use super::{CascadeRow, Catalog, Page, Statement, database};
use crate::{Result, now};
use sqlx::{FromRow, query, query_as, query_scalar};

#[derive(Clone, Default, FromRow)]
pub struct KeyRow {
    pub id: String,
    pub team: String,
    pub name: String,
    pub claim: Option<String>,
    pub role: String,
    pub ceiling: Option<String>,
    pub created_at: i64,
    pub expires_at: Option<i64>,
    pub revoked_at: Option<i64>,
    pub grant_revision: i64,
    pub history: String,
    pub awaited: String,
    /// These two are its team's.
    pub team_name: String,
    pub max_rate: Option<i64>,
}

macro_rules! select {
    ($rest:literal) => {
        concat!(
            "SELECT k.id, team, k.name, claim, role, ceiling, created_at, expires_at, revoked_at, grant_revision, history, \
             awaited, t.name AS team_name, max_rate FROM api_keys AS k JOIN teams AS t ON t.id = team WHERE ",
            $rest
        )
    };
}

impl KeyRow {
    /// Takes a team's name or id.
    pub fn is_of(&self, team: &[u8]) -> bool {
        team == self.team_name.as_bytes() || team == self.team.as_bytes()
    }
}

pub(super) fn insert(key: &KeyRow, sha256: Option<&str>, made_by: Option<&str>) -> Statement {
    let insert = query(
        "INSERT INTO api_keys (id, team, name, claim, role, ceiling, created_at, expires_at, sha256, made_by, history) \
         VALUES ($1, $2, $3, $4, $5, $6, $7, $8, $9, $10, $11) ON CONFLICT DO NOTHING",
    );
    let insert = insert.bind(&key.id).bind(&key.team).bind(&key.name).bind(&key.claim).bind(&key.role);
    insert
        .bind(&key.ceiling)
        .bind(key.created_at)
        .bind(key.expires_at)
        .bind(sha256)
        .bind(made_by)
        .bind(&key.history)
}

impl Catalog {
    /// Does nothing if a key has that hash.
    pub async fn insert_key(&self, key: &KeyRow, sha256: Option<&str>, made_by: Option<&str>) -> Result<()> {
        self.run(insert(key, sha256, made_by)).await.map(drop)
    }

    pub async fn key_of_hash(&self, sha256: &str) -> Result<Option<KeyRow>> {
        query_as(select!("sha256 = $1")).bind(sha256).fetch_optional(&self.pool).await.map_err(database)
    }

    pub async fn key(&self, id: &str) -> Result<Option<KeyRow>> {
        query_as(select!("k.id = $1")).bind(id).fetch_optional(&self.pool).await.map_err(database)
    }

    /// Oldest first.
    pub async fn keys_of_claims(&self) -> Result<Vec<KeyRow>> {
        let list = query_as(select!("claim IS NOT NULL AND revoked_at IS NULL ORDER BY created_at"));
        list.fetch_all(&self.pool).await.map_err(database)
    }

    pub async fn list_keys(&self, team: &str, page: &Page) -> Result<Vec<KeyRow>> {
        let list = query_as(select!(
            "team = $1 AND k.id LIKE 'ky%' AND (created_at, k.id) > ($2, $3) ORDER BY created_at, k.id LIMIT $4"
        ));
        self.page_of(list, team, page).await
    }

    /// With all that descend from it. Returns what must now cut their sandboxes down to `nothing`.
    pub async fn revoke_key(&self, id: &str, nothing: &str) -> Result<Vec<CascadeRow>> {
        let mut transaction = self.pool.begin().await.map_err(database)?;
        let revoke = query_scalar(
            "WITH RECURSIVE line (id) AS (SELECT id FROM api_keys WHERE id = $1 \
             UNION SELECT k.id FROM api_keys AS k JOIN line ON k.made_by = line.id) \
             UPDATE api_keys SET revoked_at = $2, grant_revision = grant_revision + 1 \
             WHERE id IN (SELECT id FROM line) AND revoked_at IS NULL RETURNING id",
        );
        let revoked: Vec<String> =
            revoke.bind(id).bind(now()).fetch_all(&mut *transaction).await.map_err(database)?;
        // It is the last change that any of them has.
        let cascades = Vec::from_iter(revoked.into_iter().map(|holder| CascadeRow {
            holder,
            revision: i64::MAX,
            grant_json: nothing.into(),
        }));
        for cascade in &cascades {
            for statement in [self.insert_cascade(cascade), super::held::drop_calls(&cascade.holder, 0)] {
                statement.execute(&mut *transaction).await.map_err(database)?;
            }
        }
        transaction.commit().await.map_err(database).map(|()| cascades)
    }
}
