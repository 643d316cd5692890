//! Covers `/dev/urandom` and `/dev/random` with a FUSE filesystem of one endless file. The numbers and offsets are
//! those of Linux's `fuse.h`.

use rustix::mount::{self, MountFlags};
use std::{
    ffi::CString,
    fs::File,
    io::{self, Read, Write},
    os::fd::AsRawFd,
};

const FORGET: u32 = 2;
const GETATTR: u32 = 3;
const SETATTR: u32 = 4;
const OPEN: u32 = 14;
const READ: u32 = 15;
const WRITE: u32 = 16;
const RELEASE: u32 = 18;
const INIT: u32 = 26;
const INTERRUPT: u32 = 36;
const BATCH_FORGET: u32 = 42;
/// No cache, and no position.
const AS_A_STREAM: u32 = 1 | 4 | 16;
const MODE: u32 = libc::S_IFREG | 0o666;

pub fn cover() -> io::Result<()> {
    let fuse = File::options().read(true).write(true).open("/dev/fuse")?;
    let options = format!("fd={},rootmode={MODE:o},user_id=0,group_id=0,allow_other", fuse.as_raw_fd());
    mount::mount("seeded", "/dev/urandom", "fuse", MountFlags::NOSUID, &*CString::new(options)?)?;
    std::thread::Builder::new().spawn(move || serve(fuse))?;
    Ok(mount::mount_bind("/dev/urandom", "/dev/random")?)
}

/// A struct of this many 32-bit words, which are zero but for those that are given.
fn words(count: usize, given: &[(usize, u32)]) -> Vec<u8> {
    (0..count).flat_map(|at| given.iter().find(|it| it.0 == at).map_or(0, |it| it.1).to_le_bytes()).collect()
}

fn serve(mut fuse: File) {
    let mut request = vec![0; 16 << 10];
    while !fuse.read(&mut request).is_err_and(|error| error.raw_os_error() == Some(libc::ENODEV)) {
        let word = |at: usize| u32::from_le_bytes(request.as_chunks().0[at]);
        let (opcode, thread, size) = (word(1), word(8), word(14));
        let answer = match opcode {
            FORGET | BATCH_FORGET | INTERRUPT => continue,
            INIT => Ok(words(16, &[(0, 7), (1, 31), (5, 4096)])),
            GETATTR | SETATTR => Ok(words(26, &[(4, 1), (19, MODE), (20, 1)])),
            OPEN => Ok(words(4, &[(2, AS_A_STREAM)])),
            READ => super::draw(thread, size as usize).map_err(|_| libc::EIO),
            WRITE => Ok(words(2, &[(0, size)])),
            RELEASE => Ok(Vec::new()),
            _ => Err(libc::ENOSYS),
        };
        let (error, body) = answer.map_or_else(|errno| (-errno, Vec::new()), |body| (0, body));
        let head = words(4, &[(0, 16 + body.len() as u32), (1, error as u32), (2, word(2)), (3, word(3))]);
        // Its caller may have gone.
        let _ = fuse.write(&[head, body].concat());
    }
}
