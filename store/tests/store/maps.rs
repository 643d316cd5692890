//! Page maps against a plain byte array, and what they cost.

use crate::rig::{MIB, Rig, key, noise};
use coppice_store::{Error, PAGE};
use proptest::{
    collection::vec,
    prelude::*,
    test_runner::{Config, RngSeed, TestRunner},
};

/// Several segments, which lie across the boundary of two groups.
const SIZE: usize = 5 * MIB;
const START: u64 = 254 << 20;

#[derive(Clone, Debug)]
enum Step {
    /// Seed 0 writes zeros.
    Write(usize, usize, usize),
    Discard(usize, usize),
    Capture {
        persist: bool,
    },
    Rewind(usize),
    Remove(usize),
    Collect,
}

fn step() -> impl Strategy<Value = Step> {
    let range = || {
        let aligned = (0..SIZE / PAGE, 1..600usize).prop_map(|(page, count)| (page * PAGE, count * PAGE));
        prop_oneof![aligned, (0..SIZE, 0..20_000usize)]
            .prop_map(|(offset, length)| (offset, length.min(SIZE - offset)))
    };
    prop_oneof![
        6 => (range(), 0..4usize).prop_map(|((offset, length), seed)| Step::Write(offset, length, seed)),
        2 => range().prop_map(|(offset, length)| Step::Discard(offset, length)),
        4 => prop::bool::weighted(0.7).prop_map(|persist| Step::Capture { persist }),
        1 => any::<usize>().prop_map(Step::Rewind),
        2 => any::<usize>().prop_map(Step::Remove),
        2 => Just(Step::Collect),
    ]
}

#[test]
fn every_snapshot_reads_as_the_disk_did() {
    // Each case moves megabytes. The `proptest!` macro would let `PROPTEST_CASES` override this share of it.
    let config = Config {
        cases: Config::default().cases / 8,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..Config::default()
    };
    let (inputs, runtime) = (
        (vec(step(), 1..40), (0..SIZE - 9000, 0..9000usize), any::<bool>()),
        tokio::runtime::Runtime::new().unwrap(),
    );
    TestRunner::new(config)
        .run(&inputs, |(steps, probe, encrypt)| runtime.block_on(check(steps, probe, encrypt)))
        .unwrap();
}

async fn check(steps: Vec<Step>, probe: (usize, usize), encrypt: bool) -> Result<(), TestCaseError> {
    let rig = Rig::at(tempfile::tempdir().unwrap().into(), |options| options.encrypt = encrypt);
    let mut model = [noise(9, 3 * MIB), vec![0; 2 * MIB]].concat();
    rig.import(key("public", "empty"), &[]).await;
    let mut disk = rig.disk(&key("public", "empty")).await;
    disk.write_at(START, &model).await.unwrap();
    rig.capture(key("public", "base"), &disk).persist().await.unwrap();
    let (mut expected, mut unstored, mut removed) = (Vec::new(), Vec::new(), Vec::new());
    for (number, step) in steps.into_iter().enumerate() {
        match step {
            Step::Write(offset, length, seed) => {
                let data = if seed == 0 { vec![0; length] } else { noise(seed, length) };
                disk.write_at(START + offset as u64, &data).await.unwrap();
                model[offset..][..length].copy_from_slice(&data);
            }
            Step::Discard(offset, length) => {
                disk.discard(START + offset as u64, length as u64).await.unwrap();
                model[offset..][..length].fill(0);
            }
            Step::Capture { persist } => {
                let snapshot = rig.capture(key("team", number), &disk);
                expected.push((snapshot.key.clone(), model.clone()));
                if persist {
                    snapshot.persist().await.unwrap();
                } else {
                    unstored.push(snapshot);
                }
            }
            Step::Rewind(index) if !expected.is_empty() => {
                let (key, content) = &expected[index % expected.len()];
                (disk, model) = (rig.disk(key).await, content.clone());
            }
            Step::Remove(index) if !expected.is_empty() => {
                removed.push(expected.remove(index % expected.len()).0)
            }
            Step::Collect => drop(rig.collect(&std::mem::take(&mut removed)).await),
            _ => {}
        }
        prop_assert!(
            disk.read_at(START + probe.0 as u64, probe.1).await.unwrap() == model[probe.0..][..probe.1]
        );
    }
    prop_assert!(disk.read_at(START, SIZE).await.unwrap() == model);
    for snapshot in unstored {
        snapshot.persist().await.unwrap();
    }
    let reopened = rig.reopen();
    for (key, content) in &expected {
        for rig in [&rig, &reopened] {
            prop_assert!(rig.image(key).await.unwrap().read_at(START, SIZE).await.unwrap() == *content);
        }
    }
    reopened.assert_clean("team").await;
    Ok(())
}

#[tokio::test]
async fn cost_follows_change_and_zeros_cost_nothing() {
    let rig = Rig::new();
    rig.import(key("a", 0), &noise(1, 32 * MIB)).await;
    let disk = rig.disk(&key("a", 0)).await;
    disk.write_at(1 << 20, &noise(2, PAGE)).await.unwrap();
    disk.write_at(1 << 30, &vec![0; 8 * MIB]).await.unwrap();
    disk.write_at(2 << 30, &noise(3, 8 * MIB)).await.unwrap();
    disk.discard(2 << 30, 400 << 30).await.unwrap();
    assert!(rig.capture(key("a", 1), &disk).persist().await.unwrap() < 2 * PAGE as u64);
}

#[tokio::test]
async fn unrelated_images_share_their_files_inside_a_team_and_after_a_restart() {
    let file = |seed: usize| {
        let mut bytes = noise(seed, 1000 + seed * 7919 % 60_000);
        bytes.resize(bytes.len().next_multiple_of(PAGE), 0);
        bytes
    };
    let first: Vec<_> = (0..300).flat_map(file).collect();
    // In another order, and with every tenth replaced.
    let second: Vec<_> =
        (0..300).map(|n| n * 7 % 300).flat_map(|n| file(if n % 10 == 0 { n + 300 } else { n })).collect();
    let rig = Rig::new();
    let whole = rig.import(key("a", 0), &first).await;
    let rig = rig.reopen();
    assert!(rig.import(key("a", 1), &second).await < whole / 7);
    assert!(rig.import(key("b", 0), &first).await > whole * 99 / 100);
    rig.reopen().assert_holds(&key("a", 1), &second).await;
}

#[tokio::test]
async fn encrypted_layers_hide_their_content_and_still_deduplicate() {
    let (content, root) = (noise(1, 2 * MIB), std::sync::Arc::new(tempfile::tempdir().unwrap()));
    let shows_content = |rig: &Rig, scope: &str| {
        let layers =
            rig.files(&format!("{scope}/layers")).into_iter().map(|path| std::fs::read(path).unwrap());
        layers.into_iter().any(|layer| layer.windows(32).any(|window| *window == content[100..132]))
    };
    let rig = Rig::at(root.clone(), |options| options.encrypt = true);
    rig.import(key("a", 0), &content).await;
    assert!(
        Rig::at(root.clone(), |options| options.encrypt = true).import(key("a", 1), &content).await < 8000
    );
    let plain = rig.reopen();
    plain.import(key("b", 0), &content).await;
    assert_eq!([shows_content(&rig, "a"), shows_content(&rig, "b")], [false, true]);
    plain.assert_holds(&key("a", 1), &content).await;

    rig.store.claim("here", None).await.unwrap();
    let stranger = Rig::at(root, |options| options.master_key = [8; 32]);
    assert!(matches!(stranger.read(&key("a", 0), PAGE).await, Err(Error::Damaged { .. })));
    assert!(stranger.store.claim("here", None).await.unwrap_err().to_string().contains("another master-key"));
}

#[tokio::test]
async fn a_snapshot_that_failed_to_store_stays_readable_and_is_stored_later() {
    let (rig, content) = (Rig::new(), noise(1, 20 * MIB));
    let snapshot = rig.unstored(key("a", 0), &content);
    *rig.objects.changes_left.lock() = 1;
    assert!(matches!(snapshot.persist().await, Err(Error::Objects(_))));
    rig.assert_holds(&key("a", 0), &content).await;
    assert!(matches!(rig.reopen().read(&key("a", 0), 1).await, Err(Error::NoSnapshot(_))));

    *rig.objects.changes_left.lock() = usize::MAX;
    snapshot.persist().await.unwrap();
    rig.reopen().assert_holds(&key("a", 0), &content).await;
}
