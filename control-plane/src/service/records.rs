//! The catalog and its vault, for those who have no running service: a server that is starting, and operators' tools.

use super::{
    authority, keys,
    store::{COLLECTION, LAST_BEGUN},
    vault::Vault,
};
use crate::{
    Result,
    catalog::{Catalog, Database},
};
use coppice_proto::{Code, node};
use std::time::Duration;

const TICK: Duration = Duration::from_millis(500);

pub struct Records {
    pub(super) catalog: Catalog,
    pub(super) vault: Vault,
    pub(super) authority: node::Authority,
}

impl Records {
    /// Also returns the gate's authority, which it makes the first time.
    pub async fn open(database: &Database, master_key: &[u8; 32]) -> Result<(Records, node::Authority)> {
        let (catalog, vault) = (Catalog::open(database).await?, Vault::new(master_key));
        let generate = || coppice_gate::Authority::generate().map_err(authority::internal);
        let authority = authority::load_or_make(&catalog, &vault, authority::GATE, generate).await?;
        Ok((Records { catalog, vault, authority: authority.clone() }, authority))
    }

    /// A new one each time.
    pub async fn operator_key(&self) -> Result<String> {
        keys::for_operator(&self.catalog).await
    }

    pub async fn check_empty(database: &Database) -> Result<()> {
        Catalog::open(database).await?.check_empty().await
    }

    pub async fn copy_to(&self, database: &Database) -> Result<()> {
        self.catalog.copy_to(&Catalog::open(database).await?).await
    }

    /// Copies the catalog, then the store. No collection runs meanwhile, so the store has all that the copy lists.
    pub async fn back_up(&self, to: &Database, copy_store: impl Future<Output = Result<()>>) -> Result<()> {
        let catalog = &self.catalog;
        catalog.beat("").await?;
        let beat = async {
            loop {
                tokio::time::sleep(TICK).await;
                let _ = catalog.beat("").await;
            }
        };
        let copy = async {
            while !catalog.try_lock(COLLECTION).await? {
                tokio::time::sleep(TICK).await;
            }
            let before = catalog.setting(LAST_BEGUN).await?;
            self.copy_to(to).await?;
            copy_store.await?;
            if catalog.setting(LAST_BEGUN).await? != before {
                return Err(Code::Unavailable.because(
                    "the backup lost touch with the database, and a collection ran; make a new one",
                ));
            }
            Ok(())
        };
        let copied = tokio::select! { copied = copy => copied, never = beat => never };
        copied.and(catalog.leave().await)
    }
}
