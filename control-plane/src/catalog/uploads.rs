//! Rows of the uploads that replicas share.

use super::{Catalog, database};
use crate::{Result, now};
use sqlx::{FromRow, query, query_as, query_scalar};

#[derive(Default, FromRow)]
pub struct UploadRow {
    pub digest: String,
    /// Where its parts are in the store. A key's row has none.
    pub folder: String,
    pub parts: i64,
}

impl Catalog {
    pub async fn put_upload(&self, team: &str, name: &str, row: &UploadRow) -> Result<()> {
        let put = query(
            "INSERT INTO uploads (team, name, digest, folder, parts, used_at) VALUES ($1, $2, $3, $4, $5, $6) \
             ON CONFLICT (team, name) DO UPDATE SET digest = $3, folder = $4, parts = $5, used_at = $6",
        );
        self.run(put.bind(team).bind(name).bind(&row.digest).bind(&row.folder).bind(row.parts).bind(now()))
            .await
            .map(drop)
    }

    pub async fn use_upload(&self, team: &str, name: &str) -> Result<Option<UploadRow>> {
        let used = query_as(
            "UPDATE uploads SET used_at = $3 WHERE team = $1 AND name = $2 RETURNING digest, folder, parts",
        );
        Ok(used.bind(team).bind(name).bind(now()).fetch_all(&self.pool).await.map_err(database)?.pop())
    }

    /// Returns the folders of those that stay.
    pub async fn forget_uploads_before(&self, time: i64) -> Result<Vec<String>> {
        self.run(query("DELETE FROM uploads WHERE used_at < $1").bind(time)).await?;
        query_scalar("SELECT folder FROM uploads").fetch_all(&self.pool).await.map_err(database)
    }
}
