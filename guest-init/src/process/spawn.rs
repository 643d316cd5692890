//! Starts one process: its user, environment, pipes or terminal, and cgroup.

use super::{Pipe, Process, cgroup::Cgroup, winsize};
use crate::{calls::failed, identity::Identity};
use coppice_guest_init::users::User;
use coppice_proto::{Code, Fault, guest};
use rustix::{
    fs::{Mode, OFlags},
    process::{Gid, Pid, Uid},
    pty::OpenptFlags,
};
use std::{
    io::{self, ErrorKind},
    os::{fd::OwnedFd, unix::process::CommandExt},
    path::Path,
    process::{Command, Stdio},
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
    let (program, arguments) =
        request.argv.split_first().ok_or_else(|| Code::InvalidArgument.because("argv is empty"))?;
    let user = User::find(identity.user_or_default(&request.user))?;
    let start = if request.workdir.starts_with('~') { "" } else { &identity.workdir };
    let mut workdir = user.expand(&Path::new(start).join(&request.workdir).to_string_lossy());
    if !workdir.is_dir() {
        if !request.workdir.is_empty() {
            return Err(Code::FileNotFound
                .because(format!("no directory {:.200} to work in", workdir.to_string_lossy())));
        }
        workdir = "/".into();
    }

    let mut command = Command::new(program);
    command.args(arguments).current_dir(workdir).env_clear().env("HOME", &user.home);
    command.envs([("USER", &user.name), ("LOGNAME", &user.name), ("SHELL", &user.shell)]);
    command
        .envs(request.terminal.map(|_| ("TERM", "xterm-256color")))
        .envs(identity.env())
        .envs(&request.env);
    let (stdin, outputs) = match request.terminal {
        Some(size) => attach_terminal(&mut command, size, &user).map_err(failed("opening a terminal"))?,
        None => attach_pipes(&mut command, request.stdin, &user).map_err(failed("opening pipes"))?,
    };

    let (entrance, has_terminal) =
        (cgroup.entrance().map_err(failed("the cgroup"))?, request.terminal.is_some());
    let in_child = move || {
        rustix::io::write(&entrance, b"0")?;
        // The child must not inherit PID 1's shield or its priority.
        rustix::io::write(
            rustix::fs::open(c"/proc/self/oom_score_adj", OFlags::WRONLY, Mode::empty())?,
            b"0",
        )?;
        rustix::process::setpriority_process(None, 0)?;
        rustix::process::setsid()?;
        if has_terminal {
            rustix::process::ioctl_tiocsctty(rustix::stdio::stdin())?;
        }
        user.become_on_this_thread()
    };
    // SAFETY: the closure makes only system calls. It takes no lock and allocates nothing.
    let spawned = unsafe { command.pre_exec(in_child) }.spawn();
    let child = spawned.map_err(|error| match error.kind() {
        ErrorKind::NotFound if Path::new(program).is_absolute() && Path::new(program).exists() => {
            Code::NotExecutable.because(format!("{program:.200}: its interpreter is missing"))
        }
        ErrorKind::NotFound => {
            Code::ProgramNotFound.because(format!("{program:.200}: no such program in the sandbox"))
        }
        ErrorKind::PermissionDenied => Code::NotExecutable.because(format!("{program:.200}: {error}")),
        _ => failed(program)(error),
    })?;
    Ok((Pid::from_child(&child), stdin, outputs))
}

fn attach_pipes(command: &mut Command, stdin: bool, user: &User) -> io::Result<(Option<Pipe>, Vec<Pipe>)> {
    let pipe =
        || io::pipe().and_then(|(reader, writer)| Ok((give(reader.into(), user)?, OwnedFd::from(writer))));
    let ((stdout, child_stdout), (stderr, child_stderr)) = (pipe()?, pipe()?);
    command.stdin(Stdio::null()).stdout(child_stdout).stderr(child_stderr);
    let stdin = stdin.then(pipe).transpose()?.map(|(child_stdin, writer)| {
        command.stdin(child_stdin);
        watch(writer)
    });
    Ok((stdin.transpose()?, vec![watch(stdout)?, watch(stderr)?]))
}

fn attach_terminal(
    command: &mut Command,
    size: guest::Size,
    user: &User,
) -> io::Result<(Option<Pipe>, Vec<Pipe>)> {
    let flags = OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC;
    let master = rustix::pty::openpt(flags)?;
    rustix::pty::unlockpt(&master)?;
    rustix::termios::tcsetwinsize(&master, winsize(size))?;
    let terminal = give(rustix::pty::ioctl_tiocgptpeer(&master, flags)?, user)?;
    command.stdin(terminal.try_clone()?).stdout(terminal.try_clone()?).stderr(terminal);
    let master = watch(master)?;
    Ok((Some(master.clone()), vec![master]))
}

/// The user must own its streams to open them again as `/dev/stdout` and the like.
fn give(fd: OwnedFd, user: &User) -> io::Result<OwnedFd> {
    rustix::fs::fchown(&fd, Some(Uid::from_raw(user.uid)), Some(Gid::from_raw(user.gid)))?;
    Ok(fd)
}

fn watch(fd: OwnedFd) -> io::Result<Pipe> {
    rustix::io::ioctl_fionbio(&fd, true)?;
    // SAFETY: the registration owns the descriptor.
    Ok(Rc::new(unsafe { AsyncFd::register(fd) }?))
}
