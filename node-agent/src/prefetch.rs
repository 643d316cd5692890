//! Warming a paused sandbox. Its VM does not run, since its processes would go on unasked.

use crate::{
    Node, Result,
    attached::{Attached, Source},
    failed,
};
use coppice_proto::{Code, node::State};
use coppice_store::PAGE;
use std::{
    fs::File,
    io::{self, Read, Seek, SeekFrom},
};

impl Node {
    /// Reads the RAM that a resume wants first, into the node's cache and the host's.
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
        let files = attached.files.clone();
        let read = tokio::task::spawn_blocking(move || {
            let mut ram = File::open(files.ram_path)?;
            files.startup.iter().try_for_each(|pages| {
                ram.seek(SeekFrom::Start(pages.start * PAGE as u64))?;
                io::copy(&mut ram.by_ref().take((pages.end - pages.start) * PAGE as u64), &mut io::sink())
                    .map(drop)
            })
        });
        read.await
            .map_err(|panic| Code::Internal.because(panic))?
            .map_err(failed(Code::StoreFailed, "cannot read the snapshot"))
    }
}
