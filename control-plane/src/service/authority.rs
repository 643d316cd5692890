//! The cluster's one certificate authority, which the catalog keeps sealed.

use super::{Caller, vault::Vault};
use crate::{Result, catalog::Catalog, rfc3339};
use coppice_gate::Authority;
use coppice_proto::{Code, Fault, api, node};
use std::path::Path;

const CONTEXT: &str = "authority";

/// The catalog and its vault. They open before the service starts, since a node needs the authority first.
pub struct Records {
    pub(super) catalog: Catalog,
    pub(super) vault: Vault,
}

struct Stored {
    sealed: String,
    created_at: i64,
    pem: String,
    authority: Authority,
}

fn internal(error: coppice_gate::SetupError) -> Fault {
    Code::Internal.because(error)
}

async fn load(catalog: &Catalog, vault: &Vault) -> Result<Stored> {
    let (sealed, created_at) = catalog.authority().await?.unwrap_or_default();
    let pem: String = vault
        .open(CONTEXT, &sealed)
        .ok_or_else(|| Code::Internal.because("the catalog was sealed under another master key"))?;
    Ok(Stored { sealed, created_at, authority: Authority::from_pem(&pem).map_err(internal)?, pem })
}

impl Records {
    /// Also returns the authority, which it makes the first time.
    pub async fn open(database: &Path, master_key: &[u8; 32]) -> Result<(Records, Authority)> {
        let (catalog, vault) = (Catalog::open_sqlite(database).await?, Vault::new(master_key));
        catalog
            .replace_authority("", &vault.seal(CONTEXT, &Authority::generate().map_err(internal)?)?)
            .await?;
        let authority = load(&catalog, &vault).await?.authority;
        Ok((Records { catalog, vault }, authority))
    }
}

impl Caller {
    pub async fn get_authority(self, _: api::Empty) -> Result<api::Authority> {
        let Stored { authority, created_at, .. } = load(&self.service.catalog, &self.service.vault).await?;
        Ok(api::Authority {
            certificate: authority.certificate().into(),
            bridges: authority.bridges() as u32,
            created_at: rfc3339(created_at),
        })
    }

    pub async fn rotate_authority(self, request: api::RotateAuthorityRequest) -> Result<api::Authority> {
        let service = self.service.clone();
        let rotate = async move {
            let (service, _alone) = (&self.service, self.service.rotating.lock().await);
            let old = load(&service.catalog, &service.vault).await?;
            let pem = if request.no_bridge { Authority::generate() } else { old.authority.successor() };
            service
                .catalog
                .replace_authority(&old.sealed, &service.vault.seal(CONTEXT, &pem.map_err(internal)?)?)
                .await?;
            let pem = load(&service.catalog, &service.vault).await?.pem;
            service.node().set_authority(node::Authority { pem }).await?;
            self.clone().get_authority(api::Empty {}).await
        };
        service.change(rotate).await
    }
}
