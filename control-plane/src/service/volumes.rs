//! Volumes: disks in the store that outlive the sandboxes that mount them.

use super::{Caller, Service, check, paging};
use crate::service::access::Role;
use crate::{
    Result,
    catalog::{Slot, VolumeRow},
    rfc3339,
};
use coppice_proto::{
    Code, Id, MAX_VOLUMES, api,
    node::{FormatRequest, SnapshotKey},
};
use std::{path::Path, sync::Arc};

const DEFAULT_BYTES: u64 = 8 << 30;
const MIN_BYTES: u64 = 64 << 20;
/// Covering one of these would break the guest.
const RESERVED: [&str; 3] = ["/proc", "/sys", "/dev"];

impl Caller {
    pub async fn create_volume(self, request: api::CreateVolumeRequest) -> Result<api::Volume> {
        self.need(Role::Member)?;
        self.once(request, async |caller, request| {
            caller.service.clone().change(caller.make_volume(request)).await
        })
        .await
    }

    async fn make_volume(self, request: api::CreateVolumeRequest) -> Result<api::Volume> {
        check::name(Some(&request.name))?;
        let bytes = check::disk("size", request.size_bytes.unwrap_or(DEFAULT_BYTES), MIN_BYTES)?;
        let (id, catalog) = (Id::random("vl").to_string(), &self.service.catalog);
        self.need_storage().await?;
        let (_, mut node) = self.service.any_node(&id).await?;

        let volume = Some(SnapshotKey { scope: self.team.clone(), id: id.clone() });
        let made = async {
            catalog.request_volume(&id, &self.team, &request.name, bytes).await?;
            node.format_volume(FormatRequest { volume, bytes }).await?;
            catalog.volume_ready(&id).await
        };
        if let Err(fault) = made.await {
            let undo = move |service: Arc<Service>| {
                let id = id.clone();
                async move { service.catalog.remove_volume(&id).await.map(drop) }
            };
            self.service.insist_soon(undo).await;
            return Err(fault);
        }
        self.get_volume(api::VolumeRef { volume: id }).await
    }

    async fn volume(&self, id_or_name: &str) -> Result<VolumeRow> {
        let found = if check::is_name(id_or_name) {
            self.service.catalog.find_volume(&self.team, id_or_name).await?
        } else {
            None
        };
        found.ok_or_else(|| Code::VolumeNotFound.because(format!("no volume {}", check::quoted(id_or_name))))
    }

    async fn describe_volume(&self, row: VolumeRow) -> Result<api::Volume> {
        let (writers, readers): (Vec<_>, Vec<_>) =
            self.service.catalog.mounts_of(&row.id).await?.into_iter().partition(|(_, writes)| *writes == 1);
        Ok(api::Volume {
            id: row.id,
            name: row.name,
            size_bytes: row.size_bytes as u64,
            writer: writers.into_iter().next().map(|(sandbox, _)| sandbox),
            readers: readers.into_iter().map(|(sandbox, _)| sandbox).collect(),
            created_at: rfc3339(row.created_at),
        })
    }

    pub async fn get_volume(self, request: api::VolumeRef) -> Result<api::Volume> {
        self.describe_volume(self.volume(&request.volume).await?).await
    }

    pub async fn list_volumes(self, request: api::ListVolumesRequest) -> Result<api::VolumeList> {
        let page = paging::page(request.page_size, request.page_token.as_deref())?;
        let mut rows = self.service.catalog.list_volumes(&self.team, &page).await?;
        let (next_page_token, mut volumes) =
            (paging::next_token(&mut rows, &page, |row| (row.created_at, &row.id)), Vec::new());
        for row in rows {
            volumes.push(self.describe_volume(row).await?);
        }
        Ok(api::VolumeList { volumes, next_page_token })
    }

    pub async fn delete_volume(self, request: api::VolumeRef) -> Result<api::Empty> {
        self.need(Role::Member)?;
        let VolumeRow { id, name, .. } = self.volume(&request.volume).await?;
        match self.service.catalog.remove_volume(&id).await? {
            None => Ok(api::Empty {}),
            Some(user) => {
                Err(Code::VolumeInUse.because(format!("sandbox {user} has volume {name}; remove that first")))
            }
        }
    }

    /// The slots that a snapshot brings, then those that were asked for.
    pub(super) async fn add_slots(&self, mut slots: Vec<Slot>, mounts: &[api::Mount]) -> Result<Vec<Slot>> {
        check::within("the number of volumes", slots.len() + mounts.len(), 0..=MAX_VOLUMES)?;
        let copied = slots.len();
        for mount in mounts {
            let (path, row) =
                (check::guest_path("a volume's path", &mount.path)?, self.volume(&mount.volume).await?);
            if path == "/" || RESERVED.iter().any(|reserved| Path::new(&path).starts_with(reserved)) {
                return Err(check::invalid(format!(
                    "a volume cannot be mounted at {}",
                    check::quoted(&path)
                )));
            }
            if let Some(covered) = slots.iter().find(|slot| Path::new(&slot.path).starts_with(&path)) {
                return Err(check::invalid(format!(
                    "volume {} would cover volume {}",
                    row.name, covered.name
                )));
            }
            if slots[copied..].iter().any(|slot| slot.id == row.id) {
                return Err(check::invalid(format!("volume {} is given twice", row.name)));
            }
            if mount.copy {
                return Err(check::invalid("copy is only for replies; a fork gets copies"));
            }
            slots.push(Slot {
                id: row.id,
                name: row.name,
                bytes: row.size_bytes as u64,
                path,
                read_only: mount.read_only,
            });
        }
        Ok(slots)
    }
}
