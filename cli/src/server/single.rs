//! The whole service in one process: a control plane and a node, speaking gRPC as they would in a cluster.

use super::{
    agent::{self, Wiring},
    agent_host,
    api::{self, Api},
    config::Config,
    database, gate,
    listeners::Listeners,
    master_key, raise_file_limit,
    store::{self, Store},
    telemetry, transfer,
};
use crate::data_dir::{DataDir, URL};
use anyhow::{Result, anyhow, ensure};
use coppice_control_plane::{LOCAL, Nodes, Records, Service, new_secret};
use coppice_node_agent::Node;
use coppice_proto::socket;
use std::{fs::File, sync::Arc};

pub struct Server {
    pub url: String,
    pub key: String,
    pub node: Node,
    service: Arc<Service>,
    listeners: Listeners,
    data: DataDir,
    _claim: File,
}

impl Server {
    /// Prepares whatever is missing. `None` if the data directory has a server already.
    pub async fn start(data: &DataDir, config: Config) -> Result<Option<Server>> {
        let Some(claim) = data.claim().await? else { return Ok(None) };
        transfer::refuse_if_given_away(data)?;
        ensure!(
            config.server.listen.as_deref() != Some(api::OFF),
            "server.listen can be \"off\" only for `coppice server`"
        );
        let (api, oidc) = (Api::listen(&config.server, config.tls).await?, api::oidc(config.oidc)?);
        let (mut listeners, audit_retention) = (Listeners::default(), config.audit.retention()?);
        let telemetry = telemetry::serve(&config.telemetry, &mut listeners).await?;
        raise_file_limit()?;

        let key = data.read_or_create("api-key", || Ok(new_secret() + "\n"))?;
        let mut key = key.trim().to_owned();
        let master_key = master_key::load(config.server.master_key.as_deref(), data)?;
        data.write("domain", &api.domain)?;
        let store = Store::configure(config.store, data, &master_key)?;
        let database = match config.database.url {
            Some(_) => database::postgres(&config.database)?,
            None => database::file(data),
        };
        let services = [database::addresses(&database)?, store::addresses(&store.settings)?].concat();
        let (records, authority) = Records::open(&database, &master_key).await?;
        let own = [api.addresses.clone(), telemetry.all(), services].concat();
        let gate = gate::configure(config.gate, data, &authority, own, Vec::new())?;

        let agent_host = agent_host::start(config.agents, data, &mut listeners).await?;
        let (node_socket, control_socket) = (data.join("node.socket"), data.join("control.socket"));
        let wiring = Wiring {
            id: LOCAL.into(),
            address: String::new(),
            authority_version: authority.version,
            store: store.settings.clone(),
            program: std::env::current_exe()?,
            gate: gate.clone(),
            control: socket::channel(control_socket.clone()),
        };
        let node = agent::start(config.node, data, wiring).await?;
        let control = coppice_control_plane::Config {
            records,
            gate,
            domain: api.domain.clone(),
            domain_has_tls: api.has_tls,
            blobs: data.join("uploads"),
            scratch: data.join("collection"),
            store: store.settings.clone(),
            gc_interval: store.gc_interval,
            audit_retention,
            oidc,
            nodes: Nodes::Local { socket: node_socket.clone() },
            agent_host,
        };
        let connect = async {
            store.remember(data)?;
            listeners.spawn(
                agent::server().serve_with_incoming(agent::face(&node), socket::listen(&node_socket)?),
            );
            let service = Service::start(control).await?;
            if !service.ensure_key(&key).await? {
                tracing::warn!("the data directory's key was revoked, so it has a new one");
                key = new_secret();
                data.write("api-key", &format!("{key}\n"))?;
                service.ensure_key(&key).await?;
            }
            listeners.spawn(coppice_control_plane::serve_node(service.clone(), &control_socket)?);
            node.report().await?;
            anyhow::Ok(service)
        };
        let service = match connect.await {
            Ok(service) => service,
            Err(error) => {
                node.stop().await;
                return Err(error);
            }
        };
        let url = api.serve(&service, &mut listeners);
        data.write(URL, &url)?;
        Ok(Some(Server { url, key, node, service, listeners, data: data.clone(), _claim: claim }))
    }

    /// Returns only if a listener fails.
    pub async fn failed(&mut self) -> anyhow::Error {
        self.listeners.failed().await
    }

    /// Pauses what runs, and leaves no process or mount.
    pub async fn stop(self) -> Result<()> {
        self.data.withdraw();
        let paused = self.service.stop().await;
        match self.node.stop().await {
            0 => Ok(paused?),
            left => Err(anyhow!(
                "{left} sandboxes could not be paused and are still running; `coppice up` will adopt them"
            )),
        }
    }
}
