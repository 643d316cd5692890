//! Teams, their quotas, and the grant that bounds their E2B clients.

use super::{grants, remove_each};
use crate::{
    args::{Limit, QuotaOptions, Reach, TeamCommand},
    client::{Answer, Client},
    output,
    units::show_size,
};
use anyhow::Result;
use coppice_proto::{Code, api::*};

const HEADER: [&str; 8] = ["ID", "NAME", "SANDBOXES", "CPUS", "MEMORY", "STORED", "RATE", "SHARE"];
const OPEN: &str =
    "# E2B's clients get every public address.\n[[allow]]\nhost = \"public\"\nall_ports = true\n";

pub async fn manage(mut client: Client, command: TeamCommand) -> Result<i32> {
    match command {
        TeamCommand::Create { name, quota } => {
            let quota = Some(changed(Quota::default(), quota));
            output::line(&client.create_team(CreateTeamRequest { name, quota }).await.answer()?.id)?
        }
        TeamCommand::Ls(format) => {
            output::show(format, &client.list_teams(Empty {}).await.answer()?, |list| {
                output::table(HEADER, list.teams.iter().map(row))
            })?
        }
        TeamCommand::Rm { teams } => {
            return remove_each(client, teams, async |client, team| {
                client.delete_team(TeamRef { team }).await.answer()
            })
            .await;
        }
        TeamCommand::Quota { team, quota } => {
            let teams = client.list_teams(Empty {}).await.answer()?.teams;
            let found = teams.into_iter().find(|it| it.id == team || it.name == team);
            let found =
                found.ok_or_else(|| Code::TeamNotFound.because(format!("there is no team {team}")))?;
            let quota = Some(changed(found.quota.unwrap_or_default(), quota));
            let team = client.set_quota(SetQuotaRequest { team: found.id, quota }).await.answer()?;
            output::print(&output::table(HEADER, [row(&team)]))?
        }
        TeamCommand::Show(format) => {
            let team = client.get_team(Empty {}).await.answer()?;
            let grant = team.e2b_grant.as_ref().map_or_else(|| Ok(OPEN.into()), grants::as_file)?;
            let facts = HEADER.into_iter().zip(row(&team));
            let facts = facts.map(|(name, value)| [format!("# {}", name.to_lowercase()), value]);
            output::show(format, &team, |_| format!("{}\n{grant}", output::columns(facts)))?
        }
        TeamCommand::Set { e2b_grant, e2b_allow } => {
            let e2b_grant = Some(grants::of(Reach { grant: e2b_grant, allow: e2b_allow })?);
            client.update_team(TeamSettings { e2b_grant }).await.answer()?;
        }
        TeamCommand::Reset => drop(client.update_team(TeamSettings { e2b_grant: None }).await.answer()?),
    }
    Ok(0)
}

fn changed(old: Quota, flags: QuotaOptions) -> Quota {
    let pick = |flag: Option<Limit>, old| flag.map_or(old, |limit| limit.0);
    Quota {
        sandboxes: pick(flags.sandboxes, old.sandboxes),
        cpus: pick(flags.cpus, old.cpus),
        memory_bytes: pick(flags.memory, old.memory_bytes),
        stored_bytes: pick(flags.stored, old.stored_bytes),
        requests_per_second: pick(flags.rate, old.requests_per_second),
        share: pick(flags.share, old.share),
    }
}

/// Each use is over its quota, if it has one.
fn row(team: &Team) -> [String; 8] {
    let (quota, used) = (team.quota.unwrap_or_default(), team.used.unwrap_or_default());
    let count = |number: u64| number.to_string();
    let part = |show: fn(u64) -> String, used, most: Option<u64>| match most {
        Some(most) => format!("{}/{}", show(used), show(most)),
        None => show(used),
    };
    [
        team.id.clone(),
        team.name.clone(),
        part(count, used.sandboxes, quota.sandboxes),
        part(count, used.cpus, quota.cpus),
        part(show_size, used.memory_bytes, quota.memory_bytes),
        part(show_size, used.stored_bytes, quota.stored_bytes),
        output::or_dash(&quota.requests_per_second.map(|rate| format!("{rate}/s"))),
        count(quota.share.unwrap_or(1)),
    ]
}
