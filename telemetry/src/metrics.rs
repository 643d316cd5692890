//! Metrics as statics, named as Prometheus shows them. Each is registered when it is first used.

use opentelemetry::{
    KeyValue,
    metrics::{self, Meter, MeterProvider},
};
use opentelemetry_otlp::{MetricExporter, WithTonicConfig};
use opentelemetry_prometheus_text_exporter::PrometheusExporter;
use opentelemetry_sdk::{
    Resource,
    metrics::{MeterProviderBuilder, SdkMeterProvider},
};
use std::sync::{Arc, Mutex, OnceLock, PoisonError};
use tonic::transport::Channel;

/// In seconds: from a read of the catalog to a long wait for room.
const BUCKETS: [f64; 17] =
    [0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 5.0, 10.0, 30.0, 60.0, 300.0, 900.0];

static READERS: OnceLock<Readers> = OnceLock::new();

/// Each reader has a provider of its own. In a shared one, a gauge's series that only one reader had seen would
/// reach the other after they were gone.
struct Readers {
    text: PrometheusExporter,
    scraped: SdkMeterProvider,
    pushed: Option<SdkMeterProvider>,
}

impl Readers {
    fn new(pushed: Option<SdkMeterProvider>) -> Readers {
        let text = PrometheusExporter::builder().without_scope_info().without_target_info();
        let text = text.without_units().without_counter_suffixes().build();
        Readers { scraped: SdkMeterProvider::builder().with_reader(text.clone()).build(), text, pushed }
    }

    fn get() -> &'static Readers {
        READERS.get_or_init(|| Readers::new(None))
    }
}

pub(crate) fn start(collector: Option<Channel>, resource: Resource) {
    let Some(collector) = collector else { return };
    match MetricExporter::builder().with_tonic().with_channel(collector).build() {
        Ok(exporter) => {
            let pushed = MeterProviderBuilder::default().with_periodic_exporter(exporter);
            READERS.get_or_init(|| Readers::new(Some(pushed.with_resource(resource).build())));
        }
        Err(error) => tracing::warn!("metrics will not be exported: {error}"),
    }
}

pub(crate) fn shut_down() {
    let _ = Readers::get().pushed.as_ref().map(SdkMeterProvider::shutdown);
}

/// Every metric that has been used, in Prometheus's text format.
pub fn prometheus() -> String {
    let mut text = Vec::new();
    if let Err(error) = Readers::get().text.export(&mut text) {
        tracing::warn!("cannot collect the metrics: {error}");
    }
    String::from_utf8_lossy(&text).into()
}

fn register<T>(make: impl Fn(Meter) -> T) -> Vec<T> {
    let Readers { scraped, pushed, .. } = Readers::get();
    [scraped].into_iter().chain(pushed).map(|provider| make(provider.meter("coppice"))).collect()
}

fn attributes(labels: &[(&'static str, impl AsRef<str>)]) -> Vec<KeyValue> {
    labels.iter().map(|(name, value)| KeyValue::new(*name, Arc::<str>::from(value.as_ref()))).collect()
}

pub struct Counter {
    name: &'static str,
    help: &'static str,
    instruments: OnceLock<Vec<metrics::Counter<u64>>>,
}

impl Counter {
    pub const fn new(name: &'static str, help: &'static str) -> Counter {
        Counter { name, help, instruments: OnceLock::new() }
    }

    /// Counts one.
    pub fn add(&self, labels: &[(&'static str, &str)]) {
        let make = |meter: Meter| meter.u64_counter(self.name).with_description(self.help).build();
        let labels = attributes(labels);
        self.instruments.get_or_init(|| register(make)).iter().for_each(|it| it.add(1, &labels));
    }
}

/// Of times.
pub struct Histogram {
    name: &'static str,
    help: &'static str,
    instruments: OnceLock<Vec<metrics::Histogram<f64>>>,
}

impl Histogram {
    pub const fn new(name: &'static str, help: &'static str) -> Histogram {
        Histogram { name, help, instruments: OnceLock::new() }
    }

    pub fn record(&self, seconds: f64, labels: &[(&'static str, &str)]) {
        let make = |meter: Meter| {
            meter.f64_histogram(self.name).with_description(self.help).with_boundaries(BUCKETS.into()).build()
        };
        let labels = attributes(labels);
        self.instruments.get_or_init(|| register(make)).iter().for_each(|it| it.record(seconds, &labels));
    }
}

type Series = Arc<Mutex<Vec<(Vec<KeyValue>, f64)>>>;

/// It is observed, not recorded, since only then can a series go away.
pub struct Gauge {
    name: &'static str,
    help: &'static str,
    series: OnceLock<Series>,
}

impl Gauge {
    pub const fn new(name: &'static str, help: &'static str) -> Gauge {
        Gauge { name, help, series: OnceLock::new() }
    }

    pub fn set(&self, value: f64) {
        self.set_all(vec![(Vec::new(), value)]);
    }

    /// Replaces every series.
    pub fn set_all(&self, series: Vec<(Vec<(&'static str, String)>, f64)>) {
        let series = series.iter().map(|(labels, value)| (attributes(labels), *value)).collect();
        *self.series.get_or_init(|| self.observe()).lock().unwrap_or_else(PoisonError::into_inner) = series;
    }

    fn observe(&self) -> Series {
        let series = Series::default();
        register(|meter| {
            let series = series.clone();
            let gauge = meter.f64_observable_gauge(self.name).with_description(self.help);
            let gauge = gauge.with_callback(move |observer| {
                for (labels, value) in series.lock().unwrap_or_else(PoisonError::into_inner).iter() {
                    observer.observe(*value, labels);
                }
            });
            gauge.build()
        });
        series
    }
}
