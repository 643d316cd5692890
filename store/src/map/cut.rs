//! Where a run of pages is cut into chunks. It depends on the pages alone, so equal data makes equal
//! chunks wherever it lies.

use crate::{PAGE, format::node::MAX_CHUNK_PAGES};

const AVERAGE_CHUNK_PAGES: u64 = 16;
/// A page that ends in this many zeros is taken for the last of a file.
const PADDING: usize = 8;

#[derive(Clone, Copy, PartialEq)]
pub enum Kind {
    Ram,
    /// Also cut after the end of a file, so that a file's chunks do not depend on its neighbours.
    Disk,
}

/// How many of `pages` make the next chunk. Zero pages are in none.
pub fn chunk_length(pages: &[[u8; PAGE]], kind: Kind) -> usize {
    for (index, page) in pages.iter().take(MAX_CHUNK_PAGES).enumerate() {
        if *page == [0; PAGE] {
            return index;
        }
        if (kind == Kind::Disk && page.ends_with(&[0; PADDING]))
            || xxhash_rust::xxh3::xxh3_64(page).is_multiple_of(AVERAGE_CHUNK_PAGES)
        {
            return index + 1;
        }
    }
    pages.len().min(MAX_CHUNK_PAGES)
}
