//! A grant's entries for tools, and what they decide.

use crate::{Bound, Demands, Denial, Effect, Grant, Invalid, Objection, ToolCall, is_unset};
use std::{collections::BTreeMap, fmt, str::FromStr, time::SystemTime};

const MAX_NAME: usize = 200;

/// `SERVER.TOOL`, or the start of such names and a star.
#[derive(Clone, Debug, PartialEq)]
pub struct ToolPattern(String);

impl ToolPattern {
    pub fn matches(&self, name: &str) -> bool {
        self.0.strip_suffix('*').map_or(self.0 == name, |start| name.starts_with(start))
    }

    fn covers(&self, other: &ToolPattern) -> bool {
        self.matches(&other.0)
    }

    /// Whether a tool could be called this.
    pub fn is_name(text: &str) -> bool {
        (1..=MAX_NAME).contains(&text.len())
            && text.bytes().all(|it| it.is_ascii_alphanumeric() || b"_-./".contains(&it))
    }
}

impl FromStr for ToolPattern {
    type Err = Invalid;

    fn from_str(text: &str) -> Result<ToolPattern, Invalid> {
        if text == "*" || (text.contains('.') && ToolPattern::is_name(text.strip_suffix('*').unwrap_or(text)))
        {
            return Ok(ToolPattern(text.into()));
        }
        Err(Invalid(format!("\"{text:.210}\" is not SERVER.TOOL, SERVER.* or *")))
    }
}

impl fmt::Display for ToolPattern {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct ToolRule {
    pub tool: ToolPattern,
    pub args: BTreeMap<String, Bound>,
    /// It can only strengthen the tool's own.
    pub effect: Option<Effect>,
    pub demands: Demands,
}

/// Leave to call a tool. Only a decision makes one.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct ToolPermit {
    pub effect: Effect,
    pub demands: Demands,
}

impl ToolRule {
    pub(crate) fn has_demands(&self) -> bool {
        self.effect.is_some() || !is_unset(&self.demands)
    }

    fn touches(&self, call: &ToolCall) -> bool {
        self.tool.matches(&call.name)
            && self.args.iter().all(|(name, bound)| bound.touches(call.arguments.get(name)))
    }

    /// `inner`, with the bounds that it lacks, unless it reaches beyond this entry.
    pub(crate) fn fit(&self, inner: &ToolRule) -> Option<ToolRule> {
        let mut inner = Some(inner).filter(|inner| self.tool.covers(&inner.tool))?.clone();
        for (name, bound) in &self.args {
            let own = inner.args.entry(name.clone()).or_default();
            *own = bound.fit(own)?;
        }
        Some(inner)
    }

    /// Whether it could allow a call that `other` concerns, without that one's demands.
    pub(crate) fn could_escape(&self, other: &ToolRule) -> bool {
        (self.tool.covers(&other.tool) || other.tool.covers(&self.tool))
            && (self.effect < other.effect || !self.demands.includes(&other.demands))
    }
}

impl Grant {
    /// That of a key which has no ceiling.
    pub fn of_all_tools() -> Grant {
        let rule = ToolRule {
            tool: ToolPattern("*".into()),
            args: BTreeMap::new(),
            effect: None,
            demands: Demands::default(),
        };
        Grant { allow_tools: vec![rule], ..Grant::default() }
    }

    /// Whether some call of the tool could be allowed.
    pub fn reaches_tool(&self, name: &str, now: SystemTime) -> Result<(), Denial> {
        if self.has_expired(now) {
            Err(Denial::GrantExpired)
        } else if self.deny_tools.iter().any(|rule| rule.args.is_empty() && rule.tool.matches(name)) {
            Err(Denial::DeniedByRule)
        } else if self.allow_tools.iter().any(|rule| rule.tool.matches(name)) {
            Ok(())
        } else {
            Err(Denial::ToolNotGranted)
        }
    }

    pub fn decide_tool(&self, call: &ToolCall, now: SystemTime) -> Result<ToolPermit, Objection> {
        self.reaches_tool(&call.name, now)?;
        if self.deny_tools.iter().any(|rule| rule.touches(call)) {
            return Err(Denial::DeniedByRule.into());
        }
        let allows = self.allow_tools.iter().filter(|rule| rule.tool.matches(&call.name));
        let verdicts = allows.map(|rule| Objection::check(&rule.args, |name| call.arguments.get(name)));
        verdicts.reduce(|first, next| next.or(first)).unwrap_or(Err(Denial::ToolNotGranted.into()))?;
        let mut permit = ToolPermit { effect: call.effect, demands: call.demands.clone() };
        for rule in self.allow_tools.iter().chain(&self.require_tools).filter(|rule| rule.touches(call)) {
            permit.effect = permit.effect.max(rule.effect.unwrap_or(Effect::Read));
            permit.demands.add(&rule.demands);
        }
        Ok(permit)
    }
}
