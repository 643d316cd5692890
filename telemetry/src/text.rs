//! The metrics' present values, and Prometheus's text format for them.
//!
//! OpenTelemetry's exporter of that format links `smartstring`, which breaks `String + &String` in every crate
//! above this one.

use std::{
    collections::BTreeMap,
    fmt::{self, Write},
    sync::{Arc, Mutex, MutexGuard, PoisonError},
};

/// In seconds: from a read of the catalog to a long wait for room.
pub(crate) const BUCKETS: [f64; 17] =
    [0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 5.0, 10.0, 30.0, 60.0, 300.0, 900.0];
/// Of one counter or histogram, whose series never go away.
const MAX_SERIES: usize = 10_000;

static FAMILIES: Mutex<BTreeMap<&'static str, Arc<Family>>> = Mutex::new(BTreeMap::new());

/// Sorted by name.
pub(crate) type Labels = Vec<(&'static str, String)>;

#[derive(Clone, Default)]
pub(crate) struct Value {
    pub sum: f64,
    /// For a histogram: how many were at most each of the [`BUCKETS`], and last how many in all.
    pub counts: Vec<u64>,
}

/// One metric, with all its series.
pub(crate) struct Family {
    kind: &'static str,
    help: &'static str,
    series: Mutex<BTreeMap<Labels, Value>>,
}

impl Family {
    pub fn named(name: &'static str, kind: &'static str, help: &'static str) -> Arc<Family> {
        let new = || Arc::new(Family { kind, help, series: Mutex::default() });
        lock(&FAMILIES).entry(name).or_insert_with(new).clone()
    }

    pub fn series(&self) -> MutexGuard<'_, BTreeMap<Labels, Value>> {
        lock(&self.series)
    }

    pub fn change(&self, labels: Labels, change: impl FnOnce(&mut Value)) {
        let mut series = self.series();
        if series.len() < MAX_SERIES || series.contains_key(&labels) {
            change(series.entry(labels).or_default());
        }
    }

    fn write(&self, name: &str, text: &mut String) -> fmt::Result {
        writeln!(text, "# HELP {name} {}\n# TYPE {name} {}", escape(self.help), self.kind)?;
        let series = self.series().clone();
        for (labels, Value { sum, counts }) in series {
            let pair =
                |(name, value): &(&str, String)| format!("{name}=\"{}\"", escape(value).replace('"', "\\\""));
            let pairs = labels.iter().map(pair).collect::<Vec<_>>().join(",");
            let (braced, comma) =
                if pairs.is_empty() { (String::new(), "") } else { (format!("{{{pairs}}}"), ",") };
            let Some(count) = counts.last() else {
                writeln!(text, "{name}{braced} {sum}")?;
                continue;
            };
            for (bound, count) in BUCKETS.iter().map(f64::to_string).chain(["+Inf".into()]).zip(&counts) {
                writeln!(text, "{name}_bucket{{{pairs}{comma}le=\"{bound}\"}} {count}")?;
            }
            writeln!(text, "{name}_sum{braced} {sum}\n{name}_count{braced} {count}")?;
        }
        Ok(())
    }
}

/// Every metric that has been used.
pub fn prometheus() -> String {
    let (families, mut text) = (lock(&FAMILIES).clone(), String::new());
    for (name, family) in families {
        let _ = family.write(name, &mut text);
    }
    text
}

fn escape(text: &str) -> String {
    text.replace('\\', r"\\").replace('\n', r"\n")
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
