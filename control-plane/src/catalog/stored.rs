//! Which snapshots, volumes and steps the store must hold, and which it may let go.

use super::{Catalog, database};
use crate::Result;
use sqlx::{query, query_as, query_scalar};

impl Catalog {
    /// The team and id of each.
    pub async fn durable_ids(&self) -> Result<Vec<(String, String)>> {
        let ids = query_as(
            "SELECT team, id FROM snapshots WHERE state = 'durable' \
             UNION ALL SELECT team, id FROM volumes WHERE state = 'ready' \
             UNION ALL SELECT team, id FROM steps WHERE state = 'ready'",
        );
        ids.fetch_all(&self.pool).await.map_err(database)
    }

    /// The team and id of each that has been removed, and is no sandbox's head.
    pub async fn removed_ids(&self) -> Result<Vec<(String, String)>> {
        let ids = query_as(
            "SELECT team, id FROM snapshots WHERE state = 'removed' \
             AND NOT EXISTS (SELECT 1 FROM sandboxes WHERE head = snapshots.id) \
             UNION ALL SELECT team, id FROM volumes WHERE state = 'removed' \
             UNION ALL SELECT team, id FROM steps WHERE state = 'removed'",
        );
        ids.fetch_all(&self.pool).await.map_err(database)
    }

    /// The ids of all that can have parcels.
    pub async fn parcel_owners(&self) -> Result<Vec<String>> {
        let ids = query_scalar(
            "SELECT id FROM teams WHERE removed = 0 UNION ALL SELECT id FROM tasks UNION ALL SELECT id FROM recordings \
             UNION ALL SELECT DISTINCT parcel FROM agent_versions WHERE component IS NOT NULL UNION ALL SELECT folder FROM uploads",
        );
        ids.fetch_all(&self.pool).await.map_err(database)
    }

    /// For those whose manifests are gone.
    pub async fn drop_removed(&self, removed: &[(String, String)]) -> Result<()> {
        for batch in removed.chunks(super::BATCH) {
            let mut transaction = self.pool.begin().await.map_err(database)?;
            for (_, id) in batch {
                for statement in [
                    "DELETE FROM snapshots WHERE id = $1",
                    "DELETE FROM volumes WHERE id = $1",
                    "DELETE FROM steps WHERE id = $1",
                ] {
                    query(statement).bind(id).execute(&mut *transaction).await.map_err(database)?;
                }
            }
            transaction.commit().await.map_err(database)?;
        }
        Ok(())
    }
}
