//! Metrics as statics, named as Prometheus shows them. Each is registered when it is first used.

use crate::text::{BUCKETS, Family, Labels, Value};
use opentelemetry::{
    KeyValue,
    metrics::{self, Meter, MeterProvider},
};
use opentelemetry_otlp::{MetricExporter, WithTonicConfig};
use opentelemetry_sdk::{Resource, metrics::SdkMeterProvider};
use std::sync::{Arc, OnceLock};
use tonic::transport::Channel;

/// Set only if there is a collector.
static PROVIDER: OnceLock<SdkMeterProvider> = OnceLock::new();

pub(crate) fn start(collector: Option<Channel>, resource: Resource) {
    let Some(collector) = collector else { return };
    match MetricExporter::builder().with_tonic().with_channel(collector).build() {
        Ok(exporter) => {
            let provider = SdkMeterProvider::builder().with_periodic_exporter(exporter);
            PROVIDER.get_or_init(|| provider.with_resource(resource).build());
        }
        Err(error) => tracing::warn!("metrics will not be exported: {error}"),
    }
}

pub(crate) fn shut_down() {
    let _ = PROVIDER.get().map(SdkMeterProvider::shutdown);
}

fn sorted(labels: impl IntoIterator<Item = (&'static str, impl Into<String>)>) -> Labels {
    let mut labels: Labels = labels.into_iter().map(|(name, value)| (name, value.into())).collect();
    labels.sort_unstable();
    labels
}

fn attributes(labels: &Labels) -> Vec<KeyValue> {
    labels.iter().map(|(name, value)| KeyValue::new(*name, value.clone())).collect()
}

/// Its values for a scrape, and its instrument for the collector if there is one.
struct Metric<I> {
    name: &'static str,
    help: &'static str,
    registered: OnceLock<(Arc<Family>, Option<I>)>,
}

impl<I> Metric<I> {
    const fn new(name: &'static str, help: &'static str) -> Self {
        Metric { name, help, registered: OnceLock::new() }
    }

    fn get(
        &self,
        kind: &'static str,
        make: impl FnOnce(Meter, Arc<Family>) -> I,
    ) -> &(Arc<Family>, Option<I>) {
        self.registered.get_or_init(|| {
            let family = Family::named(self.name, kind, self.help);
            (family.clone(), PROVIDER.get().map(|provider| make(provider.meter("coppice"), family)))
        })
    }
}

pub struct Counter(Metric<metrics::Counter<u64>>);

impl Counter {
    pub const fn new(name: &'static str, help: &'static str) -> Counter {
        Counter(Metric::new(name, help))
    }

    /// Counts one.
    pub fn add(&self, labels: &[(&'static str, &str)]) {
        let (Metric { name, help, .. }, labels) = (&self.0, sorted(labels.iter().copied()));
        let (family, instrument) =
            self.0.get("counter", |meter, _| meter.u64_counter(*name).with_description(*help).build());
        if let Some(instrument) = instrument {
            instrument.add(1, &attributes(&labels));
        }
        family.change(labels, |value| value.sum += 1.0);
    }
}

/// Of times.
pub struct Histogram(Metric<metrics::Histogram<f64>>);

impl Histogram {
    pub const fn new(name: &'static str, help: &'static str) -> Histogram {
        Histogram(Metric::new(name, help))
    }

    pub fn record(&self, seconds: f64, labels: &[(&'static str, &str)]) {
        let (Metric { name, help, .. }, labels) = (&self.0, sorted(labels.iter().copied()));
        let (family, instrument) = self.0.get("histogram", |meter, _| {
            meter.f64_histogram(*name).with_description(*help).with_boundaries(BUCKETS.into()).build()
        });
        if let Some(instrument) = instrument {
            instrument.record(seconds, &attributes(&labels));
        }
        family.change(labels, |Value { sum, counts }| {
            *sum += seconds;
            counts.resize(BUCKETS.len() + 1, 0);
            counts[BUCKETS.partition_point(|bound| *bound < seconds)..]
                .iter_mut()
                .for_each(|count| *count += 1);
        });
    }
}

/// It is observed, not recorded, since only then can a series go away.
pub struct Gauge(Metric<metrics::ObservableGauge<f64>>);

impl Gauge {
    pub const fn new(name: &'static str, help: &'static str) -> Gauge {
        Gauge(Metric::new(name, help))
    }

    pub fn set(&self, value: f64) {
        self.set_all(vec![(Vec::new(), value)]);
    }

    /// Replaces every series.
    pub fn set_all(&self, series: Vec<(Vec<(&'static str, String)>, f64)>) {
        let (family, _) = self.0.get("gauge", |meter, family| {
            let gauge = meter.f64_observable_gauge(self.0.name).with_description(self.0.help);
            let gauge = gauge.with_callback(move |observer| {
                family
                    .series()
                    .iter()
                    .for_each(|(labels, value)| observer.observe(value.sum, &attributes(labels)))
            });
            gauge.build()
        });
        let value = |(labels, sum)| (sorted(labels), Value { sum, counts: Vec::new() });
        *family.series() = series.into_iter().map(value).collect();
    }
}
