//! From an image's layers to a disk. Each is cached by the chain of layers up to it.

use super::{
    job::{Built, Work, about, refusal},
    registry::Registry,
    step::{Disk, Order},
};
use crate::{
    Result,
    service::{blobs::unwritable, sha256},
};
use coppice_images::{Config, Digest, Part, Reference, stock::SCRATCH};
use coppice_proto::{
    Code,
    builder::{Unpack, step::Action},
};
use futures_util::{FutureExt, StreamExt, future::BoxFuture, stream};
use tokio::sync::mpsc;

const DOWNLOADS_AT_ONCE: usize = 3;

struct Layer<'a> {
    /// Of its bytes once they are decompressed, which the builder checks, or else as they are.
    digest: Digest,
    is_diff_id: bool,
    bytes: BoxFuture<'a, Result<Part>>,
}

impl Work<'_> {
    pub async fn pull(&self, reference: &Reference) -> Result<Built> {
        self.build.say(format!("pulling {reference}"));
        let pulled = async {
            let registry = Registry::open(self, reference).await?;
            let (config, descriptors) = registry.manifest().await?;
            let (config, diff_ids) = Config::parse(&config, descriptors.len()).map_err(refusal)?;
            let mut layers = Vec::new();
            for (descriptor, digest) in descriptors.iter().zip(diff_ids) {
                layers.push(Layer { digest, is_diff_id: true, bytes: registry.blob(descriptor).boxed() });
            }
            Ok(Built { disk: self.unpack(layers).await?, config, inherited: None })
        };
        pulled.await.map_err(about(reference))
    }

    pub async fn load(&self, config: Option<&Part>, blobs: &[(Digest, Part)]) -> Result<Built> {
        let (config, diff_ids) = match config {
            Some(part) => {
                Config::parse(&part.document().map_err(unwritable)?, blobs.len()).map_err(refusal)?
            }
            None => (Config { workdir: "/".into(), ..Config::default() }, Vec::new()),
        };
        let mut layers = Vec::new();
        for (index, (digest, part)) in blobs.iter().enumerate() {
            let (diff_id, bytes) = (diff_ids.get(index), std::future::ready(Ok(part.clone())).boxed());
            layers.push(Layer {
                digest: diff_id.unwrap_or(digest).clone(),
                is_diff_id: diff_id.is_some(),
                bytes,
            });
        }
        Ok(Built { disk: self.unpack(layers).await?, config, inherited: None })
    }

    async fn unpack(&self, mut layers: Vec<Layer<'_>>) -> Result<Disk> {
        let mut chain: Vec<String> = Vec::new();
        for layer in &layers {
            let below = chain.last().map_or("", String::as_str);
            chain.push(sha256(format!("layer {below} {} {}", layer.digest, layer.is_diff_id).as_bytes()));
        }
        let (mut disk, mut done) = (self.start_from((&SCRATCH).into()).await?.disk, 0);
        for (index, digest) in chain.iter().enumerate().rev() {
            if let Some(found) = self.cached(digest).await? {
                (disk, done) = (found, index + 1);
                break;
            }
        }
        // Another build may be making the next ones. Each lock is taken before the last is let go, so
        // nobody overtakes the build that has begun to download.
        let mut held = None;
        while let Some(digest) = chain.get(done) {
            held = Some(self.lock(digest).await?);
            let Some(found) = self.cached(digest).await? else { break };
            (disk, done) = (found, done + 1);
        }
        if done > 0 {
            self.build.say(format!("{done} of its {} layers are cached", chain.len()));
            self.count_cached(done);
        }

        let (mut checks, mut downloads, (sender, mut downloaded)) =
            (Vec::new(), Vec::new(), mpsc::unbounded_channel());
        for layer in layers.drain(done..) {
            checks.push(if layer.is_diff_id { layer.digest.hex().into() } else { String::new() });
            downloads.push(layer.bytes);
        }
        let mut downloads = stream::iter(downloads).buffered(DOWNLOADS_AT_ONCE).boxed();
        let download = async {
            while let Some(part) = downloads.next().await {
                let _ = sender.send(part);
            }
            std::future::pending::<Result<Disk>>().await
        };
        let unpack = async {
            for (index, diff_id) in (done..).zip(checks) {
                let name = format!("layer {} of {}", index + 1, chain.len());
                let part = downloaded
                    .recv()
                    .await
                    .ok_or_else(|| Code::Internal.because("a layer is missing"))?
                    .map_err(about(&name))?;
                self.build
                    .say(format!("unpacking {name}, {:.1} MiB", part.size() as f64 / f64::from(1 << 20)));
                let (digest, action, body) = (&chain[index], Action::Unpack(Unpack { diff_id }), vec![part]);
                let order = Order {
                    digest,
                    from: &disk,
                    sources: Vec::new(),
                    action,
                    body,
                    is_online: false,
                    blame: Code::InvalidImage,
                };
                disk = self.make(order).await.map_err(about(name))?;
                if let Some(next) = chain.get(index + 1) {
                    held = Some(self.lock(next).await?);
                }
            }
            Ok(disk)
        };
        let disk = tokio::select! { never = download => never, disk = unpack => disk }?;
        // Only now, so that a broken image leaves no layer behind.
        self.caller.service.catalog.keep_steps(&self.build.team, &chain).await.map(|()| disk)
    }
}
