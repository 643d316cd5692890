//! Grants, canonical requests and decisions. There is no I/O and no clock here, so the same inputs
//! always give the same decision.

mod decide;
mod denial;
mod grant;
mod headers;
mod host;
mod limits;
mod narrow;
mod network;
mod path;
mod scheme;

pub use decide::{Http, Lookup, Permit, Request};
pub use denial::Denial;
pub use grant::{Effect, Expiry, Grant, Method, Rule};
pub use headers::HeaderRule;
pub use host::{Host, HostPattern};
pub use limits::Limits;
pub use network::{Network, Opening};
pub use path::PathPattern;
pub use scheme::{AwsKey, Scheme, Terms};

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

serde_as_text!(Expiry, Host, HostPattern, Method, Opening, PathPattern);
