//! The whole decision: the grant, then the history, the team's policy and the branch.

use crate::{
    Deferral, Denial, Effect, Facts, Grant, HistoryRule, Host, Labels, Lookup, Network, Objection, Permit,
    Policy, Request, Say, Then, ToolCall, ToolPermit, network::is_public,
};
use std::time::SystemTime;

const WEB_PORTS: [u16; 2] = [80, 443];

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Branch {
    /// Its effects happen.
    #[default]
    Real,
    Speculative,
    Abandoned,
}

impl Branch {
    /// A state of a later release is taken for the strictest.
    pub fn named(name: &str) -> Branch {
        match name {
            "" | "committed" => Branch::Real,
            "speculative" => Branch::Speculative,
            _ => Branch::Abandoned,
        }
    }
}

/// All that one sandbox's or key's decisions depend on, but for its team's policy.
#[derive(Clone, Debug, Default)]
pub struct Mandate {
    pub holder: String,
    pub grant: Grant,
    pub history: Labels,
    pub branch: Branch,
    /// Only for one call that an approver has released.
    pub is_approved: bool,
    /// A cache, a recording or turn snapshots need to see its requests.
    pub is_watched: bool,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Verdict<P> {
    Allow(P),
    Defer(P, Deferral),
    Deny(Objection),
}

/// What a decision rested on, for its record.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Grounds {
    /// These three are known once the grant has allowed the call.
    pub effect: Option<Effect>,
    pub is_public: bool,
    pub secret: Option<String>,
    /// The policy's statements that decided it.
    pub rules: Vec<String>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Ruling<P> {
    pub verdict: Verdict<P>,
    pub grounds: Grounds,
}

impl<P, T: Into<Objection>> From<T> for Ruling<P> {
    fn from(objection: T) -> Ruling<P> {
        Ruling { verdict: Verdict::Deny(objection.into()), grounds: Grounds::default() }
    }
}

impl Mandate {
    fn facts(&self) -> Facts<'_> {
        Facts {
            holder: &self.holder,
            history: Some(&self.history),
            is_speculative: self.branch != Branch::Real,
            ..Facts::default()
        }
    }

    fn history_says(&self, effect: Effect, is_about: impl Fn(&HistoryRule) -> bool) -> Option<Then> {
        let awake =
            self.grant.history.iter().filter(|rule| rule.is_awake(&self.history, effect) && is_about(rule));
        awake.map(|rule| rule.then).max()
    }

    /// Whether decisions could differ between the requests of a connection that no entry has the gate open.
    /// The gate then opens what it can tell is HTTP.
    pub fn prefers_inspection(&self, policy: &Policy) -> bool {
        let (grant, budget) = (&self.grant, self.grant.budget);
        !policy.is_empty()
            || self.is_watched
            || self.branch != Branch::Real
            || budget.requests.or(budget.irreversible).is_some()
            || !grant.history.is_empty()
    }

    /// Whether the gate must open a connection, or refuse it.
    pub fn needs_inspection(&self, policy: &Policy, request: &Request<'_>) -> bool {
        (WEB_PORTS.contains(&request.port) && self.prefers_inspection(policy))
            || self.grant.needs_inspection(request)
    }

    /// A name is looked up unless no call to it could be allowed.
    pub fn decide_lookup<'a>(&self, policy: &Policy, name: &'a str, now: SystemTime) -> Ruling<Lookup<'a>> {
        let lookup = match self.grant.decide_lookup(name, now) {
            Ok(lookup) => lookup,
            Err(denial) => return denial.into(),
        };
        let request =
            Request { host: &Host::Name(name.into()), alias: None, port: 0, addresses: None, http: None };
        // Under a wildcard, the name itself can carry data out.
        let history = self.history_says(Effect::Read, |rule| rule.is_about_host(&request, true));
        if history.is_some() && !self.grant.fixes(name) {
            return Denial::HistoryForbids.into();
        }
        let (say, rules) = policy.judge_lookup(&Facts { host: name, ..self.facts() });
        let verdict =
            if let Say::Deny(denial) = say { Verdict::Deny(denial.into()) } else { Verdict::Allow(lookup) };
        Ruling { verdict, grounds: Grounds { effect: Some(Effect::Read), rules, ..Grounds::default() } }
    }

    pub fn decide(
        &self,
        policy: &Policy,
        network: &Network,
        request: &Request<'_>,
        now: SystemTime,
    ) -> Ruling<Permit> {
        let permit = match self.grant.decide(network, request, now) {
            Ok(permit) => permit,
            Err(denial) => return denial.into(),
        };
        match request.http {
            None if WEB_PORTS.contains(&request.port) && self.prefers_inspection(policy) => {
                let why = "a policy, history rule, budget, branch, cache or recording lets this port carry only HTTP";
                return Objection::new(Denial::RequestNotGranted, why).into();
            }
            Some(http) if http.overridden && !policy.is_empty() => return Denial::AmbiguousRequest.into(),
            _ => {}
        }
        let (method, path) = request.http.map_or(("", ""), |http| (http.method, http.path));
        let (secret, effect, port) =
            (permit.secret.as_deref().unwrap_or_default(), permit.effect, request.port);
        let is_public = permit.is_public;
        let facts = Facts { port, is_public, method, path, secret, effect: Some(effect), ..self.facts() };
        let ask = |host: &Host| policy.judge(&Facts { host: &host.to_string(), ..facts });
        let mut said = if policy.is_empty() { (Say::Allow, Vec::new()) } else { ask(request.host) };
        // What a client calls an address can only get it denied or deferred.
        if let Some(other) = request.alias.filter(|alias| *alias != request.host).map(ask)
            && !matches!(said.0, Say::Deny(_))
            && !matches!(other.0, Say::Allow | Say::Deny(Denial::PolicyNotPermitted))
        {
            said = other;
        }
        let could_be_public = request.places().any(|place| place.is_none_or(self::is_public));
        let history = self.history_says(effect, |rule| rule.is_about_host(request, could_be_public));
        let (approval, secret) = (permit.demands.approval, permit.secret.clone());
        let mut ruling = self.weigh(permit, effect, approval, history, said);
        (ruling.grounds.is_public, ruling.grounds.secret) = (is_public, secret);
        if matches!(ruling.verdict, Verdict::Defer(..)) && request.http.is_none_or(|http| http.upgrade) {
            ruling.verdict = Verdict::Deny(Denial::CannotDefer.into());
        }
        ruling
    }

    pub fn decide_tool(&self, policy: &Policy, call: &ToolCall, now: SystemTime) -> Ruling<ToolPermit> {
        let permit = match self.grant.decide_tool(call, now) {
            Ok(permit) => permit,
            Err(objection) => return objection.into(),
        };
        let (effect, approval) = (permit.effect, permit.demands.approval);
        let facts = Facts {
            tool: &call.name,
            arguments: Some(&call.arguments),
            amount: call.amount,
            effect: Some(effect),
            ..self.facts()
        };
        let history = self.history_says(effect, |rule| rule.is_about_tool(&call.name));
        self.weigh(permit, effect, approval, history, policy.judge(&facts))
    }

    fn weigh<P>(
        &self,
        permit: P,
        effect: Effect,
        approval: bool,
        history: Option<Then>,
        (say, rules): (Say, Vec<String>),
    ) -> Ruling<P> {
        let branch = if effect == Effect::Read { Branch::Real } else { self.branch };
        let asks = [
            (approval, Deferral::Grant),
            (history.is_some(), Deferral::History),
            (say == Say::Defer, Deferral::Policy),
        ];
        let asks = asks.into_iter().find(|it| it.0 && !self.is_approved).map(|it| it.1);
        let verdict = match (say, history, branch) {
            (Say::Deny(denial), ..) => Verdict::Deny(denial.into()),
            (_, Some(Then::Deny), _) => Verdict::Deny(Denial::HistoryForbids.into()),
            (.., Branch::Abandoned) => Verdict::Deny(Denial::BranchAbandoned.into()),
            _ => match asks.or((branch == Branch::Speculative).then_some(Deferral::Speculative)) {
                Some(reason) => Verdict::Defer(permit, reason),
                None => Verdict::Allow(permit),
            },
        };
        Ruling { verdict, grounds: Grounds { effect: Some(effect), rules, ..Grounds::default() } }
    }
}
