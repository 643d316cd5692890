//! The decision: from a grant and a request to a permit, or a denial with its reason.

use crate::{
    Demands, Denial, Effect, Grant, HeaderRule, Host, HostPattern, Network, PathPattern, Rule,
    demands::is_model_host, is_model_call, is_unset, network::is_public, path::Readings,
};
use std::{
    net::{IpAddr, SocketAddr},
    time::SystemTime,
};

pub struct Request<'a> {
    pub host: &'a Host,
    /// What the client calls the host, in its TLS hello or `Host` header. It can only get it denied.
    pub alias: Option<&'a Host>,
    pub port: u16,
    /// What the gate itself resolved the host to. `None` where the operator leaves that to a proxy, and
    /// the host then counts as public.
    pub addresses: Option<&'a [IpAddr]>,
    /// Absent for a bare connection.
    pub http: Option<Http<'a>>,
}

#[derive(Clone, Copy)]
pub struct Http<'a> {
    pub method: &'a str,
    /// As it was sent, without its query.
    pub path: &'a str,
    /// It asks to go on in another protocol, in which anything can be said.
    pub upgrade: bool,
    /// It has a header that some servers obey in place of its method or path.
    pub overridden: bool,
}

impl Request<'_> {
    pub(crate) fn places(&self) -> impl Iterator<Item = Option<IpAddr>> {
        let known = self.addresses.into_iter().flatten().map(|address| Some(address.to_canonical()));
        known.chain(self.addresses.is_none().then_some(None))
    }
}

/// Leave to look a name up. Only a decision makes one.
pub struct Lookup<'a>(&'a str);

impl Lookup<'_> {
    pub fn name(&self) -> &str {
        self.0
    }
}

/// Leave to dial. Only a decision makes one.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Permit {
    addresses: Vec<SocketAddr>,
    pub secret: Option<String>,
    /// For a request that goes over TLS.
    pub headers: Option<HeaderRule>,
    pub effect: Effect,
    pub demands: Demands,
    pub is_public: bool,
}

impl Permit {
    fn terms(&self) -> (&Option<String>, Effect, &Demands, bool) {
        (&self.secret, self.effect, &self.demands, self.is_public)
    }

    /// Empty if a proxy resolves the host.
    pub fn addresses(&self) -> &[SocketAddr] {
        &self.addresses
    }
}

impl Rule {
    pub(crate) fn is_about_http(&self) -> bool {
        !self.methods.is_empty() || !self.paths.is_empty()
    }

    fn is_for(&self, request: &Request<'_>) -> bool {
        self.host.matches(request.host) && self.allows_port(request.port)
    }

    fn takes_method(&self, method: &str) -> bool {
        self.methods.is_empty() || self.methods.iter().any(|own| own.0.eq_ignore_ascii_case(method))
    }

    /// By any of its names. A range also catches the names that resolve into it.
    fn catches(&self, request: &Request<'_>, address: Option<IpAddr>) -> bool {
        let in_range = address.is_some_and(
            |address| matches!(&self.host, HostPattern::Network(range) if range.contains(&address)),
        );
        (in_range || [request.host].into_iter().chain(request.alias).any(|host| self.host.matches(host)))
            && (!self.needs_public() || address.is_none_or(is_public))
    }

    fn denies_at(&self, request: &Request<'_>, address: Option<IpAddr>) -> bool {
        self.catches(request, address)
            && (self.ports.is_empty() || self.ports.iter().any(|port| port.get() == request.port))
    }

    /// An address that only a proxy knows could be any.
    fn excepts(&self, address: Option<IpAddr>) -> bool {
        self.except.iter().any(|range| address.is_none_or(|address| range.matches(&Host::Address(address))))
    }
}

impl Grant {
    /// A name may be looked up only if something at it could be allowed, or DNS would carry data out.
    pub fn decide_lookup<'a>(&self, name: &'a str, now: SystemTime) -> Result<Lookup<'a>, Denial> {
        let host = Host::Name(name.into());
        let denies_all = |rule: &Rule| {
            rule.host.matches(&host) && rule.ports.is_empty() && !rule.is_about_http() && !rule.needs_public()
        };
        if self.has_expired(now) {
            Err(Denial::GrantExpired)
        } else if self.deny.iter().any(denies_all) {
            Err(Denial::DeniedByRule)
        } else if self.allow.iter().any(|rule| rule.host.matches(&host)) {
            Ok(Lookup(name))
        } else {
            Err(Denial::HostNotGranted)
        }
    }

    /// Whether this grant could have any connection inspected. A team's policy or a branch can too.
    pub fn may_inspect(&self) -> bool {
        let mut rules = self.allow.iter().chain(&self.deny).chain(&self.require);
        !self.headers.is_empty()
            || !self.history.is_empty()
            || self.budget.is_set()
            || rules.any(|rule| rule.is_about_http() || rule.secret.is_some() || !is_unset(&rule.demands))
    }

    /// The entries that have demands there. Like a deny, a demand holds for any reading of a request.
    fn demanding<'a, 'b>(
        &'a self,
        request: &'b Request<'b>,
        address: Option<IpAddr>,
    ) -> impl Iterator<Item = &'a Rule> + use<'a, 'b> {
        self.allow.iter().chain(&self.require).filter(move |rule| {
            !is_unset(&rule.demands) && rule.allows_port(request.port) && rule.catches(request, address)
        })
    }

    /// Whether a demand there can be met only for single HTTP requests.
    fn demands_http(&self, request: &Request<'_>, address: Option<IpAddr>) -> bool {
        let is_metered = |meter: bool| meter && self.budget.counts_models();
        is_metered([request.host].into_iter().chain(request.alias).any(is_model_host))
            || self
                .demanding(request, address)
                .any(|rule| rule.demands.approval || is_metered(rule.demands.meter))
    }

    /// Whether each HTTP request on the connection needs a decision of its own, so that the gate must
    /// open TLS.
    pub fn needs_inspection(&self, request: &Request<'_>) -> bool {
        let allows = self.allow.iter().chain(&self.require).filter(|rule| rule.is_for(request));
        let denies = |rule: &&Rule| request.places().any(|address| rule.denies_at(request, address));
        let mut rules = allows.chain(self.deny.iter().filter(denies));
        rules.any(|rule| rule.is_about_http() || rule.secret.is_some())
            || request.places().any(|address| self.demands_http(request, address))
            || self.headers_for(request.host, request.port).is_some_and(|rule| !rule.set.is_empty())
    }

    /// Whether anything at all could be allowed at the request's host and port.
    pub fn reaches(&self, network: &Network, request: &Request<'_>, now: SystemTime) -> Result<(), Denial> {
        if self.has_expired(now) {
            return Err(Denial::GrantExpired);
        }
        let verdicts = request.places().map(|address| self.rules_at(network, request, address).map(drop));
        verdicts.reduce(|first, next| next.or(first)).unwrap_or(Err(Denial::NameNotFound))
    }

    /// The permit is for the first address that is allowed, and for the others allowed on the same terms.
    pub fn decide(
        &self,
        network: &Network,
        request: &Request<'_>,
        now: SystemTime,
    ) -> Result<Permit, Denial> {
        if self.has_expired(now) {
            return Err(Denial::GrantExpired);
        }
        let verdicts = request.places().map(|address| self.decide_at(network, request, address));
        let merged = verdicts.reduce(|first, next| match (first, next) {
            (Ok(mut first), Ok(next)) if first.terms() == next.terms() => {
                first.addresses.extend(next.addresses);
                Ok(first)
            }
            (Err(_), Ok(next)) => Ok(next),
            (first, _) => first,
        });
        let headers = request.http.and(self.headers_for(request.host, request.port)).cloned();
        merged.unwrap_or(Err(Denial::NameNotFound)).map(|permit| Permit { headers, ..permit })
    }

    /// The allow and deny entries that are left once the host, port and address have been judged.
    fn rules_at(
        &self,
        network: &Network,
        request: &Request<'_>,
        address: Option<IpAddr>,
    ) -> Result<[Vec<&Rule>; 2], Denial> {
        let denies: Vec<_> = self.deny.iter().filter(|rule| rule.denies_at(request, address)).collect();
        if denies.iter().any(|rule| !rule.is_about_http()) {
            return Err(Denial::DeniedByRule);
        }
        let mut allows: Vec<_> = self.allow.iter().collect();
        keep(&mut allows, Denial::HostNotGranted, |rule| rule.host.matches(request.host))?;
        keep(&mut allows, Denial::PortNotGranted, |rule| rule.allows_port(request.port))?;
        keep(&mut allows, Denial::DeniedByRule, |rule| !rule.excepts(address))?;
        let open = address.is_none_or(|address| network.is_open(address, request.port));
        keep(&mut allows, Denial::AddressClosed, |rule| {
            open && (!rule.needs_public() || address.is_none_or(is_public))
        })?;
        Ok([allows, denies])
    }

    fn decide_at(
        &self,
        network: &Network,
        request: &Request<'_>,
        address: Option<IpAddr>,
    ) -> Result<Permit, Denial> {
        let [mut allows, denies] = self.rules_at(network, request, address)?;
        let mut demanding: Vec<_> = self.demanding(request, address).collect();
        let Some(http) = request.http else {
            // Nothing on a bare connection can be checked, so no rule about HTTP may be at stake.
            if !denies.is_empty() {
                return Err(Denial::DeniedByRule);
            }
            keep(&mut allows, Denial::RequestNotGranted, |rule| !rule.is_about_http())?;
            if self.demands_http(request, address) {
                let has_approval = demanding.iter().any(|rule| rule.demands.approval);
                return Err(if has_approval { Denial::CannotDefer } else { Denial::CannotMeter });
            }
            return Ok(permit(request, address, &allows, &demanding));
        };
        let required: Vec<_> = self.require.iter().filter(|rule| rule.is_for(request)).collect();
        let rules = || allows.iter().chain(&denies).chain(&demanding).chain(&required);
        if http.overridden && rules().any(|rule| rule.is_about_http()) {
            return Err(Denial::AmbiguousRequest);
        }
        let has_paths = rules().any(|rule| !rule.paths.is_empty());
        let path = has_paths.then(|| Readings::of(http.path).ok_or(Denial::AmbiguousPath)).transpose()?;
        let matches = |rule: &Rule, test: fn(&PathPattern, &Readings) -> bool| {
            let on_path = |path| rule.paths.iter().any(|pattern| test(pattern, path));
            rule.takes_method(http.method) && (rule.paths.is_empty() || path.as_ref().is_some_and(on_path))
        };
        if denies.iter().any(|rule| matches(rule, PathPattern::matches_any)) {
            return Err(Denial::DeniedByRule);
        }
        keep(&mut allows, Denial::RequestNotGranted, |rule| matches(rule, PathPattern::matches_every))?;
        demanding.retain(|rule| matches(rule, PathPattern::matches_any));
        Ok(permit(request, address, &allows, &demanding))
    }
}

fn keep(rules: &mut Vec<&Rule>, otherwise: Denial, test: impl Fn(&Rule) -> bool) -> Result<(), Denial> {
    rules.retain(|rule| test(rule));
    if rules.is_empty() { Err(otherwise) } else { Ok(()) }
}

fn permit(request: &Request<'_>, address: Option<IpAddr>, allows: &[&Rule], demanding: &[&Rule]) -> Permit {
    let meter = [request.host].into_iter().chain(request.alias).any(is_model_host);
    let mut demands = Demands { meter, ..Demands::default() };
    demanding.iter().for_each(|rule| demands.add(&rule.demands));
    let is_read = |rule: &Rule, http: Http<'_>| {
        (matches!(http.method, "GET" | "HEAD" | "OPTIONS") && !http.upgrade && !http.overridden)
            || ((rule.demands.meter || is_model_host(request.host)) && is_model_call(&http))
    };
    let default = |rule: &Rule| {
        if request.http.is_some_and(|http| is_read(rule, http)) { Effect::Read } else { Effect::Irreversible }
    };
    let effect = allows.iter().map(|rule| rule.effect.unwrap_or_else(|| default(rule))).max();
    Permit {
        addresses: Vec::from_iter(address.map(|address| SocketAddr::new(address, request.port))),
        secret: request.http.and(allows.iter().find_map(|rule| rule.secret.clone())),
        headers: None,
        effect: effect.unwrap_or(Effect::Irreversible),
        demands,
        is_public: address.is_none_or(is_public),
    }
}
