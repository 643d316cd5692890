//! The files that differ between two snapshots or sandboxes.

use super::{Caller, check};
use crate::Result;
use coppice_proto::{
    Code, api,
    node::{DiffRequest, DiffSide, SnapshotKey, Spec},
};

impl Caller {
    pub async fn diff(self, request: api::DiffRequest) -> Result<api::DiffResult> {
        let path = check::guest_path("path", request.path.as_deref().unwrap_or("/"))?;
        let (from, to) = (self.diff_side(&request.from).await?, self.diff_side(&request.to).await?);
        self.service.check_open()?;
        Ok(self.service.node().diff(DiffRequest { from: Some(from), to: Some(to), path }).await?.into_inner())
    }

    async fn diff_side(&self, id_or_name: &str) -> Result<DiffSide> {
        match (self.started_sandbox(id_or_name).await, self.snapshot(id_or_name).await) {
            (Ok(sandbox), Ok(snapshot)) => Err(check::invalid(format!(
                "{id_or_name} is both sandbox {} and snapshot {}; give one of those ids",
                sandbox.spec.id, snapshot.id
            ))),
            (Ok(sandbox), Err(_)) => Ok(DiffSide { spec: Some((&sandbox.spec).into()), snapshot: None }),
            (Err(_), Ok(row)) => Ok(DiffSide {
                spec: Some(Spec { id: row.sandbox, team: row.team.clone(), ..row.lineage.spec(usize::MAX) }),
                snapshot: Some(SnapshotKey { scope: row.team, id: row.id }),
            }),
            (Err(fault), Err(_)) if fault.code != Code::SandboxNotFound => Err(fault),
            (Err(_), Err(fault)) => {
                Err(fault.code.because(format!("no snapshot or sandbox {}", check::quoted(id_or_name))))
            }
        }
    }
}
