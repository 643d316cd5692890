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
        let grant = read_grant(grant)?;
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
            let revision =
                revision.ok_or_else(|| Code::SandboxNotFound.because(format!("sandbox {id} is gone")))?;
            service.send_grant(&id, json.clone(), revision).await.map(|()| from_json(&json))
        };
        self.service.change(set).await
    }
}

impl Service {
    pub(super) async fn send_grant(&self, sandbox: &str, json: String, revision: i64) -> Result<()> {
        let grant = node::Grant { sandbox: sandbox.into(), json, revision: revision as u64 };
        Ok(self.node().set_grant(grant).await.map(drop)?)
    }
}
