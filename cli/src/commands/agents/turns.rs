//! Following an agent's turns.

use super::inspect::advice;
use crate::{
    args::Format,
    client::{Answer, Client},
    commands::exec::passes,
    output,
};
use anyhow::{Result, bail};
use coppice_proto::{Fault, api::*};
use std::{collections::HashMap, time::Duration};
use tokio::time::sleep;

const POLL: Duration = Duration::from_millis(200);

/// It goes on through restarts of the server.
async fn insist<T>(mut call: impl AsyncFnMut() -> Result<T, Fault>) -> Result<T> {
    let mut failures = 0;
    loop {
        match call().await {
            Err(fault) if passes(&fault, &mut failures).await => {}
            done => return Ok(done?),
        }
    }
}

/// Says what the agent waits for, unless that was the last thing said.
async fn advise(client: &mut Client, agent: &str, said: &mut Option<String>) -> Result<()> {
    let request = GetAgentRequest { agent: agent.into(), version: None };
    let now = advice(&insist(async || client.get_agent(request.clone()).await.answer()).await?);
    if let Some(text) = now.filter(|it| Some(it) != said.as_ref()) {
        output::hint(said.insert(text));
    }
    Ok(())
}

async fn read(client: &mut Client, turn: &str) -> Result<Turn> {
    insist(async || client.get_turn(TurnRef { turn: turn.into() }).await.answer()).await
}

pub async fn await_report(mut client: Client, mut turn: Turn) -> Result<i32> {
    let mut said = None;
    loop {
        turn = read(&mut client, &turn.id).await?;
        match (&turn.report, &turn.error) {
            (Some(report), _) => return output::line(&output::printable(report)).map(|()| 0),
            (_, Some(Error { code, message, .. })) => bail!("turn {} failed: {message} [{code}]", turn.id),
            _ if turn.ended_at.is_some() => bail!("turn {} was {}", turn.id, turn.state),
            _ => advise(&mut client, &turn.agent, &mut said).await?,
        }
        sleep(POLL).await;
    }
}

/// A turn in pieces. With `is_following` it has only those that will not change, so later ones are only added.
fn pieces(it: &Turn, is_following: bool) -> Vec<String> {
    let title = format!("{} {}, {} {}", output::time(&it.created_at), it.id, it.trigger, it.trigger_name);

    let step = |step: &TurnStep| {
        let ids = String::from_iter(
            [&step.decision, &step.subject].into_iter().flatten().map(|id| format!(", {id}")),
        );
        let outcome = step.outcome.as_deref().unwrap_or("not ended");
        format!(
            "  {}\n",
            output::one_line(&format!("{} {}: {outcome}{ids}", step.kind, output::clip(&step.summary, 160)))
        )
    };
    let steps = it
        .steps
        .iter()
        .filter(|step| step.outcome.is_some() || it.ended_at.is_some() || !is_following)
        .map(step);
    let ending = match (&it.report, &it.error) {
        (Some(report), _) => Some(format!("  done\n{}", output::quote(report))),
        (_, Some(error)) => Some(format!(
            "  failed with {}\n{}",
            output::one_line(&error.code),
            output::quote(&error.message)
        )),
        _ => (it.ended_at.is_some() || !is_following).then(|| format!("  {}\n", it.state)),
    };
    let opening = format!(
        "{}\n{}",
        output::one_line(title.trim_end()),
        output::quote(&output::clip(it.payload.as_deref().unwrap_or_default(), 1000))
    );
    [opening].into_iter().chain(steps).chain(ending).collect()
}

pub async fn logs(mut client: Client, agent: String, count: u32, follow: bool, format: Format) -> Result<()> {
    // How many pieces of each have been shown. `None` once it has ended.
    let (mut shown, mut said, mut page_size) = (HashMap::<String, Option<usize>>::new(), None, count);
    let mut oldest = None;
    loop {
        let request = ListTurnsRequest { agent: agent.clone(), page_size: Some(page_size), page_token: None };
        let turns = insist(async || client.list_turns(request.clone()).await.answer()).await?.turns;
        let oldest =
            oldest.get_or_insert_with(|| turns.last().map(|it| it.created_at.clone()).unwrap_or_default());
        shown.retain(|id, _| turns.iter().any(|it| it.id == *id));
        for listed in
            turns.iter().rev().filter(|it| it.created_at >= *oldest && !(follow && it.state == "queued"))
        {
            let Some(from) = *shown.entry(listed.id.clone()).or_insert(Some(0)) else { continue };
            let turn = read(&mut client, &listed.id).await?;
            let pieces = pieces(&turn, follow);
            if pieces.len() > from {
                output::show_item(format, &turn, |_| pieces[from..].concat())?;
            }
            shown.insert(turn.id, turn.ended_at.is_none().then_some(pieces.len()));
        }
        advise(&mut client, &agent, &mut said).await?;
        if !follow {
            return Ok(());
        }
        page_size = 1000;
        sleep(5 * POLL).await;
    }
}
