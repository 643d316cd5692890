//! The network of a guest that has no network device.
//!
//! Every outside address is routed to loopback, for TCP only, and a BPF program hands those
//! connections to a listener here. Each becomes a link stream to the gate. Nothing depends on
//! firewall rules, and traffic from nested network namespaces takes the same path.

mod dns;
mod inbound;
mod owner;
mod query;
mod routes;
mod steer;

pub use inbound::dial;

use anyhow::{Context, Result};
use coppice_link::{Link, Stream};
use coppice_proto::{
    framing,
    guest::{Connect, Egress, egress},
};
use rustix::event::{PollFd, PollFlags, poll};
use std::{
    cell::RefCell,
    fs, io,
    net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr},
    rc::Rc,
    sync::atomic::{AtomicU64, Ordering::Relaxed},
    time::Duration,
};
use tokio::{
    io::{AsyncWriteExt, BufReader},
    net::{TcpListener, TcpSocket, TcpStream, UdpSocket},
    task::spawn_local,
};

/// The guest's own address and its resolver's. Outside 127/8, or `AI_ADDRCONFIG` look-ups would fail.
const OWN_ADDRESS: Ipv4Addr = Ipv4Addr::new(198, 18, 0, 1);
const LISTENER_PORT: u16 = 1;
const BUFFER: usize = 32 << 10;

static RESETS: AtomicU64 = AtomicU64::new(0);

/// How many connections and look-ups have broken off.
pub fn resets() -> u64 {
    RESETS.load(Relaxed)
}

fn count_reset() {
    RESETS.fetch_add(1, Relaxed);
}

pub struct Network {
    /// For IPv4, then for IPv6.
    listeners: [TcpListener; 2],
    link: RefCell<Option<Link>>,
    names: RefCell<dns::Names>,
    owners: owner::Owners,
}

fn listen(socket: TcpSocket, address: IpAddr) -> Result<(TcpListener, steer::Steering)> {
    // Replies leave from the outside address that the client dialled.
    steer::allow_foreign_source(&socket)?;
    socket.set_nodelay(true)?;
    socket.bind((address, LISTENER_PORT).into())?;
    let listener = socket.listen(4096)?;
    let steering =
        steer::Steering::attach(&listener, address.is_ipv6()).context("cannot attach the BPF program")?;
    Ok((listener, steering))
}

impl Network {
    pub async fn start() -> Result<Rc<Network>> {
        let (four, steering_four) = listen(TcpSocket::new_v4()?, Ipv4Addr::LOCALHOST.into())?;
        let (six, steering_six) = listen(TcpSocket::new_v6()?, Ipv6Addr::LOCALHOST.into())?;
        routes::install([steering_four, steering_six]).await.context("cannot set up routes")?;

        // Images count on this, since Docker sets it.
        fs::write("/proc/sys/net/ipv4/ip_unprivileged_port_start", "0")?;
        fs::create_dir_all("/etc")?;
        let _ = fs::remove_file("/etc/resolv.conf");
        fs::write("/etc/resolv.conf", format!("nameserver {OWN_ADDRESS}\n"))?;
        if fs::metadata("/etc/hosts").map_or(true, |hosts| hosts.len() == 0) {
            let _ = fs::remove_file("/etc/hosts");
            fs::write("/etc/hosts", "127.0.0.1 localhost\n::1 localhost\n")?;
        }

        let owners = owner::Owners::start().context("cannot start a thread")?;
        let network = Rc::new(Network {
            listeners: [four, six],
            link: RefCell::default(),
            names: RefCell::default(),
            owners,
        });
        spawn_local(dns::serve(UdpSocket::bind((OWN_ADDRESS, 53)).await?, network.clone()));
        for family in 0..2 {
            spawn_local(network.clone().accept(family));
        }
        Ok(network)
    }

    /// Resets the connections still in the accept queue, or every clone would send what its parent
    /// had queued. Those already accepted end with the old session.
    pub fn switch_to(&self, link: Link) {
        for listener in &self.listeners {
            // A failed `accept` makes a socket and frees it.
            let has_queue =
                || poll(&mut [PollFd::new(listener, PollFlags::IN)], Some(&Default::default())) != Ok(0);
            while has_queue()
                && let Ok(queued) = rustix::net::accept(listener)
            {
                count_reset();
                let _ = rustix::net::sockopt::set_socket_linger(queued, Some(Duration::ZERO));
            }
        }
        self.link.replace(Some(link));
    }

    fn open(&self) -> io::Result<Stream> {
        self.link.borrow().as_ref().ok_or(io::ErrorKind::NotConnected)?.open()
    }

    async fn accept(self: Rc<Self>, family: usize) {
        loop {
            let Ok((mut client, source)) = self.listeners[family].accept().await else {
                tokio::time::sleep(Duration::from_millis(50)).await;
                continue;
            };
            // Opened before any await, so that it belongs to the session that the connection was made in.
            let (stream, network) = (self.open(), self.clone());
            spawn_local(async move {
                if async { network.relay(&mut client, source, stream?).await }.await.is_err() {
                    count_reset();
                    let _ = client.set_zero_linger();
                }
            });
        }
    }

    async fn relay(&self, client: &mut TcpStream, source: SocketAddr, mut stream: Stream) -> io::Result<()> {
        let destination = client.local_addr()?;
        let host = match destination.ip() {
            address if address.is_loopback() => return Err(io::ErrorKind::ConnectionRefused.into()),
            IpAddr::V4(address) => self.names.borrow().host_at(address),
            IpAddr::V6(address) => address.to_string(),
        };
        let process = self.owners.of(source, destination).await.unwrap_or_default();
        let connect = Connect { host, port: destination.port().into(), process };
        framing::send(&mut stream, &Egress { kind: Some(egress::Kind::Connect(connect)) }).await?;

        let (from_client, mut to_client) = client.split();
        let (from_gate, mut to_gate) = (&stream, &stream);
        let outward = async {
            match tokio::io::copy_buf(&mut BufReader::with_capacity(BUFFER, from_client), &mut to_gate).await
            {
                // The gate may have answered and left, and its answer must still arrive.
                Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Ok(()),
                Err(error) => Err(error),
                Ok(_) => to_gate.shutdown().await,
            }
        };
        let inward = async {
            while let Some(bytes) = from_gate.next_bytes().await? {
                to_client.write_all(&bytes).await?;
            }
            to_client.shutdown().await
        };
        tokio::try_join!(outward, inward).map(drop)
    }
}
