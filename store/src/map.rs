//! Page maps: a root that names segments, and segments that name runs of pages in chunks.
//!
//! Both are chunks themselves. A page that no extent covers is zeros, so a map has no length.

use crate::{
    Chunks, Error, Overlay, PAGE, Result,
    chunks::{Digest, Writer},
};
use bytes::{Buf, BufMut};
use std::{collections::BTreeMap, ops::Range};

const SEGMENT_PAGES: u64 = 1024;
const ROOT_RECORD: usize = 4 + 32;
const EXTENT_RECORD: usize = 2 + 2 + 2 + 32;
/// A chunk ends after a page whose own hash is a multiple of this, so equal files make equal chunks
/// wherever they lie.
const AVERAGE_CHUNK_PAGES: u64 = 16;
const MAX_CHUNK_PAGES: usize = 64;

#[derive(Clone, Default)]
pub struct PageMap {
    segments: BTreeMap<u64, Digest>,
}

/// `count` pages from `start` of the segment are those from `skip` of the chunk.
#[derive(Clone, Copy)]
struct Extent {
    start: usize,
    count: usize,
    skip: usize,
    chunk: Digest,
}

impl Extent {
    fn decode(record: &[u8; EXTENT_RECORD]) -> Extent {
        let mut record = &record[..];
        let [start, count, skip] = [(); 3].map(|()| usize::from(record.get_u16_le()));
        Extent { start, count, skip, chunk: digest(record) }
    }

    fn encode(&self, out: &mut Vec<u8>) {
        [self.start, self.count, self.skip].into_iter().for_each(|field| out.put_u16_le(field as u16));
        out.put_slice(&self.chunk);
    }
}

pub fn digest(mut bytes: &[u8]) -> Digest {
    let mut digest = Digest::default();
    bytes.copy_to_slice(&mut digest);
    digest
}

/// Splits `pages` at segment boundaries, into each segment's number and the pages within it.
fn by_segment(pages: Range<u64>) -> impl Iterator<Item = (u64, Range<usize>)> {
    (pages.start / SEGMENT_PAGES..pages.end.div_ceil(SEGMENT_PAGES)).map(move |number| {
        let first = number * SEGMENT_PAGES;
        (number, pages.start.saturating_sub(first) as usize..(pages.end - first).min(SEGMENT_PAGES) as usize)
    })
}

impl PageMap {
    pub fn load(chunks: &Chunks, scope: &str, root: &Digest) -> Result<PageMap> {
        let root = chunks.get(scope, root)?;
        let records = root.as_chunks::<ROOT_RECORD>().0.iter();
        Ok(PageMap {
            segments: records
                .map(|record| ((&record[..]).get_u32_le().into(), digest(&record[4..])))
                .collect(),
        })
    }

    pub fn save(&self, writer: &mut Writer<'_>) -> Result<Digest> {
        let mut root = Vec::with_capacity(self.segments.len() * ROOT_RECORD);
        for (number, segment) in &self.segments {
            root.put_u32_le(*number as u32);
            root.put_slice(segment);
        }
        writer.put(&root)
    }

    /// Fills `buffer` with whole pages, from page `first` on.
    pub fn read(&self, chunks: &Chunks, scope: &str, first: u64, mut buffer: &mut [u8]) -> Result<()> {
        buffer.fill(0);
        for (number, wanted) in by_segment(first..first + (buffer.len() / PAGE) as u64) {
            let out;
            (out, buffer) = buffer.split_at_mut(wanted.len() * PAGE);
            let Some(segment) = self.segments.get(&number) else { continue };
            let segment = chunks.get(scope, segment)?;
            let records = segment.as_chunks().0;
            let before = records.partition_point(|record| {
                let extent = Extent::decode(record);
                extent.start + extent.count <= wanted.start
            });
            for extent in
                records[before..].iter().map(Extent::decode).take_while(|extent| extent.start < wanted.end)
            {
                let (from, to) =
                    (extent.start.max(wanted.start), (extent.start + extent.count).min(wanted.end));
                let chunk = chunks.get(scope, &extent.chunk)?;
                let source = chunk
                    .get((extent.skip + from - extent.start) * PAGE..(extent.skip + to - extent.start) * PAGE)
                    .ok_or_else(|| {
                        Error::Damaged(format!(
                            "chunk {} is shorter than its map says",
                            hex::encode(extent.chunk)
                        ))
                    })?;
                out[(from - wanted.start) * PAGE..][..source.len()].copy_from_slice(source);
            }
        }
        Ok(())
    }

    /// This map with the overlay's pages on top. Only the segments that they touch are rewritten.
    pub fn with(&self, overlay: &Overlay, writer: &mut Writer<'_>) -> Result<PageMap> {
        let mut map = self.clone();
        let mut runs = overlay.runs().flat_map(by_segment).peekable();
        let mut buffer = Vec::new();
        while let Some(&(number, _)) = runs.peek() {
            let mut segment = match self.segments.get(&number) {
                Some(digest) => Segment::decode(&writer.chunks.get(writer.scope, digest)?),
                None => Segment::decode(&[]),
            };
            while let Some((_, run)) = runs.next_if(|(next, _)| *next == number) {
                buffer.resize(run.len() * PAGE, 0);
                overlay.read_own(number * SEGMENT_PAGES + run.start as u64, &mut buffer)?;
                segment.write(run.start, &buffer, writer)?;
            }
            match segment.encode() {
                encoded if encoded.is_empty() => map.segments.remove(&number),
                encoded => map.segments.insert(number, writer.put(&encoded)?),
            };
        }
        Ok(map)
    }
}

/// A segment being changed: for each page, its chunk and its place there.
struct Segment(Vec<Option<(Digest, usize)>>);

impl Segment {
    fn decode(bytes: &[u8]) -> Segment {
        let mut segment = Segment(vec![None; SEGMENT_PAGES as usize]);
        bytes.as_chunks().0.iter().for_each(|record| segment.set(Extent::decode(record)));
        segment
    }

    fn set(&mut self, extent: Extent) {
        for (index, slot) in self.0.iter_mut().skip(extent.start).take(extent.count).enumerate() {
            *slot = Some((extent.chunk, extent.skip + index));
        }
    }

    fn write(&mut self, mut start: usize, data: &[u8], writer: &mut Writer<'_>) -> Result<()> {
        let mut pages = data.as_chunks::<PAGE>().0;
        while !pages.is_empty() {
            let count = chunk_length(pages);
            if count == 0 {
                self.0[start] = None;
            } else {
                self.set(Extent { start, count, skip: 0, chunk: writer.put(pages[..count].as_flattened())? });
            }
            pages = &pages[count.max(1)..];
            start += count.max(1);
        }
        Ok(())
    }

    fn encode(&self) -> Vec<u8> {
        let (mut out, mut start) = (Vec::new(), 0);
        for run in self.0.chunk_by(|page, next| page.map(|(chunk, skip)| (chunk, skip + 1)) == *next) {
            if let Some((chunk, skip)) = run[0] {
                Extent { start, count: run.len(), skip, chunk }.encode(&mut out);
            }
            start += run.len();
        }
        out
    }
}

/// How many of `pages` make the next chunk. Zero pages are in none.
fn chunk_length(pages: &[[u8; PAGE]]) -> usize {
    for (index, page) in pages.iter().take(MAX_CHUNK_PAGES).enumerate() {
        if *page == [0; PAGE] {
            return index;
        }
        if xxhash_rust::xxh3::xxh3_64(page).is_multiple_of(AVERAGE_CHUNK_PAGES) {
            return index + 1;
        }
    }
    pages.len().min(MAX_CHUNK_PAGES)
}
