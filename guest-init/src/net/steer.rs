//! The BPF `sk_lookup` program that hands connections for outside addresses to one listener.

use std::{
    fs::File,
    io,
    net::IpAddr,
    os::fd::{AsRawFd, FromRawFd, OwnedFd},
};

// From linux/bpf.h.
const MAP_CREATE: i32 = 0;
const MAP_UPDATE: i32 = 2;
const MAP_DELETE: i32 = 3;
const PROG_LOAD: i32 = 5;
const LINK_CREATE: i32 = 28;
const MAP_TYPE_HASH: u32 = 1;
const MAP_TYPE_SOCKMAP: u32 = 15;
const PROG_TYPE_SK_LOOKUP: u32 = 30;
const ATTACH_SK_LOOKUP: u32 = 36;

const MAX_LOCAL_ADDRESSES: u32 = 1024;

pub struct Steering {
    local_addresses: OwnedFd,
    _listener: OwnedFd,
    _attachment: OwnedFd,
}

impl Steering {
    /// It steers one family of addresses, which is that of `listener`.
    pub fn attach(listener: &impl AsRawFd, ipv6: bool) -> io::Result<Steering> {
        let local_addresses = create(
            MAP_CREATE,
            &[pair(MAP_TYPE_HASH, if ipv6 { 16 } else { 4 }), pair(8, MAX_LOCAL_ADDRESSES)],
        )?;
        let sockets = create(MAP_CREATE, &[pair(MAP_TYPE_SOCKMAP, 4), pair(8, 1)])?;
        update(&sockets, &[0; 4], listener.as_raw_fd() as u64)?;

        let code = program(local_addresses.as_raw_fd(), sockets.as_raw_fd(), ipv6);
        let mut load = [0; 9];
        load[0] = pair(PROG_TYPE_SK_LOOKUP, code.len() as u32);
        (load[1], load[2]) = (code.as_ptr() as u64, c"Apache-2.0".as_ptr() as u64);
        load[8] = pair(0, ATTACH_SK_LOOKUP);
        let program = create(PROG_LOAD, &load)?;

        let namespace = File::open("/proc/self/ns/net")?;
        let link =
            [pair(program.as_raw_fd() as u32, namespace.as_raw_fd() as u32), pair(ATTACH_SK_LOOKUP, 0)];
        Ok(Steering { local_addresses, _listener: sockets, _attachment: create(LINK_CREATE, &link)? })
    }

    /// Connections to a local address are left to whoever listens there.
    pub fn set_local(&self, address: IpAddr, local: bool) -> io::Result<()> {
        let key = match address {
            IpAddr::V4(address) => address.octets().to_vec(),
            IpAddr::V6(address) => address.octets().to_vec(),
        };
        if local {
            return update(&self.local_addresses, &key, 1);
        }
        bpf(MAP_DELETE, &[self.local_addresses.as_raw_fd() as u64, key.as_ptr() as u64]).map(drop)
    }
}

/// Lets the connections that `socket` accepts answer from addresses that the guest does not have.
pub fn allow_foreign_source(socket: &impl AsRawFd) -> io::Result<()> {
    let on: libc::c_int = 1;
    // SAFETY: the option reads one int, and `on` outlives the call.
    let result = unsafe {
        libc::setsockopt(socket.as_raw_fd(), libc::SOL_IP, libc::IP_TRANSPARENT, (&raw const on).cast(), 4)
    };
    if result == 0 { Ok(()) } else { Err(io::Error::last_os_error()) }
}

fn program(local_addresses: i32, sockets: i32, ipv6: bool) -> Vec<u64> {
    const MOV: u8 = 0xbf;
    const MOV_IMMEDIATE: u8 = 0xb7;
    const ADD: u8 = 0x07;
    const AND: u8 = 0x57;
    const LOAD_WORD: u8 = 0x61;
    const STORE_WORD: u8 = 0x63;
    const STORE_IMMEDIATE: u8 = 0x62;
    const LOAD_MAP: u8 = 0x18;
    const PASS_IF: u8 = 0x15;
    const PASS_UNLESS: u8 = 0x55;
    const CALL: u8 = 0x85;
    const EXIT: u8 = 0x95;
    const MAP_LOOKUP: i32 = 1;
    const SK_RELEASE: i32 = 86;
    const SK_ASSIGN: i32 = 124;
    const FRAME: u8 = 10;

    // Each is (opcode, destination, source, offset, immediate). The key is at the top of the stack.
    let look_up = |map| {
        [
            (LOAD_MAP, 1, 1, 0, map),
            (0, 0, 0, 0, 0),
            (MOV, 2, FRAME, 0, 0),
            (ADD, 2, 0, 0, -16),
            (CALL, 0, 0, 0, MAP_LOOKUP),
        ]
    };
    let mut code: Vec<(u8, u8, u8, i16, i32)> = vec![
        (MOV, 6, 1, 0, 0),
        (LOAD_WORD, 2, 6, 8, 0), // family
        (PASS_UNLESS, 2, 0, 0, if ipv6 { libc::AF_INET6 } else { libc::AF_INET }),
        (LOAD_WORD, 2, 6, 12, 0), // protocol
        (PASS_UNLESS, 2, 0, 0, libc::IPPROTO_TCP),
    ];
    // The destination address.
    if ipv6 {
        code.extend(
            [0, 4, 8, 12]
                .map(|at| [(LOAD_WORD, 2, 6, 44 + at, 0), (STORE_WORD, FRAME, 2, at - 16, 0)])
                .as_flattened(),
        );
    } else {
        code.extend([
            (LOAD_WORD, 2, 6, 40, 0),
            (STORE_WORD, FRAME, 2, -16, 0),
            (AND, 2, 0, 0, 0xff),
            (PASS_IF, 2, 0, 0, 127),
        ]);
    }
    code.extend(look_up(local_addresses));
    code.extend([(PASS_UNLESS, 0, 0, 0, 0), (STORE_IMMEDIATE, FRAME, 0, -16, 0)]);
    code.extend(look_up(sockets));
    code.extend([(PASS_IF, 0, 0, 0, 0), (MOV, 7, 0, 0, 0)]);
    code.extend([
        (MOV, 1, 6, 0, 0),
        (MOV, 2, 7, 0, 0),
        (MOV_IMMEDIATE, 3, 0, 0, 0),
        (CALL, 0, 0, 0, SK_ASSIGN),
    ]);
    code.extend([(MOV, 1, 7, 0, 0), (CALL, 0, 0, 0, SK_RELEASE)]);
    let pass = code.len();
    code.extend([(MOV_IMMEDIATE, 0, 0, 0, 1), (EXIT, 0, 0, 0, 0)]);

    let encode =
        |(index, (opcode, destination, source, offset, immediate)): (usize, (u8, u8, u8, i16, i32))| {
            let offset =
                if matches!(opcode, PASS_IF | PASS_UNLESS) { (pass - index - 1) as i16 } else { offset };
            let [low, high] = offset.to_le_bytes();
            pair(u32::from_le_bytes([opcode, destination | source << 4, low, high]), immediate as u32)
        };
    code.into_iter().enumerate().map(encode).collect()
}

/// Two adjacent 32-bit fields of `union bpf_attr`.
fn pair(first: u32, second: u32) -> u64 {
    u64::from(first) | u64::from(second) << 32
}

fn update(map: &OwnedFd, key: &[u8], value: u64) -> io::Result<()> {
    bpf(MAP_UPDATE, &[map.as_raw_fd() as u64, key.as_ptr() as u64, &raw const value as u64, 0]).map(drop)
}

fn create(command: i32, attributes: &[u64]) -> io::Result<OwnedFd> {
    // SAFETY: these commands return a new descriptor that nothing else owns.
    bpf(command, attributes).map(|fd| unsafe { OwnedFd::from_raw_fd(fd) })
}

fn bpf(command: i32, attributes: &[u64]) -> io::Result<i32> {
    // SAFETY: with the commands in this file the kernel only reads, and it checks each pointer.
    let result =
        unsafe { libc::syscall(libc::SYS_bpf, command, attributes.as_ptr(), size_of_val(attributes)) };
    if result < 0 { Err(io::Error::last_os_error()) } else { Ok(result as i32) }
}
