//! Collection, beside writers and readers, and cut short at each of its steps.

use crate::{
    peers::Pagers,
    rig::{MIB, Rig, key, noise, without},
};
use coppice_store::{Contents, Error, Key};
use std::{sync::Arc, time::Duration};

const SIZE: usize = 8 * MIB;

fn start_collection(rig: &Rig, forget: Vec<Key>) -> tokio::task::JoinHandle<()> {
    let (store, peers) = (rig.store.clone(), Pagers::of(&[rig], &forget));
    tokio::spawn(async move {
        assert_eq!(store.collect(forget, Vec::new(), &peers).await.unwrap().0.problems, [])
    })
}

#[tokio::test]
async fn stored_bytes_follow_live_data_through_repeated_repacking() {
    let (rig, content) = (Rig::new(), noise(1, SIZE));
    rig.import(key("a", 0), &content).await;
    // It has read its first forward, which will go out of date.
    let bystander = rig.reopen();
    for step in 1..=3 {
        let dead = SIZE - (SIZE >> step);
        rig.derive(&key("a", step - 1), key("a", step), 0..dead).await;
        assert!(rig.collect(&[key("a", step - 1)]).await.layers_repacked > 0);
        assert!(rig.stored("a").await < (SIZE - dead) * 5 / 4);
        let last = (SIZE - step * 300_000, bystander.image(&key("a", step)).await.unwrap());
        assert!(last.1.read_at(last.0 as u64, 9).await.unwrap() == content[last.0..][..9]);
        rig.reopen().assert_holds(&key("a", step), &without(&content, 0..dead)).await;
    }
    rig.assert_clean("a").await;
    rig.collect(&[key("a", 3)]).await;
    assert_eq!(rig.stored("a").await, 0);
}

#[tokio::test]
async fn whatever_is_in_use_stays_and_a_public_snapshot_stays_while_it_is_needed() {
    let (rig, content) = (Rig::new(), noise(1, MIB));
    for (seed, id) in ["base", "modules", "stale"].into_iter().enumerate() {
        rig.import(key("public", id), &noise(seed + 1, MIB)).await;
    }
    let needs = vec!["modules".into()];
    let contents =
        Contents { needs, ..rig.store.snapshot(&key("public", "base")).await.unwrap().contents.clone() };
    rig.store.capture(key("a", 0), contents, Vec::new()).persist().await.unwrap();
    rig.import(key("a", 1), &noise(9, MIB)).await;
    let in_use = rig.disk(&key("a", 1)).await;

    rig.collect(&[key("a", 1)]).await;
    rig.capture(key("a", 2), &in_use).persist().await.unwrap();
    let rig = rig.reopen();
    rig.assert_holds(&key("a", 0), &content).await;
    rig.assert_holds(&key("a", 2), &noise(9, MIB)).await;
    rig.assert_holds(&key("public", "modules"), &noise(2, MIB)).await;
    assert_eq!((rig.files("public/snapshots").len(), rig.files("public/layers").len()), (1, 2));
}

#[tokio::test(flavor = "multi_thread")]
async fn a_snapshot_can_reuse_dead_chunks_at_any_step_of_a_collection() {
    for step in [
        "delete a/snapshots",
        "list ",
        "get a/snapshots",
        "put a/condemned",
        "delete a/layers",
        "put a/layers",
        "put a/moved",
        "delete a/condemned",
    ] {
        let (rig, content, other) = (Rig::new(), noise(1, 4 * MIB), noise(2, MIB));
        rig.import(key("a", "sparse"), &content).await;
        rig.import(key("a", "dead"), &other).await;
        rig.derive(&key("a", "sparse"), key("a", "live"), 0..3 * MIB).await;
        let held = rig.objects.hold(step);
        let collection = start_collection(&rig, vec![key("a", "sparse"), key("a", "dead")]);
        rig.objects.wait_for(step, 1).await;
        rig.objects.hold_no_more();
        let both = [&content[..], &other].concat();
        rig.import(key("a", "new"), &both).await;
        drop(held);
        collection.await.unwrap();
        rig.reopen().assert_holds(&key("a", "new"), &both).await;
        rig.assert_clean("a").await;
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn an_upload_in_flight_is_spared_and_a_removed_one_gets_no_manifest() {
    let (rig, content) = (Rig::new(), noise(1, MIB));
    let held = rig.objects.hold("put a/snapshots");
    let storing = rig.unstored(key("a", 0), &content).persist();
    rig.objects.wait_for("put a/snapshots", 1).await;
    rig.collect(&[]).await;
    drop(held);
    storing.await.unwrap();
    rig.reopen().assert_holds(&key("a", 0), &content).await;

    let held = rig.objects.hold("put a/layers");
    let storing = rig.unstored(key("a", 1), &noise(2, MIB)).persist();
    rig.objects.wait_for("put a/layers", 1).await;
    rig.collect(&[key("a", 1)]).await;
    drop(held);
    storing.await.unwrap();
    assert!(matches!(rig.reopen().image(&key("a", 1)).await, Err(Error::NoSnapshot(_))));
}

#[tokio::test]
async fn a_volume_whose_versions_could_not_be_stored_is_collected_with_no_more_writes() {
    let rig = Rig::new();
    *rig.objects.changes_left.lock() = 0;
    let versions = [1, 2].map(|seed| rig.unstored(key("a", "volume"), &noise(seed, MIB)));
    assert!(versions[1].persist().await.is_err());
    *rig.objects.changes_left.lock() = 1;
    rig.collect(&[key("a", "volume")]).await;
    *rig.objects.changes_left.lock() = usize::MAX;
    versions[1].persist().await.unwrap();
    assert_eq!(rig.objects.count("put a/snapshots"), 0);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_volume_can_be_replaced_while_it_is_being_marked() {
    let (rig, content) = (Rig::new(), noise(1, MIB));
    rig.import(key("a", "volume"), &content).await;
    let held = rig.objects.hold("list ");
    let collection = start_collection(&rig, Vec::new());
    rig.objects.wait_for("list ", 1).await;
    rig.derive(&key("a", "volume"), key("a", "snapshot"), 0..0).await;
    rig.derive(&key("a", "volume"), key("a", "volume"), 0..MIB).await;
    drop(held);
    collection.await.unwrap();
    rig.reopen().assert_holds(&key("a", "snapshot"), &content).await;
}

#[tokio::test]
async fn a_collection_can_stop_at_any_step() {
    let (original, content) = (Rig::new(), noise(1, 4 * MIB));
    original.import(key("a", 0), &content).await;
    original.derive(&key("a", 0), key("a", 1), 0..2 * MIB).await;
    original.collect(&[key("a", 0)]).await;
    // This one names the repacked layer itself, and the next leads to it through a forward.
    original.import(key("a", "direct"), &content[7 * MIB / 2..]).await;
    original.derive(&key("a", 1), key("a", 2), 0..3 * MIB).await;
    original.import(key("a", "dead"), &noise(2, MIB)).await;
    let forget = vec![key("a", 1), key("a", "dead")];
    for steps in 0.. {
        let rig = Rig::copy_of(original.root.path());
        *rig.objects.changes_left.lock() = steps;
        let finished = rig.try_collect(&forget, &[]).await.is_ok();
        // Deletions that were under way when another failed.
        tokio::time::sleep(Duration::from_millis(50)).await;
        let rig = Rig::copy_of(rig.root.path());
        rig.assert_clean("a").await;
        rig.import(key("a", "again"), &content).await;
        rig.collect(&forget).await;
        let reopened = rig.reopen();
        reopened.assert_holds(&key("a", 2), &without(&content, 0..3 * MIB)).await;
        reopened.assert_holds(&key("a", "direct"), &content[7 * MIB / 2..]).await;
        reopened.assert_holds(&key("a", "again"), &content).await;
        rig.collect(&[key("a", 2), key("a", "direct"), key("a", "again")]).await;
        assert_eq!((rig.stored("a").await, rig.files("a/condemned").len()), (0, 0));
        if finished {
            return assert!(steps >= 7, "{steps}");
        }
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn writers_readers_and_collections_run_at_once() {
    let rig =
        Arc::new(Rig::at(tempfile::tempdir().unwrap().into(), |options| options.cache_bytes = MIB as u64));
    let writer = async |rig: Arc<Rig>, writer: usize| {
        let (mut model, name) = (noise(0, 2 * MIB), |round| key("a", format!("w{writer}r{round}")));
        rig.import(name(0), &model).await;
        for round in 1..25 {
            // Few seeds, so that chunks die and come back.
            let (disk, at, data) =
                (rig.disk(&name(round - 1)).await, (round * writer) % 4 * MIB / 2, noise(round % 5, MIB / 2));
            disk.write_at(at as u64, &data).await.unwrap();
            model[at..][..data.len()].copy_from_slice(&data);
            let (stored, _) = tokio::join!(
                rig.capture(name(round), &disk).persist(),
                start_collection(&rig, vec![name(round - 1)])
            );
            stored.unwrap();
            rig.reopen().assert_holds(&name(round), &model).await;
        }
    };
    for task in [1, 2, 3].map(|number| tokio::spawn(writer(rig.clone(), number))) {
        task.await.unwrap();
    }
    rig.assert_clean("a").await;
}
