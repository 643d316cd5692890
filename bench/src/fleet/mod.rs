//! Creates through a real control plane and PostgreSQL, on simulated nodes, beside pgbench.

mod clients;
mod node;
mod reports;
mod router;

use crate::{judge, judge_least};
use clients::Clients;
use coppice_tests::{Postgres, RUNTIME, cluster::Cluster, run, until};
use node::Node;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use serde_json::json;
use std::{
    env,
    sync::{Arc, atomic::Ordering::Relaxed},
    thread::{available_parallelism, sleep},
    time::{Duration, Instant},
};

const NODES: usize = 1000;
const TEAMS: usize = 16;
const CLIENTS: usize = 32;
const LIVE: usize = 100_000;
const SAMPLES: usize = 1000;
/// Long enough for every node to report what it has just started.
const SETTLE: Duration = Duration::from_secs(10);

pub fn measure() {
    let large =
        env::var("COPPICE_BENCH_LIVE").map_or(LIVE, |it| it.parse().expect("COPPICE_BENCH_LIVE is a number"));
    assert!(large >= 100, "COPPICE_BENCH_LIVE is at least 100");
    let most = getrlimit(Resource::Nofile).maximum;
    setrlimit(Resource::Nofile, Rlimit { current: most, maximum: most }).unwrap();

    let mut cluster = Cluster::new(None);
    cluster.postgres.query("postgres", "ALTER SYSTEM SET shared_buffers = '2GB'");
    cluster.postgres.restart();
    assert_eq!(cluster.postgres.query("postgres", "SHOW fsync"), "on");
    let accounts = prepare_pgbench(&cluster.postgres);
    let alone = pgbench(&cluster.postgres, &accounts);
    cluster.add_replica("");
    cluster.bootstrap();
    let nodes = start_nodes(&cluster);
    let keys: Vec<_> = (0..TEAMS).map(|number| new_team(&cluster, &format!("team-{number}"))).collect();
    let clients = Clients::new(&cluster.operator.address, &keys);

    println!("\n{NODES} simulated nodes, one replica, {TEAMS} teams");
    let samples = SAMPLES.min(large / 20);
    let [few, many] = [large / 10, large].map(|live| {
        fill(&clients, live - samples, large / 20);
        sleep(SETTLE);
        let mut times = clients.create(samples, 1);
        times.sort_by(f64::total_cmp);
        let (median, p99) = (times[samples / 2], times[samples * 99 / 100]);
        println!(
            "One client's last {samples} creates up to {live} live: median {median:.2} ms, p99 {p99:.2} ms"
        );
        median
    });

    sleep(SETTLE);
    let before = pgbench(&cluster.postgres, &accounts);
    let creates = rate(&clients, large / 5);
    sleep(SETTLE);
    let after = pgbench(&cluster.postgres, &accounts);
    println!("{CLIENTS} clients, from {large} to {} live: {creates:.0} creates/s", clients.made());
    println!("pgbench -N: {before:.0}/s before, {after:.0}/s after; {alone:.0}/s with no nodes reporting");
    println!(
        "Reports that failed: {}",
        nodes.iter().map(|it| it.failed_reports.load(Relaxed)).sum::<usize>()
    );

    let running =
        cluster.postgres.query(&cluster.database, "SELECT count(*) FROM sandboxes WHERE state = 'running'");
    assert_eq!(running, clients.made().to_string(), "the catalog's running sandboxes");
    assert_eq!(nodes.iter().map(|it| it.count()).sum::<usize>(), clients.made(), "the nodes' sandboxes");

    judge(&format!("create latency at {large} live beside {}", large / 10), many / few, 1.5);
    judge_least("creates per second beside pgbench", creates / f64::midpoint(before, after), 0.2);
}

fn start_nodes(cluster: &Cluster) -> Vec<Arc<Node>> {
    let start = |number: usize| {
        let (name, token) = (format!("simulated-{number}"), cluster.join_token());
        let phase = number as f64 / NODES as f64;
        RUNTIME.block_on(reports::join(&cluster.fleet_addresses[0], &token, name, phase))
    };
    let nodes = (0..NODES).map(start).collect();
    until("the nodes", || cluster.operator.list("nodes").iter().all(|node| node["state"] == "ready"));
    nodes
}

/// Returns its key. Its quotas are set so that they are checked, and are out of reach.
fn new_team(cluster: &Cluster, name: &str) -> String {
    let (team, high) = (cluster.team(name), 1_u64 << 60);
    let quota = json!({
        "sandboxes": high, "cpus": high, "memory_bytes": high, "stored_bytes": high,
        "requests_per_second": 1_000_000,
    });
    cluster.set_quota(name, quota);
    team.key.clone()
}

fn fill(clients: &Arc<Clients>, live: usize, step: usize) {
    while clients.made() < live {
        let rate = rate(clients, step.min(live - clients.made()));
        println!("  {} live, {rate:.0} creates/s", clients.made());
    }
}

/// Creates per second, over `count` of them.
fn rate(clients: &Arc<Clients>, count: usize) -> f64 {
    let started = Instant::now();
    clients.create(count, CLIENTS);
    count as f64 / started.elapsed().as_secs_f64()
}

/// Returns the URL of its database.
fn prepare_pgbench(postgres: &Postgres) -> String {
    let database = postgres.new_database();
    run(postgres.tool("pgbench").args(["--initialize", "--quiet", "--scale=16"]).arg(&database), b"").ok();
    postgres.query("postgres", "CHECKPOINT");
    database
}

/// Simple updates per second.
fn pgbench(postgres: &Postgres, database: &str) -> f64 {
    let jobs = available_parallelism().unwrap().get().min(CLIENTS);
    let mut pgbench = postgres.tool("pgbench");
    pgbench.args(["-N", "--time=20"]).args([format!("--client={CLIENTS}"), format!("--jobs={jobs}")]);
    let output = run(pgbench.arg(database), b"").ok();
    let rate = output.lines().find_map(|line| line.strip_prefix("tps = ")?.split(' ').next()?.parse().ok());
    rate.unwrap_or_else(|| panic!("pgbench gave no rate:\n{output}"))
}
