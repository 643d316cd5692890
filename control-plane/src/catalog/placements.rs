//! Where sandboxes are. Each change names the epoch that it was decided on, so a late one does nothing.

use super::{Catalog, SandboxRow, Statement, database};
use crate::{Result, now};
use sqlx::{FromRow, query, query_as, query_scalar};

/// As much of a sandbox as a node's report is checked against.
#[derive(FromRow)]
pub struct Placed {
    pub id: String,
    pub team: String,
    pub epoch: i64,
    pub revision: i64,
    pub grant_revision: i64,
    pub fenced_at: Option<i64>,
    /// The catalog counts on the node to know it.
    pub is_expected: i64,
}

macro_rules! placed {
    ($rest:literal) => {
        concat!(
            "SELECT id, team, epoch, revision, grant_revision, fenced_at, CAST(CASE WHEN committed = 1 AND \
             (state = 'running' OR fenced_at IS NOT NULL) THEN 1 ELSE 0 END AS BIGINT) AS is_expected FROM sandboxes WHERE ",
            $rest
        )
    };
}

/// `fences` are for leased sandboxes, for others, and for those that write to a volume.
pub(super) fn lose(node: &str, fences: [i64; 3], why: &str) -> Statement {
    let lose = query(
        "UPDATE sandboxes SET state = 'lost', error_code = 'node_lost', error_message = $2, holds = 0, moving = leased, \
         waiting = 0, parked = 0, running_since = NULL, paused_at = NULL, deletes_at = NULL, fenced_at = CASE \
         WHEN EXISTS (SELECT 1 FROM mounts WHERE sandbox = sandboxes.id AND writes = 1) THEN $5 \
         WHEN leased = 1 THEN $3 ELSE $4 END WHERE node = $1 AND holds = 1 AND committed = 1",
    );
    fences.into_iter().fold(lose.bind(node).bind(why), |lose, time| lose.bind(time))
}

impl Catalog {
    pub async fn placed_on(&self, node: &str) -> Result<Vec<Placed>> {
        query_as(placed!("node = $1")).bind(node).fetch_all(&self.pool).await.map_err(database)
    }

    pub async fn placed_among(&self, node: &str, ids: &[&str]) -> Result<Vec<Placed>> {
        let mut placed = Vec::new();
        // One statement serves for any number, so it is planned once.
        for ids in ids.chunks(8) {
            let find = query_as(placed!("id IN ($2, $3, $4, $5, $6, $7, $8, $9) AND node || '' = $1"));
            let find = ids.iter().cycle().take(8).fold(find.bind(node), |find, id| find.bind(*id));
            placed.extend(find.fetch_all(&self.pool).await.map_err(database)?);
        }
        Ok(placed)
    }

    /// For one that is being created. Returns its new epoch, unless it has been deleted.
    pub async fn reseat(&self, id: &str, node: &str) -> Result<Option<i64>> {
        let update =
            query_scalar("UPDATE sandboxes SET node = $2, epoch = epoch + 1 WHERE id = $1 RETURNING epoch");
        Ok(update.bind(id).bind(node).fetch_all(&self.pool).await.map_err(database)?.pop())
    }

    /// Comes before a VM is started for a sandbox that has none. Returns false if the row has changed since.
    pub async fn claim_start(&self, row: &SandboxRow, node: &str) -> Result<bool> {
        let claim = query(
            "UPDATE sandboxes SET holds = 1, node = $4, epoch = epoch + CASE WHEN node = $4 AND fenced_at IS NULL THEN 0 ELSE 1 END, \
             fenced_at = NULL WHERE id = $1 AND epoch = $2 AND revision = $3 AND holds = 0 \
             AND (fenced_at IS NULL OR fenced_at <= (SELECT now FROM clock))",
        );
        Ok(self.run(claim.bind(&row.spec.id).bind(row.epoch).bind(row.revision).bind(node)).await? == 1)
    }

    /// For a start that was claimed and never asked of the node.
    pub async fn give_up_start(&self, id: &str, epoch: i64) -> Result<()> {
        let update =
            query("UPDATE sandboxes SET holds = 0 WHERE id = $1 AND epoch = $2 AND state <> 'running'");
        self.run(update.bind(id).bind(epoch)).await.map(drop)
    }

    pub async fn set_moving(&self, id: &str, moving: bool) -> Result<()> {
        let update = query("UPDATE sandboxes SET moving = $2 WHERE id = $1 AND moving <> $2");
        self.run(update.bind(id).bind(i64::from(moving))).await.map(drop)
    }

    /// Those that are moving or whose start has no known end, and those that a dead replica was creating.
    /// Each comes with whether it is committed.
    pub async fn sandboxes_in_doubt(&self) -> Result<Vec<(String, i64)>> {
        let list = query_as(
            "SELECT id, committed FROM sandboxes WHERE (committed = 0 OR moving = 1 OR (holds = 1 AND state <> 'running')) \
             AND (committed = 1 OR replica NOT IN (SELECT id FROM replicas)) AND COALESCE(fenced_at, 0) <= $1",
        );
        list.bind(now()).fetch_all(&self.pool).await.map_err(database)
    }

    /// Those that have a VM there, or may.
    pub async fn held_on(&self, node: &str) -> Result<Vec<String>> {
        let list =
            query_scalar("SELECT id FROM sandboxes WHERE node = $1 AND (holds = 1 OR fenced_at IS NOT NULL)");
        list.bind(node).fetch_all(&self.pool).await.map_err(database)
    }

    /// The booted snapshots that sandboxes would be restored from.
    pub async fn booted_to_restore(&self) -> Result<Vec<String>> {
        let list =
            query_scalar("SELECT DISTINCT booted FROM sandboxes WHERE leased = 1 AND booted IS NOT NULL");
        let keys: Vec<String> = list.fetch_all(&self.pool).await.map_err(database)?;
        Ok(keys.iter().filter_map(|key| Some(key.split_once('/')?.1.into())).collect())
    }
}
