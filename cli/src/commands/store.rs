//! The store as a whole, and the volumes in it.

use super::{PAGE_SIZE, all_pages, remove_each};
use crate::{
    args::{StoreCommand, VolumeCommand},
    client::{Answer, Client},
    output::{self, or_dash},
    units::show_size,
};
use anyhow::Result;
use coppice_proto::api::*;

/// Damage makes the exit code 1.
pub async fn manage(mut client: Client, command: StoreCommand) -> Result<i32> {
    let problems = match command {
        StoreCommand::Stats(format) => {
            return output::show(format, &client.get_store_stats(Empty {}).await.answer()?, output::fields)
                .map(|()| 0);
        }
        StoreCommand::Gc(format) => {
            let done = client.collect_store(Empty {}).await.answer()?;
            output::show(format, &done, |it| {
                let Collection {
                    manifests_deleted: manifests,
                    layers_deleted: deleted,
                    layers_repacked: repacked,
                    ..
                } = it;
                let freed = show_size(it.freed_bytes);
                format!(
                    "freed {freed}: deleted {manifests} manifests and {deleted} layers, and repacked {repacked}\n"
                ) + &describe(&it.problems)
            })?;
            if !done.problems.is_empty() {
                output::hint(
                    "damage kept some data from being freed; `coppice store verify` shows what it affects",
                );
            }
            done.problems
        }
        StoreCommand::Verify(format) => {
            let done = client.verify_store(Empty {}).await.answer()?;
            output::show(format, &done, |it| {
                let Verification { manifests, layers, .. } = it;
                let (read, found) = (show_size(it.read_bytes), it.problems.len());
                format!("checked {manifests} manifests and {layers} layers, {read}: {found} damaged\n")
                    + &describe(&it.problems)
            })?;
            if !done.problems.is_empty() {
                output::hint(
                    "restore each object from a backup, or remove what needs it and run `coppice store gc`",
                );
            }
            done.problems
        }
    };
    Ok(i32::from(!problems.is_empty()))
}

fn describe(problems: &[Problem]) -> String {
    let line = |it: &Problem| match &it.affects[..] {
        [] => format!("{}\n", it.message),
        affected => format!("{}\n  needed by {}\n", it.message, affected.join(" ")),
    };
    output::printable(&problems.iter().map(line).collect::<String>())
}

pub async fn volume(mut client: Client, command: VolumeCommand) -> Result<i32> {
    match command {
        VolumeCommand::Create { name, size } => output::line(
            &client.create_volume(CreateVolumeRequest { name, size_bytes: size }).await.answer()?.id,
        )?,
        VolumeCommand::Inspect { volume, format } => {
            output::show(format, &client.get_volume(VolumeRef { volume }).await.answer()?, output::fields)?
        }
        VolumeCommand::Rm { volumes } => {
            return remove_each(client, volumes, async |client, volume| {
                client.delete_volume(VolumeRef { volume }).await.answer()
            })
            .await;
        }
        VolumeCommand::Ls(format) => {
            let volumes = all_pages(async |page_token| {
                let page = client
                    .list_volumes(ListVolumesRequest { page_size: PAGE_SIZE, page_token })
                    .await
                    .answer()?;
                Ok((page.volumes, page.next_page_token))
            });
            output::show(format, &VolumeList { volumes: volumes.await?, next_page_token: None }, |list| {
                let row = |it: &Volume| {
                    let (size, readers) = (show_size(it.size_bytes), it.readers.len().to_string());
                    [
                        it.id.clone(),
                        it.name.clone(),
                        size,
                        or_dash(&it.writer),
                        readers,
                        output::time(&it.created_at),
                    ]
                };
                output::table(
                    ["ID", "NAME", "SIZE", "WRITER", "READERS", "CREATED"],
                    list.volumes.iter().map(row),
                )
            })?;
        }
    }
    Ok(0)
}
