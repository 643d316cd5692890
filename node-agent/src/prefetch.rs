//! Reading a snapshot's RAM before its guest asks for it.

use crate::{
    Node, Result,
    attached::{Attached, Source},
    failed,
};
use coppice_proto::{Code, node::State, pager::Attachment};
use coppice_store::PAGE;
use rustix::fs::Advice;
use std::{fs::File, io, os::unix::fs::FileExt};

const PIECE: usize = 512 << 10;

impl Node {
    /// For a paused sandbox. Its VM does not run, since its processes would go on unasked.
    pub(crate) async fn prefetch(&self, sandbox: &str) -> Result<()> {
        let driver = self.driver(sandbox)?;
        let status = driver.status();
        if status.state() != State::Paused {
            return Ok(());
        }
        let _turn = self.runtime.prefetches.acquire().await;
        let source =
            Source { snapshot: status.head.unwrap_or_default(), shape: driver.shape, ..Source::default() };
        let attached = Attached::to(&self.runtime, source).await?;
        read_startup(attached.files.clone()).await
    }
}

/// Brings the RAM that a restore wants first into the node's cache and the host's.
pub async fn read_startup(files: Attachment) -> Result<()> {
    let read = tokio::task::spawn_blocking(move || {
        let (ram, mut buffer) = (File::open(files.ram_path)?, vec![0; PIECE]);
        // Or the kernel would read past each run.
        rustix::fs::fadvise(&ram, 0, None, Advice::Random)?;
        for [start, end] in files.startup.iter().map(|it| [it.start, it.end].map(|page| page * PAGE as u64)) {
            for offset in (start..end).step_by(PIECE) {
                ram.read_at(&mut buffer[..PIECE.min((end - offset) as usize)], offset)?;
            }
        }
        io::Result::Ok(())
    });
    read.await
        .map_err(|panic| Code::Internal.because(panic))?
        .map_err(failed(Code::StoreFailed, "cannot read the snapshot"))
}
