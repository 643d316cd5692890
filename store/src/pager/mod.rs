//! The pager process: it presents snapshots as files over FUSE and stores captures.
//!
//! It is apart from the node agent so that the agent can restart under live VMs, and so that a capture
//! handed over here is finished whatever happens to the agent. It keeps no state on disk but the store and a cache:
//! if it dies, its VMs and whatever was not yet durable go with it.

mod ahead;
mod files;
mod fuse;
mod machine;
mod machines;
mod room;
mod service;

use crate::Store;
use bytes::Bytes;
use coppice_proto::{
    pager::{Settings, pager_server::PagerServer},
    socket,
};
use fuser::{MountOption, SessionACL};
use prost::Message;
use std::{
    fs::{self, File},
    io::{self, Read},
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
    process::{Command, Stdio},
    sync::{Arc, LazyLock},
};
use tokio_util::sync::CancellationToken;

/// A capture lists its pages, and a large guest's list is long.
const MAX_REQUEST: usize = 512 << 20;
const FUSE_THREADS: usize = 8;
const WORKERS: usize = 4;

pub fn socket_path(work: &Path) -> PathBuf {
    work.join("socket")
}

/// Whether the pager's mount is in this process's mount namespace.
pub fn is_mounted(work: &Path) -> bool {
    let device = |path: &Path| path.metadata().map(|metadata| metadata.dev()).ok();
    device(&work.join("mount")) != device(work)
}

/// Tells whether a running pager has these settings.
pub fn settings_digest(settings: &Settings) -> Bytes {
    let settings = Settings { last_url: None, ..settings.clone() };
    blake3::hash(&settings.encode_to_vec()).as_bytes().to_vec().into()
}

/// Tells one build of the running program from another.
pub fn build() -> String {
    static BUILD: LazyLock<String> = LazyLock::new(|| {
        // This leads to the running file even once an upgrade has replaced it.
        let describe = |it: fs::Metadata| format!("{}-{}.{:09}", it.len(), it.mtime(), it.mtime_nsec());
        fs::metadata("/proc/self/exe").map(describe).unwrap_or_default()
    });
    BUILD.clone()
}

async fn open_store(settings: &Settings, work: &Path) -> crate::Result<Arc<Store>> {
    let store = Store::connect(settings, work.join("cache")).await?;
    store.claim(&settings.url, settings.last_url.as_deref()).await.map(|()| store)
}

/// Keeps a host that is short of memory from killing or stalling the pager. Only threads that start later inherit this.
pub fn protect() {
    // Both need privileges, and the pager works without them.
    let _ = fs::write("/proc/self/oom_score_adj", "-1000");
    let _ = rustix::process::configure_io_flusher_behavior(true);
}

/// Reads its settings from stdin, and serves until it is told to stop. `work` holds its socket, its
/// mount, its cache and its unnamed files.
pub fn run(work: &Path) -> io::Result<()> {
    build();
    let mut settings = Vec::new();
    io::stdin().read_to_end(&mut settings)?;
    let settings = Settings::decode(&*settings)?;
    fs::create_dir_all(work)?;
    let lock = File::create(work.join("lock"))?;
    lock.try_lock()?;

    let mount = work.join("mount");
    unmount(&mount);
    fs::create_dir_all(&mount)?;
    let runtime = tokio::runtime::Builder::new_multi_thread().worker_threads(WORKERS).enable_all().build()?;
    let store = runtime.block_on(open_store(&settings, work)).map_err(io::Error::other)?;
    let machines = Arc::new(machines::Machines::new(store, work.into(), mount.clone()));
    let mut config = fuser::Config::default();
    config.mount_options = vec![MountOption::FSName("coppice".into()), MountOption::NoAtime];
    config.n_threads = Some(FUSE_THREADS);
    // Jailed VMMs run as other users. The data directory's mode keeps everyone else out.
    config.acl = if rustix::process::geteuid().is_root() { SessionACL::All } else { SessionACL::Owner };
    let fuse = fuse::Fuse { files: machines.files.clone(), runtime: runtime.handle().clone() };
    let _session = fuser::spawn_mount(fuse, &mount, &config).map_err(|error| {
        io::Error::other(format!("cannot mount with FUSE (try `coppice doctor`): {error}"))
    })?;

    let stop = CancellationToken::new();
    let service =
        service::Service { machines, settings_digest: settings_digest(&settings), stop: stop.clone() };
    let served = runtime.block_on(async {
        let server = PagerServer::new(service).max_decoding_message_size(MAX_REQUEST);
        let incoming = socket::listen(&socket_path(work))?;
        socket::server()
            .serve_with_incoming_shutdown(server, incoming, stop.cancelled())
            .await
            .map_err(io::Error::other)
    });
    runtime.shutdown_background();
    unmount(&mount);
    served
}

/// Detaches the mount if there is one, even that of a dead pager.
fn unmount(mount: &Path) {
    if rustix::process::geteuid().is_root() {
        let _ = rustix::mount::unmount(mount, rustix::mount::UnmountFlags::DETACH);
    } else {
        let _ = Command::new("fusermount3").arg("-uz").arg(mount).stderr(Stdio::null()).status();
    }
}
