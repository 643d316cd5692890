//! From the `[telemetry]` keys to logs, the export to a collector, and the port that is scraped.

use super::{
    addresses,
    config::{LogFormat, Telemetry},
    listeners::{Listeners, bind},
};
use crate::https;
use anyhow::{Context, Result, ensure};
use axum::{Router, http::header::CONTENT_TYPE, routing::get};
use coppice_telemetry::{Guard, Settings};
use std::{net::SocketAddr, time::Duration};
use tonic::transport::{Channel, Endpoint};

/// A collector that is away holds up an exit for about this long.
const EXPORT_TIMEOUT: Duration = Duration::from_secs(5);
const PROMETHEUS_TEXT: &str = "text/plain; version=0.0.4; charset=utf-8";

/// With a collector, it must be called inside a runtime.
pub fn start(service: &'static str, config: &Telemetry) -> Result<Guard> {
    let sample_ratio = config.sample_ratio.unwrap_or(1.0);
    ensure!((0.0..=1.0).contains(&sample_ratio), "telemetry.sample_ratio is from 0 to 1");
    let otlp =
        config.otlp_endpoint.as_deref().map(collector).transpose().context("telemetry.otlp_endpoint")?;
    let json = config.log_format == LogFormat::Json;
    Ok(coppice_telemetry::init(Settings { service, json, otlp, sample_ratio }))
}

fn collector(url: &str) -> Result<Channel> {
    let endpoint = Endpoint::from(addresses::http_url(url)?);
    let endpoint = endpoint.connect_timeout(EXPORT_TIMEOUT).timeout(EXPORT_TIMEOUT);
    Ok(endpoint.connect_with_connector_lazy(https::connector(https::trusting(None)?)))
}

pub struct Addresses {
    pub listener: Option<SocketAddr>,
    collector: Vec<SocketAddr>,
}

impl Addresses {
    pub fn all(&self) -> Vec<SocketAddr> {
        [self.listener.as_slice(), &self.collector].concat()
    }
}

pub async fn serve(config: &Telemetry, listeners: &mut Listeners) -> Result<Addresses> {
    let collector = config.otlp_endpoint.as_deref().map_or(Ok(Vec::new()), addresses::of_url);
    let collector = addresses::if_known("telemetry.otlp_endpoint", collector);
    let Some(address) = &config.listen else { return Ok(Addresses { listener: None, collector }) };
    let listener = bind(address).await?;
    let addresses = Addresses { listener: Some(listener.local_addr()?), collector };
    let metrics = async || ([(CONTENT_TYPE, PROMETHEUS_TEXT)], coppice_telemetry::prometheus());
    let routes = Router::new().route("/metrics", get(metrics)).route("/healthz", get(async || "ok\n"));
    listeners.spawn(axum::serve(listener, routes).into_future());
    Ok(addresses)
}
