//! `RUN`: a command with the disk as its root. What it needs from the VM is lent by mounts, and is not in the result.

use crate::{
    disk::{self, Disk},
    tree,
};
use anyhow::{Context, Result, anyhow, bail};
use coppice_guest_init::{TRUST_BUNDLE, users::User};
use coppice_proto::builder::{Mount, Run};
use rustix::{
    fs::CWD,
    mount::{self, MountFlags, MoveMountFlags, OpenTreeFlags, UnmountFlags},
    thread::UnshareFlags,
};
use std::{
    env,
    fs::{self, File, Permissions},
    io::{self, BufRead, ErrorKind},
    os::{
        fd::OwnedFd,
        unix::{
            fs::{PermissionsExt, fchown},
            process::{CommandExt, ExitStatusExt},
        },
    },
    path::{Path, PathBuf},
    process::{Command, Stdio},
};

/// They are the same inside the step, since `/dev` is lent.
const OWN: &str = "/dev/coppice";
const SCRIPT: &str = "/dev/coppice/script";
const BUNDLE: &str = "/dev/coppice/ca.crt";
const APT_CONFIG: &str = "/dev/coppice/apt.conf";

/// A mount that has no place yet.
struct Loan {
    tree: OwnedFd,
    is_directory: bool,
    target: PathBuf,
}

impl Loan {
    fn of(path: &Path, target: &str) -> Result<Loan> {
        let flags =
            OpenTreeFlags::OPEN_TREE_CLONE | OpenTreeFlags::OPEN_TREE_CLOEXEC | OpenTreeFlags::AT_RECURSIVE;
        let tree = mount::open_tree(CWD, path, flags).with_context(|| format!("cannot mount {path:?}"))?;
        Ok(Loan { tree, is_directory: path.is_dir(), target: target.into() })
    }

    fn for_mount(index: usize, mount: &Mount, body: &mut (impl BufRead + Send)) -> Result<Loan> {
        match mount.source {
            Some(slot) => disk::inside(&disk::source(slot, body)?, || {
                Loan::of(&Path::new("/").join(&mount.path), &mount.target)
            }),
            None => {
                let path = PathBuf::from(format!("/mnt/empty{index}"));
                fs::create_dir(&path)?;
                fs::set_permissions(&path, Permissions::from_mode(0o1777))?;
                Loan::of(&path, &mount.target)
            }
        }
    }

    /// Notes in `made` what it had to make, parents first.
    fn place(&self, made: &mut Vec<PathBuf>) -> Result<()> {
        let missing: Vec<_> =
            self.target.ancestors().take_while(|it| it.symlink_metadata().is_err()).collect();
        for path in missing.into_iter().rev() {
            if path == self.target && !self.is_directory {
                File::create(path).map(drop)
            } else {
                fs::create_dir(path)
            }?;
            made.push(path.into());
        }
        // A file goes over a link itself, since `/etc/resolv.conf` is often one that leads nowhere.
        let follow =
            if self.is_directory { MoveMountFlags::MOVE_MOUNT_T_SYMLINKS } else { MoveMountFlags::empty() };
        Ok(mount::move_mount(
            &self.tree,
            "",
            CWD,
            &self.target,
            MoveMountFlags::MOVE_MOUNT_F_EMPTY_PATH | follow,
        )?)
    }
}

pub fn run(disk: &mut Disk, request: &Run, body: &mut (impl BufRead + Send)) -> Result<()> {
    disk.grow_to(request.disk_bytes)?;
    fs::create_dir(OWN)?;
    fs::copy(TRUST_BUNDLE, BUNDLE)?;
    fs::write(APT_CONFIG, format!("Acquire::https::CAInfo \"{BUNDLE}\";\n"))?;
    fs::write(SCRIPT, &request.script)?;
    fs::set_permissions(SCRIPT, Permissions::from_mode(0o755))?;
    let lent =
        ["/proc", "/sys", "/dev", "/etc/resolv.conf", "/etc/hosts"].map(|path| Loan::of(path.as_ref(), path));
    let asked = request.mounts.iter().enumerate().map(|(index, mount)| Loan::for_mount(index, mount, body));
    let loans = lent.into_iter().chain(asked).collect::<Result<Vec<_>>>()?;

    disk.enter()?;
    tree::make_directories(request.workdir.as_ref(), (0, 0))?;
    let mut made = Vec::new();
    for loan in &loans {
        loan.place(&mut made).with_context(|| format!("cannot mount on {:?}", loan.target))?;
    }
    if let Err(error) = execute(request) {
        return Err(if disk.is_full() {
            anyhow!(io::Error::from(ErrorKind::StorageFull)).context(error)
        } else {
            error
        });
    }
    // The command may have moved any of these, or filled a directory that was made for one.
    for Loan { target, is_directory, .. } in loans.into_iter().rev() {
        let flags =
            if is_directory { UnmountFlags::DETACH } else { UnmountFlags::DETACH | UnmountFlags::NOFOLLOW };
        while mount::unmount(&target, flags).is_ok() {}
    }
    for path in made.iter().rev() {
        let _ = fs::remove_dir(path).or_else(|_| fs::remove_file(path));
    }
    Ok(())
}

fn execute(request: &Run) -> Result<()> {
    let user = User::find(&request.user).map_err(|fault| anyhow!(fault.message))?;
    let (program, arguments) =
        request.argv.split_first().map_or((SCRIPT, &[][..]), |(first, rest)| (first, rest));
    let mut command = Command::new(program);
    command.args(arguments).current_dir(&request.workdir).env_clear().env("HOME", &user.home);
    if request.trust_gate {
        let variables =
            env::vars_os().filter(|(_, value)| value == TRUST_BUNDLE).map(|(name, _)| (name, BUNDLE));
        command.envs(variables).env("APT_CONFIG", APT_CONFIG);
    }
    command.envs(&request.env).stdin(Stdio::null()).stdout(io::stderr());
    // So that it can open `/dev/stdout` again.
    fchown(io::stderr(), Some(user.uid), Some(user.gid))?;

    // The command is the first process of a namespace, so nothing that it starts outlives it.
    // SAFETY: this affects only later children.
    unsafe { rustix::thread::unshare_unsafe(UnshareFlags::NEWPID) }?;
    let in_child = move || {
        mount::mount(c"proc", c"/proc", c"proc", MountFlags::NOSUID, None)?;
        user.become_on_this_thread()
    };
    // SAFETY: the closure makes only system calls.
    let status =
        unsafe { command.pre_exec(in_child) }.status().with_context(|| format!("cannot run {program:?}"))?;
    match (status.code(), status.signal()) {
        (Some(0), _) => Ok(()),
        (Some(137), _) | (_, Some(9)) => bail!("the command was killed, perhaps for lack of memory"),
        (Some(code), _) => bail!("the command exited with {code}"),
        (_, signal) => bail!("the command died of signal {}", signal.unwrap_or(0)),
    }
}
