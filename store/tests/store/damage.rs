//! Damaged, missing and truncated objects.

use crate::rig::{MIB, Rig, key, noise, without};
use coppice_store::Error;
use std::{fs, path::Path};

fn flip(path: &Path, from_end: usize) {
    let mut bytes = fs::read(path).unwrap();
    let index = bytes.len() - from_end;
    bytes[index] ^= 1;
    fs::write(path, bytes).unwrap();
}

fn cut(path: &Path, length: u64) {
    fs::File::options().write(true).open(path).unwrap().set_len(length).unwrap();
}

#[tokio::test]
async fn damage_is_named_and_never_served_and_holds_up_collection_only_where_it_must() {
    type Damage = fn(&Path);
    let damages: [(&str, Damage); 8] = [
        ("a/layers", |path| flip(path, 500_000)),
        ("a/layers", |path| cut(path, 100)),
        ("a/layers", |path| cut(path, 0)),
        ("a/layers", |path| fs::remove_file(path).unwrap()),
        ("a/snapshots", |path| flip(path, 20)),
        ("a/snapshots", |path| cut(path, 5)),
        ("a/moved", |path| flip(path, 20)),
        ("a/snapshots", |path| drop(fs::copy(path.parent().unwrap().join("../../b/snapshots/0"), path))),
    ];
    let (content, original) = (noise(1, 2 * MIB), Rig::new());
    original.import(key("b", 0), &content).await;
    original.import(key("a", 0), &content).await;
    original.derive(&key("a", 0), key("a", 1), 0..MIB).await;
    original.collect(&[key("a", 0)]).await;
    for (folder, damage) in damages {
        let rig = Rig::copy_of(original.root.path());
        let path = rig.files(folder).remove(0);
        let (name, sound) =
            (format!("{folder}/{}", path.file_name().unwrap().display()), fs::read(&path).unwrap());
        damage(&path);
        let read = rig.read(&key("a", 1), 2 * MIB).await;
        assert!(
            matches!(&read, Err(Error::Damaged { object, .. }) if *object == name),
            "{name}: {:?}",
            read.err()
        );
        let problems = rig.reopen().store.verify(&"a".parse().unwrap(), Vec::new()).await.unwrap().problems;
        assert_eq!(
            problems.iter().map(|it| (&it.object, &it.affects[..])).collect::<Vec<_>>(),
            [(&name, &["1".into()][..])]
        );

        // Another team's data is freed, and a backup of the object still makes this one whole.
        let rig = rig.reopen();
        rig.try_collect(&[key("b", 0)], &[]).await.unwrap();
        assert_eq!(rig.stored("b").await, 0);
        fs::write(&path, sound).unwrap();
        rig.reopen().assert_holds(&key("a", 1), &without(&content, 0..MIB)).await;

        damage(&path);
        let rig = rig.reopen();
        rig.collect(&[key("a", 1)]).await;
        assert_eq!(rig.stored("a").await, 0);
    }
}

#[tokio::test]
async fn what_a_missing_manifest_held_is_not_collected() {
    let (rig, content) = (Rig::new(), noise(1, MIB));
    rig.import(key("a", 0), &content).await;
    let path = rig.files("a/snapshots").remove(0);
    let backup = fs::read(&path).unwrap();
    fs::remove_file(&path).unwrap();
    let collection = rig.try_collect(&[], &[key("a", 0)]).await.unwrap();
    assert_eq!(collection.problems[0].object, "a/snapshots/0");
    fs::write(path, backup).unwrap();
    rig.reopen().assert_holds(&key("a", 0), &content).await;
}

#[tokio::test]
async fn verification_reads_past_the_cache_and_nothing_is_deduplicated_against_damage() {
    let (rig, content) = (Rig::new(), noise(1, MIB));
    rig.import(key("a", 0), &content).await;
    flip(&rig.files("a/layers")[0], 500_000);
    let problems =
        rig.store.verify(&"a".parse().unwrap(), vec!["gone".parse().unwrap()]).await.unwrap().problems;
    assert_eq!(problems.iter().map(|it| it.affects.concat()).collect::<Vec<_>>(), ["0", "gone"]);
    assert_eq!(problems[1].object, "a/snapshots/gone");

    for rig in [Rig::copy_of(rig.root.path()), rig] {
        assert!(rig.import(key("a", 1), &content).await > MIB as u64);
        rig.reopen().assert_holds(&key("a", 1), &content).await;
    }
}
