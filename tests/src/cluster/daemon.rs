//! A `coppice server` or `coppice node` process, with its configuration, data directory and log.

use super::Host;
use crate::{await_exit, coppice, kill_if_alive, processes_in, signal, until};
use parking_lot::Mutex;
use rustix::process::Signal;
use std::{
    fs::{self, File},
    path::{Path, PathBuf},
    process::{Child, Command, Stdio},
};

pub struct Daemon {
    pub name: String,
    pub data: PathBuf,
    pub config: PathBuf,
    /// A node has one. A replica runs beside the tests.
    host: Option<Host>,
    process: Mutex<Option<Child>>,
}

impl Daemon {
    pub(super) fn new(folder: &Path, name: &str, host: Option<Host>, settings: &str) -> Daemon {
        let (data, config) = (folder.join(name), folder.join(format!("{name}.toml")));
        fs::write(&config, settings).unwrap();
        Daemon { name: name.into(), data, config, host, process: Mutex::default() }
    }

    pub fn host(&self) -> &Host {
        self.host.as_ref().expect("only a node has a host")
    }

    /// It writes this once it serves.
    fn sign(&self) -> PathBuf {
        self.data.join(if self.host.is_some() { "ready" } else { "url" })
    }

    fn command(&self) -> Command {
        let mut command = coppice();
        match &self.host {
            // As under systemd, each agent has new mounts, and adopts VMs that were started among others.
            Some(host) => {
                let program = command.get_program().to_owned();
                command = host.command("unshare");
                command.arg("--mount").arg(program).arg("node")
            }
            None => command.arg("server"),
        };
        command.arg("--config").arg(&self.config).arg("--data-dir").arg(&self.data);
        command.env("OTEL_METRIC_EXPORT_INTERVAL", "5000");
        command
    }

    /// Does nothing if it is running, and does not wait.
    pub(super) fn spawn(&self) {
        let mut process = self.process.lock();
        if process.as_mut().is_none_or(|process| process.try_wait().unwrap().is_some()) {
            let _ = fs::remove_file(self.sign());
            let log = File::options().create(true).append(true).open(self.data.with_extension("log"));
            let mut command = self.command();
            command.stdin(Stdio::null()).stdout(Stdio::null()).stderr(log.unwrap());
            *process = Some(command.spawn().unwrap());
        }
    }

    pub fn start(&self) {
        self.spawn();
        until(&self.name, || {
            let exited = self.process.lock().as_mut().unwrap().try_wait().unwrap().is_some();
            assert!(!exited, "{} exited:\n{}", self.name, self.log());
            self.sign().exists()
        });
    }

    /// Returns whether it exited with success.
    pub fn stop(&self, by: Signal) -> bool {
        let mut process = self.process.lock().take().unwrap();
        signal(process.id(), by);
        until(&format!("{} to stop", self.name), || process.try_wait().unwrap().is_some());
        process.wait().unwrap().success()
    }

    /// Kills it with its pager and its VMs, and empties its cache.
    pub fn lose(&self) {
        if let Some(mut process) = self.process.lock().take() {
            let _ = process.kill().and_then(|()| process.wait());
        }
        let left = processes_in(&self.data);
        left.iter().for_each(|(pid, _)| kill_if_alive(*pid));
        left.iter().for_each(|(pid, _)| await_exit(*pid));
        let _ = fs::remove_dir_all(self.data.join("node/pager/cache"));
    }

    /// The pids of its VMMs, in order.
    pub fn vms(&self) -> Vec<u32> {
        let vms = processes_in(&self.data).into_iter().filter(|(_, line)| !line.contains(" pager "));
        let mut pids: Vec<_> = vms.map(|(pid, _)| pid).collect();
        pids.sort_unstable();
        pids
    }

    pub fn log(&self) -> String {
        fs::read_to_string(self.data.with_extension("log")).unwrap_or_default()
    }

    pub(super) fn show_logs(&self) {
        let pager = fs::read_to_string(self.data.join("node/pager/log")).unwrap_or_default();
        for (whose, log) in [("", self.log()), ("'s pager", pager)] {
            let lines: Vec<_> = log.lines().collect();
            let last = lines[lines.len().saturating_sub(40)..].join("\n");
            if !last.is_empty() {
                eprintln!("the end of the log of {}{whose}:\n{last}", self.name);
            }
        }
    }
}

impl Drop for Daemon {
    fn drop(&mut self) {
        self.lose();
    }
}
