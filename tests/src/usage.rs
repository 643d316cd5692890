//! What a process holds, by `/proc`.

use std::fs;

/// But for those of the database, whose pool of connections grows with use.
pub fn descriptors(pid: u32) -> usize {
    let targets =
        fs::read_dir(format!("/proc/{pid}/fd")).unwrap().filter_map(|it| fs::read_link(it.ok()?.path()).ok());
    targets.filter(|target| !target.to_string_lossy().contains("catalog.db")).count()
}

/// The first word of a line of its status.
pub fn status_field(pid: u32, name: &str) -> String {
    let status = fs::read_to_string(format!("/proc/{pid}/status")).unwrap();
    status.split(&format!("{name}:")).nth(1).unwrap().split_whitespace().next().unwrap().into()
}

/// A size in its status, such as `RssAnon`.
pub fn status_kib(pid: u32, name: &str) -> usize {
    status_field(pid, name).parse().unwrap()
}
