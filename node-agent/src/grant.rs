//! A sandbox's gate and the grant that it enforces. A change does not go through the driver, since a
//! revocation must not wait behind a slow snapshot.

use crate::{Result, failed, node::Runtime, record};
use coppice_gate::{Gate, Secret, Secrets};
use coppice_policy::Terms;
use coppice_proto::{
    Code, Fault,
    node::{self, Grant, SecretRequest, Spec},
};
use std::{
    collections::HashMap,
    path::{Path, PathBuf},
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::SeqCst},
    },
    time::Duration,
};
use tokio::{sync::Mutex, time::timeout};

/// How long a gate that has a secret's last value waits for the next.
const PATIENCE: Duration = Duration::from_secs(3);

/// Secrets as the control plane last gave them, for while it does not answer.
type Known = Arc<parking_lot::Mutex<HashMap<String, node::Secret>>>;

pub struct Keeper {
    pub gate: Arc<Gate>,
    known: Known,
    folder: PathBuf,
    setting: Mutex<()>,
    revision: AtomicU64,
}

/// A gate for `spec`'s id and team, under the grant `json`.
pub fn gate(runtime: &Runtime, spec: &Spec, json: &str) -> Result<Arc<Gate>> {
    gate_knowing(runtime, spec, json, Known::default())
}

fn gate_knowing(runtime: &Runtime, spec: &Spec, json: &str, known: Known) -> Result<Arc<Gate>> {
    let (contact, secrets) = (&runtime.contact, secrets(runtime, spec, known));
    let gate = Gate::new(runtime.gate.clone(), spec.team.clone(), spec.id.clone(), parse(json)?, secrets);
    Ok(gate.under(if spec.leased { &contact.lease } else { &contact.offline }.clone()).into())
}

fn parse(json: &str) -> Result<coppice_policy::Grant> {
    serde_json::from_str(json).map_err(failed(Code::InvalidGrant, "the sandbox's grant"))
}

impl Keeper {
    pub fn new(runtime: &Runtime, spec: &Spec, folder: &Path) -> Result<Keeper> {
        let saved = record::load_grant(folder).filter(|saved| saved.revision > spec.grant_revision);
        let (json, revision) =
            saved.as_ref().map_or((&spec.grant, spec.grant_revision), |it| (&it.json, it.revision));
        let known = Known::default();
        let gate = gate_knowing(runtime, spec, json, known.clone())?;
        Ok(Keeper {
            gate,
            known,
            folder: folder.into(),
            setting: Mutex::default(),
            revision: revision.into(),
        })
    }

    pub fn revision(&self) -> u64 {
        self.revision.load(SeqCst)
    }

    pub fn forget_secrets(&self) {
        self.known.lock().clear();
        self.gate.forget_secrets();
    }

    pub async fn set(&self, grant: Grant) -> Result<()> {
        let _alone = self.setting.lock().await;
        if grant.revision > self.revision() {
            self.gate
                .set_grant(parse(&grant.json)?)
                .await
                .map_err(failed(Code::StoreFailed, "the audit log"))?;
            self.revision.store(grant.revision, SeqCst);
            record::save_grant(&self.folder, &grant)
                .await
                .map_err(failed(Code::StoreFailed, self.folder.display()))?;
        }
        Ok(())
    }
}

fn secrets(runtime: &Runtime, spec: &Spec, known: Known) -> Secrets {
    let (control, sandbox) = (runtime.control.clone(), spec.id.clone());
    Box::new(move |name| {
        let (mut control, request) = (control.clone(), SecretRequest { sandbox: sandbox.clone(), name });
        let known = known.clone();
        Box::pin(async move {
            let name = request.name.clone();
            let patience = if known.lock().contains_key(&name) { PATIENCE } else { Duration::MAX };
            match timeout(patience, control.get_secret(request)).await.map(|it| it.map_err(Fault::from)) {
                Ok(Ok(secret)) => drop(known.lock().insert(name.clone(), secret.into_inner())),
                Ok(Err(fault)) if fault.code != Code::Unavailable => drop(known.lock().remove(&name)),
                _ => {}
            }
            let secret = known.lock().get(&name)?.clone();
            let hosts = secret.hosts.iter().filter_map(|host| host.parse().ok()).collect();
            let (terms, lifetime) = (
                Terms { hosts, allow_plaintext: secret.allow_plaintext },
                Duration::from_millis(secret.lifetime_ms),
            );
            Secret::new(terms, &secret.scheme.parse().ok()?, &secret.value, secret.version, lifetime)
        })
    })
}
