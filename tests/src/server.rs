//! A `coppice up` process with its own data directory, reached by REST or by the CLI.

use crate::{Bucket, Postgres, Reply, Sandbox, Upstream, eventually, http};
use bytes::Bytes;
use hyper::{Request, Response, body::Incoming};
use rustix::{
    event::{PollFd, PollFlags, poll},
    process::{Pid, PidfdFlags, Signal},
};
use serde_json::Value;
use std::{
    env,
    fs::{self, File},
    io::{BufRead, BufReader, Read, Write},
    net::TcpListener,
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
    process::{ChildStdout, Command, Stdio},
    sync::LazyLock,
    time::Duration,
};
use tempfile::TempDir;

/// The `coppice` binary of this build, in an environment that names no server.
pub fn coppice() -> Command {
    let mut command = Command::new(env::current_exe().unwrap().parent().unwrap().with_file_name("coppice"));
    command.env_remove("COPPICE_URL").env_remove("COPPICE_API_KEY").env("COPPICE_NODE_VMM", crate::vmm());
    command
}

#[derive(Debug)]
pub struct Ran {
    pub code: i32,
    pub stdout: Vec<u8>,
    pub stderr: String,
}

impl Ran {
    /// Its output, trimmed.
    #[track_caller]
    pub fn ok(self) -> String {
        assert_eq!(self.code, 0, "{}{}", String::from_utf8_lossy(&self.stdout), self.stderr);
        String::from_utf8(self.stdout).unwrap().trim().into()
    }

    #[track_caller]
    pub fn fails(&self, code: i32, saying: &str) {
        assert!(self.code == code && self.stderr.contains(saying), "wanted {code} and {saying:?}: {self:?}");
    }
}

pub fn run(command: &mut Command, input: &[u8]) -> Ran {
    let mut child =
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
    let mut stdin = child.stdin.take().unwrap();
    let output = std::thread::scope(|scope| {
        scope.spawn(move || stdin.write_all(input));
        child.wait_with_output().unwrap()
    });
    Ran {
        code: output.status.code().unwrap(),
        stdout: output.stdout,
        stderr: String::from_utf8_lossy(&output.stderr).into(),
    }
}

/// A process that is killed when this is dropped.
pub struct Child(pub std::process::Child, BufReader<ChildStdout>);

impl Child {
    pub fn spawn(command: &mut Command) -> Child {
        let mut child = command.stdin(Stdio::null()).stdout(Stdio::piped()).spawn().unwrap();
        let stdout = BufReader::new(child.stdout.take().unwrap());
        Child(child, stdout)
    }

    pub fn line(&mut self) -> String {
        self.1.by_ref().lines().next().unwrap().unwrap()
    }
}

impl Drop for Child {
    fn drop(&mut self) {
        let _ = self.0.kill().and_then(|()| self.0.wait());
    }
}

pub fn signal(pid: u32, signal: Signal) {
    rustix::process::kill_process(Pid::from_raw(pid as i32).unwrap(), signal).unwrap();
}

/// For a process that may be ending by itself.
pub fn kill_if_alive(pid: u32) {
    let _ = rustix::process::kill_process(Pid::from_raw(pid as i32).unwrap(), Signal::KILL);
}

/// A killed process loses its command line at once, and is over only when its last thread has closed its files.
pub fn await_exit(pid: u32) {
    if let Ok(process) = rustix::process::pidfd_open(Pid::from_raw(pid as i32).unwrap(), PidfdFlags::empty())
    {
        let is_over =
            || poll(&mut [PollFd::new(&process, PollFlags::IN)], Some(&Default::default())) == Ok(1);
        crate::until("a process to end", is_over);
    }
}

/// The pid and command line of each process that was started for a data directory: its pager and its VMMs.
pub fn processes_in(data: &Path) -> Vec<(u32, String)> {
    let data = data.to_str().unwrap();
    let describe = |pid: u32| {
        let line = fs::read_to_string(format!("/proc/{pid}/cmdline")).ok()?.replace('\0', " ");
        // A VMM's output is its console, in its own folder.
        let console = fs::read_link(format!("/proc/{pid}/fd/1")).is_ok_and(|path| path.starts_with(data));
        (console || line.contains(&format!(" pager {data}/"))).then_some((pid, line))
    };
    fs::read_dir("/proc")
        .unwrap()
        .filter_map(|entry| describe(entry.ok()?.file_name().to_str()?.parse().ok()?))
        .collect()
}

/// A cluster's own bridges lead only to namespaces that it has made.
pub(crate) fn assert_isolated() {
    let routes = fs::read_to_string("/proc/net/route").unwrap();
    assert!(
        routes.lines().skip(1).all(|route| route.starts_with(crate::cluster::BRIDGE_PREFIX)),
        "this needs a network namespace with no way out: use `make test` or tests/isolate.sh"
    );
}

pub struct Server {
    pub data: PathBuf,
    pub address: String,
    pub key: String,
    /// The URL of its catalog, if that is not in the data directory.
    pub database: Option<String>,
    process: Option<std::process::Child>,
    is_elsewhere: bool,
    /// The server takes its VMM from this folder's `bin`, if one is there.
    pub folder: TempDir,
}

impl Server {
    /// The one server that most tests share.
    pub fn shared() -> &'static Server {
        static SHARED: LazyLock<Server> = LazyLock::new(|| {
            let mut server = Server::prepare(env::var_os("COPPICE_TEST_STORE").map(PathBuf::from));
            server.configure_node("");
            server.start();
            server
        });
        &SHARED
    }

    /// For a test that stops or breaks it. It is not started, keeps no pools, and has the shared one's templates.
    pub fn private() -> Server {
        Server::prepare(Some(Server::shared().data.join("store")))
    }

    /// Only a client, of a server that something else runs. It has no data directory or log.
    pub fn at(address: &str, key: &str) -> Server {
        let folder = tempfile::tempdir().unwrap();
        let (data, address, key) = (folder.path().join("data"), address.into(), key.into());
        Server { data, address, key, database: None, process: None, is_elsewhere: true, folder }
    }

    pub fn with_key(&self, key: &str) -> Server {
        Server::at(&self.address, key)
    }

    /// A private server whose store is a new bucket. `settings` are more lines for `[store]`.
    pub fn on_s3(settings: &str) -> (Server, Bucket) {
        let (server, bucket) = (Server::prepare(None), Bucket::new());
        bucket.copy_in(&Server::shared().data.join("store"), "public/");
        server.configure_store(&format!("{}\n{settings}", bucket.settings()));
        (server, bucket)
    }

    /// Replaces the lines of `[store]`, from the next start on.
    pub fn configure_store(&self, settings: &str) {
        let path = self.folder.path().join("config.toml");
        let config = fs::read_to_string(&path).unwrap();
        fs::write(path, format!("{}[store]\n{settings}\n", config.split("[store]").next().unwrap())).unwrap();
    }

    /// Replaces the lines of `[node]`, from the next start on.
    pub fn configure_node(&self, settings: &str) {
        let path = self.folder.path().join("config.toml");
        let config = fs::read_to_string(&path).unwrap();
        fs::write(path, format!("[node]\n{settings}\n{}", &config[config.find("[gate]").unwrap()..]))
            .unwrap();
    }

    /// Adds lines to `[gate]`, from the next start on.
    pub fn configure_gate(&self, settings: &str) {
        let path = self.folder.path().join("config.toml");
        let config = fs::read_to_string(&path).unwrap();
        fs::write(path, config.replace("[gate.hosts]", &format!("{settings}\n[gate.hosts]"))).unwrap();
    }

    /// `terms` are the arguments of `secret set`.
    pub fn set_secret(&self, terms: &str, value: &str) {
        let mut set = self.command(&["secret", "set"]);
        run(set.args(terms.split(' ')), format!("{value}\r\n").as_bytes()).ok();
    }

    /// The id of the one team, which must have stored something in the data directory.
    pub fn team(&self) -> String {
        let names = fs::read_dir(self.data.join("store"))
            .unwrap()
            .map(|it| it.unwrap().file_name().into_string().unwrap());
        names.into_iter().find(|name| name.starts_with("team")).unwrap()
    }

    fn prepare(store: Option<PathBuf>) -> Server {
        assert_isolated();
        let folder = tempfile::tempdir().unwrap();
        // As awkward as a user's own: spaces, a comma, and too long for a socket address.
        let data = folder.path().join(format!("my data, {}", "x".repeat(100)));
        fs::create_dir_all(data.join("store")).unwrap();
        fs::create_dir(folder.path().join("bin")).unwrap();
        File::create(data.join("server.lock")).unwrap();
        if let Some(store) = store {
            run(Command::new("cp").arg("-a").arg(store.join("public")).arg(data.join("store")), b"").ok();
        }
        fs::write(folder.path().join("upstream.pem"), Upstream::shared().authority()).unwrap();
        let hosts =
            ["api.test", "other.test", "git.test"].map(|host| format!("'{host}' = '127.0.0.1'\n")).concat();
        let config = format!(
            "[node]\npool_memory = '0B'\n[gate]\nreachable_private = ['127.0.0.1/32', '::1/128', '192.0.2.0/24', '2001:db8::/64']\nextra_ca = 'upstream.pem'\n[gate.hosts]\n{hosts}"
        );
        fs::write(folder.path().join("config.toml"), config).unwrap();
        // Apart from the address that clients get their ports on, so that it is still free after a restart.
        let address = TcpListener::bind("127.0.0.2:0").unwrap().local_addr().unwrap().to_string();
        let on_postgres = env::var("COPPICE_TEST_DATABASE").is_ok_and(|kind| kind == "postgres");
        let database = on_postgres.then(|| Postgres::shared().new_database());
        Server { data, address, key: String::new(), database, process: None, is_elsewhere: false, folder }
    }

    pub fn up(&self) -> Command {
        let mut up = self.command(&["up", "--listen", &self.address, "--config"]);
        up.arg(self.folder.path().join("config.toml"));
        up
    }

    pub fn start(&mut self) {
        self.start_as(self.up());
    }

    pub fn start_as(&mut self, mut up: Command) {
        let log = File::options().create(true).append(true).open(self.folder.path().join("log")).unwrap();
        up.stdin(Stdio::null()).stdout(Stdio::null()).stderr(log);
        up.env("PATH", format!("{}:{}", self.folder.path().join("bin").display(), env::var("PATH").unwrap()));
        up.envs(
            Some(("COPPICE_NODE_FIRECRACKER", self.folder.path().join("bin/firecracker")))
                .filter(|(_, path)| path.exists()),
        );
        let _ = fs::remove_file(self.data.join("url"));
        let mut process = up.spawn().unwrap();
        eventually("the server", || {
            assert!(process.try_wait().unwrap().is_none(), "the server exited:\n{}", self.log());
            self.data.join("url").exists().then_some(())
        });
        self.process = Some(process);
        self.key = fs::read_to_string(self.data.join("api-key")).unwrap().trim().into();
    }

    pub fn pid(&self) -> u32 {
        self.process.as_ref().unwrap().id()
    }

    /// Returns whether it exited with success.
    pub fn stop(&mut self, by: Signal) -> bool {
        signal(self.pid(), by);
        self.process.take().unwrap().wait().unwrap().success()
    }

    /// Kills the server, its pager and its VMs, and deletes the node's cache and work files.
    pub fn lose_node(&mut self) {
        self.stop(Signal::KILL);
        let left = processes_in(&self.data);
        left.iter().for_each(|(pid, _)| kill_if_alive(*pid));
        left.iter().for_each(|(pid, _)| await_exit(*pid));
        let _ =
            rustix::mount::unmount(self.data.join("node/pager/mount"), rustix::mount::UnmountFlags::DETACH);
        fs::remove_dir_all(self.data.join("node")).unwrap();
    }

    /// The most that the cache's files and the captures awaiting upload were seen to take while `work` ran.
    pub fn peak_cache_bytes(&self, work: impl FnOnce() + Send) -> u64 {
        std::thread::scope(|scope| {
            let (working, mut peak) = (scope.spawn(work), 0);
            while !working.is_finished() {
                // Names first, so that a file and the one that replaces it are not both counted.
                let files: Vec<_> =
                    fs::read_dir(self.data.join("node/pager/cache")).unwrap().flatten().collect();
                peak = peak
                    .max(files.iter().filter_map(|file| Some(file.metadata().ok()?.blocks() * 512)).sum());
                let stats = self.get("/store");
                peak = peak.max(
                    ["cached_bytes", "pending_bytes"]
                        .map(|field| stats[field].as_u64().unwrap())
                        .iter()
                        .sum(),
                );
                std::thread::sleep(Duration::from_millis(100));
            }
            peak
        })
    }

    /// Calls with no panic if the server dies meanwhile.
    pub fn try_call(&self, route: &str, body: Value) -> Option<Reply> {
        self.try_send(route, body.to_string())
    }

    pub fn try_send(&self, route: &str, body: impl Into<Bytes>) -> Option<Reply> {
        self.open(route, &[], body.into()).map(Reply::read)
    }

    pub fn pager(&self) -> u32 {
        processes_in(&self.data).into_iter().find(|(_, line)| line.contains(" pager ")).unwrap().0
    }

    /// How many the pager has had.
    pub fn fuse_requests(&self) -> f64 {
        let metrics = self.send("GET //metrics", &[], "").body;
        let metrics = String::from_utf8_lossy(&metrics);
        metrics
            .lines()
            .find_map(|line| line.strip_prefix("coppice_fuse_requests_total ")?.parse().ok())
            .unwrap()
    }

    pub fn agent_host(&self) -> u32 {
        let is_host = |pid: &u32| {
            let line = fs::read_to_string(format!("/proc/{pid}/cmdline")).unwrap_or_default();
            line.contains(&format!("\0serve\0{}/agents", self.data.display()))
        };
        let pids =
            || fs::read_dir("/proc").unwrap().filter_map(|it| it.ok()?.file_name().to_str()?.parse().ok());
        eventually("the agent host", || pids().find(is_host))
    }

    pub fn log(&self) -> String {
        fs::read_to_string(self.folder.path().join("log")).unwrap_or_default()
    }

    pub fn command(&self, arguments: &[&str]) -> Command {
        let mut command = coppice();
        command.env("COPPICE_DATA_DIR", &self.data).args(arguments);
        command.envs(self.database.iter().map(|url| ("COPPICE_DATABASE_URL", url)));
        if self.is_elsewhere {
            command.env("COPPICE_URL", format!("http://{}", self.address)).env("COPPICE_API_KEY", &self.key);
        }
        command
    }

    pub fn cli(&self, arguments: &[&str]) -> Ran {
        run(&mut self.command(arguments), b"")
    }

    pub(crate) fn open(
        &self,
        route: &str,
        headers: &[(&str, &str)],
        body: Bytes,
    ) -> Option<Response<Incoming>> {
        let (method, path) = route.split_once(' ').unwrap();
        let uri = path.strip_prefix("//").map_or_else(|| format!("/api/v1{path}"), |path| format!("/{path}"));
        let mut request = Request::builder().method(method).uri(uri);
        for (own, value) in
            [("host", self.address.clone()), ("authorization", format!("Bearer {}", self.key))]
        {
            if headers.iter().all(|(name, _)| *name != own) {
                request = request.header(own, value);
            }
        }
        let request = headers.iter().fold(request, |request, (name, value)| request.header(*name, *value));
        http::send(&self.address, request.body(body.into()).unwrap()).ok()
    }

    /// `route` is a method and a path under `/api/v1`, or from the root if it starts with `//`.
    pub fn send(&self, route: &str, headers: &[(&str, &str)], body: impl Into<Bytes>) -> Reply {
        Reply::read(
            self.open(route, headers, body.into())
                .unwrap_or_else(|| panic!("no answer to {route}:\n{}", self.log())),
        )
    }

    pub fn call(&self, route: &str, body: Value) -> Reply {
        self.send(route, &[], body.to_string())
    }

    #[track_caller]
    pub fn get(&self, path: &str) -> Value {
        self.send(&format!("GET {path}"), &[], "").ok()
    }

    /// Every page of the audit log, under a query such as `kind=http`.
    #[track_caller]
    pub fn records(&self, query: &str) -> Vec<Value> {
        let (mut records, mut next) = (Vec::new(), String::new());
        loop {
            let mut page = self.get(&format!("/audit?{query}&page_size=1000{next}"));
            records.append(page["decisions"].as_array_mut().unwrap());
            let Some(token) = page["next_page_token"].as_str() else { return records };
            next = format!("&page_token={token}");
        }
    }

    #[track_caller]
    pub fn create(&self, request: Value) -> Sandbox<'_> {
        self.own(&self.call("POST /sandboxes", request).ok())
    }

    /// A handle that removes the sandbox when it is dropped.
    pub fn own(&self, sandbox: &Value) -> Sandbox<'_> {
        Sandbox { server: self, id: sandbox["id"].as_str().unwrap().into() }
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        if std::thread::panicking() && !self.is_elsewhere {
            let pager = fs::read_to_string(self.data.join("node/pager/log")).unwrap_or_default();
            eprintln!("the server's log:\n{}the pager's log:\n{pager}", self.log());
            // It could wait for ever on a store that the test had stopped.
            self.process.iter().for_each(|process| kill_if_alive(process.id()));
        }
        if self.process.is_some() {
            self.stop(Signal::INT);
        }
    }
}
