//! Hosts in canonical form, and the patterns that match them.

use crate::Invalid;
use ipnet::IpNet;
use std::{fmt, net::IpAddr, str::FromStr};

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Host {
    /// In lower case, with no final dot.
    Name(String),
    Address(IpAddr),
}

impl FromStr for Host {
    type Err = Invalid;

    fn from_str(text: &str) -> Result<Host, Invalid> {
        let bare = text.strip_prefix('[').and_then(|rest| rest.strip_suffix(']')).unwrap_or(text);
        if let Ok(address) = bare.parse::<IpAddr>() {
            return Ok(Host::Address(address.to_canonical()));
        }
        let name = text.strip_suffix('.').unwrap_or(text).to_ascii_lowercase();
        let is_label = |label: &str| {
            (1..=63).contains(&label.len())
                && label.bytes().all(|b| b.is_ascii_alphanumeric() || b"-_".contains(&b))
        };
        // Resolvers read `2130706433` and `0x7f.1` as addresses.
        let numeric = name
            .rsplit('.')
            .next()
            .is_some_and(|last| last.starts_with("0x") || last.bytes().all(|b| b.is_ascii_digit()));
        if name.len() <= 253 && name.split('.').all(is_label) && !numeric {
            return Ok(Host::Name(name));
        }
        let hint = match text {
            _ if text.contains('/') => "; give no scheme or path",
            _ if text.contains(':') => "; give no port here",
            _ if !text.is_ascii() => "; write it in punycode",
            _ => "",
        };
        Err(Invalid(format!(
            "\"{}\" is not a host name or address{hint}",
            format!("{text:.260}").escape_debug()
        )))
    }
}

impl Host {
    /// As in a URL.
    pub fn with_port(&self, port: u16) -> String {
        match self {
            Host::Name(name) => format!("{name}:{port}"),
            Host::Address(address) => std::net::SocketAddr::new(*address, port).to_string(),
        }
    }
}

impl fmt::Display for Host {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Host::Name(name) => name.fmt(f),
            Host::Address(address) => address.fmt(f),
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum HostPattern {
    Name(String),
    /// Names under this one at any depth, but not itself.
    Under(String),
    Network(IpNet),
    /// Any host. A rule with it holds only for public addresses.
    Public,
}

/// Addresses are judged as IPv4 where they can be, so a range inside `::ffff:0:0/96` must be too.
fn unmapped(network: IpNet) -> IpNet {
    match network.addr().to_canonical() {
        IpAddr::V4(address) if network.addr().is_ipv6() => {
            IpNet::new(address.into(), network.prefix_len() - 96).unwrap_or(network)
        }
        _ => network,
    }
}

fn is_under(name: &str, parent: &str) -> bool {
    name.strip_suffix(parent).is_some_and(|rest| rest.ends_with('.'))
}

impl HostPattern {
    pub fn matches(&self, host: &Host) -> bool {
        match (self, host) {
            (HostPattern::Public, _) => true,
            (HostPattern::Name(own), Host::Name(name)) => own == name,
            (HostPattern::Under(parent), Host::Name(name)) => is_under(name, parent),
            (HostPattern::Network(network), Host::Address(address)) => network.contains(address),
            _ => false,
        }
    }

    /// Whether it matches every host that `other` does.
    pub fn covers(&self, other: &HostPattern) -> bool {
        match (self, other) {
            (HostPattern::Public, _) => true,
            (HostPattern::Under(parent), HostPattern::Name(name) | HostPattern::Under(name))
                if is_under(name, parent) =>
            {
                true
            }
            (HostPattern::Network(outer), HostPattern::Network(inner)) => outer.contains(inner),
            _ => self == other,
        }
    }

    #[inline]
    pub fn overlaps(&self, other: &HostPattern) -> bool {
        match (self, other) {
            // Comparing two grants asks this of every pair of their entries.
            (HostPattern::Name(own), HostPattern::Name(theirs)) => own == theirs,
            _ => self.covers(other) || other.covers(self),
        }
    }
}

impl FromStr for HostPattern {
    type Err = Invalid;

    fn from_str(text: &str) -> Result<HostPattern, Invalid> {
        if let Ok(network) = text.parse::<IpNet>() {
            return Ok(HostPattern::Network(unmapped(network.trunc())));
        }
        let rest = text.strip_prefix("*.").unwrap_or(text);
        if rest.contains('*') {
            return Err(Invalid(format!(
                "{text:?} is not a host pattern; write *.example.org, or public for any public host"
            )));
        }
        match (rest.parse()?, rest != text) {
            (Host::Name(name), true) => Ok(HostPattern::Under(name)),
            (Host::Name(name), false) if name == "public" => Ok(HostPattern::Public),
            (Host::Name(name), false) => Ok(HostPattern::Name(name)),
            (Host::Address(address), false) => Ok(HostPattern::Network(address.into())),
            (Host::Address(_), true) => {
                Err(Invalid(format!("{text:?} is not a host pattern; write a range as a CIDR")))
            }
        }
    }
}

impl fmt::Display for HostPattern {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            HostPattern::Name(name) => name.fmt(f),
            HostPattern::Under(name) => write!(f, "*.{name}"),
            HostPattern::Network(network) if network.prefix_len() == network.max_prefix_len() => {
                network.addr().fmt(f)
            }
            HostPattern::Network(network) => network.fmt(f),
            HostPattern::Public => "public".fmt(f),
        }
    }
}
