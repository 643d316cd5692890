//! Mounts the filesystems in the volume slots.

use crate::calls::failed;
use coppice_guest_init::{ext4, users::User};
use coppice_proto::{Code, Fault, guest::Mount};
use rustix::mount::{self, MountFlags};
use std::{fs, io, os::unix::fs::chown, path::Path};

pub fn mount(slot: usize, path: &Path, read_only: bool) -> io::Result<()> {
    let flags = if read_only { MountFlags::RDONLY } else { MountFlags::empty() };
    fs::create_dir_all(path)?;
    Ok(mount::mount(ext4::volume_device(slot)?, path, "ext4", flags, ext4::OPTIONS)?)
}

/// A volume that has never been used becomes an empty directory of `user`'s.
pub fn mount_for(user: &str, slot: usize, request: &Mount) -> Result<(), Fault> {
    let (path, doing) = (Path::new(&request.path), format!("cannot mount a volume at {}", request.path));
    if path.exists() && !path.is_dir() {
        return Err(Code::InvalidArgument.because(format!("{doing}: it is not a directory")));
    }
    mount(slot, path, request.read_only).map_err(failed(&doing))?;
    if fs::read_dir(path).is_ok_and(|entries| entries.count() == 1)
        && fs::remove_dir(path.join("lost+found")).is_ok()
    {
        let user = User::find(user)?;
        chown(path, Some(user.uid), Some(user.gid)).map_err(failed(doing))?;
    }
    Ok(())
}
