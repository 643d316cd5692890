//! Listing and naming templates, their builds and pools, and hints.

use super::{PAGE_SIZE, all_pages, build, remove_each};
use crate::{
    args::{Format, HintOptions, PoolCommand, TemplateCommand},
    client::{Answer, Client},
    output::{self, or_dash},
    units::show_size,
};
use anyhow::{Context, Result};
use coppice_proto::api::*;

pub async fn manage(mut client: Client, command: TemplateCommand) -> Result<i32> {
    match command {
        TemplateCommand::Build(options) => build::run(client, *options).await?,
        TemplateCommand::Ls(format) => list(client, format).await?,
        TemplateCommand::Inspect { template, format } => output::show(
            format,
            &client.get_template(TemplateRef { template }).await.answer()?,
            output::fields,
        )?,
        TemplateCommand::Tag { template, name } => {
            drop(client.name_template(NameTemplateRequest { template, name }).await.answer()?)
        }
        TemplateCommand::Rm { templates } => {
            let remove = async |client: &mut Client, template| {
                client.delete_template(TemplateRef { template }).await.answer()
            };
            return remove_each(client, templates, remove).await;
        }
        TemplateCommand::Builds(format) => list_builds(client, format).await?,
        TemplateCommand::Logs { build } => drop(build::follow(&mut client, build, std::io::stdout()).await?),
        TemplateCommand::Cancel { build } => drop(client.cancel_build(BuildRef { build }).await.answer()?),
        TemplateCommand::Prune(format) => {
            output::show(format, &client.prune_steps(Empty {}).await.answer()?, output::fields)?
        }
    }
    Ok(0)
}

async fn list(mut client: Client, format: Format) -> Result<()> {
    let templates = all_pages(async |page_token| {
        let page = client
            .list_templates(ListTemplatesRequest { page_size: PAGE_SIZE, page_token })
            .await
            .answer()?;
        Ok((page.templates, page.next_page_token))
    });
    output::show(format, &TemplateList { templates: templates.await?, next_page_token: None }, |list| {
        let named = list.templates.iter().flat_map(|it| it.names.iter().map(move |name| (name.clone(), it)));
        let row = |(name, it): (String, &Template)| {
            let created = it.created_at.as_deref().map_or("stock".into(), output::time);
            [
                name,
                it.id.clone(),
                it.cpus.to_string(),
                show_size(it.memory_bytes),
                show_size(it.disk_bytes),
                created,
            ]
        };
        output::table(["NAME", "ID", "CPUS", "MEMORY", "DISK", "CREATED"], named.map(row))
    })
}

async fn list_builds(mut client: Client, format: Format) -> Result<()> {
    let builds = all_pages(async |page_token| {
        let page =
            client.list_builds(ListBuildsRequest { page_size: PAGE_SIZE, page_token }).await.answer()?;
        Ok((page.builds, page.next_page_token))
    });
    output::show(format, &BuildList { builds: builds.await?, next_page_token: None }, |list| {
        let row = |it: &Build| {
            let [run, cached] = [it.steps_run, it.steps_cached].map(|count| count.to_string());
            [
                it.id.clone(),
                it.names.join(" "),
                it.state.clone(),
                or_dash(&it.template),
                run,
                cached,
                output::time(&it.created_at),
            ]
        };
        output::table(
            ["ID", "NAMES", "STATE", "TEMPLATE", "RUN", "CACHED", "CREATED"],
            list.builds.iter().map(row),
        )
    })
}

pub async fn pool(mut client: Client, command: PoolCommand) -> Result<()> {
    match command {
        PoolCommand::Set { template, size, shape } => {
            let size = (size != "auto")
                .then(|| size.parse())
                .transpose()
                .ok()
                .context("a pool's size is a number or `auto`")?;
            let request = SetPoolRequest {
                template,
                size,
                cpus: shape.cpus,
                memory_bytes: shape.memory,
                disk_bytes: shape.disk,
            };
            Ok(client.set_pool(request).await.answer().map(drop)?)
        }
        PoolCommand::Ls(format) => {
            output::show(format, &client.list_pools(Empty {}).await.answer()?, |list| {
                let row = |it: &Pool| {
                    let [cpus, target, warm] = [it.cpus, it.target, it.warm].map(|number| number.to_string());
                    let [memory, disk, held] = [it.memory_bytes, it.disk_bytes, it.held_bytes].map(show_size);
                    let size = it.size.map_or("auto".into(), |size| size.to_string());
                    [
                        if it.names.is_empty() { it.template.clone() } else { it.names.join(" ") },
                        cpus,
                        memory,
                        disk,
                        size,
                        target,
                        warm,
                        held,
                        or_dash(&it.problem),
                    ]
                };
                output::table(
                    ["TEMPLATE", "CPUS", "MEMORY", "DISK", "SIZE", "TARGET", "WARM", "HELD", "PROBLEM"],
                    list.pools.iter().map(row),
                )
            })
        }
    }
}

pub async fn hint(mut client: Client, options: HintOptions) -> Result<()> {
    let HintOptions { template, image, sandbox, count, shape, ttl, wait } = options;
    let (cpus, memory_bytes, disk_bytes, ttl_seconds) =
        (shape.cpus, shape.memory, shape.disk, ttl.map(|ttl| ttl.as_secs()));
    let request =
        HintRequest { template, image, sandbox, count, cpus, memory_bytes, disk_bytes, ttl_seconds, wait };
    Ok(client.hint(request).await.answer().map(drop)?)
}
