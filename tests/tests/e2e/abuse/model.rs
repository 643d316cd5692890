//! One client of the soak, which makes random calls and knows what each of its sandboxes may contain.

use crate::{small, text};
use coppice_tests::{Dice, Server, eventually, sha256};
use serde_json::{Value, json};
use std::{
    collections::BTreeMap,
    sync::atomic::{AtomicUsize, Ordering::SeqCst},
};

const PATHS: [&str; 4] = ["/var/tmp/a", "/var/tmp/b", "/dev/shm/c", "/dev/shm/d"];
const MOST_SANDBOXES: usize = 3;
const MOST_SNAPSHOTS: usize = 4;

/// Their digests, by path.
type Files = BTreeMap<String, String>;

struct Machine {
    id: String,
    /// The id of the sandbox that its tree began with.
    family: String,
    /// It has one of these. There are two after a call that failed, until it has been read.
    possible: Vec<Files>,
    /// A pause was answered, and nothing has been asked of it since.
    is_paused: bool,
    /// The count of blows from before its VM was started.
    blows: usize,
}

#[derive(Clone)]
struct Snapshot {
    id: String,
    family: String,
    files: Files,
}

pub struct Client<'a> {
    server: Server,
    name: String,
    dice: Dice,
    /// Rises before and after each kill that may lose a sandbox.
    blows: &'a AtomicUsize,
    machines: Vec<Machine>,
    snapshots: Vec<Snapshot>,
    /// How often each thing was done or met.
    pub tally: BTreeMap<&'static str, usize>,
    pub last_failure: String,
}

impl<'a> Client<'a> {
    pub fn new(server: &Server, number: u64, blows: &'a AtomicUsize) -> Client<'a> {
        let (machines, snapshots, tally, last_failure) = Default::default();
        let (server, name, dice) = (server.with_key(&server.key), number.to_string(), Dice::new(50 + number));
        Client { server, name, dice, blows, machines, snapshots, tally, last_failure }
    }

    fn count(&mut self, what: &'static str) -> usize {
        *self.tally.entry(what).and_modify(|count| *count += 1).or_insert(1)
    }

    /// `None` if it failed in any way.
    fn send(&mut self, route: &str, body: impl Into<bytes::Bytes>) -> Option<Value> {
        let reply = self.server.try_send(route, body);
        let done = reply.as_ref().filter(|it| it.status == 200).map(|it| it.json());
        if done.is_none() {
            self.last_failure = format!("{route}: {reply:?}");
        }
        done
    }

    fn call(&mut self, at: usize, route: &str, body: Value) -> Option<Value> {
        let (method, path) = route.split_once(' ').unwrap();
        self.send(&format!("{method} /sandboxes/{}{path}", self.machines[at].id), body.to_string())
    }

    fn sh(&mut self, at: usize, script: &str) -> Option<String> {
        let result = self.call(at, "POST /exec", json!({ "argv": ["sh", "-ec", script], "user": "root" }))?;
        self.last_failure = format!("{script}: {result}");
        (result["exit_code"] == 0).then(|| text(&result["stdout"]))
    }

    /// Makes one random call, and returns whether it succeeded. If not, it finds out what became of everything.
    pub fn step(&mut self) -> bool {
        let succeeded = self.try_step().is_some();
        if !succeeded {
            self.count("failed calls");
            let failure = self.last_failure.clone();
            self.mend();
            self.last_failure = failure;
        }
        succeeded
    }

    fn try_step(&mut self) -> Option<()> {
        let (count, choice) = (self.machines.len(), self.dice.below(20));
        if count == 0 || (choice < 2 && count < MOST_SANDBOXES) {
            return self.create();
        }
        let at = self.dice.below(count);
        match choice {
            2 | 3 => self.delete(at),
            4..=6 if self.rewinds_to(at).is_some() => self.rewind(at),
            _ if self.machines[at].is_paused => self.resume(at),
            7 | 8 if count < MOST_SANDBOXES => self.fork(at),
            9 => self.pause(at),
            4..=6 | 10 | 11 => self.snapshot(at),
            12 | 13 if !self.machines[at].possible[0].is_empty() => self.copy(at, false),
            14..=16 if !self.machines[at].possible[0].is_empty() => self.copy(at, true),
            _ => self.upload(at),
        }
    }

    fn check(&mut self, at: usize) -> Option<()> {
        // Sometimes from the disk, and not from the guest's cache.
        let flush = if self.dice.below(3) == 0 { "sync; echo 1 > /proc/sys/vm/drop_caches;" } else { "" };
        let printed = self.sh(at, &format!("{flush} sha256sum {} 2> /dev/null || :", PATHS.join(" ")))?;
        let lines = printed.lines().map(|line| line.split_once("  ").unwrap());
        let (found, machine) =
            (lines.map(|(digest, path)| (path.into(), digest.into())).collect(), &mut self.machines[at]);
        assert!(
            machine.possible.contains(&found),
            "{} has {found:?}, not {:?}",
            machine.id,
            machine.possible
        );
        machine.possible = vec![found];
        self.count("checks");
        Some(())
    }

    /// `files` is what the sandbox has if `change` is done, which it may be even if that fails.
    fn change(
        &mut self,
        at: usize,
        files: Files,
        change: impl FnOnce(&mut Self) -> Option<()>,
    ) -> Option<()> {
        self.machines[at].possible.push(files.clone());
        change(self)?;
        self.machines[at].possible = vec![files];
        self.check(at)
    }

    fn with(&self, at: usize, path: &str, digest: String) -> Files {
        self.machines[at].possible[0].clone().into_iter().chain([(path.into(), digest)]).collect()
    }

    fn adopt(&mut self, sandbox: &Value, family: Option<String>, files: Files, blows: usize) -> usize {
        let id = text(&sandbox["id"]);
        let family = family.unwrap_or_else(|| id.clone());
        self.machines.push(Machine { id, family, possible: vec![files], is_paused: false, blows });
        self.machines.len() - 1
    }

    fn create(&mut self) -> Option<()> {
        let from = self.snapshots.get(self.dice.below(2 * MOST_SNAPSHOTS)).cloned();
        let mut request = from.as_ref().map_or_else(small, |it| json!({ "snapshot": it.id }));
        request["labels"] = json!({ "client": self.name });
        request["grant"] = json!({ "allow": [{ "host": "api.test", "methods": ["POST"] }] });
        let (blows, (family, files)) =
            (self.blows.load(SeqCst), from.map(|it| (it.family, it.files)).unzip());
        let sandbox = self.send("POST /sandboxes", request.to_string())?;
        let at = self.adopt(&sandbox, family, files.unwrap_or_default(), blows);
        self.count("creates");
        self.check(at)
    }

    fn delete(&mut self, at: usize) -> Option<()> {
        let id = self.machines.remove(at).id;
        self.count("deletes");
        self.send(&format!("DELETE /sandboxes/{id}"), "").map(drop)
    }

    fn upload(&mut self, at: usize) -> Option<()> {
        let (path, most) = (PATHS[self.dice.below(PATHS.len())], 1 << self.dice.below(22));
        let bytes: Vec<_> = (0..self.dice.below(most)).map(|_| self.dice.below(256) as u8).collect();
        let route = format!("PUT /sandboxes/{}/files?user=root&path={path}", self.machines[at].id);
        self.count("uploads");
        self.change(at, self.with(at, path, sha256(&bytes)), |this| this.send(&route, bytes).map(drop))
    }

    /// One file over another, by a command or by way of the upstream.
    fn copy(&mut self, at: usize, is_egress: bool) -> Option<()> {
        let (files, to) = (&self.machines[at].possible[0], PATHS[self.dice.below(PATHS.len())]);
        let (from, digest) = files.clone().into_iter().nth(self.dice.below(files.len())).unwrap();
        let script = if is_egress {
            let (scheme, number) = (["http", "https"][self.dice.below(2)], self.count("egresses"));
            format!(
                "curl -sSf --data-binary @{from} -o {to}.new {scheme}://api.test/echo/soak-{}-{number}",
                self.name
            )
        } else {
            self.count("execs");
            format!("cp {from} {to}.new")
        };
        let script = format!("rm -f {to}.new; : > {to}.new; {script}; mv {to}.new {to}");
        self.change(at, self.with(at, to, digest), |this| this.sh(at, &script).map(drop))
    }

    fn snapshot(&mut self, at: usize) -> Option<()> {
        let (id, machine) = (text(&self.call(at, "POST /snapshots", json!({}))?["id"]), &self.machines[at]);
        self.snapshots.push(Snapshot {
            id,
            family: machine.family.clone(),
            files: machine.possible[0].clone(),
        });
        self.count("snapshots");
        if self.snapshots.len() > MOST_SNAPSHOTS {
            let id = self.snapshots.remove(self.dice.below(MOST_SNAPSHOTS)).id;
            self.send(&format!("DELETE /snapshots/{id}"), "")?;
        }
        self.check(at)
    }

    fn fork(&mut self, at: usize) -> Option<()> {
        let (blows, count) = (self.blows.load(SeqCst), 1 + self.dice.below(2));
        let (forked, first) = (self.call(at, "POST /fork", json!({ "count": count }))?, self.machines.len());
        for fork in forked["sandboxes"].as_array().unwrap() {
            let parent = &self.machines[at];
            self.adopt(fork, Some(parent.family.clone()), parent.possible[0].clone(), blows);
        }
        self.count("forks");
        (first..first + count).try_for_each(|at| self.check(at))
    }

    fn rewinds_to(&mut self, at: usize) -> Option<Snapshot> {
        let kin: Vec<_> = self.snapshots.iter().filter(|it| it.family == self.machines[at].family).collect();
        kin.get(self.dice.below(kin.len().max(1))).map(|it| (*it).clone())
    }

    fn rewind(&mut self, at: usize) -> Option<()> {
        let (Snapshot { id, files, .. }, blows) = (self.rewinds_to(at)?, self.blows.load(SeqCst));
        self.machines[at].is_paused = false;
        self.change(at, files, |this| {
            this.call(at, "POST /rewind", json!({ "snapshot": id }))?;
            this.machines[at].blows = blows;
            this.count("rewinds");
            Some(())
        })
    }

    fn pause(&mut self, at: usize) -> Option<()> {
        self.call(at, "POST /pause", json!({}))?;
        self.machines[at].is_paused = true;
        self.count("pauses");
        Some(())
    }

    fn resume(&mut self, at: usize) -> Option<()> {
        (self.machines[at].is_paused, self.machines[at].blows) = (false, self.blows.load(SeqCst));
        self.call(at, "POST /resume", json!({}))?;
        self.check(at)
    }

    /// Brings every sandbox back to running and checks it, and removes those that a failed call made.
    pub fn mend(&mut self) {
        let mut failure = String::new();
        eventually(&format!("client {} to have no stuck sandbox", self.name), || {
            let mended = self.try_mend();
            if mended.is_none() && failure != self.last_failure {
                failure = self.last_failure.clone();
                eprintln!("{failure:.300}");
            }
            mended
        })
    }

    fn try_mend(&mut self) -> Option<()> {
        for sandbox in self.send("GET /sandboxes", "")?["sandboxes"].as_array().unwrap() {
            if sandbox["labels"]["client"] == self.name
                && self.machines.iter().all(|it| sandbox["id"] != it.id)
            {
                self.send(&format!("DELETE /sandboxes/{}", text(&sandbox["id"])), "")?;
            }
        }
        (0..self.machines.len()).rev().try_for_each(|at| self.mend_one(at))
    }

    fn mend_one(&mut self, at: usize) -> Option<()> {
        let sandbox = self.call(at, "GET ", json!({}))?;
        assert!(!self.machines[at].is_paused || sandbox["state"] == "paused", "{sandbox}");
        match &*text(&sandbox["state"]) {
            "running" => {
                // A command outlives the call that started it.
                let listed = self.call(at, "GET /processes", json!({}))?;
                listed["processes"]
                    .as_array()
                    .unwrap()
                    .iter()
                    .all(|it| !it["exit"].is_null())
                    .then_some(())?;
                self.check(at)
            }
            "paused" => self.resume(at),
            "lost" => {
                let since = self.machines[at].blows;
                assert!(
                    since % 2 == 1 || since != self.blows.load(SeqCst),
                    "nothing was done to lose {sandbox}"
                );
                self.count("losses");
                self.machines[at].possible.clear();
                if self.rewinds_to(at).is_some() { self.rewind(at) } else { self.delete(at) }
            }
            _ => panic!("{sandbox}"),
        }
    }
}
