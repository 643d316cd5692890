//! The grant, and what makes one well formed.

use crate::{
    Budget, Demands, HeaderRule, HistoryRule, HostPattern, Invalid, Limits, PathPattern, ToolRule,
    history::check_label, is_unset,
};
use serde::{Deserialize, Serialize};
use std::{
    fmt,
    num::NonZeroU16,
    str::FromStr,
    time::{Duration, SystemTime},
};

const MAX_ENTRIES: usize = 1000;
/// As JSON. The audit log holds each grant whole.
const MAX_BYTES: usize = 256 << 10;
const MAX_GOAL: usize = 4096;
const MAX_LIFETIME: Duration = Duration::from_secs(100 * 365 * 86_400);
const DEFAULT_PORTS: [NonZeroU16; 2] = [NonZeroU16::new(80).unwrap(), NonZeroU16::new(443).unwrap()];

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(from = "crate::entry::Written", into = "crate::entry::Written")]
pub struct Grant {
    pub goal: Option<String>,
    pub expires: Option<Expiry>,
    pub allow: Vec<Rule>,
    pub deny: Vec<Rule>,
    /// These allow nothing, and add their demands. One with none keeps the caution of a parent's grant: with
    /// methods or paths it has ambiguous requests refused, and a bare name is looked up as if under a wildcard.
    pub require: Vec<Rule>,
    pub allow_tools: Vec<ToolRule>,
    pub deny_tools: Vec<ToolRule>,
    pub require_tools: Vec<ToolRule>,
    pub history: Vec<HistoryRule>,
    pub headers: Vec<HeaderRule>,
    pub limits: Limits,
    pub budget: Budget,
    pub approval_timeout: Option<Span>,
}

/// An empty list stands for one that was left out.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[serde(into = "crate::entry::Fields")]
pub struct Rule {
    pub host: HostPattern,
    pub ports: Vec<NonZeroU16>,
    pub methods: Vec<Method>,
    pub paths: Vec<PathPattern>,
    pub secret: Option<String>,
    pub effect: Option<Effect>,
    pub public_only: bool,
    pub all_ports: bool,
    /// Ranges that an allow entry does not reach. Unlike a deny, they leave other entries alone.
    pub except: Vec<HostPattern>,
    pub demands: Demands,
}

/// From weakest to strongest.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Effect {
    Read,
    Idempotent,
    Compensatable,
    Irreversible,
}

impl Effect {
    pub fn name(self) -> &'static str {
        ["read", "idempotent", "compensatable", "irreversible"][self as usize]
    }
}

impl Grant {
    /// For when it has been put together from others.
    pub fn check_size(&self) -> Result<(), Invalid> {
        match serde_json::to_vec(self).is_ok_and(|json| json.len() <= MAX_BYTES) {
            true => Ok(()),
            false => Err(Invalid(format!("a grant is at most {} KiB as JSON", MAX_BYTES >> 10))),
        }
    }

    pub fn allows_nothing(&self) -> bool {
        self.allow.is_empty() && self.allow_tools.is_empty()
    }

    /// Whether its gate may have to ask the control plane before a request.
    pub fn needs_ledger(&self) -> bool {
        let has_demands = |rule: &Rule| rule.demands.approval || !rule.demands.marks.is_empty();
        !self.allow.is_empty()
            && (self.budget.is_set() || self.allow.iter().chain(&self.require).any(has_demands))
    }

    /// Checks what no single field shows, and fixes a relative expiry as an instant.
    pub fn issue(mut self, now: SystemTime) -> Result<Grant, Invalid> {
        let invalid = |why: String| Err(Invalid(why));
        let hosts = self.allow.len() + self.deny.len() + self.require.len() + self.headers.len();
        let tools = self.allow_tools.len() + self.deny_tools.len() + self.require_tools.len();
        if hosts + tools + self.history.len() > MAX_ENTRIES {
            return invalid(format!("a grant has at most {MAX_ENTRIES} entries"));
        }
        if self.goal.as_ref().is_some_and(|goal| goal.len() > MAX_GOAL) {
            return invalid(format!("the goal is longer than {MAX_GOAL} bytes"));
        }
        if let Some(rule) = self.deny.iter().find(|rule| rule.secret.is_some() || rule.effect.is_some()) {
            return invalid(format!("the deny entry for {} cannot have a secret or an effect", rule.host));
        }
        if let Some(rule) = self.deny.iter().find(|rule| !rule.except.is_empty()) {
            return invalid(format!("the deny entry for {} cannot have `except`", rule.host));
        }
        if self.deny.iter().any(|rule| !is_unset(&rule.demands))
            || self.deny_tools.iter().any(ToolRule::has_demands)
        {
            return invalid("a deny entry cannot have an effect, an approval, marks or a meter".into());
        }
        if let Some(rule) = self.require.iter().find(|rule| **rule != rule.as_requirement()) {
            return invalid(format!(
                "the require entry for {} cannot have a secret, an effect or `except`",
                rule.host
            ));
        }
        if self.budget.amounts().iter().flatten().any(|it| *it > Budget::MOST) {
            return invalid(format!("a budget is at most {}", Budget::MOST));
        }
        self.history.iter().try_for_each(|rule| check_label(&rule.after))?;
        self.check_size()?;
        for rule in self.allow.iter().chain(&self.deny).chain(&self.require) {
            if rule.all_ports && !rule.ports.is_empty() {
                return invalid(format!("the entry for {} has both `ports` and `all_ports`", rule.host));
            }
            let is_range = |it: &HostPattern| matches!(it, HostPattern::Network(_));
            if rule.except.len() > MAX_ENTRIES || !rule.except.iter().all(is_range) {
                return invalid(format!(
                    "`except` takes up to {MAX_ENTRIES} addresses and CIDRs, and no names"
                ));
            }
        }
        self.check_headers()?;
        let with_secrets: Vec<_> = self.allow.iter().filter(|rule| rule.secret.is_some()).collect();
        for (index, rule) in with_secrets.iter().enumerate() {
            if let Some(other) =
                with_secrets[..index].iter().find(|other| other.secret != rule.secret && other.overlaps(rule))
            {
                return invalid(format!(
                    "the entries for {} and {} could put two secrets on one request",
                    other.host, rule.host
                ));
            }
        }
        self.expires = self.expires.map(|expiry| match expiry {
            Expiry::After(lifetime) => Expiry::at(now + lifetime.min(MAX_LIFETIME)),
            Expiry::At(instant) => Expiry::at(instant),
        });
        if self.has_expired(now) { invalid("the grant has already expired".into()) } else { Ok(self) }
    }

    pub fn expires_at(&self) -> Option<SystemTime> {
        self.expires.map(|expiry| match expiry {
            Expiry::At(instant) => instant,
            // Only a grant that was never issued is still relative, and it allows nothing.
            Expiry::After(_) => SystemTime::UNIX_EPOCH,
        })
    }

    /// Whether the grant's first author wrote this very name, so that looking it up carries no data out.
    pub(crate) fn fixes(&self, name: &str) -> bool {
        let bare = Rule::bare(HostPattern::Name(name.into()));
        self.allow.iter().any(|rule| rule.host == bare.host) && !self.require.contains(&bare)
    }

    pub(crate) fn has_expired(&self, now: SystemTime) -> bool {
        self.expires_at().is_some_and(|instant| instant <= now)
    }
}

impl Rule {
    pub(crate) fn bare(host: HostPattern) -> Rule {
        Rule {
            host,
            ports: Vec::new(),
            methods: Vec::new(),
            paths: Vec::new(),
            secret: None,
            effect: None,
            public_only: false,
            all_ports: false,
            except: Vec::new(),
            demands: Demands::default(),
        }
    }

    /// Empty for all of them.
    pub(crate) fn allowed_ports(&self) -> &[NonZeroU16] {
        if self.ports.is_empty() && !self.all_ports { &DEFAULT_PORTS } else { &self.ports }
    }

    pub(crate) fn allows_port(&self, port: u16) -> bool {
        self.all_ports || self.allowed_ports().iter().any(|own| own.get() == port)
    }

    pub(crate) fn needs_public(&self) -> bool {
        self.public_only || self.host == HostPattern::Public
    }

    pub(crate) fn as_requirement(&self) -> Rule {
        Rule { secret: None, effect: None, except: Vec::new(), ..self.clone() }
    }

    /// Whether one request could match both allow entries.
    pub(crate) fn overlaps(&self, other: &Rule) -> bool {
        fn meet<T>(a: &[T], b: &[T], overlap: impl Fn(&T, &T) -> bool) -> bool {
            a.is_empty() || b.is_empty() || a.iter().any(|a| b.iter().any(|b| overlap(a, b)))
        }
        self.host.overlaps(&other.host)
            && meet(self.allowed_ports(), other.allowed_ports(), PartialEq::eq)
            && meet(&self.methods, &other.methods, PartialEq::eq)
            && meet(&self.paths, &other.paths, PathPattern::overlaps)
    }
}

/// An allow entry in short form: `HOST` or `HOST:PORT`.
impl FromStr for Rule {
    type Err = Invalid;

    fn from_str(text: &str) -> Result<Rule, Invalid> {
        let (host, ports) = match (text.parse(), text.rsplit_once(':')) {
            (Err(_), Some((host, port))) if !port.contains('/') => {
                (host.parse()?, vec![port.parse().map_err(|_| Invalid(format!("{port:?} is not a port")))?])
            }
            (host, _) => (host?, Vec::new()),
        };
        Ok(Rule { ports, ..Rule::bare(host) })
    }
}

/// In upper case.
#[derive(Clone, Debug, PartialEq)]
pub struct Method(pub(crate) String);

impl Method {
    /// IANA's registry, and the `PURGE` of caches. A misspelt method in a deny entry would deny nothing.
    pub fn known() -> impl Iterator<Item = &'static str> {
        "GET POST PUT HEAD DELETE PATCH OPTIONS CONNECT TRACE QUERY PURGE ACL BASELINE-CONTROL BIND CHECKIN \
         CHECKOUT COPY LABEL LINK LOCK MERGE MKACTIVITY MKCALENDAR MKCOL MKREDIRECTREF MKWORKSPACE MOVE \
         ORDERPATCH PROPFIND PROPPATCH REBIND REPORT SEARCH UNBIND UNCHECKOUT UNLINK UNLOCK UPDATE \
         UPDATEREDIRECTREF VERSION-CONTROL"
            .split(' ')
    }
}

impl FromStr for Method {
    type Err = Invalid;

    fn from_str(text: &str) -> Result<Method, Invalid> {
        if Method::known().any(|known| known.eq_ignore_ascii_case(text)) {
            return Ok(Method(text.to_ascii_uppercase()));
        }
        Err(Invalid(format!("{text:?} is not an HTTP method; leave `methods` out to match them all")))
    }
}

impl fmt::Display for Method {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Expiry {
    After(Duration),
    At(SystemTime),
}

impl Expiry {
    /// In whole milliseconds, as it is stored.
    pub(crate) fn at(instant: SystemTime) -> Expiry {
        let since = instant.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default();
        Expiry::At(instant - Duration::from_nanos(u64::from(since.subsec_nanos() % 1_000_000)))
    }
}

impl FromStr for Expiry {
    type Err = Invalid;

    fn from_str(text: &str) -> Result<Expiry, Invalid> {
        let parsed = humantime::parse_duration(text)
            .map(Expiry::After)
            .or_else(|_| humantime::parse_rfc3339(text).map(Expiry::At));
        parsed.map_err(|_| {
            Invalid(format!(
                "{text:?} is neither a duration like \"2h\" nor a UTC time like \"2030-01-31T12:00:00Z\""
            ))
        })
    }
}

impl fmt::Display for Expiry {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Expiry::After(lifetime) => humantime::format_duration(*lifetime).fmt(f),
            Expiry::At(instant) => humantime::format_rfc3339_millis(*instant).fmt(f),
        }
    }
}

/// From a second to 30 days.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Span(pub Duration);

impl FromStr for Span {
    type Err = Invalid;

    fn from_str(text: &str) -> Result<Span, Invalid> {
        let span =
            humantime::parse_duration(text).ok().filter(|it| (1..=30 * 86_400).contains(&it.as_secs()));
        span.map(Span).ok_or_else(|| Invalid(format!("{text:?} is not a duration from \"1s\" to \"30d\"")))
    }
}

impl fmt::Display for Span {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        humantime::format_duration(self.0).fmt(f)
    }
}
