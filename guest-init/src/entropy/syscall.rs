//! Answers `getrandom` for every process that is started from now on, through a seccomp listener.

use libc::{
    BPF_ABS, BPF_JEQ, BPF_JMP, BPF_K, BPF_LD, BPF_RET, BPF_W, seccomp_notif, seccomp_notif_resp, sock_filter,
};
use std::{io, os::fd::RawFd, sync::mpsc};

const AUDIT_ARCH_X86_64: u32 = 0xc000_003e;
const RECEIVE: libc::Ioctl = 0xc050_2100_u32 as _;
const SEND: libc::Ioctl = 0xc018_2101_u32 as _;
/// Leave speculation as it is, make a listener, and let no signal interrupt a call that is being answered.
const FLAGS: libc::c_ulong = 4 | 8 | 32;
/// The call may give less than it is asked for.
const MAX_LENGTH: usize = 1 << 20;

pub fn intercept() -> io::Result<()> {
    // It starts first, so that the filter does not apply to it.
    let (sender, listener) = mpsc::channel();
    std::thread::Builder::new().spawn(move || listener.recv().map(answer_all))?;
    let step = |code: u32, k, jf| sock_filter { code: code as u16, jt: 0, jf, k };
    let (load, unless, give) = (BPF_LD | BPF_W | BPF_ABS, BPF_JMP | BPF_JEQ | BPF_K, BPF_RET | BPF_K);
    let mut filter = [
        step(load, 4, 0),
        step(unless, AUDIT_ARCH_X86_64, 3),
        step(load, 0, 0),
        step(unless, libc::SYS_getrandom as u32, 1),
        step(give, libc::SECCOMP_RET_USER_NOTIF, 0),
        step(give, libc::SECCOMP_RET_ALLOW, 0),
    ];
    let program = libc::sock_fprog { len: filter.len() as u16, filter: filter.as_mut_ptr() };
    // SAFETY: the kernel only reads the program, which outlives the call.
    match unsafe { libc::syscall(libc::SYS_seccomp, libc::SECCOMP_SET_MODE_FILTER, FLAGS, &program) } {
        ..0 => Err(io::Error::last_os_error()),
        listener => sender.send(listener as RawFd).map_err(io::Error::other),
    }
}

fn answer_all(listener: RawFd) {
    loop {
        // SAFETY: it is plain numbers, and the kernel wants them zero.
        let mut call: seccomp_notif = unsafe { std::mem::zeroed() };
        // SAFETY: the ioctl writes one such struct. It fails if the caller has died meanwhile.
        if unsafe { libc::ioctl(listener, RECEIVE, &mut call) } != 0 {
            continue;
        }
        let written = fill(call.pid, call.data.args[0], (call.data.args[1] as usize).min(MAX_LENGTH));
        let (val, error) = written.map_or((0, -libc::EFAULT), |length| (length as i64, 0));
        // SAFETY: the ioctl reads one such struct.
        unsafe { libc::ioctl(listener, SEND, &seccomp_notif_resp { id: call.id, val, error, flags: 0 }) };
    }
}

fn fill(thread: u32, address: u64, length: usize) -> Option<usize> {
    let mut bytes = super::draw(thread, length).ok()?;
    let [from, to] =
        [bytes.as_mut_ptr().cast(), address as _].map(|iov_base| libc::iovec { iov_base, iov_len: length });
    // SAFETY: it reads `bytes`, and writes only where a thread that waits for this call has asked.
    unsafe { libc::process_vm_writev(thread as i32, &from, 1, &to, 1, 0) }.try_into().ok()
}
