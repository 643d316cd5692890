//! Rows of volumes, and of which sandboxes have them mounted.

use super::{Catalog, NewSandbox, Page, database, naming};
use crate::{Result, now};
use coppice_proto::Code;
use serde::{Deserialize, Serialize};
use sqlx::{AnyConnection, FromRow, query, query_as, query_scalar};

#[derive(FromRow)]
pub struct VolumeRow {
    pub id: String,
    pub name: String,
    pub size_bytes: i64,
    pub created_at: i64,
}

/// One volume slot of a sandbox or snapshot. The volume itself may be gone.
#[derive(Clone, Serialize, Deserialize)]
pub struct Slot {
    pub id: String,
    pub name: String,
    pub bytes: u64,
    pub path: String,
    pub read_only: bool,
}

/// Takes the volumes that are not copies: for one writer, or for any number of readers.
pub(super) async fn mount_all(transaction: &mut AnyConnection, sandbox: &NewSandbox) -> Result<()> {
    for slot in sandbox.lineage.slots().iter().skip(sandbox.copied_slots as usize) {
        // The write locks the row, so that mounts of one volume take turns.
        let lock = query("UPDATE volumes SET state = state WHERE id = $1 AND state = 'ready'").bind(&slot.id);
        if lock.execute(&mut *transaction).await.map_err(database)?.rows_affected() == 0 {
            return Err(Code::VolumeNotFound.because(format!("volume {} has been removed", slot.name)));
        }
        let writes = i64::from(!slot.read_only);
        let rival = query_as(
            "SELECT sandbox, writes, (SELECT COUNT(*) FROM sandboxes WHERE id = sandbox) FROM mounts \
             WHERE volume = $1 AND writes + $2 > 0 LIMIT 1",
        );
        let rival: Option<(String, i64, i64)> =
            rival.bind(&slot.id).bind(writes).fetch_optional(&mut *transaction).await.map_err(database)?;
        if let Some((other, _, 0)) = rival {
            return Err(Code::VolumeInUse.because(format!(
                "sandbox {other} is being removed, and still has volume {} until that is saved",
                slot.name
            )));
        }
        if let Some((other, writes, _)) = rival {
            let doing = if writes == 1 { "writing" } else { "reading" };
            return Err(Code::VolumeInUse.because(format!(
                "sandbox {other} has volume {} for {doing}, until it is removed; a volume takes one writer or many readers",
                slot.name
            )));
        }
        let mount = query("INSERT INTO mounts (volume, sandbox, writes) VALUES ($1, $2, $3)");
        mount
            .bind(&slot.id)
            .bind(&sandbox.id)
            .bind(writes)
            .execute(&mut *transaction)
            .await
            .map_err(database)?;
    }
    Ok(())
}

impl Catalog {
    /// Comes before the formatting, so that a crash cannot leave a volume that the catalog has never heard of.
    pub async fn request_volume(&self, id: &str, team: &str, name: &str, size_bytes: u64) -> Result<()> {
        query("INSERT INTO volumes (id, team, name, size_bytes, created_at, replica) VALUES ($1, $2, $3, $4, $5, $6)")
            .bind(id)
            .bind(team)
            .bind(name)
            .bind(size_bytes as i64)
            .bind(now())
            .bind(&self.replica)
            .execute(&self.pool)
            .await
            .map_err(naming("volume", Some(name)))
            .map(drop)
    }

    pub async fn volume_ready(&self, id: &str) -> Result<()> {
        let update =
            query("UPDATE volumes SET state = 'ready' WHERE id = $1 AND state = 'requested'").bind(id);
        update.execute(&self.pool).await.map_err(database).map(drop)
    }

    pub async fn find_volume(&self, team: &str, id_or_name: &str) -> Result<Option<VolumeRow>> {
        let find =
            query_as("SELECT * FROM volumes WHERE state = 'ready' AND team = $1 AND (id = $2 OR name = $2)");
        find.bind(team).bind(id_or_name).fetch_optional(&self.pool).await.map_err(database)
    }

    pub async fn list_volumes(&self, team: &str, page: &Page) -> Result<Vec<VolumeRow>> {
        let list = query_as(
            "SELECT * FROM volumes WHERE state = 'ready' AND team = $1 AND (created_at, id) > ($2, $3) \
             ORDER BY created_at, id LIMIT $4",
        );
        self.page_of(list, team, page).await
    }

    /// Each sandbox that has the volume, and whether it writes.
    pub async fn mounts_of(&self, volume: &str) -> Result<Vec<(String, i64)>> {
        let mounts = query_as("SELECT sandbox, writes FROM mounts WHERE volume = $1 ORDER BY sandbox");
        mounts.bind(volume).fetch_all(&self.pool).await.map_err(database)
    }

    /// The sandboxes that have been deleted and still hold a volume, with their nodes. It leaves out
    /// those whose create is still going.
    pub async fn deleted_mounters(&self) -> Result<Vec<(String, String)>> {
        let ids = query_as(
            "SELECT DISTINCT sandbox, node FROM mounts WHERE node IS NOT NULL AND COALESCE(replica, '') NOT IN (SELECT id FROM replicas)",
        );
        ids.fetch_all(&self.pool).await.map_err(database)
    }

    /// Whether a deleted sandbox there still holds a volume.
    pub async fn is_saving_on(&self, node: &str) -> Result<bool> {
        let find = query("SELECT volume FROM mounts WHERE node = $1 LIMIT 1").bind(node);
        Ok(find.fetch_optional(&self.pool).await.map_err(database)?.is_some())
    }

    /// The team and id of each.
    pub async fn volumes_written_by(&self, sandbox: &str) -> Result<Vec<(String, String)>> {
        let list = query_as(
            "SELECT team, id FROM mounts JOIN volumes ON id = volume WHERE sandbox = $1 AND writes = 1",
        );
        list.bind(sandbox).fetch_all(&self.pool).await.map_err(database)
    }

    /// For a sandbox whose create has ended.
    pub async fn disown_mounts(&self, sandbox: &str) -> Result<()> {
        self.run(query("UPDATE mounts SET replica = NULL WHERE sandbox = $1").bind(sandbox)).await.map(drop)
    }

    pub async fn unmount_all(&self, sandbox: &str) -> Result<()> {
        let unmount = query("DELETE FROM mounts WHERE sandbox = $1").bind(sandbox);
        unmount.execute(&self.pool).await.map_err(database).map(drop)
    }

    /// Returns a sandbox that has it mounted, and then does nothing.
    pub async fn remove_volume(&self, id: &str) -> Result<Option<String>> {
        let mut transaction = self.pool.begin().await.map_err(database)?;
        let remove = query("UPDATE volumes SET state = 'removed', name = NULL WHERE id = $1").bind(id);
        remove.execute(&mut *transaction).await.map_err(database)?;
        let user = query_scalar("SELECT sandbox FROM mounts WHERE volume = $1 LIMIT 1").bind(id);
        match user.fetch_optional(&mut *transaction).await.map_err(database)? {
            None => transaction.commit().await.map_err(database).map(|()| None),
            user => Ok(user),
        }
    }

    pub async fn remove_unfinished_volumes(&self) -> Result<()> {
        let remove = query(
            "UPDATE volumes SET state = 'removed', name = NULL WHERE state = 'requested' AND replica NOT IN (SELECT id FROM replicas)",
        );
        remove.execute(&self.pool).await.map_err(database).map(drop)
    }
}
