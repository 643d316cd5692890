//! Logs, traces and metrics. Logs go to stderr, metrics can be scraped, and a collector gets traces and metrics.

mod metrics;
mod text;
mod traces;

pub use metrics::{Counter, Gauge, Histogram};
pub use text::prometheus;
pub use traces::{Propagate, follow, server_span, traceparent};

use opentelemetry::trace::TracerProvider;
use opentelemetry_sdk::{Resource, trace::SdkTracerProvider};
use std::io::{IsTerminal, stderr};
use tonic::transport::Channel;
use tracing::Level;
use tracing_subscriber::{Layer, Registry, filter::filter_fn, layer::SubscriberExt, util::SubscriberInitExt};

pub struct Settings {
    pub service: &'static str,
    /// Whether each line of the log is a JSON object.
    pub json: bool,
    /// To a collector that speaks OTLP over gRPC.
    pub otlp: Option<Channel>,
    /// The share of traces that are kept, of those that start here.
    pub sample_ratio: f64,
}

/// Sends the collector what is left when it is dropped, which blocks, and needs the channel's runtime to be running.
#[must_use]
pub struct Guard(Option<SdkTracerProvider>);

impl Drop for Guard {
    fn drop(&mut self) {
        if let Some(traces) = &self.0 {
            // A collector that is out of reach holds up each of the two for its whole timeout.
            std::thread::scope(|scope| {
                scope.spawn(metrics::shut_down);
                let _ = traces.shutdown();
            });
        }
    }
}

/// Call it once, before any metric is used.
pub fn init(settings: Settings) -> Guard {
    let resource = Resource::builder().with_service_name(settings.service).build();
    let traces = settings.otlp.clone().map(|to| traces::provider(to, &resource, settings.sample_ratio));
    let (traces, failure) = match traces.transpose() {
        Ok(traces) => (traces, None),
        Err(error) => (None, Some(error)),
    };
    let export = traces.as_ref().map(|traces| {
        tracing_opentelemetry::layer()
            .with_tracer(traces.tracer("coppice"))
            .with_context_activation(false)
            .with_location(false)
            .with_threads(false)
            .with_tracked_inactivity(false)
            // The exporter's own libraries make spans, and exporting those would never end.
            .with_filter(filter_fn(|it| {
                it.target().starts_with("coppice") && (it.is_span() || *it.level() <= Level::INFO)
            }))
            .boxed()
    });
    let layers: Vec<_> = [logs(settings.json)].into_iter().chain(export).collect();
    let _ = tracing_subscriber::registry().with(layers).try_init();
    if let Some(error) = failure {
        tracing::warn!("traces will not be exported: {error}");
    }
    metrics::start(settings.otlp, resource);
    Guard(traces)
}

/// It sees no spans, so that they are disabled unless something else wants them.
fn logs(json: bool) -> Box<dyn Layer<Registry> + Send + Sync> {
    // That library logs each request, with what its caller said.
    let events =
        filter_fn(|it| it.is_event() && *it.level() <= Level::INFO && !it.target().starts_with("rmcp"))
            .with_max_level_hint(Level::INFO);
    let layer = tracing_subscriber::fmt::layer().with_writer(stderr).with_target(false);
    if json {
        let layer = layer.json().flatten_event(true).with_current_span(false).with_span_list(false);
        layer.with_filter(events).boxed()
    } else if stderr().is_terminal() {
        layer.without_time().with_filter(events).boxed()
    } else {
        layer.with_filter(events).boxed()
    }
}
