//! What an entry asks of the calls that it concerns, beside allowing them.

use crate::{Host, Http, Invalid, Labels, history::check_label};
use std::collections::BTreeSet;

const MAX_MARKS: usize = 16;
const MAX_HEADERS: usize = 16;
/// These need no `meter`.
const MODEL_HOSTS: [&str; 2] = ["api.openai.com", "api.anthropic.com"];
const MODEL_PATHS: [&str; 4] = ["/completions", "/responses", "/embeddings", "/messages"];

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Demands {
    pub approval: bool,
    pub marks: Labels,
    pub meter: bool,
    /// In lower case.
    pub declared_headers: BTreeSet<String>,
}

impl Demands {
    pub(crate) fn check(&self) -> Result<(), Invalid> {
        if self.marks.len() > MAX_MARKS || self.declared_headers.len() > MAX_HEADERS {
            return Err(Invalid(format!(
                "an entry has at most {MAX_MARKS} marks and {MAX_HEADERS} declared headers"
            )));
        }
        self.marks.iter().try_for_each(|label| check_label(label))
    }

    pub(crate) fn add(&mut self, other: &Demands) {
        self.approval |= other.approval;
        self.meter |= other.meter;
        self.marks.extend(other.marks.iter().cloned());
        self.declared_headers.extend(other.declared_headers.iter().cloned());
    }

    pub(crate) fn includes(&self, other: &Demands) -> bool {
        (self.approval || !other.approval)
            && (self.meter || !other.meter)
            && self.marks.is_superset(&other.marks)
            && self.declared_headers.is_superset(&other.declared_headers)
    }
}

pub(crate) fn is_model_host(host: &Host) -> bool {
    matches!(host, Host::Name(name) if MODEL_HOSTS.contains(&name.as_str()))
}

/// Whether a request to a model API is one whose use the gate can meter.
pub fn is_model_call(http: &Http<'_>) -> bool {
    let is_plain = http.path.bytes().all(|it| it.is_ascii_alphanumeric() || b"/-_.".contains(&it));
    // OpenAI's threads have messages too, and those are stored.
    let is_call = MODEL_PATHS.iter().any(|end| http.path.ends_with(end)) && !http.path.contains("/threads/");
    http.method == "POST" && is_plain && is_call && !http.upgrade && !http.overridden
}
