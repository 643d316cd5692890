//! What an idle clone takes of the whole host's memory, with the kernel's own and the page cache.

use crate::{
    bare::{Bare, Guest},
    judge,
    operations::{MEMORY, create, turn_pool_off},
};
use coppice_tests::{Server, status_kib};
use rustix::{fs::Advice, process::Signal};
use std::{fs, path::Path, thread::sleep, time::Duration};

const CLONES: usize = 100;

fn free_mib() -> f64 {
    rustix::fs::sync();
    sleep(Duration::from_secs(3));
    // The kernel keeps freed pages on a list for each CPU, and does not count those as free.
    let zones = fs::read_to_string("/proc/zoneinfo").unwrap();
    let listed: u64 =
        zones.lines().filter_map(|line| line.trim().strip_prefix("count:")?.trim().parse::<u64>().ok()).sum();
    (coppice_node_agent::host::memory("MemFree") + (listed << 12)) as f64 / f64::from(1 << 20)
}

/// Takes the files under it out of the page cache.
fn evict(path: &Path) {
    if path.is_dir() {
        fs::read_dir(path).unwrap().for_each(|entry| evict(&entry.unwrap().path()));
    } else if path.is_file() {
        rustix::fs::fadvise(fs::File::open(path).unwrap(), 0, None, Advice::DontNeed).unwrap();
    }
}

/// The MiB that a clone takes, and how many of those are its VMM's own pages.
fn cost_of<T>(files: &Path, clone: impl Fn() -> T, vmm: impl Fn(&T) -> u32) -> [f64; 2] {
    rustix::fs::sync();
    evict(files);
    let before = free_mib();
    let clones: Vec<_> = (0..CLONES).map(|_| clone()).collect();
    let whole = before - free_mib();
    let own_kib: usize = clones.iter().map(|it| status_kib(vmm(it), "RssAnon")).sum();
    [whole, own_kib as f64 / 1024.0].map(|all| all / CLONES as f64)
}

pub fn measure() {
    let (bare, mut server) = (Bare::boot(MEMORY), Server::private());
    server.configure_node("idle_time = '1h'\novercommit = 16");
    server.start();
    turn_pool_off(&server, MEMORY);
    drop(create(&server, MEMORY));
    // A new pager has nothing in memory.
    server.stop(Signal::INT);
    server.start();
    let [plain, plain_vmm] = cost_of(bare.folder(), || bare.restore(&bare.template), Guest::pid);
    let [own, own_vmm] =
        cost_of(&server.data.join("store"), || create(&server, MEMORY), |it| it.vm().unwrap().1);
    println!(
        "\n{}: {own:.2} MiB for each idle clone of {CLONES}, and {plain:.2} MiB for a bare one",
        coppice_tests::vmm()
    );
    println!("The VMM's own pages are {own_vmm:.2} MiB of the first and {plain_vmm:.2} MiB of the second");
    judge(&format!("{:.2} MiB more, over 1 MiB", own - plain), own - plain, 1.0);
}
