//! The agent's side of the pager: it finds the running one, or starts one.

use crate::{Result, attached::MODULES_PREFIX, failed, process::Process};
use coppice_images::Disk;
use coppice_proto::{
    Code, MAX_MESSAGE, PUBLIC_SCOPE,
    node::SnapshotKey,
    pager::{self, Empty, ImportRequest, Settings, pager_client::PagerClient},
    socket,
};
use prost::Message;
use rustix::fs::MemfdFlags;
use std::{
    fs::{self, File},
    os::{fd::AsRawFd, unix::fs::FileExt},
    path::{Path, PathBuf},
    process::{Command, Stdio},
    sync::atomic::{AtomicBool, Ordering::SeqCst},
    time::Duration,
};
use tokio::sync::Mutex;
use tonic::transport::Channel;

/// One pager process. VMs that it serves cannot outlive it.
#[derive(Clone)]
pub struct Pager {
    pub process: Process,
    client: PagerClient<Channel>,
}

pub fn key(snapshot: &SnapshotKey) -> pager::SnapshotKey {
    pager::SnapshotKey { scope: snapshot.scope.clone(), id: snapshot.id.clone() }
}

pub fn imported_id(disk: &Disk) -> String {
    format!("disk{}", disk.digest)
}

impl Pager {
    pub fn client(&self) -> PagerClient<Channel> {
        self.client.clone()
    }

    /// Puts a filesystem image in the public scope, named by its content.
    pub async fn import(&self, disk: &Disk) -> Result<SnapshotKey> {
        let snapshot = SnapshotKey { scope: PUBLIC_SCOPE.into(), id: imported_id(disk) };
        self.client()
            .import(ImportRequest { snapshot: Some(key(&snapshot)), path: disk.path.display().to_string() })
            .await?;
        Ok(snapshot)
    }

    pub async fn import_as(&self, snapshot: &SnapshotKey, image: &File) -> Result<()> {
        let path = format!("/proc/{}/fd/{}", std::process::id(), image.as_raw_fd());
        Ok(self.client().import(ImportRequest { snapshot: Some(key(snapshot)), path }).await.map(drop)?)
    }

    pub async fn persist(&self, snapshot: &SnapshotKey) -> Result<u64> {
        Ok(self.client().persist(key(snapshot)).await?.into_inner().stored_bytes)
    }

    pub async fn status(&self) -> Result<pager::PagerStatus> {
        Ok(self.client().status(Empty {}).await?.into_inner())
    }

    async fn stop(mut self) {
        // It may close the connection before it answers, and it exits only once that is closed.
        let _ = self.client.stop(Empty {}).await;
        drop(self.client);
        self.process.exited().await;
    }
}

/// The pager that works in this folder, if one does.
pub async fn connect(work: &Path) -> Option<Pager> {
    let channel = socket::channel(coppice_store::pager::socket_path(work));
    let mut client = PagerClient::new(channel).max_decoding_message_size(MAX_MESSAGE * 16);
    let pid = client.status(Empty {}).await.ok()?.into_inner().pid;
    Some(Pager { process: Process::open(pid).ok()?, client })
}

pub struct Supervisor {
    /// It is run as `PROGRAM pager WORK`.
    program: PathBuf,
    work: PathBuf,
    settings: Settings,
    current: Mutex<Option<Pager>>,
    stopped: AtomicBool,
}

impl Supervisor {
    pub fn new(program: PathBuf, work: PathBuf, settings: Settings) -> Supervisor {
        Supervisor { program, work, settings, current: Mutex::default(), stopped: false.into() }
    }

    /// A live pager.
    pub async fn get(&self) -> Result<Pager> {
        let mut current = self.current.lock().await;
        if let Some(pager) = current.as_ref().filter(|pager| !pager.process.has_exited()) {
            return Ok(pager.clone());
        }
        // One that started now would be left behind.
        if self.stopped.load(SeqCst) {
            return Err(Code::Unavailable.because("the server is stopping"));
        }
        let pager = match connect(&self.work).await {
            Some(pager) if coppice_store::pager::is_mounted(&self.work) => {
                self.keep_or_replace(pager).await?
            }
            Some(Pager { process: Process { pid, .. }, .. }) => {
                return Err(Code::StoreFailed.because(format!(
                    "the last server's pager is in another mount namespace; start with `nsenter --mount --target {pid}`, or kill {pid} and lose the running sandboxes"
                )));
            }
            None => self.start().await?,
        };
        Ok(current.insert(pager).clone())
    }

    /// It starts none.
    pub fn running(&self) -> Option<Pager> {
        self.current.try_lock().ok()?.clone()
    }

    pub async fn stop(&self) {
        self.stopped.store(true, SeqCst);
        if let Some(pager) = self.current.lock().await.take() {
            pager.stop().await;
        }
    }

    /// For a pager that an earlier agent left.
    async fn keep_or_replace(&self, pager: Pager) -> Result<Pager> {
        let status = pager.status().await?;
        let is_busy = status.machines.iter().any(|name| !name.starts_with(MODULES_PREFIX));
        let is_same_build = status.build == coppice_store::pager::build();
        if status.settings_digest == coppice_store::pager::settings_digest(&self.settings)
            && (is_busy || is_same_build)
        {
            if !is_same_build {
                tracing::info!(
                    "the pager of an earlier release stays, until the agent starts with no VM running"
                );
            }
            return Ok(pager);
        }
        if is_busy {
            return Err(Code::StoreFailed.because(
                "sandboxes were left running with other [store] settings; start with those and stop with Ctrl-C, then change them",
            ));
        }
        pager.stop().await;
        self.start().await
    }

    async fn start(&self) -> Result<Pager> {
        let log = self.work.join("log");
        let spawn = || {
            fs::create_dir_all(&self.work)?;
            let mut command = Command::new(&self.program);
            // They hold the master key, so they stay off the command line and the disk.
            let settings = File::from(rustix::fs::memfd_create("settings", MemfdFlags::CLOEXEC)?);
            settings.write_all_at(&self.settings.encode_to_vec(), 0)?;
            command.arg("pager").arg(&self.work).current_dir("/");
            command.stdin(settings).stdout(Stdio::null()).stderr(File::create(&log)?);
            Process::spawn(command)
        };
        let process = spawn().map_err(failed(Code::StoreFailed, "cannot start the pager"))?;
        loop {
            if let Some(pager) = connect(&self.work).await {
                return Ok(pager);
            }
            if tokio::time::timeout(Duration::from_millis(5), process.exited()).await.is_ok() {
                let complaint = fs::read_to_string(&log).unwrap_or_default();
                let complaint =
                    complaint.lines().next_back().unwrap_or_default().trim_start_matches("coppice: ");
                return Err(Code::StoreFailed.because(format!("the pager did not start: {complaint}")));
            }
        }
    }
}
