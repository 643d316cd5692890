//! Writes a new page map from an old one and the pages that changed. Only the nodes that those touch
//! are written again, after all the data, so that they lie together.

use super::{Kind, PageMap, by_segment, cut::chunk_length};
use crate::{
    Image, PAGE, Result,
    format::node::{self, Chunk, Extent, GROUP_SEGMENTS, MAX_CHUNK_PAGES, Node, SEGMENT_PAGES},
    writer::Writer,
};
use futures_util::future::try_join_all;
use rangemap::RangeMap;
use std::{collections::BTreeMap, ops::Range, sync::Arc};

const PAGES_AT_ONCE: u64 = 1024;

/// A run of a segment's pages, and the chunk and page that it starts at unless it is zeros.
type Edit = (Range<usize>, Option<(Chunk, usize)>);
/// By segment.
type Edits = BTreeMap<u64, Vec<Edit>>;

/// A map's root, until its writer has committed.
pub struct Draft(BTreeMap<u64, Chunk>);

impl Draft {
    pub fn finish(self, writer: &Writer) -> Arc<PageMap> {
        PageMap::new(&writer.store, &writer.scope, encode_branches(self.0, writer).into())
    }
}

/// `changed` tells the pages of `image` that differ from `base`, and whether each may hold data.
pub async fn update(
    base: &PageMap,
    image: &Image,
    changed: &RangeMap<u64, bool>,
    kind: Kind,
    writer: &mut Writer,
) -> Result<Draft> {
    let mut edits = Edits::new();
    for (run, has_data) in changed.iter() {
        if *has_data {
            write_run(image, run.clone(), kind, writer, &mut edits).await?;
        } else {
            note(&mut edits, run.clone(), None);
        }
    }
    let mut root: BTreeMap<_, _> = base.root.branches().collect();
    while let Some(group) = edits.keys().next().map(|segment| segment / GROUP_SEGMENTS) {
        let later = edits.split_off(&((group + 1) * GROUP_SEGMENTS));
        let edits = std::mem::replace(&mut edits, later);
        let mut segments: BTreeMap<_, _> = base.group(group).await?.branches().collect();
        let old = edits.keys().map(|number| base.store.node(&base.scope, segments.get(number).copied()));
        for ((number, edits), old) in edits.iter().zip(try_join_all(old).await?) {
            let settle = |it: Extent| Extent {
                chunk: Chunk { place: writer.settle(it.chunk.place), ..it.chunk },
                ..it
            };
            let segment = node::encode_extents(edited(&old, edits).into_iter().map(settle));
            set(&mut segments, *number, segment, writer).await?;
        }
        set(&mut root, group, encode_branches(segments, writer), writer).await?;
    }
    Ok(Draft(root))
}

async fn set(
    branches: &mut BTreeMap<u64, Chunk>,
    number: u64,
    node: Vec<u8>,
    writer: &mut Writer,
) -> Result<()> {
    if node.is_empty() {
        branches.remove(&number);
    } else {
        branches.insert(number, writer.put_node(node).await?);
    }
    Ok(())
}

fn encode_branches(branches: BTreeMap<u64, Chunk>, writer: &Writer) -> Vec<u8> {
    let settle =
        |(number, chunk): (u64, Chunk)| (number, Chunk { place: writer.settle(chunk.place), ..chunk });
    node::encode_branches(branches.into_iter().map(settle))
}

async fn write_run(
    image: &Image,
    mut run: Range<u64>,
    kind: Kind,
    writer: &mut Writer,
    edits: &mut Edits,
) -> Result<()> {
    while !run.is_empty() {
        let count = PAGES_AT_ONCE.min(run.end - run.start);
        let buffer = image.read_pages(run.start..run.start + count).await?;
        let mut pages = buffer.as_chunks::<PAGE>().0;
        // A cut must not depend on where the buffer ends, so its last pages are read again with the next.
        let reserve = if run.start + count == run.end { 0 } else { MAX_CHUNK_PAGES };
        while pages.len() > reserve {
            let (count, chunk) = match chunk_length(pages, kind) {
                0 => (pages.iter().take_while(|page| **page == [0; PAGE]).count(), None),
                count => (count, Some(writer.put(pages[..count].as_flattened()).await?)),
            };
            note(edits, run.start..run.start + count as u64, chunk);
            (pages, run.start) = (&pages[count..], run.start + count as u64);
        }
    }
    Ok(())
}

fn note(edits: &mut Edits, pages: Range<u64>, chunk: Option<Chunk>) {
    let mut skip = 0;
    for (number, pages) in by_segment(pages) {
        edits.entry(number).or_default().push((pages.clone(), chunk.map(|chunk| (chunk, skip))));
        skip += pages.len();
    }
}

fn edited(old: &Node, edits: &[Edit]) -> Vec<Extent> {
    let mut pages = vec![None; SEGMENT_PAGES as usize];
    let old = old.extents(0).map(|it| (it.start..it.start + it.count, Some((it.chunk, it.skip))));
    for (run, source) in old.chain(edits.iter().cloned()) {
        for (index, page) in pages.iter_mut().skip(run.start).take(run.len()).enumerate() {
            *page = source.map(|(chunk, skip)| (chunk, skip + index));
        }
    }
    let (mut extents, mut start) = (Vec::new(), 0);
    for run in pages.chunk_by(|page, next| page.map(|(chunk, skip)| (chunk, skip + 1)) == *next) {
        extents.extend(run[0].map(|(chunk, skip)| Extent { start, count: run.len(), skip, chunk }));
        start += run.len();
    }
    extents
}
