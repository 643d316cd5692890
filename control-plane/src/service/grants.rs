//! Checking a grant, and replacing a sandbox's.

use super::{
    Caller, Service, check,
    sandboxes::{from_json, to_json},
};
use crate::Result;
use coppice_policy::Grant;
use coppice_proto::{Code, api, node};
use std::time::SystemTime;

pub(super) fn read_grant(grant: api::Grant) -> Result<Grant> {
    let malformed =
        |why: &dyn std::fmt::Display| Code::InvalidGrant.because(format!("the grant is malformed: {why}"));
    let grant: Grant =
        serde_json::to_value(grant).and_then(serde_json::from_value).map_err(|error| malformed(&error))?;
    grant.issue(SystemTime::now()).map_err(|error| malformed(&error))
}

impl Caller {
    pub(super) async fn issue_grant(&self, grant: api::Grant) -> Result<Grant> {
        let grant = self.under_ceiling(read_grant(grant)?)?;
        self.check_secrets_of(&grant).await?;
        Ok(grant)
    }

    pub async fn get_grant(self, request: api::SandboxRef) -> Result<api::Grant> {
        Ok(from_json(&self.sandbox(&request.sandbox).await?.spec.grant_json))
    }

    pub async fn set_grant(self, request: api::SetGrantRequest) -> Result<api::Grant> {
        let id = self.started_sandbox(&request.sandbox).await?.spec.id;
        let grant =
            request.grant.ok_or_else(|| check::invalid("give a `grant`; an empty one allows nothing"))?;
        let (json, service) = (to_json(&self.issue_grant(grant).await?), self.service.clone());
        let set = async move {
            let revision = service.catalog.set_grant(&id, &json).await?;
            let (revision, node) =
                revision.ok_or_else(|| Code::SandboxNotFound.because(format!("sandbox {id} is gone")))?;
            let Err(fault) = service.send_grant(&node, &id, json.clone(), revision).await else {
                return Ok(from_json(&json));
            };
            service.catalog.ask_for_all(&node).await?;
            // A sandbox that has no VM is given its grant when it gets one.
            let row = service.row(&id).await?;
            if fault.code == Code::SandboxNotFound
                || (row.holds == 0 && row.fenced_at.is_none_or(|time| time <= crate::now()))
            {
                return Ok(from_json(&json));
            }
            Err(fault.code.because(format!(
                "the grant is stored, but its node does not have it yet: {}",
                fault.message
            )))
        };
        self.service.change(set).await
    }
}

impl Service {
    pub(super) async fn send_grant(
        &self,
        node: &str,
        sandbox: &str,
        json: String,
        revision: i64,
    ) -> Result<()> {
        let grant = node::Grant { sandbox: sandbox.into(), json, revision: revision as u64 };
        let grant = &grant;
        self.ask(node, |mut node| async move { node.set_grant(grant.clone()).await }).await.map(drop)
    }
}
