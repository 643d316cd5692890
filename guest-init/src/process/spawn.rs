//! Starts one process: its user, environment, pipes or terminal, and cgroup.

use super::{
    Pipe, Process,
    cgroup::Cgroup,
    exec::{Exec, Failure},
    winsize,
};
use crate::{
    calls::failed,
    identity::{Identity, c_text, variable},
};
use coppice_guest_init::users::User;
use coppice_proto::{Code, Fault, guest};
use rustix::{
    process::{Gid, Pid, Uid},
    pty::OpenptFlags,
};
use std::{
    ffi::CString,
    fs::File,
    io::{self, ErrorKind},
    os::{
        fd::{AsFd, OwnedFd},
        unix::ffi::OsStrExt,
    },
    path::Path,
    rc::Rc,
};
use tokio::io::unix::AsyncFd;

/// Of each of the arguments, the variables and the directory.
const LISTED_BYTES: usize = 1024;

/// Returns the process and its output: stdout, then stderr unless it has a terminal.
pub fn spawn(
    request: &guest::Start,
    identity: &Identity,
    cgroup: Cgroup,
) -> Result<(Process, Vec<Pipe>), Fault> {
    let (pid, stdin, outputs) = launch(request, identity, &cgroup).inspect_err(|_| _ = cgroup.remove())?;
    let mut room = LISTED_BYTES;
    let argv = request.argv.iter().map_while(|argument| {
        let kept = &argument[..argument.floor_char_boundary(room.checked_sub(1)?)];
        room -= kept.len() + 1;
        Some(kept.to_owned())
    });
    let mut env_bytes = 0;
    let env = request.env.iter().take_while(|(name, value)| {
        env_bytes += name.len() + value.len() + 8;
        env_bytes <= LISTED_BYTES
    });
    let listed = guest::Process {
        id: request.id.clone(),
        pid: pid.as_raw_pid() as u32,
        argv: argv.collect(),
        exit: None,
        has_terminal: request.terminal.is_some(),
        tag: request.tag.clone(),
        env: env.map(|(name, value)| (name.clone(), value.clone())).collect(),
        workdir: request.workdir[..request.workdir.floor_char_boundary(LISTED_BYTES)].into(),
    };
    let process = Process {
        listed,
        pid,
        cgroup: Rc::new(cgroup),
        stdin: stdin.into(),
        stdin_offset: Default::default(),
        output: Rc::default(),
        reaped: Default::default(),
        killed_by_us: false.into(),
    };
    Ok((process, outputs))
}

fn launch(
    request: &guest::Start,
    identity: &Identity,
    cgroup: &Cgroup,
) -> Result<(Pid, Option<Pipe>, Vec<Pipe>), Fault> {
    let program = request.argv.first().ok_or_else(|| Code::InvalidArgument.because("argv is empty"))?;
    let user = identity.find_user(&request.user)?;
    let start = if request.workdir.starts_with('~') { "" } else { &identity.workdir };
    let workdir = user.expand(&Path::new(start).join(&request.workdir).to_string_lossy());
    let c_workdir = c_text(&[workdir.as_os_str().as_bytes()])?;

    let home = user.home.to_string_lossy();
    let defaults = [("HOME", &*home), ("USER", &user.name), ("LOGNAME", &user.name), ("SHELL", &user.shell)];
    let own = (defaults.into_iter().chain(request.terminal.map(|_| ("TERM", "xterm-256color"))))
        .filter(|(name, _)| !identity.env.contains_key(*name) && !request.env.contains_key(*name))
        .chain(request.env.iter().map(|(name, value)| (&**name, &**value)))
        .map(|(name, value)| variable(name, value))
        .collect::<Result<Vec<_>, _>>()?;
    let inherited = identity.env.iter().filter(|(name, _)| !request.env.contains_key(*name));
    let argv = request.argv.iter().map(|it| c_text(&[it.as_bytes()])).collect::<Result<Vec<_>, _>>()?;
    let path = match request.env.get("PATH") {
        Some(path) => path.as_bytes(),
        None => identity.env.get("PATH").map_or(&[][..], |it| &it.as_bytes()["PATH=".len()..]),
    };

    let Streams { theirs, stdin, outputs } = match request.terminal {
        Some(size) => terminal(size, &user).map_err(failed("opening a terminal"))?,
        None => pipes(request.stdin, &user).map_err(failed("opening pipes"))?,
    };
    let folder = cgroup.take_folder().map_err(failed("the cgroup"))?;
    let exec = Exec {
        places: &places(program, path)?,
        argv: argv.iter().map(|it| &**it).collect(),
        env: inherited.map(|(_, it)| it).chain(&own).map(|it| &**it).collect(),
        streams: theirs.each_ref().map(AsFd::as_fd),
        has_terminal: request.terminal.is_some(),
        workdirs: &[&c_workdir, c"/"][..if request.workdir.is_empty() { 2 } else { 1 }],
        user: &user,
        cgroup: folder.as_fd(),
    };
    let pid = exec.start().map_err(|failure| match failure {
        Failure::Cloning(error) => failed("starting a process")(error),
        Failure::Workdir => {
            Code::FileNotFound.because(format!("no directory {:.200} to work in", workdir.to_string_lossy()))
        }
        Failure::Program(error) => unstarted(program, error),
    })?;
    Ok((pid, stdin, outputs))
}

fn unstarted(program: &str, error: io::Error) -> Fault {
    match error.kind() {
        ErrorKind::NotFound if Path::new(program).is_absolute() && Path::new(program).exists() => {
            Code::NotExecutable.because(format!("{program:.200}: its interpreter is missing"))
        }
        ErrorKind::NotFound => {
            Code::ProgramNotFound.because(format!("{program:.200}: no such program in the sandbox"))
        }
        ErrorKind::PermissionDenied => Code::NotExecutable.because(format!("{program:.200}: {error}")),
        ErrorKind::ArgumentListTooLong => {
            Code::TooLarge.because("argv and the environment together are over the limit of 2 MiB")
        }
        _ => failed(program)(error),
    }
}

/// Where a shell would look for it.
fn places(program: &str, path: &[u8]) -> Result<Vec<CString>, Fault> {
    if program.is_empty() || program.contains('/') {
        return Ok(vec![c_text(&[program.as_bytes()])?]);
    }
    let inside =
        |folder: &[u8]| c_text(&[if folder.is_empty() { b"." } else { folder }, b"/", program.as_bytes()]);
    path.split(|byte| *byte == b':').map(inside).collect()
}

struct Streams {
    theirs: [OwnedFd; 3],
    stdin: Option<Pipe>,
    outputs: Vec<Pipe>,
}

fn pipes(has_stdin: bool, user: &User) -> io::Result<Streams> {
    let pipe =
        || io::pipe().and_then(|(reader, writer)| Ok((give(reader.into(), user)?, OwnedFd::from(writer))));
    let ((stdout, their_stdout), (stderr, their_stderr)) = (pipe()?, pipe()?);
    let (their_stdin, stdin) = match has_stdin {
        true => pipe().and_then(|(reader, writer)| Ok((reader, Some(watch(writer)?))))?,
        false => (File::open("/dev/null")?.into(), None),
    };
    let outputs = vec![watch(stdout)?, watch(stderr)?];
    Ok(Streams { theirs: [their_stdin, their_stdout, their_stderr], stdin, outputs })
}

fn terminal(size: guest::Size, user: &User) -> io::Result<Streams> {
    let flags = OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC;
    let master = rustix::pty::openpt(flags)?;
    rustix::pty::unlockpt(&master)?;
    rustix::termios::tcsetwinsize(&master, winsize(size))?;
    let terminal = give(rustix::pty::ioctl_tiocgptpeer(&master, flags)?, user)?;
    let (theirs, master) = ([terminal.try_clone()?, terminal.try_clone()?, terminal], watch(master)?);
    Ok(Streams { theirs, stdin: Some(master.clone()), outputs: vec![master] })
}

/// The user must own its streams to open them again as `/dev/stdout` and the like.
fn give(fd: OwnedFd, user: &User) -> io::Result<OwnedFd> {
    rustix::fs::fchown(&fd, Some(Uid::from_raw(user.uid)), Some(Gid::from_raw(user.gid)))?;
    Ok(fd)
}

pub(super) fn watch(fd: OwnedFd) -> io::Result<Pipe> {
    rustix::io::ioctl_fionbio(&fd, true)?;
    // SAFETY: the registration owns the descriptor.
    Ok(Rc::new(unsafe { AsyncFd::register(fd) }?))
}
