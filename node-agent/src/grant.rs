//! A sandbox's gate and the grant that it enforces. A change does not go through the driver, since a
//! revocation must not wait behind a slow snapshot.

use crate::{Result, failed, record, runtime::Runtime};
use coppice_gate::{Charter, Gate, Ledger, Secret, Secrets};
use coppice_proto::{
    Code, Fault,
    node::{self, Grant, SecretRequest, Spec},
};
use std::{
    collections::HashMap,
    path::{Path, PathBuf},
    sync::Arc,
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
}

/// The gate of a build or template, which has no ledger.
pub fn gate(runtime: &Runtime, spec: &Spec) -> Result<Arc<Gate>> {
    Ok(gate_knowing(runtime, spec, &first_grant(spec), Known::default())?.into())
}

fn first_grant(spec: &Spec) -> Grant {
    Grant {
        sandbox: spec.id.clone(),
        json: spec.grant.clone(),
        revision: spec.grant_revision,
        standing: spec.standing.clone(),
    }
}

fn gate_knowing(runtime: &Runtime, spec: &Spec, grant: &Grant, known: Known) -> Result<Gate> {
    let (contact, secrets) = (&runtime.contact, secrets(runtime, spec, known));
    let (mut charter, options) = (read(&spec.team, grant)?, spec.options.clone().unwrap_or_default());
    charter.mandate.is_watched =
        options.turn_snapshots || options.download_cache || options.record || !options.step_cache.is_empty();
    let gate = Gate::new(runtime.gate.clone(), charter, secrets).keeping(&runtime.shelf, &options);
    Ok(gate.under(if spec.leased { &contact.lease } else { &contact.offline }.clone()))
}

fn read(team: &str, grant: &Grant) -> Result<Charter> {
    Charter::read(team, grant).map_err(failed(Code::InvalidGrant, "the sandbox's grant"))
}

impl Keeper {
    pub fn new(runtime: &Runtime, spec: &Spec, folder: &Path) -> Result<Keeper> {
        let saved = record::load_grant(folder).filter(|saved| saved.revision > spec.grant_revision);
        let known = Known::default();
        let gate = gate_knowing(runtime, spec, &saved.unwrap_or_else(|| first_grant(spec)), known.clone())?;
        Ok(Keeper {
            gate: gate.governed(ledger(runtime)).into(),
            known,
            folder: folder.into(),
            setting: Mutex::default(),
        })
    }

    pub fn revision(&self) -> u64 {
        self.gate.charter().revision
    }

    pub fn forget_secrets(&self) {
        self.known.lock().clear();
        self.gate.forget_secrets();
    }

    pub async fn set(&self, grant: Grant) -> Result<()> {
        let _alone = self.setting.lock().await;
        if grant.revision > self.revision() {
            self.gate.take(read(self.gate.team(), &grant)?);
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
            known.lock().get(&name).and_then(Secret::read)
        })
    })
}

fn ledger(runtime: &Runtime) -> Ledger {
    let control = runtime.control.clone();
    Arc::new(move |question| {
        let mut control = control.clone();
        Box::pin(async move { control.consult(question).await.ok().map(tonic::Response::into_inner) })
    })
}
