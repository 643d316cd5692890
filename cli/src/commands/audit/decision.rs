//! Decisions in a line each.

use crate::output::{self, or_dash};
use coppice_proto::api::Decision;

pub fn table(decisions: &[Decision]) -> String {
    let row = |it: &Decision| {
        [
            output::time(&it.time),
            it.id.clone(),
            output::filled(&it.sandbox),
            it.verdict.clone(),
            it.reason.clone(),
            or_dash(&secret(it)),
            output::clip(&or_dash(&it.outcome), 40),
            summary(it),
        ]
    };
    output::table(
        ["TIME", "DECISION", "SANDBOX", "VERDICT", "REASON", "SECRET", "OUTCOME", "REQUEST"],
        decisions.iter().map(row),
    )
}

/// The verb, and what it was aimed at.
pub fn request(it: &Decision) -> String {
    let port = it.port.map(|port| format!(":{port}")).unwrap_or_default();
    let place = format!("{}{port}{}", it.host, it.path.as_deref().unwrap_or_default());
    let (verb, target) = (it.method.as_ref().unwrap_or(&it.kind), it.tool.as_ref().unwrap_or(&place));
    format!("{verb} {target}").trim_end().to_owned()
}

/// The request, with the start of its arguments or detail.
pub fn summary(it: &Decision) -> String {
    match it.arguments.as_ref().or(it.detail.as_ref()) {
        Some(more) => format!("{} {}", request(it), output::clip(more, 80)),
        None => request(it),
    }
}

pub fn secret(it: &Decision) -> Option<String> {
    let version = it.secret_version.map(|version| format!("@{version}")).unwrap_or_default();
    it.secret.as_ref().map(|name| format!("{name}{version}"))
}

/// The command that compensates it, and the call which that makes.
pub fn undoing(it: &Decision) -> Option<String> {
    let step = it.compensation.as_ref()?;
    if it.compensated {
        return Some(output::one_line(&format!(
            "{} has been compensated, by a call of {}",
            it.id, step.tool
        )));
    }
    let arguments = step.args.as_deref().unwrap_or("{}");
    Some(output::one_line(&format!("`coppice audit compensate {}` calls {} {arguments}", it.id, step.tool)))
}
