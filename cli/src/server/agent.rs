//! From the `[node]` keys to a running node agent.

use super::config;
use crate::data_dir::{self, DataDir};
use anyhow::Result;
use coppice_control_plane::DEFAULT_SHAPE;
use coppice_node_agent::Node;
use coppice_proto::{node::node_server::NodeServer, pager::Settings, socket};
use std::{path::PathBuf, sync::Arc};
use tonic::transport::{Channel, Server};

/// In the data directory.
pub const FOLDER: &str = "node";
/// A collection lists snapshots, and there can be millions.
const MAX_REQUEST: usize = 512 << 20;

/// What depends on the role that the agent is part of.
pub struct Wiring {
    pub id: String,
    pub address: String,
    pub authority_version: u64,
    pub store: Settings,
    pub program: PathBuf,
    pub gate: Arc<coppice_gate::Node>,
    pub control: Channel,
}

/// Builds the kernel and the base template first, if the cache lacks them.
pub async fn start(config: config::Node, data: &DataDir, wiring: Wiring) -> Result<Node> {
    let (cache, limits, kernel_package) = (data_dir::cache()?, config.limits()?, config.kernel);
    let images = cache.clone();
    let (kernel, base) = tokio::task::spawn_blocking(move || {
        anyhow::Ok((images.kernel(kernel_package.as_deref())?, images.stock(&coppice_images::stock::BASE)?))
    })
    .await??;
    let config = coppice_node_agent::Config {
        id: wiring.id,
        address: wiring.address,
        labels: config.labels,
        authority_version: wiring.authority_version,
        limits,
        folder: data.join(FOLDER),
        store: wiring.store,
        pager_program: wiring.program,
        vmm: config.vmm,
        firecracker: config.firecracker,
        cache,
        kernel,
        probe: (base, DEFAULT_SHAPE),
        gate: wiring.gate,
        control: wiring.control,
    };
    Ok(Node::start(config).await?)
}

pub fn face(node: &Node) -> NodeServer<Node> {
    NodeServer::new(node.clone()).max_decoding_message_size(MAX_REQUEST)
}

pub fn server() -> Server {
    socket::server().trace_fn(|request| {
        coppice_telemetry::server_span(request.uri().path().trim_start_matches('/'), request.headers())
    })
}
