//! A sandbox's gate and the grant that it enforces. A change does not go through the driver, since a
//! revocation must not wait behind a slow snapshot.

use crate::{Result, failed, node::Runtime, record};
use coppice_gate::{Gate, Secret, Secrets};
use coppice_policy::Terms;
use coppice_proto::{
    Code,
    node::{Grant, SecretRequest, Spec},
};
use std::{
    path::{Path, PathBuf},
    sync::Arc,
    time::Duration,
};
use tokio::sync::Mutex;

pub struct Keeper {
    pub gate: Arc<Gate>,
    folder: PathBuf,
    revision: Mutex<u64>,
}

/// A gate for `spec`'s id and team, under the grant `json`.
pub fn gate(runtime: &Runtime, spec: &Spec, json: &str) -> Result<Arc<Gate>> {
    Ok(Gate::new(
        runtime.gate.clone(),
        spec.team.clone(),
        spec.id.clone(),
        parse(json)?,
        secrets(runtime, spec),
    )
    .into())
}

fn parse(json: &str) -> Result<coppice_policy::Grant> {
    serde_json::from_str(json).map_err(failed(Code::InvalidGrant, "the sandbox's grant"))
}

impl Keeper {
    pub fn new(runtime: &Runtime, spec: &Spec, folder: &Path) -> Result<Keeper> {
        let saved = record::load_grant(folder).filter(|saved| saved.revision > spec.grant_revision);
        let (json, revision) =
            saved.as_ref().map_or((&spec.grant, spec.grant_revision), |it| (&it.json, it.revision));
        Ok(Keeper { gate: gate(runtime, spec, json)?, folder: folder.into(), revision: revision.into() })
    }

    pub async fn set(&self, grant: Grant) -> Result<()> {
        let mut revision = self.revision.lock().await;
        if grant.revision > *revision {
            self.gate
                .set_grant(parse(&grant.json)?)
                .await
                .map_err(failed(Code::StoreFailed, "the audit log"))?;
            *revision = grant.revision;
            record::save_grant(&self.folder, &grant)
                .await
                .map_err(failed(Code::StoreFailed, self.folder.display()))?;
        }
        Ok(())
    }
}

fn secrets(runtime: &Runtime, spec: &Spec) -> Secrets {
    let (control, sandbox) = (runtime.control.clone(), spec.id.clone());
    Box::new(move |name| {
        let (mut control, request) = (control.clone(), SecretRequest { sandbox: sandbox.clone(), name });
        Box::pin(async move {
            let secret = control.get_secret(request).await.ok()?.into_inner();
            let hosts = secret.hosts.iter().filter_map(|host| host.parse().ok()).collect();
            let (terms, lifetime) = (
                Terms { hosts, allow_plaintext: secret.allow_plaintext },
                Duration::from_millis(secret.lifetime_ms),
            );
            Secret::new(terms, &secret.scheme.parse().ok()?, &secret.value, secret.version, lifetime)
        })
    })
}
