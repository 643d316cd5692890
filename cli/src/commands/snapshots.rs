//! Snapshots, forks, rewinds, and the tree that they make.

use super::{
    PAGE_SIZE, all_pages, remove_each,
    sandboxes::{read_grant, wire_grant},
};
use crate::{
    args::SnapshotsCommand,
    client::{Answer, Client},
    output::{self, or_dash},
    units::show_size,
};
use anyhow::Result;
use coppice_proto::api::*;
use std::{collections::HashMap, path::Path};

pub async fn take(mut client: Client, sandbox: String, name: Option<String>, no_wait: bool) -> Result<()> {
    output::line(&client.create_snapshot(CreateSnapshotRequest { sandbox, name, no_wait }).await.answer()?.id)
}

pub async fn fork(mut client: Client, sandbox: String, count: u32, grant: Option<&Path>) -> Result<()> {
    let grant = grant.map(|path| wire_grant(&read_grant(path)?)).transpose()?;
    let forked = client.fork(ForkRequest { sandbox, count: Some(count), grant }).await.answer()?;
    forked.sandboxes.iter().try_for_each(|sandbox| output::line(&sandbox.id))
}

pub async fn rewind(mut client: Client, sandbox: String, snapshot: String) -> Result<()> {
    let effects = client.rewind(RewindRequest { sandbox, snapshot }).await.answer()?.effects_not_undone;
    if !effects.is_empty() {
        output::hint(&format!(
            "rewound, but these effects on the world are not undone:\n{}",
            super::gate::table(&effects).trim_end()
        ));
    }
    Ok(())
}

pub async fn manage(mut client: Client, command: SnapshotsCommand) -> Result<i32> {
    match command {
        SnapshotsCommand::Inspect { snapshot, format } => output::show(
            format,
            &client.get_snapshot(SnapshotRef { snapshot }).await.answer()?,
            output::fields,
        )?,
        SnapshotsCommand::Rm { snapshots } => {
            return remove_each(client, snapshots, async |client, snapshot| {
                client.delete_snapshot(SnapshotRef { snapshot }).await.answer()
            })
            .await;
        }
        SnapshotsCommand::Ls { sandbox, format } => {
            let snapshots = all_pages(async |page_token| {
                let page = client
                    .list_snapshots(ListSnapshotsRequest {
                        sandbox: sandbox.clone(),
                        page_size: PAGE_SIZE,
                        page_token,
                    })
                    .await
                    .answer()?;
                Ok((page.snapshots, page.next_page_token))
            });
            output::show(
                format,
                &SnapshotList { snapshots: snapshots.await?, next_page_token: None },
                |list| {
                    let row = |it: &Snapshot| {
                        [
                            it.id.clone(),
                            or_dash(&it.name),
                            it.sandbox.clone(),
                            or_dash(&it.parent),
                            it.origin.clone(),
                            stored(it),
                            output::time(&it.created_at),
                        ]
                    };
                    output::table(
                        ["ID", "NAME", "SANDBOX", "PARENT", "ORIGIN", "STORED", "CREATED"],
                        list.snapshots.iter().map(row),
                    )
                },
            )?;
        }
    }
    Ok(0)
}

fn stored(snapshot: &Snapshot) -> String {
    if snapshot.durable { show_size(snapshot.stored_bytes) } else { "storing".into() }
}

/// Each sandbox hangs from the snapshot that it last took or restored.
pub fn draw_tree(tree: &Tree) -> String {
    let named = |id: &str, name: &Option<String>| {
        name.as_ref().map_or_else(|| id.into(), |name| format!("{id} ({name})"))
    };
    let mut children = HashMap::<Option<&str>, Vec<(String, Option<&str>)>>::new();
    for it in &tree.snapshots {
        let label = format!("{}  {}, {}", named(&it.id, &it.name), it.origin, stored(it));
        children.entry(it.parent.as_deref()).or_default().push((label, Some(&it.id)));
    }
    for it in &tree.sandboxes {
        children
            .entry(it.snapshot.as_deref())
            .or_default()
            .push((format!("{}  {}", named(&it.id, &it.name), it.state), None));
    }

    let mut drawing = String::new();
    let template = tree.sandboxes.first().map_or("", |sandbox| &sandbox.template);
    // Each is its own branch, what goes before its children's, its label, and the key to those.
    let mut pending = vec![(String::new(), String::new(), format!("template {template}"), Some(None))];
    while let Some((branch, indent, label, key)) = pending.pop() {
        drawing += &format!("{branch}{label}\n");
        for (index, (label, id)) in
            key.and_then(|key| children.remove(&key)).unwrap_or_default().into_iter().rev().enumerate()
        {
            let (branch, below) = if index == 0 { ("└─ ", "   ") } else { ("├─ ", "│  ") };
            pending.push((format!("{indent}{branch}"), format!("{indent}{below}"), label, id.map(Some)));
        }
    }
    drawing
}
