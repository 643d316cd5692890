//! An immutable RAM or disk image, which is readable before it has been stored.

use crate::{
    Overlay, PAGE, Result, Store,
    cache::Pending,
    format::node::Chunk,
    map::{self, Draft, Kind, PageMap},
    overlay::part,
    writer::Writer,
};
use bytes::Bytes;
use coppice_proto::Id;
use futures_util::future::try_join_all;
use parking_lot::{Mutex, RwLock};
use rangemap::RangeMap;
use std::{ops::Range, sync::Arc};

struct Capture {
    overlay: Overlay,
    below: Image,
    pending: Mutex<Option<Pending>>,
}

#[derive(Clone)]
enum Form {
    Stored(Arc<PageMap>),
    Captured(Arc<Capture>),
}

/// Once a captured image is stored, all its handles read from the store and its file is freed.
#[derive(Clone)]
pub struct Image(Arc<RwLock<Form>>);

impl Image {
    pub(crate) fn stored(store: &Arc<Store>, scope: &Id, root: Bytes) -> Image {
        Image(Arc::new(Form::Stored(PageMap::new(store, scope, root)).into()))
    }

    pub fn zeros(store: &Arc<Store>, scope: &Id) -> Image {
        Image::stored(store, scope, Bytes::new())
    }

    pub fn under(&self, overlay: Overlay) -> Image {
        let bytes = overlay.bytes();
        self.under_counted(overlay, bytes)
    }

    /// `bytes` count against the cache until the result is stored.
    pub(crate) fn under_counted(&self, overlay: Overlay, bytes: u64) -> Image {
        if overlay.pages.is_empty() {
            return self.clone();
        }
        let pending = Some(self.layers().1.store.cache.hold(bytes)).into();
        Image(Arc::new(Form::Captured(Capture { overlay, below: self.clone(), pending }.into()).into()))
    }

    pub(crate) fn is(&self, other: &Image) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }

    /// The captures that are not yet stored, newest first, and the map below them.
    fn layers(&self) -> (Vec<Arc<Capture>>, Arc<PageMap>) {
        let (mut captures, mut form) = (Vec::new(), self.0.read().clone());
        loop {
            match form {
                Form::Stored(map) => return (captures, map),
                Form::Captured(capture) => {
                    form = capture.below.0.read().clone();
                    captures.push(capture);
                }
            }
        }
    }

    /// Its captures no longer count against the cache.
    pub(crate) fn stop_counting(&self) {
        self.layers().0.iter().for_each(|capture| drop(capture.pending.lock().take()));
    }

    /// The size of its captures that are not yet stored.
    pub(crate) fn unsaved_bytes(&self) -> u64 {
        self.layers().0.iter().map(|capture| capture.overlay.bytes()).sum()
    }

    pub(crate) fn backlog(&self) -> usize {
        self.layers().0.len()
    }

    /// Reads the `wanted` pages into a buffer of zeros that starts at page `first`.
    pub(crate) async fn read(
        &self,
        mut wanted: Vec<Range<u64>>,
        first: u64,
        buffer: &mut [u8],
    ) -> Result<()> {
        let (captures, map) = self.layers();
        for capture in captures {
            wanted = capture.overlay.read(&wanted, first, buffer)?;
        }
        for run in wanted {
            map.read(run.start, part(buffer, first, &run)).await?;
        }
        Ok(())
    }

    pub(crate) async fn read_pages(&self, pages: Range<u64>) -> Result<Vec<u8>> {
        let mut buffer = vec![0; (pages.end - pages.start) as usize * PAGE];
        self.read(vec![pages.clone()], pages.start, &mut buffer).await.map(|()| buffer)
    }

    pub async fn read_at(&self, offset: u64, length: usize) -> Result<Bytes> {
        Ok(cut_to(self.read_pages(pages_of(offset, length)).await?, offset, length))
    }

    /// The stored chunks that these pages are in, or lie over.
    pub(crate) async fn chunks_of(&self, runs: impl Iterator<Item = Range<u64>>) -> Result<Vec<Chunk>> {
        let map = self.layers().1;
        let extents = try_join_all(runs.map(|run| map.extents(run))).await?;
        Ok(extents.iter().flatten().map(|extent| extent.chunk).collect())
    }

    /// Brings the stored ones among these pages into memory.
    pub(crate) async fn decode_ahead(&self, mut wanted: Vec<Range<u64>>) -> Result<()> {
        let (captures, map) = self.layers();
        for capture in captures {
            wanted = wanted.iter().flat_map(|run| capture.overlay.pages.gaps(run)).collect();
        }
        for chunk in self.chunks_of(wanted.into_iter()).await? {
            map.store.chunk(&map.scope, &chunk).await?;
        }
        Ok(())
    }

    /// Writes the pages that the store lacks.
    pub(crate) async fn write(&self, kind: Kind, writer: &mut Writer) -> Result<Draft> {
        let (captures, base) = self.layers();
        let runs = captures.iter().rev().flat_map(|capture| capture.overlay.pages.iter());
        let changed: RangeMap<_, _> = runs.map(|(run, has_data)| (run.clone(), *has_data)).collect();
        map::update(&base, self, &changed, kind, writer).await
    }

    /// `map` has the same content. An image that is stored already may be another scope's, and stays as it is.
    pub(crate) fn stored_as(&self, map: Arc<PageMap>) {
        let mut form = self.0.write();
        if matches!(*form, Form::Captured(_)) {
            *form = Form::Stored(map);
        }
    }
}

/// The pages that these bytes are in.
pub(crate) fn pages_of(offset: u64, length: usize) -> Range<u64> {
    offset / PAGE as u64..(offset + length as u64).div_ceil(PAGE as u64).max(offset / PAGE as u64 + 1)
}

/// Those bytes, from a buffer of their pages.
pub(crate) fn cut_to(pages: Vec<u8>, offset: u64, length: usize) -> Bytes {
    Bytes::from(pages).slice(offset as usize % PAGE..).slice(..length)
}
