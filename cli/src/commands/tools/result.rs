//! What came of a tool call.

use crate::{args::Format, output};
use anyhow::Result;
use coppice_proto::api::ToolResult;
use serde_json::Value;

/// Returns the exit code.
pub fn show_result(answer: &ToolResult, format: Format) -> Result<i32> {
    let result: Option<Value> = answer.result.as_deref().map(serde_json::from_str).transpose()?;
    output::show(format, answer, |_| result.as_ref().map(draw).unwrap_or_default())?;
    if let Some(code) = &answer.refusal {
        let message = output::one_line(answer.message.as_deref().unwrap_or("the call was refused"));
        output::hint(&format!("{message} [{code}]"));
        if let Some(approval) = &answer.approval {
            output::hint(&format!("see `coppice approvals inspect {approval}`"));
        } else if !answer.decision.is_empty() {
            output::hint(&format!("see `coppice audit why {}`", answer.decision));
        }
        return Ok(1);
    }
    let has_failed = result.is_some_and(|result| result["isError"] == true);
    if has_failed {
        output::hint("the tool reported an error");
    }
    Ok(has_failed.into())
}

/// Text as it is, and any other content as JSON.
fn draw(result: &Value) -> String {
    let content = result["content"].as_array().into_iter().flatten();
    let structured =
        result.get("structuredContent").filter(|it| !it.is_null() && result["content"][0].is_null());
    let content = content.map(|item| match item["text"].as_str() {
        Some(text) => output::printable(text),
        None => output::pretty(&item.to_string()),
    });
    let parts = content.chain(structured.map(|value| output::pretty(&value.to_string())));
    parts.map(|part| if part.ends_with('\n') { part } else { part + "\n" }).collect()
}
