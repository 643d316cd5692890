//! Settings that are stored whole, each under a team and a name.

use super::{Catalog, database};
use crate::Result;
use sqlx::{query, query_scalar};

impl Catalog {
    pub async fn document(&self, team: &str, name: &str) -> Result<Option<String>> {
        let find = query_scalar("SELECT text FROM documents WHERE team = $1 AND name = $2");
        find.bind(team).bind(name).fetch_optional(&self.pool).await.map_err(database)
    }

    /// With no text, it removes it.
    pub async fn put_document(&self, team: &str, name: &str, text: Option<&str>) -> Result<()> {
        let statement = match text {
            Some(text) => query(
                "INSERT INTO documents VALUES ($2, $3, $1) ON CONFLICT (team, name) DO UPDATE SET text = $1",
            )
            .bind(text),
            None => query("DELETE FROM documents WHERE team = $1 AND name = $2"),
        };
        self.run(statement.bind(team).bind(name)).await.map(drop)
    }
}
