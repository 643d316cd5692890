//! Snapshots, forks, rewinds, and the tree that they make.

use super::{PAGE_SIZE, all_pages, audit, grants, remove_each};
use crate::{
    args::{Format, Reach, SnapshotsCommand},
    client::{Answer, Client},
    output::{self, or_dash},
    units::show_size,
};
use anyhow::Result;
use coppice_proto::api::*;
use std::{
    collections::{HashMap, HashSet},
    path::PathBuf,
};

pub async fn fork(
    mut client: Client,
    sandbox: String,
    count: u32,
    grant: Option<PathBuf>,
    speculative: bool,
) -> Result<()> {
    let grant = grants::given(Reach { grant, allow: Vec::new() })?;
    let request = ForkRequest { sandbox, count: Some(count), grant, ttl_seconds: None, speculative };
    let forked = client.fork(request).await.answer()?;
    forked.sandboxes.iter().try_for_each(|sandbox| output::line(&sandbox.id))
}

pub async fn rewind(mut client: Client, request: RewindRequest) -> Result<()> {
    let effects = client.rewind(request).await.answer()?.effects_not_undone;
    audit::offer_undoing("rewound, but these effects on the world are not undone", &effects);
    if effects.len() >= coppice_proto::MAX_EFFECTS {
        output::hint("there may be earlier ones, which `coppice audit ls` lists");
    }

    Ok(())
}

pub async fn diff(mut client: Client, request: DiffRequest, format: Format) -> Result<()> {
    let result = client.diff(request).await.answer()?;
    let line = |change: &Change| {
        let letter = match &*change.kind {
            "added" => 'A',
            "removed" => 'D',
            _ => 'C',
        };
        // A guest chooses these names, and must not be able to forge a line.
        let path = output::printable(&change.path.replace('\n', "\\n"));
        format!("{letter} {path}{}\n", if change.file_type == "directory" && path != "/" { "/" } else { "" })
    };
    output::show(format, &result, |result| result.changes.iter().map(line).collect())?;
    for id in &result.unflushed {
        output::hint(&format!("this node cannot restore the RAM of {id}, so its last writes may be missing"));
    }
    if result.truncated {
        output::hint("there are more changes than these; narrow it with --path");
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
        SnapshotsCommand::Keep { snapshot, name, ttl } => {
            // In the API, 0 means never.
            let ttl_seconds = ttl.map(|ttl| ttl.as_secs().max(1)).or(name.is_none().then_some(0));
            client.update_snapshot(UpdateSnapshotRequest { snapshot, name, ttl_seconds }).await.answer()?;
        }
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
                            origin(it),
                            stored(it),
                            output::time(&it.created_at),
                            output::time(&or_dash(&it.expires_at)),
                        ]
                    };
                    output::table(
                        ["ID", "NAME", "SANDBOX", "PARENT", "ORIGIN", "STORED", "CREATED", "EXPIRES"],
                        list.snapshots.iter().map(row),
                    )
                },
            )?;
        }
    }
    Ok(0)
}

fn origin(snapshot: &Snapshot) -> String {
    match snapshot.turn {
        Some(turn) => format!("turn {turn}"),
        None if snapshot.disk_only => "disk-only".into(),
        None => snapshot.origin.clone(),
    }
}

fn stored(snapshot: &Snapshot) -> String {
    if snapshot.durable { show_size(snapshot.stored_bytes) } else { "storing".into() }
}

/// Each sandbox hangs from the snapshot that it last took or restored.
pub fn draw_tree(tree: &Tree) -> String {
    let named = |id: &str, name: &Option<String>| {
        name.as_ref().map_or_else(|| id.into(), |name| format!("{id} ({name})"))
    };
    // A tree can start from a snapshot of another.
    let ids: HashSet<_> = tree.snapshots.iter().map(|it| it.id.as_str()).collect();
    let inside = |id: &Option<String>| ids.get(id.as_deref()?).copied();
    let mut children = HashMap::<Option<&str>, Vec<(String, Option<&str>)>>::new();
    for it in &tree.snapshots {
        let label = format!("{}  {}, {}", named(&it.id, &it.name), origin(it), stored(it));
        children.entry(inside(&it.parent)).or_default().push((label, Some(&it.id)));
    }
    for it in &tree.sandboxes {
        let branch = it.branch.as_ref().map(|branch| format!(", {branch}")).unwrap_or_default();
        children
            .entry(inside(&it.snapshot))
            .or_default()
            .push((format!("{}  {}{branch}", named(&it.id, &it.name), it.state), None));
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
