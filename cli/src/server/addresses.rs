//! The addresses of this machine and of the services that it uses, which the gate closes to guests.

use anyhow::{Context, Result};
use std::net::{IpAddr, SocketAddr, ToSocketAddrs};
use tonic::transport::Uri;

pub fn local() -> Result<Vec<IpAddr>> {
    let interfaces = if_addrs::get_if_addrs().context("cannot list this machine's addresses")?;
    Ok(interfaces.iter().map(if_addrs::Interface::ip).collect())
}

/// Where other machines can reach these listeners.
pub fn from_outside(listeners: &[SocketAddr]) -> Result<Vec<SocketAddr>> {
    let local = local()?;
    let spread = |listener: &SocketAddr| {
        let ips = if listener.ip().is_unspecified() { local.clone() } else { vec![listener.ip()] };
        let port = listener.port();
        ips.into_iter().filter(|ip| !ip.is_loopback()).map(move |ip| SocketAddr::new(ip, port))
    };
    Ok(listeners.iter().flat_map(spread).collect())
}

pub fn resolve(host: &str, port: u16) -> Result<Vec<SocketAddr>> {
    let host = host.trim_matches(['[', ']']);
    Ok((host, port).to_socket_addrs().with_context(|| format!("cannot resolve {host}"))?.collect())
}

pub fn http_url(url: &str) -> Result<Uri> {
    let uri = url.parse::<Uri>().ok().filter(|uri| matches!(uri.scheme_str(), Some("http" | "https")));
    uri.with_context(|| format!("{url:?} is not a URL that starts with http:// or https://"))
}

pub fn of_url(url: &str) -> Result<Vec<SocketAddr>> {
    let uri = http_url(url)?;
    let port = uri.port_u16().unwrap_or(if uri.scheme_str() == Some("http") { 80 } else { 443 });
    resolve(uri.host().unwrap_or_default(), port)
}

pub fn host_and_port(text: &str) -> Result<(&str, u16)> {
    let parts = text.rsplit_once(':').filter(|(host, _)| !host.is_empty() && !host.contains('/'));
    let parts = parts.and_then(|(host, port)| Some((host, port.parse().ok().filter(|port| *port > 0)?)));
    parts.with_context(|| format!("write HOST:PORT, not {text:?}"))
}

/// For a service that this process can start without.
pub fn if_known(setting: &str, found: Result<Vec<SocketAddr>>) -> Vec<SocketAddr> {
    found.unwrap_or_else(|error| {
        tracing::warn!("{setting}: {error:#}; the gate will treat its address like any other");
        Vec::new()
    })
}
