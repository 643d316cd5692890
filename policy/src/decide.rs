//! The decision: from a grant and a request to a permit, or a denial with its reason.

use crate::{
    Effect, Grant, Host, HostPattern, Network, PathPattern, Rule, network::is_public, path::Readings,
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
    /// What the gate itself resolved the host to.
    pub addresses: &'a [IpAddr],
    /// Absent for a bare connection.
    pub http: Option<Http<'a>>,
}

#[derive(Clone, Copy)]
pub struct Http<'a> {
    pub method: &'a str,
    /// As it was sent, without its query.
    pub path: &'a str,
    pub tls: bool,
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
    pub effect: Effect,
}

impl Permit {
    pub fn addresses(&self) -> &[SocketAddr] {
        &self.addresses
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Denial {
    #[error("This sandbox's grant does not list that host. Ask its owner to add it.")]
    HostNotGranted,
    #[error("This sandbox's grant does not list that port for the host. Ask its owner to add it.")]
    PortNotGranted,
    #[error("This sandbox's grant allows the host, but not that method and path.")]
    RequestNotGranted,
    #[error("This sandbox's grant denies that explicitly.")]
    DeniedByRule,
    #[error("This sandbox's grant has expired.")]
    GrantExpired,
    #[error(
        "The host's address is private or Coppice's own. The operator can open private ranges with gate.reachable_private."
    )]
    AddressClosed,
    #[error(
        "Servers could read that path in different ways. Send it without dot segments, backslashes or double encoding."
    )]
    AmbiguousPath,
    #[error("The request would carry a secret, so it must use HTTPS.")]
    SecretNeedsTls,
    #[error("The secret that the grant names is missing or cannot be read.")]
    SecretUnavailable,
    #[error("The secret that the grant names does not list that host.")]
    SecretHostMismatch,
    #[error("The TLS server name or Host header is not the host that was dialled.")]
    HostMismatch,
    #[error("That is not a well-formed host or request.")]
    Malformed,
    #[error("The host's name does not resolve.")]
    NameNotFound,
    #[error("The request could not be recorded, so it was not sent. Try again later.")]
    AuditUnavailable,
}

impl Denial {
    pub fn code(self) -> &'static str {
        match self {
            Denial::HostNotGranted => "host_not_granted",
            Denial::PortNotGranted => "port_not_granted",
            Denial::RequestNotGranted => "request_not_granted",
            Denial::DeniedByRule => "denied_by_rule",
            Denial::GrantExpired => "grant_expired",
            Denial::AddressClosed => "address_closed",
            Denial::AmbiguousPath => "ambiguous_path",
            Denial::SecretNeedsTls => "secret_needs_tls",
            Denial::SecretUnavailable => "secret_unavailable",
            Denial::SecretHostMismatch => "secret_host_mismatch",
            Denial::HostMismatch => "host_mismatch",
            Denial::Malformed => "malformed",
            Denial::NameNotFound => "name_not_found",
            Denial::AuditUnavailable => "audit_unavailable",
        }
    }
}

impl Rule {
    fn is_about_http(&self) -> bool {
        !self.methods.is_empty() || !self.paths.is_empty()
    }

    fn takes_method(&self, method: &str) -> bool {
        self.methods.is_empty() || self.methods.iter().any(|own| own.0.eq_ignore_ascii_case(method))
    }

    /// As a deny entry. A range also catches the names that resolve into it.
    fn denies_at(&self, request: &Request<'_>, address: IpAddr) -> bool {
        let in_range = matches!(&self.host, HostPattern::Network(range) if range.contains(&address));
        (in_range || [request.host].into_iter().chain(request.alias).any(|host| self.host.matches(host)))
            && (!self.needs_public() || is_public(address))
            && (self.ports.is_empty() || self.ports.iter().any(|port| port.get() == request.port))
    }

    fn allows_port(&self, port: u16) -> bool {
        self.allowed_ports().iter().any(|own| own.get() == port)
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

    /// Whether each HTTP request on the connection needs a decision of its own, so that the gate must
    /// open TLS.
    pub fn needs_inspection(&self, request: &Request<'_>) -> bool {
        let allows = |rule: &&Rule| rule.host.matches(request.host) && rule.allows_port(request.port);
        let denies = |rule: &&Rule| {
            request.addresses.iter().any(|address| rule.denies_at(request, address.to_canonical()))
        };
        let mut rules = self.allow.iter().filter(allows).chain(self.deny.iter().filter(denies));
        rules.any(|rule| rule.is_about_http() || rule.secret.is_some())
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
        let verdicts =
            request.addresses.iter().map(|address| self.decide_at(network, request, address.to_canonical()));
        let merged = verdicts.reduce(|first, next| match (first, next) {
            (Ok(mut first), Ok(next)) if (&first.secret, first.effect) == (&next.secret, next.effect) => {
                first.addresses.extend(next.addresses);
                Ok(first)
            }
            (Err(_), Ok(next)) => Ok(next),
            (first, _) => first,
        });
        merged.unwrap_or(Err(Denial::NameNotFound))
    }

    fn decide_at(&self, network: &Network, request: &Request<'_>, address: IpAddr) -> Result<Permit, Denial> {
        let denies: Vec<_> = self.deny.iter().filter(|rule| rule.denies_at(request, address)).collect();
        if denies.iter().any(|rule| !rule.is_about_http()) {
            return Err(Denial::DeniedByRule);
        }
        let mut allows: Vec<_> = self.allow.iter().collect();
        keep(&mut allows, Denial::HostNotGranted, |rule| rule.host.matches(request.host))?;
        keep(&mut allows, Denial::PortNotGranted, |rule| rule.allows_port(request.port))?;
        let open = network.is_open(address, request.port);
        keep(&mut allows, Denial::AddressClosed, |rule| {
            open && (!rule.needs_public() || is_public(address))
        })?;

        let Some(http) = request.http else {
            // Nothing on a bare connection can be checked, so no rule about HTTP may be at stake.
            if !denies.is_empty() {
                return Err(Denial::DeniedByRule);
            }
            keep(&mut allows, Denial::RequestNotGranted, |rule| !rule.is_about_http())?;
            return Ok(permit(&allows, (address, request.port).into(), None, Effect::Irreversible));
        };
        let path = Readings::of(http.path);
        if path.is_none() && allows.iter().chain(&denies).any(|rule| !rule.paths.is_empty()) {
            return Err(Denial::AmbiguousPath);
        }
        let matches = |rule: &Rule, test: fn(&PathPattern, &Readings) -> bool| {
            let on_path = |path| rule.paths.iter().any(|pattern| test(pattern, path));
            rule.takes_method(http.method) && (rule.paths.is_empty() || path.as_ref().is_some_and(on_path))
        };
        if denies.iter().any(|rule| matches(rule, PathPattern::matches_any)) {
            return Err(Denial::DeniedByRule);
        }
        keep(&mut allows, Denial::RequestNotGranted, |rule| matches(rule, PathPattern::matches_every))?;
        let secret = allows.iter().find_map(|rule| rule.secret.clone());
        if secret.is_some() && !http.tls {
            return Err(Denial::SecretNeedsTls);
        }
        let default = if matches!(http.method, "GET" | "HEAD" | "OPTIONS") {
            Effect::Read
        } else {
            Effect::Irreversible
        };
        Ok(permit(&allows, (address, request.port).into(), secret, default))
    }
}

fn keep(rules: &mut Vec<&Rule>, otherwise: Denial, test: impl Fn(&Rule) -> bool) -> Result<(), Denial> {
    rules.retain(|rule| test(rule));
    if rules.is_empty() { Err(otherwise) } else { Ok(()) }
}

fn permit(allows: &[&Rule], address: SocketAddr, secret: Option<String>, default: Effect) -> Permit {
    let effect = allows.iter().map(|rule| rule.effect.unwrap_or(default)).max().unwrap_or(default);
    Permit { addresses: vec![address], secret, effect }
}
