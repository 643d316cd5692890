//! The grant as it is written, where entries for hosts and for tools share their lists.

use crate::{
    Bound, Budget, Demands, Effect, Expiry, Grant, HeaderRule, HistoryRule, HostPattern, Invalid, Labels,
    Limits, Method, PathPattern, Rule, Span, ToolPattern, ToolRule, is_unset,
};
use serde::{Deserialize, Deserializer, Serialize};
use std::{collections::BTreeMap, num::NonZeroU16};

/// Of ports, methods or paths in one entry.
const MAX_LIST: usize = 64;

#[derive(Default, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(crate) struct Written {
    goal: Option<String>,
    expires: Option<Expiry>,
    allow: Vec<Entry>,
    deny: Vec<Entry>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    require: Vec<Entry>,
    #[serde(skip_serializing_if = "is_unset")]
    history: Vec<HistoryRule>,
    #[serde(skip_serializing_if = "is_unset")]
    headers: Vec<HeaderRule>,
    #[serde(skip_serializing_if = "is_unset")]
    limits: Limits,
    #[serde(skip_serializing_if = "is_unset")]
    budget: Budget,
    #[serde(skip_serializing_if = "is_unset")]
    approval_timeout: Option<Span>,
}

#[derive(Clone, Serialize, Deserialize)]
#[serde(try_from = "Fields", into = "Fields")]
enum Entry {
    Host(Rule),
    Tool(ToolRule),
}

#[derive(Default, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(crate) struct Fields {
    #[serde(skip_serializing_if = "is_unset")]
    host: Option<HostPattern>,
    #[serde(deserialize_with = "list", skip_serializing_if = "is_unset")]
    ports: Vec<NonZeroU16>,
    #[serde(deserialize_with = "list", skip_serializing_if = "is_unset")]
    methods: Vec<Method>,
    #[serde(deserialize_with = "list", skip_serializing_if = "is_unset")]
    paths: Vec<PathPattern>,
    #[serde(skip_serializing_if = "is_unset")]
    secret: Option<String>,
    #[serde(skip_serializing_if = "is_unset")]
    public_only: bool,
    #[serde(skip_serializing_if = "is_unset")]
    all_ports: bool,
    #[serde(skip_serializing_if = "is_unset")]
    except: Vec<HostPattern>,
    #[serde(skip_serializing_if = "is_unset")]
    meter: bool,
    #[serde(skip_serializing_if = "is_unset")]
    declared_headers: Vec<String>,
    #[serde(skip_serializing_if = "is_unset")]
    tool: Option<ToolPattern>,
    #[serde(skip_serializing_if = "is_unset")]
    args: BTreeMap<String, Bound>,
    #[serde(skip_serializing_if = "is_unset")]
    effect: Option<Effect>,
    #[serde(skip_serializing_if = "is_unset")]
    approval: bool,
    #[serde(skip_serializing_if = "is_unset")]
    marks: Labels,
}

fn list<'de, D: Deserializer<'de>, T: Deserialize<'de>>(deserializer: D) -> Result<Vec<T>, D::Error> {
    let list = Vec::deserialize(deserializer)?;
    if (1..=MAX_LIST).contains(&list.len()) {
        return Ok(list);
    }
    Err(serde::de::Error::custom(format!(
        "list 1 to {MAX_LIST} values, or leave the key out for the default"
    )))
}

impl TryFrom<Fields> for Entry {
    type Error = Invalid;

    fn try_from(mut it: Fields) -> Result<Entry, Invalid> {
        use std::mem::take;
        let (effect, args) = (it.effect.take(), take(&mut it.args));
        let demands =
            Demands { approval: take(&mut it.approval), marks: take(&mut it.marks), ..Demands::default() };
        demands.check()?;
        args.values().try_for_each(Bound::check)?;
        let why = match (it.tool.take(), it.host.take()) {
            (Some(tool), None) if is_unset(&it) => {
                return Ok(Entry::Tool(ToolRule { tool, args, effect, demands }));
            }
            (None, Some(host)) if args.is_empty() => {
                let Fields { ports, methods, paths, secret, public_only, all_ports, except, meter, .. } = it;
                let declared_headers = it.declared_headers.iter().map(|it| it.to_ascii_lowercase()).collect();
                let demands = Demands { meter, declared_headers, ..demands };
                demands.check()?;
                let rule = Rule {
                    host,
                    ports,
                    methods,
                    paths,
                    secret,
                    effect,
                    public_only,
                    all_ports,
                    except,
                    demands,
                };
                return Ok(Entry::Host(rule));
            }
            (Some(_), None) => "an entry for a tool takes only args, effect, approval and marks",
            (None, Some(_)) => "only an entry for a tool takes args",
            _ => "an entry needs a `host` or a `tool`, and not both",
        };
        Err(Invalid(why.into()))
    }
}

impl From<Rule> for Fields {
    fn from(rule: Rule) -> Fields {
        let Rule { host, ports, methods, paths, secret, effect, public_only, all_ports, except, demands } =
            rule;
        let host = Some(host);
        Fields {
            host,
            ports,
            methods,
            paths,
            secret,
            effect,
            public_only,
            all_ports,
            except,
            ..demands.into()
        }
    }
}

impl From<Demands> for Fields {
    fn from(Demands { approval, marks, meter, declared_headers }: Demands) -> Fields {
        Fields {
            approval,
            marks,
            meter,
            declared_headers: Vec::from_iter(declared_headers),
            ..Fields::default()
        }
    }
}

impl From<Entry> for Fields {
    fn from(entry: Entry) -> Fields {
        match entry {
            Entry::Host(rule) => rule.into(),
            Entry::Tool(ToolRule { tool, args, effect, demands }) => {
                Fields { tool: Some(tool), args, effect, ..demands.into() }
            }
        }
    }
}

fn part(entries: Vec<Entry>) -> (Vec<Rule>, Vec<ToolRule>) {
    let (mut hosts, mut tools) = (Vec::new(), Vec::new());
    for entry in entries {
        match entry {
            Entry::Host(rule) => hosts.push(rule),
            Entry::Tool(rule) => tools.push(rule),
        }
    }
    (hosts, tools)
}

fn join(hosts: Vec<Rule>, tools: Vec<ToolRule>) -> Vec<Entry> {
    hosts.into_iter().map(Entry::Host).chain(tools.into_iter().map(Entry::Tool)).collect()
}

impl From<Written> for Grant {
    fn from(written: Written) -> Grant {
        let Written {
            goal,
            expires,
            allow,
            deny,
            require,
            history,
            headers,
            limits,
            budget,
            approval_timeout,
        } = written;
        let [(allow, allow_tools), (deny, deny_tools), (mut require, require_tools)] =
            [allow, deny, require].map(part);
        // As with a deny, to leave the ports out must not leave a way around it.
        for rule in require.iter_mut().filter(|it| it.ports.is_empty() && !is_unset(&it.demands)) {
            rule.all_ports = true;
        }
        Grant {
            goal,
            expires,
            allow,
            deny,
            require,
            allow_tools,
            deny_tools,
            require_tools,
            history,
            headers,
            limits,
            budget,
            approval_timeout,
        }
    }
}

impl From<Grant> for Written {
    fn from(it: Grant) -> Written {
        let Grant { goal, expires, history, headers, limits, budget, approval_timeout, .. } = it;
        let (allow, deny, require) = (
            join(it.allow, it.allow_tools),
            join(it.deny, it.deny_tools),
            join(it.require, it.require_tools),
        );
        Written { goal, expires, allow, deny, require, history, headers, limits, budget, approval_timeout }
    }
}
