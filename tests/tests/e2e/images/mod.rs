//! Images from a real builder and a real registry, and broken ones.

use crate::restart::holdings;
use coppice_tests::{Ran, Registry, Sandbox, Server, TOKEN, Upstream, run, sha256, until};
use serde_json::{Value, json};
use std::{fs, process::Command, sync::LazyLock};
use tempfile::TempDir;

/// Prints all about each file under `data`, in the image and in the reference alike.
const DESCRIBE: &str = r#"cd "$0"
    busybox find data | busybox sort | while read -r path; do
        busybox stat -c '%n %f %u:%g %h %N' "$path"
        [ ! -f "$path" ] || { busybox stat -c '%s %Y' "$path"; busybox md5sum "$path"; }
        getfattr --no-dereference --dump --match - --encoding hex "$path"
    done"#;

/// A folder in which `make.sh`'s functions make images.
pub struct Workshop(TempDir);

impl Workshop {
    pub fn new() -> Workshop {
        Workshop(tempfile::tempdir().unwrap())
    }

    #[track_caller]
    pub fn sh(&self, script: &str) -> String {
        let mut bash = Command::new("bash");
        bash.arg("-c").arg(format!("{}\n{script}", include_str!("make.sh"))).current_dir(&self.0);
        run(bash.env("REGISTRY", &Registry::shared().open), b"").ok()
    }

    /// `template build`, with these words, in this folder.
    pub fn build(&self, server: &Server, words: &str) -> Ran {
        run(server.command(&["template", "build"]).args(words.split(' ')).current_dir(&self.0), b"")
    }

    pub fn write(&self, path: &str, content: &str) {
        fs::create_dir_all(self.0.path().join(path).with_file_name("")).unwrap();
        fs::write(self.0.path().join(path), content).unwrap();
    }
}

fn trusting_the_registry() -> Server {
    let mut server = Server::private();
    fs::write(
        server.folder.path().join("upstream.pem"),
        Registry::shared().certificate() + Upstream::shared().authority(),
    )
    .unwrap();
    server.start();
    server
}

pub fn server() -> &'static Server {
    static SERVER: LazyLock<Server> = LazyLock::new(trusting_the_registry);
    &SERVER
}

pub fn image(name: &str) -> String {
    format!("{}/{name}", Registry::shared().open)
}

/// Builds without booting, and returns the build as it ended.
fn pull(server: &Server, image: &str) -> Value {
    finish(server, &server.call("POST /builds", json!({ "image": image })).ok())
}

pub fn finish(server: &Server, build: &Value) -> Value {
    let log = server.send(&format!("GET /builds/{}/logs", build["id"].as_str().unwrap()), &[], "").body;
    let last = String::from_utf8_lossy(&log).lines().next_back().unwrap().to_owned();
    serde_json::from_str::<Value>(&last).unwrap()["build"].take()
}

#[track_caller]
pub fn assert_failed(build: &Value, code: &str, saying: &str) {
    assert!(
        build["error"]["code"] == code && build["error"]["message"].as_str().unwrap().contains(saying),
        "{build}"
    );
}

#[track_caller]
pub fn printed(sandbox: &Sandbox<'_>, argv: &[&str]) -> String {
    let result = sandbox.exec(json!({ "argv": argv })).ok();
    assert_eq!(result["exit_code"], 0, "{result}");
    result["stdout"].as_str().unwrap().trim().into()
}

#[test]
fn an_image_equals_a_reference_unpack_and_shares_its_layers() {
    let (server, shop) = (server(), Workshop::new());
    shop.sh("awkward; push awkward; umoci unpack --image oci:awkward reference
        change awkward taller sh -c 'echo more > more'; push taller --dest-compress-format zstd");
    let reference =
        run(Command::new("sh").args(["-c", DESCRIBE]).arg(shop.0.path().join("reference/rootfs")), b"").ok();
    for expected in [
        "security.capability=0x010000020a2",
        "data/two 81a4 0:0 3",
        "data/emptied/new",
        "user.note=0x0a00ff0a",
    ] {
        assert!(reference.contains(expected), "{expected} is not in {reference}");
    }
    assert!(!reference.contains("data/gone") && !reference.contains("emptied/old"));
    let sandbox = server.create(json!({ "image": image("awkward") }));
    assert_eq!(printed(&sandbox, &["sh", "-c", DESCRIBE, "/"]), reference);

    // The chain is of what the layers hold, however they are compressed.
    let taller = pull(server, &image("taller"));
    assert_eq!((&taller["steps_cached"], &taller["steps_run"]), (&json!(3), &json!(1)), "{taller}");
    let template = server.get(&format!("/templates/{}", taller["template"].as_str().unwrap()));
    assert_eq!(template["names"], json!([image("taller")]));

    // A copy out of an image keeps as much.
    shop.write(
        "Dockerfile",
        &format!("FROM {}\nCOPY --from={} /data /copy/data", image("taller"), image("awkward")),
    );
    shop.build(server, "copied --file Dockerfile").ok();
    assert_eq!(
        printed(&server.create(json!({ "template": "copied" })), &["sh", "-c", DESCRIBE, "/copy"]),
        reference
    );
}

#[test]
fn a_scratch_image_with_one_binary_and_a_numeric_user_runs_as_it_says() {
    let (server, shop) = (server(), Workshop::new());
    shop.sh("umoci new --image oci:lone
        change lone lone sh -c 'cp /bin/busybox . && install -d -o 4242 work run/own'
        umoci config --image oci:lone --config.user 4242:7 --config.workingdir /work --config.env 'SAID=a $b' --config.env PATH=/
        push lone; umoci config --image oci:lone --config.workingdir /not/there --tag homeless; push homeless");
    let run = server.cli(&["run", "--image", &image("lone"), "--", "busybox", "id"]);
    assert!(run.stderr.contains("unpacking layer 1 of 1"), "{run:?}");
    assert_eq!(run.ok(), "uid=4242 gid=7 groups=7");

    let sandbox = server.create(json!({ "image": image("lone:latest"), "env": { "OWN": "1" } }));
    sandbox.put("note", "put");
    let script = r#"echo "$SAID $OWN $PWD $PATH $(busybox cat note)"; echo > /run/own/pid; busybox grep -c BEGIN "$SSL_CERT_FILE""#;
    let said = printed(&sandbox, &["busybox", "sh", "-ec", script]);
    let (said, roots) = said.split_once('\n').unwrap();
    assert!(said == "a $b 1 /work / put" && roots.parse::<u32>().unwrap() > 50, "{said} {roots}");
    assert_eq!(printed(&sandbox.fork(1)[0], &["busybox", "pwd"]), "/work");
    assert_eq!(
        printed(&server.create(json!({ "image": image("homeless") })), &["busybox", "pwd"]),
        "/not/there"
    );
}

#[test]
fn registries_are_reached_with_passwords_tokens_redirects_and_indexes() {
    let (server, shop, registry) = (server(), Workshop::new(), Registry::shared());
    shop.sh("small private; push private; small guarded; push guarded --format v2s2; small ours; small theirs
        umoci config --image oci:theirs --architecture arm64; umoci config --image oci:ours --config.env CHOSEN=1
        index both arm64=theirs amd64=ours");
    let both = pull(server, &image("both"));
    assert_eq!(
        server.get(&format!("/templates/{}", both["template"].as_str().unwrap()))["env"]["CHOSEN"],
        "1"
    );
    let digest = shop.sh("manifest both | sha256sum | cut -c-64");
    assert_eq!(pull(server, &image(&format!("both@sha256:{digest}")))["template"], both["template"]);
    assert_failed(&pull(server, &image("both:none")), "image_not_found", "has no none in that repository");

    let guarded = format!("{}/guarded", registry.basic);
    assert_failed(
        &pull(server, &guarded),
        "image_not_found",
        "secret set NAME --host basic.test --as basic:USER",
    );
    server.set_secret("a-wrong-login --host basic.test --as basic:ann", "open");
    assert_failed(&pull(server, &guarded), "image_not_found", "refuses each secret");
    server.set_secret("login --host basic.test --as basic:ann", "sesame");
    assert_eq!(pull(server, &guarded)["steps_run"], 1);

    // A secret goes to a token server only for a registry that it lists too.
    let private = format!("{}/private", registry.token);
    server.set_secret("tokens --host api.test --as basic:git", &TOKEN);
    assert_failed(&pull(server, &private), "image_not_found", "--host token.test --host api.test");
    server.set_secret("tokens --host api.test --host token.test --as basic:git", &TOKEN);
    let build = pull(server, &private);
    assert_eq!((&build["state"], &build["steps_run"]), (&json!("ready"), &json!(1)), "{build}");
    let audit = server.get(&format!("/audit?sandbox={}", build["id"].as_str().unwrap()));
    let secrets_to = |host: &str| {
        let requests = audit["decisions"]
            .as_array()
            .unwrap()
            .iter()
            .filter(|it| it["host"] == host && it["kind"] == "http");
        requests.map(|it| it["secret"].as_str()).collect::<Vec<_>>()
    };
    assert_eq!((secrets_to("api.test"), secrets_to("other.test")), (vec![Some("tokens")], vec![None, None]));
    // The server's own port is closed to a registry's name, as to a guest.
    assert_failed(
        &pull(server, &format!("http://{}/own", server.address)),
        "permission_denied",
        "Coppice's own",
    );
}

#[test]
fn layouts_saved_images_and_root_tars_load() {
    let (server, shop) = (server(), Workshop::new());
    shop.sh("small layout; small saved; small packed; small root
        copy oci:oci:saved docker-archive:saved.tar:saved:1; gzip saved.tar; copy oci:oci:packed oci-archive:packed.tar
        tar -C bundle/rootfs -cJf root.tar.xz .; cp oci/index.json junk");
    let sources = [
        ("layout", "--archive oci --ref layout"),
        ("saved", "--archive saved.tar.gz"),
        ("packed", "--archive packed.tar"),
        ("root", "--tar root.tar.xz"),
    ];
    for (name, source) in sources {
        shop.build(server, &format!("loaded:{name} {source}")).ok();
        assert_eq!(
            printed(&server.create(json!({ "template": format!("loaded:{name}") })), &["cat", "name"]),
            name
        );
    }
    shop.write("Dockerfile", "FROM loaded:root\nUSER 9\nCMD [\"busybox\", \"httpd\", \"-f\"]");
    shop.build(server, "-t served -t served:too --start-entrypoint --ready-port 80 .").ok();
    server
        .cli(&["template", "rm", server.get("/templates/served")["id"].as_str().unwrap()])
        .fails(1, "has several names");
    shop.build(server, "x --archive oci").fails(1, "choose one of its images with --ref");
    shop.build(server, "x --tar packed.tar").fails(1, "use --archive");
    shop.build(server, "x --archive junk").fails(1, "not a tar");
}

#[test]
fn a_hostile_or_broken_image_is_refused_and_leaves_nothing() {
    let (server, shop) = (trusting_the_registry(), Workshop::new());
    shop.sh(r#"small sound; echo x > x; : > empty.tar
        tar -Pcf climbs.tar --transform 's,^,a/../../,' x
        tar -cf wipes.tar --transform 's,x,bin/.wh...,' x
        truncate -s 700M zeros; tar -c zeros | gzip -1 > bomb.tar.gz
        python3 -c 'import sys, tarfile; i = tarfile.TarInfo("huge"); i.size = 1 << 50; sys.stdout.buffer.write(i.tobuf())' > huge.tar
        { tar -c x; head -c 40M /dev/zero; } | gzip -1 > trailer.tar.gz
        tar -c -C bundle/rootfs . | gzip | head -c 100000 > cut.tar.gz || true
        umoci tag --image oci:sound climbing; umoci raw add-layer --image oci:climbing climbs.tar; push climbing
        umoci config --image oci:sound --architecture arm64 --tag foreign; push foreign; index alien arm64=foreign
        change sound damaged touch damaged; push damaged"#);
    for (source, saying) in [
        ("wipes.tar", "climbs out of its directory"),
        ("bomb.tar.gz --disk 600m", "does not fit on a disk of 600 MiB"),
        ("huge.tar", "does not fit on a disk of 65536 MiB"),
        ("trailer.tar.gz", "follow the tar's end"),
        ("cut.tar.gz", "/bin/busybox"),
        ("empty.tar", "the tar is empty"),
    ] {
        shop.build(&server, &format!("bad --tar {source}")).fails(1, saying);
    }
    let manifest: Value = serde_json::from_str(&shop.sh("manifest damaged")).unwrap();
    let blob = Registry::shared().stored(manifest["layers"][1]["digest"].as_str().unwrap());
    fs::write(&blob, fs::read(&blob).unwrap().into_iter().rev().collect::<Vec<_>>()).unwrap();
    for (name, saying) in [
        ("climbing", "layer 2 of 2: the path \"a/../../x\" climbs out"),
        ("damaged", "has the digest"),
        ("foreign", "it is for linux/arm64"),
        ("alien", "it is for linux/arm64"),
    ] {
        let reply = server.call("POST /sandboxes", json!({ "image": image(name) }));
        assert_failed(&reply.json(), "invalid_image", saying);
    }

    // An image that claims another's layer must not get its own cached under that name.
    let upload = |bytes: Vec<u8>| {
        let digest = format!("sha256:{}", sha256(&bytes));
        assert_eq!(server.send(&format!("PUT /blobs/{digest}"), &[], "other").code(), "invalid_argument");
        server.send(&format!("PUT /blobs/{digest}"), &[], bytes).ok()["digest"].take()
    };
    let config = upload(
        json!({ "rootfs": { "diff_ids": [format!("sha256:{}", sha256(b"theirs"))] } }).to_string().into(),
    );
    let layer = upload(shop.sh("tar -c x").into());
    let build =
        server.call("POST /builds", json!({ "names": ["bad"], "config": config, "layers": [layer] })).ok();
    assert_failed(&finish(&server, &build), "invalid_image", "and the image says sha256:");

    server.cli(&["store", "gc"]).ok();
    let stats = server.get("/store");
    assert_eq!((&stats["manifests"], &stats["stored_bytes"]), (&json!(0), &json!(0)));
    assert!(server.get("/templates")["templates"].as_array().unwrap().iter().all(|it| it["stock"] == true));
    assert_eq!(fs::read_dir(server.data.join("uploads")).unwrap().count(), 0);
    until("only the pager and its mount to be left", || holdings(&server).len() == 2);
}

#[test]
fn the_disk_grows_for_a_large_layer_and_links_lead_nowhere_but_into_the_image() {
    let (server, shop) = (server(), Workshop::new());
    shop.sh(
        "small links; cd bundle/rootfs; mkdir -p real etc; ln -s ../../../../etc out; echo kept > real/file
        head -c 1M /dev/urandom > piece; for i in $(seq 480); do cat piece; done > large; md5sum large > sum
        tar -cf ../../links.tar . --transform 's,^./real/file,out/through,'; zstd -q --long ../../links.tar",
    );
    shop.build(server, "links --tar links.tar.zst").ok();
    let least = server.get("/templates/links")["least_disk_bytes"].as_u64().unwrap();
    assert!((513 << 20..1 << 30).contains(&least), "{least}");
    assert_eq!(
        server.call("POST /sandboxes", json!({ "template": "links", "disk_bytes": 512 << 20 })).code(),
        "invalid_argument"
    );
    let sandbox = server.create(json!({ "template": "links" }));
    assert_eq!(
        printed(&sandbox, &["sh", "-c", "cat /etc/through; busybox md5sum -c sum"]),
        "kept\nlarge: OK"
    );
}
