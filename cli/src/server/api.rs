//! The public API's ports, and the settings that say how callers reach it and who they are.

use super::{
    addresses, config,
    listeners::{Listeners, bind},
    tls,
};
use crate::https;
use anyhow::{Context, Result, anyhow, bail, ensure};
use coppice_control_plane::{Oidc, OidcClient, Service, serve_api};
use coppice_policy::Host;
use rustls::ServerConfig;
use std::{
    net::{Ipv4Addr, SocketAddr},
    sync::Arc,
};
use tokio::net::TcpListener;

const DEFAULT_LISTEN: &str = "127.0.0.1:7700";
/// As `server.listen`, it leaves only the port with TLS.
pub const OFF: &str = "off";

pub struct Api {
    /// There is at least one, and that without TLS comes first.
    ports: Vec<(TcpListener, Option<Arc<ServerConfig>>)>,
    pub addresses: Vec<SocketAddr>,
    /// For clients on this machine.
    pub url: String,
    pub domain: String,
    pub has_tls: bool,
}

impl Api {
    pub async fn listen(server: &config::Server, tls: config::Tls) -> Result<Api> {
        let mut ports = Vec::new();
        match server.listen.as_deref().unwrap_or(DEFAULT_LISTEN) {
            OFF => {}
            address => ports.push((bind(address).await?, None)),
        }
        ports.extend(tls::listen(tls).await?.map(|(listener, tls)| (listener, Some(tls))));
        ensure!(!ports.is_empty(), "server.listen can be \"off\" only if [tls] is set");
        let addresses =
            ports.iter().map(|(listener, _)| listener.local_addr()).collect::<Result<Vec<_>, _>>()?;

        let has_tls = ports.iter().any(|(_, tls)| tls.is_some());
        let domain = domain(server.domain.as_deref(), addresses[addresses.len() - 1].port())?;
        let domain = domain.strip_suffix(":443").filter(|_| has_tls).unwrap_or(&domain).to_owned();
        let mut local = addresses[0];
        if local.ip().is_unspecified() {
            local.set_ip(Ipv4Addr::LOCALHOST.into());
        }
        let url = format!("{}://{local}", if ports[0].1.is_some() { "https" } else { "http" });
        Ok(Api { ports, addresses, url, domain, has_tls })
    }

    /// Each port's task ends once the service has stopped and its requests have ended. Returns the URL.
    pub fn serve(self, service: &Arc<Service>, listeners: &mut Listeners) -> String {
        for (listener, tls) in self.ports {
            listeners.spawn(serve_api(service.clone(), listener, tls));
        }
        self.url
    }
}

/// Browsers and curl take every name under `localhost` for this machine.
fn domain(configured: Option<&str>, port: u16) -> Result<String> {
    let text = configured.unwrap_or("localhost");
    let (name, port) = match text.split_once(':') {
        Some((name, port)) => (name, port.parse().ok()),
        None => (text, Some(port)),
    };
    match (name.parse(), port) {
        (Ok(name @ Host::Name(_)), Some(port)) => Ok(name.with_port(port)),
        _ => Err(anyhow!("server.domain is NAME or NAME:PORT, such as sandboxes.example.com, not {text:?}")),
    }
}

pub fn oidc(config: config::Oidc) -> Result<Option<Oidc>> {
    match config {
        config::Oidc { client_id: None, client_secret, scopes, .. }
            if client_secret.is_some() || scopes.is_some() =>
        {
            bail!("oidc.client_secret and oidc.scopes need oidc.client_id")
        }
        config::Oidc {
            issuer: Some(issuer),
            audience: Some(audience),
            ca,
            client_id,
            client_secret: secret,
            scopes,
        } => {
            let scopes = scopes.unwrap_or_else(|| "openid email profile".into());
            let client = client_id.map(|id| OidcClient { id, secret, scopes });
            addresses::http_url(&issuer).context("oidc.issuer")?;
            Ok(Some(Oidc {
                issuer,
                audience,
                client,
                tls: https::trusting(ca.as_deref()).context("oidc.ca")?,
            }))
        }
        config::Oidc { issuer: None, audience: None, ca: None, client_id: None, .. } => Ok(None),
        _ => bail!("OIDC needs both oidc.issuer and oidc.audience"),
    }
}
