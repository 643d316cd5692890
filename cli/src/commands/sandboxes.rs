//! Creating and listing sandboxes.

use super::{PAGE_SIZE, all_pages, grants};
use crate::{
    args::{CreateOptions, FarmOptions, Format, PlacementOptions},
    client::{Answer, Client},
    output::{self, or_dash},
    units::show_size,
};
use anyhow::Result;
use coppice_proto::api::{self, CreateSandboxRequest, ListSandboxesRequest, SandboxList};

pub fn request(options: CreateOptions) -> Result<CreateSandboxRequest> {
    // A child with no grant of its own takes its parent's.
    let grant = grants::given(options.reach)?.or_else(|| options.parent.is_none().then(api::Grant::default));
    let FarmOptions { turn_snapshots, step_cache, download_cache, record, reproducible, seed, start_time } =
        options.farm;
    Ok(CreateSandboxRequest {
        template: options.template,
        image: options.image,
        snapshot: options.from,
        name: options.name,
        cpus: options.shape.cpus,
        memory_bytes: options.shape.memory,
        disk_bytes: options.shape.disk,
        ttl_seconds: options.ttl.map(|ttl| ttl.as_secs()),
        on_expiry: options.on_expiry,
        env: options.env.into_iter().collect(),
        labels: options.label.into_iter().collect(),
        grant,
        parent: options.parent,
        volumes: options.volume,
        cold_boot: options.boot.cold_boot,
        placement: placement(options.placement),
        turn_snapshots,
        step_cache,
        download_cache,
        record,
        reproducible: reproducible.then(|| api::Reproducible { seed: seed.unwrap_or_default(), start_time }),
        ..Default::default()
    })
}

/// `None` if no flag was given, which leaves it to the server.
fn placement(options: PlacementOptions) -> Option<api::Placement> {
    (options != PlacementOptions::default()).then(|| api::Placement {
        node_labels: options.node_label.into_iter().collect(),
        memory_request_bytes: options.memory_request.unwrap_or_default(),
        priority: options.priority.unwrap_or_default(),
        wait_seconds: options.wait.map(|wait| wait.as_secs()),
        restore: options.restore,
    })
}

pub async fn all(client: &mut Client) -> Result<Vec<api::Sandbox>> {
    all_pages(async |page_token| {
        let page = client
            .list_sandboxes(ListSandboxesRequest { page_size: PAGE_SIZE, page_token })
            .await
            .answer()?;
        Ok((page.sandboxes, page.next_page_token))
    })
    .await
}

pub async fn list(mut client: Client, format: Format) -> Result<()> {
    output::show(format, &SandboxList { sandboxes: all(&mut client).await?, next_page_token: None }, |list| {
        let row = |it: &api::Sandbox| {
            let (memory, expires) = (show_size(it.memory_bytes), output::time(&or_dash(&it.expires_at)));
            [
                it.id.clone(),
                or_dash(&it.name),
                it.state.clone(),
                it.template.clone(),
                it.cpus.to_string(),
                memory,
                output::filled(&it.node),
                expires,
                or_dash(&it.branch),
                output::filled(&it.history.join(",")),
                or_dash(&it.activity),
            ]
        };
        output::table(
            [
                "ID", "NAME", "STATE", "TEMPLATE", "CPUS", "MEMORY", "NODE", "EXPIRES", "BRANCH", "HISTORY",
                "ACTIVITY",
            ],
            list.sandboxes.iter().map(row),
        )
    })
}
