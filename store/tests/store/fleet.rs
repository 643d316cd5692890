//! Two pagers and a collector that share nothing but the store.

use crate::{
    peers::Pagers,
    rig::{MIB, Rig, key, noise, without},
};
use coppice_proto::{Fault, api::Collection};
use coppice_store::{
    Error, Key,
    objects::{self, Objects},
};
use std::{collections::HashMap, sync::Arc};
use tokio::{sync::OwnedSemaphorePermit, task::JoinHandle};

type StoredBytes = HashMap<String, u64>;

struct Fleet {
    one: Rig,
    two: Rig,
    collector: Rig,
}

/// A collection that is held at one of its requests.
struct Paused {
    peers: Pagers,
    held: OwnedSemaphorePermit,
    task: JoinHandle<Result<(Collection, StoredBytes), Fault>>,
}

impl Fleet {
    fn new() -> Fleet {
        let one = Rig::new();
        Fleet { two: one.reopen(), collector: one.reopen(), one }
    }

    async fn collect_until(&self, step: &str, forget: &[Key]) -> Paused {
        let (peers, held) = (Pagers::of(&[&self.one, &self.two], forget), self.collector.objects.hold(step));
        let (store, forget, own) = (self.collector.store.clone(), forget.to_vec(), peers.clone());
        let task = tokio::spawn(async move { store.collect(forget, Vec::new(), &own).await });
        self.collector.objects.wait_for(step, 1).await;
        Paused { peers, held, task }
    }

    async fn collect(&self, forget: &[Key]) -> Collection {
        self.collect_until("list ", forget).await.finish().await.unwrap()
    }

    async fn assert_stores(&self, key: &Key, content: &[u8]) {
        let rig = self.one.reopen();
        rig.assert_holds(key, content).await;
        rig.assert_clean(&key.scope).await;
        assert_eq!(rig.files("a/condemned").len(), 0);
    }
}

impl Paused {
    async fn finish(self) -> Result<Collection, Fault> {
        drop(self.held);
        let (collection, _) = self.task.await.unwrap()?;
        assert_eq!(collection.problems, []);
        Ok(collection)
    }
}

#[tokio::test]
async fn an_upload_in_flight_on_another_node_is_spared() {
    let (fleet, content) = (Fleet::new(), noise(1, MIB));
    let held = fleet.two.objects.hold("put a/snapshots");
    let storing = fleet.two.unstored(key("a", 0), &content).persist();
    fleet.two.objects.wait_for("put a/snapshots", 1).await;
    assert_eq!(fleet.collect(&[]).await.layers_deleted, 0);
    drop(held);
    storing.await.unwrap();
    fleet.assert_stores(&key("a", 0), &content).await;
}

#[tokio::test]
async fn a_candidate_that_a_writer_reuses_is_spared() {
    let (fleet, content) = (Fleet::new(), noise(1, MIB));
    fleet.one.import(key("a", 0), &content).await;
    let paused = fleet.collect_until("put a/condemned", &[key("a", 0)]).await;
    assert!(fleet.two.import(key("a", 1), &content).await < MIB as u64 / 10);
    assert_eq!(paused.finish().await.unwrap().layers_deleted, 0);
    fleet.assert_stores(&key("a", 1), &content).await;
    // The pager that gave it up takes it back.
    assert!(fleet.one.import(key("a", 2), &content).await < MIB as u64 / 10);
}

#[tokio::test]
async fn a_map_with_no_manifest_stays_while_a_node_holds_it() {
    let (fleet, content) = (Fleet::new(), noise(1, MIB));
    fleet.one.import(key("a", 0), &content).await;
    let disk = fleet.two.disk(&key("a", 0)).await;
    fleet.collect(&[key("a", 0)]).await;
    assert_eq!(fleet.collect(&[]).await.layers_deleted, 0);
    assert!(disk.read_at(0, MIB).await.unwrap() == content);
    drop(disk);
    assert_eq!(fleet.collect(&[]).await.layers_deleted, 1);
}

#[tokio::test]
async fn no_index_has_a_layer_between_its_condemnation_and_its_deletion() {
    for writer in ["had it", "loads it", "is new"] {
        let (fleet, content) = (Fleet::new(), noise(1, MIB));
        fleet.one.import(key("a", 0), &content).await;
        let (paused, new) =
            (fleet.collect_until("delete a/layers", &[key("a", 0)]).await, fleet.one.reopen());
        let rig = match writer {
            "had it" => &fleet.one,
            "loads it" => &fleet.two,
            _ => &new,
        };
        assert!(rig.import(key("a", 1), &content).await > MIB as u64);
        assert_eq!(paused.finish().await.unwrap().layers_deleted, 1);
        fleet.assert_stores(&key("a", 1), &content).await;
    }
}

#[tokio::test]
async fn a_load_that_began_earlier_does_not_bring_a_condemned_layer_back() {
    let (fleet, content) = (Fleet::new(), noise(1, MIB));
    fleet.one.import(key("a", 0), &content).await;
    let loading = fleet.two.objects.hold("get a/layers");
    let storing = fleet.two.unstored(key("a", 1), &content).persist();
    fleet.two.objects.wait_for("get a/layers", 1).await;
    let paused = fleet.collect_until("delete a/layers", &[key("a", 0)]).await;
    drop(loading);
    assert!(storing.await.unwrap() > MIB as u64);
    paused.finish().await.unwrap();
    fleet.assert_stores(&key("a", 1), &content).await;
}

#[tokio::test]
async fn nothing_is_freed_if_a_peer_restarts() {
    for (step, finishes) in [("list ", false), ("put a/condemned", true)] {
        let (fleet, content) = (Fleet::new(), noise(1, MIB));
        fleet.one.import(key("a", 0), &content).await;
        let paused = fleet.collect_until(step, &[key("a", 0)]).await;
        assert!(fleet.two.import(key("a", 1), &content).await < MIB as u64 / 10);
        paused.peers.stores.lock()[1] = fleet.two.reopen().store;
        assert_eq!(paused.finish().await.is_ok(), finishes);
        fleet.assert_stores(&key("a", 1), &content).await;
    }
}

#[tokio::test]
async fn a_snapshot_that_is_opened_as_it_is_collected_stays_readable_and_does_not_pass_for_stored() {
    let (fleet, content, stale) = (Fleet::new(), noise(1, MIB), key("public", "stale"));
    for id in ["stale", "stock", "open"] {
        fleet.one.import(key("public", id), &noise(if id == "stale" { 1 } else { 2 }, MIB)).await;
    }
    let _open = fleet.one.store.snapshot(&key("public", "open")).await.unwrap();
    let paused = fleet.collect_until("delete public/snapshots", &[]).await;
    let late = fleet.two.store.snapshot(&stale).await.unwrap();
    assert_eq!(paused.finish().await.unwrap().manifests_deleted, 1);
    assert!(late.contents.disk.read_at(0, MIB).await.unwrap() == content);
    assert!(matches!(fleet.two.image(&stale).await, Err(Error::NoSnapshot(_))));
    fleet.two.import(stale.clone(), &content).await;
    fleet.assert_stores(&stale, &content).await;
}

#[tokio::test]
async fn after_a_collection_a_pager_reads_only_new_tables_and_reuses_repacked_layers() {
    let (fleet, content) = (Fleet::new(), noise(1, 4 * MIB));
    fleet.two.import(key("a", "own"), &noise(2, MIB)).await;
    fleet.one.import(key("a", 0), &content).await;
    fleet.one.derive(&key("a", 0), key("a", 1), 0..2 * MIB).await;
    let paused = fleet.collect_until("list ", &[key("a", 0)]).await;
    drop(paused.held);
    let (collection, stored) = paused.task.await.unwrap().unwrap();
    assert_eq!((collection.layers_repacked, stored["a"] as usize), (1, fleet.one.stored("a").await));

    fleet.two.objects.log.lock().clear();
    assert!(fleet.two.import(key("a", 2), &without(&content, 0..2 * MIB)).await < MIB as u64 / 2);
    // That of the derived snapshot, and the repacked one.
    assert_eq!(fleet.two.objects.count("get a/layers"), 2);
}

#[tokio::test]
async fn a_refreshed_index_drops_a_layer_that_another_process_found_damaged() {
    let (fleet, content) = (Fleet::new(), noise(1, MIB));
    fleet.one.import(key("a", 0), &content).await;
    std::fs::write(&fleet.one.files("a/layers")[0], "damaged").unwrap();
    assert_ne!(fleet.collector.store.verify(&"a".parse().unwrap(), Vec::new()).await.unwrap().problems, []);
    fleet.one.store.refresh_index();
    assert!(fleet.one.import(key("a", 1), &content).await > MIB as u64);
}

#[tokio::test]
async fn a_volume_is_read_afresh_unless_a_newer_version_is_not_yet_durable() {
    let (fleet, volume) = (Fleet::new(), key("a", "volume"));
    let latest = async || fleet.one.store.latest(&volume).await.unwrap();
    let first = fleet.one.unstored(volume.clone(), &noise(1, MIB));
    first.persist().await.unwrap();
    assert!(Arc::ptr_eq(&latest().await, &first));
    fleet.two.import(volume.clone(), &noise(2, MIB)).await;
    assert!(latest().await.contents.disk.read_at(0, MIB).await.unwrap() == noise(2, MIB));
    let unsaved = fleet.one.unstored(volume.clone(), &noise(3, MIB));
    assert!(Arc::ptr_eq(&latest().await, &unsaved));
}

#[tokio::test]
async fn a_copy_is_whole_though_writers_go_on() {
    let (from, to, content) = (Rig::new(), Rig::new(), noise(1, 2 * MIB));
    from.store.claim("here", None).await.unwrap();
    from.objects.put("uploads/snapshots/0", "theirs".into()).await.unwrap();
    from.import(key("a", 0), &content).await;
    from.derive(&key("a", 0), key("a", 1), 0..MIB).await;
    assert_eq!(from.collect(&[key("a", 0)]).await.layers_repacked, 1);
    from.import(key("a", "volume"), &noise(2, MIB)).await;

    let held = to.objects.hold("put a/layers");
    let (source, destination) = (from.objects.clone(), to.objects.clone());
    let copying = tokio::spawn(async move { objects::copy(&*source, &*destination).await });
    to.objects.wait_for("put a/layers", 1).await;
    from.import(key("a", "volume"), &noise(3, MIB)).await;
    drop(held);
    assert!(copying.await.unwrap().unwrap() > 2 * MIB as u64);
    assert_eq!((to.objects.log.lock().last().unwrap().as_str(), to.files("uploads").len()), ("put owner", 0));
    to.store.claim("there", Some("here")).await.unwrap();
    to.assert_clean("a").await;
    to.assert_holds(&key("a", 1), &without(&content, 0..MIB)).await;
    to.assert_holds(&key("a", "volume"), &noise(2, MIB)).await;

    assert!(objects::copy(&*from.objects, &*to.objects).await.unwrap() < 3 * MIB as u64 / 2);
    to.assert_holds(&key("a", "volume"), &noise(3, MIB)).await;
    let foreign = Rig::at(tempfile::tempdir().unwrap().into(), |options| options.master_key = [8; 32]);
    foreign.store.claim("elsewhere", None).await.unwrap();
    assert!(objects::copy(&*from.objects, &*foreign.objects).await.is_err());
}
