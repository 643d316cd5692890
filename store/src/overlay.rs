//! Some pages of an image, each at its own offset in a sparse file.

use crate::PAGE;
use rangemap::RangeMap;
use rustix::{
    fs::{FallocateFlags, SeekFrom},
    io::Errno,
};
use std::{fs::File, io, ops::Range, os::unix::fs::FileExt};

pub struct Overlay {
    file: File,
    /// True where the file has the page, and false where it is zeros.
    pub(crate) pages: RangeMap<u64, bool>,
    /// How many pages the file has.
    count: u64,
}

impl Overlay {
    pub fn new(file: File, pages: impl IntoIterator<Item = Range<u64>>) -> Overlay {
        let pages: RangeMap<_, _> =
            pages.into_iter().filter(|run| !run.is_empty()).map(|run| (run, true)).collect();
        Overlay { file, count: pages.iter().map(|(run, _)| run.end - run.start).sum(), pages }
    }

    pub(crate) fn bytes(&self) -> u64 {
        self.count * PAGE as u64
    }

    /// How many of these pages the file does not have.
    pub(crate) fn lacks(&self, pages: &Range<u64>) -> u64 {
        let runs = self.pages.overlapping(pages).filter(|(_, has_data)| **has_data);
        let had: u64 = runs.map(|(run, _)| run.end.min(pages.end) - run.start.max(pages.start)).sum();
        pages.end - pages.start - had
    }

    /// Copies its pages among `wanted` into a buffer of zeros that starts at page `first`, and returns the rest.
    pub(crate) fn read(
        &self,
        wanted: &[Range<u64>],
        first: u64,
        buffer: &mut [u8],
    ) -> io::Result<Vec<Range<u64>>> {
        for wanted in wanted {
            for (run, _) in self.pages.overlapping(wanted).filter(|(_, has_data)| **has_data) {
                let run = run.start.max(wanted.start)..run.end.min(wanted.end);
                self.file.read_exact_at(part(buffer, first, &run), run.start * PAGE as u64)?;
            }
        }
        Ok(wanted.iter().flat_map(|wanted| self.pages.gaps(wanted)).collect())
    }

    pub(crate) fn write(&mut self, first: u64, pages: &[u8]) -> io::Result<()> {
        self.file.write_all_at(pages, first * PAGE as u64)?;
        let pages = first..first + (pages.len() / PAGE) as u64;
        self.count += self.lacks(&pages);
        self.pages.insert(pages, true);
        Ok(())
    }

    pub(crate) fn discard(&mut self, pages: Range<u64>) {
        let (offset, length) = (pages.start * PAGE as u64, (pages.end - pages.start) * PAGE as u64);
        // This only frees space.
        let _ = rustix::fs::fallocate(
            &self.file,
            FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE,
            offset,
            length,
        );
        self.count -= pages.end - pages.start - self.lacks(&pages);
        self.pages.insert(pages, false);
    }
}

/// The bytes of these pages, in a buffer that starts at page `first`.
pub(crate) fn part<'a>(buffer: &'a mut [u8], first: u64, pages: &Range<u64>) -> &'a mut [u8] {
    &mut buffer[(pages.start - first) as usize * PAGE..(pages.end - first) as usize * PAGE]
}

/// Those of a sparse file's first `pages` that are not holes.
pub fn data_pages(file: &File, pages: u64) -> io::Result<Vec<Range<u64>>> {
    let (mut runs, mut end, page) = (Vec::new(), 0, PAGE as u64);
    while end < pages {
        let start = match rustix::fs::seek(file, SeekFrom::Data(end * page)) {
            Err(Errno::NXIO) => break,
            start => start?,
        };
        end = rustix::fs::seek(file, SeekFrom::Hole(start))?.div_ceil(page).min(pages);
        runs.push(start / page..end);
    }
    Ok(runs)
}
