//! The store on a real S3 server.

use crate::{small, start_counter, write_noise};
use coppice_store::objects::{Objects, S3};
use coppice_tests::{Bucket, Dice, Fate, RUNTIME, Server, kill_if_alive, run, until};
use futures_util::{StreamExt, stream};
use rustix::process::Signal;
use serde_json::json;
use std::{collections::HashSet, thread};

const READ: &str = "dd if=data iflag=direct bs=1M status=none | md5sum";

#[test]
fn the_back_end_pages_listings_reads_ranges_and_retries_every_kind_of_failure() {
    let (bucket, mut dice) = (Bucket::new(), Dice::new(30));
    let s3 = RUNTIME
        .block_on(S3::connect(&bucket.location(), Some(&format!("http://{}/", bucket.address))))
        .unwrap();
    RUNTIME.block_on(async {
        let put = async |number| bucket.objects.put(&format!("many/{number}"), "".into()).await.unwrap();
        stream::iter(0..1005).for_each_concurrent(8, put).await;
        bucket.judge(move |_| {
            *[Fate::Drop, Fate::Refuse, Fate::Cut].get(dice.below(12)).unwrap_or(&Fate::Pass)
        });
        for _ in 0..3 {
            s3.put("a/b", "0123456789".into()).await.unwrap();
            for (range, expected) in
                [(None, "0123456789"), (Some(2..5), "234"), (Some(8..99), "89"), (Some(10..20), "")]
            {
                assert_eq!(s3.get("a/b", range).await.unwrap().unwrap(), expected);
            }
            assert_eq!(
                s3.list("a/").await.unwrap().iter().map(|it| (&*it.name, it.size)).collect::<Vec<_>>(),
                [("a/b", 10)]
            );
            s3.delete("a/b").await.unwrap();
            s3.delete("a/b").await.unwrap();
            assert_eq!(s3.get("a/b", Some(0..1)).await.unwrap(), None);
        }
        let names: HashSet<_> = s3.list("").await.unwrap().into_iter().map(|object| object.name).collect();
        assert_eq!(names, (0..1005).map(|number| format!("many/{number}")).collect());
    });
}

#[test]
fn an_encrypted_snapshot_survives_its_node_and_starts_lazily() {
    let (mut server, bucket) = Server::on_s3("encrypt = true");
    server.start();
    let sandbox = server.create(json!({}));
    let (counter, hash) = (start_counter(&sandbox), write_noise(&sandbox, "data", 48));
    let marker = sandbox.sh("head -c 32 data | base64");
    let (snapshot, sandbox) = (sandbox.snapshot(), sandbox.keep());
    server.lose_node();

    server.start();
    bucket.take_log();
    server.create(json!({})).sh("true");
    let (log, stats) = (bucket.take_log(), server.get("/store"));
    let fetched: usize = log.iter().filter_map(|it| it.answered).sum();
    assert!(
        fetched < stats["public_bytes"].as_u64().unwrap() as usize / 3 && log.len() < 60,
        "{fetched} {log:?}"
    );
    assert!(log.iter().all(|it| it.range.is_some() || it.object.contains("/snapshots/")), "{log:?}");

    let sandbox = server.own(&sandbox);
    assert_eq!(sandbox.state(), "lost");
    sandbox.rewind(&snapshot);
    counter.assert_goes_on(&sandbox);
    assert!(
        server.get("/store")["fetched_bytes"].as_u64().unwrap() - stats["fetched_bytes"].as_u64().unwrap()
            < 40 << 20
    );
    assert_eq!(sandbox.sh(READ), hash);

    let marker = base64::Engine::decode(&base64::prelude::BASE64_STANDARD, marker).unwrap();
    for object in RUNTIME.block_on(bucket.objects.list("team")).unwrap() {
        let bytes = RUNTIME.block_on(bucket.objects.get(&object.name, None)).unwrap().unwrap();
        assert_eq!(memchr::memmem::find(&bytes, &marker), None, "{object:?}");
    }
}

#[test]
fn sandboxes_work_with_ten_times_more_data_than_cache() {
    let (mut server, _bucket) = Server::on_s3("cache_size = '24MiB'");
    server.start();
    // Booting the template makes one snapshot that is larger than the whole cache.
    let sandbox = server.create(small());
    let peak = server.peak_cache_bytes(|| {
        let take = || {
            sandbox.call("POST /snapshots", json!({ "no_wait": true })).ok()["id"]
                .as_str()
                .unwrap()
                .to_owned()
        };
        let versions = [(); 28].map(|()| (write_noise(&sandbox, "data", 4), take()));
        sandbox.snapshot();
        let stats = server.get("/store");
        assert!(
            stats["stored_bytes"].as_u64().unwrap() + stats["public_bytes"].as_u64().unwrap() > 240 << 20,
            "{stats}"
        );
        for (hash, snapshot) in versions.into_iter().step_by(5) {
            sandbox.rewind(&snapshot);
            assert_eq!(sandbox.sh(READ), hash);
        }
    });
    assert!((12 << 20..=24 << 20).contains(&peak), "{peak}");
}

#[test]
fn an_outage_stalls_reads_and_snapshots_and_then_all_recovers() {
    let (mut server, bucket) = Server::on_s3("cache_size = '32MiB'");
    server.start();
    let reader = server.create(small());
    let old = write_noise(&reader, "data", 72);
    reader.rewind(&reader.snapshot());
    let (doomed, writer) = (reader.fork(1).remove(0), server.create(small()));
    write_noise(&writer, "data", 20);
    until("the uploads", || server.get("/snapshots")["snapshots"][1]["durable"] == true);
    let take = |request| writer.call("POST /snapshots", request).ok();

    let mut dice = Dice::new(31);
    bucket.judge(move |_| [Fate::Drop, Fate::Refuse][dice.below(2)]);
    let (reading, _) = (reader.start("user", READ), doomed.start("user", READ));
    let first = take(json!({ "no_wait": true }));
    thread::scope(|scope| {
        let second = scope.spawn(|| take(json!({ "no_wait": true })));
        until("the outage to show", || server.send("GET //readyz", &[], "").status == 503);
        server.cli(&["store", "gc"]).fails(1, "cannot ");
        assert_eq!(doomed.call("DELETE", json!({})).status, 200);
        // The first fills the uploads' share of the cache, so even a snapshot that would not wait has to.
        assert!(!second.is_finished());
        assert_eq!(server.get(&format!("/snapshots/{}", first["id"].as_str().unwrap()))["durable"], false);
        bucket.judge(|_| Fate::Pass);
    });
    let mut output = reader.output(&reading, 0);
    assert_eq!((&output.finish()["exit"]["exit_code"], output.text().trim()), (&json!(0), &*old));

    // A snapshot whose manifest cannot be written is not answered.
    let new = write_noise(&writer, "data", 1);
    bucket.judge(|it| {
        if it.method == "PUT" && it.object.contains("/snapshots/") { Fate::Refuse } else { Fate::Pass }
    });
    let snapshot = thread::scope(|scope| {
        let taking = scope.spawn(|| writer.snapshot());
        until("the outage to show", || server.send("GET //readyz", &[], "").status == 503);
        assert!(!taking.is_finished());
        bucket.judge(|_| Fate::Pass);
        taking.join().unwrap()
    });
    writer.rewind(&snapshot);
    assert_eq!(writer.sh("dd if=data iflag=direct bs=1M count=1 status=none | md5sum"), new);
    server.cli(&["store", "verify"]).ok();
}

#[test]
fn removing_a_writer_says_so_if_its_volume_was_not_saved() {
    let (mut server, bucket) = Server::on_s3("");
    server.start();
    server.cli(&["volume", "create", "data", "--size", "64m"]).ok();
    let run = |script| server.cli(&["run", "-v", "data:/data", "--", "sh", "-c", script]);
    run("echo saved > /data/note").ok();
    let pager = server.pager();
    bucket
        .judge(move |it| if it.method == "PUT" { (kill_if_alive(pager), Fate::Drop).1 } else { Fate::Pass });
    run("echo unsaved > /data/note").fails(125, "volume_not_saved");
    bucket.judge(|_| Fate::Pass);
    assert_eq!(run("cat /data/note").ok(), "saved");

    // An outage that only a refused call has seen ends with it.
    bucket.judge(|_| Fate::Refuse);
    server.cli(&["store", "stats"]).fails(1, "SlowDown");
    bucket.judge(|_| Fate::Pass);
    assert_eq!(server.send("GET //readyz", &[], "").status, 200);
}

#[test]
fn wrong_settings_are_named_and_a_store_is_never_swapped_unnoticed() {
    let (mut server, bucket) = Server::on_s3("");
    let refuses = |server: &Server, settings: &str, saying: &str| {
        server.configure_store(settings);
        run(&mut server.up(), b"").fails(1, saying);
    };
    run(server.up().env("AWS_SECRET_ACCESS_KEY", "wrong"), b"").fails(1, "SignatureDoesNotMatch");
    refuses(&server, &bucket.settings().replace("s3://bucket", "s3://absent"), "NoSuchBucket");
    refuses(&server, "url = 's3://bucket'\nendpoint = 'http://127.0.0.1:1'", "Connection refused");
    refuses(&server, "url = 's3://bucket'\nendpoint = '127.0.0.1:9000'", "http://");
    refuses(&server, "url = 'gs://bucket'", "s3://BUCKET/PREFIX");
    refuses(&server, "cache_size = '1m'", "at least 16MiB");

    server.configure_store(&bucket.settings());
    let config = server.folder.path().join("config.toml");
    let report = server.cli(&["doctor", "--self-test", "--config", config.to_str().unwrap()]).ok();
    assert!(report.contains("can be listed"), "{report}");
    // The self-test has not taken the store for its own.
    server.start();
    let port = bucket.address.port();
    let script = format!("curl -sS -m 20 -o /dev/null http://api.test:{port}/ || true");
    server.cli(&["run", "--allow", &format!("api.test:{port}"), "--", "sh", "-c", &script]).ok();
    until("the gate to refuse the store", || {
        server.records("verdict=deny").iter().any(|it| it["port"] == port)
    });
    server.stop(Signal::INT);
    refuses(&server, "", "kept its snapshots in s3://");
    refuses(&Server::private(), &bucket.settings(), "another master-key");
}
