//! A real PostgreSQL server in a temporary folder, which can be killed and started again.

use crate::{await_exit, cached, kill_if_alive, run, signal, until};
use parking_lot::Mutex;
use rustix::process::Signal;
use std::{
    fs::{self, File},
    net::{IpAddr, SocketAddr, TcpListener},
    process::{Child, Command, Stdio},
    sync::{
        LazyLock,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
};
use tempfile::TempDir;

pub struct Postgres {
    pub address: SocketAddr,
    folder: TempDir,
    process: Mutex<Option<Child>>,
    databases: AtomicUsize,
}

impl Postgres {
    /// One for the whole process. A shell that outlives the process ends it and removes its files.
    pub fn shared() -> &'static Postgres {
        static SHARED: LazyLock<(Postgres, Child)> = LazyLock::new(|| {
            let postgres = Postgres::start();
            let pid = postgres.process.lock().as_ref().unwrap().id().to_string();
            let mut janitor = Command::new("sh");
            janitor.args(["-c", r#"read -r _; kill -QUIT "$0"; sleep 1; rm -rf "$1""#, &pid]);
            janitor.arg(postgres.folder.path());
            let janitor = janitor.stdin(Stdio::piped()).stdout(Stdio::null()).stderr(Stdio::null()).spawn();
            (postgres, janitor.unwrap())
        });
        &SHARED.0
    }

    /// On loopback, apart from the address that clients get their ports on, so that its port stays free.
    pub fn start() -> Postgres {
        Postgres::start_at([127, 0, 0, 4].into())
    }

    pub fn start_at(address: IpAddr) -> Postgres {
        let postgres = Postgres {
            address: TcpListener::bind((address, 0)).unwrap().local_addr().unwrap(),
            folder: tempfile::tempdir().unwrap(),
            process: Mutex::default(),
            databases: AtomicUsize::default(),
        };
        let options = ["--no-sync", "--auth=trust", "--username=postgres", "--no-locale", "--encoding=UTF8"];
        run(postgres.tool("initdb").args(options), b"").ok();
        fs::write(postgres.folder.path().join("data/pg_hba.conf"), "host all all all trust\n").unwrap();
        postgres.restart();
        postgres
    }

    /// One of PostgreSQL's programs, such as `psql` or `pgbench`, aimed at this server.
    pub fn tool(&self, name: &str) -> Command {
        let program = cached("test-tools/root/bin").join(name);
        let mut command = Command::new(&program);
        // The server refuses to be root. In its own IPC namespace, a killed one leaves no segment behind.
        if rustix::process::geteuid().is_root() {
            command = Command::new("unshare");
            command.args(["--user", "--map-user=1000", "--map-group=1000", "--ipc"]).arg(program);
        }
        command.env("PGDATA", self.folder.path().join("data")).env("PGUSER", "postgres");
        command.env("PGHOST", self.address.ip().to_string()).env("PGPORT", self.address.port().to_string());
        command
    }

    /// The URL of a new, empty database.
    pub fn new_database(&self) -> String {
        let name = format!("test{}", self.databases.fetch_add(1, Relaxed));
        self.query("postgres", &format!("CREATE DATABASE {name}"));
        format!("postgres://postgres@{}/{name}", self.address)
    }

    /// A line for each row. `database` is a name or a URL.
    #[track_caller]
    pub fn query(&self, database: &str, sql: &str) -> String {
        run(self.tool("psql").args(["-XAt", "--dbname", database, "--command", sql]), b"").ok()
    }

    /// Ends all of its processes at once, as a power cut would.
    pub fn kill(&self) {
        let Some(mut process) = self.process.lock().take() else { return };
        // Stopped, it starts no more of them.
        signal(process.id(), Signal::STOP);
        let children = children_of(process.id());
        children.iter().for_each(|pid| kill_if_alive(*pid));
        process.kill().and_then(|()| process.wait()).unwrap();
        children.into_iter().for_each(await_exit);
    }

    pub fn is_running(&self) -> bool {
        self.process.lock().is_some()
    }

    /// Kills it if it runs, starts it on the same address and data, and waits until it has recovered.
    pub fn restart(&self) {
        self.kill();
        let log = self.folder.path().join("log");
        let _ = fs::remove_file(self.folder.path().join("data/postmaster.pid"));
        let mut server = self.tool("postgres");
        server.args(["-h", &self.address.ip().to_string(), "-k", ""]);
        server.args(["--max_connections=300", "--dynamic_shared_memory_type=mmap"]);
        server.stdin(Stdio::null()).stdout(Stdio::null());
        server.stderr(File::options().create(true).append(true).open(&log).unwrap());
        let mut process = self.process.lock();
        let process = process.insert(server.spawn().unwrap());
        until("PostgreSQL", || {
            let exited = process.try_wait().unwrap().is_some();
            assert!(!exited, "PostgreSQL exited:\n{}", fs::read_to_string(&log).unwrap());
            run(&mut self.tool("pg_isready"), b"").code == 0
        });
    }
}

impl Drop for Postgres {
    fn drop(&mut self) {
        // This is its quickest way to end that also ends its children.
        if let Some(mut process) = self.process.get_mut().take()
            && matches!(process.try_wait(), Ok(None))
        {
            signal(process.id(), Signal::QUIT);
            let _ = process.wait();
        }
    }
}

fn children_of(parent: u32) -> Vec<u32> {
    let is_child = |pid: &u32| {
        fs::read_to_string(format!("/proc/{pid}/status"))
            .is_ok_and(|status| status.contains(&format!("\nPPid:\t{parent}\n")))
    };
    let entries = fs::read_dir("/proc").unwrap().flatten();
    entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok()).filter(is_child).collect()
}
