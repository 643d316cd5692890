//! One attached machine: its files, and the captures that are made of them.

use super::files::PagedFile;
use crate::{Contents, Disk, Image, Key, Overlay, Result, Snapshot, Store};
use bytes::Bytes;
use coppice_proto::store::{Pages, Startup};
use rangemap::RangeSet;
use std::{ops::Range, sync::Arc};

pub struct Volume {
    pub disk: Arc<Disk>,
    /// What each capture replaces.
    pub write_back: Option<Key>,
}

pub struct Machine {
    /// What the next capture is stored after.
    pub head: Arc<Snapshot>,
    /// What the next capture of RAM is a difference from. The head may have none.
    pub ram: Image,
    pub startup: Option<Startup>,
    pub disk: Arc<Disk>,
    pub volumes: Vec<Volume>,
    /// The RAM, the disk, then the volumes.
    pub files: Vec<Arc<PagedFile>>,
}

pub struct Capture {
    pub key: Key,
    pub ram: Option<Overlay>,
    pub state: Bytes,
    pub needs: Vec<String>,
    pub transient: bool,
}

/// The kernel reads this many pages to either side of a fault.
const READ_AROUND: u64 = 16;
const MAX_HINT_PAGES: u64 = 8192;

/// What a guest has just written in short runs is mostly its kernel's and processes' working state.
fn likely_to_be_used(written: &Overlay) -> Vec<Pages> {
    let short = written.pages.iter().map(|(run, _)| run).filter(|run| run.end - run.start <= 4 * READ_AROUND);
    let around: RangeSet<_> =
        short.map(|run| run.start.saturating_sub(READ_AROUND)..run.end + READ_AROUND).collect();
    let mut total = 0;
    let fits = |run: &Range<u64>| (total += run.end - run.start, total <= MAX_HINT_PAGES).1;
    around.into_iter().take_while(fits).map(|run| Pages { start: run.start, end: run.end }).collect()
}

impl Machine {
    pub fn disks(&self) -> impl Iterator<Item = &Arc<Disk>> {
        [&self.disk].into_iter().chain(self.volumes.iter().map(|volume| &volume.disk))
    }

    /// Seals every volume, and returns their images and the new versions of those that are written back.
    pub fn capture_volumes(
        &self,
        store: &Arc<Store>,
        write_back: bool,
    ) -> Result<(Vec<Image>, Vec<Arc<Snapshot>>)> {
        let images = self.volumes.iter().map(|volume| volume.disk.seal()).collect::<Result<Vec<_>>>()?;
        let version = |(volume, image): (&Volume, &Image)| {
            let key = volume.write_back.clone().filter(|_| write_back)?;
            Some(store.capture(key.clone(), Contents::of_disk(store, &key.scope, image.clone()), Vec::new()))
        };
        let versions = self.volumes.iter().zip(&images).filter_map(version).collect();
        Ok((images, versions))
    }

    /// Returns the volumes' new versions, then the snapshot, which is durable only once those are.
    pub fn capture(&mut self, store: &Arc<Store>, capture: Capture) -> Result<Vec<Arc<Snapshot>>> {
        let Capture { key, ram, state, needs, transient } = capture;
        let (disk, (volumes, mut made)) = (self.disk.seal()?, self.capture_volumes(store, !transient)?);
        let mut contents = Contents { volumes, state, needs, ..Contents::of_disk(store, &key.scope, disk) };
        if let Some(written) = ram {
            contents.startup = Some(Startup {
                written: likely_to_be_used(&written),
                ..self.startup.clone().unwrap_or_default()
            });
            self.ram = self.ram.under(written);
            contents.ram = self.ram.clone();
        }
        self.head = store.capture(key, contents, [&self.head].into_iter().chain(&made).cloned().collect());
        if transient {
            self.head.forget();
        }
        made.push(self.head.clone());
        Ok(made)
    }

    pub fn recorded(&self) -> Startup {
        let pages = |file: &PagedFile| {
            let runs = file.recording.lock().take().into_iter().flatten();
            runs.map(|run| Pages { start: run.start, end: run.end }).collect()
        };
        Startup { ram: pages(&self.files[0]), disk: pages(&self.files[1]), written: Vec::new() }
    }
}
