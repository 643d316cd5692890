//! Creating and listing sandboxes, and reading the grant files that go with that.

use super::{PAGE_SIZE, all_pages};
use crate::{
    args::{CreateOptions, Format, PlacementOptions, Reach},
    client::{Answer, Client},
    output::{self, or_dash},
    units::show_size,
};
use anyhow::{Context, Result, ensure};
use coppice_policy::Grant;
use coppice_proto::api::{self, CreateSandboxRequest, ListSandboxesRequest, SandboxList};
use std::{fs::File, io::Read, path::Path};

const MAX_GRANT_FILE: u64 = 1 << 20;

pub fn read_grant(path: &Path) -> Result<Grant> {
    let read = || {
        let text = std::io::read_to_string(File::open(path)?.take(MAX_GRANT_FILE + 1))?;
        ensure!(text.len() as u64 <= MAX_GRANT_FILE, "it is over the limit of 1 MiB");
        ensure!(
            !text.trim_start_matches('\u{feff}').trim().is_empty(),
            "it is empty; to allow nothing, write `allow = []`"
        );
        let is_single = text.lines().any(|line| ["[allow]", "[deny]"].contains(&line.trim()));
        ensure!(!is_single, "write `[[allow]]` and `[[deny]]`, with two brackets");
        Ok(toml::from_str(&text)?)
    };
    read().with_context(|| format!("the grant in {}", path.display()))
}

pub fn wire_grant(grant: &Grant) -> Result<api::Grant> {
    Ok(serde_json::from_value(serde_json::to_value(grant)?)?)
}

pub fn grant(reach: Reach) -> Result<api::Grant> {
    let mut grant = reach.grant.as_deref().map(read_grant).transpose()?.unwrap_or_default();
    grant.allow.extend(reach.allow);
    wire_grant(&grant)
}

pub fn request(options: CreateOptions) -> Result<CreateSandboxRequest> {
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
        grant: Some(grant(options.reach)?),
        volumes: options.volume,
        cold_boot: options.boot.cold_boot,
        placement: placement(options.placement),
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

pub async fn list(mut client: Client, format: Format) -> Result<()> {
    let sandboxes = all_pages(async |page_token| {
        let page = client
            .list_sandboxes(ListSandboxesRequest { page_size: PAGE_SIZE, page_token })
            .await
            .answer()?;
        Ok((page.sandboxes, page.next_page_token))
    });
    output::show(format, &SandboxList { sandboxes: sandboxes.await?, next_page_token: None }, |list| {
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
            ]
        };
        output::table(
            ["ID", "NAME", "STATE", "TEMPLATE", "CPUS", "MEMORY", "NODE", "EXPIRES"],
            list.sandboxes.iter().map(row),
        )
    })
}
