//! Page maps, and reading through them. A page that no extent covers is zeros, so a map has no length.

mod cut;
mod update;

pub use cut::Kind;
pub use update::{Draft, update};

use crate::{
    Error, PAGE, Result, Store,
    format::{
        name::Part,
        node::{Chunk, Extent, GROUP_SEGMENTS, Node, SEGMENT_PAGES},
    },
    store::scope_of,
};
use bytes::Bytes;
use coppice_proto::Id;
use futures_util::future::try_join_all;
use std::{ops::Range, sync::Arc};

pub struct PageMap {
    pub store: Arc<Store>,
    pub scope: Id,
    pub root: Node,
}

/// Splits `pages` at segment boundaries, into each segment's number and the pages within it.
fn by_segment(pages: Range<u64>) -> impl Iterator<Item = (u64, Range<usize>)> {
    (pages.start / SEGMENT_PAGES..pages.end.div_ceil(SEGMENT_PAGES)).map(move |number| {
        let first = number * SEGMENT_PAGES;
        (number, pages.start.saturating_sub(first) as usize..(pages.end - first).min(SEGMENT_PAGES) as usize)
    })
}

impl Store {
    /// No chunk is an empty node.
    pub(crate) async fn node(&self, scope: &str, chunk: Option<Chunk>) -> Result<Node> {
        let Some(chunk) = chunk else { return Ok(Node::default()) };
        Ok(Node { bytes: self.chunk(scope, &chunk).await?, layer: chunk.place.layer.name })
    }
}

impl PageMap {
    pub fn new(store: &Arc<Store>, scope: &Id, root: Bytes) -> Arc<PageMap> {
        let map = Arc::new(PageMap {
            store: store.clone(),
            scope: scope.clone(),
            root: Node { bytes: root, ..Node::default() },
        });
        store.index.lock().track(&map);
        map
    }

    async fn group(&self, number: u64) -> Result<Node> {
        self.store.node(&self.scope, self.root.branch(number)).await
    }

    /// The extents that cover `pages`, cut to fit, each with its `start` counted from the first of them.
    pub async fn extents(&self, pages: Range<u64>) -> Result<Vec<Extent>> {
        let (mut extents, mut before) = (Vec::new(), 0);
        for (number, wanted) in by_segment(pages) {
            let segment = self.group(number / GROUP_SEGMENTS).await?.branch(number);
            let segment = self.store.node(&self.scope, segment).await?;
            for extent in segment.extents(wanted.start).take_while(|extent| extent.start < wanted.end) {
                let (from, to) =
                    (extent.start.max(wanted.start), (extent.start + extent.count).min(wanted.end));
                let (start, skip) = (before + from - wanted.start, extent.skip + from - extent.start);
                extents.push(Extent { start, count: to.saturating_sub(from), skip, ..extent });
            }
            before += wanted.len();
        }
        Ok(extents)
    }

    /// Fills a buffer of zeros with whole pages, from page `first` on.
    pub async fn read(&self, first: u64, buffer: &mut [u8]) -> Result<()> {
        let extents = self.extents(first..first + (buffer.len() / PAGE) as u64).await?;
        let chunks =
            try_join_all(extents.iter().map(|extent| self.store.chunk(&self.scope, &extent.chunk))).await?;
        for (extent, chunk) in extents.iter().zip(chunks) {
            let pages =
                chunk.get(extent.skip * PAGE..(extent.skip + extent.count) * PAGE).ok_or_else(|| {
                    let layer = extent.chunk.place.layer;
                    Error::damaged(
                        Part::Layer.name(scope_of(&layer, &self.scope), &layer.name),
                        "has a chunk that is shorter than its map says",
                    )
                })?;
            buffer[extent.start * PAGE..][..pages.len()].copy_from_slice(pages);
        }
        Ok(())
    }
}
