//! Decisions as data. Nothing here dials anything.

mod cedar;
mod delegation;
mod history;
mod hosts;
mod money;
mod properties;
mod tools;

use coppice_policy::{
    Arguments, Branch, Deferral, Demands, Denial, Effect, Grant, Host, Http, Mandate, Network, Policy,
    Request, Ruling, Schema, ToolTerms, Verdict,
};
use serde_json::json;
use std::{
    fmt,
    net::IpAddr,
    sync::LazyLock,
    time::{Duration, SystemTime, UNIX_EPOCH},
};

/// That of every tool here.
static SCHEMA: LazyLock<Schema> = LazyLock::new(|| {
    Schema::compile(json!({ "type": "object", "properties": { "nights": { "type": "integer" } } })).unwrap()
});

fn now() -> SystemTime {
    UNIX_EPOCH + Duration::from_secs(1_800_000_000)
}

fn try_grant(text: &str) -> Result<Grant, String> {
    let grant = toml::from_str::<Grant>(text).map_err(|error| error.to_string())?;
    grant.issue(now()).map_err(|error| error.to_string())
}

fn grant(text: &str) -> Grant {
    try_grant(text).unwrap()
}

fn network() -> Network {
    let reachable_private = vec!["10.1.0.0/16".parse().unwrap(), "127.0.0.0/8:443".parse().unwrap()];
    Network { reachable_private, own: vec!["10.1.0.1:443".parse().unwrap()], ..Network::default() }
}

/// `text` is `HOST[=ALIAS] PORT ADDRESS`, then `METHOD PATH [upgrade|overridden]` for HTTP. The address `proxy` is unknown.
fn with_request<T>(text: &str, then: impl FnOnce(&Request<'_>) -> T) -> T {
    let words: Vec<_> = text.split(' ').collect();
    let hosts: Vec<Host> = words[0].split('=').map(|host| host.parse().unwrap()).collect();
    let port = words[1].parse().unwrap();
    let addresses: Option<Vec<IpAddr>> =
        (words[2] != "proxy").then(|| words[2].split(',').map(|address| address.parse().unwrap()).collect());
    let [upgrade, overridden] = ["upgrade", "overridden"].map(|word| words.contains(&word));
    let http = words.get(3).map(|method| Http { method, path: words[4], upgrade, overridden });
    then(&Request { host: &hosts[0], alias: hosts.get(1), port, addresses: addresses.as_deref(), http })
}

/// All that a call is decided by.
struct Setting {
    mandate: Mandate,
    policy: Policy,
    terms: ToolTerms,
    now: SystemTime,
}

impl From<Grant> for Setting {
    fn from(grant: Grant) -> Setting {
        let mandate = Mandate { holder: "sb1".into(), grant, ..Mandate::default() };
        Setting { mandate, policy: Policy::default(), terms: ToolTerms::default(), now: now() }
    }
}

impl From<&str> for Setting {
    fn from(text: &str) -> Setting {
        Setting::from(grant(text))
    }
}

impl Setting {
    fn under(self, policy: &str) -> Setting {
        Setting { policy: Policy::parse(policy, 1).unwrap(), ..self }
    }

    fn with_terms(self, terms: &str) -> Setting {
        let terms: ToolTerms = toml::from_str(terms).unwrap();
        terms.check().unwrap();
        Setting { terms, ..self }
    }

    fn after(mut self, labels: &str) -> Setting {
        self.mandate.history.extend(labels.split_whitespace().map(String::from));
        self
    }

    fn on(mut self, branch: Branch) -> Setting {
        self.mandate.branch = branch;
        self
    }

    fn approved(mut self) -> Setting {
        self.mandate.is_approved = true;
        self
    }

    /// `call` is `lookup NAME`, `tool NAME JSON` or a request.
    fn decide(&self, call: &str) -> Outcome {
        let Setting { mandate, policy, terms, now } = self;
        if let Some(name) = call.strip_prefix("lookup ") {
            Outcome::of(mandate.decide_lookup(policy, name, *now), |_| (None, Demands::default()))
        } else if let Some((name, arguments)) = call.strip_prefix("tool ").and_then(|it| it.split_once(' ')) {
            let arguments: Arguments = serde_json::from_str(arguments).unwrap();
            let ruling = match terms.admit(name, &SCHEMA, arguments) {
                Ok(call) => mandate.decide_tool(policy, &call, *now),
                Err(objection) => Ruling::from(objection),
            };
            Outcome::of(ruling, |permit| (None, permit.demands))
        } else {
            let ruling = with_request(call, |request| mandate.decide(policy, &network(), request, *now));
            Outcome::of(ruling, |permit| (permit.secret, permit.demands))
        }
    }
}

#[derive(Debug, PartialEq)]
struct Outcome {
    deferral: Option<Deferral>,
    denial: Option<Denial>,
    effect: Option<Effect>,
    secret: Option<String>,
    demands: Demands,
    rules: Vec<String>,
}

impl Outcome {
    fn of<P>(ruling: Ruling<P>, terms: impl FnOnce(P) -> (Option<String>, Demands)) -> Outcome {
        let (permit, deferral, denial) = match ruling.verdict {
            Verdict::Allow(permit) => (Some(permit), None, None),
            Verdict::Defer(permit, deferral) => (Some(permit), Some(deferral), None),
            Verdict::Deny(objection) => (None, None, Some(objection.denial)),
        };
        let (secret, demands) = permit.map(terms).unwrap_or_default();
        Outcome {
            deferral,
            denial,
            effect: ruling.grounds.effect,
            secret,
            demands,
            rules: ruling.grounds.rules,
        }
    }

    /// 0 to allow, 1 to defer and 2 to deny.
    fn strictness(&self) -> usize {
        if self.denial.is_some() { 2 } else { usize::from(self.deferral.is_some()) }
    }
}

/// A denial's code, `defer CODE`, or `EFFECT [SECRET] [+MARK...] [metered]`.
impl fmt::Display for Outcome {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match (self.denial, self.deferral) {
            (Some(denial), _) => f.write_str(denial.code()),
            (_, Some(deferral)) => write!(f, "defer {}", deferral.code()),
            _ => {
                write!(f, "{:?}", self.effect.unwrap())?;
                self.secret.iter().try_for_each(|secret| write!(f, " {secret}"))?;
                self.demands.marks.iter().try_for_each(|label| write!(f, " +{label}"))?;
                f.write_str(if self.demands.meter { " metered" } else { "" })
            }
        }
    }
}

#[track_caller]
fn check(setting: impl Into<Setting>, cases: &[(&str, &str)]) {
    let setting: Setting = setting.into();
    for (call, expected) in cases {
        assert_eq!(setting.decide(call).to_string(), *expected, "{call}");
    }
}
