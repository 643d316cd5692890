//! Rows of templates, of their names and of the pool sizes that are set for those.

use super::{Catalog, Page, database};
use crate::Result;
use sqlx::{FromRow, query, query_as, query_scalar};

#[derive(Clone, FromRow)]
pub struct TemplateRow {
    pub id: String,
    pub team: String,
    pub created_at: i64,
    pub disk_scope: String,
    pub disk: String,
    pub settings: String,
}

#[derive(FromRow)]
pub struct NameRow {
    pub name: String,
    pub template: String,
    pub asked_at: i64,
}

/// In its shape, 0 stands for the template's own.
#[derive(FromRow)]
pub struct PoolRow {
    pub team: String,
    pub name: String,
    pub cpus: i64,
    pub memory_bytes: i64,
    pub disk_bytes: i64,
    pub size: i64,
}

impl Catalog {
    /// It has no name yet, and is kept for as long as the build that made it runs.
    pub async fn put_template(&self, row: &TemplateRow) -> Result<()> {
        let put = query(
            "INSERT INTO templates (id, team, created_at, used_at, disk_scope, disk, settings) VALUES ($1, $2, $3, $3, $4, $5, $6) \
             ON CONFLICT (id) DO UPDATE SET used_at = $3",
        );
        let put = put
            .bind(&row.id)
            .bind(&row.team)
            .bind(row.created_at)
            .bind(&row.disk_scope)
            .bind(&row.disk)
            .bind(&row.settings);
        put.execute(&self.pool).await.map_err(database).map(drop)
    }

    /// Each name comes with the time that it was asked for, and moves unless a later request has moved it.
    pub async fn name_template(&self, team: &str, template: &str, names: &[(String, i64)]) -> Result<()> {
        let mut transaction = self.pool.begin().await.map_err(database)?;
        for (name, asked_at) in names {
            let name = query(
                "INSERT INTO template_names (team, name, template, asked_at) VALUES ($1, $2, $3, $4) \
                 ON CONFLICT (team, name) DO UPDATE SET template = $3, asked_at = $4 WHERE template_names.asked_at <= $4",
            )
            .bind(team)
            .bind(name);
            name.bind(template).bind(asked_at).execute(&mut *transaction).await.map_err(database)?;
        }
        transaction.commit().await.map_err(database)
    }

    pub async fn find_template(&self, team: &str, id_or_name: &str) -> Result<Option<TemplateRow>> {
        let find = query_as(
            "SELECT * FROM templates WHERE team = $1 \
             AND id = COALESCE((SELECT template FROM template_names WHERE team = $1 AND name = $2), $2)",
        );
        find.bind(team).bind(id_or_name).fetch_optional(&self.pool).await.map_err(database)
    }

    pub async fn names_of_template(&self, id: &str) -> Result<Vec<String>> {
        let names = query_scalar("SELECT name FROM template_names WHERE template = $1 ORDER BY name");
        names.bind(id).fetch_all(&self.pool).await.map_err(database)
    }

    /// `name` with any tag or none, or else every name. Oldest first.
    pub async fn template_names(&self, team: &str, name: Option<&str>) -> Result<Vec<NameRow>> {
        let list = query_as(
            "SELECT name, template, asked_at FROM template_names WHERE team = $1 \
             AND ($2 = '' OR name = $2 OR substr(name, 1, length($2) + 1) = $2 || ':') ORDER BY asked_at, name",
        );
        list.bind(team).bind(name.unwrap_or_default()).fetch_all(&self.pool).await.map_err(database)
    }

    /// Those that have a name.
    pub async fn list_templates(&self, team: &str, page: &Page) -> Result<Vec<TemplateRow>> {
        let list = query_as(
            "SELECT * FROM templates WHERE team = $1 AND (created_at, id) > ($2, $3) \
             AND EXISTS (SELECT 1 FROM template_names WHERE template = templates.id) ORDER BY created_at, id LIMIT $4",
        );
        self.page_of(list, team, page).await
    }

    pub async fn all_templates(&self) -> Result<Vec<TemplateRow>> {
        query_as("SELECT * FROM templates").fetch_all(&self.pool).await.map_err(database)
    }

    /// Their pools go with them.
    pub async fn remove_template_names(&self, team: &str, id_or_name: &str) -> Result<()> {
        let mut transaction = self.pool.begin().await.map_err(database)?;
        for statement in [
            "DELETE FROM pools WHERE team = $1 AND name IN (SELECT name FROM template_names WHERE team = $1 AND $2 IN (name, template))",
            "DELETE FROM template_names WHERE team = $1 AND $2 IN (name, template)",
        ] {
            query(statement)
                .bind(team)
                .bind(id_or_name)
                .execute(&mut *transaction)
                .await
                .map_err(database)?;
        }
        transaction.commit().await.map_err(database)
    }

    /// But for those that a create is still starting from.
    pub async fn remove_nameless_templates(&self, used_before: i64) -> Result<()> {
        let remove = query(
            "DELETE FROM templates WHERE used_at < $1 AND NOT EXISTS (SELECT 1 FROM template_names WHERE template = templates.id) \
             AND id NOT IN (SELECT template_id FROM sandboxes WHERE committed = 0)",
        );
        remove.bind(used_before).execute(&self.pool).await.map_err(database).map(drop)
    }

    /// Puts `new`, if there is one, in the place of the `old` rows.
    pub async fn replace_pools(&self, old: &[PoolRow], new: Option<&PoolRow>) -> Result<()> {
        const DELETE: &str = "DELETE FROM pools WHERE (team, name, cpus, memory_bytes, disk_bytes, size) = ($1, $2, $3, $4, $5, $6)";
        const INSERT: &str = "INSERT INTO pools (team, name, cpus, memory_bytes, disk_bytes, size) VALUES ($1, $2, $3, $4, $5, $6) \
                              ON CONFLICT (team, name, cpus, memory_bytes, disk_bytes) DO UPDATE SET size = $6";
        let mut transaction = self.pool.begin().await.map_err(database)?;
        let changes: Vec<_> =
            old.iter().map(|row| (DELETE, row)).chain(new.map(|row| (INSERT, row))).collect();
        for (statement, row) in changes {
            let change = query(statement)
                .bind(&row.team)
                .bind(&row.name)
                .bind(row.cpus)
                .bind(row.memory_bytes)
                .bind(row.disk_bytes);
            change.bind(row.size).execute(&mut *transaction).await.map_err(database)?;
        }
        transaction.commit().await.map_err(database)
    }

    pub async fn all_pools(&self) -> Result<Vec<PoolRow>> {
        query_as("SELECT * FROM pools").fetch_all(&self.pool).await.map_err(database)
    }
}
