//! `audit why`: what was decided, who wanted it and for what, on which grounds, and what came of it.

use super::decision::{request, secret, summary, undoing};
use crate::{commands::grants, output, units::show_size};
use anyhow::{Context, Result};
use coppice_proto::api::{ContextPart, Decision, Explanation};

pub fn tell(story: &Explanation) -> Result<String> {
    let it = story.decision.as_ref().context("the server's answer has no decision")?;
    let grant = story.grant.as_ref().map(grants::as_file).transpose()?.unwrap_or_default();
    let statements: String =
        story.rules.iter().map(|(name, text)| format!("// {name}\n{}\n", text.trim_end())).collect();
    let headline = format!("{} was {} ({}).", request(it), participle(it), it.reason);
    let given = match story.inputs.iter().all(|input| input.sandbox == it.sandbox) {
        true => "The caller had been given",
        false => "The caller had been given, or a parent had before it delegated",
    };
    let parts = [
        format!("{}\n\n", output::one_line(&headline)),
        facts(story, it),
        output::section("The policy's statements that decided it", &statements),
        output::section("Its model had been shown", &context(story, it)),
        output::section(given, &calls(&story.inputs, input)),
        output::section("Its labels came from", &calls(&story.marked_by, |it| it.marks.join(", "))),
        output::section("Other records of this call", &calls(&story.related, ending)),
        output::section("The grant was", &grant),
    ];
    Ok(parts.concat())
}

fn context(story: &Explanation, it: &Decision) -> String {
    let part = |it: &ContextPart| {
        let labels = Some(it.labels.join(" ")).filter(|it| !it.is_empty()).map(|it| format!("labelled {it}"));
        let facts = [
            Some(it.role.clone()),
            Some(show_size(it.size_bytes)),
            Some(format!("BLAKE3 {:.16}", it.digest)),
            it.source.clone(),
            labels,
        ];
        let text = output::quote(it.text.as_deref().unwrap_or_default());
        format!("{}\n{text}", output::one_line(&list(facts).unwrap_or_default()))
    };
    match &it.context {
        Some(digest) if story.context.is_empty() => format!("the context {digest}, which is no longer kept"),
        _ => story.context.iter().map(part).collect(),
    }
}

fn participle(it: &Decision) -> &str {
    match it.verdict.as_str() {
        "allow" => "allowed",
        "deny" => "denied",
        "defer" => "deferred",
        other => other,
    }
}

fn facts(story: &Explanation, it: &Decision) -> String {
    let approval = story.approval.as_ref();
    let key = it.key.as_ref().filter(|key| **key != it.sandbox);
    let caller = [
        Some(it.sandbox.clone()).filter(|id| !id.is_empty()),
        it.snapshot.as_ref().map(|id| format!("since snapshot {id}")),
        key.map(|id| format!("key {id}")),
    ];
    let cost =
        [it.usd.as_ref().map(|usd| format!("${usd}")), it.tokens.map(|count| format!("{count} tokens"))];
    let policy = it.policy_version.filter(|version| *version > 0).map(|version| format!("version {version}"));
    let approver = it.approver.as_ref().or(approval.and_then(|it| it.approver.as_ref()));
    let review = [
        approval.map(|it| format!("{} is {}", it.id, it.state)).or_else(|| it.approval.clone()),
        approver.map(|id| format!("decided by {id}")),
        approval.and_then(|it| it.comment.as_ref()).map(|comment| format!("who said {comment:?}")),
    ];
    output::facts([
        ("when", Some(output::time(&it.time))),
        ("caller", list(caller)),
        (
            "process",
            it.process
                .as_deref()
                .map(|text| if it.sandbox.starts_with("ag") { text.into() } else { output::claim(text) }),
        ),
        ("goal", story.grant.as_ref().and_then(|grant| grant.goal.clone())),
        ("intent", it.intent.as_deref().map(output::claim)),
        (
            "tool",
            it.tool.as_ref().zip(it.tool_version).map(|(name, version)| format!("{name}, version {version}")),
        ),
        ("arguments", it.arguments.clone()),
        ("detail", it.detail.clone()),
        ("effect", it.effect.clone()),
        ("secret", secret(it)),
        ("history", Some(it.history.join(", "))),
        ("policy", list([policy].into_iter().chain(it.rules.iter().cloned().map(Some)))),
        ("approval", list(review)),
        ("outcome", approval.and_then(|it| it.outcome.clone()).or_else(|| it.outcome.clone())),
        ("was given", Some(input(it))),
        ("cost", list(cost)),
        ("left labels", Some(it.marks.join(", "))),
        ("to undo", undoing(it)),
    ])
}

fn list(parts: impl IntoIterator<Item = Option<String>>) -> Option<String> {
    parts.into_iter().flatten().reduce(|all, part| format!("{all}, {part}"))
}

/// A line for each, which ends in what `note` says of it.
fn calls(decisions: &[Decision], note: fn(&Decision) -> String) -> String {
    let row =
        |it: &Decision| [output::time(&it.time), it.id.clone(), output::clip(&summary(it), 60), note(it)];
    output::columns(decisions.iter().map(row))
}

fn input(it: &Decision) -> String {
    let digest = it.input_digest.as_ref().map(|digest| format!("BLAKE3 {digest}"));
    list([it.input_bytes.map(show_size), digest]).unwrap_or_default()
}

fn ending(it: &Decision) -> String {
    let verdict = format!("{} ({})", participle(it), it.reason);
    let approver = it.approver.as_ref().map(|id| format!("decided by {id}"));
    let outcome = it.outcome.as_ref().map(|outcome| format!("outcome {outcome}"));
    list([Some(verdict), approver, outcome]).unwrap_or_default()
}
