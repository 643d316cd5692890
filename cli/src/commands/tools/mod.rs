//! Registering, listing and calling tools.

mod inspect;
mod result;
mod spec;

pub use result::show_result;
pub use spec::check_fits_json;

use super::{build, remove_each};
use crate::{
    args::{CallOptions, ToolCommand},
    client::{Answer, Client},
    files,
    output::{self, or_dash},
};
use anyhow::Result;
use coppice_proto::api::*;

pub async fn manage(mut client: Client, command: ToolCommand) -> Result<i32> {
    match command {
        ToolCommand::Add(options) => {
            let (name, spec) = (options.name.clone(), spec::of(*options)?);
            build::pull_if_missing(&mut client, spec.image.as_ref()).await?;
            let request = SetToolServerRequest { name, spec: Some(spec) };
            let server = client.set_tool_server(request).await.answer()?;
            output::line(&server.name)?;
            if let Some(problem) = &server.problem {
                output::hint(&format!("it could not be asked for its tools: {}", output::one_line(problem)));
            }
            if !server.changes.is_empty() {
                output::hint(&format!(
                    "changes wait to be accepted; see `coppice tool inspect {}`",
                    server.name
                ));
            }
        }
        ToolCommand::Ls { servers: true, format, .. } => {
            output::show(format, &client.list_tool_servers(Empty {}).await.answer()?, servers_table)?
        }
        ToolCommand::Ls { sandbox, format, .. } => {
            let list = client.list_tools(ListToolsRequest { sandbox }).await.answer()?;
            output::show(format, &list, |list| tools_table(&list.tools))?
        }
        ToolCommand::Call(CallOptions { tool, arguments, sandbox, intent, wait, format }) => {
            let arguments = arguments.as_deref().map(files::arguments).transpose()?;
            let wait_seconds = wait.map(|wait| wait.as_secs());
            let request = CallToolRequest { tool, arguments, sandbox, intent, wait_seconds };
            return show_result(&client.call_tool(request).await.answer()?, format);
        }
        ToolCommand::Inspect { name, format } => output::show(
            format,
            &client.get_tool_server(ToolServerRef { name }).await.answer()?,
            inspect::draw,
        )?,
        ToolCommand::Accept { name, offer } => {
            client.accept_tool_server(AcceptToolServerRequest { name, offer }).await.answer()?;
        }
        ToolCommand::Rm { names } => {
            return remove_each(client, names, async |client, name| {
                client.delete_tool_server(ToolServerRef { name }).await.answer()
            })
            .await;
        }
    }
    Ok(0)
}

fn tools_table(tools: &[Tool]) -> String {
    let row = |it: &Tool| {
        [it.name.clone(), it.version.to_string(), it.effect.clone(), output::clip(it.description.trim(), 80)]
    };
    output::table(["NAME", "VERSION", "EFFECT", "DESCRIPTION"], tools.iter().map(row))
}

fn servers_table(list: &ToolServerList) -> String {
    let row = |it: &ToolServer| {
        let place = it.spec.as_ref().map(|spec| spec.url.clone().unwrap_or_else(|| spec.command.join(" ")));
        [
            it.name.clone(),
            it.state.clone(),
            it.tools.len().to_string(),
            output::clip(&or_dash(&place), 60),
            or_dash(&it.problem),
        ]
    };
    output::table(["NAME", "STATE", "TOOLS", "SERVER", "PROBLEM"], list.servers.iter().map(row))
}
