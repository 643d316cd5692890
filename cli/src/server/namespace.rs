//! Takes an agent into the mount namespace of the pager that an earlier one left.
//!
//! A hardened unit gets a new namespace at each start, and the pager's mount is only in the old one.

use anyhow::{Context, Result};
use coppice_proto::socket;
use rustix::thread::{LinkNameSpaceType, move_into_link_name_space};
use std::{
    env,
    fs::{self, File},
    io,
    os::{fd::AsFd, unix::fs::MetadataExt},
    path::Path,
};

/// The kernel allows it only to a process that has one thread.
pub fn join_pager(work: &Path) -> Result<()> {
    // This kind of runtime starts no thread.
    let runtime = tokio::runtime::Builder::new_current_thread().enable_io().build()?;
    let peer = async { socket::connect(&coppice_store::pager::socket_path(work)).await?.peer_cred() };
    let Some(pid) = runtime.block_on(peer).ok().and_then(|peer| peer.pid()) else { return Ok(()) };
    let join = || {
        let theirs = match File::open(format!("/proc/{pid}/ns/mnt")) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(()),
            opened => opened?,
        };
        if theirs.metadata()?.ino() != fs::metadata("/proc/self/ns/mnt")?.ino() {
            let folder = env::current_dir();
            move_into_link_name_space(theirs.as_fd(), Some(LinkNameSpaceType::Mount))?;
            // That has moved it to the root, and settings may hold relative paths.
            let _ = folder.and_then(env::set_current_dir);
        }
        io::Result::Ok(())
    };
    join().with_context(|| format!("cannot enter the mount namespace of the running pager, process {pid}"))
}
