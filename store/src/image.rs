//! An immutable RAM or disk image, which is readable before it has been stored.

use crate::{Chunks, PAGE, Result, chunks::Writer, map::PageMap};
use parking_lot::RwLock;
use rangemap::RangeSet;
use std::{fs::File, io, ops::Range, os::unix::fs::FileExt, sync::Arc};

/// Some pages of an image, each at its own offset in a sparse file.
pub struct Overlay {
    file: File,
    pages: RangeSet<u64>,
}

impl Overlay {
    pub fn new(file: File, pages: impl IntoIterator<Item = Range<u64>>) -> Overlay {
        Overlay { file, pages: pages.into_iter().filter(|run| !run.is_empty()).collect() }
    }

    pub(crate) fn runs(&self) -> impl Iterator<Item = Range<u64>> {
        self.pages.iter().cloned()
    }

    pub(crate) fn read_own(&self, first: u64, buffer: &mut [u8]) -> io::Result<()> {
        self.file.read_exact_at(buffer, first * PAGE as u64)
    }

    /// Reads its own pages, and the others from `below`.
    pub(crate) fn read(&self, below: &Image, first: u64, buffer: &mut [u8]) -> Result<()> {
        let wanted = first..first + (buffer.len() / PAGE) as u64;
        let bytes = |run: &Range<u64>| (run.start - first) as usize * PAGE..(run.end - first) as usize * PAGE;
        for run in
            self.pages.overlapping(&wanted).map(|run| run.start.max(wanted.start)..run.end.min(wanted.end))
        {
            self.read_own(run.start, &mut buffer[bytes(&run)])?;
        }
        self.pages.gaps(&wanted).try_for_each(|gap| below.read(gap.start, &mut buffer[bytes(&gap)]))
    }

    pub(crate) fn write(&mut self, first: u64, pages: &[u8]) -> io::Result<()> {
        self.file.write_all_at(pages, first * PAGE as u64)?;
        self.pages.insert(first..first + (pages.len() / PAGE) as u64);
        Ok(())
    }
}

#[derive(Clone)]
enum Form {
    Stored { chunks: Arc<Chunks>, scope: Arc<str>, map: Arc<PageMap> },
    Captured { overlay: Arc<Overlay>, below: Image },
}

/// Once a captured image is stored, all its handles read from the store and its file is freed.
#[derive(Clone)]
pub struct Image(Arc<RwLock<Form>>);

impl Image {
    pub(crate) fn stored(chunks: &Arc<Chunks>, scope: &str, map: PageMap) -> Image {
        Image(Arc::new(RwLock::new(Form::Stored {
            chunks: chunks.clone(),
            scope: scope.into(),
            map: map.into(),
        })))
    }

    pub fn under(&self, overlay: Overlay) -> Image {
        Image(Arc::new(RwLock::new(Form::Captured { overlay: overlay.into(), below: self.clone() })))
    }

    /// Fills `buffer` with whole pages, from page `first` on.
    pub(crate) fn read(&self, first: u64, buffer: &mut [u8]) -> Result<()> {
        match self.form() {
            Form::Stored { chunks, scope, map } => map.read(&chunks, &scope, first, buffer),
            Form::Captured { overlay, below } => overlay.read(&below, first, buffer),
        }
    }

    pub fn read_at(&self, offset: u64, length: usize) -> Result<Vec<u8>> {
        read_bytes(offset, length, |first, buffer| self.read(first, buffer))
    }

    /// Writes the pages that the store lacks. What lies below must be stored already.
    pub(crate) fn write_map(&self, writer: &mut Writer<'_>) -> Result<PageMap> {
        match self.form() {
            Form::Stored { map, .. } => Ok(PageMap::clone(&map)),
            Form::Captured { overlay, below } => below.write_map(writer)?.with(&overlay, writer),
        }
    }

    pub(crate) fn replace(&self, same_content: Image) {
        *self.0.write() = same_content.form();
    }

    fn form(&self) -> Form {
        self.0.read().clone()
    }
}

/// Reads any range of bytes through a reader of whole pages.
pub(crate) fn read_bytes(
    offset: u64,
    length: usize,
    read: impl FnOnce(u64, &mut [u8]) -> Result<()>,
) -> Result<Vec<u8>> {
    if length == 0 {
        return Ok(Vec::new());
    }
    let skip = offset as usize % PAGE;
    let mut bytes = vec![0; (skip + length).next_multiple_of(PAGE)];
    read(offset / PAGE as u64, &mut bytes)?;
    bytes.truncate(skip + length);
    bytes.drain(..skip);
    Ok(bytes)
}
