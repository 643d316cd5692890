//! `coppice node`: one machine of a cluster. It tests itself and joins once, and its VMs outlive it.

use super::{
    addresses,
    agent::{self, Wiring},
    claim_for_cluster,
    config::{self, Config},
    gate,
    identity::{self, Identity, Saved, Token},
    listeners::{Listeners, bind},
    namespace, raise_file_limit, store, telemetry,
};
use crate::{
    args::ServerOptions,
    commands::exec::Signals,
    data_dir::{DataDir, READY},
};
use anyhow::{Context, Error, Result, anyhow, ensure};
use coppice_node_agent::{Node, VmmChoice};
use coppice_proto::{
    Code,
    pager::Settings,
    tls::{self, CONTROL_NAME},
};
use rustix::process::{Pid, Signal, kill_process};
use std::{
    net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, UdpSocket},
    path::PathBuf,
    process::{Command, Stdio},
    time::Duration,
};
use tokio_util::task::TaskTracker;
use tonic::{Request, Status, service::interceptor::InterceptedService};
use tower::util::MapFutureLayer;

const DEFAULT_LISTEN: &str = "0.0.0.0:7702";
/// At a stop: for the calls that have yet to answer, and then for their answers to be sent.
const CALLS_WAIT: Duration = Duration::from_secs(8);
const REPLIES_WAIT: Duration = Duration::from_millis(100);

/// What is read before the process may change its mount namespace.
pub struct Launch {
    pub config: Config,
    file: Option<PathBuf>,
    data: DataDir,
    program: PathBuf,
    /// Only a node that has yet to join has one.
    token: Option<Token>,
}

impl Launch {
    /// Call it while the process has one thread.
    pub fn prepare(data: DataDir, options: ServerOptions) -> Result<Launch> {
        let mut config = Config::load(&options)?;
        // QEMU is no security boundary, so a node takes it only when told to.
        if config.node.vmm == VmmChoice::Auto {
            config.node.vmm = VmmChoice::Firecracker;
        }
        check(&config)?;
        let has_joined = Saved::read(&data)?.is_some_and(|saved| saved.issued.is_some());
        let token = (!has_joined).then(|| Token::read(&config.node)).transpose()?;
        let program = std::env::current_exe()?;
        namespace::join_pager(&data.join(agent::FOLDER).join("pager"))?;
        let program = if program.exists() { program } else { "/proc/self/exe".into() };
        Ok(Launch { config, file: options.config, data, program, token })
    }

    pub async fn run(mut self) -> Result<()> {
        let (mut signals, _claim) = (Signals::catch()?, claim_for_cluster(&self.data).await?);
        let listener = bind(self.config.node.listen.as_deref().unwrap_or(DEFAULT_LISTEN)).await?;
        let (mut listeners, listening) = (Listeners::default(), listener.local_addr()?);
        let telemetry = telemetry::serve(&self.config.telemetry, &mut listeners).await?;
        raise_file_limit()?;

        let Some(saved) = self.join(&mut signals).await? else { return Ok(()) };
        let Launch { config, data, program, .. } = self;
        let identity = Identity::new(&data, config.node.server.clone(), saved)?;
        listeners.spawn(identity.clone().keep_fresh());
        let welcome = tokio::select! {
            welcome = identity.enter() => welcome?,
            _ = signals.next() => return Ok(()),
        };
        let Some(welcome) = welcome else {
            coppice_node_agent::abandon(&data.join(agent::FOLDER)).await;
            return Err(removed(&data));
        };

        let (store, authority) = welcome.store.zip(welcome.authority).context("the welcome is incomplete")?;
        let store = Settings { cache_bytes: store::cache_bytes(&config.store)?, ..store };
        let servers = servers(&config.node);
        let address = config.node.address.clone().map_or_else(|| own_address(listening, &servers), Ok)?;
        let own = [vec![listening], telemetry.all(), servers, store::addresses(&store)?].concat();
        let cluster = welcome.closed.iter().filter_map(|address| address.parse().ok()).collect();
        let wiring = Wiring {
            id: identity.id.clone(),
            address: address.clone(),
            authority_version: authority.version,
            store,
            program,
            gate: gate::configure(config.gate, &data, &authority, own, cluster)?,
            control: identity.control.clone(),
        };
        let node = agent::start(config.node, &data, wiring).await?;
        let calls = TaskTracker::new();
        let (open, tracked) = (calls.clone(), calls.clone());
        let face = InterceptedService::new(agent::face(&node), move |request| {
            only_control(request).and_then(|it| unless_stopping(&open, it))
        });
        let server = agent::server().layer(MapFutureLayer::new(move |call| tracked.track_future(call)));
        listeners.spawn(server.serve_with_incoming(face, identity.credentials.incoming(listener)));

        let result = tokio::select! {
            result = serve(&node, &data, &address) => result,
            error = listeners.failed() => Err(error),
            _ = signals.next() => Ok(()),
        };
        data.withdraw();
        calls.close();
        let stop = async {
            let _ = tokio::time::timeout(CALLS_WAIT, calls.wait()).await;
            tokio::time::sleep(REPLIES_WAIT).await;
            node.stop().await
        };
        tokio::select! {
            running = stop => tracing::info!("stopped, with {running} sandboxes left running"),
            _ = signals.next() => {}
        }
        result
    }

    /// Does nothing new if it has joined. `None` if a signal came first.
    async fn join(&mut self, signals: &mut Signals) -> Result<Option<Saved>> {
        let saved = Saved::read(&self.data)?;
        let Some(token) = self.token.take() else { return saved.context("its identity has gone").map(Some) };
        // A key is saved only once the test has passed.
        if saved.is_none() && !self.test(signals).await? {
            return Ok(None);
        }
        tokio::select! {
            joined = identity::join(&self.data, &self.config.node, token, saved) => joined.map(Some),
            _ = signals.next() => Ok(None),
        }
    }

    /// In a process of its own, so that its server's tasks and metrics do not stay in this one. False if a signal
    /// came first.
    async fn test(&self, signals: &mut Signals) -> Result<bool> {
        tracing::info!("testing this machine before it joins");
        let vmm = if self.config.node.vmm == VmmChoice::Qemu { "qemu" } else { "firecracker" };
        let mut command = Command::new(&self.program);
        command.args(["self-test", "--vmm", vmm]).stdin(Stdio::null());
        command.args(self.file.iter().flat_map(|file| ["--config".as_ref(), file.as_os_str()]));
        let mut child = command.spawn().context("cannot start the self-test")?;
        let pid = Pid::from_child(&child);
        let mut exit = tokio::task::spawn_blocking(move || child.wait());
        tokio::select! {
            biased;
            status = &mut exit => {
                ensure!(status??.success(), "the self-test failed, so this node has not joined; try `coppice doctor`");
                Ok(true)
            }
            _ = signals.next() => {
                let _ = kill_process(pid, Signal::TERM);
                Ok(exit.await?.map(|_| false)?)
            }
        }
    }
}

/// So that a mistake does not cost a self-test and a token.
fn check(config: &Config) -> Result<()> {
    let node = &config.node;
    ensure!(!node.server.is_empty(), "set node.server to the HOST:PORT of the control plane's fleet.listen");
    for server in &node.server {
        addresses::host_and_port(server).context("node.server")?;
    }
    node.address.as_deref().map(addresses::host_and_port).transpose().context("node.address")?;
    node.limits().and(store::cache_bytes(&config.store)).map(drop)
}

/// Returns only with a failure.
async fn serve(node: &Node, data: &DataDir, address: &str) -> Result<()> {
    match node.report().await {
        Err(fault) if fault.code == Code::NodeNotFound => return Err(removed(data)),
        reported => reported?,
    }
    data.write(READY, address)?;
    tracing::info!("ready at {address} on {} {}", node.vmm().vmm, node.vmm().version);
    node.removed().await;
    Err(removed(data))
}

fn removed(data: &DataDir) -> Error {
    anyhow!("this node has been removed from its cluster. {}", identity::how_to_rejoin(data))
}

/// Other nodes have certificates of the same authority.
fn only_control(request: Request<()>) -> Result<Request<()>, Status> {
    if tls::is_from(&request, CONTROL_NAME) {
        return Ok(request);
    }
    Err(Code::PermissionDenied.because("only the control plane may call a node").into())
}

fn servers(config: &config::Node) -> Vec<SocketAddr> {
    let resolve = |server: &String| {
        let found = addresses::host_and_port(server).and_then(|(host, port)| addresses::resolve(host, port));
        addresses::if_known("node.server", found)
    };
    config.server.iter().flat_map(resolve).collect()
}

/// The listener's address, or if that is every one, the one by which this machine reaches the control plane.
fn own_address(listening: SocketAddr, servers: &[SocketAddr]) -> Result<String> {
    if !listening.ip().is_unspecified() {
        return Ok(listening.to_string());
    }
    // Connecting such a socket chooses a route, and sends nothing.
    let source = |server: &SocketAddr| {
        let any: IpAddr =
            if server.is_ipv4() { Ipv4Addr::UNSPECIFIED.into() } else { Ipv6Addr::UNSPECIFIED.into() };
        let socket = UdpSocket::bind((any, 0)).ok()?;
        socket.connect(server).and_then(|()| socket.local_addr()).ok()
    };
    let mut sources: Vec<_> =
        servers.iter().filter(|it| it.is_ipv4() || listening.is_ipv6()).filter_map(source).collect();
    // Replicas on other machines could not dial loopback.
    sources.sort_by_key(|source| source.ip().is_loopback());
    let source = sources.first().context("cannot tell this node's address; set node.address")?;
    Ok(SocketAddr::new(source.ip(), listening.port()).to_string())
}

/// The control plane asks the next agent again.
fn unless_stopping(calls: &TaskTracker, request: Request<()>) -> Result<Request<()>, Status> {
    if !calls.is_closed() {
        return Ok(request);
    }
    let mut refusal = Status::from(Code::Unavailable.because("the node agent is stopping"));
    refusal.metadata_mut().insert(coppice_proto::UNTOUCHED, 1.into());
    Err(refusal)
}
