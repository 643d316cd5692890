//! Snapshots against a plain byte array, and against damage.

use coppice_store::{Chunks, Disk, Error, Key, Overlay, PAGE, Snapshot};
use proptest::{
    collection::vec,
    prelude::*,
    test_runner::{Config, RngSeed, TestRunner},
};
use std::{fs, io::Write, path::Path, sync::Arc};

/// A little over two segments.
const SIZE: usize = 9 << 20;

fn key(scope: &str, number: usize) -> Key {
    Key { scope: scope.parse().unwrap(), id: number.to_string().parse().unwrap() }
}

fn noise(seed: u8, length: usize) -> Vec<u8> {
    let mut bytes = vec![0; length];
    blake3::Hasher::new().update(&[seed]).finalize_xof().fill(&mut bytes);
    bytes
}

fn chunks(root: &Path) -> Arc<Chunks> {
    Arc::new(Chunks::in_directory(root.into()))
}

fn import(chunks: &Arc<Chunks>, key: Key, content: &[u8]) -> (Arc<Snapshot>, u64) {
    let mut file = tempfile::tempfile().unwrap();
    file.write_all(content).unwrap();
    let snapshot = Snapshot::of_disk(chunks, key, file).unwrap();
    let stored = snapshot.persist().unwrap();
    (Arc::new(snapshot), stored)
}

fn capture(head: &Arc<Snapshot>, key: Key, disk: &Disk) -> Arc<Snapshot> {
    let no_ram = Overlay::new(tempfile::tempfile().unwrap(), []);
    Arc::new(head.child(key, no_ram, disk, "state".into()).unwrap())
}

#[derive(Clone, Debug)]
enum Step {
    /// Seed 0 writes zeros.
    Write {
        offset: usize,
        length: usize,
        seed: u8,
    },
    Capture {
        persist: bool,
    },
}

fn step() -> impl Strategy<Value = Step> {
    let aligned = (0..SIZE / PAGE, 1..400usize).prop_map(|(page, count)| (page * PAGE, count * PAGE));
    let write = (prop_oneof![aligned, (0..SIZE, 0..20_000usize)], 0..4u8)
        .prop_map(|((offset, length), seed)| Step::Write { offset, length: length.min(SIZE - offset), seed });
    prop_oneof![3 => write, 1 => any::<bool>().prop_map(|persist| Step::Capture { persist })]
}

#[test]
fn every_snapshot_reads_as_the_disk_did() {
    // Each case moves megabytes. The `proptest!` macro would let `PROPTEST_CASES` override this share of it.
    let cases = Config::default().cases / 16;
    let config =
        Config { cases, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() };
    let inputs = (vec(step(), 1..24), (0..SIZE - 9000, 0..9000usize));
    TestRunner::new(config).run(&inputs, |(steps, probe)| check(steps, probe)).unwrap();
}

fn check(steps: Vec<Step>, probe: (usize, usize)) -> Result<(), TestCaseError> {
    let root = tempfile::tempdir().unwrap();
    let mut model = noise(9, 5 << 20);
    let (mut head, _) = import(&chunks(root.path()), key("public", 0), &model);
    model.resize(SIZE, 0);
    let disk = Disk::new(head.disk.clone(), root.path()).unwrap();
    let mut expected = Vec::new();
    for step in steps {
        match step {
            Step::Write { offset, length, seed } => {
                let data = if seed == 0 { vec![0; length] } else { noise(seed, length) };
                disk.write_at(offset as u64, &data).unwrap();
                model[offset..][..length].copy_from_slice(&data);
            }
            Step::Capture { persist } => {
                head = capture(&head, key("team", expected.len()), &disk);
                if persist {
                    head.persist().unwrap();
                }
                expected.push((head.clone(), model.clone()));
            }
        }
        prop_assert!(disk.read_at(probe.0 as u64, probe.1).unwrap() == model[probe.0..][..probe.1]);
    }
    prop_assert!(disk.read_at(0, SIZE).unwrap() == model);
    for (snapshot, content) in &expected {
        prop_assert!(snapshot.disk.read_at(0, SIZE).unwrap() == *content);
    }
    // Storing the last stores all that it inherits.
    head.persist().unwrap();
    let reopened = chunks(root.path());
    for (snapshot, content) in &expected {
        let snapshot = Snapshot::open(&reopened, snapshot.key.clone()).unwrap();
        prop_assert!(snapshot.disk.read_at(0, SIZE).unwrap() == *content);
        prop_assert_eq!(&snapshot.state[..], b"state");
    }
    Ok(())
}

#[test]
fn cost_follows_change_and_deduplication_stays_inside_a_team() {
    let root = tempfile::tempdir().unwrap();
    let (chunks, content) = (chunks(root.path()), noise(1, 8 << 20));
    let (base, whole) = import(&chunks, key("a", 0), &content);
    assert!(whole > 8 << 20);

    let disk = Disk::new(base.disk.clone(), root.path()).unwrap();
    disk.write_at(1 << 20, &noise(2, PAGE)).unwrap();
    disk.write_at(1 << 30, &vec![0; 1 << 20]).unwrap();
    assert!(capture(&base, key("a", 1), &disk).persist().unwrap() < 3 * PAGE as u64);

    let shifted = [&noise(3, 5 * PAGE)[..], &content].concat();
    assert!(import(&chunks, key("a", 2), &shifted).1 < whole / 10);
    assert!(import(&chunks, key("b", 0), &content).1 > 8 << 20);
}

#[test]
fn damage_is_named_and_never_served() {
    type Damage = fn(&mut Vec<u8>);
    let damages: [(&str, Damage, &str); 3] = [
        ("layers", |bytes| bytes[100] ^= 1, "does not match its hash"),
        ("layers", |bytes| bytes.truncate(100), "no layer holds chunk"),
        ("snapshots", |bytes| bytes[20] ^= 1, "manifest a/snapshots/0"),
    ];
    for (folder, damage, expected) in damages {
        let root = tempfile::tempdir().unwrap();
        import(&chunks(root.path()), key("a", 0), &noise(1, 1 << 20));
        let path = fs::read_dir(root.path().join("a").join(folder)).unwrap().next().unwrap().unwrap().path();
        let mut bytes = fs::read(&path).unwrap();
        damage(&mut bytes);
        fs::write(&path, bytes).unwrap();
        let read = Snapshot::open(&chunks(root.path()), key("a", 0))
            .and_then(|snapshot| snapshot.disk.read_at(0, 1 << 20));
        assert!(matches!(&read, Err(Error::Damaged(why)) if why.contains(expected)), "{:?}", read.err());
    }
}

#[test]
fn a_snapshot_that_failed_to_store_stays_readable_and_is_stored_with_its_child() {
    let root = tempfile::tempdir().unwrap();
    let (base, _) = import(&chunks(root.path()), key("public", 0), &noise(1, PAGE));
    let disk = Disk::new(base.disk.clone(), root.path()).unwrap();
    disk.write_at(0, b"first").unwrap();
    let first = capture(&base, key("a", 1), &disk);
    fs::write(root.path().join("a"), "in the way").unwrap();
    assert!(matches!(first.persist(), Err(Error::Object { .. })));

    fs::remove_file(root.path().join("a")).unwrap();
    capture(&first, key("a", 2), &disk).persist().unwrap();
    let reopened = Snapshot::open(&chunks(root.path()), key("a", 2)).unwrap();
    assert_eq!(reopened.disk.read_at(0, 5).unwrap(), b"first");
}
