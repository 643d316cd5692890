//! A writable disk: an image plus a copy-on-write file of the pages written since.
//!
//! No lock is held while the image is read, since that can wait on the store.

use crate::{
    Image, Overlay, PAGE, Result,
    image::{cut_to, pages_of},
};
use bytes::Bytes;
use parking_lot::RwLock;
use std::{
    ops::Range,
    path::{Path, PathBuf},
};

pub struct Disk {
    work: PathBuf,
    layers: RwLock<(Overlay, Image)>,
}

/// The file has no name, so it goes when its last reader does, or with the pager.
fn empty_overlay(work: &Path) -> Result<Overlay> {
    Ok(Overlay::new(tempfile::tempfile_in(work)?, []))
}

impl Disk {
    pub fn new(base: Image, work: &Path) -> Result<Disk> {
        Ok(Disk { work: work.into(), layers: RwLock::new((empty_overlay(work)?, base)) })
    }

    pub async fn read_at(&self, offset: u64, length: usize) -> Result<Bytes> {
        let pages = pages_of(offset, length);
        let (first, mut buffer) = (pages.start, vec![0; (pages.end - pages.start) as usize * PAGE]);
        let (rest, base) = {
            let (written, base) = &*self.layers.read();
            (written.read(&[pages], first, &mut buffer)?, base.clone())
        };
        base.read(rest, first, &mut buffer).await?;
        Ok(cut_to(buffer, offset, length))
    }

    pub async fn write_at(&self, offset: u64, data: &[u8]) -> Result<()> {
        let (head, rest) = data.split_at(data.len().min((offset.wrapping_neg() % PAGE as u64) as usize));
        let (whole, tail) = rest.split_at(rest.len() - rest.len() % PAGE);
        self.write_in_page(offset, head).await?;
        if !whole.is_empty() {
            self.layers.write().0.write(offset.div_ceil(PAGE as u64), whole)?;
        }
        self.write_in_page(offset + (data.len() - tail.len()) as u64, tail).await
    }

    /// The bytes read as zeros afterwards, and whole pages of them are not stored.
    pub async fn discard(&self, offset: u64, length: u64) -> Result<()> {
        let (page, end) = (PAGE as u64, offset + length);
        let whole = offset.next_multiple_of(page).min(end)
            ..(end - end % page).max(offset.next_multiple_of(page).min(end));
        self.write_in_page(offset, &[0; PAGE][..(whole.start - offset) as usize]).await?;
        if !whole.is_empty() {
            self.layers.write().0.discard(whole.start / page..whole.end / page);
        }
        self.write_in_page(whole.end, &[0; PAGE][..(end - whole.end) as usize]).await
    }

    async fn write_in_page(&self, offset: u64, data: &[u8]) -> Result<()> {
        if data.is_empty() {
            return Ok(());
        }
        let pages = pages_of(offset, data.len());
        let mut below: Option<(Image, Vec<u8>)> = None;
        loop {
            let base = {
                let (written, base) = &mut *self.layers.write();
                let mut page = vec![0; PAGE];
                let is_written =
                    written.read(std::slice::from_ref(&pages), pages.start, &mut page)?.is_empty();
                // A seal may have come between, and what was read is then out of date.
                let below = below.take().filter(|(image, _)| image.is(base)).map(|(_, page)| page);
                if let Some(mut page) = if is_written { Some(page) } else { below } {
                    page[offset as usize % PAGE..][..data.len()].copy_from_slice(data);
                    return Ok(written.write(pages.start, &page)?);
                }
                base.clone()
            };
            below = Some((base.clone(), base.read_pages(pages.clone()).await?));
        }
    }

    /// Those of the pages that would be read from the image, and that image.
    pub(crate) fn unwritten(&self, pages: &Range<u64>) -> (Vec<Range<u64>>, Image) {
        let (written, base) = &*self.layers.read();
        (written.pages.gaps(pages).collect(), base.clone())
    }

    /// The bytes written since the last seal.
    pub(crate) fn written_bytes(&self) -> u64 {
        self.layers.read().0.bytes()
    }

    /// The bytes of it that only the work folder has, sealed or not.
    pub(crate) fn unsaved_bytes(&self) -> u64 {
        let (written, base) = &*self.layers.read();
        written.bytes() + base.unsaved_bytes()
    }

    /// How much more of the work folder it would take after this write.
    pub(crate) fn growth(&self, offset: u64, length: usize) -> u64 {
        self.layers.read().0.lacks(&pages_of(offset, length)) * PAGE as u64
    }

    pub(crate) fn backlog(&self) -> usize {
        self.layers.read().1.backlog()
    }

    /// Freezes the present content as an image, copying nothing.
    pub fn seal(&self) -> Result<Image> {
        let fresh = empty_overlay(&self.work)?;
        let (written, base) = &mut *self.layers.write();
        *base = base.under(std::mem::replace(written, fresh));
        Ok(base.clone())
    }
}
