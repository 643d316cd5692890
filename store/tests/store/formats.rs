//! Every format that has been released must go on opening. `fixtures/README.md` says how to add one.

use crate::rig::{Rig, key, noise};
use coppice_proto::{
    node::{MachineState, Platform, Shape},
    store::{Pages, Startup},
};
use coppice_store::{Contents, Error, PAGE};
use prost::Message;
use std::{fs, path::Path};

/// In the second group of segments.
const FAR: u64 = 300 << 20;

/// Text, which compresses, and then noise, which does not.
fn base() -> Vec<u8> {
    ["coppice ".repeat(PAGE / 4).into_bytes(), noise(1, PAGE)].concat()
}

fn state() -> MachineState {
    let (vmm, version, cpu, kernel) = ["qemu", "7.2", "emulated", "6.1"].map(String::from).into();
    MachineState {
        platform: Some(Platform { vmm, version, cpu, kernel }),
        shape: Some(Shape { cpus: 2, memory_bytes: 512 << 20, disk_bytes: 8 << 30 }),
        devices: "devices".into(),
        synced: true,
        modules: "base".into(),
        modules_bytes: 12288,
    }
}

fn startup() -> Option<Startup> {
    Some(Startup {
        ram: vec![Pages { start: 0, end: 2 }],
        disk: vec![Pages { start: 1, end: 3 }],
        ..Startup::default()
    })
}

/// For a plain team and an encrypted one: a snapshot on a public base, whose first layer has been repacked.
async fn write() -> Rig {
    let first = Rig::new();
    first.store.claim("here", None).await.unwrap();
    first.import(key("public", "base"), &base()).await;
    for team in ["plain", "secret"] {
        let rig = Rig::at(first.root.clone(), |options| options.encrypt = team == "secret");
        let disk = rig.disk(&key("public", "base")).await;
        disk.write_at(FAR, &noise(2, PAGE)).await.unwrap();
        disk.write_at(2 * FAR, &noise(3, 32 * PAGE)).await.unwrap();
        rig.capture(key(team, "old"), &disk).persist().await.unwrap();
        disk.discard(2 * FAR, FAR).await.unwrap();
        let [ram, volume] =
            [4, 5].map(|seed| rig.unstored(key(team, seed), &noise(seed, PAGE)).contents.disk.clone());
        let (state, needs) = (state().encode_to_vec().into(), vec!["base".into()]);
        let contents = Contents {
            ram,
            disk: disk.seal().unwrap(),
            volumes: vec![volume],
            state,
            startup: startup(),
            needs,
        };
        rig.store.capture(key(team, "whole"), contents, Vec::new()).persist().await.unwrap();
        assert_eq!(rig.collect(&[key(team, "old")]).await.layers_repacked, 1);
    }
    first.reopen()
}

async fn check(rig: Rig) {
    rig.store.claim("here", Some("there")).await.unwrap();
    rig.collect(&[]).await;
    for team in ["plain", "secret"] {
        rig.assert_clean(team).await;
        let contents = rig.store.snapshot(&key(team, "whole")).await.unwrap().contents.clone();
        assert!(contents.disk.read_at(0, 4 * PAGE).await.unwrap() == [base(), vec![0; PAGE]].concat());
        for (image, offset, seed) in
            [(&contents.disk, FAR, 2), (&contents.ram, 0, 4), (&contents.volumes[0], 0, 5)]
        {
            assert!(image.read_at(offset, PAGE).await.unwrap() == noise(seed, PAGE));
        }
        assert_eq!(MachineState::decode(contents.state).unwrap(), state());
        assert_eq!((contents.startup, contents.needs), (startup(), vec!["base".into()]));
        // Its layers' tables are still understood, so its chunks are not stored again.
        let rig = Rig::at(rig.root.clone(), |options| options.encrypt = team == "secret");
        assert!(rig.import(key(team, "again"), &noise(2, PAGE)).await < PAGE as u64);
    }
}

#[tokio::test]
async fn every_committed_format_opens() {
    let fixtures = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures");
    let present = write().await;
    if let Some(name) = std::env::var_os("COPPICE_TEST_NEW_FIXTURE") {
        fs::create_dir(fixtures.join(&name)).unwrap();
        let mut copy = std::process::Command::new("cp");
        assert!(
            copy.arg("-r")
                .arg(present.root.path().join("."))
                .arg(fixtures.join(name))
                .status()
                .unwrap()
                .success()
        );
    }
    check(present).await;
    let folders: Vec<_> =
        fs::read_dir(fixtures).unwrap().map(|it| it.unwrap().path()).filter(|it| it.is_dir()).collect();
    assert!(!folders.is_empty());
    for folder in folders {
        check(Rig::copy_of(&folder)).await;
    }
}

#[tokio::test]
async fn a_later_format_is_refused_and_left_alone() {
    let rig = write().await;
    let (path, before) = (rig.files("plain/snapshots").remove(0), rig.stored("plain").await);
    fs::write(&path, [b"CPSNAP99", &fs::read(&path).unwrap()[8..]].concat()).unwrap();
    assert!(
        matches!(rig.image(&key("plain", "whole")).await, Err(Error::Format { format, .. }) if format == "CPSNAP99")
    );
    assert_eq!(rig.try_collect(&[], &[]).await.unwrap().problems.len(), 1);
    assert_eq!(rig.stored("plain").await, before);

    fs::write(rig.root.path().join("owner"), "coppice store 99\n").unwrap();
    assert!(matches!(rig.store.claim("here", None).await, Err(Error::Format { .. })));
}
