//! What a record holds. It has no query, header or body, since those can hold credentials.

use coppice_policy::{Arguments, Effect, Labels, Usd};
use serde::{Deserialize, Serialize};
use serde_json::Value;

const MAX_TEXT: usize = 1024;
const MAX_ARGUMENTS: usize = 4096;
/// Of arguments that are longer than that: how many are kept, and how long each may be.
const KEPT_ARGUMENTS: usize = 32;
const MAX_ARGUMENT: usize = 512;
/// JSON readers refuse a line that is nested too deeply, and a record wraps its values in more levels.
const MAX_DEPTH: usize = 32;

fn is_unset<T: Default + PartialEq>(value: &T) -> bool {
    *value == T::default()
}

/// Structs whose JSON leaves out what has not been set.
macro_rules! sparse {
    ($($(#[$about:meta])* $name:ident { $($(#[$meta:meta])* $field:ident: $type:ty,)* })*) => {$(
        $(#[$about])*
        #[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
        #[serde(default)]
        pub struct $name { $($(#[$meta])* #[serde(skip_serializing_if = "is_unset")] pub $field: $type,)* }
    )*};
}

sparse! {
    /// One line of a spool.
    Record {
        previous: String,
        time: String,
        id: String,
        team: String,
        decision: Option<Decision>,
        outcome: Option<Outcome>,
        grant: Option<Value>,
        /// Why the spool's chain does not hold here.
        #[serde(rename = "break")]
        gap: Option<String>,
    }

    /// The API's `Decision` describes most of these.
    Decision {
        sandbox: String,
        kind: String,
        host: String,
        port: Option<u16>,
        method: Option<String>,
        path: Option<String>,
        verdict: String,
        reason: String,
        effect: Option<Effect>,
        secret: Option<String>,
        secret_version: Option<u64>,
        tool: Option<String>,
        tool_version: Option<u64>,
        arguments: Option<Value>,
        usd: Option<Usd>,
        detail: Option<String>,
        key: Option<String>,
        intent: Option<String>,
        process: Option<String>,
        snapshot: Option<String>,
        context: Option<String>,
        /// The id of the grant's record.
        grant: Option<String>,
        policy_version: Option<u64>,
        rules: Vec<String>,
        history: Labels,
        marks: Labels,
        approval: Option<String>,
        approver: Option<String>,
        /// With the rest, these three are what a policy is shown.
        public: bool,
        speculative: bool,
        entry_secret: Option<String>,
    }

    /// A decision can have several, and each adds to those before.
    Outcome {
        text: Option<String>,
        input_digest: Option<String>,
        input_bytes: Option<u64>,
        tokens: Option<u64>,
        /// `{"tool", "args"}`.
        compensation: Option<Value>,
    }
}

impl From<&str> for Outcome {
    fn from(text: &str) -> Outcome {
        Outcome { text: Some(cut(text)), ..Outcome::default() }
    }
}

impl Outcome {
    /// With what the caller was given.
    pub fn giving(self, input: &blake3::Hasher) -> Outcome {
        Outcome { input_digest: Some(input.finalize().to_string()), input_bytes: Some(input.count()), ..self }
    }
}

/// For any text that a caller chose.
pub fn cut(text: &str) -> String {
    text[..text.floor_char_boundary(MAX_TEXT)].replace(char::is_control, "\u{fffd}")
}

fn depth(value: &Value) -> usize {
    match value {
        Value::Array(items) => 1 + items.iter().map(depth).max().unwrap_or(0),
        Value::Object(fields) => 1 + fields.values().map(depth).max().unwrap_or(0),
        _ => 0,
    }
}

/// Whether a record can hold it whole, in that many bytes.
pub fn fits(value: &Value, bytes: usize) -> bool {
    depth(value) <= MAX_DEPTH && value.to_string().len() <= bytes
}

pub fn cut_arguments(arguments: &Arguments) -> Value {
    let whole = Value::from(arguments.clone());
    if fits(&whole, MAX_ARGUMENTS) {
        return whole;
    }
    let shorten = |(name, value): (&String, &Value)| match fits(value, MAX_ARGUMENT) {
        true => (cut(name), value.clone()),
        false => (cut(name), format!("({} bytes left out)", value.to_string().len()).into()),
    };
    Value::Object(arguments.iter().take(KEPT_ARGUMENTS).map(shorten).collect())
}
