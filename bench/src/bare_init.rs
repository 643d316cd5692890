//! PID 1 of the bare guest: it runs each line from the raw channel as a command, and answers with one byte.
//!
//! `sh SCRIPT` goes to the shell. `take N PATH` and `give N PATH` move bytes over the channel, and the path `-` is no file.

use rustix::mount::{MountFlags, mount};
use std::{
    env,
    fs::{self, File},
    io::{self, BufRead, BufReader, Read, Write},
    os::fd::FromRawFd,
    process::Command,
    thread,
    time::Duration,
};

/// The most that Firecracker 1.12 takes from a guest safely, in whole pages.
const PIECE: usize = 28 << 10;

pub fn is_pid_1_of_a_guest() -> bool {
    std::process::id() == 1 && env::args().next().as_deref() == Some("/init")
}

pub fn run() {
    let mut modules: Vec<_> = fs::read_dir("/modules").unwrap().map(|entry| entry.unwrap().path()).collect();
    modules.sort();
    // The flag says that the file is compressed.
    modules.iter().for_each(|path| rustix::system::finit_module(File::open(path).unwrap(), c"", 4).unwrap());
    mount("dev", "/dev", "devtmpfs", MountFlags::empty(), None).unwrap();
    mount("/dev/vda", "/root", "ext4", MountFlags::NOATIME, c"noinit_itable,discard").unwrap();
    mount("dev", "/root/dev", "devtmpfs", MountFlags::empty(), None).unwrap();
    fs::create_dir("/root/dev/shm").unwrap();
    mount("tmpfs", "/root/dev/shm", "tmpfs", MountFlags::empty(), None).unwrap();
    std::os::unix::fs::chroot("/root").unwrap();
    env::set_current_dir("/").unwrap();
    if env::var_os("COPPICE_LINK").is_some() { serve_serial() } else { serve_vsock() }
}

fn serve(channel: &File) {
    let (mut reader, mut line) = (BufReader::new(channel), String::new());
    while reader.read_line(&mut line).is_ok_and(|length| length > 0) {
        let run = |command: &mut Command| command.status().is_ok_and(|status| status.success());
        let succeeded = match line.trim_end().split(' ').collect::<Vec<_>>()[..] {
            [] | [""] => true,
            ["sh", ..] => run(Command::new("/bin/sh").args(["-ec", &line[3..]])),
            ["take", length, "-"] => pass(length, &mut reader, io::sink()),
            ["take", length, path] => pass(length, &mut reader, File::create(path).unwrap()),
            ["give", length, "-"] => pass(length, Anything, channel),
            ["give", length, path] => pass(length, File::open(path).unwrap(), channel),
            [program, ref arguments @ ..] => run(Command::new(program).args(arguments)),
        };
        let _ = (&*channel).write_all(&[succeeded.into()]);
        line.clear();
    }
}

/// It leaves the buffer as it is.
struct Anything;

impl Read for Anything {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        Ok(buffer.len())
    }
}

fn pass(length: &str, from: impl Read, mut to: impl Write) -> bool {
    let (mut from, mut buffer) = (from.take(length.parse().unwrap()), vec![0; 4 * PIECE]);
    while from.limit() > 0 {
        let length = buffer.len().min(from.limit() as usize);
        from.read_exact(&mut buffer[..length]).unwrap();
        buffer[..length].chunks(PIECE).for_each(|piece| to.write_all(piece).unwrap());
    }
    true
}

fn serve_serial() {
    let port = loop {
        match fs::read_dir("/dev")
            .unwrap()
            .flatten()
            .find(|entry| entry.file_name().as_encoded_bytes().starts_with(b"vport"))
        {
            Some(entry) => break File::options().read(true).write(true).open(entry.path()).unwrap(),
            None => thread::sleep(Duration::from_millis(10)),
        }
    };
    loop {
        serve(&port);
        thread::sleep(Duration::from_millis(1));
    }
}

fn serve_vsock() {
    let address = libc::sockaddr_vm {
        svm_family: libc::AF_VSOCK as u16,
        svm_reserved1: 0,
        svm_port: 1,
        svm_cid: libc::VMADDR_CID_ANY,
        svm_zero: [0; 4],
    };
    // SAFETY: `bind` reads `address` at its true size, and each accepted descriptor gets one owner.
    unsafe {
        let listener = libc::socket(libc::AF_VSOCK, libc::SOCK_STREAM | libc::SOCK_CLOEXEC, 0);
        assert!(
            libc::bind(listener, (&raw const address).cast(), size_of_val(&address) as u32) == 0
                && libc::listen(listener, 16) == 0
        );
        loop {
            if let accepted @ 0.. =
                libc::accept4(listener, std::ptr::null_mut(), std::ptr::null_mut(), libc::SOCK_CLOEXEC)
            {
                let channel = File::from_raw_fd(accepted);
                thread::spawn(move || serve(&channel));
            }
        }
    }
}
