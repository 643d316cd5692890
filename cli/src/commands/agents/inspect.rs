//! Showing agents and their memory.

use crate::{
    args::Format,
    client::{Answer, Client},
    commands::{PAGE_SIZE, all_pages},
    output::{self, or_dash},
    units::show_size,
};
use anyhow::Result;
use coppice_proto::api::*;

/// What it waits for, and until when.
fn wait(it: &Agent) -> Option<String> {
    let subject = it.subject.as_ref().map(|id| format!(" {id}")).unwrap_or_default();
    let until = it
        .wakes_at
        .as_ref()
        .filter(|_| it.open_turns > 0 || it.state == "suspended")
        .map(|time| format!(" until {}", output::time(time)));
    it.waiting_for.as_ref().map(|what| format!("{what}{subject}{}", until.unwrap_or_default()))
}

/// What its owner can do about that.
pub fn advice(it: &Agent) -> Option<String> {
    let (name, subject) = (&it.name, it.subject.as_deref().unwrap_or_default());
    match (it.waiting_for.as_deref()?, &it.question, &it.problem) {
        ("approval", ..) => {
            Some(format!("{name} waits for an approver; see `coppice approvals inspect {subject}`"))
        }
        (_, Some(question), _) => Some(format!(
            "{name} asks:\n{}`coppice agent answer {name} TEXT` answers",
            output::indent(question)
        )),
        ("agent", ..) => Some(format!("{name} waits for a sub-agent; see `coppice agent ls`")),
        (.., Some(problem)) => Some(format!("{name} is {}: {problem}", it.state)),
        _ => None,
    }
}

pub async fn list(mut client: Client, format: Format) -> Result<()> {
    let agents = all_pages(async |page_token| {
        let page =
            client.list_agents(ListAgentsRequest { page_size: PAGE_SIZE, page_token }).await.answer()?;
        Ok((page.agents, page.next_page_token))
    });
    output::show(format, &AgentList { agents: agents.await?, next_page_token: None }, |list| {
        let row = |it: &Agent| {
            [
                it.id.clone(),
                it.name.clone(),
                it.version.to_string(),
                it.state.clone(),
                it.open_turns.to_string(),
                or_dash(&wait(it)),
            ]
        };
        output::table(["ID", "NAME", "VERSION", "STATE", "TURNS", "WAITING FOR"], list.agents.iter().map(row))
    })
}

fn trigger(it: &TriggerState) -> [String; 3] {
    let Trigger { name, approval, sandbox, task, .. } = it.trigger.clone().unwrap_or_default();
    let when = match (&it.path, &it.due_at, approval.or(sandbox).or(task)) {
        (Some(path), ..) => format!("POST {path}, signed by {}", or_dash(&it.secret)),
        (_, Some(time), _) => format!("next at {}", output::time(time)),
        (.., subject) => format!("at the end of {}", subject.as_deref().unwrap_or("that sub-agent's turn")),
    };
    [name, when, if it.is_own { "set by the agent" } else { "" }.into()]
}

pub fn describe(it: &Agent) -> Result<String> {
    let facts = output::facts([
        ("id", Some(it.id.clone())),
        ("name", Some(it.name.clone())),
        ("version", Some(it.version.to_string())),
        ("state", Some(it.state.clone())),
        ("waiting for", wait(it)),
        ("problem", it.problem.clone()),
        ("open turns", Some(it.open_turns.to_string())),
        ("parent", it.parent.clone()),
        ("history", Some(it.history.join(", "))),
    ]);
    let question = it.question.as_ref().map(|text| output::exact("It asks", text)).unwrap_or_default();
    let triggers = output::section("Triggers", &output::columns(it.triggers.iter().map(trigger)));
    let manifest = it.manifest.as_ref().map(output::toml).transpose()?.unwrap_or_default();
    Ok([facts, question, triggers, output::section("Manifest", &manifest)].concat())
}

pub fn memory(list: &MemoryList) -> String {
    let row = |it: &Memory| {
        let [version, size, labels] =
            [it.version.to_string(), show_size(it.size_bytes), output::filled(&it.labels.join(","))];
        [it.name.clone(), version, output::time(&it.created_at), size, labels, it.source.clone()]
    };
    let texts = list
        .items
        .iter()
        .filter_map(|it| Some(output::exact(&format!("Version {}", it.version), it.text.as_ref()?)));
    output::table(["NAME", "VERSION", "TIME", "SIZE", "LABELS", "SOURCE"], list.items.iter().map(row))
        + &String::from_iter(texts)
}
