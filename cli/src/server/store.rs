//! From the `[store]` keys to the pager's settings.

use super::{
    addresses,
    config::{self, text},
};
use crate::{data_dir::DataDir, units};
use anyhow::{Context, Result, anyhow, ensure};
use coppice_proto::pager::Settings;
use std::{fs, net::SocketAddr, time::Duration};

const DEFAULT_CACHE: u64 = 50 << 30;
const MIN_CACHE: u64 = 16 << 20;
const DEFAULT_GC_INTERVAL: Duration = Duration::from_secs(3600);
/// Names where the data directory's store was when it last started.
pub const LAST_URL: &str = "store-url";

pub struct Store {
    pub settings: Settings,
    pub gc_interval: Option<Duration>,
}

impl Store {
    pub fn configure(config: config::Store, data: &DataDir, master_key: &[u8; 32]) -> Result<Store> {
        let cache_bytes = cache_bytes(&config)?;
        let url = match config.url {
            Some(url) if url.contains("://") => {
                ensure!(
                    names_a_bucket(&url),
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
        let settings = Settings {
            url,
            endpoint: config.endpoint,
            cache_bytes,
            encrypt: config.encrypt,
            master_key: coppice_control_plane::store_key(master_key).to_vec().into(),
            last_url: fs::read_to_string(data.join(LAST_URL)).ok(),
        };
        Ok(Store { settings, gc_interval })
    }

    /// From now on, the data directory refuses a store that lacks its snapshots.
    pub fn remember(&self, data: &DataDir) -> Result<()> {
        data.write(LAST_URL, &self.settings.url)
    }
}

pub fn cache_bytes(config: &config::Store) -> Result<u64> {
    let bytes = text(&config.cache_size).map_or(Ok(DEFAULT_CACHE), units::size);
    let bytes = bytes.map_err(|why| anyhow!("store.cache_size: {why}"))?;
    ensure!(bytes >= MIN_CACHE, "store.cache_size must be at least {}", units::show_size(MIN_CACHE));
    Ok(bytes)
}

/// Those of the endpoint, which the gate must never let a guest reach.
pub fn addresses(settings: &Settings) -> Result<Vec<SocketAddr>> {
    settings.endpoint.as_deref().map_or(Ok(Vec::new()), addresses::of_url).context("store.endpoint")
}

/// Whether it is `s3://BUCKET`, with or without a prefix.
pub fn names_a_bucket(url: &str) -> bool {
    url.strip_prefix("s3://").is_some_and(|rest| !rest.is_empty() && !rest.starts_with('/'))
}

pub fn require_s3(config: &config::Store) -> Result<()> {
    ensure!(
        config.url.as_deref().is_some_and(names_a_bucket),
        "a cluster needs a store that every machine can reach; set store.url to s3://BUCKET/PREFIX"
    );
    Ok(())
}
