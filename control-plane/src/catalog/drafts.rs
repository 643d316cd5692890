//! Rows of builds that were announced before their steps were known.

use super::{Catalog, database};
use crate::Result;
use sqlx::{FromRow, query, query_as};

#[derive(FromRow)]
pub struct DraftRow {
    pub id: String,
    pub created_at: i64,
    pub name: String,
    pub request: String,
    pub build: Option<String>,
}

impl Catalog {
    pub async fn put_draft(&self, team: &str, row: &DraftRow) -> Result<()> {
        let put =
            query("INSERT INTO drafts (id, team, created_at, name, request) VALUES ($1, $2, $3, $4, $5)");
        let put = put.bind(&row.id).bind(team).bind(row.created_at).bind(&row.name).bind(&row.request);
        put.execute(&self.pool).await.map_err(database).map(drop)
    }

    pub async fn draft_started(&self, id: &str, build: &str) -> Result<()> {
        let set = query("UPDATE drafts SET build = $2 WHERE id = $1 AND build IS NULL").bind(id).bind(build);
        set.execute(&self.pool).await.map_err(database).map(drop)
    }

    pub async fn find_draft(&self, team: &str, id: &str) -> Result<Option<DraftRow>> {
        let find = query_as("SELECT * FROM drafts WHERE team = $1 AND id = $2").bind(team).bind(id);
        find.fetch_optional(&self.pool).await.map_err(database)
    }

    /// Newest first.
    pub async fn drafts_of_name(&self, team: &str, name: &str) -> Result<Vec<DraftRow>> {
        let list = query_as(
            "SELECT * FROM drafts WHERE team = $1 AND name = $2 ORDER BY created_at DESC, id LIMIT 1000",
        );
        list.bind(team).bind(name).fetch_all(&self.pool).await.map_err(database)
    }

    pub async fn remove_drafts(&self, team: &str, name: &str) -> Result<()> {
        let remove = query("DELETE FROM drafts WHERE team = $1 AND name = $2").bind(team).bind(name);
        remove.execute(&self.pool).await.map_err(database).map(drop)
    }

    pub async fn forget_drafts_before(&self, time: i64) -> Result<()> {
        let forget = query("DELETE FROM drafts WHERE created_at < $1").bind(time);
        forget.execute(&self.pool).await.map_err(database).map(drop)
    }
}
