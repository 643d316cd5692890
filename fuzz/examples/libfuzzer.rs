//! Runs the target that `FUZZ_TARGET` names under libFuzzer, after putting its seed in the working directory.

#![no_main]

use coppice_fuzz::{TARGETS, Target};
use std::sync::LazyLock;

static TARGET: LazyLock<&Target> = LazyLock::new(|| {
    let name = std::env::var("FUZZ_TARGET").unwrap_or_default();
    TARGETS.iter().find(|target| target.name == name).expect("FUZZ_TARGET is link, dns or hello")
});

libfuzzer_sys::fuzz_target!(
    init: std::fs::write("seed", (TARGET.seed)()).expect("cannot write the seed"),
    |bytes: &[u8]| {
        (TARGET.run)(bytes);
    }
);
