//! The nodes of a page map. A root names groups, a group names segments, and a segment names runs of
//! pages in chunks. Each is a list of records of one size, sorted by number.

use super::{
    Digest,
    layer::{Layer, LayerName, Place},
};
use bytes::{Buf, BufMut};

pub const SEGMENT_PAGES: u64 = 256;
pub const GROUP_SEGMENTS: u64 = 256;
/// No chunk is larger, and no node either.
pub const MAX_CHUNK_PAGES: usize = 64;
/// A layer is named by its content, so a node cannot spell the name of the layer that it is in.
pub const OWN_LAYER: LayerName = [0; 16];

const CHUNK: usize = 1 + 16 + 4 + 4 + 32;
const BRANCH: usize = 4 + CHUNK;
const EXTENT: usize = 3 * 2 + CHUNK;
const PUBLIC: u8 = 1;
const ENCRYPTED: u8 = 2;

/// A chunk's name, and where it was first stored.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Chunk {
    pub digest: Digest,
    pub place: Place,
}

impl Chunk {
    fn decode(mut record: &[u8], own: &LayerName) -> Chunk {
        let (flags, mut name, mut digest) = (record.get_u8(), LayerName::default(), Digest::default());
        record.copy_to_slice(&mut name);
        let (offset, length) = (record.get_u32_le(), record.get_u32_le());
        record.copy_to_slice(&mut digest);
        let name = if name == OWN_LAYER { *own } else { name };
        let layer = Layer { name, public: flags & PUBLIC != 0, encrypted: flags & ENCRYPTED != 0 };
        Chunk { digest, place: Place { layer, offset, length } }
    }

    fn encode(&self, out: &mut Vec<u8>) {
        let Place { layer, offset, length } = self.place;
        out.put_u8(u8::from(layer.public) * PUBLIC + u8::from(layer.encrypted) * ENCRYPTED);
        out.put_slice(&layer.name);
        out.put_u32_le(offset);
        out.put_u32_le(length);
        out.put_slice(&self.digest);
    }
}

/// `count` pages from `start` of the segment are those from `skip` of the chunk.
#[derive(Clone, Copy)]
pub struct Extent {
    pub start: usize,
    pub count: usize,
    pub skip: usize,
    pub chunk: Chunk,
}

/// A node's bytes, and the layer that its parent says it is in.
#[derive(Clone, Default)]
pub struct Node {
    pub bytes: bytes::Bytes,
    pub layer: LayerName,
}

impl Node {
    /// Of a root or a group.
    pub fn branches(&self) -> impl Iterator<Item = (u64, Chunk)> + Send {
        self.bytes.as_chunks().0.iter().map(|record| self.decode_branch(record))
    }

    pub fn branch(&self, number: u64) -> Option<Chunk> {
        let records = self.bytes.as_chunks::<BRANCH>().0;
        let index = records.binary_search_by_key(&number, |record| (&record[..]).get_u32_le().into()).ok()?;
        Some(self.decode_branch(&records[index]).1)
    }

    fn decode_branch(&self, record: &[u8; BRANCH]) -> (u64, Chunk) {
        ((&record[..]).get_u32_le().into(), Chunk::decode(&record[4..], &self.layer))
    }

    /// Those of a segment that end after its page `from`.
    pub fn extents(&self, from: usize) -> impl Iterator<Item = Extent> + Send {
        let decode = |record: &[u8; EXTENT]| {
            let mut record = &record[..];
            let [start, count, skip] = [(); 3].map(|()| usize::from(record.get_u16_le()));
            Extent { start, count, skip, chunk: Chunk::decode(record, &self.layer) }
        };
        let records = self.bytes.as_chunks().0;
        let before = records.partition_point(|record| {
            let extent = decode(record);
            extent.start + extent.count <= from
        });
        records[before..].iter().map(decode)
    }
}

pub fn encode_branches(branches: impl IntoIterator<Item = (u64, Chunk)>) -> Vec<u8> {
    let mut out = Vec::new();
    for (number, chunk) in branches {
        out.put_u32_le(number as u32);
        chunk.encode(&mut out);
    }
    out
}

pub fn encode_extents(extents: impl IntoIterator<Item = Extent>) -> Vec<u8> {
    let mut out = Vec::new();
    for Extent { start, count, skip, chunk } in extents {
        [start, count, skip].into_iter().for_each(|field| out.put_u16_le(field as u16));
        chunk.encode(&mut out);
    }
    out
}
