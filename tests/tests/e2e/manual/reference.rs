//! The reference pages that come from the API's own descriptions.

use coppice_policy::{Deferral, Denial};
use coppice_proto::{API_DESCRIPTOR, Code};
use coppice_tests::{Server, assert_generated};
use prost::Message;
use prost_types::{FileDescriptorProto, FileDescriptorSet};
use serde_json::Value;
use std::collections::{BTreeMap, HashMap};

const GRANTS: [(&str, &str); 7] = [
    ("Grant", "The top level"),
    ("Rule", "`[[allow]]`, `[[deny]]` and `[[require]]`"),
    ("Bound", "`args.NAME`"),
    ("Budget", "`[budget]`"),
    ("Limits", "`[limits]`"),
    ("HistoryRule", "`[[history]]`"),
    ("HeaderRule", "`[[headers]]`"),
];

fn description() -> Value {
    Server::shared().get("/openapi.json")
}

/// The comment above the item that has this path in its file's descriptor.
fn comment(file: &FileDescriptorProto, path: &[i32]) -> String {
    let found = file.source_code_info.iter().flat_map(|it| &it.location).find(|it| it.path == path);
    Vec::from_iter(found.map_or("", |it| it.leading_comments()).split_whitespace()).join(" ")
}

fn files() -> Vec<FileDescriptorProto> {
    FileDescriptorSet::decode(API_DESCRIPTOR).unwrap().file
}

fn kind(schema: &Value, link: fn(&str) -> String) -> String {
    let alternatives = schema["oneOf"].as_array().into_iter().flatten();
    if let Some(path) = alternatives.chain([schema]).find_map(|it| it["$ref"].as_str()) {
        return link(path.rsplit('/').next().unwrap());
    }
    match schema["type"].as_str().or(schema["type"][0].as_str()).unwrap_or("JSON") {
        "array" => format!("list of {}", kind(&schema["items"], link)),
        "object" if schema["additionalProperties"].is_object() => {
            format!("map of {}", kind(&schema["additionalProperties"], link))
        }
        "string" if schema["format"] == "binary" => "bytes".into(),
        other => other.into(),
    }
}

/// By name: each message that REST carries, as its comment and a table of its fields in their order.
fn messages(schemas: &Value, link: fn(&str) -> String) -> BTreeMap<String, String> {
    let mut all = BTreeMap::new();
    for file in files() {
        for (message, at) in file.message_type.iter().zip(0..).filter(|it| schemas[it.0.name()].is_object()) {
            let rows = String::from_iter(message.field.iter().zip(0..).filter_map(|(field, number)| {
                let schema = schemas[message.name()]["properties"].get(field.name())?;
                Some(format!(
                    "| `{}` | {} | {} |\n",
                    field.name(),
                    kind(schema, link),
                    comment(&file, &[4, at, 2, number])
                ))
            }));
            let table = if rows.is_empty() {
                "It has no fields.\n".into()
            } else {
                format!("| Field | Type | Meaning |\n|---|---|---|\n{rows}")
            };
            all.insert(
                message.name().into(),
                format!("{}\n\n{table}", comment(&file, &[4, at])).trim_start().into(),
            );
        }
    }
    all
}

fn link(name: &str) -> String {
    match name {
        "Empty" => String::new(),
        "OutputLine" => "[output](../api.md#output-streams)".into(),
        _ => format!("[{name}](messages.md#{})", name.to_lowercase()),
    }
}

fn route(method: &str, path: &str, operation: &Value, note: &str) -> String {
    let body = |content: &Value| match content.as_object().and_then(|it| it.iter().next()) {
        Some((media, it)) => format!(
            "{}{}",
            if media.ends_with("ndjson") { "lines of " } else { "" },
            kind(&it["schema"], link)
        ),
        None => String::new(),
    };
    let parameters = operation["parameters"].as_array().unwrap().iter().filter(|it| it["in"] == "query");
    let query = parameters.map(|it| format!("`{}`", it["name"].as_str().unwrap()));
    let takes =
        Vec::from_iter(query.chain([body(&operation["requestBody"]["content"])]).filter(|it| !it.is_empty()))
            .join(", ");
    let (name, gives) =
        (operation["operationId"].as_str().unwrap(), body(&operation["responses"]["200"]["content"]));
    format!(
        "| `{} {}` | {name} | {takes} | {gives} | {note} |\n",
        method.to_uppercase(),
        path.trim_start_matches("/api/v1")
    )
}

#[test]
fn the_routes_and_errors() {
    let (description, files) = (description(), files());
    let paths = description["paths"].as_object().unwrap().iter();
    let operations = paths.flat_map(|(path, it)| {
        it.as_object()
            .unwrap()
            .iter()
            .map(move |(method, it)| (it["operationId"].as_str().unwrap(), (method, path, it)))
    });
    let (operations, file) =
        (HashMap::<_, _>::from_iter(operations), files.iter().find(|it| !it.service.is_empty()).unwrap());
    let rows = String::from_iter(file.service[0].method.iter().zip(0..).map(|(rpc, at)| {
        let note = comment(file, &[6, 0, 2, at]);
        match operations.get(rpc.name()) {
            Some((method, path, it)) => route(method, path, it, &note),
            None => format!("| In gRPC only | {} | | | {note} |\n", rpc.name()),
        }
    }));
    let mut errors = BTreeMap::<_, Vec<_>>::new();
    Code::ALL.iter().for_each(|it| {
        errors.entry(it.http_status()).or_default().push(format!(
            "`{}`{}",
            it.name(),
            if it.retryable() { " (r)" } else { "" }
        ))
    });
    let errors = String::from_iter(
        errors.iter().map(|(status, codes)| format!("| {status} | {} |\n", codes.join(", "))),
    );
    let page = format!(
        "# Routes and errors\n\nRoutes are under `/api/v1`. [The API](../api.md) has the conventions, and the few routes that take no key. Names in backticks go in the query.\n\n\
         | Route | RPC | Takes | Gives | Note |\n|---|---|---|---|---|\n{rows}\n## Errors\n\nThose with (r) are `retryable`.\n\n| Status | Codes |\n|---|---|\n{errors}"
    );
    assert_generated("api.md", &page);
}

#[test]
fn the_messages() {
    let all = messages(&description()["components"]["schemas"], link);
    let sections = String::from_iter(
        all.iter().filter(|it| it.0 != "Empty").map(|(name, text)| format!("\n## {name}\n\n{text}")),
    );
    assert_generated(
        "messages.md",
        &format!(
            "# Messages\n\nThe bodies of [the routes](api.md), as JSON. Times are RFC 3339.\n{sections}"
        ),
    );
}

#[test]
fn the_grants() {
    let all = messages(&description()["components"]["schemas"], |_| "table".into());
    let sections = String::from_iter(GRANTS.map(|(name, title)| format!("\n## {title}\n\n{}", all[name])));
    let deferrals = Deferral::ALL.iter().map(|it| (it.code(), it.to_string()));
    let reasons = deferrals.chain(Denial::ALL.iter().map(|it| (it.code(), it.to_string())));
    let reasons = String::from_iter(reasons.map(|(code, text)| format!("| `{code}` | {text} |\n")));
    let page = format!(
        "# Grants\n\nA grant is TOML in a file, and the same shape as JSON in the API. [The gate](../gate.md#grants) has an example, and how entries combine.\n{sections}\n\
         ## Reasons\n\nA call that is allowed has `granted`, and a change of grant `widened` or `narrowed`. One that is deferred or denied has one of these, and its caller is told the sentence.\n\n| Reason | Sentence |\n|---|---|\n{reasons}"
    );
    assert_generated("grants.md", &page);
}
