//! Cedar that is valid and names something that no call can be, so that a forbid would silently hold nothing back.

use crate::{Effect, Host, ToolPattern};
use cedar_policy::{EntityUid, Policy};
use serde_json::Value;

/// Of the id of a sandbox, build or key.
const ID_LENGTH: usize = 18;
const HOSTS: &str =
    r#"a host is one name or address, in lower case; for more, write context.host like "*.example.com""#;
const TOOLS: &str = r#"a tool is one SERVER.TOOL; for more, write context.tool like "shop.*""#;

/// Why no call has this value, if none can.
fn flaw(what: &str, text: &str) -> Option<&'static str> {
    let (is_possible, advice) = match what {
        "Host" | "host" => (text.parse::<Host>().is_ok_and(|host| host.to_string() == text), HOSTS),
        "Tool" | "tool" => (text.contains('.') && ToolPattern::is_name(text), TOOLS),
        "Sandbox" | "Key" | "Agent" => {
            let kinds: &[&str] = match what {
                "Key" => &["ky"],
                "Agent" => &["ag"],
                _ => &["sb", "bd"],
            };
            let is_id = text.len() == ID_LENGTH && kinds.iter().any(|kind| text.starts_with(kind));
            (is_id, "a principal goes by its id, and not its name")
        }
        "method" => (text == text.to_ascii_uppercase(), "a method is in upper case"),
        "effect" => (
            serde_json::from_value::<Effect>(text.into()).is_ok(),
            "an effect is read, idempotent, compensatable or irreversible",
        ),
        _ => return None,
    };
    (!is_possible).then_some(advice)
}

/// In `context.PART == "TEXT"`. A part that does not apply to a call is empty.
fn in_comparisons(json: &Value) -> Option<String> {
    let own = [("left", "right"), ("right", "left")].into_iter().find_map(|(one, other)| {
        let part = json["=="][one].get(".").filter(|it| it["left"]["Var"] == "context")?["attr"].as_str()?;
        let text = json["=="][other]["Value"].as_str().filter(|it| !it.is_empty())?;
        Some(format!("context.{part} is never \"{text:.80}\": {}", flaw(part, text)?))
    });
    own.or_else(|| match json {
        Value::Object(fields) => fields.values().find_map(in_comparisons),
        Value::Array(items) => items.iter().find_map(in_comparisons),
        _ => None,
    })
}

/// `json` is the statement's JSON form.
pub(crate) fn find(statement: &Policy, json: &Value) -> Option<String> {
    let in_entity = |it: EntityUid| {
        let advice = flaw(it.type_name().basename(), it.id().unescaped())?;
        Some(format!("no call has {:.100}: {advice}", it.to_string()))
    };
    let is_almost_defer = |name: &&str| *name != "defer" && name.to_ascii_lowercase().starts_with("defer");
    let annotation = statement.annotations().map(|it| it.0).find(is_almost_defer);
    (annotation.map(|name| format!("@{name:.40} means nothing; write @defer")))
        .or_else(|| statement.entity_literals().into_iter().find_map(in_entity))
        .or_else(|| in_comparisons(&json["conditions"]))
}
