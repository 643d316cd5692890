//! A writable disk: an image plus a copy-on-write file of the pages written since.

use crate::{Image, Overlay, PAGE, Result, image::read_bytes};
use parking_lot::RwLock;
use std::path::{Path, PathBuf};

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

    pub fn read_at(&self, offset: u64, length: usize) -> Result<Vec<u8>> {
        let (written, base) = &*self.layers.read();
        read_bytes(offset, length, |first, buffer| written.read(base, first, buffer))
    }

    pub fn write_at(&self, offset: u64, data: &[u8]) -> Result<()> {
        if data.is_empty() {
            return Ok(());
        }
        let (written, base) = &mut *self.layers.write();
        let (first, skip) = (offset / PAGE as u64, offset as usize % PAGE);
        if skip == 0 && data.len().is_multiple_of(PAGE) {
            return Ok(written.write(first, data)?);
        }
        let mut pages = vec![0; (skip + data.len()).next_multiple_of(PAGE)];
        written.read(base, first, &mut pages)?;
        pages[skip..][..data.len()].copy_from_slice(data);
        Ok(written.write(first, &pages)?)
    }

    /// Freezes the present content as an image, copying nothing.
    pub fn seal(&self) -> Result<Image> {
        let fresh = empty_overlay(&self.work)?;
        let (written, base) = &mut *self.layers.write();
        *base = base.under(std::mem::replace(written, fresh));
        Ok(base.clone())
    }
}
