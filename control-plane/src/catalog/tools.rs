//! Rows of tool servers, and of how often each tool has been called.

use super::{Catalog, database};
use crate::Result;
use sqlx::{FromRow, query, query_as};

#[derive(Clone, Default, FromRow)]
pub struct ToolServerRow {
    pub team: String,
    pub name: String,
    pub spec: String,
    pub accepted: String,
    pub offered: String,
    pub process: Option<String>,
    pub template: Option<String>,
}

impl Catalog {
    pub async fn put_tool_server(&self, row: &ToolServerRow) -> Result<()> {
        let put = query(
            "INSERT INTO tool_servers VALUES ($1, $2, $3, $4, $5, $6, $7) \
             ON CONFLICT (team, name) DO UPDATE SET spec = $3, accepted = $4, offered = $5, process = $6, template = $7",
        );
        let put = put.bind(&row.team).bind(&row.name).bind(&row.spec).bind(&row.accepted);
        self.run(put.bind(&row.offered).bind(&row.process).bind(&row.template)).await.map(drop)
    }

    /// Unless its settings have changed since `row` was read.
    pub async fn note_offer(&self, row: &ToolServerRow, offered: &str) -> Result<()> {
        let set = query("UPDATE tool_servers SET offered = $4 WHERE team = $1 AND name = $2 AND spec = $3");
        self.run(set.bind(&row.team).bind(&row.name).bind(&row.spec).bind(offered)).await.map(drop)
    }

    pub async fn note_tool_process(&self, row: &ToolServerRow, process: &str) -> Result<()> {
        let set = query("UPDATE tool_servers SET process = $3 WHERE team = $1 AND name = $2");
        self.run(set.bind(&row.team).bind(&row.name).bind(process)).await.map(drop)
    }

    pub async fn tool_server(&self, team: &str, name: &str) -> Result<Option<ToolServerRow>> {
        let find = query_as("SELECT * FROM tool_servers WHERE team = $1 AND name = $2");
        find.bind(team).bind(name).fetch_optional(&self.pool).await.map_err(database)
    }

    pub async fn tool_servers(&self, team: &str) -> Result<Vec<ToolServerRow>> {
        let list = query_as("SELECT * FROM tool_servers WHERE team = $1 ORDER BY name");
        list.bind(team).fetch_all(&self.pool).await.map_err(database)
    }

    pub async fn delete_tool_server(&self, team: &str, name: &str) -> Result<()> {
        self.run(query("DELETE FROM tool_servers WHERE team = $1 AND name = $2").bind(team).bind(name))
            .await
            .map(drop)
    }

    /// Takes `span` of the tool's time, of which `saved` can be saved up. Returns whether it had that.
    pub async fn spend_tool_rate(&self, team: &str, tool: &str, span: i64, saved: i64) -> Result<bool> {
        let spend = query(
            "INSERT INTO tool_rates VALUES ($1, $2, (SELECT now FROM clock) - $4 + $3) \
             ON CONFLICT (team, tool) DO UPDATE SET spent_until = CASE WHEN tool_rates.spent_until + $3 > excluded.spent_until \
             THEN tool_rates.spent_until + $3 ELSE excluded.spent_until END \
             WHERE tool_rates.spent_until + $3 <= excluded.spent_until + $4 - $3",
        );
        Ok(self.run(spend.bind(team).bind(tool).bind(span).bind(saved)).await? == 1)
    }
}
