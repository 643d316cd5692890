//! History labels, which say what a caller has read, and the rules that act on them.

use crate::{Effect, Host, HostPattern, Invalid, Request, ToolPattern, is_unset, network};
use serde::{Deserialize, Serialize};
use std::collections::BTreeSet;

const MAX_LABEL: usize = 64;

pub type Labels = BTreeSet<String>;

pub(crate) fn check_label(label: &str) -> Result<(), Invalid> {
    let is_plain = label.bytes().all(|it| matches!(it, b'a'..=b'z' | b'0'..=b'9' | b'-' | b'_'));
    if is_plain && (1..=MAX_LABEL).contains(&label.len()) {
        return Ok(());
    }
    Err(Invalid(format!(
        "the label \"{label:.70}\" is not 1 to {MAX_LABEL} lower-case letters, digits, - and _"
    )))
}

/// From weaker to stronger.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Then {
    Defer,
    Deny,
}

/// With no host and no tool, it is about all of both.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct HistoryRule {
    pub after: String,
    #[serde(skip_serializing_if = "is_unset")]
    pub host: Option<HostPattern>,
    #[serde(skip_serializing_if = "is_unset")]
    pub tool: Option<ToolPattern>,
    #[serde(default, skip_serializing_if = "is_unset")]
    pub except: Vec<HostPattern>,
    #[serde(default, skip_serializing_if = "is_unset")]
    pub reads: bool,
    pub then: Then,
}

impl HistoryRule {
    pub(crate) fn is_awake(&self, history: &Labels, effect: Effect) -> bool {
        history.contains(&self.after) && (self.reads || effect != Effect::Read)
    }

    pub(crate) fn is_about_tool(&self, name: &str) -> bool {
        self.tool.as_ref().map_or(self.host.is_none(), |tool| tool.matches(name))
    }

    pub(crate) fn is_about_host(&self, request: &Request<'_>, is_public: bool) -> bool {
        let names = || [request.host].into_iter().chain(request.alias);
        let addresses = || request.addresses.into_iter().flatten().map(|it| Host::Address(it.to_canonical()));
        let is_about = |pattern: &HostPattern| match pattern {
            HostPattern::Public => is_public,
            _ => names().any(|host| pattern.matches(host)) || addresses().any(|host| pattern.matches(&host)),
        };
        let spares = |pattern: &HostPattern| match pattern {
            HostPattern::Public => request.places().all(|place| place.is_none_or(network::is_public)),
            _ => names().all(|host| pattern.matches(host)),
        };
        self.host.as_ref().map_or(self.tool.is_none(), is_about) && !self.except.iter().any(spares)
    }
}
