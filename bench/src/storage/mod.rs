//! The store on MinIO: what snapshots cost, and what starting from nothing does.

mod images;

use crate::{TRUE, judge, meter::median, run, time};
use coppice_store::{
    Image, Key, Options, PAGE, Store,
    objects::{Objects, S3},
};
use coppice_tests::{Bucket, RUNTIME, Sandbox, Server};
use images::{LARGE, NOISE_MIB};
use serde_json::{Value, json};
use std::{path::Path, sync::Arc, time::Duration};

const MIB: f64 = (1 << 20) as f64;
const LATENCY: Duration = Duration::from_millis(20);
const ROUNDS: usize = 7;
const DEPTH: usize = 200;
const MEMORY: u64 = 1 << 30;
const CACHE_MIB: u64 = 160;

/// A server on the large image, and a second reader of its bucket.
struct Site<'a> {
    server: Server,
    bucket: Bucket,
    folder: &'a Path,
}

pub fn measure() {
    let folder = tempfile::tempdir().unwrap();
    images::cache_with_large_base(folder.path());
    let (server, bucket) = Server::on_s3("");
    let mut site = Site { server, bucket, folder: folder.path() };
    site.start();
    println!("\nThe store on MinIO, {} guests, medians of {ROUNDS}\n", coppice_tests::vmm());
    // A second argument picks one part.
    let wants = |part: &str| std::env::args().nth(2).is_none_or(|only| only == part);
    wants("start").then(|| site.lazy_start());
    wants("sizes").then(|| site.snapshot_sizes());
    wants("depth").then(|| site.depth());
    wants("cache").then(|| site.small_cache());
    wants("deduplication").then(|| site.deduplication());
}

fn shape() -> Value {
    json!({ "memory_bytes": MEMORY, "disk_bytes": LARGE + (512 << 20) })
}

impl Site<'_> {
    fn start(&mut self) {
        let mut up = self.server.up();
        up.env("XDG_CACHE_HOME", self.folder);
        self.server.start_as(up);
    }

    fn start_with_nothing(&mut self) {
        self.server.lose_node();
        self.bucket.take_log();
        self.start();
    }

    fn store(&self) -> Arc<Store> {
        let s3 = RUNTIME
            .block_on(S3::connect(&self.bucket.location(), Some(&format!("http://{}", self.bucket.address))));
        let options = Options {
            cache_folder: self.folder.join("reader"),
            cache_bytes: 1 << 30,
            encrypt: false,
            master_key: [0; 32],
        };
        Store::open(Arc::new(s3.unwrap()), options).unwrap()
    }

    /// The time to the first command, and the MiB and requests since the server started or this was last called.
    fn first_command(&self, request: &Value) -> [f64; 3] {
        let milliseconds = time(|| {
            let sandbox = self.server.create(request.clone());
            run(&sandbox, TRUE);
            sandbox
        });
        std::thread::sleep(Duration::from_millis(500));
        let log = self.bucket.take_log();
        [milliseconds, log.iter().filter_map(|it| it.answered).sum::<usize>() as f64 / MIB, log.len() as f64]
    }

    /// For each request, the medians from an empty cache and then the median time from a warm one.
    fn cold_and_warm<const N: usize>(&mut self, requests: [Value; N]) -> [([f64; 3], f64); N] {
        self.bucket.delay(LATENCY);
        let mut round = |_| {
            requests.each_ref().map(|request| {
                self.start_with_nothing();
                (self.first_command(request), median([(); 3].map(|()| self.first_command(request)[0])))
            })
        };
        let rounds: Vec<_> = (0..ROUNDS).map(&mut round).collect();
        self.bucket.delay(Duration::ZERO);
        std::array::from_fn(|index| {
            let cold = [0, 1, 2].map(|figure| median(rounds.iter().map(|round| round[index].0[figure])));
            (cold, median(rounds.iter().map(|round| round[index].1)))
        })
    }

    fn lazy_start(&mut self) {
        drop(self.server.create(shape()));
        let [([cold, fetched, requests], warm)] = self.cold_and_warm([shape()]);
        println!(
            "First command on a 2 GiB image: {cold:.0} ms from an empty cache, {fetched:.1} MiB in {requests} requests; {warm:.0} ms warm"
        );
        judge("fetched, of the image", fetched * MIB / LARGE as f64, 0.1);
        judge("empty cache over warm", cold / warm, 3.0);
    }

    fn snapshot_sizes(&self) {
        let scatter = |count: usize| {
            format!(
                "python3 -c \"import os, random; random.seed({count}); f = os.open('/noise', os.O_WRONLY); \
                 [os.pwrite(f, os.urandom(4096), 4096 * random.randrange({NOISE_MIB} * 256)) for _ in range({count})]; os.fsync(f)\""
            )
        };
        let workloads = [
            ("Nothing", "true".into()),
            ("64 MiB to RAM", "head -c 64M /dev/urandom > /dev/shm/data".into()),
            ("64 MiB to disk", "dd if=/dev/urandom of=/data bs=1M count=64 oflag=direct status=none".into()),
            (
                "2,000 files of 5 KB",
                "mkdir /files; head -c 10000000 /dev/urandom | split -b 5000 -a 4 - /files/; sync".into(),
            ),
            ("1,000 scattered blocks", scatter(1000)),
            ("10,000 scattered blocks", scatter(10_000)),
        ];
        let (sandbox, store) = (self.server.create(shape()), self.store());
        let (mut before, mut worst) = (sandbox.snapshot(), 0f64);
        let team = RUNTIME.block_on(self.bucket.objects.list("team")).unwrap()[0]
            .name
            .split('/')
            .next()
            .unwrap()
            .to_owned();
        let open = |id: &str| {
            RUNTIME
                .block_on(store.snapshot(&Key { scope: team.parse().unwrap(), id: id.parse().unwrap() }))
                .unwrap()
        };
        let stored = || self.server.get("/store")["stored_bytes"].as_u64().unwrap() as f64;
        println!(
            "\n| Written | Pages that differ, MiB | Stored, MiB | Ratio, after 1 MiB |\n|---|---|---|---|"
        );
        for (name, script) in workloads {
            sandbox.sh_as("root", &script);
            let (had, after) = (stored(), sandbox.snapshot());
            let (added, [old, new]) = (stored() - had, [&before, &after].map(|id| open(id).contents.clone()));
            let changed = differing(&old.ram, &new.ram, MEMORY)
                + differing(&old.disk, &new.disk, shape()["disk_bytes"].as_u64().unwrap());
            let ratio = (added - MIB).max(0.0) / changed;
            println!("| {name} | {:.1} | {:.1} | {ratio:.2} |", changed / MIB, added / MIB);
            (before, worst) = (after, worst.max(ratio));
        }
        judge("\nstored over changed, at worst", worst, 1.25);
    }

    fn depth(&mut self) {
        let sandbox = self.server.create(shape());
        let counter = sandbox.start("user", "n=0; while read; do echo count $((++n)); done");
        let step = |depth| {
            sandbox.sh(&format!(
                "head -c 128K /dev/urandom > {depth}; head -c 128K /dev/urandom > /dev/shm/{depth}; sync"
            ));
            sandbox.write_stdin(&counter, "", "\n").ok();
            sandbox.snapshot()
        };
        let chain: Vec<_> = (1..=DEPTH).map(step).collect();
        drop(sandbox);
        let from = |snapshot: &String| json!({ "snapshot": snapshot });
        let figures = self.cold_and_warm([from(&chain[0]), from(&chain[DEPTH - 1])]);
        println!("\n| Depth | Warm, ms | Empty cache, ms | MiB | Requests |\n|---|---|---|---|---|");
        for (depth, ([cold, fetched, requests], warm)) in [1, DEPTH].into_iter().zip(figures) {
            println!("| {depth} | {warm:.0} | {cold:.0} | {fetched:.1} | {requests} |");
        }
        judge("\ndepth 200 over depth 1, warm", figures[1].1 / figures[0].1, 1.2);
        judge("depth 200 over depth 1, empty cache", figures[1].0[0] / figures[0].0[0], 1.2);

        self.start_with_nothing();
        let restored = self.server.create(from(&chain[DEPTH - 1]));
        let process = running_process(&restored);
        restored.write_stdin(&process, "", "\n").ok();
        restored.output(&process, 0).wait_for(&format!("count {}\n", DEPTH + 1));
        println!(
            "after the node's cache and work files were deleted, the snapshot's process went on counting"
        );
    }

    fn small_cache(&mut self) {
        self.server.configure_store(&format!("{}\ncache_size = '{CACHE_MIB}MiB'", self.bucket.settings()));
        self.start_with_nothing();
        let peak = self.server.peak_cache_bytes(|| {
            let sandboxes = [(); 2].map(|()| self.server.create(shape()));
            let hashes = sandboxes.each_ref().map(|sandbox| {
                let hash = sandbox.sh(
                    "dd if=/noise iflag=direct bs=1M status=none | cksum; head -c 32M /dev/urandom > data",
                );
                sandbox.rewind(&sandbox.snapshot());
                hash
            });
            assert!(
                hashes[0] == hashes[1] && hashes[0].ends_with(&format!(" {}", NOISE_MIB << 20)),
                "{hashes:?}"
            );
        });
        let stats = self.server.get("/store");
        let stored =
            ["stored_bytes", "public_bytes"].map(|field| stats[field].as_f64().unwrap()).iter().sum::<f64>()
                / MIB;
        println!(
            "\nWith {stored:.0} MiB stored and a limit of {CACHE_MIB} MiB, the cache reached {:.1} MiB",
            peak as f64 / MIB
        );
        judge("cache over its limit", peak as f64 / MIB / CACHE_MIB as f64, 1.0);
    }

    fn deduplication(&self) {
        for largest in [64 << 10, 4 << 20] {
            let ((pair, common), store) = (images::related_pair(self.folder, largest), self.store());
            let [first, second] = pair.map(|image| {
                let key = Key {
                    scope: format!("images{largest}").parse().unwrap(),
                    id: coppice_proto::Id::random("disk"),
                };
                RUNTIME.block_on(async { store.import(key, image)?.persist().await }).unwrap() as f64 / MIB
            });
            let (largest, common) = (largest >> 10, common * 100.0);
            println!(
                "\nFiles of up to {largest} KiB, {common:.1}% in common: the first image stored {first:.1} MiB, the second {second:.1} MiB"
            );
            judge("second image over first", second / first, 0.25);
        }
    }
}

fn running_process(sandbox: &Sandbox<'_>) -> String {
    let processes = sandbox.call("GET /processes", json!({})).ok();
    processes["processes"].as_array().unwrap().iter().find(|it| it["exit"].is_null()).unwrap()["id"]
        .as_str()
        .unwrap()
        .into()
}

/// The bytes of the pages that differ. A page that was written and stayed the same does not count.
fn differing(old: &Image, new: &Image, size: u64) -> f64 {
    let piece = |offset| {
        let [old, new] = [old, new].map(|image| RUNTIME.block_on(image.read_at(offset, 8 << 20)).unwrap());
        old.chunks(PAGE).zip(new.chunks(PAGE)).filter(|(old, new)| old != new).count() * PAGE
    };
    (0..size).step_by(8 << 20).map(piece).sum::<usize>() as f64
}
