//! Deploying agents, talking to them and stopping them.

mod inspect;
mod manifest;
mod turns;

use super::{audit, remove_each};
use crate::{
    args::AgentCommand,
    client::{Answer, Client},
    files, output,
};
use anyhow::{Context, Result, ensure};
use coppice_proto::{Fault, api::*};

pub async fn manage(mut client: Client, command: AgentCommand) -> Result<i32> {
    match command {
        AgentCommand::Deploy { manifests, name } => {
            ensure!(name.is_none() || manifests.len() == 1, "--name is for one manifest");
            for path in manifests {
                let agent = manifest::deploy(&mut client, &path, name.clone()).await?;
                output::hint(&format!("{} is at version {}", agent.name, agent.version));
                output::line(&agent.id)?;
            }
        }
        AgentCommand::Ls(format) => inspect::list(client, format).await?,
        AgentCommand::Inspect { agent, version, format } => {
            let agent = client.get_agent(GetAgentRequest { agent, version }).await.answer()?;
            let text = inspect::describe(&agent)?;
            output::show(format, &agent, |_| text)?
        }
        AgentCommand::Send { agent, text, wait } => {
            let turn = client.send_to_agent(SendRequest { agent, text: given(text)? }).await.answer()?;
            if wait {
                return turns::await_report(client, turn).await;
            }
            output::line(&turn.id)?
        }
        AgentCommand::Answer { agent, text, question } => {
            client.answer_agent(AnswerRequest { agent, text: given(text)?, question }).await.answer()?;
        }
        AgentCommand::Logs { agent, turns, follow, format } => {
            turns::logs(client, agent, turns, follow, format).await?
        }
        AgentCommand::Memory { agent, class, item, format } => {
            let list = client
                .list_memory(MemoryRef { agent, class: class.clone(), name: item.clone() })
                .await
                .answer()?;
            ensure!(item.is_none() || !list.items.is_empty(), "nothing is kept under that name in {class}");
            output::show(format, &list, inspect::memory)?
        }
        AgentCommand::Forget { agent, class, item } => {
            client.delete_memory(MemoryRef { agent, class, name: item }).await.answer()?;
        }
        AgentCommand::Stop { agents } => return remove_each(client, agents, stop).await,
        AgentCommand::Rm { agents } => {
            let remove = async |client: &mut Client, agent: String| {
                stop(client, agent.clone()).await?;
                client.delete_agent(AgentRef { agent }).await.answer()
            };
            return remove_each(client, agents, remove).await;
        }
    }
    Ok(0)
}

fn given(text: String) -> Result<String> {
    if text == "-" { files::text("/dev/stdin".as_ref(), 1).context("the text on stdin") } else { Ok(text) }
}

async fn stop(client: &mut Client, agent: String) -> Result<(), Fault> {
    let before = client.get_agent(GetAgentRequest { agent: agent.clone(), version: None }).await.answer()?;
    let effects = client.stop_agent(AgentRef { agent }).await.answer()?.compensations;
    if let Some(question) = before.question {
        output::hint(&format!(
            "{} had asked this, and has had no answer:\n{}",
            before.name,
            output::quote(&question).trim_end()
        ));
    }
    audit::offer_undoing("stopped, and these effects can be undone", &effects);
    Ok(())
}
