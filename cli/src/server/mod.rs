//! The whole service in one process: a control plane and a node, speaking gRPC as they would in a cluster.

pub mod config;
mod gate;
mod master_key;
mod store;
mod tls;

use crate::data_dir::{self, DataDir};
use anyhow::{Context, Result, anyhow};
use config::Config;
use coppice_control_plane::{DEFAULT_SHAPE, Records, Service};
use coppice_node_agent::Node;
use coppice_policy::Host;
use coppice_proto::{node::node_server::NodeServer, socket};
use futures_util::TryFutureExt;
use rustix::process::{Resource, Rlimit};
use std::{fs::File, net::Ipv4Addr, sync::Arc};
use tokio::{net::TcpListener, task::JoinSet};

const DEFAULT_LISTEN: &str = "127.0.0.1:7700";
/// A collection or verification lists snapshots, and there can be millions.
const MAX_NODE_REQUEST: usize = 512 << 20;
const DEFAULT_TEAM: &str = "default";

pub struct Server {
    pub url: String,
    pub key: String,
    pub node: Node,
    service: Arc<Service>,
    listeners: JoinSet<Result<()>>,
    data: DataDir,
    _claim: File,
}

fn random_hex<const N: usize>() -> Result<String> {
    let mut bytes = [0; N];
    getrandom::fill(&mut bytes).map_err(|error| anyhow!("no randomness: {error}"))?;
    Ok(hex::encode(bytes))
}

impl Server {
    /// Prepares whatever is missing. `None` if the data directory has a server already.
    pub async fn start(data: &DataDir, config: Config) -> Result<Option<Server>> {
        let Some(claim) = data.claim().await? else { return Ok(None) };
        let listen = config.server.listen.as_deref().unwrap_or(DEFAULT_LISTEN);
        let listener =
            TcpListener::bind(listen).await.with_context(|| format!("cannot listen on {listen}"))?;
        let (address, tls) = (listener.local_addr()?, tls::listen(config.tls).await?);
        let tls_address = tls.as_ref().map(|(listener, _)| listener.local_addr()).transpose()?;
        // Each VM and each of its connections takes descriptors.
        let most = rustix::process::getrlimit(Resource::Nofile).maximum;
        rustix::process::setrlimit(Resource::Nofile, Rlimit { current: most, maximum: most })?;

        let key = data
            .read_or_create("api-key", || Ok(format!("e2b_{}\n", random_hex::<20>()?)))?
            .trim()
            .to_owned();
        let master_key = master_key::load(config.server.master_key.as_deref(), data)?;
        let domain = domain(config.server.domain, tls_address.unwrap_or(address).port())?;
        let domain = domain.strip_suffix(":443").filter(|_| tls.is_some()).unwrap_or(&domain).to_owned();
        std::fs::write(data.join("domain"), &domain)?;
        let store = store::Store::configure(config.store, data, &master_key)?;
        let (records, authority) = Records::open(&data.join("catalog.db"), &master_key).await?;
        let gate = gate::configure(
            config.gate,
            data,
            authority,
            [&[address][..], tls_address.as_slice(), &store.addresses].concat(),
        )?;
        let (cache, limits, kernel_package) = (data_dir::cache()?, config.node.limits()?, config.node.kernel);
        let images = cache.clone();
        let (kernel, base) = tokio::task::spawn_blocking(move || {
            anyhow::Ok((
                images.kernel(kernel_package.as_deref())?,
                images.stock(&coppice_images::stock::BASE)?,
            ))
        })
        .await??;

        let (node_socket, control_socket) = (data.join("node.socket"), data.join("control.socket"));
        let node = Node::start(coppice_node_agent::Config {
            limits,
            folder: data.join("node"),
            store: store.settings.clone(),
            pager_program: std::env::current_exe()?,
            vmm: config.node.vmm,
            firecracker: config.node.firecracker,
            cache,
            kernel,
            probe: (base, DEFAULT_SHAPE),
            gate: gate.clone(),
            control: socket::channel(control_socket.clone()),
        })
        .await?;
        store.remember(data)?;
        let mut listeners = JoinSet::new();
        let face = NodeServer::new(node.clone()).max_decoding_message_size(MAX_NODE_REQUEST);
        listeners.spawn(socket::server().serve_with_incoming(face, socket::listen(&node_socket)?).err_into());

        let control = coppice_control_plane::Config {
            records,
            gate,
            domain,
            domain_has_tls: tls.is_some(),
            blobs: data.join("uploads"),
            node: socket::channel(node_socket.clone()),
            ingress: socket::channel(node_socket),
            gc_interval: store.gc_interval,
        };
        let service = match Service::start(control).await {
            Ok(service) => service,
            Err(fault) => {
                node.stop().await;
                return Err(fault.into());
            }
        };
        service.ensure_key(DEFAULT_TEAM, &key).await?;
        listeners.spawn(coppice_control_plane::serve_node(service.clone(), &control_socket)?.err_into());
        listeners.spawn(coppice_control_plane::serve_api(service.clone(), listener, None).err_into());
        if let Some((listener, tls)) = tls {
            listeners
                .spawn(coppice_control_plane::serve_api(service.clone(), listener, Some(tls)).err_into());
        }

        let local = if address.ip().is_unspecified() {
            (Ipv4Addr::LOCALHOST, address.port()).into()
        } else {
            address
        };
        let url = data.read_or_create("url", || Ok(format!("http://{local}")))?;
        Ok(Some(Server { url, key, node, service, listeners, data: data.clone(), _claim: claim }))
    }

    /// Returns only if a listener fails.
    pub async fn failed(&mut self) -> anyhow::Error {
        match self.listeners.join_next().await {
            Some(Ok(Err(error))) => error,
            other => anyhow!("a listener stopped: {other:?}"),
        }
    }

    /// Pauses what runs, and leaves no process or mount.
    pub async fn stop(self) -> Result<()> {
        self.data.withdraw_url();
        let paused = self.service.stop().await;
        match self.node.stop().await {
            0 => Ok(paused?),
            left => Err(anyhow!(
                "{left} sandboxes could not be paused and are still running; `coppice up` will adopt them"
            )),
        }
    }
}

/// Browsers and curl take every name under `localhost` for this machine.
fn domain(configured: Option<String>, port: u16) -> Result<String> {
    let text = configured.unwrap_or_else(|| "localhost".into());
    let (name, port) = match text.split_once(':') {
        Some((name, port)) => (name, port.parse().ok()),
        None => (text.as_str(), Some(port)),
    };
    match (name.parse(), port) {
        (Ok(name @ Host::Name(_)), Some(port)) => Ok(name.with_port(port)),
        _ => Err(anyhow!("server.domain is NAME or NAME:PORT, such as sandboxes.example.com, not {text:?}")),
    }
}
