//! One line on a terminal, while work takes long. Nothing of it goes to a pipe, and any other output takes it away.

use indicatif::{ProgressBar, ProgressStyle};
use parking_lot::Mutex;
use std::time::Duration;

static SHOWN: Mutex<Option<ProgressBar>> = Mutex::new(None);

fn show(bar: ProgressBar, template: &str, what: &'static str) -> ProgressBar {
    clear();
    let bar = bar
        .with_style(ProgressStyle::with_template(template).expect("the templates here are well formed"))
        .with_message(what);
    if !bar.is_hidden() {
        bar.enable_steady_tick(Duration::from_millis(100));
    }
    SHOWN.lock().insert(bar).clone()
}

pub fn spin(what: &'static str) {
    show(ProgressBar::no_length(), "{spinner} {msg} {elapsed}", what);
}

pub fn bytes(what: &'static str, total: Option<u64>) -> ProgressBar {
    match total {
        Some(total) => {
            show(ProgressBar::new(total), "{msg} {wide_bar} {bytes} of {total_bytes}, {eta} left", what)
        }
        None => show(ProgressBar::no_length(), "{spinner} {msg} {bytes}, {bytes_per_sec}", what),
    }
}

pub fn clear() {
    if let Some(bar) = SHOWN.lock().take() {
        bar.finish_and_clear();
    }
}
