//! Makes a process as `vfork` does, inside its cgroup. A `fork` would copy guest-init's page tables and then
//! fault on every page that either side writes, which costs more than a short command.

use coppice_guest_init::users::User;
use rustix::process::{Pid, WaitOptions};
use std::{
    cell::Cell,
    ffi::{CStr, CString, c_char},
    io,
    os::fd::{AsRawFd, BorrowedFd},
};

const CLONE_INTO_CGROUP: u64 = 0x2_0000_0000;

pub struct Exec<'a> {
    /// Where the program may be, in order. Each has a slash.
    pub places: &'a [CString],
    pub argv: Vec<&'a CStr>,
    pub env: Vec<&'a CStr>,
    /// Stdin, stdout and stderr.
    pub streams: [BorrowedFd<'a>; 3],
    pub has_terminal: bool,
    /// The first that exists is taken.
    pub workdirs: &'a [&'a CStr],
    pub user: &'a User,
    pub cgroup: BorrowedFd<'a>,
}

pub enum Failure {
    Cloning(io::Error),
    Workdir,
    Program(io::Error),
}

/// What the child reads and writes, while its parent is suspended.
struct Shared<'a> {
    exec: &'a Exec<'a>,
    argv: Vec<*const c_char>,
    env: Vec<*const c_char>,
    failure: Cell<Option<Failure>>,
}

impl Exec<'_> {
    /// Returns once the program has taken the child's place.
    pub fn start(&self) -> Result<Pid, Failure> {
        let pointers = |all: &[&CStr]| all.iter().map(|it| it.as_ptr()).chain([std::ptr::null()]).collect();
        let shared =
            Shared { exec: self, argv: pointers(&self.argv), env: pointers(&self.env), failure: None.into() };
        // Linux's `clone_args`: the flags, the exit signal and the cgroup are the first, fifth and last.
        let mut arguments = [0_u64; 11];
        arguments[0] = (libc::CLONE_VM | libc::CLONE_VFORK) as u64 | CLONE_INTO_CGROUP;
        (arguments[4], arguments[10]) = (libc::SIGCHLD as u64, self.cgroup.as_raw_fd() as u64);
        let result: i64;
        // SAFETY: the child shares this stack, and only calls a function that never returns, so it writes
        // nothing above the stack pointer but `shared.failure`. This thread is suspended until the child has
        // its own memory or has exited. guest-init has no signal handler that could run in it.
        unsafe {
            std::arch::asm!(
                "syscall",
                "test rax, rax",
                "jnz 2f",
                "mov rdi, rdx",
                "call {child}",
                "2:",
                child = sym child,
                inout("rax") libc::SYS_clone3 => result,
                in("rdi") &arguments,
                in("rsi") size_of_val(&arguments),
                in("rdx") &shared,
                clobber_abi("C"),
            );
        }
        let refused = || Failure::Cloning(io::Error::from_raw_os_error(-result as i32));
        let pid = Pid::from_raw(result.max(0) as i32).ok_or_else(refused)?;
        let Some(failure) = shared.failure.take() else { return Ok(pid) };
        // Until then it is in its cgroup, which could not be removed.
        let _ = rustix::process::waitpid(Some(pid), WaitOptions::empty());
        Err(failure)
    }

    /// The child must not keep PID 1's priority, session, user or blocked signals.
    fn leave_init(&self) -> io::Result<()> {
        rustix::stdio::dup2_stdin(self.streams[0])?;
        rustix::stdio::dup2_stdout(self.streams[1])?;
        rustix::stdio::dup2_stderr(self.streams[2])?;
        rustix::process::setpriority_process(None, 0)?;
        rustix::process::setsid()?;
        if self.has_terminal {
            rustix::process::ioctl_tiocsctty(rustix::stdio::stdin())?;
        }
        // SAFETY: all zeros is the empty set, which the call only reads.
        unsafe { libc::sigprocmask(libc::SIG_SETMASK, &std::mem::zeroed(), std::ptr::null_mut()) };
        self.user.become_on_this_thread()
    }
}

/// It makes only system calls: other threads go on, and may hold the allocator's locks.
extern "C" fn child(shared: &Shared<'_>) -> ! {
    shared.failure.set(Some(become_program(shared)));
    // SAFETY: it ends this process and runs none of guest-init's code.
    unsafe { libc::_exit(127) }
}

fn become_program(Shared { exec, argv, env, .. }: &Shared<'_>) -> Failure {
    if !exec.workdirs.iter().any(|folder| rustix::process::chdir(*folder).is_ok()) {
        return Failure::Workdir;
    }
    if let Err(error) = exec.leave_init() {
        return Failure::Program(error);
    }
    let mut cause = io::Error::from_raw_os_error(libc::ENOENT);
    for place in exec.places {
        // SAFETY: both lists end with a null. Given a slash it looks at no variable, and all that it adds to
        // `execve` is to hand a script with no first line to the shell.
        unsafe { libc::execvpe(place.as_ptr(), argv.as_ptr(), env.as_ptr()) };
        let error = io::Error::last_os_error();
        match error.raw_os_error() {
            Some(libc::ENOENT | libc::ENOTDIR) => {}
            Some(libc::EACCES) => cause = error,
            _ => return Failure::Program(error),
        }
    }
    Failure::Program(cause)
}
