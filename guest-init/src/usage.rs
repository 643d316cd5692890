//! Samples of what the guest uses. A guest that was never asked for them takes none.

use crate::{
    Machine,
    calls::{failed, reply},
    identity::Timeline,
};
use coppice_link::Stream;
use coppice_proto::{
    Fault,
    guest::{Sample, reply::Kind},
};
use std::{
    collections::VecDeque,
    fs, io,
    rc::Rc,
    time::{Duration, UNIX_EPOCH},
};

const INTERVAL: Duration = Duration::from_secs(5);
/// An hour's worth.
const KEPT: usize = 720;

#[derive(Default)]
pub struct Usage {
    is_sampling: bool,
    timeline: Timeline,
    samples: VecDeque<Sample>,
    /// Busy and in all, at the last sample.
    ticks: (u64, u64),
}

pub fn numbers<'a>(text: &'a str, label: &str) -> impl Iterator<Item = u64> + use<'a> {
    text.lines().find_map(|line| line.strip_prefix(label)).unwrap_or_default().split(' ').flat_map(str::parse)
}

/// Does nothing if the last one is under a second old.
fn sample(machine: &Machine) -> io::Result<()> {
    let (mut usage, timeline) = (machine.usage.borrow_mut(), machine.identity.borrow().timeline.clone());
    // A fork does not show its parent's.
    if std::mem::replace(&mut usage.timeline, timeline) != usage.timeline {
        usage.samples.clear();
    }
    let unix_micros = UNIX_EPOCH.elapsed().unwrap_or_default().as_micros() as u64;
    if usage.samples.back().is_some_and(|last| last.unix_micros.abs_diff(unix_micros) < 1_000_000) {
        return Ok(());
    }
    let (cpu, memory) = (fs::read_to_string("/proc/stat")?, fs::read_to_string("/proc/meminfo")?);
    // The fourth and fifth are idle time, and those after the eighth are counted twice.
    let all: u64 = numbers(&cpu, "cpu ").take(8).sum();
    let busy = all - numbers(&cpu, "cpu ").skip(3).take(2).sum::<u64>();
    let before = std::mem::replace(&mut usage.ticks, (busy, all));
    let (bytes, disk) =
        (|label| numbers(&memory, label).next().unwrap_or(0) << 10, rustix::fs::statvfs("/")?);
    if usage.samples.len() == KEPT {
        usage.samples.pop_front();
    }
    usage.samples.push_back(Sample {
        unix_micros,
        cpu_percent: 100.0 * busy.saturating_sub(before.0) as f32
            / all.saturating_sub(before.1).max(1) as f32,
        memory_bytes: bytes("MemTotal:"),
        memory_used_bytes: bytes("MemTotal:").saturating_sub(bytes("MemAvailable:")),
        memory_cache_bytes: bytes("Cached:"),
        disk_bytes: disk.f_blocks * disk.f_frsize,
        disk_used_bytes: (disk.f_blocks - disk.f_bfree) * disk.f_frsize,
    });
    Ok(())
}

pub async fn report(machine: &Rc<Machine>, stream: &mut Stream) -> Result<(), Fault> {
    sample(machine).map_err(failed("reading the kernel's counters"))?;
    if !std::mem::replace(&mut machine.usage.borrow_mut().is_sampling, true) {
        let machine = machine.clone();
        tokio::task::spawn_local(async move {
            loop {
                tokio::time::sleep(INTERVAL).await;
                let _ = sample(&machine);
            }
        });
    }
    let samples = machine.usage.borrow().samples.clone();
    for sample in samples {
        reply(stream, Kind::Sample(sample)).await?;
    }
    Ok(())
}
