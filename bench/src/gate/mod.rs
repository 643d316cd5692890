//! The gate beside nginx and mitmproxy. Each ends TLS, adds a header and verifies its upstream, on one
//! core. The load and the upstream share another.

pub mod fed;

use crate::{judge, judge_least};
use coppice_tests::{Child, run, status_kib, until};
use rustix::process::{Resource, Rlimit};
use std::{env, fs, net::TcpStream, process::Command};

const UPSTREAM_PORT: u16 = 9443;
const GATE_PORT: u16 = 9001;
const PASSING_PORT: u16 = 9002;
const NGINX_PORT: u16 = 9003;
const MITMPROXY_PORT: u16 = 9004;
const FULL_PORT: u16 = 9005;
const SECRET: &str = "sk-0123456789abcdefghijklmnopqrstuvwxyzABCDEFGH";
const ROUNDS: usize = 3;
const IDLE: usize = 1000;

const FILES: &str = r#"key='-newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes'
    openssl req -x509 $key -subj /CN=bench -keyout ca.key -out ca.pem
    openssl req -x509 $key -subj /CN=localhost -keyout leaf.key -out leaf.pem -CA ca.pem -CAkey ca.key \
        -addext subjectAltName=DNS:localhost -addext basicConstraints=CA:false
    cat leaf.key leaf.pem > both.pem
    head -c 16M /dev/urandom > large
    echo 'wrk.method, wrk.body = "POST", "{}"' > post.lua"#;

fn start(core: &str, port: u16, argv: &[&str]) -> Child {
    let child = Child::spawn(Command::new("taskset").args(["--cpu-list", core]).args(argv));
    until(argv[0], || TcpStream::connect(("127.0.0.1", port)).is_ok());
    child
}

fn start_gate() -> Child {
    start("1", GATE_PORT, &[env::current_exe().unwrap().to_str().unwrap(), "fed-gate"])
}

fn start_nginx(core: &str, port: u16, beside: &str, server: &str) -> Child {
    let settings = format!(
        "daemon off; master_process off; pid {port}.pid; events {{ worker_connections 8192; }}
        http {{
            client_body_temp_path .; proxy_temp_path .; fastcgi_temp_path .; uwsgi_temp_path .; scgi_temp_path .;
            keepalive_requests 1000000000; keepalive_timeout 600; {beside}
            server {{
                listen 127.0.0.1:{port} ssl backlog=1024; ssl_protocols TLSv1.3;
                ssl_certificate leaf.pem; ssl_certificate_key leaf.key; {server}
            }}
        }}"
    );
    fs::write(format!("{port}.conf"), settings).unwrap();
    let folder = env::current_dir().unwrap();
    start(
        core,
        port,
        &["nginx", "-e", "stderr", "-p", folder.to_str().unwrap(), "-c", &format!("{port}.conf")],
    )
}

/// Seconds of CPU that the process has used.
fn cpu_time(process: &Child) -> f64 {
    let stat = fs::read_to_string(format!("/proc/{}/stat", process.0.id())).unwrap();
    let ticks: f64 = stat
        .rsplit(") ")
        .next()
        .unwrap()
        .split(' ')
        .skip(11)
        .take(2)
        .map(|it| it.parse::<f64>().unwrap())
        .sum();
    ticks / rustix::param::clock_ticks_per_second() as f64
}

/// Requests a second, and the proxy's microseconds of CPU for each.
fn load(proxy: &Child, port: u16, options: &str, path: &str) -> [f64; 2] {
    let (mut wrk, before) = (Command::new("taskset"), cpu_time(proxy));
    wrk.args([
        "--cpu-list",
        "0",
        "wrk",
        "-t1",
        "-d3",
        "--timeout",
        "30",
        "-H",
        &format!("Host: localhost:{UPSTREAM_PORT}"),
    ]);
    let report = run(wrk.args(options.split(',')).arg(format!("https://localhost:{port}{path}")), b"").ok();
    assert!(!report.contains("Non-2xx"), "{report}");
    let number = |marker| -> f64 {
        let line = report.lines().find(|line| line.contains(marker)).expect(&report);
        line.split_whitespace().find_map(|word| word.parse().ok()).unwrap()
    };
    [number("Requests/sec"), (cpu_time(proxy) - before) * 1e6 / number("requests in")]
}

fn resident_kib(process: &Child) -> f64 {
    status_kib(process.0.id(), "RssAnon") as f64
}

pub fn measure() {
    let (folder, most) = (tempfile::tempdir().unwrap(), rustix::process::getrlimit(Resource::Nofile).maximum);
    rustix::process::setrlimit(Resource::Nofile, Rlimit { current: most, maximum: most }).unwrap();
    env::set_current_dir(&folder).unwrap();
    run(Command::new("sh").args(["-ec", FILES]), b"").ok();
    let answers = format!(
        "access_log off; set $who \"$host $http_authorization\";
        if ($who !~ '^(passed|localhost Bearer {SECRET}$)') {{ return 401; }}
        location / {{ return 200 {}; }} location /large {{ root .; }}",
        "x".repeat(1024)
    );
    let _upstream = start_nginx("0", UPSTREAM_PORT, "access_log off;", &answers);

    for (what, name, port, protocol) in [
        ("opened HTTP/1.1", "localhost", GATE_PORT, "http/1.1"),
        ("opened HTTP/2", "localhost", GATE_PORT, "h2"),
        ("passed through", "passed.localhost", PASSING_PORT, "http/1.1"),
    ] {
        let gate = start_gate();
        let (before, arguments) =
            (resident_kib(&gate), [name, &port.to_string(), protocol, &IDLE.to_string()]);
        let mut clients =
            Child::spawn(Command::new("python3").args(["-c", include_str!("idle.py")]).args(arguments));
        assert_eq!(clients.line(), "open");
        let each = (resident_kib(&gate) - before) / IDLE as f64;
        judge(
            &format!("{IDLE} idle connections, {what}, at {each:.0} KiB each, over 100 KiB"),
            each / 100.0,
            1.0,
        );
    }
    compare();
    compare_mediation();
}

fn median(mut samples: Vec<[f64; 2]>) -> [f64; 2] {
    samples.sort_by(|a, b| a[0].total_cmp(&b[0]));
    samples[samples.len() / 2]
}

fn compare_mediation() {
    let gate = start_gate();
    let (single, full) = (0..2 * ROUNDS + 1)
        .map(|_| [GATE_PORT, FULL_PORT].map(|port| load(&gate, port, "-c64", "/")).into())
        .unzip();
    let [[single, single_cpu], [full, full_cpu]] = [single, full].map(median);
    println!(
        "One allow rule: {single:.0}/s ({single_cpu:.0} µs); 100 rules, policy, history and budget: {full:.0}/s ({full_cpu:.0} µs)"
    );
    judge_least("Full mediation over one rule", full / single, 0.8);
}

fn compare() {
    let pool = format!(
        "access_log access.log; upstream origin {{ server 127.0.0.1:{UPSTREAM_PORT}; keepalive 128; keepalive_requests 1000000000; }}"
    );
    let passing = format!(
        "location / {{
            proxy_pass https://origin; proxy_http_version 1.1; proxy_set_header Connection ''; proxy_max_temp_file_size 0;
            proxy_set_header Host $http_host; proxy_set_header Authorization 'Bearer {SECRET}';
            proxy_ssl_protocols TLSv1.3; proxy_ssl_verify on; proxy_ssl_trusted_certificate ca.pem; proxy_ssl_name localhost;
        }}"
    );
    let mitmdump = format!(
        "mitmdump,--quiet,--set=confdir=.,--listen-host=127.0.0.1,--listen-port={MITMPROXY_PORT},--certs=both.pem,\
         --mode=reverse:https://localhost:{UPSTREAM_PORT},--set=ssl_verify_upstream_trusted_ca=ca.pem,\
         --set=stream_large_bodies=1m,--modify-headers=/~q/Authorization/Bearer {SECRET}"
    );
    let proxies = [
        (start_gate(), GATE_PORT),
        (start_nginx("1", NGINX_PORT, &pool, &passing), NGINX_PORT),
        (start("1", MITMPROXY_PORT, &mitmdump.split(',').collect::<Vec<_>>()), MITMPROXY_PORT),
    ];
    println!(
        "| Requests a second (CPU microseconds each) | Gate | nginx | mitmproxy | Over nginx | Over mitmproxy |\n|---|---|---|---|---|---|"
    );
    let mut ratios = Vec::new();
    for (what, options, path) in [
        ("GET of 1 KiB, 64 connections", "-c64", "/"),
        ("The same, one connection", "-c1", "/"),
        ("The same, a new connection for each", "-c16,-H,Connection: close", "/"),
        ("POST, 64 connections", "-c64,-s,post.lua", "/"),
        ("POST, one connection", "-c1,-s,post.lua", "/"),
        ("GET of 16 MiB, one connection", "-c1", "/large"),
    ] {
        let mut samples = [(); 3].map(|()| Vec::new());
        for _ in 0..ROUNDS {
            proxies
                .iter()
                .zip(&mut samples)
                .for_each(|((proxy, port), taken)| taken.push(load(proxy, *port, options, path)));
        }
        let medians = samples.map(median);
        let cells = medians.map(|[rate, cpu]| format!("{rate:.0} ({cpu:.0})")).join(" | ");
        let [nginx, mitmproxy] = [1, 2].map(|peer| medians[0][0] / medians[peer][0]);
        println!("| {what} | {cells} | {nginx:.2}x | {mitmproxy:.1}x |");
        ratios.push([nginx, mitmproxy]);
    }
    for (peer, ratio, least) in [("nginx", ratios[0][0], 1.0), ("mitmproxy", ratios[0][1], 10.0)] {
        judge_least(&format!("Reads over {peer}"), ratio, least);
    }
}
