//! Header rules: what the gate sets on HTTPS requests to a host. They allow nothing.

use crate::{Grant, Host, HostPattern, Invalid, scheme::is_settable};
use serde::{Deserialize, Serialize};
use std::collections::{BTreeMap, BTreeSet};

pub(crate) const HTTPS_PORT: u16 = 443;
const MAX_HEADERS: usize = 32;
const MAX_VALUE: usize = 16 << 10;
const MAX_SECRETS: usize = 8;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct HeaderRule {
    pub host: HostPattern,
    /// In a value, `${secret:NAME}` stands for that secret.
    #[serde(default)]
    pub set: BTreeMap<String, String>,
}

/// The text before the first secret, then each secret's name with the text that follows it.
fn split(value: &str) -> (&str, impl Iterator<Item = (&str, &str)>) {
    let mut parts = value.split(HeaderRule::OPENING);
    (parts.next().unwrap_or_default(), parts.map(|part| part.split_once('}').unwrap_or(("", part))))
}

impl HeaderRule {
    pub const OPENING: &str = "${secret:";

    pub fn secrets(&self) -> BTreeSet<&str> {
        self.set.values().flat_map(|value| split(value).1).map(|(name, _)| name).collect()
    }

    /// What a secret holds is not searched for further names.
    pub fn fill<'a>(value: &'a str, secret: impl Fn(&str) -> &'a str) -> String {
        let (start, rest) = split(value);
        [start].into_iter().chain(rest.flat_map(|(name, text)| [secret(name), text])).collect()
    }

    fn check(&self) -> Result<(), String> {
        let names: BTreeSet<_> = self.set.keys().map(|name| name.to_ascii_lowercase()).collect();
        let is_plain = |value: &String| value.len() <= MAX_VALUE && !value.contains(char::is_control);
        if !matches!(self.host, HostPattern::Name(_) | HostPattern::Under(_)) {
            Err("must be for a name or a wildcard".into())
        } else if let Some(name) = self.set.keys().find(|name| !is_settable(name)) {
            Err(format!("cannot set a header called {name:.130?}"))
        } else if names.len() < self.set.len() {
            Err("sets one header twice".into())
        } else if !self.set.values().all(is_plain) {
            Err(format!("has a value that is not one line of at most {MAX_VALUE} bytes"))
        } else if self.secrets().contains("") {
            Err("has a `${secret:` that is not `${secret:NAME}`".into())
        } else if names.len() > MAX_HEADERS || self.secrets().len() > MAX_SECRETS {
            Err(format!("has over {MAX_HEADERS} headers or {MAX_SECRETS} secrets"))
        } else {
            Ok(())
        }
    }
}

impl Grant {
    /// Only the most specific one applies.
    pub(crate) fn headers_for(&self, host: &Host, port: u16) -> Option<&HeaderRule> {
        let matching = self.headers.iter().filter(|rule| port == HTTPS_PORT && rule.host.matches(host));
        matching.reduce(|best, next| if best.host.covers(&next.host) { next } else { best })
    }

    pub(crate) fn check_headers(&self) -> Result<(), Invalid> {
        for (index, rule) in self.headers.iter().enumerate() {
            let invalid = |why: &str| Invalid(format!("the header rule for {} {why}", rule.host));
            rule.check().map_err(|why| invalid(&why))?;
            if self.headers[..index].iter().any(|other| other.host == rule.host) {
                return Err(invalid("is there twice"));
            }
            let mut with_secrets =
                self.allow.iter().filter(|it| it.secret.is_some() && it.allows_port(HTTPS_PORT));
            if let Some(entry) = with_secrets.find(|entry| entry.host.overlaps(&rule.host)) {
                return Err(invalid(&format!("could meet the secret of the entry for {}", entry.host)));
            }
        }
        Ok(())
    }
}
