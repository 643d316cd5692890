//! What is fetched, when, and how much of it stays.

use crate::rig::{MIB, Rig, key, noise};
use coppice_proto::store::{Pages, Startup};
use coppice_store::{Contents, PAGE};
use futures_util::future::join_all;
use std::fs;

fn cache_bytes(rig: &Rig) -> usize {
    let files = fs::read_dir(rig.work.path().join("cache")).unwrap().flatten();
    files.filter_map(|file| Some(file.metadata().ok()?.len() as usize)).sum()
}

#[tokio::test]
async fn a_read_fetches_only_what_it_touches_and_concurrent_misses_make_one_request() {
    let (rig, content) = (Rig::new(), noise(1, 40 * MIB));
    rig.import(key("a", 0), &content).await;
    let rig = rig.reopen();
    let image = rig.image(&key("a", 0)).await.unwrap();
    for page in join_all((0..50).map(|_| image.read_at(MIB as u64, PAGE))).await {
        assert!(page.unwrap() == content[MIB..][..PAGE]);
    }
    // The group, the segment unless it is in the same block, and the chunk. Nothing is listed.
    assert!((2..=3).contains(&rig.objects.count("get a/layers")), "{:?}", rig.objects.log);
    assert_eq!(rig.objects.count("list"), 0);
}

#[tokio::test]
async fn reading_in_order_makes_ever_larger_requests() {
    let (rig, content) = (Rig::new(), noise(1, 16 * MIB));
    rig.import(key("a", 0), &content).await;
    let rig = rig.reopen();
    let image = rig.image(&key("a", 0)).await.unwrap();
    for (index, expected) in content.chunks(64 << 10).enumerate() {
        assert!(image.read_at(index as u64 * (64 << 10), 64 << 10).await.unwrap() == expected);
    }
    assert!(rig.objects.count("get a/layers") <= 18, "{:?}", rig.objects.log);
}

#[tokio::test]
async fn start_up_pages_come_in_a_few_large_reads() {
    let (rig, content) = (Rig::new(), noise(1, 20 * MIB));
    rig.import(key("a", 0), &content).await;
    let disk: Vec<_> = (0..100).map(|n| Pages { start: n * 50, end: n * 50 + 3 }).collect();
    let contents = Contents {
        startup: Some(Startup { disk: disk.clone(), ..Startup::default() }),
        ..rig.store.snapshot(&key("a", 0)).await.unwrap().contents.clone()
    };
    rig.store.capture(key("a", 1), contents, Vec::new()).persist().await.unwrap();

    let rig = rig.reopen();
    let snapshot = rig.store.snapshot(&key("a", 1)).await.unwrap();
    snapshot.fetch_ahead().await.unwrap();
    let requests = rig.objects.count("get");
    assert!(requests <= 7, "{:?}", rig.objects.log);
    for pages in disk {
        let bytes = snapshot.contents.disk.read_at(pages.start * PAGE as u64, 3 * PAGE).await.unwrap();
        assert!(bytes == content[pages.start as usize * PAGE..][..3 * PAGE]);
    }
    assert_eq!(rig.objects.count("get"), requests);
}

#[tokio::test(flavor = "multi_thread")]
async fn the_cache_keeps_to_its_limit_and_uploads_go_in_parallel() {
    let (limit, content) = (6 * MIB, noise(1, 64 * MIB));
    let rig = Rig::at(tempfile::tempdir().unwrap().into(), |options| options.cache_bytes = limit as u64);
    let (held, snapshot) = (rig.objects.hold("put a/layers"), rig.unstored(key("a", 0), &content));
    let storing = snapshot.persist();
    rig.objects.wait_for("put a/layers", 4).await;
    rig.assert_holds(&key("a", 0), &content).await;
    drop(held);
    storing.await.unwrap();
    for (index, expected) in content.chunks(MIB).enumerate().chain(content.chunks(MIB).enumerate()) {
        assert!(snapshot.contents.disk.read_at((index * MIB) as u64, MIB).await.unwrap() == expected);
        assert!(cache_bytes(&rig) <= limit);
    }
    assert!(cache_bytes(&rig) > limit / 2);
}

#[tokio::test]
async fn the_cache_outlives_its_process_and_is_not_trusted() {
    let (first, content) = (Rig::new(), noise(1, 3 * MIB));
    first.import(key("a", 0), &content).await;
    let cache = first.work.path().join("cache");
    let next = || Rig::at(first.root.clone(), |options| options.cache_folder = cache.clone());
    let rig = next();
    rig.assert_holds(&key("a", 0), &content).await;
    assert_eq!(rig.objects.count("get a/layers"), 0);

    for (index, file) in fs::read_dir(&cache).unwrap().enumerate() {
        fs::write(file.unwrap().path(), noise(2, if index % 2 == 0 { 256 << 10 } else { 10 })).unwrap();
    }
    next().assert_holds(&key("a", 0), &content).await;
    let rig = next();
    fs::remove_dir_all(&cache).unwrap();
    rig.assert_holds(&key("a", 0), &content).await;
}
