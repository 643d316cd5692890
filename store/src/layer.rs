//! The layer format: compressed chunks, then a table of them, then a footer.

use crate::{Error, Result, chunks::Digest, directory::Directory};
use bytes::{Buf, BufMut};

const MAGIC: &[u8; 8] = b"CPLAYR01";
const ENTRY: usize = 32 + 4 + 4;
const FOOTER: usize = 4 + MAGIC.len();

/// Where a chunk is in its layer.
#[derive(Clone, Copy)]
pub struct Entry {
    pub digest: Digest,
    pub offset: u64,
    pub stored_length: u32,
    pub length: u32,
}

#[derive(Default)]
pub struct Builder {
    bytes: Vec<u8>,
    entries: Vec<Entry>,
}

impl Builder {
    pub fn add(&mut self, digest: Digest, length: usize, compressed: &[u8]) {
        let (offset, stored_length) = (self.bytes.len() as u64, compressed.len() as u32);
        self.entries.push(Entry { digest, offset, stored_length, length: length as u32 });
        self.bytes.extend(compressed);
    }

    pub fn size(&self) -> usize {
        self.bytes.len()
    }

    pub fn finish(mut self) -> (Vec<u8>, Vec<Entry>) {
        for entry in &self.entries {
            self.bytes.put_slice(&entry.digest);
            self.bytes.put_u32_le(entry.stored_length);
            self.bytes.put_u32_le(entry.length);
        }
        self.bytes.put_u32_le(self.entries.len() as u32);
        self.bytes.put_slice(MAGIC);
        (self.bytes, self.entries)
    }
}

pub fn read_table(objects: &Directory, name: &str, size: u64) -> Result<Vec<Entry>> {
    let damaged = || Error::Damaged(format!("layer {name} has no readable table"));
    let tail = |length: usize| {
        objects
            .get_range(name, size.checked_sub(length as u64).ok_or_else(damaged)?, length)?
            .ok_or_else(damaged)
    };
    let footer = tail(FOOTER)?;
    if !footer.ends_with(MAGIC) {
        return Err(damaged());
    }
    let table = tail((&footer[..]).get_u32_le() as usize * ENTRY + FOOTER)?;
    let (mut entries, mut offset) = (Vec::new(), 0);
    for record in table.as_chunks::<ENTRY>().0 {
        let (mut record, mut digest) = (&record[..], Digest::default());
        record.copy_to_slice(&mut digest);
        let (stored_length, length) = (record.get_u32_le(), record.get_u32_le());
        entries.push(Entry { digest, offset, stored_length, length });
        offset += u64::from(stored_length);
    }
    if offset + table.len() as u64 == size { Ok(entries) } else { Err(damaged()) }
}
