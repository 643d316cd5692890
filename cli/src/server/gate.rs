//! From the `[gate]` keys to what a node's gates share.

use super::{addresses, config};
use crate::data_dir::DataDir;
use anyhow::{Context, Result, ensure};
use coppice_gate::{Authority, DEFAULT_LIMITS, MAX_CONNECTIONS, Node, Proxy, Upstream, audit::Spool};
use coppice_policy::{Limits, Network};
use coppice_proto::node;
use std::{
    fs,
    net::{SocketAddr, ToSocketAddrs},
    sync::Arc,
};

/// No guest may reach `own`, which is what this process serves and uses, or `cluster`.
pub fn configure(
    config: config::Gate,
    data: &DataDir,
    authority: &node::Authority,
    mut own: Vec<SocketAddr>,
    cluster: Vec<SocketAddr>,
) -> Result<Arc<Node>> {
    let read = |path: std::path::PathBuf| {
        fs::read(&path).with_context(|| format!("gate.extra_ca: {}", path.display()))
    };
    let extra_ca = config.extra_ca.map(read).transpose()?;
    let config::Gate { connections, requests_per_second, bytes_per_second, .. } = config;
    ensure!(
        connections.is_none_or(|most| most.get() <= MAX_CONNECTIONS),
        "gate.connections is at most {MAX_CONNECTIONS}"
    );
    ensure!(config.proxy.is_some() || !config.proxy_resolves, "gate.proxy_resolves needs gate.proxy");

    let proxy =
        config.proxy.map(|url| Proxy::new(&url, config.no_proxy, config.proxy_resolves)).transpose()?;
    // Through the proxy, a guest could reach anything.
    if let Some(Proxy { host, port, .. }) = &proxy {
        let name = config.hosts.get(host).map_or_else(|| host.to_string(), ToString::to_string);
        own.extend(
            (name, *port).to_socket_addrs().with_context(|| format!("gate.proxy: cannot resolve {host}"))?,
        );
    }
    let network =
        Network { reachable_private: config.reachable_private, own, local: addresses::local()?, cluster };
    Ok(Arc::new(Node {
        network: network.into(),
        limits: Limits { connections, requests_per_second, bytes_per_second }.or(DEFAULT_LIMITS),
        authority: tokio::sync::watch::Sender::new(Authority::from_pem(&authority.pem)?.into()),
        upstream: Upstream::new(config.hosts, extra_ca.as_deref(), proxy)?,
        policies: Default::default(),
        spool: Spool::open(&data.join("audit.jsonl")).context("cannot open the audit spool")?,
    }))
}
