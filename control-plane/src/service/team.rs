//! A team's settings.

use super::{
    Caller, check,
    grants::read_grant,
    sandboxes::{from_json, to_json},
};
use crate::Result;
use coppice_policy::Grant;
use coppice_proto::{Code, api};

impl Caller {
    pub async fn get_team(self, _: api::Empty) -> Result<api::Team> {
        Ok(api::Team {
            e2b_grant: self.service.catalog.e2b_grant(&self.team).await?.as_deref().map(from_json),
        })
    }

    pub async fn update_team(self, request: api::Team) -> Result<api::Team> {
        let json = match request.e2b_grant {
            Some(grant) if grant.expires.is_some() => {
                return Err(check::invalid("a team's grant cannot expire"));
            }
            Some(grant) => Some(to_json(&self.issue_grant(grant).await?)),
            None => None,
        };
        self.service.catalog.set_e2b_grant(&self.team, json.as_deref()).await?;
        self.get_team(api::Empty {}).await
    }

    /// What the team lets an E2B client have of what it asks for.
    pub(crate) async fn bound_for_e2b(&self, asked: api::Grant) -> Result<api::Grant> {
        let Some(bound) = self.service.catalog.e2b_grant(&self.team).await? else { return Ok(asked) };
        let cut = from_json::<Grant>(&bound).cut_to(read_grant(asked)?).map_err(|why| {
            Code::GrantTooWide.because(format!(
                "the team's grant for E2B clients is narrower: {why}; see `coppice team show`"
            ))
        })?;
        Ok(from_json(&to_json(&cut)))
    }
}
