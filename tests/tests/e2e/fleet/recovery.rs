//! A single machine's data goes into a cluster, and from that one's backup into another. Only the last
//! has a node, since a node takes long to join.

use super::{NODE_TIMEOUT, TURN, assert_secret_is_added, grant_with_secret, small, text};
use crate::{start_counter, write_noise};
use coppice_tests::{Server, cluster::Cluster};
use rustix::process::Signal;
use serde_json::json;
use std::{thread, time::Duration};

const CERTIFICATE_LIFETIME: Duration = Duration::from_secs(20);

#[test]
fn a_paused_sandbox_and_a_secret_survive_a_migration_a_backup_and_a_restore() {
    // It needs nothing of the shared cluster but the CPUs.
    let _turn = TURN.lock();
    let mut single = Server::private();
    single.database = None;
    single.start();
    let sandbox = single.create(small(json!({ "grant": grant_with_secret(&single) })));
    let (noise, counter) = (write_noise(&sandbox, "noise", 2), start_counter(&sandbox));
    let snapshot = sandbox.snapshot();
    sandbox.post("/pause");
    let kept = sandbox.keep();

    let master_key = single.data.join("master-key");
    let mut first = Cluster::new(Some(&master_key));
    let data = single.data.to_str().unwrap().to_owned();
    assert_ne!(first.administer(&["migrate", "--data-dir", &data]).code, 0, "its server is running");
    assert!(single.stop(Signal::INT));
    first.administer(&["migrate", "--data-dir", &data]).ok();
    first.add_replica("");
    let team = first.operator.with_key(&single.key);
    assert_eq!(team.get(&format!("/sandboxes/{}", text(&kept["id"])))["state"], "paused");
    let (_, later) = team.new_key(json!({ "name": "later", "role": "admin" }));

    let folder = tempfile::tempdir().unwrap();
    let backup = folder.path().join("backup").to_str().unwrap().to_owned();
    first.administer(&["backup", &backup]).ok();
    assert_ne!(first.administer(&["restore", &backup]).code, 0, "its database is in use");
    let (empty, scratch) = (first.postgres.new_database(), folder.path().join("scratch"));
    let (scratch, mistyped) = (scratch.to_str().unwrap(), format!("{}?sslmod=require", first.database));
    for (database, arguments, cause) in [
        (&mistyped, &["backup", scratch][..], "\"sslmod\""),
        (&empty, &["backup", scratch], "holds no cluster"),
        (&empty, &["restore", &backup], "is a cluster's store"),
        (&empty, &["server", "--data-dir", scratch], "another database's cluster"),
    ] {
        let [api, fleet] =
            ["COPPICE_SERVER_LISTEN", "COPPICE_FLEET_LISTEN"].map(|name| (name, "127.0.0.2:0"));
        let ran = first.administer_with(&[("COPPICE_DATABASE_URL", database), api, fleet], arguments);
        assert!(ran.code != 0 && ran.stderr.contains(cause), "{arguments:?}: {}", ran.stderr);
    }
    drop(first);

    let mut second = Cluster::new(Some(&master_key));
    second.administer(&["restore", &backup]).ok();
    second.add_replica(&format!(
        "fleet.node_timeout = '{}s'\nfleet.certificate_lifetime = '{}s'",
        NODE_TIMEOUT.as_secs(),
        CERTIFICATE_LIFETIME.as_secs()
    ));
    second.operator = second.operator.with_key(&later.key);
    second.add_nodes(&["new"], "");
    thread::scope(|scope| {
        scope.spawn(|| thread::sleep(CERTIFICATE_LIFETIME));
        let sandbox = second.operator.own(&kept);
        sandbox.post("/resume");
        counter.assert_goes_on(&sandbox);
        assert_eq!(sandbox.sh("dd if=noise iflag=direct bs=1M status=none | md5sum"), noise);
        assert_secret_is_added(&sandbox);
        assert_eq!(second.operator.call("POST /store/verify", json!({})).ok()["problems"], json!([]));
    });

    // The node's first certificate has ended, so these new connections work only if it renewed and kept one.
    for daemon in [&second.replicas[0], &second.nodes[0]] {
        assert!(daemon.stop(Signal::TERM));
        daemon.start();
    }
    let restored = second.operator.insist("POST /sandboxes", json!({ "snapshot": snapshot })).ok();
    counter.assert_goes_on(&second.operator.own(&restored));
}
