//! Two networks inside the tests' own namespace. One leads to the replicas and the other to all else, so a
//! host that is cut off from the control plane can still act on the world.

use crate::{Child, run, server::assert_isolated};
use std::{
    fs,
    net::{IpAddr, Ipv4Addr, SocketAddr},
    process::Command,
    sync::{
        Once,
        atomic::{AtomicU8, AtomicU16, Ordering::Relaxed},
    },
};

pub(crate) const BRIDGE_PREFIX: &str = "fleet-";
/// The tests' own addresses on the two networks.
pub const CONTROL: IpAddr = address(Network::Control, 1);
pub const WORLD: IpAddr = address(Network::World, 1);

#[derive(Clone, Copy)]
enum Network {
    Control = 1,
    World = 2,
}

const fn address(network: Network, host: u8) -> IpAddr {
    IpAddr::V4(Ipv4Addr::new(10, 77, network as u8, host))
}

fn ip(mut command: Command, words: &str) {
    run(command.args(words.split(' ')), b"").ok();
}

/// An address with a port of its own, below those that the kernel hands out, so that it stays free.
pub fn reserve(address: IpAddr) -> SocketAddr {
    static NEXT: AtomicU16 = AtomicU16::new(17_000);
    make_bridges();
    (address, NEXT.fetch_add(1, Relaxed)).into()
}

pub(super) fn make_bridges() {
    static MADE: Once = Once::new();
    MADE.call_once(|| {
        assert_isolated();
        for network in [Network::Control, Network::World] {
            let (number, own) = (network as u8, address(network, 1));
            for words in [
                // Otherwise its hardware address would change as hosts come and go.
                format!("link add {BRIDGE_PREFIX}{number} address 02:77:00:00:00:0{number} type bridge"),
                format!("address add {own}/24 dev {BRIDGE_PREFIX}{number}"),
                format!("link set {BRIDGE_PREFIX}{number} up"),
            ] {
                ip(Command::new("ip"), &words);
            }
        }
    });
}

/// A machine: namespaces for its network and its mounts, which a sleeping process keeps.
pub struct Host {
    number: u8,
    keeper: Child,
}

impl Host {
    pub(super) fn new() -> Host {
        static NEXT: AtomicU8 = AtomicU8::new(10);
        make_bridges();
        let mut keeper = Command::new("unshare");
        let mut keeper =
            Child::spawn(keeper.args(["--net", "--mount", "sh", "-c", "echo; exec sleep infinity"]));
        keeper.line();
        let (pid, host) = (keeper.0.id(), Host { number: NEXT.fetch_add(1, Relaxed), keeper });

        // Copies of other tests' mounts would keep their pagers from ending.
        let mounts = fs::read_to_string(format!("/proc/{pid}/mounts")).unwrap();
        let paths = mounts.lines().filter_map(|mount| mount.split(' ').nth(1));
        for path in paths.filter(|path| path.ends_with("/node/pager/mount")) {
            let path = path.replace("\\040", " ");
            run(host.command("umount").args(["--lazy", "--no-canonicalize", &path]), b"");
        }

        ip(host.command("ip"), "link set lo up");
        for network in [Network::Control, Network::World] {
            let (cable, number, own) = (host.cable(network), network as u8, address(network, host.number));
            ip(Command::new("ip"), &format!("link add {cable} type veth peer name eth{number} netns {pid}"));
            ip(Command::new("ip"), &format!("link set {cable} master {BRIDGE_PREFIX}{number} up"));
            ip(host.command("ip"), &format!("address add {own}/24 dev eth{number}"));
            ip(host.command("ip"), &format!("link set eth{number} up"));
        }
        host
    }

    fn cable(&self, network: Network) -> String {
        format!("host{}-{}", self.number, network as u8)
    }

    pub(super) fn command(&self, program: &str) -> Command {
        let mut command = Command::new("nsenter");
        command.args(["--target", &self.keeper.0.id().to_string(), "--net", "--mount", program]);
        command
    }

    pub fn control_address(&self) -> IpAddr {
        address(Network::Control, self.number)
    }

    /// Where the world sees its sandboxes' calls come from.
    pub fn world_address(&self) -> IpAddr {
        address(Network::World, self.number)
    }

    /// Packets between it and the replicas vanish, and neither side is told.
    pub fn partition(&self) {
        ip(Command::new("ip"), &format!("link set {} nomaster", self.cable(Network::Control)));
    }

    pub fn heal(&self) {
        let (cable, number) = (self.cable(Network::Control), Network::Control as u8);
        ip(Command::new("ip"), &format!("link set {cable} master {BRIDGE_PREFIX}{number}"));
    }
}
