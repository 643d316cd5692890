//! Clients that create, run in, snapshot and delete sandboxes, and remember what they were promised.

use super::{small, text};
use coppice_tests::{Reply, cluster::Team, until};
use parking_lot::Mutex;
use serde_json::{Value, json};
use std::{
    sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed},
    thread,
    time::Duration,
};

const CLIENTS: usize = 2;
/// Between rounds. Each round leaves a snapshot that takes time to check.
const REST: Duration = Duration::from_secs(4);
const READ: &str = "cat on-disk /dev/shm/in-memory";
/// What a call may end in when its sandbox's node goes. A create whose answer was lost has taken its name.
const CASUALTIES: [&str; 5] = ["sandbox_lost", "node_lost", "vmm_died", "pager_died", "name_taken"];

#[derive(Clone, Copy, PartialEq)]
pub enum Weather {
    /// Clients try another replica if one does not answer, and no call may fail.
    Fair,
    /// They also retry, and give up on a sandbox that is lost.
    Foul,
}

pub struct Workload<'a> {
    team: &'a Team,
    weather: Weather,
    begun: AtomicUsize,
    /// The number of each round that reached its end.
    completed: Mutex<Vec<usize>>,
    /// Each snapshot, with the mark that is in it.
    acknowledged: Mutex<Vec<(String, String)>>,
    is_over: AtomicBool,
}

/// Whichever thread ends first, by a panic too, ends the others.
struct Ending<'a>(&'a AtomicBool);

impl Drop for Ending<'_> {
    fn drop(&mut self) {
        self.0.store(true, Relaxed);
    }
}

impl<'a> Workload<'a> {
    pub fn new(team: &'a Team, weather: Weather) -> Workload<'a> {
        let (begun, completed, acknowledged, is_over) = Default::default();
        Workload { team, weather, begun, completed, acknowledged, is_over }
    }

    /// The clients are at work before `trouble` begins, and get work done after it.
    pub fn during(&self, trouble: impl FnOnce()) {
        self.is_over.store(false, Relaxed);
        let before = self.begun.load(Relaxed);
        thread::scope(|scope| {
            let _ending = Ending(&self.is_over);
            for client in 0..CLIENTS {
                scope.spawn(move || {
                    let _ending = Ending(&self.is_over);
                    // Out of step, so that at most moments one of them is in a call.
                    thread::sleep(REST * client as u32 / CLIENTS as u32);
                    while !self.is_over.load(Relaxed) {
                        self.round();
                        thread::sleep(REST);
                    }
                });
            }
            self.await_clients(|| self.begun.load(Relaxed) > before);
            trouble();
            self.await_progress();
        });
    }

    /// Until a round that begins after now has reached its end.
    pub fn await_progress(&self) {
        let next = self.begun.load(Relaxed);
        self.await_clients(|| self.completed.lock().iter().any(|round| *round >= next));
    }

    fn await_clients(&self, holds: impl Fn() -> bool) {
        until("the clients", || {
            assert!(!self.is_over.load(Relaxed), "a client has failed");
            holds()
        });
    }

    fn send(&self, route: &str, body: Value) -> Reply {
        match self.weather {
            Weather::Fair => self.team.fail_over(route, body),
            Weather::Foul => self.team.insist(route, body),
        }
    }

    fn call(&self, route: &str, body: Value) -> Option<Value> {
        let reply = self.send(route, body);
        let is_excused = self.weather == Weather::Foul && CASUALTIES.contains(&&*reply.code());
        assert!(reply.status == 200 || is_excused, "{route}: {reply:?}");
        (!is_excused).then(|| reply.json())
    }

    fn round(&self) {
        let number = self.begun.fetch_add(1, Relaxed);
        let name = format!("round-{number}");
        let is_whole = self.work_in(&name).is_some();
        let deleted = self.send(&format!("DELETE /sandboxes/{name}"), json!({}));
        assert!(["ok", "sandbox_not_found"].contains(&&*deleted.code()), "{name}: {deleted:?}");
        self.completed.lock().extend(is_whole.then_some(number));
    }

    fn work_in(&self, name: &str) -> Option<()> {
        self.call("POST /sandboxes", small(json!({ "name": name })))?;
        let sh = |script: &str| {
            self.call(&format!("POST /sandboxes/{name}/exec"), json!({ "argv": ["sh", "-ec", script] }))
        };
        let written = sh(&format!("printf {name} | tee on-disk > /dev/shm/in-memory; sync"))?;
        assert_eq!(written["exit_code"], 0, "{written}");
        let snapshot = self.call(&format!("POST /sandboxes/{name}/snapshots"), json!({}))?;
        assert_eq!(snapshot["durable"], true, "{snapshot}");
        self.acknowledged.lock().push((text(&snapshot["id"]), name.into()));
        assert_eq!(sh(READ)?["stdout"], name.repeat(2));
        Some(())
    }

    pub fn assert_every_snapshot_restores(&self) {
        let acknowledged = self.acknowledged.lock().clone();
        assert!(!acknowledged.is_empty());
        thread::scope(|scope| {
            let shares = acknowledged.chunks(acknowledged.len().div_ceil(self.team.via.len()));
            for (share, replica) in shares.zip(&self.team.via) {
                scope.spawn(move || {
                    for (snapshot, mark) in share {
                        let restored = replica.create(json!({ "snapshot": snapshot }));
                        let script = format!("echo 3 > /proc/sys/vm/drop_caches; cd ~user; {READ}");
                        assert_eq!(restored.sh_as("root", &script), mark.repeat(2), "{snapshot}");
                    }
                });
            }
        });
    }
}
