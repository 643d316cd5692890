//! The pager process: it presents snapshots as files over FUSE and stores captures.
//!
//! It is apart from the node agent so that the agent can restart under live VMs, and so that a capture
//! handed over here is finished whatever happens to the agent. It keeps no state on disk but the store:
//! if it dies, its VMs and whatever was not yet durable go with it.

mod fuse;
mod machines;
mod service;

use crate::Chunks;
use coppice_proto::{pager::pager_server::PagerServer, socket};
use fuser::{MountOption, SessionACL};
use std::{
    fs::{self, File},
    io,
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
    process::{Command, Stdio},
    sync::Arc,
};

/// A capture lists its pages, and a large guest's list is long.
const MAX_REQUEST: usize = 512 << 20;
const FUSE_THREADS: usize = 8;

pub fn socket_path(work: &Path) -> PathBuf {
    work.join("socket")
}

/// Whether the pager's mount is in this process's mount namespace.
pub fn is_mounted(work: &Path) -> bool {
    let device = |path: &Path| path.metadata().map(|metadata| metadata.dev()).ok();
    device(&work.join("mount")) != device(work)
}

/// Serves until it is told to stop. `work` holds its socket, its mount and its unnamed files.
pub fn run(work: &Path, store: &Path) -> io::Result<()> {
    fs::create_dir_all(work)?;
    let lock = File::create(work.join("lock"))?;
    lock.try_lock()?;
    // Both need privileges, and the pager works without them.
    let _ = fs::write("/proc/self/oom_score_adj", "-1000");
    let _ = rustix::process::configure_io_flusher_behavior(true);

    let mount = work.join("mount");
    unmount(&mount);
    fs::create_dir_all(&mount)?;
    let machines =
        Arc::new(machines::Machines::new(Chunks::in_directory(store.into()), work.into(), mount.clone()));
    let mut config = fuser::Config::default();
    config.mount_options = vec![MountOption::FSName("coppice".into()), MountOption::NoAtime];
    config.n_threads = Some(FUSE_THREADS);
    // Jailed VMMs run as other users. The data directory's mode keeps everyone else out.
    config.acl = if rustix::process::geteuid().is_root() { SessionACL::All } else { SessionACL::Owner };
    let _session = fuser::spawn_mount(fuse::Fuse(machines.files.clone()), &mount, &config)?;

    let service = service::Service::new(machines);
    let served = tokio::runtime::Builder::new_current_thread().enable_all().build()?.block_on(async {
        let stopped = service.stopped();
        let server = PagerServer::new(service).max_decoding_message_size(MAX_REQUEST);
        let incoming = socket::listen(&socket_path(work))?;
        socket::server()
            .serve_with_incoming_shutdown(server, incoming, stopped)
            .await
            .map_err(io::Error::other)
    });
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
