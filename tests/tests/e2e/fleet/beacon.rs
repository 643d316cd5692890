//! A process that keeps telling the world its count. The address that a call comes from says which node's copy
//! made it, so two copies that act at once cannot hide.

use super::{small, web};
use coppice_tests::{
    Sandbox, Server,
    cluster::{Daemon, WORLD, reserve},
    until,
};
use parking_lot::Mutex;
use serde_json::{Value, json};
use std::{net::IpAddr, sync::Arc};

pub struct Beacon<'a> {
    pub sandbox: Sandbox<'a>,
    pub process: String,
    calls: Arc<Mutex<Vec<(IpAddr, u64)>>>,
}

impl<'a> Beacon<'a> {
    /// It also prints each count. It has been heard by the time that this returns.
    pub fn start(server: &'a Server, placement: Value) -> Beacon<'a> {
        let (address, calls) = (reserve(WORLD), Arc::new(Mutex::new(Vec::new())));
        let (port, heard) = (address.port(), calls.clone());
        web::serve(address, move |peer, path| {
            heard.lock().push((peer, path[1..].parse().unwrap()));
            String::new()
        });
        let grant = json!({ "allow": [{ "host": "world.test", "ports": [port] }] });
        let sandbox = server.create(small(json!({ "grant": grant, "placement": placement })));
        // Under emulation, curl would take much of a CPU.
        let script = format!(
            r"while :; do
                echo $((++n))
                (exec 3<> /dev/tcp/world.test/{port}
                 printf 'GET /%s HTTP/1.1\r\nHost: world.test:{port}\r\n\r\n' $n >&3
                 read -t 5 -u 3) 2> /dev/null || :
                sleep 0.5
            done"
        );
        let beacon = Beacon { process: sandbox.start("user", &script), sandbox, calls };
        beacon.await_calls();
        beacon
    }

    pub fn await_calls(&self) {
        let before = self.calls.lock().len();
        until("more calls from a sandbox", || self.calls.lock().len() >= before + 3);
    }

    pub fn await_call_from(&self, node: &Daemon) {
        let address = node.host().world_address();
        until(&format!("a call from {}", node.name), || {
            self.calls.lock().iter().any(|call| call.0 == address)
        });
    }

    pub fn counts(&self) -> Vec<u64> {
        self.calls.lock().iter().map(|call| call.1).collect()
    }

    /// It goes on, and its calls have come from these nodes, each only after the last from the one before.
    #[track_caller]
    pub fn assert_ran_on(&self, nodes: &[&Daemon]) {
        self.await_calls();
        let mut sources: Vec<_> = self.calls.lock().iter().map(|call| call.0).collect();
        sources.dedup();
        let mut expected: Vec<_> = nodes.iter().map(|node| node.host().world_address()).collect();
        expected.dedup();
        assert_eq!(sources, expected, "{:?}", self.calls.lock());
    }

    /// It has never been taken back to an earlier state.
    #[track_caller]
    pub fn assert_only_counted_up(&self) {
        let counts = self.counts();
        assert!(counts.is_sorted_by(|earlier, later| earlier < later), "{counts:?}");
    }
}
