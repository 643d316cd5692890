//! Facts about the machine that the node runs on.

use std::{
    fs,
    sync::atomic::{AtomicU64, Ordering::Relaxed},
};

/// Left free for the host's own processes.
pub const MEMORY_RESERVE: u64 = 256 << 20;

/// The value of the first `name: value` line in a file of `/proc`.
fn field(path: &str, name: &str) -> Option<String> {
    let text = fs::read_to_string(path).ok()?;
    text.lines()
        .filter_map(|line| line.split_once(':'))
        .find(|(key, _)| key.trim() == name)
        .map(|(_, value)| value.trim().into())
}

fn bytes(path: &str, name: &str) -> Option<u64> {
    Some(field(path, name)?.strip_suffix(" kB")?.parse::<u64>().ok()? << 10)
}

/// A line of `/proc/meminfo`, in bytes.
pub fn memory(name: &str) -> u64 {
    bytes("/proc/meminfo", name).unwrap_or(0)
}

/// What a process holds that no file does.
pub(crate) fn own_memory(pid: u32) -> Option<u64> {
    bytes(&format!("/proc/{pid}/status"), "RssAnon")
}

/// The pages that a process has of its own and of files, in bytes. It is quick, and counts shared ones in full.
pub(crate) fn resident(pid: u32) -> Option<[u64; 2]> {
    let text = fs::read_to_string(format!("/proc/{pid}/statm")).ok()?;
    let mut numbers = text.split(' ').skip(1).map(|it| it.parse::<u64>().ok());
    let (all, of_files) = (numbers.next()??, numbers.next()??);
    Some([all.saturating_sub(of_files) << 12, of_files << 12])
}

/// Its share of those of files. This walks its page tables.
pub(crate) fn share_of_files(pid: u32) -> Option<u64> {
    bytes(&format!("/proc/{pid}/smaps_rollup"), "Pss_File")
}

pub(crate) fn cpu_time(pid: u32) -> Option<std::time::Duration> {
    let text = fs::read_to_string(format!("/proc/{pid}/stat")).ok()?;
    let ticks: u64 = text.rsplit_once(") ")?.1.split(' ').skip(11).take(2).flat_map(str::parse::<u64>).sum();
    Some(std::time::Duration::from_millis(ticks * 10))
}

pub fn has_room_for(bytes: u64) -> bool {
    memory("MemAvailable") > bytes + MEMORY_RESERVE
}

/// For one more VM.
pub(crate) fn check_room() -> crate::Result<()> {
    if has_room_for(0) {
        Ok(())
    } else {
        Err(coppice_proto::Code::Overloaded.because("the node is out of memory; pause or remove a sandbox"))
    }
}

static RESERVED: AtomicU64 = AtomicU64::new(0);

/// Memory that a capture is about to fill, and that others must not count on meanwhile.
pub(crate) struct Reservation(u64);

impl Reservation {
    pub fn of(bytes: u64) -> Option<Reservation> {
        let (others, reservation) = (RESERVED.fetch_add(bytes, Relaxed), Reservation(bytes));
        has_room_for(others + bytes).then_some(reservation)
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        RESERVED.fetch_sub(self.0, Relaxed);
    }
}

pub fn cpus() -> u32 {
    std::thread::available_parallelism().map_or(1, |count| count.get() as u32)
}

pub fn cpu_model() -> String {
    ["vendor_id", "cpu family", "model"]
        .map(|name| field("/proc/cpuinfo", name).unwrap_or_default())
        .join("-")
}

pub fn kernel_release() -> String {
    rustix::system::uname().release().to_string_lossy().into()
}

/// Why Firecracker cannot run here, as far as can be told without booting a guest.
pub fn firecracker_obstacle() -> Option<&'static str> {
    let flags = field("/proc/cpuinfo", "flags").unwrap_or_default();
    let controllers = fs::read_to_string("/sys/fs/cgroup/cgroup.controllers").unwrap_or_default();
    if !flags.split(' ').any(|flag| flag == "vmx" || flag == "svm") {
        Some("the CPU offers neither VT-x nor AMD-V")
    } else if !rustix::process::geteuid().is_root() {
        Some("its jailer needs root")
    } else if fs::File::options().read(true).write(true).open("/dev/kvm").is_err() {
        Some("/dev/kvm does not open")
    } else if !["cpu", "memory", "pids"]
        .iter()
        .all(|wanted| controllers.split_whitespace().any(|name| name == *wanted))
    {
        Some("/sys/fs/cgroup is not cgroup v2 with the cpu, memory and pids controllers")
    } else {
        None
    }
}
