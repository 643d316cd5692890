//! Which addresses a node may dial at all, whatever a grant says.

use crate::Invalid;
use ipnet::IpNet;
use std::{
    fmt,
    net::{IpAddr, SocketAddr},
    str::FromStr,
    sync::LazyLock,
};

/// IANA's special-purpose ranges, and Azure's host agent. Outside 2000::/3 no IPv6 address is public.
static NOT_PUBLIC: LazyLock<Vec<IpNet>> = LazyLock::new(|| {
    "0.0.0.0/8 10.0.0.0/8 100.64.0.0/10 127.0.0.0/8 169.254.0.0/16 172.16.0.0/12 192.0.0.0/24 192.0.2.0/24 \
     192.88.99.0/24 192.168.0.0/16 198.18.0.0/15 198.51.100.0/24 203.0.113.0/24 224.0.0.0/3 \
     168.63.129.16/32 ::/3 4000::/2 8000::/1 2001::/23 2001:db8::/32 2002::/16 3fff::/20"
        .split(' ')
        .map(|range| range.parse().expect("a CIDR"))
        .collect()
});

pub fn is_public(address: IpAddr) -> bool {
    !NOT_PUBLIC.iter().any(|range| range.contains(&address.to_canonical()))
}

/// A private range that the operator has opened, as `CIDR` or `CIDR:PORT`.
#[derive(Clone, Debug, PartialEq)]
pub struct Opening {
    range: IpNet,
    port: Option<u16>,
}

impl FromStr for Opening {
    type Err = Invalid;

    fn from_str(text: &str) -> Result<Opening, Invalid> {
        let with_port = || {
            text.rsplit_once(':')
                .and_then(|(range, port)| Some((range.parse().ok()?, Some(port.parse().ok()?))))
        };
        let parsed = text.parse().ok().map(|range| (range, None)).or_else(with_port);
        let (range, port) = parsed
            .ok_or_else(|| Invalid(format!("{text:?} is not CIDR or CIDR:PORT, such as 10.1.2.3/32:5432")))?;
        Ok(Opening { range, port })
    }
}

impl fmt::Display for Opening {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.range.fmt(f)?;
        self.port.map_or(Ok(()), |port| write!(f, ":{port}"))
    }
}

#[derive(Clone, Debug, Default)]
pub struct Network {
    pub reachable_private: Vec<Opening>,
    /// Coppice's own listeners, database and store. A listener on every interface closes its port at
    /// loopback and at the `local` addresses.
    pub own: Vec<SocketAddr>,
    pub local: Vec<IpAddr>,
    /// The listeners of the cluster's other machines.
    pub cluster: Vec<SocketAddr>,
}

impl Network {
    pub(crate) fn is_open(&self, address: IpAddr, port: u16) -> bool {
        let address = address.to_canonical();
        let is_local = || address.is_loopback() || self.local.contains(&address);
        let is_own = |own: &SocketAddr| {
            own.port() == port
                && ((own.ip().is_unspecified() && is_local()) || own.ip().to_canonical() == address)
        };
        let opens = |opening: &Opening| {
            opening.range.contains(&address) && opening.port.is_none_or(|only| only == port)
        };
        // Dialling the unspecified address reaches this machine.
        !address.is_unspecified()
            && !self.own.iter().chain(&self.cluster).any(is_own)
            && (is_public(address) || self.reachable_private.iter().any(opens))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_listener_on_every_interface_closes_its_port_only_on_this_machine() {
        let network = Network {
            reachable_private: vec!["0.0.0.0/0".parse().unwrap()],
            own: vec!["0.0.0.0:443".parse().unwrap()],
            local: vec!["10.0.0.1".parse().unwrap()],
            cluster: vec!["10.0.0.2:443".parse().unwrap()],
        };
        let open = ["127.0.0.9", "10.0.0.1", "10.0.0.2", "10.0.0.3", "93.184.216.34"]
            .map(|address| network.is_open(address.parse().unwrap(), 443));
        assert_eq!(open, [false, false, false, true, true]);
    }
}
