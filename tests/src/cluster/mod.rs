//! A cluster on one machine: PostgreSQL, MinIO, replicas, and nodes in namespaces of their own. Settings are
//! lines of TOML with dotted keys.

mod daemon;
mod network;
mod team;

pub use daemon::Daemon;
pub(crate) use network::BRIDGE_PREFIX;
pub use network::{CONTROL, Host, WORLD, reserve};
pub use team::Team;

use crate::{Minio, Postgres, Ran, Sandbox, Server, Upstream, coppice, run, sha256, until};
use parking_lot::Mutex;
use serde_json::{Value, json};
use std::{fs, net::SocketAddr, path::Path, sync::Once};
use tempfile::TempDir;

/// Where nodes reach [`Upstream`] as `api.test`. They reach [`WORLD`] as `world.test`.
const UPSTREAM: &str = "10.77.2.2";
const LOCATION: &str = "bucket/cluster";
/// The port of every node, each on its own address.
pub const NODE_PORT: u16 = 7071;

pub struct Cluster {
    pub nodes: Vec<Daemon>,
    pub replicas: Vec<Daemon>,
    /// Where the replicas listen for nodes.
    pub fleet_addresses: Vec<String>,
    /// It has no key until [`Cluster::bootstrap`], or until it is given one.
    pub operator: Team,
    pub postgres: Postgres,
    pub database: String,
    pub s3: Minio,
    team_keys: Mutex<Vec<String>>,
    pub folder: TempDir,
}

fn gate_settings() -> String {
    format!(
        "gate.extra_ca = 'upstream.pem'\ngate.reachable_private = ['{UPSTREAM}/32', '{WORLD}/32']\n\
         gate.hosts = {{ 'api.test' = '{UPSTREAM}', 'world.test' = '{WORLD}' }}\n"
    )
}

impl Cluster {
    /// An empty database and bucket, and a new master key unless one is given.
    pub fn new(master_key: Option<&Path>) -> Cluster {
        static REACHABLE: Once = Once::new();
        network::make_bridges();
        REACHABLE.call_once(|| Upstream::shared().also_at(UPSTREAM));
        let (folder, postgres, s3) =
            (tempfile::tempdir().unwrap(), Postgres::start(), Minio::start_at(WORLD));
        let database = postgres.new_database();
        let master_key = match master_key {
            Some(path) => fs::read_to_string(path).unwrap(),
            None => sha256(&fs::read("/proc/sys/kernel/random/uuid").unwrap()),
        };
        let settings = format!(
            "database.url = '{database}'\nserver.master_key = 'master-key'\nstore.url = 's3://{LOCATION}'\n\
             store.endpoint = 'http://{}'\nstore.gc_interval = 'never'\n",
            s3.address
        );
        for (name, content) in [
            ("master-key", master_key.as_str()),
            ("shared.toml", &settings),
            ("upstream.pem", Upstream::shared().authority()),
        ] {
            fs::write(folder.path().join(name), content).unwrap();
        }
        let (nodes, replicas, fleet_addresses, team_keys) = Default::default();
        let operator = Team { via: Vec::new() };
        Cluster { nodes, replicas, fleet_addresses, operator, postgres, database, s3, team_keys, folder }
    }

    /// Gives it the stock templates of a single machine's store.
    pub fn seed(&self, store: &Path) {
        self.s3.copy_in(LOCATION, store, "public/");
    }

    /// Runs a command that goes straight to the database and the store.
    pub fn administer(&self, arguments: &[&str]) -> Ran {
        self.administer_with(&[], arguments)
    }

    /// The variables override the cluster's settings.
    pub fn administer_with(&self, variables: &[(&str, &str)], arguments: &[&str]) -> Ran {
        let config = self.folder.path().join("shared.toml");
        run(coppice().envs(variables.iter().copied()).args(arguments).arg("--config").arg(config), b"")
    }

    pub fn bootstrap(&mut self) {
        self.operator = self.operator.with_key(&self.administer(&["key", "bootstrap"]).ok());
    }

    /// Starts it, and waits until it serves.
    pub fn add_replica(&mut self, settings: &str) {
        let (api, fleet) = (reserve([127, 0, 0, 2].into()).to_string(), reserve(CONTROL).to_string());
        let shared = fs::read_to_string(self.folder.path().join("shared.toml")).unwrap();
        let settings = format!(
            "{shared}server.listen = '{api}'\nfleet.listen = '{fleet}'\n{}{settings}\n",
            gate_settings()
        );
        let name = format!("replica{}", self.replicas.len());
        let replica = Daemon::new(self.folder.path(), &name, None, &settings);
        replica.start();
        let key = self.operator.via.first().map(|first| first.key.clone()).unwrap_or_default();
        self.operator.via.push(Server::at(&api, &key));
        self.fleet_addresses.push(fleet);
        self.replicas.push(replica);
    }

    /// They test themselves side by side, and are ready on return. Each has its name as the label `name`.
    pub fn add_nodes(&mut self, names: &[&str], settings: &str) {
        for name in names {
            let (host, token) = (Host::new(), self.join_token());
            let (address, servers) =
                (SocketAddr::new(host.control_address(), NODE_PORT), &self.fleet_addresses);
            let settings = format!(
                "node.server = {servers:?}\nnode.listen = '{address}'\nnode.address = '{address}'\n\
                 node.name = '{name}'\nnode.token = '{token}'\nnode.labels = {{ name = '{name}' }}\n\
                 node.vmm = 'qemu'\nnode.pool_memory = '0B'\n{}{settings}\n",
                gate_settings()
            );
            let node = Daemon::new(self.folder.path(), name, Some(host), &settings);
            node.spawn();
            self.nodes.push(node);
        }
        self.nodes.iter().for_each(Daemon::start);
        self.nodes.iter().for_each(|node| self.await_state(node, "ready"));
    }

    pub fn join_token(&self) -> String {
        self.operator.call("POST /nodes/tokens", json!({})).ok()["token"].as_str().unwrap().into()
    }

    /// Makes a team, and returns a client of its admin.
    #[track_caller]
    pub fn team(&self, name: &str) -> Team {
        self.operator.call("POST /teams", json!({ "name": name })).ok();
        let (_, team) = self.operator.new_key(json!({ "name": "admin", "role": "admin", "team": name }));
        self.team_keys.lock().push(team.key.clone());
        team
    }

    #[track_caller]
    pub fn set_quota(&self, team: &str, quota: Value) {
        self.operator.call(&format!("PUT /teams/{team}/quota"), json!({ "quota": quota })).ok();
    }

    /// What the control plane says of it.
    pub fn describe(&self, node: &Daemon) -> Value {
        self.operator.list("nodes").into_iter().find(|it| it["name"] == node.name).unwrap_or_default()
    }

    pub fn await_state(&self, node: &Daemon, state: &str) {
        until(&format!("{} to be {state}", node.name), || self.describe(node)["state"] == state);
    }

    pub fn node_of(&self, sandbox: &Sandbox<'_>) -> &Daemon {
        let id = sandbox.inspect()["node"].take();
        self.nodes.iter().find(|node| self.describe(node)["id"] == id).expect("it is on none of the nodes")
    }

    /// Each replica is told, since the others would take a moment to hear of it.
    pub fn set_draining(&self, node: &Daemon, is_draining: bool) {
        for replica in &self.operator.via {
            let (route, body) = (format!("POST /nodes/{}/drain", node.name), json!({ "undo": !is_draining }));
            until("a drain to be set", || replica.call(&route, body.clone()).status == 200);
        }
    }

    /// What `create` makes starts on `node`, and is free to leave. The other nodes must be empty.
    pub fn only_on<T>(&self, node: &Daemon, create: impl FnOnce() -> T) -> T {
        let others = || self.nodes.iter().filter(|other| other.name != node.name);
        others().for_each(|other| self.set_draining(other, true));
        let made = create();
        others().for_each(|other| self.set_draining(other, false));
        made
    }

    /// Undoes what the last case did, though it failed halfway: all runs, and no sandbox is left.
    pub fn repair(&self) {
        if !self.postgres.is_running() {
            self.postgres.restart();
        }
        if !self.s3.is_running() {
            self.s3.restart();
        }
        self.nodes.iter().for_each(|node| node.host().heal());
        self.replicas.iter().chain(&self.nodes).for_each(Daemon::start);
        for listed in self.operator.list("nodes") {
            match self.nodes.iter().find(|node| listed["name"] == node.name) {
                Some(node) => self.set_draining(node, false),
                None => {
                    let route = format!("DELETE /nodes/{}?force=true", listed["id"].as_str().unwrap());
                    self.operator.insist(&route, json!({})).ok();
                }
            }
        }
        self.nodes.iter().for_each(|node| self.await_state(node, "ready"));
        for key in std::mem::take(&mut *self.team_keys.lock()) {
            self.operator.with_key(&key).delete_all("sandboxes");
        }
        let is_empty = |node: &Value| node["reserved_bytes"] == 0;
        until("the nodes to be empty", || self.operator.list("nodes").iter().all(is_empty));
    }

    pub fn show_logs(&self) {
        self.replicas.iter().chain(&self.nodes).for_each(Daemon::show_logs);
    }
}

impl Drop for Cluster {
    fn drop(&mut self) {
        if std::thread::panicking() {
            self.show_logs();
        }
    }
}
