//! Grants, canonical requests and decisions. There is no I/O and no clock here, so the same inputs
//! always give the same decision.

mod bound;
mod budget;
mod cedar;
mod decide;
mod demands;
mod denial;
mod entry;
mod grant;
mod headers;
mod history;
mod host;
mod limits;
mod mandate;
mod narrow;
mod network;
mod path;
mod scheme;
mod slips;
mod terms;
mod tool;

pub use bound::{Bound, is_like};
pub use budget::{Budget, Usd};
pub use cedar::{Facts, Policy, Say};
pub use decide::{Http, Lookup, Permit, Request};
pub use demands::{Demands, is_model_call};
pub use denial::{Deferral, Denial};
pub use grant::{Effect, Expiry, Grant, Method, Rule, Span};
pub use headers::HeaderRule;
pub use history::{HistoryRule, Labels, Then};
pub use host::{Host, HostPattern};
pub use limits::Limits;
pub use mandate::{Branch, Grounds, Mandate, Ruling, Verdict};
pub use network::{Network, Opening};
pub use path::PathPattern;
pub use scheme::{AwsKey, Scheme, Terms};
pub use terms::{Arguments, Condition, Objection, Rate, Schema, Step, ToolCall, ToolTerms};
pub use tool::{ToolPattern, ToolPermit, ToolRule};

/// Why some text is not a grant or a part of one.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct Invalid(String);

/// Reads and writes each type as the string that its `FromStr` and `Display` use.
macro_rules! serde_as_text {
    ($($type:ty),*) => {$(
        impl serde::Serialize for $type {
            fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
                serializer.collect_str(self)
            }
        }

        impl<'de> serde::Deserialize<'de> for $type {
            fn deserialize<D: serde::Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
                let unquoted = |error| serde::de::Error::custom(format!("put this value in quotes: {error}"));
                String::deserialize(deserializer).map_err(unquoted)?.parse().map_err(serde::de::Error::custom)
            }
        }
    )*};
}

serde_as_text!(Expiry, Host, HostPattern, Method, Opening, PathPattern, Rate, Span, ToolPattern);

fn is_unset<T: Default + PartialEq>(value: &T) -> bool {
    *value == T::default()
}

/// Adds those of `more` that `list` lacks.
fn unite<'a, T: Clone + PartialEq + 'a>(list: &mut Vec<T>, more: impl IntoIterator<Item = &'a T>) {
    for item in more {
        if !list.contains(item) {
            list.push(item.clone());
        }
    }
}
