//! Finds the pages that a QEMU guest has written: the anonymous pages of its private RAM mapping.

use crate::vmm::PAGE;
use std::{
    collections::HashMap,
    fs::{self, File},
    io,
    ops::Range,
    os::unix::fs::{FileExt, MetadataExt},
    path::Path,
};

// Bits of a /proc/PID/pagemap entry.
const PRESENT: u64 = 1 << 63;
const SWAPPED: u64 = 1 << 62;
const OF_A_FILE: u64 = 1 << 61;
const ENTRIES_AT_ONCE: u64 = 1 << 14;
const PAGES_AT_ONCE: u64 = 256;

/// The hash that each page had when it was last captured. Anonymous pages pile up from the restore on,
/// and this tells which have changed since.
#[derive(Default)]
pub struct Seen(HashMap<u64, u128>);

impl Seen {
    /// Copies the changed pages of a stopped guest to their offsets in `out`.
    pub fn copy_changed(&mut self, pid: u32, ram: &Path, out: &File) -> io::Result<Vec<Range<u64>>> {
        let ram = ram.metadata()?;
        let base = mapping_of(pid, &ram)?;
        let memory = File::open(format!("/proc/{pid}/mem"))?;
        let (mut changed, mut buffer) = (Vec::new(), Vec::new());
        for run in anonymous(pid, base / PAGE, ram.len() / PAGE)? {
            buffer.resize(((run.end - run.start) * PAGE) as usize, 0);
            memory.read_exact_at(&mut buffer, base + run.start * PAGE)?;
            let first_new = changed.len();
            for (page, content) in run.clone().zip(buffer.chunks(PAGE as usize)) {
                let hash = xxhash_rust::xxh3::xxh3_128(content);
                if self.0.insert(page, hash) != Some(hash) {
                    extend(&mut changed, page, |last| last.start >= run.start);
                }
            }
            for pages in &changed[first_new..] {
                let bytes =
                    ((pages.start - run.start) * PAGE) as usize..((pages.end - run.start) * PAGE) as usize;
                out.write_all_at(&buffer[bytes], pages.start * PAGE)?;
            }
        }
        Ok(changed)
    }
}

fn extend(runs: &mut Vec<Range<u64>>, page: u64, may_grow: impl Fn(&Range<u64>) -> bool) {
    match runs.last_mut() {
        Some(last) if last.end == page && may_grow(last) => last.end += 1,
        _ => runs.push(page..page + 1),
    }
}

/// The address at which the process has mapped the start of `file`.
fn mapping_of(pid: u32, file: &fs::Metadata) -> io::Result<u64> {
    let device = format!("{:02x}:{:02x}", rustix::fs::major(file.dev()), rustix::fs::minor(file.dev()));
    let wanted = ["00000000", &device, &file.ino().to_string()];
    let maps = fs::read(format!("/proc/{pid}/maps"))?;
    let maps = String::from_utf8_lossy(&maps);
    let line = maps.lines().find(|line| line.split(' ').skip(2).take(3).eq(wanted));
    line.and_then(|line| u64::from_str_radix(line.split_once('-')?.0, 16).ok())
        .ok_or_else(|| io::Error::other("QEMU has no RAM mapped"))
}

fn anonymous(pid: u32, first: u64, pages: u64) -> io::Result<Vec<Range<u64>>> {
    let pagemap = File::open(format!("/proc/{pid}/pagemap"))?;
    let (mut runs, mut entries) = (Vec::new(), Vec::new());
    for start in (0..pages).step_by(ENTRIES_AT_ONCE as usize) {
        entries.resize((pages - start).min(ENTRIES_AT_ONCE) as usize * 8, 0);
        pagemap.read_exact_at(&mut entries, (first + start) * 8)?;
        for (page, entry) in (start..).zip(entries.as_chunks().0) {
            let entry = u64::from_ne_bytes(*entry);
            if entry & (PRESENT | SWAPPED) != 0 && entry & OF_A_FILE == 0 {
                extend(&mut runs, page, |last| last.end - last.start < PAGES_AT_ONCE);
            }
        }
    }
    Ok(runs)
}
