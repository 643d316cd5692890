//! A cluster's nodes.

use crate::{
    args::NodesCommand,
    client::{Answer, Client},
    output,
    units::show_size,
};
use anyhow::{Context, Result, bail};
use coppice_proto::api::*;
use std::time::Duration;

const POLL: Duration = Duration::from_millis(500);

pub async fn manage(mut client: Client, command: NodesCommand) -> Result<()> {
    match command {
        NodesCommand::Ls(format) => output::show(format, &client.list_nodes(Empty {}).await.answer()?, table),
        NodesCommand::Token { ttl } => {
            let request = CreateJoinTokenRequest { ttl_seconds: ttl.map(|ttl| ttl.as_secs()) };
            output::line(&client.create_join_token(request).await.answer()?.token)
        }
        NodesCommand::Drain { node, no_wait, undo } => {
            let node = client.drain_node(DrainNodeRequest { node, undo }).await.answer()?;
            if no_wait || undo { Ok(()) } else { await_drained(client, node).await }
        }
        NodesCommand::Rm { node, force } => {
            Ok(client.remove_node(RemoveNodeRequest { node, force }).await.answer().map(drop)?)
        }
    }
}

/// The drain goes on through an outage of the control plane, and so does this.
async fn await_drained(mut client: Client, mut node: Node) -> Result<()> {
    let (mut said, mut outage) = (String::new(), None);
    loop {
        let progress = match node.state.as_str() {
            "drained" => return Ok(()),
            "ready" => bail!("the drain of {} has been undone", node.name),
            state => {
                let problem = outage.as_ref().or(node.problem.as_ref());
                let problem = problem.map(|why| format!(": {why}")).unwrap_or_default();
                format!("{} is {state}, with {} sandboxes running{problem}", node.name, node.sandboxes)
            }
        };
        if progress != said {
            output::hint(&progress);
            said = progress;
        }
        tokio::time::sleep(POLL).await;
        match client.list_nodes(Empty {}).await.answer() {
            Ok(list) => {
                let found = list.nodes.into_iter().find(|it| it.id == node.id);
                (node, outage) = (found.with_context(|| format!("{} has been removed", node.name))?, None);
            }
            Err(fault) if fault.code.retryable() => outage = Some(fault.message),
            Err(fault) => return Err(fault.into()),
        }
    }
}

fn table(list: &NodeList) -> String {
    let row = |it: &Node| {
        let labels: Vec<_> = it.labels.iter().map(|(name, value)| format!("{name}={value}")).collect();
        [
            it.id.clone(),
            it.name.clone(),
            it.state.clone(),
            output::filled(&it.address),
            output::filled(&it.version),
            it.sandboxes.to_string(),
            format!("{}/{}", show_size(it.reserved_bytes), show_size(it.memory_bytes)),
            output::filled(&labels.join(",")),
            output::or_dash(&it.problem),
        ]
    };
    let header = ["ID", "NAME", "STATE", "ADDRESS", "VERSION", "SANDBOXES", "RESERVED", "LABELS", "PROBLEM"];
    output::table(header, list.nodes.iter().map(row))
}
