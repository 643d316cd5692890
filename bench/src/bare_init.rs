//! PID 1 of the bare guest: it runs each line from the raw channel as a command, and answers with one byte.

use rustix::mount::{MountFlags, mount};
use std::{
    env,
    fs::{self, File},
    io::{BufRead, BufReader, Write},
    os::fd::FromRawFd,
    process::Command,
    thread,
    time::Duration,
};

pub fn is_pid_1_of_a_guest() -> bool {
    std::process::id() == 1 && env::args().next().as_deref() == Some("/init")
}

pub fn run() {
    let mut modules: Vec<_> = fs::read_dir("/modules").unwrap().map(|entry| entry.unwrap().path()).collect();
    modules.sort();
    // The flag says that the file is compressed.
    modules.iter().for_each(|path| rustix::system::finit_module(File::open(path).unwrap(), c"", 4).unwrap());
    mount("dev", "/dev", "devtmpfs", MountFlags::empty(), None).unwrap();
    mount("/dev/vda", "/root", "ext4", MountFlags::empty(), None).unwrap();
    mount("dev", "/root/dev", "devtmpfs", MountFlags::empty(), None).unwrap();
    std::os::unix::fs::chroot("/root").unwrap();
    if env::var_os("COPPICE_LINK").is_some() { serve_serial() } else { serve_vsock() }
}

fn serve(channel: &File) {
    for line in BufReader::new(channel).lines().map_while(Result::ok) {
        let mut words = line.split(' ');
        let succeeded = line.is_empty()
            || Command::new(words.next().unwrap()).args(words).status().is_ok_and(|status| status.success());
        let _ = (&*channel).write_all(&[succeeded.into()]);
    }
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
