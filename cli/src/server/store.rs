//! From the `[store]` keys to the pager's settings.

use super::config::{self, text};
use crate::{data_dir::DataDir, units};
use anyhow::{Context, Result, anyhow, ensure};
use coppice_proto::pager::Settings;
use std::{
    fs,
    net::{SocketAddr, ToSocketAddrs},
    time::Duration,
};
use tonic::transport::Uri;

const DEFAULT_CACHE: u64 = 50 << 30;
const MIN_CACHE: u64 = 16 << 20;
const DEFAULT_GC_INTERVAL: Duration = Duration::from_secs(3600);
/// Names where the data directory's store was when it last started.
pub const LAST_URL: &str = "store-url";

pub struct Store {
    pub settings: Settings,
    pub gc_interval: Option<Duration>,
    /// Of the endpoint, which the gate must never let a guest reach.
    pub addresses: Vec<SocketAddr>,
}

impl Store {
    pub fn configure(config: config::Store, data: &DataDir, master_key: &[u8; 32]) -> Result<Store> {
        let url = match config.url {
            Some(url) if url.contains("://") => {
                let bucket =
                    url.strip_prefix("s3://").and_then(|rest| rest.split('/').next()).unwrap_or_default();
                ensure!(
                    !bucket.is_empty(),
                    "store.url is s3://BUCKET/PREFIX or a directory's path, not {url:?}"
                );
                url
            }
            path => {
                ensure!(config.endpoint.is_none(), "store.endpoint needs a store.url that starts with s3://");
                let path =
                    path.map_or_else(|| Ok(data.join("store")), std::path::absolute).context("store.url")?;
                path.to_str().context("the store's path is not UTF-8")?.into()
            }
        };
        let cache_bytes = text(&config.cache_size).map_or(Ok(DEFAULT_CACHE), units::size);
        let cache_bytes = cache_bytes.map_err(|why| anyhow!("store.cache_size: {why}"))?;
        ensure!(
            cache_bytes >= MIN_CACHE,
            "store.cache_size must be at least {}",
            units::show_size(MIN_CACHE)
        );
        let gc_interval = match text(&config.gc_interval) {
            None => Some(DEFAULT_GC_INTERVAL),
            Some("never") => None,
            Some(text) => {
                Some(units::duration(text).map_err(|why| anyhow!("store.gc_interval: {why}, or never"))?)
            }
        };
        ensure!(
            gc_interval.is_none_or(|time| time.as_secs() >= 1),
            "store.gc_interval must be at least 1s, or never"
        );
        let addresses =
            config.endpoint.as_deref().map_or(Ok(Vec::new()), resolve).context("store.endpoint")?;
        let settings = Settings {
            url,
            endpoint: config.endpoint,
            cache_bytes,
            encrypt: config.encrypt,
            master_key: master_key.to_vec().into(),
            last_url: fs::read_to_string(data.join(LAST_URL)).ok(),
        };
        Ok(Store { settings, gc_interval, addresses })
    }

    /// From now on, the data directory refuses a store that lacks its snapshots.
    pub fn remember(&self, data: &DataDir) -> Result<()> {
        if self.settings.last_url.as_ref().is_some_and(|last| *last != self.settings.url) {
            fs::remove_file(data.join(LAST_URL))?;
        }
        data.read_or_create(LAST_URL, || Ok(self.settings.url.clone())).map(drop)
    }
}

fn resolve(endpoint: &str) -> Result<Vec<SocketAddr>> {
    let uri = endpoint.parse::<Uri>().ok().filter(|uri| matches!(uri.scheme_str(), Some("http" | "https")));
    let uri =
        uri.with_context(|| format!("{endpoint:?} is not a URL that starts with http:// or https://"))?;
    let port = uri.port_u16().unwrap_or(if uri.scheme_str() == Some("http") { 80 } else { 443 });
    let host = uri.host().unwrap_or_default().trim_matches(['[', ']']);
    Ok((host, port).to_socket_addrs().with_context(|| format!("cannot resolve {host}"))?.collect())
}
