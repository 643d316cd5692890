//! Fuzz targets for the parsers that face a guest. `make fuzz` runs them under libFuzzer, and the test
//! here gives each a short seeded run.

mod dns;
mod hello;
mod link;

pub struct Target {
    pub name: &'static str,
    /// It panics on a fault, and returns whether the input got all the way through.
    pub run: fn(&[u8]) -> bool,
    pub seed: fn() -> Vec<u8>,
}

pub static TARGETS: [Target; 3] = [
    Target { name: "link", run: link::run, seed: link::seed },
    Target { name: "dns", run: dns::run, seed: dns::seed },
    Target { name: "hello", run: hello::run, seed: hello::seed },
];

#[cfg(test)]
mod tests {
    use super::TARGETS;
    use proptest::{
        collection::vec,
        prelude::*,
        sample::Index,
        test_runner::{Config, RngSeed, TestRunner},
    };

    #[test]
    fn each_target_takes_its_seed_and_survives_changes_to_it() {
        for target in &TARGETS {
            let (seed, cases) = ((target.seed)(), Config::default().cases * 16);
            assert!((target.run)(&seed), "{}", target.name);
            let config =
                Config { cases, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() };
            let splices = vec((any::<Index>(), 0..3usize, vec(any::<u8>(), 0..3)), 1..5);
            let ran = TestRunner::new(config).run(&splices, |splices| {
                let mut bytes = seed.clone();
                for (at, removed, added) in splices {
                    let at = at.index(bytes.len());
                    bytes.splice(at..bytes.len().min(at + removed), added);
                }
                (target.run)(&bytes);
                Ok(())
            });
            ran.expect(target.name);
        }
    }
}
