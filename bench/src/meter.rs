//! What one operation costs the host: time, Coppice's own CPU, fsyncs and FUSE requests.

use coppice_tests::{Sandbox, Server, signal, until};
use rustix::process::Signal;
use std::{
    fs,
    process::{Command, Stdio},
    thread::sleep,
    time::{Duration, Instant},
};

const SETTLE: Duration = Duration::from_millis(250);
/// By then the work that an operation leaves behind its answer has begun, such as replacing a spare VMM.
const REST: Duration = Duration::from_millis(600);
/// The machine is quiet once its CPUs together work less than this share of a `SETTLE`.
const QUIET: f64 = 0.3;
const MOST_SETTLES: usize = 20;

pub struct Meter<'a> {
    pub server: &'a Server,
    /// The sandbox whose VMM's own fsyncs count too.
    pub watched: &'a Sandbox<'a>,
    pub rounds: usize,
}

/// One run of an operation. It marks the part that counts with [`time`](Self::time).
pub struct Run<'a> {
    meter: &'a Meter<'a>,
    traced: bool,
    milliseconds: f64,
    cpu_milliseconds: f64,
    fuse_requests: f64,
    fsyncs: usize,
}

impl Meter<'_> {
    pub fn print_head(&self, guests: &str) {
        println!("\n{}, {guests}, medians of {}\n", coppice_tests::vmm(), self.rounds);
        println!(
            "| Operation | Coppice, ms | Bare VMM, ms | Ratio | Host CPU, ms | fsyncs | FUSE requests |\n|---|---|---|---|---|---|---|"
        );
    }

    /// Runs the two in turn, prints their row and returns their ratio. `bare` returns milliseconds.
    pub fn compare(
        &self,
        name: &str,
        mut ours: impl FnMut(&mut Run<'_>),
        mut bare: impl FnMut() -> f64,
    ) -> f64 {
        let mut once = |traced| {
            let mut run = Run {
                meter: self,
                traced,
                milliseconds: 0.0,
                cpu_milliseconds: 0.0,
                fuse_requests: 0.0,
                fsyncs: 0,
            };
            ours(&mut run);
            await_quiet();
            run
        };
        let mut pair = || (once(false), (bare(), await_quiet()).0);
        let (runs, plain): (Vec<_>, Vec<_>) = (0..self.rounds).map(|_| pair()).unzip();
        // Tracing slows everything, so fsyncs are counted in runs of their own. One may meet the server's upkeep.
        let fsyncs = once(true).fsyncs.min(once(true).fsyncs);
        let of = |field: fn(&Run<'_>) -> f64| median(runs.iter().map(field));
        let (own, plain, cpu, fuse) = (
            of(|run| run.milliseconds),
            median(plain),
            of(|run| run.cpu_milliseconds),
            of(|run| run.fuse_requests),
        );
        println!("| {name} | {own:.1} | {plain:.1} | {:.2} | {cpu:.1} | {fsyncs} | {fuse} |", own / plain);
        own / plain
    }

    fn own_pids(&self) -> [u32; 2] {
        [self.server.pid(), self.server.pager()]
    }
}

impl Run<'_> {
    pub fn time<T>(&mut self, operation: impl FnOnce() -> T) -> T {
        let pids = self.meter.own_pids();
        if self.traced {
            let (made, fsyncs) =
                count_fsyncs(&[pids[0], pids[1], self.meter.watched.vm().unwrap().1], operation);
            self.fsyncs = fsyncs;
            return made;
        }
        let cpu = || pids.map(cpu_milliseconds).iter().sum::<f64>();
        let (fuse_before, cpu_before, started) = (self.meter.server.fuse_requests(), cpu(), Instant::now());
        let made = operation();
        self.milliseconds = started.elapsed().as_secs_f64() * 1e3;
        sleep(REST);
        await_quiet();
        (self.cpu_milliseconds, self.fuse_requests) =
            (cpu() - cpu_before, self.meter.server.fuse_requests() - fuse_before);
        made
    }
}

/// So that neither side's sample shares the machine with what the other has left to do. It gives up on a busy one.
pub fn await_quiet() {
    let busy_seconds = || {
        let stat = fs::read_to_string("/proc/stat").unwrap();
        // User, nice and system.
        let ticks = stat.split_whitespace().skip(1).take(3).map(|it| it.parse::<f64>().unwrap());
        ticks.sum::<f64>() / rustix::param::clock_ticks_per_second() as f64
    };
    for _ in 0..MOST_SETTLES {
        let before = busy_seconds();
        sleep(SETTLE);
        if busy_seconds() - before < QUIET * SETTLE.as_secs_f64() {
            return;
        }
    }
}

/// Of these processes and all that they start.
fn count_fsyncs<T>(pids: &[u32], operation: impl FnOnce() -> T) -> (T, usize) {
    let trace = tempfile::NamedTempFile::new().unwrap();
    let mut strace = Command::new("strace");
    strace
        .args(["--follow-forks", "--trace=fsync,fdatasync,syncfs", "--signal=none", "--output"])
        .arg(trace.path());
    let mut strace =
        strace.args(pids.iter().map(|pid| format!("--attach={pid}"))).stderr(Stdio::null()).spawn().unwrap();
    let is_traced =
        |pid: &u32| !fs::read_to_string(format!("/proc/{pid}/status")).unwrap().contains("TracerPid:\t0\n");
    until("strace to attach", || pids.iter().all(is_traced));
    sleep(SETTLE);
    let made = operation();
    sleep(SETTLE * 3);
    signal(strace.id(), Signal::INT);
    strace.wait().unwrap();
    let is_sync = |line: &&str| ["fsync(", "fdatasync(", "syncfs("].iter().any(|call| line.contains(call));
    (made, fs::read_to_string(trace.path()).unwrap().lines().filter(is_sync).count())
}

fn cpu_milliseconds(pid: u32) -> f64 {
    let (mut clock, mut time) = (0, libc::timespec { tv_sec: 0, tv_nsec: 0 });
    // SAFETY: each call writes one value through a pointer to a local of the right type.
    assert!(unsafe {
        libc::clock_getcpuclockid(pid as i32, &mut clock) == 0 && libc::clock_gettime(clock, &mut time) == 0
    });
    time.tv_sec as f64 * 1e3 + time.tv_nsec as f64 / 1e6
}

/// 0 for a process that has ended.
pub fn pss_mib(pid: u32) -> f64 {
    let rollup = fs::read_to_string(format!("/proc/{pid}/smaps_rollup")).unwrap_or_default();
    let kibibytes =
        rollup.lines().find_map(|line| line.strip_prefix("Pss:")?.trim().strip_suffix(" kB")?.parse().ok());
    kibibytes.unwrap_or(0.0) / 1024.0
}

pub fn median(samples: impl IntoIterator<Item = f64>) -> f64 {
    let mut samples: Vec<_> = samples.into_iter().collect();
    samples.sort_by(f64::total_cmp);
    samples[samples.len() / 2]
}
