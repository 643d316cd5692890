//! A team's Cedar policy: its versions, and trying a new one on recorded decisions.

use super::audit;
use crate::{
    args::PolicyCommand,
    client::{Answer, Client},
    files,
    output::{self, or_dash},
};
use anyhow::Result;
use coppice_proto::api::*;

pub async fn manage(mut client: Client, command: PolicyCommand) -> Result<()> {
    match command {
        PolicyCommand::Set { file } => {
            let text = Some(files::read("the policy", &file, Ok)?);
            announce(&client.set_policy(SetPolicyRequest { text }).await.answer()?)
        }
        PolicyCommand::Revoke { version } => {
            announce(&client.revoke_policy(PolicyRef { version: Some(version) }).await.answer()?)
        }
        PolicyCommand::Show { version, format } => {
            let policy = client.get_policy(PolicyRef { version }).await.answer()?;
            let text = policy.text.as_deref().unwrap_or_default();
            if text.trim().is_empty() && !format.json {
                output::hint(EMPTY);
            }
            output::show(format, &policy, |_| output::printable(text))
        }
        PolicyCommand::Ls(format) => {
            output::show(format, &client.list_policies(Empty {}).await.answer()?, |list| {
                let row = |it: &Policy| {
                    let created = output::time(&or_dash(&it.created_at));
                    [it.version.to_string(), created, or_dash(&it.by), output::yes(it.widens)]
                };
                output::table(["VERSION", "CREATED", "BY", "WIDENS"], list.policies.iter().map(row))
            })
        }
        PolicyCommand::Test { file, sandbox, count, format } => {
            let text = files::read("the policy", &file, Ok)?;
            let test = client.test_policy(TestPolicyRequest { text, sandbox, count }).await.answer()?;
            output::show(format, &test, draw_test)
        }
    }
}

const EMPTY: &str = "the policy is empty, which leaves every decision to the grants";

fn announce(policy: &Policy) -> Result<()> {
    if policy.text.as_ref().is_some_and(|text| text.trim().is_empty()) {
        output::hint(EMPTY);
    }
    if !policy.pending_nodes.is_empty() {
        let nodes = policy.pending_nodes.join(", ");
        output::hint(&format!("these nodes were not reached, and take it at their next report: {nodes}"));
    }
    output::line(&policy.version.to_string())
}

fn draw_test(test: &PolicyTest) -> String {
    let verdict = |it: &Option<Verdict>| match it {
        Some(it) if it.rules.is_empty() => it.verdict.clone(),
        Some(it) => format!("{} ({})", it.verdict, it.rules.join(", ")),
        None => "-".into(),
    };
    let rows = test.differences.iter().filter_map(|it| {
        let decision = it.decision.as_ref()?;
        Some([
            output::time(&decision.time),
            decision.id.clone(),
            output::filled(&decision.sandbox),
            verdict(&it.was),
            verdict(&it.now),
            audit::summary(decision),
        ])
    });
    let listed = test.differences.len() as u64;
    let header = ["TIME", "DECISION", "SANDBOX", "WAS", "NOW", "REQUEST"];
    let table = if listed == 0 { String::new() } else { output::table(header, rows) };
    let cut =
        if listed < test.changed { format!(", and these are the latest {listed}") } else { String::new() };
    format!("{table}{} of {} decisions would differ{cut}\n", test.changed, test.examined)
}
