//! The cluster's certificate authorities, which the catalog keeps sealed, and rotating the gate's.

use super::{Caller, vault::Vault};
use crate::{Result, catalog::Catalog, rfc3339};
use coppice_gate::Authority;
use coppice_proto::{Code, Fault, api, node};

pub(super) const GATE: &str = "gate";

pub(super) fn internal(error: coppice_gate::SetupError) -> Fault {
    Code::Internal.because(error)
}

fn context(name: &str) -> String {
    format!("authority {name}")
}

/// As it is sealed, and opened. Its version is the time when it was made.
pub(super) async fn load(catalog: &Catalog, vault: &Vault, name: &str) -> Result<(String, node::Authority)> {
    let (sealed, created_at) = catalog.authority(name).await?.unwrap_or_default();
    let pem = vault.open(&context(name), &sealed).ok_or_else(|| {
        Code::InvalidArgument
            .because("the database was made with another master key; set server.master_key to that one")
    })?;
    Ok((sealed, node::Authority { pem, version: created_at as u64 }))
}

pub(super) async fn load_or_make(
    catalog: &Catalog,
    vault: &Vault,
    name: &str,
    make: impl FnOnce() -> Result<String>,
) -> Result<node::Authority> {
    if catalog.authority(name).await?.is_none() {
        catalog.replace_authority(name, "", &vault.seal(&context(name), &make()?)?).await?;
    }
    Ok(load(catalog, vault, name).await?.1)
}

impl Caller {
    pub async fn get_authority(self, _: api::Empty) -> Result<api::Authority> {
        let (_, stored) = load(&self.service.catalog, &self.service.vault, GATE).await?;
        let authority = Authority::from_pem(&stored.pem).map_err(internal)?;
        Ok(api::Authority {
            certificate: authority.certificate().into(),
            bridges: authority.bridges() as u32,
            created_at: rfc3339(stored.version as i64),
        })
    }

    pub async fn rotate_authority(self, request: api::RotateAuthorityRequest) -> Result<api::Authority> {
        self.need_operator()?;
        let service = self.service.clone();
        let rotate = async move {
            let (service, _alone) = (&self.service, self.service.lock("rotation".into()).await?);
            let (catalog, vault) = (&service.catalog, &service.vault);
            let (sealed, old) = load(catalog, vault, GATE).await?;
            let pem = if request.no_bridge {
                Authority::generate()
            } else {
                Authority::from_pem(&old.pem).and_then(|it| it.successor())
            };
            catalog
                .replace_authority(GATE, &sealed, &vault.seal(&context(GATE), &pem.map_err(internal)?)?)
                .await?;
            let new = &load(catalog, vault, GATE).await?.1;
            // A node that misses this gets it with its next orders.
            service
                .ask_each(&service.view.up(), |mut node| async move { node.set_authority(new.clone()).await })
                .await;
            self.clone().get_authority(api::Empty {}).await
        };
        service.change(rotate).await
    }
}
