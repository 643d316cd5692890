//! Layers: stored chunks, then a table of them, then a footer.

use super::{Digest, check_magic};
use crate::{Error, Result};
use bytes::{Buf, BufMut, Bytes};
use std::ops::Range;

const MAGIC: &[u8; 8] = b"CPLAYR02";
pub const ENTRY: usize = 32 + 4 + 1;
const FOOTER: usize = 16 + 1 + 4 + MAGIC.len();

/// The start of the hash of the table and footer, which hold the hash of every chunk.
pub type LayerName = [u8; 16];

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Layer {
    pub name: LayerName,
    /// Otherwise it is in the scope of whatever names it.
    pub public: bool,
    pub encrypted: bool,
}

/// Where a chunk's stored bytes were written.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Place {
    pub layer: Layer,
    pub offset: u32,
    pub length: u32,
}

impl Place {
    pub fn bytes(&self) -> Range<u64> {
        self.offset.into()..u64::from(self.offset) + u64::from(self.length)
    }
}

#[derive(Clone, Copy)]
pub struct Entry {
    pub digest: Digest,
    pub offset: u32,
    pub length: u32,
    /// A node of a page map. Its meaning depends on its layer, so it is never deduplicated.
    pub is_node: bool,
}

impl Entry {
    pub fn of<'a>(&self, layer: &'a [u8]) -> Option<&'a [u8]> {
        layer.get(self.offset as usize..)?.get(..self.length as usize)
    }
}

pub struct Table {
    pub encrypted: bool,
    pub entries: Vec<Entry>,
}

#[derive(Default)]
pub struct Builder {
    bytes: Vec<u8>,
    entries: Vec<Entry>,
}

impl Builder {
    /// Returns the chunk's offset.
    pub fn add(&mut self, digest: Digest, stored: &[u8], is_node: bool) -> u32 {
        let offset = self.bytes.len() as u32;
        self.entries.push(Entry { digest, offset, length: stored.len() as u32, is_node });
        self.bytes.extend(stored);
        offset
    }

    pub fn size(&self) -> usize {
        self.bytes.len()
    }

    pub fn finish(mut self, encrypted: bool) -> (LayerName, Bytes, Table) {
        let chunks = self.bytes.len();
        for entry in &self.entries {
            self.bytes.put_slice(&entry.digest);
            self.bytes.put_u32_le(entry.length);
            self.bytes.put_u8(entry.is_node.into());
        }
        // With this salt no name is ever used twice, so an upload cannot race with a deletion.
        self.bytes.put_slice(&crate::random::<16>());
        self.bytes.put_u8(encrypted.into());
        self.bytes.put_u32_le(self.entries.len() as u32);
        self.bytes.put_slice(MAGIC);
        (name_of(&self.bytes[chunks..]), self.bytes.into(), Table { encrypted, entries: self.entries })
    }
}

fn name_of(table_and_footer: &[u8]) -> LayerName {
    let mut name = LayerName::default();
    blake3::Hasher::new().update(table_and_footer).finalize_xof().fill(&mut name);
    name
}

/// How many of a layer's last bytes [`read_table`] needs, given some of them.
pub fn table_length(tail: &[u8], object: &str) -> Result<usize> {
    let footer = tail.last_chunk::<FOOTER>().unwrap_or(&[0; FOOTER]);
    check_magic(&footer[FOOTER - MAGIC.len()..], MAGIC, object)?;
    Ok((&footer[17..]).get_u32_le() as usize * ENTRY + FOOTER)
}

/// `tail` is the end of a layer of `size` bytes.
pub fn read_table(tail: &[u8], size: u64, name: &LayerName, object: &str) -> Result<Table> {
    let damaged = || Error::damaged(object, "does not match its hash");
    let start = tail.len().checked_sub(table_length(tail, object)?).ok_or_else(damaged)?;
    let (records, footer) = tail[start..].split_at(tail.len() - start - FOOTER);
    if name_of(&tail[start..]) != *name {
        return Err(damaged());
    }
    let (mut entries, mut offset) = (Vec::new(), 0u32);
    for record in records.as_chunks::<ENTRY>().0 {
        let (mut record, mut digest) = (&record[..], Digest::default());
        record.copy_to_slice(&mut digest);
        let length = record.get_u32_le();
        entries.push(Entry { digest, offset, length, is_node: record.get_u8() == 1 });
        offset = offset.checked_add(length).ok_or_else(damaged)?;
    }
    if u64::from(offset) + (tail.len() - start) as u64 != size {
        return Err(damaged());
    }
    Ok(Table { encrypted: footer[16] == 1, entries })
}
