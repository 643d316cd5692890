//! What the node judges a guest by: how much memory it has free, and whether anything in it has changed.

use crate::usage::numbers;
use coppice_proto::guest::Vitals;
use std::{
    fs,
    hash::{DefaultHasher, Hash, Hasher},
    os::unix::fs::MetadataExt,
    path::PathBuf,
};

const IN_MEMORY: [&str; 2] = ["/dev/shm", "/run"];
const MAX_FILES: usize = 10_000;

fn read(path: PathBuf) -> String {
    fs::read_to_string(path).unwrap_or_default()
}

fn entries(folder: impl AsRef<std::path::Path>) -> impl Iterator<Item = fs::DirEntry> {
    fs::read_dir(folder).into_iter().flatten().flatten()
}

pub fn take() -> Vitals {
    let mut digest = DefaultHasher::new();
    for disk in entries("/sys/block") {
        // The seventh is the sectors written.
        numbers(&read(disk.path().join("stat")), "").nth(6).hash(&mut digest);
    }
    let (mut pending, mut room) = (Vec::from(IN_MEMORY.map(PathBuf::from)), MAX_FILES);
    while let Some(folder) = pending.pop() {
        for (path, it) in entries(folder).filter_map(|it| Some((it.path(), it.metadata().ok()?))).take(room) {
            (&path, it.len(), it.ctime(), it.ctime_nsec()).hash(&mut digest);
            pending.extend(it.is_dir().then_some(path));
            room -= 1;
        }
    }
    let (mut names, mut cpu_micros) = (Vec::new(), 0);
    for cgroup in entries("/sys/fs/cgroup").map(|it| it.path()).filter(|it| it.is_dir()) {
        let members = read(cgroup.join("cgroup.procs"));
        names.extend(members.lines().map(|pid| read(format!("/proc/{pid}/comm").into())));
        cpu_micros += numbers(&read(cgroup.join("cpu.stat")), "usage_usec").sum::<u64>();
    }
    names.sort();
    names.hash(&mut digest);
    let memory = read("/proc/meminfo".into());
    let bytes = |label| numbers(&memory, label).next().unwrap_or(0) << 10;
    Vitals {
        memory_bytes: bytes("MemTotal:"),
        free_bytes: bytes("MemFree:"),
        digest: digest.finish(),
        cpu_micros,
    }
}
