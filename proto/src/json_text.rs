//! A field that is JSON text in a protocol buffer, and that value itself in JSON.

use serde::{Deserialize, Deserializer, Serialize, Serializer, ser::Error};
use serde_json::Value;

pub fn serialize<S: Serializer>(text: &Option<String>, serializer: S) -> Result<S::Ok, S::Error> {
    text.as_deref()
        .map(serde_json::from_str::<Value>)
        .transpose()
        .map_err(Error::custom)?
        .serialize(serializer)
}

pub fn deserialize<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Option<String>, D::Error> {
    Ok(Option::<Value>::deserialize(deserializer)?.map(|value| value.to_string()))
}
