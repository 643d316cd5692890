//! The catalog's JSON columns.

use serde::{Serialize, de::DeserializeOwned};

pub(super) fn to_json(value: &impl Serialize) -> String {
    serde_json::to_string(value).unwrap_or_default()
}

/// For what the catalog itself stored.
pub(super) fn from_json<T: DeserializeOwned + Default>(json: &str) -> T {
    serde_json::from_str(json).unwrap_or_default()
}
