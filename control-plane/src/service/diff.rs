//! The files that differ between two snapshots or sandboxes.

use super::{Caller, access::Role, check, fleet::refusal};
use crate::{
    Result,
    catalog::{NewSnapshot, Origin, SandboxRow, SnapshotRow},
};
use coppice_proto::{
    Code, api,
    node::{DiffRequest, DiffSide, SnapshotKey, Spec, State},
};

enum Side {
    Running(Box<SandboxRow>),
    Stored(Box<SnapshotRow>),
}

impl Caller {
    pub async fn diff(self, request: api::DiffRequest) -> Result<api::DiffResult> {
        self.need(Role::Member)?;
        let path = check::guest_path("path", request.path.as_deref().unwrap_or("/"))?;
        let sides = [self.diff_side(&request.from).await?, self.diff_side(&request.to).await?];
        self.service.check_open()?;
        // A running sandbox's disks are on its node, and a snapshot's RAM resumes where it was taken.
        let running =
            sides.iter().find_map(|side| if let Side::Running(row) = side { Some(&row.node) } else { None });
        let up = self.service.view.up();
        let taken = sides.iter().find_map(|side| {
            if let Side::Stored(row) = side { up.iter().find(|it| **it == row.node) } else { None }
        });
        let node = match running.or(taken) {
            Some(node) => node.clone(),
            None => self.service.any_node(&request.from).await?.0,
        };
        let [from, to] = sides;
        let (from, to) = (Some(self.bring(from, &node).await?), Some(self.bring(to, &node).await?));
        Ok(self.service.node(&node).await?.diff(DiffRequest { from, to, path }).await?.into_inner())
    }

    async fn diff_side(&self, id_or_name: &str) -> Result<Side> {
        match (self.entered_sandbox(id_or_name).await, self.snapshot(id_or_name).await) {
            (Ok(sandbox), Ok(snapshot)) => Err(check::invalid(format!(
                "{id_or_name} is both sandbox {} and snapshot {}; give one of those ids",
                sandbox.spec.id, snapshot.id
            ))),
            (Ok(row), Err(_)) if row.is(State::Paused) => {
                Ok(Side::Stored(self.service.catalog.snapshot(&row.head).await?.into()))
            }
            (Ok(row), Err(_)) if row.holds == 0 => Err(refusal(&row)),
            (Ok(row), Err(_)) => Ok(Side::Running(row.into())),
            (Err(_), Ok(row)) => Ok(Side::Stored(row.into())),
            (Err(fault), Err(_)) if fault.code != Code::SandboxNotFound => Err(fault),
            (Err(_), Err(fault)) => {
                Err(fault.code.because(format!("no snapshot or sandbox {}", check::quoted(id_or_name))))
            }
        }
    }

    /// A sandbox on another node goes through the store, as a fork would.
    async fn bring(&self, side: Side, node: &str) -> Result<DiffSide> {
        let service = &self.service;
        let row = match side {
            Side::Running(row) if row.node == node => {
                return Ok(DiffSide { spec: Some((&row.spec).into()), snapshot: None });
            }
            Side::Running(row) => {
                let id = service
                    .capture(&row, NewSnapshot { origin: Origin::Fork, ..Default::default() })
                    .await?
                    .id;
                service.settle_later(id.clone());
                service.catalog.snapshot(&id).await?
            }
            Side::Stored(row) => *row,
        };
        service.await_readable(Some(&row), node).await?;
        Ok(DiffSide {
            spec: Some(Spec { id: row.sandbox, team: row.team.clone(), ..row.lineage.spec(usize::MAX) }),
            snapshot: Some(SnapshotKey { scope: row.team, id: row.id }),
        })
    }
}
